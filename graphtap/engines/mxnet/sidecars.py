"""Expressions, objectives and reductions for the MXNet engine, as ONNX graphs beside the executor.

They are built by the code that the other engine uses, on the same lowered graph, and then cut off
from it. So the two engines cannot differ in what any of them means.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from graphtap.autodiff import algebra
from graphtap.autodiff.dependencies import GradientPath
from graphtap.autodiff.notes import GradientNotes
from graphtap.autodiff.objectives import seed
from graphtap.autodiff.walk import Term, Walk
from graphtap.compiler.program import Fetched
from graphtap.compiler.reducing import PlanReducer
from graphtap.engines import Runtime
from graphtap.engines.mxnet.division import Division, is_expression
from graphtap.engines.mxnet.rewrite import Place
from graphtap.engines.onnxruntime.session import Session
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.facts import Array
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.subgraph import nodes_behind
from graphtap.graph.topology import name_of
from graphtap.plan import EXPRESSION, Plan


class _SideGraph:
    """An ONNX graph that is fed the `given` tensors. `needs` maps each to its input here."""

    def __init__(self, division: Division, given: Iterable[str]) -> None:
        self._name, self._model = division.name, division.model.clone()
        graph = self._model.graph
        self.b, self.tensors = Builder(graph), topology.values_by_name(graph)
        self.given = {self.tensors[name] for name in given}
        self.needs: dict[str, str] = {}

    def _input(self, like: ir.Value) -> ir.Value:
        given = self.b.value("given", like.type, facts.shape_of(like)).value
        self.b.root.inputs.append(given)
        return given

    def _open(self, results: Sequence[ir.Value]) -> None:
        graph = self.b.root
        graph.outputs[:] = [self.b.node("Identity", 1, self.b[v]).outputs[0] for v in results]
        for value in self.given:
            if value.uses():
                given = self._input(value)
                value.replace_all_uses_with(given)
                self.needs[name_of(value)] = name_of(given)
        prune(graph)
        self._inputs = set(map(name_of, graph.inputs))
        self.needs = {k: name for k, name in sorted(self.needs.items()) if name in self._inputs}
        self._session = Session(self._model, Runtime(), self._name) if results else None

    def _run(self, values: Mapping[str, Array], more: Mapping[str, Any]) -> list[Array]:
        given = {name: values[tensor] for tensor, name in self.needs.items()}
        given |= {name: array for name, array in more.items() if name in self._inputs}
        return list(self._session.run(given).values()) if self._session else []


class ValueGraph(_SideGraph):
    """Computes the expressions called `names`."""

    def __init__(self, division: Division, names: Sequence[str]) -> None:
        super().__init__(division, division.given)
        self._names = names
        self._open([self.tensors[name] for name in names])

    def __call__(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(self._names, self._run(values, {}), strict=True))


class SentBack(NamedTuple):
    """What an objective sends to the symbol's tensors, and to expressions and placeholders."""

    seeds: dict[Place, Array]
    grads: dict[str, Array]
    loss: Array | None


