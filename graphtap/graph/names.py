"""One name for each node and value, across every nested graph."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphtap.graph.topology import all_nodes, all_values, graph_of, name_of, owners

# The name that users know, where it differs from the unique one, as a key of `Value.meta`.
SHARED_NAME = "shared_name"

# Put before a tensor's name, for the input that holds its patch.
PATCH = "patch:"


class Namer:
    """Hands out names that are not in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 0)

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


def namer_for(graph: ir.Graph) -> Namer:
    """Hands out names that no tensor and no node of a graph has."""
    return Namer([*map(name_of, all_values(graph)), *map(name_of, all_nodes(graph))])


def public_name(value: ir.Value) -> str:
    """The name that users know a value by."""
    name: str = value.meta.get(SHARED_NAME) or name_of(value)
    return name


def name_nodes(graph: ir.Graph) -> None:
    """Name the unnamed nodes after their operator, and number repeats, in place."""
    nodes = list(all_nodes(graph))
    namer, seen = Namer(map(name_of, nodes)), set()
    for index, node in enumerate(nodes):
        if not node.name or node.name in seen:
            node.name = namer(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)


def name_values(graph: ir.Graph) -> None:
    """Rename values of nested graphs that repeat a name, in place, to `<owner>/<name>`.

    Values in opposite branches of an If never exist together, so users see both by the one name.
    """
    owner = owners(graph)
    values = sorted(all_values(graph), key=lambda value: value.graph is not graph)
    namer = Namer(map(name_of, values))
    holders: dict[str, list[ir.Value]] = {}

    def route(value: ir.Value) -> dict[ir.Node, ir.Graph]:
        steps, inner = {}, graph_of(value)
        while inner in owner:
            steps[owner[inner]] = inner
            inner = graph_of(owner[inner])
        return steps

    def exclusive(a: ir.Value, b: ir.Value) -> bool:
        other = route(b)
        return any(other.get(node, inner) is not inner for node, inner in route(a).items())

    for value in values:
        name = name_of(value)
        earlier = holders.setdefault(name, [])
        if not earlier:
            earlier.append(value)
            continue
        if not value.is_initializer() and all(exclusive(value, other) for other in earlier):
            value.meta[SHARED_NAME] = name
            earlier.append(value)
        holder = owner.get(graph_of(value))
        value.name = namer(f"{holder.name}/{name}" if holder else name)
