"""Operators that read or write at indices. Indices may repeat, and may be negative."""

from __future__ import annotations

from collections.abc import Callable

from graphtap.autodiff.helpers.numerics import masked, nonzero, wide
from graphtap.autodiff.helpers.positions import (
    add_at,
    from_positions,
    overwrites,
    positions,
    send_back,
    ungather,
)
from graphtap.autodiff.helpers.second_order import first_order_only
from graphtap.autodiff.helpers.unsupported import unsupported
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

rule(["GatherND", "Compress"])(from_positions)


@rule("Gather")
def gather(op: Op, grad: Tensor) -> Tensor:
    return ungather(grad, op[1], op.input, op.attr("axis", 0))


@rule("GatherElements")
def gather_elements(op: Op, grad: Tensor) -> Tensor:
    return add_at(op.input.shape, op[1], grad, op.attr("axis", 0))


def _output(op: Op, index: int) -> Tensor:
    """An output of the node, which is computed again if the model left it out."""
    given = op.outputs[index] if index < len(op.outputs) else None
    if given is not None:
        return given
    count = max(index + 1, len(op.outputs))
    return op.b.ops(op.node.op_type, count, *op.inputs, **op.node.attributes)[index]


@rule("TopK")
def top_k(op: Op, grad: Tensor, _: None) -> Tensor:
    return add_at(op.input.shape, _output(op, 1), grad, op.attr("axis", -1))


@rule("Unique")
def unique(op: Op, grad: Tensor, *_: None) -> Tensor:
    """The gradient goes to the first occurrence."""
    axis, first = op.attr("axis"), _output(op, 1)
    if axis is None:
        return send_back(grad, first, op.input)
    return ungather(grad, first, op.input, axis)


@rule("OneHot")
def one_hot(op: Op, grad: Tensor) -> list[Tensor | None]:
    """Indices and depth count as integers, whatever their type."""
    indices, depth = op[0].cast(DataType.INT64), op[1].cast(DataType.INT64)
    hot = indices.op("OneHot", depth, [0, 1], axis=op.attr("axis")).equal(1)
    sums = [masked(wide(grad), where).sum().reshape([1]) for where in (~hot, hot)]
    return [None, None, op.b.concat(sums, 0)]


@rule("ScatterElements")
def scatter_elements(op: Op, grad: Tensor) -> list[Tensor | None]:
    return _scatter(op, grad, lambda x: x.op("GatherElements", op[1], axis=op.attr("axis", 0)))


@rule("ScatterND")
def scatter_nd(op: Op, grad: Tensor) -> list[Tensor | None]:
    return _scatter(op, grad, lambda x: x.op("GatherND", op[1]))


def _scatter(op: Op, grad: Tensor, read: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
    """The gradients of a scatter. `read` gathers the elements that the updates land on."""
    reduction = op.attr("reduction", "none")
    if reduction == "add":
        return [grad, None, read(grad)]
    if reduction not in _REDUCTIONS:
        raise unsupported(op, f"the reduction {reduction!r}")
    targets = read(positions(op[0])).reshape([-1])
    flat = [wide(x).reshape([-1]) for x in (grad, op[0], op[2])]
    to_data, to_updates = _REDUCTIONS[reduction](reduction, targets, *flat)
    return [to_data.reshape_like(op[0]), None, to_updates.reshape_like(op[2])]


def _overwritten(
    _: str, targets: Tensor, grad: Tensor, data: Tensor, updates: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the updates to one element, only the last counts."""
    won, untouched = overwrites(targets, grad)
    return masked(grad, untouched), masked(grad.op("Gather", targets), won)


def _multiplied(
    _: str, targets: Tensor, grad: Tensor, data: Tensor, updates: Tensor
) -> tuple[Tensor, Tensor]:
    factors, zero = nonzero(updates), updates.equal(0).cast(grad.dtype)
    scaled = grad.op("ScatterElements", targets, factors, reduction="mul")
    zeros = add_at(grad.shape, targets, zero)
    to_updates = (scaled * data).op("Gather", targets) / factors
    no_other_zero = zeros.op("Gather", targets).equal(zero)
    name = "a scatter with the reduction 'mul'"
    return (
        first_order_only(masked(scaled, zeros.equal(0)), name),
        first_order_only(masked(to_updates, no_other_zero), name),
    )


def _extreme(
    reduction: str, targets: Tensor, grad: Tensor, data: Tensor, updates: Tensor
) -> tuple[Tensor, Tensor]:
    """Elements that tie share the gradient equally."""
    best = data.op("ScatterElements", targets, updates, reduction=reduction)
    stayed, won = data.equal(best), updates.equal(best.op("Gather", targets))
    share = grad / (stayed.cast(grad.dtype) + add_at(grad.shape, targets, won.cast(grad.dtype)))
    return masked(share, stayed), masked(share.op("Gather", targets), won)


_REDUCTIONS = {"none": _overwritten, "mul": _multiplied, "max": _extreme, "min": _extreme}


@rule("TensorScatter")
def tensor_scatter(op: Op, grad: Tensor) -> list[Tensor]:
    cache, update = op[0], op[1]
    # Number the elements of both inputs in one series, and see where each one lands.
    old = cache.op("Size")
    sources = positions(cache).op(
        "TensorScatter", positions(update) + old, op.optional(2), **op.node.attributes
    )
    sizes = op.b.ints([old, update.op("Size")])
    both = add_at([sizes.sum()], sources.reshape([-1]), grad.reshape([-1]))
    to_cache, to_update = op.b.ops("Split", 2, both, sizes)
    return [to_cache.reshape_like(cache), to_update.reshape_like(update)]
