"""What the functions share: their registry, NumPy's type promotion, and checks of shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from graphtap.errors import InputError
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.rewrites.expose import is_native
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim, Shape

F = TypeVar("F", bound=Callable[..., Tensor])
FUNCTIONS: dict[str, Callable[..., Tensor]] = {}


class ExpressionError(InputError, TypeError, ValueError):
    """An expression cannot be built. It is also the errors that NumPy would raise in its place."""


class WeakScalar(Tensor):
    """A scalar that takes the type of the tensor that it meets, as a Python number does."""


def function(*names: str) -> Callable[[F], F]:
    """Register a function under NumPy's names for it."""

    def register(lowering: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def tensor(b: Builder, x: Any, dtype: DataType | None = None) -> Tensor:
    """An operand as a tensor: itself, or a constant for a number, an array or a list."""
    if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
        x = FUNCTIONS["stack"](b, x)
    if isinstance(x, Tensor):
        return x if dtype is None else x.cast(dtype)
    array = np.asarray(x)
    if array.dtype.kind in "OUSMmc":
        raise ExpressionError(f"{x!r:.60} is not a real number or an array of them.")
    if type(x) is int and dtype and dtype.is_integer() and not dtype.min <= x <= dtype.max:
        raise ExpressionError(f"{x} is out of range for {dtype.numpy()}.")
    return b.const(array, dtype)


def numpy_type(b: Builder, x: Any) -> Any:
    """What an operand counts as in NumPy's promotion: a dtype, or `int` or `float` for a number.

    bfloat16 and the float8 types count as float16, and the narrow integers as int8.
    """
    if type(x) in (int, float):
        return type(x)
    dtype = tensor(b, x).dtype
    if isinstance(x, WeakScalar) and dtype != DataType.BOOL:
        return float if dtype.is_floating_point() else int
    if dtype in (DataType.STRING, DataType.UINT64):
        raise ExpressionError(f"expressions do not compute with {dtype.name.lower()} tensors.")
    if is_native(dtype):
        return dtype.numpy()
    return np.dtype(np.float16 if dtype.is_floating_point() else np.int8)


def onnx_type(dtype: np.dtype[Any], operands: Sequence[Any]) -> DataType:
    """A result's type. Where bfloat16 stood as float16, the result is bfloat16 again."""
    own = {x.dtype for x in operands if isinstance(x, Tensor)}
    if dtype == np.float16 and DataType.BFLOAT16 in own:
        return DataType.FLOAT if DataType.FLOAT16 in own else DataType.BFLOAT16
    return DataType.from_numpy(dtype)


def common_type(b: Builder, operands: Sequence[Any]) -> DataType:
    """The type that NumPy gives to operands that are joined, or chosen between."""
    kinds = [numpy_type(b, x) for x in operands]
    fixed = [kind for kind in kinds if isinstance(kind, np.dtype)]
    dtype = np.result_type(*fixed) if fixed else np.dtype(bool)
    if any(kind is float for kind in kinds) and dtype.kind != "f":
        dtype = np.dtype(np.float64)
    elif any(kind is int for kind in kinds) and dtype.kind == "b":
        dtype = np.dtype(np.int64)
    return onnx_type(dtype, operands)


def working_type(dtype: DataType) -> DataType:
    """The type that results of `dtype` are computed in. Others lack many kernels."""
    if dtype == DataType.DOUBLE:
        return dtype
    return DataType.FLOAT if dtype.is_floating_point() else DataType.INT64


def widened(x: Tensor) -> Tensor:
    return x.cast(working_type(x.dtype))


def float_type(x: Tensor) -> DataType:
    """The type of a mean or a norm: the tensor's own, or float64 for integers."""
    return x.dtype if x.dtype.is_floating_point() else DataType.DOUBLE


def given_type(dtype: Any) -> DataType:
    try:
        return DataType.from_numpy(np.dtype(dtype))
    except TypeError as cause:
        raise ExpressionError(f"{dtype!r:.60} is not a type that ONNX has.") from cause


def shape(x: Tensor) -> Shape:
    if x.dims is None:
        raise ExpressionError("the number of the operand's axes is known only at run time.")
    return x.dims


def rank(x: Tensor) -> int:
    return len(shape(x))


def sizes(x: Tensor) -> list[int | Tensor]:
    return [x.size(axis) for axis in range(rank(x))]


def shown(sizes: Sequence[Dim]) -> str:
    """A shape as text, such as `[batch, 8]`."""
    return f"[{', '.join('?' if (s := dims.shown(d)) is None else str(s) for d in sizes)}]"


def integer(x: Any, what: str) -> int:
    try:
        return operator.index(x)
    except TypeError:
        given = "an expression" if isinstance(x, Tensor) else f"{x!r:.60}"
        raise ExpressionError(f"{what} is a whole number, not {given}.") from None


def size_argument(x: Any) -> int | Tensor:
    """A size or a position: a whole number, or an integer scalar as int64."""
    if not isinstance(x, Tensor):
        return integer(x, "a size or position")
    if x.dims != () or not x.dtype.is_integer():
        raise ExpressionError("a size or position is an integer scalar.")
    return x.cast(DataType.INT64)


def axis_in(axis: Any, count: int) -> int:
    if not -count <= integer(axis, "an axis") < count:
        raise ExpressionError(f"axis {axis} is out of range for {count} axes.")
    return int(axis) % count


def axes_in(axis: Any, count: int) -> list[int]:
    """One axis or several, counted from the front. None stands for all."""
    if axis is None:
        return list(range(count))
    axes = [axis_in(a, count) for a in (axis if isinstance(axis, tuple | list) else [axis])]
    if len(set(axes)) < len(axes):
        raise ExpressionError(f"the axes {axis} name one twice.")
    return axes


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are unequal on every run that has any elements."""
    if isinstance(a, int) and isinstance(b, int):
        return a != b
    ratios = dims.divide_exactly(a, b), dims.divide_exactly(b, a)
    return (isinstance(a - b, int) and a != b) or any(type(r) is int and r != 1 for r in ratios)


def check_broadcast(*shapes: Shape | None) -> None:
    known = [shape for shape in shapes if shape is not None]
    for axis in range(1, max(map(len, known), default=0) + 1):
        fixed = {d for s in known if len(s) >= axis and isinstance(d := s[-axis], int) and d != 1}
        if len(fixed) > 1:
            raise ExpressionError(f"the shapes {' and '.join(map(shown, known))} do not broadcast.")


def select(condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    """`Builder.where` for any type: the runtime has no Where for booleans or narrow types."""
    dtype = next(side.dtype for side in (x, y) if isinstance(side, Tensor))
    sides = (widened(side) if isinstance(side, Tensor) else side for side in (x, y))
    return condition.b.where(condition, *sides).cast(dtype)
