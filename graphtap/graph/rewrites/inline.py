"""Replaces calls of model-local functions by their bodies, named `<call node>/<name inside>`."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphtap.errors import ModelError
from graphtap.graph.copying import expand_call
from graphtap.graph.names import name_nodes
from graphtap.graph.topology import all_nodes, name_of, subgraphs

MOST_NODES = 1_000_000
DEEPEST = 64
# The calls that a node came from, outermost first, as a key of `Node.meta`.
CALLS = "calls"


@dataclass(frozen=True, eq=False)
class InlinedCall:
    """The record of an inlined call. It refers to tensors by name, so it holds for clones too."""

    name: str
    domain: str
    op_type: str
    attributes: tuple[ir.Attr, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def calls_of(node: ir.Node) -> tuple[InlinedCall, ...]:
    calls: tuple[InlinedCall, ...] = node.meta.get(CALLS, ())
    return calls


def inline_functions(model: ir.Model, name: str) -> None:
    """Inline every call, in place. `name` is the model's, for errors."""
    if _expanded_size(model.graph, model, name, {}, 0) > MOST_NODES:
        raise ModelError(f"the functions of {name} expand to more than {MOST_NODES:,} nodes.")
    for function in model.functions.values():
        name_nodes(function.graph)
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    _inline(model.graph, model)
    model.functions.clear()


def _expanded_size(
    graph: ir.Graph, model: ir.Model, name: str, sizes: dict[ir.Function, int], depth: int
) -> int:
    if depth > DEEPEST:
        raise ModelError(f"the functions of {name} call themselves, or nest over {DEEPEST} deep.")
    total = 0
    for node in all_nodes(graph):
        function = model.functions.get(node.op_identifier())
        if function is not None and function not in sizes:
            sizes[function] = _expanded_size(function.graph, model, name, sizes, depth + 1)
        total += 1 if function is None else sizes[function] + 1
    return total


def _inline(graph: ir.Graph, model: ir.Model) -> None:
    pending = list(graph)[::-1]
    while pending:
        node = pending.pop()
        function = model.functions.get(node.op_identifier())
        if function is not None:
            pending += _replace(graph, node, function)[::-1]
            continue
        for inner in subgraphs(node):
            _inline(inner, model)


def _replace(graph: ir.Graph, call: ir.Node, function: ir.Function) -> list[ir.Node]:
    nodes, results = expand_call(call, function, lambda inner: f"{call.name}/{inner}")
    unclaimed = {value for node in nodes for value in node.outputs}
    for outer, result in zip(call.outputs, results, strict=False):
        if not outer.name or result is None:
            continue
        if result not in unclaimed:
            nodes.append(ir.Node("", "Identity", [result], name=f"{call.name}/Identity"))
            result = nodes[-1].outputs[0]
        unclaimed.discard(result)
        result.name, result.type = outer.name, outer.type
        outer.replace_all_uses_with(result, replace_graph_outputs=True)
    record = InlinedCall(
        name_of(call),
        call.domain,
        call.op_type,
        tuple({**function.attributes, **call.attributes}.values()),
        tuple(name_of(value) if value is not None else "" for value in call.inputs),
        tuple(map(name_of, call.outputs)),
    )
    for node in nodes:
        for each in (node, *(n for inner in subgraphs(node) for n in all_nodes(inner))):
            each.meta[CALLS] = (*calls_of(call), record)
            for key, text in call.metadata_props.items():
                each.metadata_props.setdefault(key, text)
    graph.insert_after(call, nodes)
    graph.remove(call, safe=True)
    return nodes
