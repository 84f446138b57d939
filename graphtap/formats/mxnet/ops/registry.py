"""Lowering rules, and the view of an MXNet node that they are given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.symbol import Node
from graphtap.graph import facts
from graphtap.graph.builder import STOPS_GRADIENT, Builder, Tensor
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim, Shape
from graphtap.graph.shapes.solver import Constraint

# A size at run time: a number, or an int64 scalar.
Size: TypeAlias = int | Tensor


class Unsupported(Exception):
    """MXNet can run a node, but no rule lowers these attributes. The text names them."""


class LoweringScope(Protocol):
    """The graph that is being lowered."""

    b: Builder
    tensors: dict[str, Tensor]
    constraints: list[Constraint]
    # The last tensor that was computed from an input.
    latest: Tensor | None
    readers: dict[str, list[tuple[Node, int]]]

    def has(self, name: str) -> bool: ...

    def tensor(self, name: str, expected: Shape | None = None) -> Tensor: ...

    def likely(self, dim: Dim) -> int: ...


def dim_of(size: Size) -> Dim:
    """A run-time size as a symbolic one."""
    if isinstance(size, int):
        return size
    data = facts.data_of(size.value)
    known: Dim | None = None if data is None else data.item()
    return dims.unknown() if known is None else known


def shape(x: Tensor) -> Shape:
    """A tensor's symbolic shape. It is an error if the rank is unknown."""
    if x.dims is None:
        raise NodeError("does not fit the shapes of its inputs")
    return x.dims


def rank(x: Tensor) -> int:
    return len(shape(x))


def sizes(x: Tensor) -> list[Size]:
    return [x.size(axis) for axis in range(rank(x))]


def product(items: Sequence[Size]) -> Size:
    result: Size = 1
    for item in items:
        result = item if isinstance(result, int) and result == 1 else result * item
    return result


def with_shape(y: Tensor, known: Sequence[Dim]) -> Tensor:
    """Record the shape that a new tensor has whenever the constraints of its node are met."""
    if y.value.producer() is not None:
        facts.set_facts(y.value, tuple(known), facts.data_of(y.value))
    return y


def detached(x: Tensor) -> Tensor:
    """The same values, through which no gradient goes back."""
    node = x.b.node("Identity", 1, x)
    node.meta[STOPS_GRADIENT] = True
    return x.b[node.outputs[0]]


def reshape(x: Tensor, target: Sequence[Size]) -> Tensor:
    """Reshape, with a constant target shape wherever ONNX's codes 0 and -1 can express it."""
    source, known = shape(x), [dim_of(size) for size in target]
    codes = [
        dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(known)
    ]
    if codes.count(-1) > 1 or 0 in known or not codes:
        return with_shape(x.reshape(target), known)
    return with_shape(x.op("Reshape", codes), known)


def axis_in(axis: int, count: int) -> int:
    if not -count <= axis < count:
        raise NodeError(f"names axis {axis} of a tensor with {count} axes")
    return axis % count


@dataclass
class SymbolOp:
    """The view of an MXNet node that its lowering rule is given."""

    scope: LoweringScope
    node: Node

    def __post_init__(self) -> None:
        self.b, self.attrs, self.count = self.scope.b, self.node.attrs, len(self.node.inputs)

    def _name(self, index: int) -> str:
        if index >= self.count:
            raise NodeError(f"has {self.count} inputs, and needs more")
        return self.node.inputs[index]

    def __getitem__(self, index: int) -> Tensor:
        return self.scope.tensor(self._name(index))

    @property
    def inputs(self) -> list[Tensor]:
        return [self[index] for index in range(max(self.count, 1))]

    def ranked(self, *ranks: int) -> Tensor:
        """The first input, which must have one of these numbers of axes."""
        x = self[0]
        if rank(x) not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise NodeError(f"takes {wanted} axes, and {self._name(0)!r} has {rank(x)}")
        return x

    def axis(self, name: str, default: int | None, extra: int = 0) -> int:
        """An attribute that names an axis of the first input, or of one with `extra` more."""
        return axis_in(self.attrs.integer(name, default), rank(self[0]) + extra)

    def shaped(self, index: int, expected: Sequence[Dim]) -> Tensor:
        """An input that must have this shape. A variable that has none yet gets it."""
        name = self._name(index)
        x = self.scope.tensor(name, tuple(expected))
        if rank(x) != len(expected):
            raise NodeError(f"needs {name!r} to have {len(expected)} axes, and it has {rank(x)}")
        for axis, (found, wanted) in enumerate(zip(shape(x), expected, strict=True)):
            message = f"needs axis {axis} of {name!r} to have size <wanted>, and it has <found>"
            self.require(found, "equal", wanted, message)
        return x

    def weight(self, index: int, *expected: Dim) -> Tensor:
        """Like `shaped`, in the type of the first input."""
        return self.shaped(index, expected).cast(self[0].dtype)

    def alike(self) -> list[Tensor]:
        """All inputs, which must have one shape."""
        known = (i for i, name in enumerate(self.node.inputs) if name in self.scope.tensors)
        model = shape(self[next(known, 0)])
        return [self.shaped(index, model) for index in range(self.count)]

    def broadcast(self, *shapes: Shape) -> None:
        for a, b in zip(*(s[::-1] for s in shapes), strict=False):
            self.require(a, "broadcast", b, "cannot broadcast the sizes <found> and <wanted>")

    def require(
        self,
        found: Dim,
        relation: Literal["equal", "at least", "broadcast"],
        wanted: Dim,
        message: str,
    ) -> None:
        """Add a constraint. It fails now if both sizes are fixed, and else once they are known."""
        if found == wanted or (relation == "broadcast" and 1 in (found, wanted)):
            return
        constraint = Constraint(relation, found, wanted, message)
        if constraint.symbols:
            where = f"{self.node.op} node {self.node.name!r}"
            self.scope.constraints.append(Constraint(relation, found, wanted, f"{where} {message}"))
        elif not constraint.holds({}):
            raise NodeError(constraint.explain({}))


Rule: TypeAlias = Callable[[SymbolOp], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def lowers(*ops: str) -> Callable[[Rule], Rule]:
    """Register the function that gives an operator's visible outputs, in inference."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register
