"""Reverse-mode differentiation: appends a backward pass, made of standard operators, to a graph.

The walk visits the forward nodes last to first. At each it sums the gradients that have arrived at
the node's outputs, and the operator's rule builds the nodes that compute those of its inputs.
Nothing runs here: the result is a larger ONNX graph. `live` always means the values that lie
between a selected tensor and the objective, and only those get a gradient.

`prepare` brings the graph to the form that the rules expect:

    function_rules      marks the calls of local functions that have a rule of the user's
    shape_workarounds   hides the shapes that the runtime would infer wrongly
    hoisting            moves the weights of branches and loop bodies to the main graph

`derivatives` computes the gradients inside expressions, by one walk for each tensor.

`differentiate` then appends the backward pass:

    objectives          the loss, and the gradients that the walk starts from
    dependencies        which values are live, and where a gradient stops
    walk                the reverse walk. It takes each node by one of these:
      shortcuts           one formula for a layer that is written out in small operators
      control_flow        If and Loop, whose bodies are computed again from the `tape`
      steps               the operator's rule, or else its stand-in or its `definitions`
    registry            `@rule` and `@stand_in`. The rules are in `rules/`, and share `helpers/`
    broadcasting        sums a rule's result back to the shape of its input
    algebra             zeros and sums of gradients, also of sequences and optionals
    per_sample          each sample's own gradient of a weight
    notes               what the user must know to read the gradients
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.autodiff import function_rules
from graphtap.autodiff import rules as rules
from graphtap.autodiff.derivatives import expand_derivatives
from graphtap.autodiff.hoisting import hoist_weights, hoisted
from graphtap.autodiff.notes import GradientNotes
from graphtap.autodiff.objectives import seed
from graphtap.autodiff.per_sample import PerSample
from graphtap.autodiff.registry import Op, rule
from graphtap.autodiff.shape_workarounds import guard_inference
from graphtap.autodiff.walk import Walk
from graphtap.errors import listing
from graphtap.graph import topology
from graphtap.graph.builder import Builder
from graphtap.graph.rewrites.expose import can_expose
from graphtap.graph.rewrites.loops import scans_to_loops
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.plan import Cotangents, Edge, Plan, Sum

__all__ = ["Backward", "Op", "differentiate", "expand_derivatives", "prepare", "rule"]

# Rules read and write operators as this opset and later ones define them.
GRADIENT_OPSET = 21


@dataclass
class Backward:
    """The values that hold the gradients, and the graph inputs that the objective added.

    A gradient that cannot be had is left out, and a note says why.
    """

    grads: dict[str, ir.Value]
    edges: dict[Edge, ir.Value]
    cotangents: dict[str, str]
    labels: str | None
    loss: ir.Value | None
    notes: list[str]


def prepare(model: ir.Model, plan: Plan) -> None:
    """Bring a model to the form that the rules expect, in place."""
    function_rules.mark_calls(model.graph)
    upgrade(model, GRADIENT_OPSET)
    scans_to_loops(model.graph)
    guard_inference(model.graph)
    hoist_weights(model.graph, plan)


def differentiate(b: Builder, plan: Plan, sample_axes: Mapping[str, int] | None = None) -> Backward:
    """Append the backward pass of `plan` to the builder's graph, which is prepared.

    Per-sample gradients need `sample_axes`: the axis of samples by tensor name, the inputs first.
    """
    graph, tensors = b.root, topology.values_by_name(b.root)
    forward, owners, bypassed = list(graph), topology.owners(graph), function_rules.bypassed(graph)
    start = seed(b, plan, tensors)
    names = [n for n in plan.grads if n not in bypassed and can_expose(tensors[n], graph, owners)]
    selected = {name: tensors[name] for name in names}
    weights = {name: hoisted(tensors[name]) for name in plan.weight_grads if name not in bypassed}
    wanted = selected | weights
    ends = [s.value for s in start.seeds]
    notes = GradientNotes(graph, selected.values(), weights.values(), ends)

    asked: dict[ir.Value, list[frozenset[str]]] = {value: [] for value in wanted.values()}
    for edge in (edge for edge in plan.edges if edge.tensor in wanted):
        asked[wanted[edge.tensor]].append(edge.readers)
    per_sample = None
    if plan.per_sample and weights:
        linear = isinstance(plan.objective, Sum | Cotangents)
        per_sample = PerSample(b, forward, weights.values(), ends, sample_axes or {}, linear)
        asked = {value: [] for value in per_sample.needed} | asked
    walk = Walk(b, asked)
    walk.run(forward, wanted.values(), start.seeds, [*graph.inputs, *graph.initializers.values()])
    grads = {name: walk.gradient_of(value) for name, value in wanted.items()}
    edges = {
        edge: walk.gradient_of(wanted[edge.tensor], edge.readers)
        if _is_partial(walk, wanted[edge.tensor], edge.readers)
        else grads[edge.tensor]
        for edge in plan.edges
        if edge.tensor in wanted
    }
    if per_sample is not None:
        rows = per_sample(walk)
        grads |= {name: rows[weight] for name, weight in weights.items()}
    texts = start.notes + notes(walk.withheld)
    if lost := [name for name in (*plan.grads, *plan.weight_grads) if name in bypassed]:
        texts.append(
            f"A rule stands for their function, so these have no gradient: {listing(lost)}."
        )
    return Backward(grads, edges, start.cotangents, start.labels, start.loss, texts)


def _is_partial(walk: Walk, value: ir.Value, readers: frozenset[str]) -> bool:
    """Whether nodes other than `readers` also send a gradient to `value`."""
    found = walk.gradients.get(value)
    return found is not None and any(term.sender not in readers for term in found.terms)
