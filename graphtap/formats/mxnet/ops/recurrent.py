"""The fused RNN, and the operators on padded sequences."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops.registry import (
    Size,
    SymbolOp,
    Unsupported,
    dim_of,
    lowers,
    rank,
    reshape,
    shape,
    with_shape,
)
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import DataType

# The ONNX operator of each mode, and the place in MXNet's order of each of its gates.
_CELLS = {
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
    "rnn_relu": ("RNN", [0]),
    "rnn_tanh": ("RNN", [0]),
}
_MOST_LAYERS = 256


@dataclass
class _Packed:
    """Reads the one vector of a fused RNN: the matrices of all layers, then their biases."""

    vector: Tensor
    gates: list[int]
    units: int
    offset: Size = 0

    def take(self, columns: Size) -> Tensor:
        """The next matrix, with its gates in ONNX's order and an axis for the direction."""
        rows = len(self.gates) * self.units
        start, self.offset = self.offset, self.offset + columns * rows
        block = self.vector.slice([start], [self.offset])
        block = reshape(block, [len(self.gates), self.units, columns]).op("Gather", self.gates)
        return reshape(block, [1, rows, columns])

    def projection(self, rows: int) -> Tensor:
        start, self.offset = self.offset, self.offset + rows * self.units
        return reshape(self.vector.slice([start], [self.offset]), [1, rows, self.units])


@lowers("RNN")
def _rnn(op: SymbolOp) -> list[Tensor]:
    for name in ("lstm_state_clip_min", "lstm_state_clip_max"):
        if name in op.attrs:
            raise Unsupported(name)
    if op.attrs.flag("use_sequence_length"):
        raise Unsupported("use_sequence_length")
    b, x = op.b, op.ranked(3)
    mode = op.attrs.choice("mode", " ".join(_CELLS), required=True)
    op_type, gates = _CELLS[mode]
    units, layers = (op.attrs.integer(name, least=1) for name in ("state_size", "num_layers"))
    if layers > _MOST_LAYERS:
        raise NodeError(f"declares {layers:,} layers")
    ways = 2 if op.attrs.flag("bidirectional") else 1
    steps, count, _ = shape(x)
    if "projection_size" in op.attrs:
        if mode != "lstm":
            raise NodeError("has a projection, which only an LSTM can have")
        return _projected_lstm(op, units, layers, ways)
    widths = [x.size(2), *[ways * units] * (layers - 1)]
    total = sum(dim_of(width) + units + 2 for width in widths) * ways * len(gates) * units
    packed = _Packed(op.weight(1, total), gates, units)
    matrices = [[(packed.take(n), packed.take(units)) for _ in range(ways)] for n in widths]
    states = [op.weight(i, layers * ways, count, units) for i in range(2, 3 + (mode == "lstm"))]
    finals = []
    for layer, pairs in enumerate(matrices):
        biases = b.concat([packed.take(1) for _ in range(2 * ways)], 0).reshape([ways, -1])
        y, *last = b.ops(
            op_type,
            1 + len(states),
            x,
            *(b.concat(part, 0) for part in zip(*pairs, strict=True)),
            biases,
            None,
            *(state.slice(layer * ways, (layer + 1) * ways) for state in states),
            hidden_size=units,
            direction="bidirectional" if ways == 2 else "forward",
            activations=["Relu"] * ways if mode == "rnn_relu" else None,
            linear_before_reset=1 if mode == "gru" else None,
        )
        y = with_shape(y, (steps, ways, count, units)).transpose([0, 2, 1, 3])
        x = with_shape(y.op("Reshape", [0, 0, ways * units]), (steps, count, ways * units))
        finals.append([with_shape(state, (ways, count, units)) for state in last])
    results = itertools.chain([x], (b.concat(part, 0) for part in zip(*finals, strict=True)))
    return list(itertools.islice(results, len(op.node.outputs)))


