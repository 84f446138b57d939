"""Indexing, by NumPy's rules for slices, integer arrays and boolean masks."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.compiler.expressions.functions.operands import (
    ExpressionError,
    axis_in,
    check_broadcast,
    differ,
    function,
    rank,
    shape,
    shown,
    size_argument,
    sizes,
    tensor,
)
from graphtap.graph.builder import END, Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.shapes.dims import Dim


class ExpressionIndexError(ExpressionError, IndexError):
    """An index does not fit its tensor."""


def _positions(b: Builder, given: Any, size: Dim, axis: int) -> Tensor:
    """An index as an int64 tensor. A constant one is checked against the axis."""
    if not isinstance(given, Tensor | list | tuple) or not _has_tensor(given):
        array = np.asarray(given)
        if array.size and array.dtype.kind not in "iu":
            raise ExpressionIndexError(f"{given!r:.60} is no index: those are whole numbers.")
        if isinstance(size, int) and (wrong := array[(array < -size) | (array >= size)]).size:
            raise ExpressionIndexError(
                f"index {wrong[0]} is out of range for axis {axis}, which has size {size}."
            )
        return b.const(array, DataType.INT64)
    index = tensor(b, given)
    if not index.dtype.is_integer():
        raise ExpressionIndexError(f"an index holds integers, not {index.dtype.numpy()}.")
    return index.cast(DataType.INT64)


def _has_tensor(given: Any) -> bool:
    items = given if isinstance(given, list | tuple) else [given]
    return any(isinstance(item, Tensor) for item in items)


def _mask(b: Builder, item: Any) -> Tensor | None:
    """The item as a boolean tensor, if it is a mask."""
    if item is None or item is ... or isinstance(item, slice):
        return None
    if not _has_tensor(item) and np.asarray(item).dtype != bool:
        return None
    mask = tensor(b, item)
    if mask.dtype == DataType.BOOL and not rank(mask):
        raise ExpressionIndexError("one boolean is no index. Use `np.where`.")
    return mask if mask.dtype == DataType.BOOL else None


def _sliced(x: Tensor, axis: int, item: slice) -> Tensor:
    step = 1 if item.step is None else size_argument(item.step)
    if not isinstance(step, int) or step == 0:
        raise ExpressionIndexError("the step of a slice is a whole number other than 0.")
    if item.start is None and item.stop is None and step == 1:
        return x
    start = (0 if step > 0 else -1) if item.start is None else size_argument(item.start)
    stop = (END if step > 0 else -END) if item.stop is None else size_argument(item.stop)
    size = x.size(axis)
    if step < 0 and item.start is not None and not (isinstance(start, int) and start >= -1):
        # From before the first element NumPy takes nothing, and ONNX takes that element.
        before = start + size < 0
        if isinstance(before, Tensor):
            stop = x.b.where(before, x.b.const(0), stop)
        elif before:
            start, stop, step = 0, 0, 1
    return x.slice([start], [stop], [axis], [step])


def _per_axis(b: Builder, x: Tensor, index: tuple[Any, ...]) -> list[Any]:
    """The items of an index with `...` written out after it, and each mask as its positions."""
    masks = [_mask(b, item) for item in index]
    widths = [
        0 if item is None or item is ... else 1 if mask is None else rank(mask)
        for item, mask in zip(index, masks, strict=True)
    ]
    if sum(item is ... for item in index) > 1:
        raise ExpressionIndexError("an index may have one `...`.")
    if sum(widths) > rank(x):
        raise ExpressionIndexError(f"{shown(shape(x))} has no {sum(widths)} axes to index.")
    items: list[Any] = []
    axis = 0
    for item, mask, width in zip(index, masks, widths, strict=True):
        if item is ...:
            width = rank(x) - sum(widths)
            # The `...` stays, since it separates arrays even where it stands for no axis.
            items += [..., *[slice(None)] * width]
        elif mask is not None:
            if any(map(differ, shape(mask), shape(x)[axis:])):
                raise ExpressionIndexError(
                    f"a mask of shape {shown(shape(mask))} does not fit {shown(shape(x))}."
                )
            # The reshape fails in a run where the mask is smaller than the axes.
            found = mask.reshape(sizes(x)[axis : axis + width]).op("NonZero")
            items += [found.op("Gather", row) for row in range(width)]
        elif item is None or isinstance(item, slice):
            items.append(item)
        else:
            items.append(_positions(b, item, shape(x)[axis], axis))
        axis += width
    return items


@function("getitem")
def getitem(b: Builder, a: Tensor, index: Any) -> Tensor:
    items = _per_axis(b, a, index if isinstance(index, tuple) else (index,))
    places = [place for place, item in enumerate(items) if isinstance(item, Tensor)]
    adjacent = places == list(range(min(places, default=0), max(places, default=-1) + 1))
    picks: dict[int, Tensor] = {}
    for axis, item in enumerate(item for item in items if item is not ...):
        if item is None:
            a = a.unsqueeze([axis])
        elif isinstance(item, slice):
            a = _sliced(a, axis, item)
        else:
            picks[axis] = item
    arrays = {axis: index for axis, index in picks.items() if rank(index)}
    for axis in sorted(picks.keys() - arrays.keys(), reverse=True):
        a = a.op("Gather", picks[axis], axis=axis)
    if not arrays:
        return a
    gone = picks.keys() - arrays.keys()
    axes = [axis - sum(other < axis for other in gone) for axis in arrays]
    return _picked(a, axes, list(arrays.values()), min(picks) if adjacent else 0)


def _picked(x: Tensor, axes: list[int], indices: list[Tensor], place: int) -> Tensor:
    """The elements at integer arrays that broadcast together, with their axes at `place`."""
    b, rest = x.b, [axis for axis in range(rank(x)) if axis not in axes]
    check_broadcast(*(index.dims for index in indices))
    if len(axes) == 1:
        x, at = x.op("Gather", indices[0], axis=axes[0]), axes[0]
    else:
        zeros = sum((index * 0 for index in indices[1:]), indices[0] * 0)
        coordinates = b.concat([(index + zeros).unsqueeze([-1]) for index in indices], -1)
        x, at = x.transpose([*axes, *rest]).op("GatherND", coordinates), 0
    count = max(map(rank, indices))
    others = [axis for axis in range(len(rest) + count) if not at <= axis < at + count]
    return x.transpose([*others[:place], *range(at, at + count), *others[place:]])


@function("take")
def take(b: Builder, a: Any, indices: Any, axis: Any = None) -> Tensor:
    x = tensor(b, a)
    x, along = (x.reshape([-1]), 0) if axis is None else (x, axis_in(axis, rank(x)))
    return x.op("Gather", _positions(b, indices, shape(x)[along], along), axis=along)


@function("take_along_axis")
def take_along_axis(b: Builder, arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    x = tensor(b, arr)
    x, along = (x.reshape([-1]), 0) if axis is None else (x, axis_in(axis, rank(x)))
    index = _positions(b, indices, shape(x)[along], along)
    if rank(index) != rank(x):
        raise ExpressionError(f"the indices need the {rank(x)} axes of the tensor.")

    def others(y: Tensor) -> list[Any]:
        return [1 if i == along else size for i, size in enumerate(sizes(y))]

    own, given = (shape(y)[:along] + shape(y)[along + 1 :] for y in (x, index))
    check_broadcast(own, given)
    if own != given:
        x, index = x.expand(others(index)), index.expand(others(x))
    return x.op("GatherElements", index, axis=along)
