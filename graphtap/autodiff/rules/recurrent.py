"""RNN, GRU and LSTM: backpropagation through time.

The hidden states are known, so the gates of all steps are computed again at once. Only what
truly depends on the step before is left in a Loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphtap.autodiff.helpers.activations import Activation
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.sizes import scalar
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import END, Tensor

_X, _W, _R, _BIAS, _LENGTHS, _FIRST_H, _FIRST_C, _PEEPHOLES = range(8)
_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}
# The activations that take an alpha, or an alpha and a beta, and the runtime's defaults for them.
_PARAMETERS = {
    "affine": (0.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (0.0,),
    "scaledtanh": (0.0, 0.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


def _activations(op: Op, direction: int) -> list[Activation]:
    usual = _DEFAULT_ACTIVATIONS[op.node.op_type]
    names = [name.lower() for name in op.attr("activations") or usual * 2]
    queues = [iter(op.attr(f"activation_{kind}", [])) for kind in ("alpha", "beta")]
    every = [Activation(name, *map(next, queues, _PARAMETERS.get(name, ()))) for name in names]
    return every[direction * len(usual) :][: len(usual)]


class _Direction:
    """One direction of a node. Its sequences are steps × batch × …, in the order they are run."""

    def __init__(self, op: Op, direction: int, states: Tensor, grads: Sequence[Tensor | None]):
        self.op, self.direction, self._grads = op, direction, grads
        self.activations = _activations(op, direction)
        self.x = self.ordered(self.masked(_time_major(op, op.input)))
        self.w, self.r = self.of_direction(op[_W]), self.of_direction(op[_R])
        bias = op.optional(_BIAS)
        both = (
            self.r.like(0).expand([2 * self.r.size(0)]) if bias is None else self.of_direction(bias)
        )
        self.input_bias, self.state_bias = _split(both, 2)
        self.from_input = self.x @ self.w.transpose([1, 0]) + self.input_bias
        states = self._sequence(states)
        self._zeros = states.like(0).expand([self.x.size(1), self.r.size(1)])
        self.previous = _delayed(self.initial_state(_FIRST_H), states)
        self.from_state = self.previous @ self.r.transpose([1, 0]) + self.state_bias
        self.dh = self.at_last_step(1)
        if grads[0] is not None:
            self.dh = self.dh + self.masked(self._sequence(grads[0]))

    def of_direction(self, x: Tensor, axis: int = 0) -> Tensor:
        """This direction's slice of a weight or a state."""
        return wide(x).op("Gather", self.direction, axis=axis)

    def _sequence(self, y: Tensor) -> Tensor:
        return self.ordered(
            _time_major(self.op, self.of_direction(y, 1 + self.op.attr("layout", 0)))
        )

    def initial_state(self, index: int) -> Tensor:
        """An initial state."""
        state = self.op.optional(index)
        return self._zeros if state is None else self.of_direction(state, self.op.attr("layout", 0))

    def _steps_left(self) -> Tensor:
        """How many steps each sequence has from each step on: steps × batch × 1."""
        b, stated = self.op.b, self.op.optional(_LENGTHS)
        steps = scalar(b, self.op.input.size(self.op.attr("layout", 0)))
        lengths = steps if stated is None else stated.cast(steps.dtype).unsqueeze(1)
        return lengths - b.arange(steps).unsqueeze([1, 2])

    def masked(self, x: Tensor) -> Tensor:
        """`x` with zeros past the end of each sequence."""
        whole = self.op.optional(_LENGTHS) is None
        return x if whole else x.b.where(self._steps_left() > 0, x, 0.0)

    def ordered(self, x: Tensor) -> Tensor:
        """`x` reordered from the order of time to the order of the run, or back."""
        lengths = self.op.optional(_LENGTHS)
        if not self.direction and self.op.attr("direction") != "reverse":
            return x
        if lengths is None:
            return _reversed(x)
        # The runtime's ReverseSequence mishandles a length of 0.
        return x.op("ReverseSequence", lengths.cast(x.shape.dtype).op("Max", 1))

    def at_last_step(self, output: int) -> Tensor:
        """The gradient of a final state, as that of the sequence of states."""
        grad = self._grads[output] if output < len(self._grads) else None
        last = self._zeros if grad is None else self.of_direction(grad, self.op.attr("layout", 0))
        return last * self._steps_left().equal(1).cast(last.dtype)

    def gate(self, which: int, total: Tensor) -> tuple[Tensor, Tensor]:
        """The value and the slope of an activation, whose input is clipped."""
        activation, limit = self.activations[which], self.op.attr("clip")
        x = total if limit is None else total.op("Clip", -limit, limit)
        y = activation(x)
        slope = activation.slope(x, y)
        return y, slope if limit is None else slope * x.equal(total).cast(x.dtype)

    def backwards(
        self, states: int, sequences: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
    ) -> list[Tensor]:
        """Loop `step(*states, *elements)` from the last step, with states that start at zero."""

        def body(i: Tensor, *carried: Tensor) -> Sequence[Tensor]:
            t = -1 - i
            return step(*carried, *(x.op("Gather", t) for x in sequences))

        results = self.op.b.loop(self.x.size(0), [self._zeros] * states, body)
        return [*results[:states], *map(_reversed, results[states:])]