def _projected_lstm(op: SymbolOp, units: int, layers: int, ways: int) -> list[Tensor]:
    """An LSTM with a projection, which is multiplied into the recurrent matrix: ONNX has none.

    The first state is a projected one. It enters as further features of the first step.
    """
    b, x, narrow = op.b, op[0], op.attrs.integer("projection_size", least=1)
    steps, count, _ = shape(x)
    widths = [x.size(2), *[ways * narrow] * (layers - 1)]
    total = sum(4 * (dim_of(width) + narrow + 2) + narrow for width in widths) * ways * units
    packed = _Packed(op.weight(1, total), _CELLS["lstm"][1], units)
    matrices = [
        [(packed.take(n), packed.take(narrow), packed.projection(narrow)) for _ in range(ways)]
        for n in widths
    ]
    hidden, cell = (op.weight(i, layers * ways, count, n) for i, n in ((2, narrow), (3, units)))
    finals: list[tuple[Tensor, Tensor]] = []
    for layer in matrices:
        parts = []
        for way, (inward, recurrent, projection) in enumerate(layer):
            place, back = len(finals), projection.squeeze([0]).transpose([1, 0])
            is_first = _steps(x, 0).equal(x.size(0) - 1 if way else 0).cast(x.dtype)
            y, last, kept = b.ops(
                "LSTM",
                3,
                b.concat([x, is_first * hidden.slice(place, place + 1)], 2),
                b.concat([inward, recurrent], 2),
                recurrent @ projection,
                b.concat([packed.take(1), packed.take(1)], 0).reshape([1, -1]),
                None,
                None,
                cell.slice(place, place + 1),
                hidden_size=units,
                direction="reverse" if way else "forward",
            )
            parts.append(with_shape(y, (steps, 1, count, units)).squeeze([1]) @ back)
            finals.append(
                (with_shape(last, (1, count, units)) @ back, with_shape(kept, (1, count, units)))
            )
        x = b.concat(parts, 2)
    return [x, *(b.concat(part, 0) for part in zip(*finals, strict=True))][: len(op.node.outputs)]


def _sequences(op: SymbolOp) -> tuple[Tensor, int, Tensor | None]:
    """The data, the axis of its steps, and each sample's length, shaped to broadcast with it."""
    x, axis = op[0], int(op.attrs.choice("axis", "0 1"))
    if rank(x) < 2:
        raise NodeError("needs an axis of steps and one of samples")
    if not op.attrs.flag("use_sequence_length"):
        return x, axis, None
    lengths = op.shaped(1, [shape(x)[1 - axis]]).cast(DataType.INT64)
    return x, axis, lengths.unsqueeze([a for a in range(rank(x)) if a != 1 - axis])


def _steps(x: Tensor, axis: int) -> Tensor:
    return x.b.arange(x.size(axis)).unsqueeze([a for a in range(rank(x)) if a != axis])


@lowers("SequenceMask")
def _sequence_mask(op: SymbolOp) -> Tensor:
    x, axis, lengths = _sequences(op)
    if lengths is None:
        return x
    return with_shape(
        op.b.where(_steps(x, axis) < lengths, x, op.attrs.number("value", 0.0)), shape(x)
    )


@lowers("SequenceLast")
def _sequence_last(op: SymbolOp) -> Tensor:
    x, axis, lengths = _sequences(op)
    if lengths is None:
        return x.op("Gather", -1, axis=axis)
    places = (lengths - 1).expand([1 if a == axis else x.size(a) for a in range(rank(x))])
    y = x.op("GatherElements", places, axis=axis).squeeze([axis])
    return with_shape(y, shape(x)[:axis] + shape(x)[axis + 1 :])


@lowers("SequenceReverse")
def _sequence_reverse(op: SymbolOp) -> Tensor:
    x, axis, lengths = _sequences(op)
    if lengths is None:
        return with_shape(x.slice(-1, -END, axis, -1), shape(x))
    steps = _steps(x, axis)
    places = op.b.where(steps < lengths, lengths - 1 - steps, steps).expand(x.shape)
    return with_shape(x.op("GatherElements", places, axis=axis), shape(x))
