"""The names that `--select` takes besides those of layers, nodes and tensors."""

from __future__ import annotations

from graphtap.compiler import selectors
from graphtap.formats.source import Source
from graphtap.graph import attention
from graphtap.graph.kinds import kinds
from graphtap.graph.layers.outline import Outline
from graphtap.graph.names import public_name
from graphtap.graph.residual_stream import ResidualStream
from graphtap.graph.rewrites.branches import switch_of
from graphtap.graph.rewrites.inline import calls_of


def selector_tensors(source: Source) -> dict[str, list[str]]:
    """For `hidden_states` and the attentions, the author's tensor at each of their places."""
    graph = source.standard.graph
    if switch_of(graph) is not None:
        graph = selectors.branch_of(source, False).standard.graph
    kind = source.outline.kinds if graph is source.model.graph else kinds(graph)
    stream = ResidualStream(graph, kind)
    groups = selectors.attention_groups(graph, stream, attention.attended_values(graph, kind))
    found = {group: [node.outputs[0] for node in nodes] for group, nodes in groups.items()}
    found[selectors.HIDDEN_STATES] = selectors.hidden_states(stream)
    return {group: list(map(public_name, values)) for group, values in found.items() if values}


def other_names(outline: Outline) -> list[tuple[str, str]]:
    """Names of folded convolutions and of calls of functions, each with a tensor that it gives."""
    calls = dict.fromkeys(call for node in outline.scopes for call in calls_of(node))
    named = [(name, c.outputs) for c in calls for name in (c.name, f"op:{c.op_type}")]
    named += [(path, outline.layers[kept].outputs) for path, (kept,) in outline.fused.items()]
    return [(name, tensor) for name, tensors in named for tensor in tensors]
