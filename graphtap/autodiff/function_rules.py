"""Lets a user's rule stand for the body of a local function, which was inlined at load.

Each such call gets a marker: a node with the function's name and attributes that reads the call's
inputs and outputs. Nothing reads a marker, so it is pruned before the graph runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.autodiff.registry import RULES
from graphtap.graph import facts, topology
from graphtap.graph.builder import origin_of
from graphtap.graph.names import public_name
from graphtap.graph.rewrites.inline import InlinedCall, calls_of
from graphtap.graph.rewrites.patch import UNPATCHED
from graphtap.graph.topology import name_of

_MARKER = "marker"
Ports = Sequence[ir.Value | None]


@dataclass(frozen=True)
class _Marker:
    # For each input of the call, a node of the body that reads it.
    readers: tuple[str, ...]
    inner: frozenset[str]


def ports(node: ir.Node) -> tuple[Ports, Ports]:
    """The inputs and outputs of a node, or of the call that it marks. None if left out."""
    marker = node.meta.get(_MARKER)
    if marker is None:
        return node.inputs, [value if value.name else None for value in node.outputs]
    return node.inputs[: len(marker.readers)], node.inputs[len(marker.readers) :]


def sender(node: ir.Node, value: ir.Value) -> str:
    """The author's node that is credited with what `node` sends back to `value`."""
    marker: _Marker | None = node.meta.get(_MARKER)
    return origin_of(node) if marker is None else marker.readers[node.inputs.index(value)]


def bypassed(graph: ir.Graph) -> set[str]:
    """The tensors inside marked calls. A rule gives no gradient for them."""
    markers = (node.meta.get(_MARKER) for node in topology.all_nodes(graph))
    return {name for marker in markers if marker is not None for name in marker.inner}


def mark_calls(root: ir.Graph) -> None:
    """Add a marker after each outermost call that has a rule, in place."""
    bodies: dict[InlinedCall, list[ir.Node]] = defaultdict(list)
    for node in topology.all_nodes(root):
        call = next((c for c in calls_of(node) if (c.domain, c.op_type) in RULES), None)
        if call is not None:
            bodies[call].append(node)
    tensors = topology.values_by_name(root) if bodies else {}
    for call, nodes in bodies.items():
        graph = topology.graph_of(nodes[-1])
        own = [node for node in nodes if node.graph is graph]
        reader = {value: node for node in own for value in topology.reads(node)}
        made = [value for node in own for value in node.outputs]
        read = [value for value in reader if value not in set(made)]
        inputs = [_find(name, read) or tensors.get(name) for name in call.inputs]
        outputs = [_find(name, made) for name in call.outputs]
        attributes = [attr for attr in call.attributes if attr.value is not None]
        marker = ir.Node(call.domain, call.op_type, [*inputs, *outputs], attributes, name=call.name)
        marker.outputs[0].name = f"graphtap/marker/{call.name}"
        facts.set_facts(marker.outputs[0], None)
        inner = {value for node in nodes for value in node.outputs}.difference(outputs)
        inner.update(v for node in nodes for g in topology.subgraphs(node) for v in g.inputs)
        marker.meta[_MARKER] = _Marker(
            tuple(origin_of(reader.get(value, own[0]) if value else own[0]) for value in inputs),
            frozenset(map(name_of, inner)),
        )
        graph.insert_after(nodes[-1], marker)


def _find(name: str, values: Iterable[ir.Value]) -> ir.Value | None:
    """The value that was called `name` before it was made unique, or was patched."""
    named = {public_name(value).removeprefix(UNPATCHED): value for value in values}
    renamed = (value for key, value in named.items() if key.endswith(f"/{name}"))
    return (named.get(name) or next(renamed, None)) if name else None
