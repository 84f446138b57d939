"""Cuts a graph at chosen tensors, gives it a new head, or swaps its weights. All work in place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphtap.errors import InputError
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import Array, DataType
from graphtap.graph.layers import metadata
from graphtap.graph.layers.outline import Outline
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.rewrites.reduce import Reducer, reduce_opset
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.graph.shapes import dims
from graphtap.graph.subgraph import made_from as made_from
from graphtap.graph.subgraph import reached_by as reached_by
from graphtap.graph.topology import name_of

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"


def cut(graph: ir.Graph, ends: Sequence[str], starts: Sequence[str] = ()) -> None:
    """Keep what computes `ends`, with `starts` as inputs. Facts go stale if there are any."""
    values = topology.values_by_name(graph)
    graph.outputs[:] = [values[name] for name in ends]
    inputs = [_as_input(values[name]) for name in starts if not values[name].is_graph_input()]
    graph.inputs[:] = [*inputs, *graph.inputs]
    if inputs:
        _read_sizes_from(graph, inputs)
    prune(graph)


def _as_input(old: ir.Value) -> ir.Value:
    new = ir.Value(name=old.name)
    facts.copy_facts(old, new)
    if (shape := facts.shape_of(old)) is not None:
        # An input can declare a number or a name, and no formula.
        plain = (isinstance(dim, int) or dims.symbols(dim) == {str(dim)} for dim in shape)
        new.shape = ir.Shape(
            [dims.shown(d) if p else None for d, p in zip(shape, plain, strict=True)]
        )
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name = f"graphtap/before:{new.name}"
    return new


def _read_sizes_from(graph: ir.Graph, inputs: Sequence[ir.Value]) -> None:
    """Asking for the shape of an earlier tensor would keep the old inputs and their layers."""
    b, later = Builder(graph), reached_by(graph, inputs)
    places = {
        dim: (value, axis)
        for value in inputs
        for axis, dim in enumerate(facts.shape_of(value) or ())
    }
    for node in list(graph):
        read = facts.input_at(node, 0)
        if node.op_type not in (*operators.SHAPE_READERS, "Gather") or read in later:
            continue
        old = node.outputs[0]
        data = facts.data_of(old)
        if data is None or old.dtype != DataType.INT64 or not data.size or data.ndim > 1:
            continue
        if all(isinstance(dim, int) or dim in places for dim in data.flat):
            with b.naming(name_of(node)):
                sizes = b.ints(
                    [
                        d if isinstance(d, int) else b[places[d][0]].size(places[d][1])
                        for d in data.flat
                    ]
                )
                b.replace(node, [sizes if data.ndim else sizes.squeeze([0])])
    graph.sort()


def add_head(model: ir.Model, tensor: str, layer: str, weight: Array, bias: Array) -> None:
    """Make the one output a linear layer on the mean of `tensor`. `weight` is outputs × width."""
    graph = model.graph
    traced = any(name_of(node).startswith("/") for node in graph)
    scoped = any(_TORCH_SCOPES in node.metadata_props for node in graph)
    stated = any(metadata.SCOPE in node.metadata_props for node in graph)
    # Gemm broadcasts its bias from opset 7 on.
    upgrade(model, reduce_opset(graph))
    b, before = Builder(graph), len(graph)
    pooled, _ = Reducer(b, "mean", None)(topology.values_by_name(graph)[tensor])
    x = b[pooled].cast(DataType.FLOAT)
    weights = [b.value(f"{layer}.{role}", None) for role in ("weight", "bias")]
    for held, array in zip(weights, (weight, bias), strict=True):
        _hold(held.value, array)
        graph.register_initializer(held.value)
    scores = b.op("Gemm", x.unsqueeze([1]) if x.rank == 1 else x, *weights, transB=1).value
    # The new nodes are named in the model's own manner, or its layers would be read in another.
    for index, node in enumerate(list(graph)[before:]):
        node.name = f"{'/' * traced}{layer}/{node.op_type}_{index}"
        node.outputs[0].name = b.name(f"{node.name}_output")
        if scoped:
            node.metadata_props[_TORCH_SCOPES] = str(["", layer, node.op_type])
        if stated:
            metadata.store_scope(node, [(layer, "Linear")])
    graph.outputs[:] = [scores]
    scores.name = b.name("logits")
    prune(graph)


def replace_weights(graph: ir.Graph, arrays: Mapping[str, Array]) -> None:
    """Give new contents to initializers and Constant nodes, by tensor name. Facts go stale."""
    values = topology.values_by_name(graph)
    for name, array in arrays.items():
        value = values[name]
        if (node := value.producer()) is None:
            _hold(value, array)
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
        _hold(own, shared.const_value.numpy())
        graph.register_initializer(own)


def _hold(value: ir.Value, array: Array) -> None:
    value.const_value = tensor = ir.Tensor(array, name=value.name)
    value.shape = ir.Shape(array.shape)
    facts.describe_constant(value, tensor)


def fresh_weights(outputs: int, width: int, seed: int = 0) -> tuple[Array, Array]:
    """A linear layer's weight and bias, with the spread that PyTorch gives the weight."""
    if outputs * width >= 2**29:
        raise InputError(f"a head of {outputs:,} × {width:,} weights is too large. Ask for fewer.")
    weight = np.random.default_rng(seed).uniform(-1, 1, (outputs, width)) / np.sqrt(width)
    return weight.astype(np.float32), np.zeros(outputs, np.float32)
