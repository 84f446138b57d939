"""Appends nodes to a graph, with NumPy-like tensors that hide names, constants and dtypes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts
from graphtap.graph.facts import DataType
from graphtap.graph.names import Namer
from graphtap.graph.rewrites.prune import remove
from graphtap.graph.schemas import make_attribute, schema_of
from graphtap.graph.shapes.dims import Shape
from graphtap.graph.shapes.inference import Inference
from graphtap.graph.tensor_methods import Ints, Operand, TensorMethods
from graphtap.graph.topology import all_nodes, all_values, name_of

END = 2**63 - 1
# The node of the author's graph that a made node stands for, as a key of `Node.meta`.
ORIGIN = "origin"
# Set in `Node.meta` on a node that sends no gradient back, whatever its operator.
STOPS_GRADIENT = "stops_gradient"
# Set in `Node.meta` where a gradient that stops loses nothing, as at a mask, and needs no note.
STOP_IS_EXPECTED = "stop_is_expected"


def origin_of(node: ir.Node) -> str:
    """The name of the author's node that `node` is, or is a part of."""
    origin: str = node.meta.get(ORIGIN) or name_of(node)
    return origin


class Tensor(TensorMethods):
    """A value in a graph under construction, with the builder that adds nodes to that graph."""

    b: Builder

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.b = builder
        self.value = value


