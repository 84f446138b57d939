"""NumPy's element-wise functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphtap.compiler.expressions.functions.operands import (
    FUNCTIONS,
    ExpressionError,
    check_broadcast,
    common_type,
    function,
    given_type,
    integer,
    numpy_type,
    onnx_type,
    select,
    tensor,
    widened,
    working_type,
)
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType

# Below this, two more terms of a series are exact in float64.
_TINY = 1e-5


def _is_float(x: Tensor) -> bool:
    return x.dtype.is_floating_point()


def _truth(x: Tensor) -> Tensor:
    return x.cast(DataType.BOOL)


def _operator(op_type: str, **attrs: Any) -> Callable[..., Tensor]:
    return lambda x, *others: x.op(op_type, *others, **attrs)


def _in_float32(op_type: str) -> Callable[[Tensor], Tensor]:
    """An operator that the runtime has no float64 kernel for."""
    return lambda x: x.cast(DataType.FLOAT).op(op_type).cast(x.dtype)


def _of_floats(op_type: str) -> Callable[[Tensor], Tensor]:
    """A rounding, which leaves integers as they are."""
    return lambda x: x.op(op_type) if _is_float(x) else x


def _is_nan(x: Tensor) -> Tensor:
    return x.cast(DataType.DOUBLE if not _is_float(x) else x.dtype).op("IsNaN")


def _is_inf(x: Tensor) -> Tensor:
    return x.cast(DataType.DOUBLE if not _is_float(x) else x.dtype).op("IsInf")


def _log1p(x: Tensor) -> Tensor:
    wide = x.cast(DataType.DOUBLE)
    small = wide.op("Abs") < _TINY
    near = x.b.where(small, wide, 0)
    series = near * (1 - near * (0.5 - near / 3))
    return x.b.where(small, series, (1 + wide).op("Log")).cast(x.dtype)


def _expm1(x: Tensor) -> Tensor:
    wide = x.cast(DataType.DOUBLE)
    small = wide.op("Abs") < _TINY
    near = x.b.where(small, wide, 0)
    series = near * (1 + near * (0.5 + near / 6))
    return x.b.where(small, series, wide.op("Exp") - 1).cast(x.dtype)


def _either_width(op_type: str, wide: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """An operator for float32, and a formula for float64."""
    return lambda x: wide(x) if x.dtype == DataType.DOUBLE else x.op(op_type)


def _trunc(x: Tensor) -> Tensor:
    return x.b.where(x < 0, x.op("Ceil"), x.op("Floor")) if _is_float(x) else x


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    """The remainder with the sign of `y`. For integers it is 0 where `y` is."""
    if not _is_float(x):
        return x % x.b.where(y.equal(0), 1, y)
    rest = x.op("Mod", y, fmod=1)
    return x.b.where(~rest.equal(0) & (rest < 0).op("Xor", y < 0), rest + y, rest)


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    zero = y.equal(0)
    if _is_float(x):
        rest = x.op("Mod", y, fmod=1)
        below = (~rest.equal(0) & (rest < 0).op("Xor", y < 0)).cast(x.dtype)
        return x.b.where(zero, x / y, ((x - rest) / y).op("Round") - below)
    return x.b.where(zero, 0, (x - _remainder(x, y)) / x.b.where(zero, 1, y))


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    return x.op("Mod", y if _is_float(x) else x.b.where(y.equal(0), 1, y), fmod=1)


def _power(x: Tensor, y: Tensor) -> Tensor:
    exponent = y.constant
    if exponent is not None and not _is_float(y) and (exponent < 0).any():
        raise ExpressionError("integers cannot be raised to negative integer powers.")
    return x * x if exponent is not None and exponent.shape == () and exponent == 2 else x**y


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    # In float64, the squares of float32 numbers cannot overflow.
    a, c = x.cast(DataType.DOUBLE), y.cast(DataType.DOUBLE)
    return x.b.where(_is_inf(x) | _is_inf(y), np.inf, (a * a + c * c).op("Sqrt")).cast(x.dtype)


def _skipping_nan(op_type: str) -> Callable[[Tensor, Tensor], Tensor]:
    def extreme(x: Tensor, y: Tensor) -> Tensor:
        return x.b.where(_is_nan(x), y, x.b.where(_is_nan(y), x, x.op(op_type, y)))

    return extreme


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    # The difference of two equal infinities would be NaN.
    gap = x.b.where(x.equal(y) & _is_inf(x), 0, x - y)
    top = x.b.where(gap > 0, x, y)
    return top + _log1p(x.b.where(gap > 0, -gap, gap).op("Exp"))


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    b, atan = y.b, _in_float32("Atan")
    steep = y.op("Abs") > x.op("Abs")
    half_turn = b.where(y < 0, y.like(-math.pi), y.like(math.pi))
    # The smaller over the larger keeps the ratio, and its gradient, finite.
    larger = b.where(steep, y, x)
    angle = atan(b.where(steep, x, y) / b.where(larger.equal(0), 1, larger))
    return b.where(steep, half_turn / 2 - angle, b.where(x < 0, angle + half_turn, angle))


def _invert(x: Tensor) -> Tensor:
    return -x - 1


# Each formula gets its operands in float32, float64 or int64.
_UFUNCS: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.__add__,
    "subtract": Tensor.__sub__,
    "multiply": Tensor.__mul__,
    "divide": Tensor.__truediv__,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": _power,
    "float_power": _power,
    "negative": Tensor.__neg__,
    "positive": lambda x: x,
    "absolute": _operator("Abs"),
    "fabs": _operator("Abs"),
    "sign": lambda x: x.b.where(_is_nan(x), x, x.op("Sign")),
    "copysign": lambda x, y: x.b.where((y < 0) | (1 / y < 0), -x.op("Abs"), x.op("Abs")),
    "heaviside": lambda x, y: x.b.where(x.equal(0), y, x.b.where(x < 0, 0, x.b.where(x > 0, 1, x))),
    "square": lambda x: x * x,
    "sqrt": _operator("Sqrt"),
    "cbrt": lambda x: x.op("Sign") * x.op("Abs") ** (1 / 3),
    "reciprocal": lambda x: 1 / x if _is_float(x) else x * x.op("Abs").equal(1).cast(x.dtype),
    "hypot": _hypot,
    "exp": _operator("Exp"),
    "exp2": lambda x: x.like(2) ** x,
    "expm1": _expm1,
    "log": _operator("Log"),
    "log2": lambda x: x.op("Log") / math.log(2),
    "log10": lambda x: x.op("Log") / math.log(10),
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "sin": _operator("Sin"),
    "cos": _operator("Cos"),
    "tan": _either_width("Tan", lambda x: x.op("Sin") / x.op("Cos")),
    "sinh": _either_width("Sinh", lambda x: (_expm1(x) - _expm1(-x)) / 2),
    "cosh": _either_width("Cosh", lambda x: (x.op("Exp") + (-x).op("Exp")) / 2),
    "tanh": _operator("Tanh"),
    **{f"arc{name}": _in_float32(f"A{name}") for name in ("sin", "cos", "tan")},
    **{f"arc{name}": _in_float32(f"A{name}") for name in ("sinh", "cosh", "tanh")},
    "arctan2": _arctan2,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "floor": _of_floats("Floor"),
    "ceil": _of_floats("Ceil"),
    "rint": _of_floats("Round"),
    "trunc": _trunc,
    "maximum": _operator("Max"),
    "minimum": _operator("Min"),
    "fmax": _skipping_nan("Max"),
    "fmin": _skipping_nan("Min"),
    "equal": Tensor.equal,
    "not_equal": lambda x, y: ~x.equal(y),
    "less": Tensor.__lt__,
    "less_equal": Tensor.__le__,
    "greater": Tensor.__gt__,
    "greater_equal": Tensor.__ge__,
    "isnan": _is_nan,
    "isinf": _is_inf,
    "isfinite": lambda x: ~(_is_nan(x) | _is_inf(x)),
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x).op("Xor", _truth(y)),
    "logical_not": lambda x: ~_truth(x),
    "bitwise_and": _operator("BitwiseAnd"),
    "bitwise_or": _operator("BitwiseOr"),
    "bitwise_xor": _operator("BitwiseXor"),
    "invert": _invert,
}
# On booleans these are the logical functions.
_LOGICAL = {
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
    "invert": "logical_not",
}
# SciPy's ufuncs, which give the types that `exp` does.
_SPECIAL = {"erf": _in_float32("Erf"), "expit": _operator("Sigmoid")}
UFUNCS = frozenset({*_UFUNCS, *_SPECIAL})


def _ufunc(name: str, b: Builder, *operands: Any) -> Tensor:
    """Apply a ufunc with the types that NumPy would choose for it."""
    ufunc = np.exp if name in _SPECIAL else getattr(np, name)
    if len(operands) != ufunc.nin:
        raise ExpressionError(f"it takes {ufunc.nin} operands, and was given {len(operands)}.")
    kinds = [numpy_type(b, x) for x in operands]
    if not any(isinstance(kind, np.dtype) for kind in kinds):
        kinds = list(map(np.dtype, kinds))
    try:
        *inputs, output = ufunc.resolve_dtypes((*kinds, None))
    except TypeError:
        names = " and ".join(np.dtype(kind).name for kind in kinds)
        raise ExpressionError(f"NumPy does not define it for {names}.") from None
    types = [onnx_type(kind, operands) for kind in inputs]
    if output.kind == "b":
        # An integer that is out of a tensor's range can still be compared with it.
        types = [DataType.INT64 if dtype.is_integer() else dtype for dtype in types]
    given = [tensor(b, x, dtype) for x, dtype in zip(operands, types, strict=True)]
    check_broadcast(*(x.dims for x in given))
    if name in _LOGICAL and output.kind == "b":
        name = _LOGICAL[name]
    if not name.startswith("logical"):
        given = list(map(widened, given))
    return (_UFUNCS | _SPECIAL)[name](*given).cast(onnx_type(output, operands))


FUNCTIONS.update({name: functools.partial(_ufunc, name) for name in UFUNCS})


@function("where")
def where(b: Builder, condition: Any, x: Any, y: Any) -> Tensor:
    dtype = common_type(b, [x, y])
    test, x, y = tensor(b, condition, DataType.BOOL), tensor(b, x, dtype), tensor(b, y, dtype)
    check_broadcast(test.dims, x.dims, y.dims)
    return select(test, x, y)


@function("clip")
def clip(
    b: Builder, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    dtype = common_type(b, [a, *(bound for bound in bounds if bound is not None)])
    x = tensor(b, a, working_type(dtype))
    low, high = (None if n is None else tensor(b, n, x.dtype) for n in bounds)
    check_broadcast(*(each.dims for each in (x, low, high) if each is not None))
    # With Where, a value at its bound keeps its whole gradient, as in PyTorch's clamp.
    x = x if low is None else b.where((x < low) | _is_nan(low), low, x)
    x = x if high is None else b.where((x > high) | _is_nan(high), high, x)
    return x.cast(dtype)


@function("round", "around")
def round_(b: Builder, a: Tensor, decimals: int = 0) -> Tensor:
    scale = 10.0 ** integer(decimals, "decimals")
    if a.dtype == DataType.BOOL:
        return a.cast(DataType.FLOAT16)
    if not _is_float(a) and decimals >= 0:
        return a
    x = widened(a) if _is_float(a) else a.cast(DataType.DOUBLE)
    return ((x * scale).op("Round") / scale if decimals else x.op("Round")).cast(a.dtype)


@function("nan_to_num")
def nan_to_num(
    b: Builder, x: Tensor, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    if not _is_float(x):
        return x
    top, wide = float(x.dtype.max), widened(x)
    wide = b.where(wide.equal(np.inf), top if posinf is None else posinf, wide)
    wide = b.where(wide.equal(-np.inf), -top if neginf is None else neginf, wide)
    return b.where(_is_nan(wide), nan, wide).cast(x.dtype)


@function("astype")
def astype(b: Builder, x: Tensor, dtype: Any) -> Tensor:
    return x.cast(given_type(dtype))


@function("full_like")
def full_like(b: Builder, a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    own = a.dtype if dtype is None else given_type(dtype)
    return tensor(b, fill_value, working_type(own)).expand(a.shape).cast(own)


@function("zeros_like")
def zeros_like(b: Builder, a: Tensor, dtype: Any = None) -> Tensor:
    return full_like(b, a, 0, dtype)


@function("ones_like")
def ones_like(b: Builder, a: Tensor, dtype: Any = None) -> Tensor:
    return full_like(b, a, 1, dtype)
