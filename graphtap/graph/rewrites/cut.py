"""Cuts a graph at chosen tensors, in place."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import DataType
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.shapes import dims
from graphtap.graph.subgraph import reached_by
from graphtap.graph.topology import name_of


def cut(graph: ir.Graph, ends: Sequence[str], starts: Sequence[str] = ()) -> None:
    """Keep what computes `ends`, with `starts` as inputs. With any `starts`, infer shapes again."""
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
        new.shape = ir.Shape(map(dims.declarable, shape))
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name = f"graphtap/before:{new.name}"
    return new


def _read_sizes_from(graph: ir.Graph, inputs: Sequence[ir.Value]) -> None:
    """Read sizes from the new inputs. Reading them from earlier tensors would keep those layers."""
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