class Builder:
    """Adds nodes at the end of a graph, and infers the facts of each as it goes.

    Where an operator takes a tensor, a Python int or a list of ints and scalar tensors is int64,
    and a Python float has the type of the operator's first floating-point input.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.root = graph
        self.graph = graph
        self.prefix = "graphtap"
        self.origin: str | None = None
        self._values = Namer(map(name_of, all_values(graph)))
        self._nodes = Namer(map(name_of, all_nodes(graph)))
        self._constants: dict[tuple[DataType, tuple[int, ...], bytes], Tensor] = {}
        self._inference = Inference(graph.opset_imports)

    @property
    def opset(self) -> int:
        return self.root.opset_imports[""]

    def __getitem__(self, value: ir.Value) -> Tensor:
        """A value of the graph, as a tensor."""
        return Tensor(self, value)

    @contextlib.contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Add nodes to a nested graph."""
        outer, self.graph = self.graph, graph
        try:
            yield
        finally:
            self.graph = outer

    @contextlib.contextmanager
    def naming(self, prefix: str, origin: str | None = None) -> Iterator[None]:
        """Name new nodes `prefix/Op`, and record which node of the author's they stand for."""
        saved = self.prefix, self.origin
        self.prefix, self.origin = prefix, origin or self.origin
        try:
            yield
        finally:
            self.prefix, self.origin = saved

    def name(self, wanted: str) -> str:
        """A tensor name that is not in use."""
        return self._values(wanted)

    def value(self, hint: str, type: ir.TypeProtocol | None, shape: Shape | None = None) -> Tensor:
        """A value with no producer, to be made an input of a graph."""
        value = ir.Value(name=self.name(hint), type=type)
        facts.set_facts(value, shape)
        return self[value]

    def const(self, data: Any, dtype: DataType | None = None) -> Tensor:
        """A constant. Without `dtype`, Python floats are float32."""
        if dtype is None and isinstance(data, float):
            dtype = DataType.FLOAT
        with np.errstate(over="ignore"):
            tensor = ir.Tensor(np.array(data, dtype=None if dtype is None else dtype.numpy()))
        key = (tensor.dtype, tensor.shape.numpy(), tensor.tobytes())
        if key not in self._constants:
            tensor.name = self.name("graphtap/const")
            value = ir.Value(name=tensor.name, shape=tensor.shape, const_value=tensor)
            facts.describe_constant(value, tensor)
            self.root.register_initializer(value)
            self._constants[key] = self[value]
        return self._constants[key]

    def ints(self, items: Ints) -> Tensor:
        """An int64 vector, joined from ints and from scalar or vector tensors."""
        parts = [items] if isinstance(items, int | np.integer | TensorMethods) else list(items)
        if not any(isinstance(part, Tensor) for part in parts):
            return self.const(parts, DataType.INT64)
        vectors = [
            self.const([part], DataType.INT64)
            if not isinstance(part, Tensor)
            else (part if part.rank == 1 else part.reshape([-1])).cast(DataType.INT64)
            for part in parts
        ]
        return self.concat(vectors, 0)

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attrs: Any) -> Tensor:
        """Add a node with one output. Attributes that are None are left out."""
        node = self.node(op_type, 1, *inputs, domain=domain, **attrs)
        known = facts.constant_of(node.outputs[0])
        if known is None or node.outputs[0].dtype not in facts.INDEX_TYPES:
            return self[node.outputs[0]]
        self.graph.remove(node, safe=True)
        return self.const(known)

    def ops(self, op_type: str, count: int, *inputs: Operand, **attrs: Any) -> list[Tensor]:
        """Add a node with `count` outputs."""
        return [self[value] for value in self.node(op_type, count, *inputs, **attrs).outputs]

    def node(
        self, op_type: str, count: int, *inputs: Operand, domain: str = "", **attrs: Any
    ) -> ir.Node:
        """Add a node with `count` outputs, and infer their facts."""
        floats = (x.dtype for x in inputs if isinstance(x, Tensor) and facts.is_float(x.value))
        dtype = next(floats, DataType.FLOAT)
        values = [None if x is None else self._operand(x, dtype).value for x in inputs]
        while values and values[-1] is None:
            values.pop()
        version = self.root.opset_imports.setdefault(domain, 1)
        schema = schema_of(op_type, domain, version)
        attributes = [make_attribute(k, v, schema) for k, v in attrs.items() if v is not None]
        node = ir.Node(domain, op_type, values, attributes, num_outputs=count)
        self.append(node)
        self._inference.node(node)
        return node

    def append(self, node: ir.Node) -> None:
        """Name a node that was made elsewhere, and add it. Its facts are left as they are."""
        node.name = self._nodes(f"{self.prefix}/{node.op_type}")
        for value in node.outputs:
            if value.name != "":
                value.name = self.name(node.name)
        if self.origin is not None:
            node.meta[ORIGIN] = self.origin
        self.graph.append(node)

    def replace(self, node: ir.Node, results: Sequence[Tensor]) -> None:
        """Remove `node`. Its outputs' names, facts and readers go to `results`."""
        for old, result in zip(node.outputs, results, strict=False):
            if not old.name:
                continue
            new = self.node("Identity", 1, result).outputs[0]
            new.name = old.name
            if old.type is not None and facts.shape_of(old) is not None:
                facts.copy_facts(old, new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        remove(self.graph, node)

    def _operand(self, x: Operand, dtype: DataType) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if isinstance(x, list | tuple):
            return self.ints(x)
        return self.const(x, dtype if type(x) is float else None)

    def shaped_like(self, y: Tensor, x: Tensor) -> Tensor:
        """`y` cast to the type of `x`, and marked as having its shape. That is not checked."""
        if not facts.is_tensor(x.value):
            return y
        y = y.cast(x.dtype)
        if x.dims is not None and y.dims != x.dims:
            y = self[self.node("Identity", 1, y).outputs[0]]
            facts.set_facts(y.value, x.dims)
        return y

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def where(self, condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
        """`a` where `condition`, else `b`. A number takes the type of the other side."""
        model = a if isinstance(a, Tensor) else b
        if isinstance(model, Tensor):
            a, b = model.like(a), model.like(b)
        return self.op("Where", condition, a, b)

    def arange(self, stop: int | Tensor) -> Tensor:
        return self.op("Range", 0, stop, 1)

    def full(self, shape: Ints, fill: float, dtype: DataType) -> Tensor:
        return self.const(fill, dtype).expand(shape)

    def branch(
        self,
        condition: Tensor,
        then: Callable[[], Sequence[Tensor]],
        otherwise: Callable[[], Sequence[Tensor]],
    ) -> list[Tensor]:
        """An If node. Each function builds one branch and returns its results."""
        a, b = self.subgraph([], then), self.subgraph([], otherwise)
        return self.ops("If", len(a.outputs), condition, then_branch=a, else_branch=b)

    def loop(
        self,
        trips: int | Tensor,
        initial: Sequence[Tensor],
        body: Callable[..., Sequence[Tensor]],
        *,
        reshapes: bool = False,
    ) -> list[Tensor]:
        """A Loop node. `body(i, *carried)` returns the next carried values, then any to stack.

        The result is the last carried values, then the stacked ones. Pass `reshapes` if a carried
        tensor may change its shape from one iteration to the next.
        """
        index = self.value(f"{self.prefix}/i", ir.TensorType(DataType.INT64), ())
        go = self.value(f"{self.prefix}/go", ir.TensorType(DataType.BOOL), ())
        index.value.shape, go.value.shape = ir.Shape([]), ir.Shape([])
        carried = [
            self.value(
                f"{self.prefix}/carried",
                x.value.type,
                x.dims if facts.is_tensor(x.value) and not reshapes else None,
            )
            for x in initial
        ]
        graph = self.subgraph([index, go, *carried], lambda: [go, *body(index, *carried)])
        return self.ops("Loop", len(graph.outputs) - 1, trips, True, *initial, body=graph)

    def subgraph(self, inputs: Sequence[Tensor], build: Callable[[], Sequence[Tensor]]) -> ir.Graph:
        """A branch or body with these inputs. `build` adds its nodes and returns its results."""
        graph = ir.Graph([x.value for x in inputs], [], nodes=[], name=self._nodes(self.prefix))
        with self.inside(graph):
            for result in build():
                self.output(result)
        return graph

    def output(self, result: Tensor) -> None:
        """Make `result` the next output of the nested graph that is being built."""
        value, producer = result.value, result.value.producer()
        # The runtime wants each output of a nested graph made there, and listed once.
        if producer is None or producer.graph is not self.graph or value.is_graph_output():
            value = self.node("Identity", 1, result).outputs[0]
        self.graph.outputs.append(value)
