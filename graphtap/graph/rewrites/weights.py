"""Replaces a graph's weights, and separates those that an exporter merged. Both work in place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import Outline
from graphtap.graph.topology import name_of


def replace_weights(graph: ir.Graph, arrays: Mapping[str, Array]) -> None:
    """Give new contents to initializers and Constant nodes, by tensor name. Facts go stale."""
    values = topology.values_by_name(graph)
    for name, array in arrays.items():
        value = values[name]
        if (node := value.producer()) is None:
            set_contents(value, array)
        else:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(array))
            value.const_value = None


def merged_weights(outline: Outline) -> list[tuple[str, int]]:
    """The inputs, as node name and place, that read a weight which only equals their own.

    PyTorch's exporters store equal weights once: the ones and zeros of fresh normalisations, or
    the matrices of copied layers. The tracer marks each with an Identity; the other leaves no mark.
    """
    found = []
    for weight in outline.parameters.values():
        value = outline.values[weight.name][0]
        if not value.is_initializer() or len(value.uses()) < 2 or not facts.is_float(value):
            continue
        uses = [(use.node, use.idx) for use in value.uses()]
        marked = [use for use in uses if re.fullmatch(r"Identity_\d+", name_of(use[0]))]
        if not marked and len(weight.tensor.shape) == 1 and len(np.unique(weight.numpy())) == 1:
            direct = [use for use in uses if use[0].name in weight.readers]
            marked = sorted(direct, key=lambda u: (weight.readers.index(name_of(u[0])), u[1]))[1:]
        found += [(name_of(node), place) for node, place in marked]
    return found


def separate_weights(graph: ir.Graph, inputs: Iterable[tuple[str, int]]) -> None:
    """Give each of these inputs of nodes a weight of its own. Facts go stale."""
    b, nodes = Builder(graph), {node.name: node for node in topology.all_nodes(graph)}
    for name, place in inputs:
        node = nodes[name]
        shared = node.inputs[place]
        assert shared is not None and shared.const_value is not None
        own = ir.Value(name=b.name(f"/{name.strip('/')}/input_{place}"))
        if node.op_type == "Identity":
            own.name = node.outputs[0].name
            node.outputs[0].replace_all_uses_with(own, replace_graph_outputs=True)
            topology.graph_of(node).remove(node, safe=True)
        else:
            node.replace_input_with(place, own)
        set_contents(own, shared.const_value.numpy())
        graph.register_initializer(own)


def set_contents(value: ir.Value, array: Array) -> None:
    """Make `value` hold `array`, and record its facts."""
    value.const_value = tensor = ir.Tensor(array, name=value.name)
    value.shape = ir.Shape(array.shape)
    facts.describe_constant(value, tensor)
