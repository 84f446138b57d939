"""Shapes and positions at run time, for rules that must work without knowing a rank."""

from __future__ import annotations

from graphtap.autodiff.rules.numerics import wide
from graphtap.graph.builder import Ints, Tensor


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
    """Transpose each matrix of a stack."""
    if x.rank is not None:
        return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])
    batch, height, width = x.op("Shape", end=-2), x.size(-2), x.size(-1)
    swapped = x.reshape([product(batch), height, width]).transpose([0, 2, 1])
    return swapped.reshape([batch, width, height])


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
