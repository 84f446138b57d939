"""Operators that move, copy or drop elements."""

from __future__ import annotations

import numpy as np

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import (
    from_positions,
    padded,
    ungather,
)
from graphtap.autodiff.registry import Op, rule
from graphtap.graph import facts
from graphtap.graph.builder import Tensor


@rule(["Reshape", "Flatten", "Squeeze", "Unsqueeze"])
def reshape(op: Op, grad: Tensor) -> Tensor:
    before, after = op.input.dims, grad.dims
    if before is None or after is None or before == after:
        return grad.reshape_like(op.input)
    # A size of 0 is copied from the gradient. Reading the input's shape would keep it from fusing.
    sizes = [0 if after[axis : axis + 1] == (size,) else size for axis, size in enumerate(before)]
    if 0 in before or not all(isinstance(size, int) for size in sizes):
        return grad.reshape_like(op.input)
    return grad.op("Reshape", op.b.const(sizes, facts.DataType.INT64))


@rule("Expand", broadcasts=True)
def expand(op: Op, grad: Tensor) -> Tensor:
    return grad


@rule("Transpose")
def transpose(op: Op, grad: Tensor) -> Tensor:
    perm = op.attr("perm")
    return grad.transpose(np.argsort(perm).tolist()) if perm else grad.op("Transpose")


@rule("Concat")
def concat(op: Op, grad: Tensor) -> list[Tensor]:
    axis, count = op.attr("axis"), len(op.inputs)
    if count == 1:
        return [grad]
    sizes = op.b.ints([op[i].size(axis) for i in range(count)])
    return op.b.ops("Split", count, grad, sizes, axis=axis)


@rule("Split")
def split(op: Op, *grads: Tensor | None) -> Tensor:
    parts = [
        op.b[value].zeros_like() if grad is None else grad
        for value, grad in zip(op.node.outputs, grads, strict=True)
    ]
    return op.b.concat(parts, op.attr("axis", 0))


@rule("Slice")
def slice_(op: Op, grad: Tensor) -> Tensor:
    starts = facts.argument(op.node, 1)
    if starts is None:
        return from_positions(op, grad)
    axes = facts.int_argument(op.node, 3, default=list(range(len(starts))))
    steps = facts.int_argument(op.node, 4, default=[1] * len(starts))
    if axes is None or steps is None:
        return from_positions(op, grad)
    if all(step == 1 for step in steps):
        return _pad_back(op, grad, axes)
    if len(axes) > 1:
        return from_positions(op, grad)
    taken = op.b.arange(op.input.size(axes[0])).slice(op[1], op[2], 0, steps)
    return ungather(grad, taken, op.input, axes[0])


def _pad_back(op: Op, grad: Tensor, axes: list[int]) -> Tensor:
    if not axes:
        return grad
    sizes, starts = op.input.shape.op("Gather", axes), op[1].cast(facts.DataType.INT64)
    before = op.b.where(starts < 0, starts + sizes, starts)
    # The runtime's Min and Max misorder some int64 values beyond 32 bits.
    before = op.b.where(before < 0, 0, op.b.where(before > sizes, sizes, before))
    after = sizes - before - grad.shape.op("Gather", axes)
    return padded(grad, axes, before, after)


@rule("Tile")
def tile(op: Op, grad: Tensor) -> Tensor:
    x, repeats = op[0], op[1]
    pairs = op.b.concat([repeats.unsqueeze(1), x.shape.unsqueeze(1)], 1).reshape([-1])
    if x.rank is not None:
        return grad.reshape(pairs).sum(list(range(0, 2 * x.rank, 2)))
    return grad.reshape(pairs).sum(op.b.op("Range", 0, pairs.op("Size"), 2))


@rule("Trilu")
def trilu(op: Op, grad: Tensor) -> Tensor:
    return grad.op("Trilu", op.optional(1), upper=op.attr("upper"))


@rule("ReverseSequence")
def reverse_sequence(op: Op, grad: Tensor) -> Tensor:
    return grad.op("ReverseSequence", op[1], **op.node.attributes)


@rule("DepthToSpace")
def depth_to_space(op: Op, grad: Tensor) -> Tensor:
    x, block = op.input, op.attr("blocksize")
    blocks = grad.reshape([x.size(0), grad.size(1), x.size(2), block, x.size(3), block])
    perm = [0, 1, 3, 5, 2, 4] if op.attr("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return blocks.transpose(perm).reshape_like(x)


@rule("SpaceToDepth")
def space_to_depth(op: Op, grad: Tensor) -> Tensor:
    return grad.op("DepthToSpace", blocksize=op.attr("blocksize"), mode=op.attr("mode"))


@rule("Range")
def range_(op: Op, grad: Tensor) -> list[Tensor | None]:
    grad = wide(grad)
    steps = op.b.arange(grad.size(0)).cast(grad.dtype)
    return [grad.sum().reshape_like(op[0]), None, (grad * steps).sum().reshape_like(op[2])]
