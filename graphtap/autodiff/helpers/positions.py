"""Shapes and positions at run time, for rules that must work without knowing a rank."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.registry import Op
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.tensor_methods import Ints


def rank(x: Tensor) -> int | Tensor:
    return x.shape.op("Size") if x.rank is None else x.rank


def axes_from(x: Tensor, axis: int) -> Ints:
    """`axis` and all the later axes of `x`."""
    if axis < 0:
        return list(range(axis, 0))
    return x.b.op("Range", axis, rank(x), 1) if x.rank is None else list(range(axis, x.rank))


def product(sizes: Tensor) -> Tensor:
    """The product of a vector of sizes, which may be empty."""
    return sizes.b.ints([1, sizes]).reduce("ReduceProd")


def around(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The sizes before an axis, and those after it."""
    after = x.b.ints([]) if axis == -1 else x.op("Shape", start=axis + 1)
    return x.op("Shape", end=axis), after


def rows(x: Tensor) -> Tensor:
    """A matrix whose rows are the vectors along the last axis."""
    return x if x.rank == 2 else x.op("Flatten", axis=-1)


def swap_last(x: Tensor) -> Tensor:
    """Transpose each matrix of a stack. A vector stays as it is."""
    if x.rank is not None:
        return x.transpose([*range(x.rank - 2), *reversed(range(x.rank)[-2:])])
    batch, last = x.op("Shape", end=-2), x.op("Shape", start=-2)
    stack = x.reshape([product(batch), product(last.slice(0, -1)), x.size(-1)])
    return stack.transpose([0, 2, 1]).reshape([batch, last.slice(-1, -3, 0, -1)])


def spread(grad: Tensor, x: Tensor) -> Tensor:
    """`grad`, broadcast against `x`."""
    if x.dims is not None and 0 in x.dims:
        # The runtime's optimiser drops an Expand from size 1 to size 0.
        return grad * x.cast(grad.dtype)
    return grad if x.dims is not None and grad.dims == x.dims else grad.expand(x.shape)


def padded(x: Tensor, axes: Ints, before: Ints, after: Ints, fill: float | None = None) -> Tensor:
    """Pad some axes. The runtime's optimiser misreads a Pad that has `axes` after a Transpose."""
    zeros = x.b.ints([0] * x.rank) if x.rank is not None else x.shape * 0
    pads = [zeros.op("ScatterElements", x.b.ints(axes), x.b.ints(side)) for side in (before, after)]
    return x.op("Pad", pads, fill)


def positions(x: Tensor) -> Tensor:
    """The flat index of each element, in the shape of `x`."""
    return x.b.arange(x.op("Size")).reshape(x.shape)


def add_at(shape: Ints, indices: Tensor, grad: Tensor, axis: int = 0) -> Tensor:
    """Zeros of `shape`, plus each element of `grad` at its index on `axis`."""
    # The runtime's ScatterND lets its threads race on repeated indices. ScatterElements does not.
    terms = wide(grad)
    sums = (
        terms.like(0)
        .expand(shape)
        .op("ScatterElements", indices, terms, axis=axis, reduction="add")
    )
    return sums.cast(grad.dtype)


def overwrites(targets: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
    """Two masks for writes to `targets` in `flat`: the final writes, and the unwritten places."""
    # CUDA's ScatterElements goes by the size of a type alone, so a reduction needs floats.
    order = positions(targets).cast(DataType.DOUBLE)
    last = order.like(-1).expand(flat.shape).op("ScatterElements", targets, order, reduction="max")
    return last.op("Gather", targets).equal(order), last < 0


def send_back(grad: Tensor, sources: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, given the flat index in it that each element of `grad` came from."""
    return add_at([x.op("Size")], sources.reshape([-1]), grad.reshape([-1])).reshape(x.shape)


def ungather(grad: Tensor, indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """The gradient of `x`, where `grad` is that of `Gather(x, indices, axis)`."""
    before, after = map(product, around(x, axis))
    count = indices.op("Size")
    spread = indices.reshape([1, count, 1]).expand([before, count, after])
    sums = add_at([before, x.size(axis), after], spread, grad.reshape([before, count, after]), 1)
    return sums.reshape(x.shape)


def from_positions(op: Op, grad: Tensor) -> Tensor:
    """The rule for any operator that only picks elements of its first input.

    Running the operator on the positions of the elements shows where each one came from.
    """
    sources = positions(op.input).op(op.node.op_type, *op.inputs[1:], **op.node.attributes)
    return send_back(grad, sources, op.input)
