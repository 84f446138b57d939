"""Brings a float32 graph into the form that narrowing it needs. Every function works in place."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import Array, DataType
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.names import Namer, namer_for
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.rewrites.weights import set_contents
from graphtap.graph.subgraph import nodes_behind
from graphtap.graph.topology import name_of
from graphtap.model import Model

# These make a large constant of a small one, which a file should not hold.
_GROWING = operators.named("ConstantOfShape Expand Tile Range")
_LARGE = 4096


def working_copy(model: Model) -> ir.Model:
    """A clone in which the float32 constants that nodes read are initializers.

    PaddlePaddle keeps weights in Constant nodes, and other exporters transpose them in the graph.
    """
    source: Source = model.source
    copy = source.standard.clone()
    graph, kind = copy.graph, kinds(copy.graph)
    without_dead_nodes(graph)
    source.verify(graph)
    computed = [
        value
        for node in graph
        for value in node.outputs
        if kind[value] is Kind.CONSTANT
        and value.dtype == DataType.FLOAT
        and facts.is_tensor(value)
        and not value.is_graph_output()
        and any(kind[x] is not Kind.CONSTANT for user in value.consumers() for x in user.outputs)
        and not any(behind.op_type in _GROWING for behind in nodes_behind([value]))
    ]
    unknown = [name_of(value) for value in computed if facts.stored_tensor(value) is None]
    on_cpu = Model(source.with_graph(source.standard.clone()), model.runtime.on_cpu())
    arrays = on_cpu.tap(unknown, outputs=False)({}).values if unknown else {}
    for value in computed:
        stored, name = facts.stored_tensor(value), name_of(value)
        weight = ir.Value(name=name)
        value.replace_all_uses_with(weight)
        value.name = f"graphtap/computed:{name}"
        set_contents(weight, arrays[name] if stored is None else stored.numpy())
        graph.register_initializer(weight)
    without_dead_nodes(graph)
    return copy


def without_dead_nodes(graph: ir.Graph) -> None:
    """Prune a graph, but keep every input, since callers give them all."""
    inputs = list(graph.inputs)
    prune(graph)
    graph.inputs[:] = inputs


def weight_of(node: ir.Node, index: int) -> Array | None:
    """The contents of an input that is a float32 initializer."""
    value = facts.input_at(node, index)
    is_weight = value is not None and value.const_value is not None and value.is_initializer()
    if value is None or not is_weight or value.dtype != DataType.FLOAT:
        return None
    assert value.const_value is not None
    return value.const_value.numpy()


def set_weight(node: ir.Node, index: int, array: Array, free: Namer) -> None:
    """Give a node new contents for a weight, without changing any other node that reads it."""
    old = facts.input_at(node, index)
    if old is not None and len(old.uses()) == 1 and not old.is_graph_output():
        set_contents(old, array)
        return
    weight = ir.Value(name=free(f"{node.name}/bias" if old is None else name_of(old)))
    set_contents(weight, array)
    topology.graph_of(node).register_initializer(weight)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, weight)


def unshare_weights(graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
    """Give each of these nodes its own weights, since each is quantised along its own axis."""
    free = namer_for(graph)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value and len(value.uses()) > 1 and (array := weight_of(node, index)) is not None:
                set_weight(node, index, array, free)


def store_exact_weights_as_half(graph: ir.Graph) -> None:
    """Halve the large float32 weights that float16 holds exactly, as if it was trained in it.

    A runtime folds their Cast as it opens the model.
    """
    b, free = Builder(graph), namer_for(graph)
    for weight in [x for x in graph.initializers.values() if x.dtype == DataType.FLOAT]:
        stored, uses = weight.const_value, list(weight.uses())
        if stored is None or stored.size < _LARGE or weight.is_graph_input() or not uses:
            continue
        with np.errstate(over="ignore"):
            half = stored.numpy().astype(np.float16)
        if not weight.is_graph_output() and np.array_equal(half, stored.numpy()):
            set_contents(weight, half)
            cast = b.node("Cast", 1, b[weight], to=DataType.FLOAT)
            cast.name = free(f"{weight.name}/float32")
            cast.metadata_props.update(uses[0].node.metadata_props)
            for node, index in uses:
                node.replace_input_with(index, cast.outputs[0])
    graph.sort()


def fold_gemm_factors(graph: ir.Graph) -> None:
    """Move each Gemm's alpha and beta into its weights, since integer kernels have no beta."""
    free = namer_for(graph)
    for node in (node for node in graph if (node.domain, node.op_type) == ("", "Gemm")):
        for index, name in ((1, "alpha"), (2, "beta")):
            factor, weight = facts.attribute(node, name, 1.0), weight_of(node, index)
            if factor != 1 and weight is not None:
                set_weight(node, index, weight * np.float32(factor), free)
                del node.attributes[name]


def fold_into_convolutions(graph: ir.Graph, kept: Collection[str]) -> None:
    """Fold each normalisation, scale and shift of channels into the convolution before it.

    A runtime does so in float32, but cannot once a quantiser lies between them. The folded node
    stays as an Identity, so its layer keeps its name. The tensors in `kept` keep their values.
    """
    free = namer_for(graph)
    for conv in [node for node in graph if (node.domain, node.op_type) == ("", "Conv")]:
        weight, bias, value = weight_of(conv, 1), weight_of(conv, 2), conv.outputs[0]
        if weight is None or (bias is None and facts.input_at(conv, 2) is not None):
            continue
        scale, shift = np.ones(len(weight)), np.zeros(len(weight)) if bias is None else bias
        while len(value.uses()) == 1 and not value.is_graph_output() and value.name not in kept:
            [node] = value.consumers()
            if node.graph is not graph or not (affine := _affine(node, value, weight.shape)):
                break
            scale, shift = scale * affine[0], shift * affine[0] + affine[1]
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, value)
            value = node.outputs[0]
        if (scale != 1).any():
            set_weight(conv, 1, (weight.T * scale.astype(np.float32)).T, free)
        set_weight(conv, 2, shift.astype(np.float32), free)
    without_dead_nodes(graph)


def _affine(node: ir.Node, x: ir.Value, kernel: tuple[int, ...]) -> tuple[Array, Array] | None:
    """The factor and the offset that a node applies to each channel of `x`, if that is all."""
    if node.domain or len(node.outputs) > 1:
        return None
    if node.op_type == "Identity":
        return np.ones(1), np.zeros(1)
    if node.op_type == "BatchNormalization":
        parts = [part for index in range(1, 5) if (part := weight_of(node, index)) is not None]
        if len(parts) < 4:
            return None
        gain, offset, mean, variance = (part.astype(np.float64) for part in parts)
        factor = gain / np.sqrt(variance + facts.attribute(node, "epsilon", 1e-5))
        return factor, offset - mean * factor
    other = weight_of(node, int(node.inputs[0] is x)) if node.op_type in ("Add", "Mul") else None
    if other is None or other.ndim > len(kernel):
        return None
    shape = (1,) * (len(kernel) - other.ndim) + other.shape
    if shape[1] != other.size or other.size not in (1, kernel[0]):
        return None
    return (other.ravel(), np.zeros(1)) if node.op_type == "Mul" else (np.ones(1), other.ravel())
