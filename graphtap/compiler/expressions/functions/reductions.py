"""Sums, extremes, norms and orderings along axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.compiler.expressions.functions.operands import (
    ExpressionError,
    axes_in,
    axis_in,
    float_type,
    function,
    given_type,
    integer,
    rank,
    shape,
    widened,
    working_type,
)
from graphtap.graph.builder import END, STOP_IS_EXPECTED, STOPS_GRADIENT, Builder, Tensor
from graphtap.graph.facts import DataType


def _axes(x: Tensor, axis: Any) -> list[int] | None:
    """The axes to reduce. Where the rank is unknown they stay as given, and None means all."""
    if x.rank is not None:
        return axes_in(axis, x.rank)
    given = axis if isinstance(axis, tuple | list) else [axis]
    return None if axis is None else [integer(a, "an axis") for a in given]


def _count(x: Tensor, axes: list[int] | None) -> Tensor:
    """The number of elements that go into each result, in the type of `x`."""
    if axes is None:
        return x.op("Size").cast(x.dtype)
    count = x.like(1)
    for axis in axes:
        size = x.size(axis)
        count = count * (size.cast(x.dtype) if isinstance(size, Tensor) else size)
    return count


def _total_type(x: Tensor, dtype: Any) -> DataType:
    """The type of a sum or a product. Integers and booleans give int64."""
    if dtype is not None:
        return given_type(dtype)
    return x.dtype if x.dtype.is_floating_point() else DataType.INT64


@function("sum")
def sum_(
    b: Builder, a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    result = _total_type(a, dtype)
    return widened(a.cast(result)).sum(_axes(a, axis), keepdims).cast(result)


@function("prod")
def prod(
    b: Builder, a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    result = _total_type(a, dtype)
    return widened(a.cast(result)).reduce("ReduceProd", _axes(a, axis), keepdims).cast(result)


def _mean(x: Tensor, axes: list[int] | None, keepdims: bool) -> Tensor:
    # ReduceMean gives 0 over no elements, where NumPy gives NaN.
    return x.sum(axes, keepdims) / _count(x, axes)


@function("mean")
def mean(
    b: Builder, a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    result = float_type(a) if dtype is None else given_type(dtype)
    return _mean(a.cast(working_type(result)), _axes(a, axis), keepdims).cast(result)


def _deviations(a: Tensor, axes: list[int] | None, ddof: float) -> tuple[Tensor, Tensor]:
    """The differences from the mean, and the degrees of freedom."""
    x = a.cast(working_type(float_type(a)))
    return x - _mean(x, axes, keepdims=True), (_count(x, axes) - ddof).op("Max", x.like(0))


@function("var")
def var(
    b: Builder, a: Tensor, axis: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    centred, freedom = _deviations(a, axes := _axes(a, axis), ddof)
    return ((centred * centred).sum(axes, keepdims) / freedom).cast(float_type(a))


@function("std")
def std(
    b: Builder, a: Tensor, axis: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    centred, freedom = _deviations(a, axes := _axes(a, axis), ddof)
    # Where all elements are equal, a norm has the gradient 0, and a square root would give NaN.
    return (centred.reduce("ReduceL2", axes, keepdims) / freedom.op("Sqrt")).cast(float_type(a))


def _check_not_empty(x: Tensor, axes: list[int] | None) -> None:
    if x.dims is not None and any(x.dims[axis] == 0 for axis in axes or ()):
        raise ExpressionError("an axis has no elements, so it has no extreme.")


def _extreme(op_type: str, a: Tensor, axis: Any, keepdims: bool) -> Tensor:
    x, axes = widened(a), _axes(a, axis)
    _check_not_empty(x, axes)
    result = x.reduce(op_type, axes, keepdims)
    if x.dtype.is_floating_point():
        # The runtime's minimum and maximum skip NaN.
        has_nan = x.op("IsNaN").cast(DataType.FLOAT).sum(axes, keepdims) > 0
        result = a.b.where(has_nan, np.nan, result)
    return result.cast(a.dtype)


@function("max", "amax")
def max_(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _extreme("ReduceMax", a, axis, keepdims)


@function("min", "amin")
def min_(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _extreme("ReduceMin", a, axis, keepdims)


@function("ptp")
def ptp(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    top, bottom = (widened(_extreme(op, a, axis, keepdims)) for op in ("ReduceMax", "ReduceMin"))
    return (top - bottom).cast(a.dtype)


@function("count_nonzero")
def count_nonzero(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum_(b, a.cast(DataType.BOOL), axis, keepdims=keepdims)


@function("any")
def any_(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return count_nonzero(b, a, axis, keepdims=keepdims) > 0


@function("all")
def all_(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return ~any_(b, ~a.cast(DataType.BOOL), axis, keepdims=keepdims)


def _along(a: Tensor, axis: Any) -> tuple[Tensor, int]:
    """A tensor and one of its axes. With None, that is the only axis of the flattened tensor."""
    if axis is None:
        return a.reshape([-1]), 0
    return a, integer(axis, "axis") if a.rank is None else axis_in(axis, a.rank)


def _position(op_type: str, a: Tensor, axis: Any, keepdims: bool) -> Tensor:
    x, along = _along(widened(a), axis)
    _check_not_empty(x, [along])
    kept = keepdims and axis is not None
    found = x.op(op_type, axis=along, keepdims=kept)
    if x.dtype.is_floating_point():
        # The first NaN wins, as in NumPy.
        nan = x.op("IsNaN").cast(DataType.FLOAT)
        found = a.b.where(
            nan.sum([along], kept) > 0, nan.op("ArgMax", axis=along, keepdims=kept), found
        )
    return found.reshape([1] * rank(a)) if keepdims and not kept else found


@function("argmax")
def argmax(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _position("ArgMax", a, axis, keepdims)


@function("argmin")
def argmin(b: Builder, a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _position("ArgMin", a, axis, keepdims)


@function("cumsum")
def cumsum(b: Builder, a: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
    result = _total_type(a, dtype)
    x, along = _along(widened(a.cast(result)), axis)
    return x.op("CumSum", along).cast(result)


@function("diff")
def diff(b: Builder, a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    x, along = widened(a), axis_in(axis, rank(a))
    for _ in range(integer(n, "n")):
        x = widened((x.slice(1, END, along) - x.slice(0, -1, along)).cast(a.dtype))
    return x.cast(a.dtype)


@function("argsort")
def argsort(b: Builder, a: Tensor, axis: Any = -1, kind: Any = None) -> Tensor:
    """Equal elements keep their order, whatever `kind` is."""
    x, along = _along(widened(a), axis)
    if x.dtype.is_floating_point():
        # NaN sorts last, and so after infinity, which float64 leaves room for.
        x = x.cast(DataType.DOUBLE)
        x = b.where(x.op("IsNaN"), np.inf, b.where(x.equal(np.inf), np.finfo(float).max, x))
    order = b.ops("TopK", 2, x, b.ints([x.size(along)]), axis=along, largest=0)[1]
    return order.reshape_like(x)


@function("sort")
def sort(b: Builder, a: Tensor, axis: Any = -1, kind: Any = None) -> Tensor:
    x, along = _along(a, axis)
    keys = b.node("Identity", 1, x)
    keys.meta.update({STOPS_GRADIENT: True, STOP_IS_EXPECTED: True})
    return x.op("GatherElements", argsort(b, b[keys.outputs[0]], along), axis=along)


def _vector_norm(x: Tensor, order: Any, axes: list[int] | None, keepdims: bool) -> Tensor:
    if order is None or order == 2:
        return x.reduce("ReduceL2", axes, keepdims) if axes != [] else x.op("Abs")
    if isinstance(order, str | Tensor):
        raise ExpressionError("the order of a vector norm is a number.")
    size = x.op("Abs")
    if order in (np.inf, -np.inf):
        return _extreme("ReduceMax" if order > 0 else "ReduceMin", size, axes, keepdims)
    if order in (0, 1):
        return (size if order else (~x.equal(0)).cast(x.dtype)).sum(axes, keepdims)
    exponent = float(order)
    return (size**exponent).sum(axes, keepdims) ** (1 / exponent)


@function("norm")
def norm(
    b: Builder, x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Tensor:
    wide, axes = x.cast(working_type(float_type(x))), _axes(x, axis)
    if ord is None or len(shape(x) if axes is None else axes) == 1:
        return _vector_norm(wide, ord, axes, keepdims).cast(float_type(x))
    if axes is None or len(axes) != 2:
        raise ExpressionError("a norm with an order takes one axis or two.")
    if ord == "fro":
        return _vector_norm(wide, None, axes, keepdims).cast(float_type(x))
    if ord not in (1, -1, np.inf, -np.inf):
        raise ExpressionError(f"the matrix norm {ord!r} needs singular values, which ONNX lacks.")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = wide.op("Abs").sum([summed], keepdims=True)
    result = _extreme("ReduceMax" if ord > 0 else "ReduceMin", sums, compared, keepdims=True)
    return (result if keepdims else result.squeeze(sorted(axes))).cast(float_type(x))
