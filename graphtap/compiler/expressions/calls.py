"""An expression's tree of calls: how one is checked, hashed, pickled and added to a graph."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.compiler.expressions import formula
from graphtap.compiler.expressions.formula import Formula
from graphtap.compiler.expressions.functions import FUNCTIONS
from graphtap.compiler.expressions.functions.elementwise import UFUNCS
from graphtap.compiler.expressions.functions.neural import first_opset
from graphtap.compiler.expressions.functions.operands import ExpressionError, WeakScalar
from graphtap.errors import GradientError, GraphtapError
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import Array, DataType
from graphtap.graph.shapes.dims import Shape
from graphtap.graph.tensor_methods import Operand

# The functions write operators as this opset and later ones define them.
OPSET = 21
# The leaves of a tree: a tensor of the model, an added input, and a reduction's argument.
TENSOR, PLACEHOLDER, ARGUMENT = LEAVES = ("tensor", "placeholder", "argument")


@dataclass(frozen=True, eq=False, repr=False)
class CallNode:
    """A function with its arguments, which hold further calls, and what is known of its result.

    A leaf's first argument is its name.
    """

    function: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dtype: DataType
    dims: Shape | None
    formula: Formula
    # A hash of the whole tree. Calls with one key are computed once, and stores are known by it.
    key: str
    # The contents, if it is a small tensor such as a size.
    data: Array | None = None
    # Whether it is a size, or a formula of sizes, which takes the type of the tensor that it meets.
    is_number: bool = False
    opset: int = OPSET
    # The models whose tensors it reads. A pickled copy has none.
    sources: tuple[Source, ...] = field(default=())

    def __repr__(self) -> str:
        return self.formula.text

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the calls as a list, since a deep tree would overflow the stack."""
        calls = list(in_order(self))
        places = {call.key: _Place(place) for place, call in enumerate(calls)}
        flat = [_with_operands(call, lambda operand: places[operand.key]) for call in calls]
        return _unflattened, ([vars(call) | {"sources": ()} for call in flat],)

    @property
    def name(self) -> str:
        """A leaf's name."""
        return str(self.args[0])

    @property
    def operands(self) -> list[CallNode]:
        found: list[CallNode] = []
        map_leaves((self.args, self.kwargs), CallNode, found.append)
        return found


@dataclass
class _Place:
    index: int


def _unflattened(fields: Sequence[Mapping[str, Any]]) -> CallNode:
    calls: list[CallNode] = []
    for own in fields:
        calls.append(_with_operands(CallNode(**own), lambda place: calls[place.index], _Place))
    return calls[-1]


def _with_operands(call: CallNode, new: Callable[[Any], Any], kind: type = CallNode) -> CallNode:
    args, kwargs = map_leaves((call.args, call.kwargs), kind, new)
    return replace(call, args=args, kwargs=kwargs)


def map_leaves(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Nested arguments, with `function` applied to each item that is a `kind`."""
    if isinstance(value, kind):
        return function(value)
    return map_items(value, lambda item: map_leaves(item, kind, function))


def map_items(value: Any, function: Callable[[Any], Any]) -> Any:
    """A tuple, list, slice or dict with `function` applied to each item. Anything else as it is."""
    if isinstance(value, tuple | list):
        return (
            list(map(function, value)) if isinstance(value, list) else tuple(map(function, value))
        )
    if isinstance(value, slice):
        return slice(*map(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    return value


def in_order(root: CallNode, known: Callable[[CallNode], bool] | None = None) -> Iterator[CallNode]:
    """Each distinct call of a tree, after its operands. The search stops at `known` calls."""
    seen, stack = set(), [(root, False)]
    while stack:
        call, ready = stack.pop()
        if ready:
            yield call
        elif call.key not in seen and not (known and known(call)):
            seen.add(call.key)
            stack += [(call, True), *((operand, False) for operand in call.operands[::-1])]


def _key(function: str, args: Any, kwargs: Mapping[str, Any]) -> str:
    def plain(item: CallNode | Array | np.generic | np.dtype[Any]) -> Any:
        if isinstance(item, CallNode):
            return ("call", item.key)
        if isinstance(item, np.dtype):
            return item.name
        return (item.dtype.name, item.shape, hashlib.sha256(item.tobytes()).hexdigest())

    kinds = (CallNode, np.ndarray, np.generic, np.dtype)
    described = map_leaves((function, args, sorted(kwargs.items())), kinds, plain)
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:32]


def leaf(kind: str, args: tuple[Any, ...], dtype: DataType, dims: Shape | None) -> CallNode:
    return CallNode(kind, args, {}, dtype, dims, formula.of_name(args[0]), _key(kind, args, {}))


def apply(function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CallNode:
    """A new call. It is tried on a graph of its operands alone, for its shape and its errors."""
    formulas = map_leaves((args, kwargs), CallNode, lambda operand: operand.formula)
    key, text = _key(function, args, kwargs), formula.of_call(function, *formulas)
    call = CallNode(function, args, kwargs, DataType.UNDEFINED, None, text, key)
    operands = call.operands
    opset = max([OPSET, *(operand.opset for operand in operands)])
    if function == "op":
        opset = first_opset(args[1], opset)
    b = KeepingBuilder(ir.Graph([], [], nodes=[], opset_imports={"": opset}))
    tensors = {}
    for operand in operands:
        x = tensors[operand.key] = b.value("operand", ir.TensorType(operand.dtype))
        facts.set_facts(x.value, operand.dims, operand.data)
    numbers = all(a.is_number if isinstance(a, CallNode) else type(a) in (int, float) for a in args)
    call = replace(call, is_number=function == "size" or (function in UFUNCS and numbers))
    result = add_call(b, call, tensors).value
    if result.dtype is None or not facts.is_tensor(result):
        raise ExpressionError(f"in `{text.text}`: the result is not a plain tensor of known type.")
    sources = {id(source): source for operand in operands for source in operand.sources}
    return replace(
        call,
        dtype=result.dtype,
        dims=facts.shape_of(result),
        data=facts.data_of(result),
        opset=opset,
        sources=tuple(sources.values()),
    )


def add_call(b: Builder, call: CallNode, tensors: Mapping[str, Tensor]) -> Tensor:
    """Add the nodes of one call, whose operands are in `tensors` by their keys."""

    def operand(given: CallNode) -> Tensor:
        x = tensors[given.key]
        return WeakScalar(b, x.value) if given.is_number else x

    args, kwargs = map_leaves((call.args, call.kwargs), CallNode, operand)
    function = FUNCTIONS[call.function]
    try:
        inspect.signature(function).bind(b, *args, **kwargs)
    except TypeError as cause:
        raise ExpressionError(f"in `{call}`: an expression's {call.function} {cause}.") from None
    try:
        result = function(b, *args, **kwargs)
    except (ExpressionError, GradientError) as error:
        raise type(error)(f"in `{call}`: {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as cause:
        if isinstance(cause, GraphtapError):
            raise
        raise ExpressionError(f"in `{call}`: an argument does not fit ({cause}).") from cause
    # Each call has a value of its own, and so a gradient of its own.
    shared = any(result.value is tensors[given.key].value for given in call.operands)
    if shared or result.value.producer() is None:
        return b[b.node("Identity", 1, result).outputs[0]]
    return b[result.value]


class KeepingBuilder(Builder):
    """A builder that folds no node into a constant, since a patch may yet change its inputs."""

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attrs: Any) -> Tensor:
        return self[self.node(op_type, 1, *inputs, domain=domain, **attrs).outputs[0]]