class ObjectiveGraph(_SideGraph):
    """Takes the gradient of a plan's objective back as far as the symbol's tensors, at `seeds`.

    `live` are the tensors that lie between the objective and those whose gradients are wanted.
    """

    def __init__(self, division: Division, plan: Plan) -> None:
        super().__init__(division, division.given)
        self._native = {self.tensors[name] for name in division.native}
        forward = list(self.b.root)
        self._start = start = seed(self.b, plan, self.tensors)
        selected = [self.tensors[name] for name in plan.grads]
        weights = [self.tensors[name] for name in plan.weight_grads]
        sinks = [term.value for term in start.seeds]
        notes = GradientNotes(self.b.root, selected, weights, sinks)
        live = GradientPath(forward, [*selected, *weights], sinks).values
        self.live = set(map(name_of, live))

        outside = [term for term in start.seeds if self._is_outside(term.value)]
        terms = [t for term in start.seeds if term not in outside for t in self._at_native(term)]
        walk = Walk(self.b, {value: [] for value in selected if self._is_outside(value)})
        terms += self._through_expressions(walk, outside, forward, live)
        parts: dict[Place, list[Tensor]] = {}
        for value, grad, sender in terms:
            reader = "" if sender.startswith(EXPRESSION) else sender
            parts.setdefault((name_of(value), reader), []).append(grad)
        reached = {name_of(v): walk.gradients[v].total for v in walk.asked if v in walk.gradients}
        self.seeds, self._reached = list(parts), list(reached)
        self.notes = start.notes + notes(walk.withheld)
        totals = [*map(algebra.total, parts.values()), *reached.values()]
        results = [total.value for total in totals if total is not None]
        self._open(results + ([] if start.loss is None else [start.loss]))

    def _is_outside(self, value: ir.Value) -> bool:
        """Whether a tensor is an expression's or a placeholder, of which MXNet knows nothing."""
        return value not in self._native and (
            value in self.given or is_expression(value.producer())
        )

    def _through_expressions(
        self,
        walk: Walk,
        terms: Sequence[Term],
        forward: Sequence[ir.Node],
        live: Collection[ir.Value],
    ) -> list[Term]:
        behind = nodes_behind((t.value for t in terms if t.value not in self.given), self.given)
        nodes = [node for node in forward if node in behind]
        read = [
            v for node in nodes for v in topology.reads(node) if v in self._native and v in live
        ]
        arrived = walk.run(nodes, [*read, *walk.asked], terms, self.given)
        return [Term(value, grad) for value, grad in arrived.items() if value in self._native]

    def _at_native(self, term: Term) -> list[Term]:
        """A seed, moved back to the symbol's own tensors: logits can lie inside an MXNet node."""
        node = term.value.producer()
        if term.value in self._native or node is None:
            return [term]
        sender = origin_of(node)
        nodes = [other for other in self.b.root if origin_of(other) == sender]
        nodes = nodes[: nodes.index(node) + 1]
        sources = [v for n in nodes for v in topology.inputs_of(n) if v in self._native]
        arrived = Walk(self.b, {}).run(nodes, sources, [term])
        return [Term(value, grad, sender) for value, grad in arrived.items()]

    def __call__(
        self, values: Mapping[str, Array], cotangents: Mapping[str, Array], labels: Array | None
    ) -> SentBack:
        start = self._start
        more: dict[str, Any] = {name: cotangents[t] for t, name in start.cotangents.items()}
        results = iter(self._run(values, more | ({start.labels: labels} if start.labels else {})))
        return SentBack(
            {place: next(results) for place in self.seeds},
            {name: next(results) for name in self._reached},
            next(results, None),
        )


class ReductionGraph(_SideGraph):
    """Reduces the values, the gradients and the edges of a run."""

    def __init__(self, division: Division, plan: Plan) -> None:
        super().__init__(division, {*division.given, *plan.values})
        reducer = PlanReducer(self.b, plan, self.tensors)
        likes = [*plan.grads, *(edge.tensor for edge in plan.edges)]
        grads = [self._input(self.tensors[name]) for name in likes]
        results = [reducer(name)[0] for name in plan.values]
        results += [reducer(name, grad)[0] for name, grad in zip(likes, grads, strict=True)]
        self._grads, self.notes = list(map(name_of, grads)), reducer.notes()
        self._open(results)

    def __call__(self, values: Mapping[str, Array], fetched: Fetched) -> Fetched:
        grads = [*fetched.grads.values(), *fetched.edges.values()]
        results = iter(self._run(values, dict(zip(self._grads, grads, strict=True))))
        return replace(
            fetched,
            values={name: next(results) for name in fetched.values},
            grads={name: next(results) for name in fetched.grads},
            edges={edge: next(results) for edge in fetched.edges},
        )
