"""Turns the arguments of `Model.tap` into a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from graphtap.compiler.objective import resolve_objective
from graphtap.compiler.options import TapOptions
from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.layers.selection import (
    Patterns,
    as_patterns,
    parameter_index,
    tensor_index,
    wildcard,
)
from graphtap.graph.names import public_name
from graphtap.graph.scores import holds_probabilities
from graphtap.graph.topology import name_of
from graphtap.plan import (
    REDUCTIONS,
    Edge,
    MeanSquaredError,
    Objective,
    Plan,
)


@dataclass
class Request:
    """Resolves the names and patterns of one tap."""

    source: Source

    def __post_init__(self) -> None:
        self.outline = self.source.outline
        self.index = tensor_index(self.outline, self.source.name)
        self.weights = parameter_index(self.outline, self.source.name)
        # The edge that holds what each layer sends back to each input, by layer path and tensor.
        self.edges: dict[tuple[str, str], Edge] = {}
        self.notes: list[str] = []
        self._patterns: set[str] = set()
        self._wildcards: list[Callable[[str], Any]] = []

    def plan(self, options: TapOptions) -> Plan:
        """The plan for everything but the patches, whose kind depends on a call's arrays."""
        select, grad, grad_parameters = options.select, options.grad, options.grad_parameters
        reduce, channel_axis, outputs = options.reduce, options.channel_axis, options.outputs
        if reduce is not None and reduce not in REDUCTIONS:
            raise InputError(f"there is no reduction {reduce!r}. There are: {listing(REDUCTIONS)}.")
        if channel_axis is not None and not hasattr(channel_axis, "__index__"):
            raise InputError(f"channel_axis is a whole number, not {channel_axis!r}.")
        if grad is None and grad_parameters is not None:
            raise InputError("grad_parameters needs an objective. Give `grad` too.")
        self._patterns = {"*"} if select is None else set(as_patterns(select))
        self._wildcards = [wildcard(p) for p in self._patterns if "*" in p or "?" in p]
        values = self._select(select)
        plan = Plan(
            values=tuple(map(name_of, values)),
            outputs=tuple(dict.fromkeys(map(name_of, self.outline.graph.outputs)))
            if outputs
            else (),
            reduce=reduce,
            channel_axis=channel_axis,
        )
        if grad is None:
            if not plan.values and not plan.outputs:
                raise InputError(
                    "nothing is selected and the outputs are off, so there is nothing to compute."
                )
            return plan
        weights = [] if grad_parameters is None else self.weights.find(grad_parameters)
        weight_names = [self.outline.parameters[path].name for path in weights]
        # A weight in a Constant node is a node's output too, but has a gradient only on request.
        named = set() if select is None else set(as_patterns(select))
        skipped = {p.name for p in self.outline.parameters.values()} - (named - set(weight_names))
        floats = [value for value in values if facts.is_float(value) and value.name not in skipped]
        self.edges = self._edges(floats)
        return replace(
            plan,
            objective=self.objective(grad),
            grads=tuple(map(name_of, floats)),
            weight_grads=tuple(n for n in weight_names if facts.is_float(self.source.values[n])),
            edges=tuple(dict.fromkeys(self.edges.values())),
        )

    def _select(self, select: Patterns | None) -> list[ir.Value]:
        names = set(self.outline.tensors)
        if select is not None:
            # An initializer is no node's output, so only its exact name selects it.
            exact = {p for p in as_patterns(select) if p in self.outline.values}
            names = exact.union(self.index.find([p for p in as_patterns(select) if p not in exact]))
        return [v for name, values in self.outline.values.items() if name in names for v in values]

    def chose(self, path: str) -> bool:
        """Whether the selection names a layer, and not just a tensor that leaves it."""
        return path in self._patterns or any(matches(path) for matches in self._wildcards)

    def _edges(self, values: Iterable[ir.Value]) -> dict[tuple[str, str], Edge]:
        owners = topology.owners(self.outline.graph)
        readers: dict[str, dict[ir.Value, set[str]]] = {}
        for value in values:
            names = readers.setdefault(public_name(value), {}).setdefault(value, set())
            for node in value.consumers():
                while node.graph is not value.graph:
                    node = owners[topology.graph_of(node)]
                names.add(name_of(node))
        layers = self.outline.layers
        selected = {p for p, k in layers.items() if self.chose(p) or readers.keys() >= {*k.outputs}}
        return {
            (path, name): Edge(name_of(value), inside)
            for path, layer in layers.items()
            for name in layer.inputs
            for value, nodes in readers.get(name, {}).items()
            if (inside := frozenset(nodes.intersection(layer.nodes)))
            # A part of a gradient is one more tensor to compute, and the whole is not.
            if inside == nodes or path in selected or self.chose(name)
        }

    def tensor(self, pattern: str, purpose: str) -> str:
        """The one tensor, or weight, that a pattern stands for."""
        if isinstance(pattern, str) and pattern in self.outline.values:
            return pattern
        if isinstance(pattern, str) and pattern in self.outline.parameters:
            return self.outline.parameters[pattern].name
        found = self.index.find(pattern)
        if len(found) > 1:
            raise InputError(
                f"{purpose} needs one tensor, and {pattern!r} stands for {listing(found)}."
            )
        return found[0]

    def objective(self, grad: Any) -> Objective:
        """The objective that `grad` describes, on tensors of this model."""

        def find(pattern: str | None) -> str:
            name = self.scored_tensor(pattern)
            if pattern is None and _needs_classes(grad):
                self._mention_softmaxes(name)
            return name

        return resolve_objective(grad, self.outline.values, find)

    def _mention_softmaxes(self, name: str) -> None:
        """A detector's first output is often its boxes, and its classes come later."""
        outputs = self.source.standard.graph.outputs
        others = [name_of(value) for value in outputs if holds_probabilities(value)]
        if others and name not in others:
            self.notes.append(
                f"The objective reads the first output, {name!r}. If the classes are in "
                f"{listing(map(repr, others), 3)}, name it with `--grad`, or in the objective."
            )

    def scored_tensor(self, pattern: str | None) -> str:
        """The tensor that an objective reads: by default, the first floating-point output."""
        graph = self.outline.graph
        if pattern is None:
            floats = [v for v in graph.outputs if facts.is_float(v) and facts.is_tensor(v)]
            if not floats:
                raise GradientError(
                    f"{self.source.name} has no floating-point output. Name the tensor of scores."
                )
            return name_of(floats[0])
        name = self.tensor(pattern, "the objective")
        value = self.outline.values[name][0]
        if not facts.is_float(value) or not facts.is_tensor(value):
            raise GradientError(f"{name!r} is not a floating-point tensor, so it has no gradient.")
        if value.graph is not graph:
            raise GradientError(f"{name!r} is inside a branch or loop, and an objective cannot be.")
        return name


def _needs_classes(grad: Any) -> bool:
    return grad is not MeanSquaredError and not isinstance(grad, MeanSquaredError)
