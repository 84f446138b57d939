"""Rewrites Scan and SequenceMap as Loop, the one form that taps and gradients know."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.builder import END, Builder, Tensor
from graphtap.graph.facts import attribute
from graphtap.graph.rewrites.upgrade import rewrite_nodes


def scans_to_loops(graph: ir.Graph) -> None:
    """Rewrite each Scan and SequenceMap in place. The tensors of its body keep their names."""
    steps = {"Scan": _scan, "SequenceMap": _sequence_map}
    rewrite_nodes(graph, lambda node: steps.get(node.op_type))


def _adopt(b: Builder, body: ir.Graph, arguments: list[Tensor]) -> list[Tensor]:
    """Move the nodes of `body` into the graph being built, and return its results."""
    for old, argument in zip(body.inputs, arguments, strict=True):
        new = b.node("Identity", 1, argument).outputs[0]
        new.name = old.name
        facts.copy_facts(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    results, nodes, weights = list(body.outputs), list(body), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    b.graph.extend(nodes)
    for value in weights:
        b.graph.register_initializer(value)
    return [b[value] for value in results]


def _scan(b: Builder, node: ir.Node) -> list[Tensor]:
    body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
    inputs = [b[value] for value in topology.inputs_of(node)]
    states, scanned = inputs[:-count], inputs[-count:]
    axes = attribute(node, "scan_input_axes", [0] * count)
    backwards = attribute(node, "scan_input_directions", [0] * count)

    def step(i: Tensor, *carried: Tensor) -> list[Tensor]:
        slices = [
            x.op("Gather", -1 - i if reverse else i, axis=axis)
            for x, axis, reverse in zip(scanned, axes, backwards, strict=True)
        ]
        return _adopt(b, body, [*carried, *slices])

    results = b.loop(scanned[0].size(axes[0]), states, step)
    stacked = results[len(states) :]
    none = [0] * len(stacked)
    places = (
        attribute(node, "scan_output_axes", none),
        attribute(node, "scan_output_directions", none),
    )
    for k, (y, axis, reverse) in enumerate(zip(stacked, *places, strict=True)):
        y = y.slice(-1, -(2**63), 0, -1) if reverse else y
        results[len(states) + k] = y if axis == 0 else _first_axis_to(y, axis)
    return results


def _first_axis_to(y: Tensor, axis: int) -> Tensor:
    if y.rank is not None:
        order = list(range(1, y.rank))
        order.insert(axis % y.rank, 0)
        return y.transpose(order)
    split = axis + 1 if axis != -1 else END
    first, before, after = (y.shape.slice(*span) for span in ((0, 1), (1, split), (split, END)))
    three = y.reshape([first, before.reduce("ReduceProd"), after.reduce("ReduceProd")])
    return three.transpose([1, 0, 2]).reshape([before, first, after])


def _sequence_map(b: Builder, node: ir.Node) -> list[Tensor]:
    body = attribute(node, "body")
    inputs = [b[value] for value in topology.inputs_of(node)]

    def step(i: Tensor, *so_far: Tensor) -> list[Tensor]:
        items = [x.op("SequenceAt", i) if facts.is_sequence(x.value) else x for x in inputs]
        made = _adopt(b, body, items)
        return [items.op("SequenceInsert", y) for items, y in zip(so_far, made, strict=True)]

    empty = [b.op("SequenceEmpty", dtype=value.dtype) for value in body.outputs]
    return b.loop(inputs[0].op("SequenceLength"), empty, step)