@dataclass(frozen=True)
class _CellGrads:
    """A cell's gradients at `from_input`, at `from_state`, and at the node's other inputs."""

    to_input: Tensor
    to_state: Tensor
    others: dict[int, Tensor]


def _time_major(op: Op, x: Tensor) -> Tensor:
    return wide(x).transpose([1, 0, 2] if op.attr("layout", 0) else [0, 1, 2])


def _reversed(x: Tensor) -> Tensor:
    return x.slice(-1, -END, 0, -1)


def _delayed(first: Tensor, x: Tensor) -> Tensor:
    return x.b.concat([first.unsqueeze(0), x], 0).slice(0, -1)


def _split(x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    return x.b.ops("Split", count, x, axis=axis, num_outputs=count)


def _outer_sum(grad: Tensor, x: Tensor) -> Tensor:
    """The gradient of a matrix that took `x` to a result with the gradient `grad`."""
    return grad.op("Flatten", axis=2).transpose([1, 0]) @ x.op("Flatten", axis=2)


def _rnn(run: _Direction) -> _CellGrads:
    total = run.from_input + run.from_state
    slopes = run.gate(0, total)[1].expand(total.shape)

    def step(carried: Tensor, dh: Tensor, slope: Tensor) -> list[Tensor]:
        dtotal = (carried + dh) * slope
        return [dtotal @ run.r, dtotal]

    dfirst, dtotal = run.backwards(1, [run.dh, slopes], step)
    return _CellGrads(dtotal, dtotal, {_FIRST_H: dfirst})


def _gru(run: _Direction) -> _CellGrads:
    """h = (1 - z) × candidate + z × previous, where the candidate sees the state through r."""
    b, previous, late_reset = run.op.b, run.previous, run.op.attr("linear_before_reset", 0)
    (xz, xr, xc), (hz, hr, hc) = _split(run.from_input, 3), _split(run.from_state, 3)
    (z, z_slope), (r, r_slope) = run.gate(0, xz + hz), run.gate(0, xr + hr)
    rz, rr, rc = _split(run.r, 3, 0)
    early = (r * previous) @ rc.transpose([1, 0]) + _split(run.state_bias, 3)[2]
    candidate, slope = run.gate(1, xc + (r * hc if late_reset else early))
    to_z, to_c = (previous - candidate) * z_slope, (1 - z) * slope
    to_r = (hc if late_reset else previous) * r_slope

    def step(carried: Tensor, dh: Tensor, *now: Tensor) -> list[Tensor]:
        z, r, to_z, to_r, to_c = now
        dh = dh + carried
        dz, dc = dh * to_z, dh * to_c
        dreset = dc if late_reset else dc @ rc
        dr = dreset * to_r
        through_reset = (dreset * r) @ rc if late_reset else dreset * r
        return [dh * z + dz @ rz + dr @ rr + through_reset, dz, dr, dc]

    dfirst, dz, dr, dc = run.backwards(1, [run.dh, z, r, to_z, to_r, to_c], step)
    to_input = b.concat([dz, dr, dc], 2)
    if late_reset:
        return _CellGrads(to_input, b.concat([dz, dr, dc * r], 2), {_FIRST_H: dfirst})
    blocks = [_outer_sum(dz, previous), _outer_sum(dr, previous), _outer_sum(dc, r * previous)]
    return _CellGrads(to_input, to_input, {_FIRST_H: dfirst, _R: b.concat(blocks, 0)})


def _lstm(run: _Direction) -> _CellGrads:
    """c = f × previous c + i × g and h = o × squash(c). Peepholes show c to i, o and f."""
    b, stated = run.op.b, run.op.optional(_PEEPHOLES)
    peepholes = None if stated is None else _split(run.of_direction(stated), 3)
    totals = _split(run.from_input + run.from_state, 4)
    g, g_slope = run.gate(1, totals[3])

    def with_peephole(gate: int, x: Tensor, c: Tensor) -> Tensor:
        return x if peepholes is None else x + peepholes[gate] * c

    def input_and_forget(to_i: Tensor, to_f: Tensor, c: Tensor) -> list[Tensor]:
        i, i_slope = run.gate(0, with_peephole(0, to_i, c))
        if run.op.attr("input_forget", 0):
            return [i, 1 - i, i_slope, c.like(0)]
        f, f_slope = run.gate(0, with_peephole(2, to_f, c))
        return [i, f, i_slope, f_slope]

    def advance(t: Tensor, c: Tensor) -> list[Tensor]:
        i, f, *_ = input_and_forget(totals[0].op("Gather", t), totals[2].op("Gather", t), c)
        c = f * c + i * g.op("Gather", t)
        return [c, c]

    cells = run.masked(b.loop(run.x.size(0), [run.initial_state(_FIRST_C)], advance)[1])
    before = _delayed(run.initial_state(_FIRST_C), cells)
    i, f, i_slope, f_slope = input_and_forget(totals[0], totals[2], before)
    o, o_slope = run.gate(0, with_peephole(1, totals[1], cells))
    squashed = run.activations[2](cells)
    to_i = (g - before if run.op.attr("input_forget", 0) else g) * i_slope
    to_o, to_f = squashed * o_slope, before * f_slope
    to_c = with_peephole(1, o * run.activations[2].slope(cells, squashed), to_o)
    to_before = with_peephole(2, with_peephole(0, f, to_i), to_f)
    to_gates = b.concat([to_i, to_o, to_f, i * g_slope], 2)

    def step(carried_h: Tensor, carried_c: Tensor, *now: Tensor) -> list[Tensor]:
        dh, dc, to_c, to_before, to_gates = now
        dh = dh + carried_h
        dc = dc + carried_c + dh * to_c
        dtotal = b.concat([dc, dh, dc, dc], 1) * to_gates
        return [dtotal @ run.r, dc * to_before, dtotal]

    sequences = [run.dh, run.at_last_step(2), to_c, to_before, to_gates]
    dfirst_h, dfirst_c, dtotal = run.backwards(2, sequences, step)
    di, do, df, _ = _split(dtotal, 4)
    dpeepholes = b.concat([di * before, do * cells, df * before], 2).sum([0, 1])
    return _CellGrads(
        dtotal, dtotal, {_FIRST_H: dfirst_h, _FIRST_C: dfirst_c, _PEEPHOLES: dpeepholes}
    )


_CELLS = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


def _input_grads(run: _Direction) -> dict[int, Tensor]:
    """One direction's gradients, by the index of the input."""
    sent = _CELLS[run.op.node.op_type](run)
    return {
        _X: _time_major(run.op, run.ordered(sent.to_input @ run.w)),
        _W: _outer_sum(sent.to_input, run.x),
        _R: _outer_sum(sent.to_state, run.previous),
        _BIAS: run.op.b.concat([sent.to_input.sum([0, 1]), sent.to_state.sum([0, 1])], 0),
    } | sent.others


@rule(list(_CELLS))
def recurrent(op: Op, *grads: Tensor | None) -> list[Tensor | None]:
    states = op.outputs[0]
    if states is None:
        states = op.input.op(op.node.op_type, *op.inputs[1:], **op.node.attributes)
    directions = range(2 if op.attr("direction") == "bidirectional" else 1)
    found = [_input_grads(_Direction(op, direction, states, grads)) for direction in directions]

    def joined(index: int) -> Tensor:
        parts = [one[index] for one in found]
        if index == _X:
            return sum(parts[1:], parts[0])
        axis = op.attr("layout", 0) if index in (_FIRST_H, _FIRST_C) else 0
        return op.b.concat([part.unsqueeze(axis) for part in parts], axis)

    return [joined(index) if op.needs(index) else None for index in range(len(op.inputs))]
