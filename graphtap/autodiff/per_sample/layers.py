"""The rows of the usual layers' weights, at about the cost of their summed gradient.

Each function returns None for a node that it does not cover.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.helpers.channels import by_channel
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import add_at, swap_last
from graphtap.autodiff.helpers.sizes import Size, product
from graphtap.autodiff.per_sample.splitting import by_sample
from graphtap.autodiff.per_sample.tracing import SampleAxis
from graphtap.autodiff.registry import RULES, Op
from graphtap.autodiff.steps import Sent
from graphtap.graph import operators, topology
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import attribute


@dataclass(frozen=True)
class Meeting:
    """A node where samples meet shared tensors, which `op.wanted` marks."""

    op: Op
    # The gradient of the first output, and where that has its samples.
    grad: Tensor
    at: SampleAxis
    # Where each input has its samples.
    inputs_at: Sequence[SampleAxis | None]
    count: Size
    # The nodes through which the gradient goes on to the weights.
    path: Container[ir.Node]

    @property
    def shared(self) -> list[int]:
        return [index for index, wanted in enumerate(self.op.wanted) if wanted]

    def split_grad(self) -> Tensor:
        return by_sample(self.grad, self.at, self.count)

    def split_input(self, index: int) -> Tensor | None:
        at = self.inputs_at[index]
        return None if at is None else by_sample(self.op[index], at, self.count)


def _applied_rule(op: Op, grad: Tensor) -> Sequence[Tensor | None]:
    found = RULES[op.node.domain, op.node.op_type].function(op, grad)
    return [found] if found is None or isinstance(found, Tensor) else found


def _is_same_for_all(meeting: Meeting, index: int) -> bool:
    """Whether an input that broadcasts to the output does so along the samples."""
    own, rank = meeting.op[index].dims, meeting.grad.rank or 0
    return own is not None and ((1,) * rank + own)[meeting.at.axis - rank] == 1


def _summed_to(meeting: Meeting, terms: Tensor, x: Tensor) -> Tensor:
    """The rows of `x`, from a gradient in the shape of the output that `x` was broadcast to."""
    rows = by_sample(terms, meeting.at, meeting.count)
    return unbroadcast(rows, x.expand([rows.size(0), *[1] * (terms.rank or 0)]))


def _broadcast(meeting: Meeting) -> Sent | None:
    """Biases, scales and tables of positions: the rule, as if each sample had its own copy."""
    op, y = meeting.op, meeting.op.output
    if not all(_is_same_for_all(meeting, index) for index in meeting.shared):
        return None
    inputs = list(op.inputs)
    for index in meeting.shared:
        inputs[index] = op.b.shaped_like(op[index].expand(y.shape), y).cast(op[index].dtype)
    found = _applied_rule(replace(op, inputs=inputs), meeting.grad)
    return [
        (op[index].value, _summed_to(meeting, op.b.shaped_like(terms, wide(y)), op[index]))
        for index, terms in enumerate(found)
        if terms is not None and op.needs(index)
    ]


def _dense(meeting: Meeting) -> Sent | None:
    op, sent = meeting.op, []
    for index in meeting.shared:
        if index == 2:
            if not _is_same_for_all(meeting, 2):
                return None
            rows = _summed_to(meeting, meeting.grad, op[2])
            sent.append((op[2].value, _scaled(rows, op.attr("beta", 1.0))))
            continue
        x, w = meeting.split_input(1 - index), op[index]
        if x is None or w.rank != 2:
            return None
        flips = [bool(op.attr("transA", 0)), bool(op.attr("transB", 0))]
        # Bring it to `x @ w`. A weight on the left is one on the right of the transposed product.
        x = swap_last(x) if flips[1 - index] == bool(index) else x
        grad = meeting.split_grad() if index else swap_last(meeting.split_grad())
        x, grad = (_as_matrices(t) for t in (x, _scaled(grad, op.attr("alpha", 1.0))))
        held, transposed = _before_transpose(w.value, meeting.path)
        flipped = (flips[index] == bool(index)) != transposed
        sent.append((held, swap_last(grad) @ x if flipped else swap_last(x) @ grad))
    return sent


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _as_matrices(x: Tensor) -> Tensor:
    """One matrix for each sample, whose rows are its vectors along the last axis."""
    assert x.rank is not None
    vectors = product(x.size(axis) for axis in range(1, x.rank - 1))
    return x if x.rank == 3 else x.reshape([x.size(0), vectors, x.size(-1)])


def _before_transpose(w: ir.Value, path: Container[ir.Node]) -> tuple[ir.Value, bool]:
    """The matrix that `w` is the transpose of, if any. Transposing all its rows would be slow."""
    node = w.producer()
    if node is None or node not in path or (node.domain, node.op_type) != ("", "Transpose"):
        return w, False
    swaps = attribute(node, "perm", [1, 0]) == [1, 0] and RULES["", "Transpose"].built_in
    return (topology.inputs_of(node)[0], True) if swaps else (w, False)


def _embedding(meeting: Meeting) -> Sent | None:
    table, indices = meeting.op[0], meeting.split_input(1)
    if indices is None or meeting.op.attr("axis", 0) or table.rank is None:
        return None
    assert indices.rank is not None
    width = product(table.size(axis) for axis in range(1, table.rank))
    count, each = indices.size(0), product(indices.size(a) for a in range(1, indices.rank))
    places = indices.reshape([count, each, 1]).expand([count, each, width])
    terms = meeting.split_grad().reshape([count, each, width])
    return [(table.value, add_at([count, table.size(0), width], places, terms, 1))]


def _one_at_a_time(meeting: Meeting) -> Sent | None:
    """Convolutions and normalisations by channel: the rule, in a loop over the samples."""
    op, x = meeting.op, meeting.split_input(0)
    if x is None or any(meeting.inputs_at[1:]):
        return None
    grad = meeting.split_grad()

    def of_sample(i: Tensor) -> list[Tensor]:
        own = grad.op("Gather", i)
        # These rules read no more of the output than its shape.
        one = replace(op, inputs=[x.op("Gather", i), *op.inputs[1:]], outputs=[own])
        found = _applied_rule(one, own)
        return [g for index, g in enumerate(found) if g is not None and op.needs(index)]

    rows = op.b.loop(meeting.count, [], of_sample)
    return [(op[index].value, row) for index, row in zip(meeting.shared, rows, strict=True)]


def _convolution(meeting: Meeting) -> Sent | None:
    """A pointwise convolution is one product for all samples."""
    op, x, kernel = meeting.op, meeting.op.input, meeting.op[1].dims
    plain = meeting.at == meeting.inputs_at[0] == SampleAxis(0) and not any(meeting.inputs_at[1:])
    steps = {*(kernel or (0, 0, 0))[2:], *op.attr("strides", []), op.attr("group", 1)}
    if not plain or steps != {1} or any(op.attr("pads", [])):
        return _one_at_a_time(meeting)
    grad, pixels = by_channel(wide(meeting.grad)), by_channel(wide(x))
    rows = {1: grad @ swap_last(pixels), 2: grad.sum(2)}
    return [(op[index].value, rows[index]) for index in meeting.shared]


_BROADCASTING = "Add Clip Div Expand Max Mean Min Mul PRelu Pow Sub Sum Where "
_LAYER_NORMS = "LayerNormalization RMSNormalization SimplifiedLayerNormalization"

LAYER_ROWS: dict[str, Callable[[Meeting], Sent | None]] = {
    **dict.fromkeys(operators.named(_BROADCASTING + _LAYER_NORMS), _broadcast),
    **dict.fromkeys(operators.CHANNEL_NORMS | {"ConvTranspose"}, _one_at_a_time),
    "Conv": _convolution,
    "Gather": _embedding,
    "Gemm": _dense,
    "MatMul": _dense,
}
