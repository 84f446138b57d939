"""Gives a graph's outputs the names that a user chose."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from graphtap.errors import InputError
from graphtap.graph import topology
from graphtap.graph.builder import Builder
from graphtap.graph.rewrites.patch import rename


def name_outputs(
    graph: ir.Graph, names: Sequence[tuple[str, str]], replaced: Collection[str]
) -> None:
    """Add an output for each pair of a new name and a present output, and drop the `replaced`.

    A tensor that has one of the new names already gets `model:` before its own.
    """
    if not names:
        return
    b, tensors = Builder(graph), topology.values_by_name(graph)
    added = []
    for name, old in names:
        value = tensors[old]
        if name != old:
            value = b.node("Identity", 1, b[value]).outputs[0]
            if (holder := tensors.get(name)) is not None:
                if holder.is_graph_input():
                    raise InputError(f"an ONNX file cannot have an input and an output {name!r}.")
                rename(holder, b.name(f"model:{name}"))
            value.name = name
        added.append(value)
    dropped = {tensors[name] for name in replaced}
    graph.outputs[:] = dict.fromkeys([*added, *(v for v in graph.outputs if v not in dropped)])
