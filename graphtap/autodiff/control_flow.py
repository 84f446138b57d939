"""The gradients of If and Loop.

Each is a node of the same kind, whose body computes the forward body again and then walks it.
A backward Loop visits the iterations last to first, each from the values that it was given.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from graphtap.autodiff.algebra import add, conform, zeros_like
from graphtap.autodiff.helpers.positions import ungather
from graphtap.autodiff.registry import RULES
from graphtap.autodiff.steps import Grads, Sent, Walker
from graphtap.autodiff.tape import Tape, as_optional_like, recompute
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType, attribute
from graphtap.graph.rewrites.expose import REVERSED
from graphtap.graph.shapes import dims


def through_branches(walk: Walker, node: ir.Node, grads: Grads, live: set[ir.Value]) -> Sent:
    """The backward If takes the same branch, and gives zeros for what only the other one reads."""
    b = walk.b
    backward: dict[str, tuple[ir.Graph, dict[ir.Value, Tensor]]] = {}
    for side in ("then_branch", "else_branch"):
        graph = b.subgraph([], list)
        with b.inside(graph):
            found, _ = _through_body(walk, attribute(node, side), [], grads, live)
        backward[side] = graph, found
    reached = list({value: None for _, found in backward.values() for value in found})
    # With nothing to send on, the node still holds the gradients of the tensors inside it.
    for graph, found in backward.values():
        with b.inside(graph):
            for value in reached:
                b.output(found[value] if value in found else zeros_like(b[value]))
            if not reached:
                b.output(b.const(0))
    condition = b[topology.inputs_of(node)[0]]
    branches = {side: graph for side, (graph, _) in backward.items()}
    results = b.ops("If", len(reached) or 1, condition, **branches)
    return [(v, conform(grad, b[v])) for v, grad in zip(reached, results, strict=False)]


def through_loop(walk: Walker, node: ir.Node, grads: Grads, live: set[ir.Value]) -> Sent:
    """The backward Loop carries the gradients of the states, and sums those of what is captured."""
    b, body = walk.b, attribute(node, "body")
    count, lookups = len(body.inputs) - 2, [n for n in body if _is_lookup(n, live)]
    chains = zip(body.inputs[2:], body.outputs[1:], node.outputs, strict=False)
    carried = [k for k, chain in enumerate(chains) if not live.isdisjoint(chain)]
    tape = Tape(b, node)
    last = tape.trips - 1
    ends = [zeros_like(b[node.outputs[k]]) if (g := grads[k]) is None else g for k in carried]
    starts = [as_optional_like(x, body.inputs[2 + k]) for k, x in zip(carried, ends, strict=True)]
    states = {
        k: b.value("graphtap/state", x.value.type) for k, x in zip(carried, starts, strict=True)
    }
    step, go = _scalar(b, DataType.INT64), _scalar(b, DataType.BOOL)
    graph = b.subgraph([step, go, *states.values()], lambda: [go])
    with b.inside(graph):
        i = last - step
        arguments = tape.arguments(i)
        stacked = [None if grad is None else grad.op("Gather", i) for grad in grads[count:]]
        seeds = [None, *map(states.get, range(count)), *stacked]
        found, rows = _through_body(walk, body, arguments, seeds, live, lookups)
        for x in (arguments[2 + k] for k in carried):
            b.output(found[x.value] if x.value in found else zeros_like(x))
        captured = [value for value in found if value.graph is not graph]
        for value in captured:
            so_far = b.value("graphtap/sum", found[value].value.type)
            graph.inputs.append(so_far.value)
            b.output(add(so_far, found[value]))
        for row in rows:
            b.output(b[topology.inputs_of(row)[1]])
            b.output(found[row.outputs[0]])
        # A Loop needs an output, even if it only holds the gradients of the tensors inside it.
        b.output(step)
    starts += [zeros_like(b[value]) for value in captured]
    loop = b.node("Loop", len(graph.outputs) - 1, tape.trips, True, *starts, body=graph)
    loop.meta[REVERSED] = True
    results = (b[value] for value in loop.outputs)
    sent = [(value, next(results)) for value in (*(node.inputs[2 + k] for k in carried), *captured)]
    sent += [
        (row.inputs[0], _scattered(row, tape.trips, next(results), next(results))) for row in rows
    ]
    return [(v, conform(grad, b[v])) for v, grad in sent if v is not None and v in live]


def _scalar(b: Builder, dtype: DataType) -> Tensor:
    x = b.value("graphtap/step", ir.TensorType(dtype), ())
    x.value.shape = ir.Shape([])
    return x


def _is_lookup(node: ir.Node, live: set[ir.Value]) -> bool:
    """Whether a node of a body takes a fixed number of rows from a tensor outside it, as in a Scan.

    Their gradients are stacked and scattered once. A sum of whole tensors would take time in the
    square of the number of iterations.
    """
    if (node.domain, node.op_type) != ("", "Gather") or not RULES["", "Gather"].built_in:
        return False
    table, indices = topology.inputs_of(node)
    shape = facts.shape_of(indices)
    same_shape = shape is not None and None not in map(dims.shown, shape)
    return same_shape and table in live and facts.is_float(table) and table.graph is not node.graph


def _scattered(lookup: ir.Node, trips: Tensor, indices: Tensor, grads: Tensor) -> Tensor:
    """The gradient of a table, from the indices and gradients of every iteration's lookup."""
    b, axis = trips.b, attribute(lookup, "axis", 0)
    table = b[topology.inputs_of(lookup)[0]]
    before = table.shape.slice(0, axis).reduce("ReduceProd") if axis else b.const(1)
    each = grads.op("Size") // (trips * before).op("Max", 1)
    rows = grads.reshape([trips, before, each]).transpose([1, 0, 2])
    return ungather(rows, indices, table, axis)


def _through_body(
    walk: Walker,
    body: ir.Graph,
    arguments: Sequence[Tensor],
    grads: Grads,
    live: set[ir.Value],
    ends: Sequence[ir.Node] = (),
) -> tuple[dict[ir.Value, Tensor], list[ir.Node]]:
    """The gradients that one run of `body` sends to its arguments and to what it captures.

    The walk stops at the outputs of `ends`. The second result is the copies of those nodes that it
    reached.
    """
    b = walk.b
    pairs = zip(body.outputs, grads, strict=False)
    seeded = [(y, grad) for y, grad in pairs if grad is not None and y in live]
    if not seeded:
        return {}, []
    nodes, copier = recompute(b, body, arguments)
    copies = {value: copy for value, copy in copier.values.items() if copy is not None}
    walk.originals.update((copy, walk.original(value)) for value, copy in copies.items())
    sources = [copies.get(v, v) for v in (*copies, *topology.captures(body)) if v in live]
    seeds = [(copies.get(y, y), conform(grad, b[copies.get(y, y)])) for y, grad in seeded]
    cut = {copies[node.outputs[0]] for node in ends}
    walked = [node for node in nodes if node.outputs[0] not in cut]
    found = walk.run(walked, sources, seeds, [*(x.value for x in arguments), *cut])
    return found, [node for node in nodes if node.outputs[0] in cut and node.outputs[0] in found]
