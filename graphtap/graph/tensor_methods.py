"""The NumPy-like methods and operators of the builder's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts
from graphtap.graph.facts import Array, DataType
from graphtap.graph.shapes.dims import Dim, Shape

Ints: TypeAlias = "int | TensorMethods | Sequence[int | TensorMethods]"
Operand: TypeAlias = "Ints | float | Array | np.generic | None"

_Made = TypeVar("_Made", covariant=True)
_Tensor = TypeVar("_Tensor", bound="TensorMethods")


class NodeMaker(Protocol[_Made]):
    """The part of `Builder` that the methods use."""

    @property
    def opset(self) -> int: ...

    def const(self, data: Any, dtype: DataType | None = None) -> _Made: ...

    def ints(self, items: Ints) -> _Made: ...

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attrs: Any) -> _Made: ...


def _binary(op_type: str, swap: bool = False) -> Callable[[_Tensor, Any], _Tensor]:
    def method(self: _Tensor, other: _Tensor | float | Array) -> _Tensor:
        pair = self, self.like(other)
        return self.b.op(op_type, *(pair[::-1] if swap else pair))

    return method


class TensorMethods:
    """The base of `Tensor`. Each operation adds nodes through `b`."""

    # Makes `array * tensor` call `__rmul__`.
    __array_ufunc__ = None

    b: NodeMaker[Self]
    value: ir.Value

    def __repr__(self) -> str:
        return f"Tensor({self.value.name!r}, {self.value.type}, {self.dims})"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value before the run; compare it with `is None`")

    @property
    def dtype(self) -> DataType:
        dtype = self.value.dtype
        if dtype is None:
            raise TypeError(f"the type of {self.value.name!r} is unknown")
        return dtype

    @property
    def dims(self) -> Shape | None:
        """The sizes as known before the run: ints and symbols. None if the rank is unknown."""
        return facts.shape_of(self.value)

    @property
    def rank(self) -> int | None:
        return facts.rank_of(self.value)

    @property
    def constant(self) -> Array | None:
        """The contents, if the tensor is small and the same on every run."""
        return facts.constant_of(self.value)

    @property
    def shape(self) -> Self:
        """The shape at run time, as an int64 vector."""
        return self.b.op("Shape", self)

    def size(self, axis: int) -> int | Self:
        """The size of one axis: an int if it is fixed, else an int64 scalar."""
        known: Dim | None = None if self.dims is None else self.dims[axis]
        return known if isinstance(known, int) else self.b.op("Gather", self.shape, axis)

    def op(self, op_type: str, *others: Operand, **attrs: Any) -> Self:
        """Apply an operator with this tensor as its first input."""
        return self.b.op(op_type, self, *others, **attrs)

    def like(self, other: Self | float | Array) -> Self:
        """A number or array as a constant of this tensor's type. A tensor is left as it is."""
        return other if isinstance(other, TensorMethods) else self.b.const(other, self.dtype)

    def cast(self, dtype: DataType) -> Self:
        return self if self.value.dtype == dtype else self.op("Cast", to=dtype)

    def zeros_like(self) -> Self:
        return self.like(0).expand(self.shape)

    def reshape(self, shape: Ints) -> Self:
        """Reshape. From opset 14 a 0 is a size, not a copy of one, so do not mix it with -1."""
        target = self.b.ints(shape)
        known = facts.data_of(target.value)
        literal = self.b.opset >= 14 and (known is None or -1 not in known.tolist())
        return self.op("Reshape", target, allowzero=1 if literal else None)

    def reshape_like(self, other: Self) -> Self:
        if self.dims is not None and self.dims == other.dims:
            return self
        return self.reshape(other.shape)

    def expand(self, shape: Ints) -> Self:
        return self.op("Expand", self.b.ints(shape))

    def transpose(self, perm: Sequence[int]) -> Self:
        return self if list(perm) == sorted(perm) else self.op("Transpose", perm=perm)

    def unsqueeze(self, axes: Ints) -> Self:
        return self._with_axes("Unsqueeze", axes, 13)

    def squeeze(self, axes: Ints) -> Self:
        return self._with_axes("Squeeze", axes, 13)

    def slice(self, starts: Ints, ends: Ints, axes: Ints = 0, steps: Ints | None = None) -> Self:
        """Slice along `axes`. An end of `END` is the end of the axis."""
        ints = self.b.ints
        strides = None if steps is None else ints(steps)
        return self.op("Slice", ints(starts), ints(ends), ints(axes), strides)

    def reduce(self, op_type: str, axes: Ints | None = None, keepdims: bool = False) -> Self:
        """Reduce over `axes`, which may be none at all; None is every axis."""
        if axes is None:
            return self.op(op_type, keepdims=keepdims)
        if isinstance(axes, list | tuple | range) and not axes:
            return self
        dynamic = isinstance(axes, TensorMethods) or None
        since = 13 if op_type == "ReduceSum" else 18
        return self._with_axes(
            op_type, axes, since, keepdims=keepdims, noop_with_empty_axes=dynamic
        )

    def sum(self, axes: Ints | None = None, keepdims: bool = False) -> Self:
        return self.reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Ints | None = None, keepdims: bool = False) -> Self:
        return self.reduce("ReduceMean", axes, keepdims)

    def _with_axes(self, op_type: str, axes: Ints, input_since: int, **attrs: Any) -> Self:
        if self.b.opset >= input_since:
            return self.op(op_type, self.b.ints(axes), **attrs)
        return self.op(op_type, axes=[axes] if isinstance(axes, int) else axes, **attrs)

    def equal(self, other: Self | float) -> Self:
        return self.op("Equal", self.like(other))

    def __neg__(self) -> Self:
        return self.op("Neg")

    def __invert__(self) -> Self:
        return self.op("Not")

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)
    # For sizes, which are not negative: Div rounds integers towards zero.
    __floordiv__, __rfloordiv__ = _binary("Div"), _binary("Div", swap=True)
    __mod__, __rmod__ = _binary("Mod"), _binary("Mod", swap=True)
    __pow__ = _binary("Pow")
    __matmul__ = _binary("MatMul")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")
