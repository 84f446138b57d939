"""Objectives and reductions for the MXNet engine, as small ONNX graphs beside the executor.

They are built by the code that the other engine uses, on the same lowered graph, and then cut off
from it. So the two engines cannot differ in what an objective or a reduction means.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphtap.autodiff import algebra
from graphtap.autodiff.notes import GradientNotes
from graphtap.autodiff.objectives import seed
from graphtap.autodiff.walk import Term, Walk
from graphtap.compiler.program import Feeds, Fetched
from graphtap.engines import Runtime
from graphtap.engines.mxnet.rewrite import Place
from graphtap.engines.onnxruntime.session import Session
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.facts import Array
from graphtap.graph.rewrites.patch import apply_patches
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.rewrites.reduce import Reducer
from graphtap.graph.topology import name_of
from graphtap.plan import Plan


class _SideGraph:
    """An ONNX graph that is fed the executor's tensors. `needs` maps each to its input here."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self._name, self._model = source.name, source.standard.clone()
        graph = self._model.graph
        if plan.patches:
            apply_patches(graph, plan, source.oracle)
        self.b, self.tensors = Builder(graph), topology.values_by_name(graph)
        self.own = {self.tensors[name] for name in source.outline.values}
        self.needs: dict[str, str] = {}
        self.notes: list[str] = []

    def _input(self, like: ir.Value) -> ir.Value:
        given = self.b.value("given", like.type, facts.shape_of(like)).value
        self.b.root.inputs.append(given)
        return given

    def _open(self, results: Sequence[ir.Value]) -> None:
        graph = self.b.root
        graph.outputs[:] = [self.b.node("Identity", 1, self.b[v]).outputs[0] for v in results]
        for value in self.own:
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


class ObjectiveGraph(_SideGraph):
    """Gives the gradient of the objective at `seeds`, and the loss."""

    def __init__(self, source: Source, plan: Plan) -> None:
        super().__init__(source, plan)
        self._start = seed(self.b, plan, self.tensors)
        notes = GradientNotes(
            self.b.root,
            [self.tensors[name] for name in plan.grads],
            [self.tensors[name] for name in plan.weight_grads],
            [term.value for term in self._start.seeds],
        )
        parts: dict[Place, list[Tensor]] = {}
        for term in self._start.seeds:
            for value, grad, sender in self._at_own_tensors(term):
                parts.setdefault((name_of(value), sender), []).append(grad)
        self.seeds, self.notes = list(parts), self._start.notes + notes(withheld=())
        totals = [total.value for total in map(algebra.total, parts.values()) if total is not None]
        self._open(totals + ([] if self._start.loss is None else [self._start.loss]))

    def _at_own_tensors(self, term: Term) -> list[Term]:
        """A seed, moved back to the symbol's own tensors: logits can lie inside an MXNet node."""
        node = term.value.producer()
        if term.value in self.own or node is None:
            return [term]
        sender = origin_of(node)
        nodes = [other for other in self.b.root if origin_of(other) == sender]
        nodes = nodes[: nodes.index(node) + 1]
        sources = [v for n in nodes for v in topology.inputs_of(n) if v in self.own]
        arrived = Walk(self.b, {}).run(nodes, sources, [term])
        return [Term(value, grad, sender) for value, grad in arrived.items()]

    def __call__(
        self, values: Mapping[str, Array], feeds: Feeds
    ) -> tuple[list[Array], Array | None]:
        start = self._start
        more: dict[str, Any] = {name: feeds.cotangents[t] for t, name in start.cotangents.items()}
        results = self._run(values, more | ({start.labels: feeds.labels} if start.labels else {}))
        return results[: len(self.seeds)], None if start.loss is None else results[-1]


class ReductionGraph(_SideGraph):
    """Reduces the values, the gradients and the edges of a run."""

    def __init__(self, source: Source, plan: Plan) -> None:
        super().__init__(source, plan)
        reducer = Reducer(self.b, plan.reduce, plan.channel_axis)
        likes = [*plan.values, *plan.grads, *(edge.tensor for edge in plan.edges)]
        given = [self._input(self.tensors[name]) for name in likes]
        pairs = zip(given, likes, strict=True)
        results = [reducer(value, like=self.tensors[name])[0] for value, name in pairs]
        self._given, self.notes = list(map(name_of, given)), reducer.notes()
        self._open(results)

    def __call__(self, values: Mapping[str, Array], fetched: Fetched) -> Fetched:
        arrays = [*fetched.values.values(), *fetched.grads.values(), *fetched.edges.values()]
        results = iter(self._run(values, dict(zip(self._given, arrays, strict=True))))
        return replace(
            fetched,
            values={name: next(results) for name in fetched.values},
            grads={name: next(results) for name in fetched.grads},
            edges={edge: next(results) for edge in fetched.edges},
        )
