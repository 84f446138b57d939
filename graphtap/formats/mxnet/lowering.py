"""Writes a symbol in ONNX operators, node by node, and collects its constraints on sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops import RULES, SymbolOp, Unsupported
from graphtap.formats.mxnet.symbol import Node, Symbol
from graphtap.graph import facts
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim, Shape
from graphtap.graph.shapes.solver import Constraint

OPSET = 21
DOMAIN = "mxnet"
# What a node that could not be lowered is, as a key of `Node.meta`. It is None for a node that
# only waits for the shape of such a node's output.
UNSUPPORTED = "reason"

# The type and shape of each output of a node that has no rule, if they can be found.
Oracle = Callable[[Node, "Lowering"], Sequence[tuple[DataType, Shape]] | None]
_FAILURES = (ArithmeticError, LookupError, TypeError, ValueError)


@dataclass
class Variables:
    """The weights of a symbol, and how to declare its other variables, which are inputs."""

    weights: Mapping[str, ir.TensorProtocol]
    # An input's type and shape, from its name and the shape that its first reader expects.
    declare: Callable[[str, Shape | None], tuple[DataType, Shape | None]]
    # The sizes that dynamic dimensions are likely to have.
    sizes: Mapping[str, int] = field(default_factory=dict)


class Lowering:
    """A symbol as an ONNX graph in which each tensor keeps its name.

    A node that is malformed raises `NodeError`.
    """

    def __init__(self, symbol: Symbol, variables: Variables, oracle: Oracle | None = None) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="mxnet")
        self.b = Builder(self.graph)
        self.tensors: dict[str, Tensor] = {}
        self.constraints: list[Constraint] = []
        self.latest: Tensor | None = None
        self.readers = symbol.readers()
        self._symbol, self._variables, self._oracle = symbol, variables, oracle
        self._own = {*symbol.variables, *(name for node in symbol.nodes for name in node.outputs)}
        for name in self._own:
            self.b.name(name)
        data = symbol.downstream(name for name in symbol.variables if name not in variables.weights)
        for node in symbol.nodes:
            with self.b.naming(node.name, node.name):
                self._lower(node)
            if node.outputs[0] in data and node.op != "_rnn_param_concat":
                first = self.tensors[node.outputs[0]]
                self.latest = first if (first.rank or 0) > 1 else self.latest
        self.graph.outputs.extend(self.tensor(name).value for name in symbol.heads)
        inputs = [self.tensor(name).value for name in symbol.variables]
        self.graph.inputs[:] = [value for value in inputs if not value.is_initializer()]

    def has(self, name: str) -> bool:
        """Whether a tensor is a variable, or has been lowered already."""
        return name in self.tensors or name in self._symbol.variables

    def tensor(self, name: str, expected: Shape | None = None) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = self.b[self._variable(name, expected)]
        return self.tensors[name]

    def likely(self, dim: Dim) -> int:
        return dims.evaluate(dim, self._variables.sizes, default=2)

    def _variable(self, name: str, expected: Shape | None) -> ir.Value:
        weight = self._variables.weights.get(name)
        if weight is not None:
            value = weight_value(name, weight)
            self.graph.register_initializer(value)
            return value
        dtype, shape = self._variables.declare(name, expected)
        value = input_value(name, dtype, shape)
        self.graph.inputs.append(value)
        if self.latest is None and shape is not None and len(shape) > 1:
            self.latest = self.b[value]
        return value

    def _lower(self, node: Node) -> None:
        known = [self.tensors[name] for name in node.inputs if name in self.tensors]
        if node.op not in RULES:
            return self._keep(node, node.op)
        if any(x.dims is None for x in known):
            return self._keep(node, None)
        try:
            found = RULES[node.op](SymbolOp(self, node))
            results = [found] if isinstance(found, Tensor) else found
            if len(results) != len(node.outputs):
                raise NodeError(f"has {len(results)} outputs, and {len(node.outputs)} are read")
            if any(y.dims is None or y.value.type is None for y in results):
                raise NodeError("does not fit the shapes or types of its inputs")
        except Unsupported as reason:
            return self._keep(node, f"{node.op} with {reason}")
        except _FAILURES as cause:
            why = (
                cause
                if isinstance(cause, NodeError)
                else "has attributes that do not fit its inputs"
            )
            raise NodeError(f"{node.op} node {node.name!r} {why}") from cause
        for name, result in zip(node.outputs, results, strict=True):
            self._name(result, name)

    def _name(self, result: Tensor, name: str) -> None:
        value = result.value
        if value.producer() is None or value.name in self._own or value.uses():
            # Nothing else of this node may read an output, or a patch would change that too.
            value = self.b.node("Identity", 1, result).outputs[0]
        value.name = name
        self.tensors[name] = self.b[value]

    def _keep(self, node: Node, reason: str | None) -> None:
        """Leave a node as it is. Only MXNet can run what depends on it."""
        self.graph.opset_imports[DOMAIN] = 1
        inputs = [self.tensor(name).value for name in node.inputs]
        kept = ir.Node(DOMAIN, node.op, inputs, num_outputs=len(node.outputs))
        self.b.append(kept)
        kept.meta[UNSUPPORTED] = reason
        found = self._oracle(node, self) if self._oracle else None
        for index, (name, value) in enumerate(zip(node.outputs, kept.outputs, strict=True)):
            dtype, shape = found[index] if found else (DataType.FLOAT, None)
            value.name, value.type = name, ir.TensorType(dtype)
            facts.set_facts(value, shape)
            self.tensors[name] = self.b[value]


def weight_value(name: str, tensor: ir.TensorProtocol) -> ir.Value:
    value = ir.Value(name=name, shape=ir.Shape(tensor.shape.numpy()), const_value=tensor)
    if isinstance(tensor, ir.LazyTensor):
        value.type = ir.TensorType(tensor.dtype)
        facts.set_facts(value, tuple(tensor.shape.numpy()))
    else:
        facts.describe_constant(value, tensor)
    return value


def input_value(name: str, dtype: DataType, shape: Shape | None) -> ir.Value:
    declared = None if shape is None else ir.Shape([dims.shown(dim) for dim in shape])
    value = ir.Value(name=name, type=ir.TensorType(dtype), shape=declared)
    facts.set_facts(value, shape)
    return value
