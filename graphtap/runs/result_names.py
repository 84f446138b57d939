"""Turns what a program returns, by the names of a plan, into a `Result` under users' names."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.compiler.program import Fetched
from graphtap.compiler.request import Request
from graphtap.graph import topology
from graphtap.graph.layers.outline import Layer
from graphtap.graph.layers.selection import as_patterns
from graphtap.graph.names import public_name
from graphtap.inputs.caches import cache_outputs
from graphtap.results import Collection, Context, Result
from graphtap.support.notes import warnings_first

# Tensors of a plan in forward order, each with a name that a result gives it under.
Pairs = list[tuple[str, str]]


class ResultNames:
    """The names and the context that all results of one tap share."""

    def __init__(self, request: Request) -> None:
        self._request, self._plan, self._outline = request, request.plan, request.source.outline

    def result(self, fetched: Fetched, notes: list[str]) -> Result:
        edges = self._request.edges.items()
        return Result(
            _renamed(fetched.values, self.values),
            _renamed(fetched.grads | fetched.weight_grads, self.grads),
            fetched.outputs,
            notes=warnings_first(notes + fetched.notes),
            loss=fetched.loss,
            context=self.context,
            sent_back={key: fetched.edges[edge] for key, edge in edges if edge in fetched.edges},
        )

    @functools.cached_property
    def values(self) -> Pairs:
        own = map(topology.name_of, self._request.selection.values)
        return [(name, self._in_order[name]) for name in own] + self._named(self._plan.values)

    @functools.cached_property
    def grads(self) -> Pairs:
        selected = set(map(topology.name_of, self._request.selection.values))
        wanted = selected.intersection(self._plan.grads).union(self._plan.weight_grads)
        own = [(name, shown) for name, shown in self._in_order.items() if name in wanted]
        return own + self._named(self._plan.grads)

    def _named(self, tensors: Iterable[str]) -> Pairs:
        wanted = set(tensors)
        return [(tensor, name) for name, tensor in self._plan.names if tensor in wanted]

    @functools.cached_property
    def _in_order(self) -> dict[str, str]:
        """The public name of each of the model's values. A weight comes before its first reader."""
        parameters = self._outline.parameters.values()
        weights: dict[str | None, list[str]] = {}
        for weight in parameters:
            weights.setdefault(weight.readers[0], []).append(weight.name)
        held = {weight.name for weight in parameters}
        names: dict[str, str] = {}
        for value in topology.all_values(self._outline.graph):
            node = value.producer()
            own = weights.get(None if node is None else node.name, ())
            names.update((name, name) for name in own)
            if value.name not in held:
                names[topology.name_of(value)] = public_name(value)
        return names

    @functools.cached_property
    def layers(self) -> Mapping[str, Layer]:
        """The layers, with each of their tensors under the name that the results have for it."""
        if not self._plan.names:
            return self._outline.layers
        # A result may have taken the name of another tensor, which then has none.
        shown = {name: "" for name, _ in self._plan.names} | dict(reversed(self.values))
        return {
            path: replace(
                layer,
                inputs=tuple(shown.get(name, name) for name in layer.inputs),
                outputs=tuple(shown.get(name, name) for name in layer.outputs),
            )
            for path, layer in self._outline.layers.items()
        }

    @functools.cached_property
    def context(self) -> Context:
        outline, names, chose = self._outline, self._request.names, self._request.selection.chose
        selected = {self._in_order.get(tensor, tensor) for tensor, _ in self.values}
        nodes = {info.producer for name, info in outline.tensors.items() if name in selected}
        for layer in outline.layers.values():
            if layer.outputs and selected.issuperset(layer.outputs) and chose(layer.path):
                nodes.update(layer.nodes)
        selected.update(self._plan.weight_grads)
        weights = [
            p for p in outline.parameters.values() if p.name in selected or nodes & set(p.readers)
        ]
        by_path = {p.path: [p.name] for p in outline.parameters.values()}
        index = replace(names.index, tables=[*names.index.tables, by_path])
        hidden = {name for name, tensor in self._plan.names if name != tensor}
        return Context(
            self.layers,
            {n: x for n, x in outline.tensors.items() if n not in hidden}
            if hidden
            else outline.tensors,
            Collection({weight.path: weight.numpy for weight in weights}, names.weights.tables),
            index,
            self._plan.reduce,
            self._request.source.files,
            fused=outline.fused,
            aliases=self._aliases(),
            caches=frozenset(cache_outputs(self._request.source)),
        )

    def _aliases(self) -> dict[str, str]:
        """The layers, patterns and weights' paths that stand for one tensor of a result."""
        request, outline = self._request, self._outline
        wanted = request.options.grad_parameters
        # A result may have taken the name of a weight.
        named = {name for name, tensor in self._plan.names if name != tensor}
        weights = {path: [path] for path in outline.parameters}
        patterns = [] if wanted is None else as_patterns(wanted)
        weights |= {p: request.names.weights.find(p) for p in patterns if p not in weights}
        found = {
            p: outline.parameters[paths[0]].name for p, paths in weights.items() if len(paths) == 1
        }
        found = {alias: name for alias, name in found.items() if name not in named}
        shown = {name for _, name in (*self.values, *self.grads)}
        # A name that stands for a weight and for a selected tensor reads the tensor.
        found |= {
            path: layer.outputs[0]
            for path, layer in self.layers.items()
            if len(set(layer.outputs)) == 1 and layer.outputs[0] in shown
        }
        found |= request.selection.aliases()
        taken = {*outline.tensors, *outline.values, *shown}
        return {
            alias: name for alias, name in found.items() if name in shown and alias not in taken
        }


def _renamed(items: Mapping[str, Any], names: Pairs) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for tensor, shown in dict.fromkeys(names):
        if tensor in items:
            found[shown] = _merge_branches(found.get(shown), items[tensor])
    return found


def _merge_branches(a: Any, b: Any) -> Any:
    """Join the values that opposite branches have under one name. In a loop, both can occur."""
    if a is None or b is None:
        return b if a is None else a
    items = [_merge_branches(x, y) for x, y in zip(a, b, strict=True)]
    alike = all(isinstance(x, np.ndarray) and x.shape == items[0].shape for x in items)
    return np.stack(items) if alike else items
