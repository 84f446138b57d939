"""Converts a float32 graph to float16 or bfloat16, but for the nodes that are to stay wide.

Inputs and outputs keep their names and types, in nested graphs too. A tensor is cast at most once,
and only where it passes between a converted node and a wide one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import Array, DataType
from graphtap.graph.names import namer_for
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.rewrites.rounding import cast_node
from graphtap.graph.schemas import schema_of

# ONNX has no schemas of these fused operators. All their floating-point inputs share one type.
_FUSED = operators.named(
    "Attention BiasGelu EmbedLayerNormalization FastGelu FusedMatMul Gelu GroupQueryAttention "
    "MultiHeadAttention QuickGelu RotaryEmbedding SimplifiedLayerNormalization "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
# The runtime's kernels for these take only float32, whatever their schemas allow.
_WIDE_ONLY = (
    operators.RANDOM | operators.QUANTISERS | operators.named("CastLike EyeLike OneHot Range")
)


def convertible(node: ir.Node, opsets: Mapping[str, int], dtype: DataType) -> list[ir.Value]:
    """The float32 inputs and outputs of a node that take `dtype` if the node is converted."""
    values = [*node.inputs, *node.outputs]
    present = [*topology.inputs_of(node), *topology.outputs_of(node)]
    if node.op_type in _WIDE_ONLY or topology.subgraphs(node):
        return []
    if node.op_type in ("Constant", *operators.SHAPE_READERS):
        return []
    if not all(map(facts.is_tensor, present)):
        return []
    if (schema := schema_of(node.op_type, node.domain, opsets.get(node.domain, 1))) is None:
        allowed = [node.op_type in _FUSED] * len(values)
    else:
        word = f"tensor({dtype.name.lower()})"
        allowed = [
            word in formal[min(place, len(formal) - 1)].types
            for formal, own in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
            for place in range(len(own))
        ]
    if node.op_type == "Cast":
        # It reads any type as it comes.
        allowed[0] = False
    pairs = zip(values, allowed, strict=True)
    return [x for x, fits in pairs if fits and x is not None and x.dtype == DataType.FLOAT]


def as_half(array: Array, dtype: DataType) -> Array:
    """Constants in `dtype`, where no finite one becomes infinite, and no single number zero."""
    limits = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
    least, most = float(limits.smallest_subnormal), float(limits.max)
    array = np.where(np.isinf(array), array, np.clip(array, -most, most))
    if array.size == 1:
        array = np.sign(array) * np.maximum(np.abs(array), least)
    return np.asarray(array, dtype.numpy())


def to_half(model: ir.Model, dtype: DataType, wide: Collection[str]) -> None:
    """Convert a model in place. The nodes that `wide` names stay in float32."""
    _Converter(model, dtype).convert(wide)


class _Converter:
    def __init__(self, model: ir.Model, dtype: DataType) -> None:
        self._graph, self._dtype = model.graph, dtype
        self._free = namer_for(model.graph)
        # Each tensor in the type that its producer does not give.
        self._other: dict[ir.Value, ir.Value] = {}
        self._converted: set[ir.Value] = set()

    def convert(self, wide: Collection[str]) -> None:
        nodes, opsets = list(topology.all_nodes(self._graph)), self._graph.opset_imports
        plans = {n: set(convertible(n, opsets, self._dtype)) for n in nodes if n.name not in wide}
        for node in nodes:
            self._convert_node(node, plans.get(node, set()))
        for inner in topology.all_graphs(self._graph):
            for place, value in enumerate(inner.outputs):
                if value in self._converted:
                    inner.outputs[place] = result = self._in_other_type(value)
                    value.name, result.name = result.name, value.name
        inputs = list(self._graph.inputs)
        prune(self._graph)
        self._graph.inputs[:] = inputs
        for old, new in self._other.items():
            if new.is_initializer() and not old.uses() and not old.is_graph_output():
                new.name = old.name

    def _convert_node(self, node: ir.Node, halves: set[ir.Value]) -> None:
        reads_any_type = node.op_type in ("Cast", *operators.SHAPE_READERS)
        for index, value in enumerate(() if reads_any_type else node.inputs):
            if value is not None and (value in halves) != (value in self._converted):
                node.replace_input_with(index, self._in_other_type(value))
        for value in halves.intersection(node.outputs):
            self._converted.add(value)
            value.type = ir.TensorType(self._dtype)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", self._dtype)
            elif node.op_type == "ConstantOfShape":
                fill = facts.attribute(node, "value", np.zeros(1, np.float32))
                node.attributes["value"] = ir.AttrTensor(
                    "value", ir.Tensor(as_half(fill, self._dtype))
                )
        if node.op_type == "Cast" and topology.inputs_of(node)[0].dtype == node.outputs[0].dtype:
            node.op_type = "Identity"
            node.attributes.clear()

    def _in_other_type(self, value: ir.Value) -> ir.Value:
        if value in self._other:
            return self._other[value]
        dtype = DataType.FLOAT if value in self._converted else self._dtype
        name, graph = self._free(f"{value.name}/{dtype.name.lower()}"), topology.graph_of(value)
        if (stored := facts.stored_tensor(value)) is not None:
            shape = ir.Shape(stored.shape.numpy())
            # It is converted as it is written, so that no second copy of all weights is held.
            tensor = ir.LazyTensor(
                lambda: ir.Tensor(as_half(stored.numpy(), dtype)), dtype, shape, name=name
            )
            result = ir.Value(name=name, shape=shape, const_value=tensor)
            result.metadata_props.update(value.metadata_props)
            facts.describe_constant(result, tensor)
            graph.register_initializer(result)
        else:
            cast = cast_node(value, dtype, name)
            if (producer := value.producer()) is None:
                graph.insert_before(graph[0], cast)
            else:
                cast.metadata_props.update(producer.metadata_props)
                graph.insert_after(producer, cast)
            result = cast.outputs[0]
        self._other[value] = result
        return result
