"""Computes the gradients and Jacobians that expressions hold, in place of their stand-in nodes.

The backward nodes become part of the forward graph, so a later walk differentiates them in turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from graphtap.autodiff.helpers.second_order import differentiable_backward
from graphtap.autodiff.notes import GradientNotes
from graphtap.autodiff.walk import Walk
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.derivative_nodes import Derivative, derivatives_in
from graphtap.graph.subgraph import nodes_behind


def expand_derivatives(b: Builder) -> list[str]:
    """Replace each stand-in of the builder's graph, which is prepared. Returns notes."""
    notes: list[str] = []
    while pending := derivatives_in(b.root):
        groups: dict[tuple[ir.Value, bool], list[Derivative]] = defaultdict(list)
        for derivative in pending:
            groups[derivative.y, derivative.is_jacobian].append(derivative)
        waiting = {derivative.node for derivative in pending}
        # The derivatives of one tensor share one walk, which needs all behind it computed.
        group = next(g for (y, _), g in groups.items() if waiting.isdisjoint(nodes_behind([y])))
        notes += _expand(b, group)
        b.root.sort()
    return list(dict.fromkeys(notes))


def _expand(b: Builder, group: Sequence[Derivative]) -> list[str]:
    graph, y, sources = b.root, b[group[0].y], [derivative.x for derivative in group]
    forward, notes = list(graph), GradientNotes(graph, sources, [], [y.value])
    walk = Walk(b, {x: [] for x in sources})

    def backward(seed: Tensor) -> list[Tensor]:
        leaves = [*graph.inputs, *graph.initializers.values()]
        walk.run(forward, sources, [(y.value, b.shaped_like(seed, y))], leaves)
        found = (walk.gradients.get(x) for x in sources)
        pairs = zip(found, sources, strict=True)
        return [b[x].zeros_like() if grad is None else grad.total for grad, x in pairs]

    with b.naming(f"derivative/{y.value.name}"), differentiable_backward(b):
        if group[0].is_jacobian:
            count = y.op("Size")
            positions = b.arange(count).reshape(y.shape)
            rows = b.loop(count, [], lambda i: backward(positions.equal(i)))
            results = [
                row.reshape(b.concat([y.shape, b[x].shape], 0))
                for row, x in zip(rows, sources, strict=True)
            ]
        else:
            results = backward(y.like(1).expand(y.shape))
        for derivative, result in zip(group, results, strict=True):
            b.replace(derivative.node, [result])
    return notes(walk.withheld)
