"""`Expression`: NumPy's operators, methods and dispatch protocols, each of which makes a call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from graphtap.compiler.expressions import calls
from graphtap.compiler.expressions.calls import CallNode
from graphtap.compiler.expressions.functions import FUNCTIONS
from graphtap.compiler.expressions.functions.operands import ExpressionError, given_type
from graphtap.errors import GradientError, InputError, nearest
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import DataType
from graphtap.graph.shapes import dims

# Functions of NumPy that mean something else under these names, or that are only methods here.
_NOT_NUMPYS = frozenset({"resize", "size", "op", "getitem", "grad", "jacobian"})
_PLAIN = (bool, int, float, str, bytes, type(None), type(...))
_ALIASES = {"true_divide": "divide", "bitwise_not": "invert"}


def call(function: str, *args: Any, **kwargs: Any) -> Expression:
    """The expression for one function of `functions/`."""
    own_args, own_kwargs = _argument((args, kwargs))
    return Expression(calls.apply(function, own_args, own_kwargs))


def _argument(given: Any) -> Any:
    """An argument as a call holds it: a tree, a plain value, or a copy of an array."""
    if isinstance(given, Arithmetic):
        return given.tree
    if type(given) in _PLAIN:
        return given
    if isinstance(given, tuple | list | slice | dict):
        return calls.map_items(given, _argument)
    if isinstance(given, type):
        return given_type(given).numpy()
    if hasattr(given, "detach"):
        given = given.detach().cpu()
    if isinstance(given, np.generic | np.dtype):
        return given
    array = np.array(given)
    if array.dtype.kind == "O":
        raise ExpressionError(f"an expression cannot compute with {given!r:.60}.")
    return array


def _operator(function: str, swap: bool = False) -> Callable[[Any, Any], Expression]:
    def method(self: Any, other: Any) -> Expression:
        return call(function, other, self) if swap else call(function, self, other)

    return method


def _method(function: str) -> Callable[..., Expression]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Expression:
        return call(function, self, *args, **kwargs)

    method.__doc__ = f"As `numpy.{function}`."
    return method


def _unsupported(name: str) -> NoReturn:
    known = FUNCTIONS.keys() - _NOT_NUMPYS
    raise ExpressionError(
        f"expressions do not support {name}. {nearest(name.rpartition('.')[2], sorted(known))} "
        '`.op("Name", ...)` applies any ONNX operator.'
    )


class Arithmetic:
    """The operators that expressions and dynamic sizes share."""

    # The calls that compute it. For graphtap's own modules.
    tree: CallNode

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Expression:
        name = _ALIASES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or name not in FUNCTIONS:
            _unsupported(f"np.{name}" if method == "__call__" else f"np.{name}.{method}")
        if kwargs:
            raise ExpressionError(
                f"np.{name} of an expression takes no `{next(iter(kwargs))}`. An array cannot be "
                "changed in place by one: write `a = a + expression`."
            )
        return call(name, *inputs)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", swap=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swap=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swap=True)

    def __neg__(self) -> Expression:
        return call("negative", self)


class Size(Arithmetic, str):  # type: ignore[misc]
    """A dynamic size. It equals its name, such as "batch", and is a number in expressions."""

    def __new__(cls, name: str, tree: CallNode) -> Size:
        size = super().__new__(cls, name)
        size.tree = tree
        return size

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.tree


class Expression(Arithmetic):
    """A tensor that a tap computes inside the graph. `model[name]` gives the first ones.

    It takes NumPy's operators, indexing, methods and functions, and has no numbers before a run.
    """

    def __init__(self, tree: CallNode) -> None:
        self.tree = tree

    def __repr__(self) -> str:
        return self.tree.formula.text

    @property
    def shape(self) -> tuple[int | Size, ...] | None:
        """Each size as a number or a name, which is `?` if unknown. None if the rank is unknown."""
        if self.tree.dims is None:
            return None
        return tuple(
            dim
            if isinstance(dim, int)
            else Size(str(dims.shown(dim) or "?"), call("size", self, axis).tree)
            for axis, dim in enumerate(self.tree.dims)
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tree.dtype.numpy()

    @property
    def ndim(self) -> int | None:
        return None if self.tree.dims is None else len(self.tree.dims)

    @property
    def size(self) -> Any:
        """The number of elements: a number, or an expression if it depends on the run."""
        count: Any = 1
        for size in self._known_shape():
            count = size if type(count) is int and count == 1 else count * size
        return count

    @property
    def T(self) -> Expression:
        return call("transpose", self)

    @property
    def mT(self) -> Expression:
        return call("swapaxes", self, -1, -2)

    def _known_shape(self) -> tuple[int | Size, ...]:
        if (shape := self.shape) is None:
            raise ExpressionError(f"the number of axes of `{self}` is known only at run time.")
        return shape

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size") and len(args) == 1 and not kwargs:
            return getattr(args[0], name)
        if name not in FUNCTIONS or name in _NOT_NUMPYS:
            _unsupported(f"{function.__module__.replace('numpy', 'np', 1)}.{name}")
        return call(name, *args, **kwargs)

    def _has_no_value(self, *ignored: Any, **options: Any) -> NoReturn:
        raise ExpressionError(
            f"`{self}` has no value before a run, so it cannot be a condition, a number or an "
            "array. Use `np.where`, `&` and `|` in place of `if`, `and` and `or`, or select it in "
            "`model.tap`."
        )

    __bool__ = __float__ = __int__ = __array__ = __contains__ = _has_no_value

    def __len__(self) -> int:
        first = self._known_shape()[:1]
        if not first or not isinstance(first[0], int):
            raise ExpressionError(f"`{self}` has no fixed length. `shape` has its sizes.")
        return first[0]

    def __iter__(self) -> Iterator[Expression]:
        return iter([self[index] for index in range(len(self))])

    def __getitem__(self, index: Any) -> Expression:
        return call("getitem", self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ExpressionError("an expression cannot be changed. `np.where` makes a new one.")

    # `==` builds an expression, so as a key of a dict an expression is known by its identity.
    __hash__ = object.__hash__
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", swap=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", swap=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", swap=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swap=True)
    __pos__, __abs__, __invert__ = map(_method, ("positive", "absolute", "invert"))

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    all, any, cumsum, argsort = map(_method, ("all", "any", "cumsum", "argsort"))
    clip, round, astype, dot = map(_method, ("clip", "round", "astype", "dot"))
    squeeze, swapaxes, repeat, take = map(_method, ("squeeze", "swapaxes", "repeat", "take"))
    ravel = flatten = _method("ravel")

    def reshape(self, *shape: Any) -> Expression:
        """As NumPy's. A size may be -1, or an item of an expression's `shape`."""
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Expression:
        """As NumPy's."""
        return call("transpose", self, *([axes] if len(axes) > 1 else axes))

    def softmax(self, axis: int = -1) -> Expression:
        """The softmax along an axis."""
        return call("softmax", self, axis)

    def log_softmax(self, axis: int = -1) -> Expression:
        """The logarithm of the softmax along an axis, computed without overflow."""
        return call("log_softmax", self, axis)

    def cosine_similarity(self, other: Any, axis: int = -1) -> Expression:
        """The cosine of the angle to `other` along an axis. It is 0 for a vector of zeros."""
        return call("cosine_similarity", self, other, axis)

    def resize(self, size: Any, mode: str = "linear") -> Expression:
        """The last axes at new sizes, as PyTorch resizes: `linear`, `cubic` or `nearest`."""
        return call("resize", self, size, mode)

    def op(self, op_type: str, *others: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Apply an ONNX operator with this as its first input. Several `outputs` give a tuple."""
        if outputs == 1:
            return call("op", self, op_type, *others, **attributes)
        return tuple(
            call("op", self, op_type, *others, output=(place, outputs), **attributes)
            for place in range(outputs)
        )

    def detach(self) -> Expression:
        """The same values, through which no gradient goes back."""
        return call("detach", self)


def of_tensor(source: Source, name: str, kind: str = calls.TENSOR) -> Expression:
    """The expression for a tensor of a model, by its exact name."""
    value = source.values[name]
    if not facts.is_tensor(value) or value.dtype is None:
        raise InputError(f"{name!r} is not a plain tensor, so an expression cannot read it.")
    tree = calls.leaf(kind, (name,), value.dtype, facts.shape_of(value))
    return Expression(replace(tree, sources=(source,)))


def placeholder(name: str, shape: Sequence[int | str | None], dtype: Any = "float32") -> Expression:
    """One more input of a tap, which each call gives under `name`.

    A size is a number, None for any, or a name. A name that the model uses, such as "batch", is
    that same size.
    """
    if not isinstance(name, str) or not name:
        raise InputError(f"a placeholder's name is text, not {name!r:.60}.")
    try:
        given = [shape] if isinstance(shape, int) else list(shape)
        sizes = tuple(
            None
            if size in (None, "?")
            else str(size)
            if isinstance(size, str)
            else operator.index(size)
            for size in given
        )
        if isinstance(shape, str) or any(isinstance(size, int) and size < 0 for size in sizes):
            raise TypeError
    except TypeError:
        raise InputError(
            f"a placeholder's shape is like ('batch', None, 8), not {shape!r:.60}."
        ) from None
    symbolic = tuple(
        size if isinstance(size, int) else dims.symbol(size or f"{name}[{axis}]")
        for axis, size in enumerate(sizes)
    )
    own: DataType = given_type(dtype)
    return Expression(calls.leaf(calls.PLACEHOLDER, (name, sizes, own.name), own, symbolic))


def without_total(tree: CallNode) -> CallNode:
    """The tree without any outermost sums, which leave the sum of all its elements as it is."""
    while tree.function == "sum" and tree.args and tree.args[0].dtype == tree.dtype:
        tree = tree.args[0]
    return tree


def _derivative(function: str, y: Any, x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_derivative(function, y, each) for each in x]
    if not isinstance(y, Expression) or not isinstance(x, Expression):
        raise ExpressionError(f"gt.{function} takes expressions, such as `model[name]`.")
    read = {operand.key for operand in calls.in_order(y.tree)}
    if x.tree.function not in calls.LEAVES and x.tree.key not in read:
        raise GradientError(
            f"`{y}` is not computed from `{x}`, so it has no derivative there. Take it at the "
            "tensor of the model, and then compute with the result, as in `gt.grad(y, h)[:, 0]`."
        )
    if function == "grad":
        # A sum that is left out adds no samples together, so it also suits a fixed batch.
        inner = without_total(y.tree)
        kept = x.tree.key in {operand.key for operand in calls.in_order(inner)}
        y = Expression(inner) if kept or x.tree.function in calls.LEAVES else y
    return call(function, y, x)


def grad(y: Expression, x: Any) -> Any:
    """The gradient of the sum of `y` at `x`, as an expression that can be differentiated again.

    `x` is a tensor, a weight, a placeholder or a part of `y`'s formula. A list of them gives a
    list, from one backward pass.
    """
    return _derivative("grad", y, x)


def jacobian(y: Expression, x: Any) -> Any:
    """The derivative of each element of `y` by each of `x`, with the axes of `y` and then of `x`.

    It takes one backward pass for each element of `y`, in a loop inside the graph.
    """
    return _derivative("jacobian", y, x)
