"""Functions that reshape, reorder, repeat or join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphtap.compiler.expressions.functions.operands import (
    ExpressionError,
    axes_in,
    axis_in,
    common_type,
    differ,
    function,
    integer,
    rank,
    shape,
    shown,
    size_argument,
    sizes,
    tensor,
    widened,
)
from graphtap.graph import facts
from graphtap.graph.builder import END, Builder, Tensor
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim


def _size_list(given: Any) -> list[int | Tensor]:
    several = isinstance(given, tuple | list) or (isinstance(given, np.ndarray) and given.ndim)
    return [size_argument(size) for size in (given if several else [given])]


def _dim(size: int | Tensor) -> Dim:
    """What is known of a size before the run."""
    data = size if isinstance(size, int) else facts.data_of(size.value)
    known: Dim | None = data.item() if isinstance(data, np.ndarray) else data
    return dims.unknown() if known is None else known


@function("size")
def size(b: Builder, a: Tensor, axis: int) -> Tensor:
    return a.shape.op("Gather", axis_in(axis, rank(a)))


@function("arange")
def arange(b: Builder, start: Any, stop: Any = None, step: Any = 1) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if type(step) is int and step == 0:
        raise ExpressionError("the step is zero.")
    return b.op("Range", *map(size_argument, (start, stop, step)))


@function("reshape")
def reshape(b: Builder, a: Tensor, shape: Any) -> Tensor:
    target = _size_list(shape)
    wanted = list(map(_dim, target))
    if wanted.count(-1) > 1 or any(isinstance(d, int) and d < -1 for d in wanted):
        raise ExpressionError(f"the shape {shown(wanted)} may have one -1, and no other below 0.")
    if a.dims is not None:
        have, known = dims.product(a.dims), dims.product(d for d in wanted if d != -1)
        if -1 not in wanted:
            fits = not differ(have, known)
        elif isinstance(have, int) and isinstance(known, int):
            fits = known != 0 and have % known == 0
        else:
            fits = known != 0
        if not fits:
            raise ExpressionError(f"the shape {shown(a.dims)} cannot become {shown(wanted)}.")
    return a.reshape(target)


@function("ravel")
def ravel(b: Builder, a: Tensor) -> Tensor:
    return a.reshape([-1])


@function("transpose", "permute_dims")
def transpose(b: Builder, a: Tensor, axes: Any = None) -> Tensor:
    order = list(range(rank(a)))[::-1] if axes is None else axes_in(tuple(axes), rank(a))
    if len(order) != rank(a):
        raise ExpressionError(f"the order {list(axes)} does not name all {rank(a)} axes.")
    return a.transpose(order)


@function("swapaxes")
def swapaxes(b: Builder, a: Tensor, axis1: int, axis2: int) -> Tensor:
    order, i, j = list(range(rank(a))), axis_in(axis1, rank(a)), axis_in(axis2, rank(a))
    order[i], order[j] = j, i
    return a.transpose(order)


@function("moveaxis")
def moveaxis(b: Builder, a: Tensor, source: Any, destination: Any) -> Tensor:
    moved, places = axes_in(source, rank(a)), axes_in(destination, rank(a))
    if len(moved) != len(places):
        raise ExpressionError("source and destination must have as many axes.")
    order = [axis for axis in range(rank(a)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return a.transpose(order)


@function("squeeze")
def squeeze(b: Builder, a: Tensor, axis: Any = None) -> Tensor:
    """Without `axis`, a dynamic axis stays, even in a run where its size is 1."""
    ones = [i for i, dim in enumerate(shape(a)) if dim == 1]
    axes = ones if axis is None else axes_in(axis, rank(a))
    if any(differ(shape(a)[i], 1) for i in axes):
        raise ExpressionError(f"axis {axis} of {shown(shape(a))} does not have size 1.")
    return a.squeeze(axes) if axes else a


@function("expand_dims")
def expand_dims(b: Builder, a: Tensor, axis: Any) -> Tensor:
    count = len(axis) if isinstance(axis, tuple | list) else 1
    return a.unsqueeze(sorted(axes_in(axis, rank(a) + count))) if count else a


@function("broadcast_to")
def broadcast_to(b: Builder, array: Any, shape: Any) -> Tensor:
    x, target = tensor(b, array), _size_list(shape)
    wanted, own = list(map(_dim, target)), x.dims or ()
    pairs = zip(own[::-1], wanted[::-1], strict=False)
    if len(own) > len(wanted) or any(d != 1 and differ(d, to) for d, to in pairs):
        raise ExpressionError(f"the shape {shown(own)} does not broadcast to {shown(wanted)}.")
    # The reshape fails in a run where the tensor is larger than the shape.
    return widened(x).expand(target).reshape(target).cast(x.dtype)


@function("flip")
def flip(b: Builder, m: Tensor, axis: Any = None) -> Tensor:
    axes = axes_in(axis, rank(m))
    count = len(axes)
    return m.slice([-1] * count, [-END] * count, axes, [-1] * count) if axes else m


@function("tile")
def tile(b: Builder, A: Tensor, reps: Any) -> Tensor:
    counts = _size_list(reps)
    x = A.unsqueeze(list(range(len(counts) - rank(A)))) if len(counts) > rank(A) else A
    counts = [1] * (rank(x) - len(counts)) + counts
    return widened(x).op("Tile", b.ints(counts)).cast(A.dtype) if counts else x


@function("repeat")
def repeat(b: Builder, a: Tensor, repeats: Any, axis: Any = None) -> Tensor:
    x, along = (a.reshape([-1]), 0) if axis is None else (a, axis_in(axis, rank(a)))
    count, target = size_argument(repeats), sizes(x)
    target[along] = target[along] * count
    copies = widened(x).unsqueeze([along + 1]).expand([count] + [1] * (rank(x) - along - 1))
    return copies.reshape(target).cast(a.dtype)


def _parts(b: Builder, arrays: Any) -> list[Tensor]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise ExpressionError("it takes a list with at least one tensor.")
    dtype = common_type(b, arrays)
    return [tensor(b, x, dtype) for x in arrays]


def _check_alike(parts: Sequence[Tensor], but: int | None = None) -> None:
    shapes = list(map(shape, parts))
    for own in shapes[1:]:
        pairs = enumerate(zip(shapes[0], own, strict=False))
        if len(own) != len(shapes[0]) or any(i != but and differ(*pair) for i, pair in pairs):
            raise ExpressionError(f"the shapes {shown(shapes[0])} and {shown(own)} do not match.")


@function("concatenate", "concat")
def concatenate(b: Builder, arrays: Any, axis: Any = 0) -> Tensor:
    parts = _parts(b, arrays)
    if axis is None:
        parts, axis = [x.reshape([-1]) for x in parts], 0
    along = axis_in(axis, rank(parts[0]))
    _check_alike(parts, but=along)
    return b.concat(parts, along)


@function("stack")
def stack(b: Builder, arrays: Any, axis: int = 0) -> Tensor:
    parts = _parts(b, arrays)
    _check_alike(parts)
    along = axis_in(axis, rank(parts[0]) + 1)
    return b.concat([x.unsqueeze([along]) for x in parts], along)


def _at_least(x: Tensor, count: int) -> Tensor:
    return x.unsqueeze(list(range(count - rank(x)))) if rank(x) < count else x


@function("hstack")
def hstack(b: Builder, tup: Any) -> Tensor:
    parts = [_at_least(x, 1) for x in _parts(b, tup)]
    return concatenate(b, parts, min(rank(parts[0]) - 1, 1))


@function("vstack")
def vstack(b: Builder, tup: Any) -> Tensor:
    return concatenate(b, [_at_least(x, 2) for x in _parts(b, tup)])


def _triangle(m: Tensor, k: Any, upper: bool) -> Tensor:
    if not rank(m):
        raise ExpressionError("it takes a tensor with at least one axis.")
    # A vector stands for the square matrix that has it in each row.
    x = widened(m) if rank(m) > 1 else widened(m).expand(sizes(m) * 2)
    return x.op("Trilu", integer(k, "k"), upper=upper).cast(m.dtype)


@function("triu")
def triu(b: Builder, m: Tensor, k: int = 0) -> Tensor:
    return _triangle(m, k, upper=True)


@function("tril")
def tril(b: Builder, m: Tensor, k: int = 0) -> Tensor:
    return _triangle(m, k, upper=False)
