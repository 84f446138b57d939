"""Turns the arguments of `Model.tap` into a plan."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphtap.compiler.expressions.extension import Expressions
from graphtap.compiler.functions import patch_expressions, reductions
from graphtap.compiler.names import ModelNames
from graphtap.compiler.objective_finder import ObjectiveFinder
from graphtap.compiler.options import TapOptions
from graphtap.compiler.selecting import Selection
from graphtap.compiler.selectors import branch_of, with_selectors
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.names import public_name
from graphtap.graph.rewrites.branches import switch_of
from graphtap.graph.topology import name_of
from graphtap.plan import Edge, Objective, Patch, Plan


def request_for(source: Source, options: TapOptions) -> Request:
    """The request on the form of the model that it needs: with selectors, or one branch of it."""
    request = with_selectors(source, lambda form: Request(form, options))
    patched = request.options.patch if isinstance(request.options.patch, Mapping) else ()
    is_shared = any(len(source.outline.values.get(name, ())) > 1 for name in patched)
    if is_shared and request.source.branch is None and switch_of(source.standard.graph):
        # Both branches of a merged decoder have the tensor, and a patch replaces only one.
        return request_for(branch_of(source, False), options)
    return request


class Request:
    """Resolves the names, patterns and expressions of one tap.

    `source` is the model with the tap's expressions. `options` are the given ones with each
    function replaced by the expression that it made, so that they are plain data.
    """

    def __init__(self, source: Source, options: TapOptions) -> None:
        self.names, self._outline = ModelNames(source), source.outline
        self.expressions = Expressions(source)
        self.notes: list[str] = []
        # The edge that holds what each layer sends back to each input, by layer path and tensor.
        self.edges: dict[tuple[str, str], Edge] = {}
        if options.channel_axis is not None and not hasattr(options.channel_axis, "__index__"):
            raise InputError(f"channel_axis is a whole number, not {options.channel_axis!r}.")
        if options.per_sample and options.grad_parameters is None:
            raise InputError(
                "per_sample applies to the gradients of weights, so give `grad_parameters` too. "
                "Those of other tensors have their samples in any case."
            )
        self.selection = Selection(self.names, self.expressions, options.select)
        patch = patch_expressions(self.names, self.expressions, options.patch)
        reduced = reductions(self.names, self.expressions, self.selection, options.reduce)
        self.options = replace(
            options, select=self.selection.plain_data, patch=patch, reduce=reduced.plain_data
        )
        outputs = map(name_of, self._outline.graph.outputs) if options.outputs else ()
        # The patches that are arrays are not in it, since their kind depends on a call's arrays.
        self.plan = Plan(
            values=self.selection.tensors,
            outputs=tuple(dict.fromkeys(outputs)),
            reduce=reduced.common,
            channel_axis=options.channel_axis,
            patches=tuple(Patch(name, "expression") for name in self.expressions.patches),
            names=tuple(self.selection.named.items()),
            reductions=reduced.each,
        )
        objective = self._objective(options)
        self.source = self.expressions.extended_source()
        if objective is not None:
            self.plan = self._with_gradients(objective, options)
        elif not self.plan.values and not self.plan.outputs:
            raise InputError(
                "nothing is selected and the outputs are off, so there is nothing to compute."
            )

    def _objective(self, options: TapOptions) -> Objective | None:
        if options.grad is not None and options.grad is not False:
            return ObjectiveFinder(self.names, self.expressions, self.notes).objective(options.grad)
        if options.grad_parameters is not None:
            raise InputError("grad_parameters needs an objective. Give `grad` too.")
        return None

    def _with_gradients(self, objective: Objective, options: TapOptions) -> Plan:
        outline, values, selection = self._outline, self.source.values, self.selection
        wanted = options.grad_parameters
        paths = [] if wanted is None else self.names.weights.find(wanted)
        weights = [outline.parameters[path].name for path in paths]
        # A weight in a Constant node is a node's output too, but has a gradient only on request.
        skipped = {p.name for p in outline.parameters.values()} - (selection.exact - set(weights))
        own = {name_of(value): value for value in selection.values}
        floats = [
            name
            for name in self.plan.values
            if name not in skipped and facts.is_float(own.get(name) or values[name])
        ]
        self.edges = self._edges(own[name] for name in floats if name in own)
        return replace(
            self.plan,
            objective=objective,
            grads=tuple(floats),
            weight_grads=tuple(name for name in weights if facts.is_float(values[name])),
            edges=tuple(dict.fromkeys(self.edges.values())),
            per_sample=bool(options.per_sample),
        )

    def _edges(self, values: Iterable[ir.Value]) -> dict[tuple[str, str], Edge]:
        owners, chose = topology.owners(self._outline.graph), self.selection.chose
        readers: dict[str, dict[ir.Value, set[str]]] = {}
        for value in values:
            names = readers.setdefault(public_name(value), {}).setdefault(value, set())
            for node in value.consumers():
                while node.graph is not value.graph:
                    node = owners[topology.graph_of(node)]
                names.add(name_of(node))
        layers = self._outline.layers
        selected = {p for p, k in layers.items() if chose(p) or readers.keys() >= {*k.outputs}}
        return {
            (path, name): Edge(name_of(value), inside)
            for path, layer in layers.items()
            for name in layer.inputs
            for value, nodes in readers.get(name, {}).items()
            if (inside := frozenset(nodes.intersection(layer.nodes)))
            # A part of a gradient is one more tensor to compute, and the whole is not.
            if inside == nodes or path in selected or chose(name)
        }

    def tensor(self, given: Any, purpose: str) -> str:
        """The name of the tensor that a pattern, or an expression of this tap, stands for."""
        found = self.names.resolve(given, purpose)
        return found if isinstance(found, str) else self.expressions.name_of(found)
