"""Appends a backward pass, made of standard operators, to a graph."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphtap.autodiff import rules as rules
from graphtap.autodiff.objectives import seed
from graphtap.autodiff.registry import Op, rule
from graphtap.autodiff.walk import Walk, total
from graphtap.errors import GradientError
from graphtap.graph import topology
from graphtap.graph.builder import Builder
from graphtap.graph.loops import scans_to_loops
from graphtap.graph.upgrade import upgrade
from graphtap.plan import Edge, Plan

__all__ = ["Backward", "Op", "differentiate", "prepare", "rule"]

# Rules read and write operators as this opset and later ones define them.
GRADIENT_OPSET = 21


@dataclass
class Backward:
    """The values that hold the gradients, and the graph inputs that the objective added."""

    grads: dict[str, ir.Value]
    edges: dict[Edge, ir.Value]
    cotangents: dict[str, str]
    labels: str | None
    loss: ir.Value | None
    notes: list[str]


def prepare(model: ir.Model, plan: Plan) -> None:
    """Bring a model to the form that the rules expect, in place."""
    upgrade(model, GRADIENT_OPSET)
    scans_to_loops(model.graph)


def differentiate(b: Builder, plan: Plan) -> Backward:
    """Append the backward pass of `plan` to the builder's graph, which is prepared."""
    assert plan.objective is not None
    tensors = topology.values_by_name(b.root)
    wanted = {name: tensors[name] for name in (*plan.grads, *plan.weight_grads)}
    start = seed(b, plan, tensors)
    walk = Walk(b, wanted.values())
    terms = walk.run(list(b.root), start.seeds)
    if walk.missing:
        raise GradientError(f"no gradient rule for {sorted({n.op_type for n in walk.missing})}")
    grads = {}
    for name, value in wanted.items():
        grad = walk.grads.get(value)
        grad = total(terms.get(value, ())) if grad is None else grad
        grads[name] = (b[value].zeros_like() if grad is None else grad).value
    edges = {}
    for edge in plan.edges:
        every = terms.get(tensors[edge.tensor], [])
        some = [term for term in every if term[0] in edge.readers]
        part = total(some) if len(some) < len(every) else b[grads[edge.tensor]]
        edges[edge] = (b[tensors[edge.tensor]].zeros_like() if part is None else part).value
    return Backward(grads, edges, start.cotangents, start.labels, start.loss, start.notes)
