"""The tensors that a comparison judges: a model's outputs, or the expressions that `on` gives."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.compiler.expressions import calls
from graphtap.compiler.expressions.expression import Arithmetic
from graphtap.compiler.expressions.extension import Expressions
from graphtap.compiler.names import ModelNames
from graphtap.engines import Runtime
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.derivative_nodes import derivatives_in
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.subgraph import GIVEN, excerpt
from graphtap.graph.topology import name_of
from graphtap.model import Model
from graphtap.tap import Tap


@dataclass(frozen=True)
class Judged:
    """A tensor to judge. `tensor` is its name in the graph, and `name` is what users call it."""

    tensor: str
    name: str
    # An expression is judged as it was written. A tensor of the model is split into its parts.
    is_expression: bool = False


class JudgedTensors:
    """Computes the judged tensors of either side, from that side's values of `reads`.

    An expression runs in a graph of its own, so the other side needs no graph, and may have other
    names. Weights that an expression reads are always those of the model that it was written for.
    """

    def __init__(self, source: Source, outputs: Sequence[str], on: Any = None) -> None:
        """`outputs` are judged if `on` is None."""
        self.source, self.is_chosen = source, on is not None
        self.items = [Judged(name, name) for name in outputs]
        self._leaves: list[str] = []
        if on is not None:
            self._choose(list(on) if isinstance(on, list | tuple) else [on])
        self._computed = [item.tensor for item in self.items if item.is_expression]
        plain = (item.tensor for item in self.items if not item.is_expression)
        self.reads = list(dict.fromkeys([*plain, *self._leaves]))

    def _choose(self, wanted: list[Any]) -> None:
        names, expressions = ModelNames(self.source), Expressions(self.source)
        if not wanted or not all(isinstance(item, str | Arithmetic) for item in wanted):
            raise InputError(
                "`on` is an output's name, an expression or its text, or a list of those, not "
                f"{wanted!r:.60}."
            )
        found = {}
        for item in wanted:
            tree = names.computed(item, "`on`")
            tensor = tree if isinstance(tree, str) else expressions.add(tree)
            is_expression = tensor in expressions.computed
            found[tensor] = Judged(tensor, str(item) if is_expression else tensor, is_expression)
        self.items, self.source = list(found.values()), expressions.extended_source()
        graph = self.source.standard.graph
        if self.source.placeholders or derivatives_in(graph):
            raise InputError("`on` can hold no placeholders and no gradients.")
        known, values = kinds(graph), self.source.values
        every = (call for tree in expressions.trees for call in calls.in_order(tree))
        leaves = dict.fromkeys(call.name for call in every if call.function == calls.TENSOR)
        self._leaves = [name for name in leaves if known[values[name]] is not Kind.CONSTANT]
        if constant := [x.name for x in self.items if known[values[x.tensor]] is Kind.CONSTANT]:
            raise InputError(f"`on` is {constant[0]}, which is a constant, so it judges nothing.")

    @functools.cached_property
    def _model(self) -> Model:
        values = self.source.values
        wanted, given = ([values[n] for n in names] for names in (self._computed, self._leaves))
        part = excerpt(self.source.standard, wanted, set(given))
        for value in part.graph.inputs:
            rank = facts.rank_of(values[name_of(value).removeprefix(GIVEN)])
            value.shape = None if rank is None else ir.Shape([None] * rank)
        return Model(self.source.with_graph(part), Runtime())

    @functools.cached_property
    def _tap(self) -> Tap:
        return self._model.tap([])

    def _feeds(self, values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self._model.inputs
        with np.errstate(over="ignore"):
            return {
                name: np.asarray(values[name.removeprefix(GIVEN)], info.dtype)
                for name, info in inputs.items()
            }

    def compute(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each judged tensor, by its name in the graph."""
        made = self._tap(self._feeds(values)).outputs if self._computed else {}
        return {x.tensor: (made if x.is_expression else values)[x.tensor] for x in self.items}

    def pull_back(
        self, cotangents: Mapping[str, Array], values: Mapping[str, Any]
    ) -> dict[str, Array]:
        """The cotangents at `reads`, from those at the judged tensors."""
        found = {name: x for name, x in cotangents.items() if name not in self._computed}
        seeds = {name: x for name, x in cotangents.items() if name in self._computed}
        floats = [GIVEN + name for name in self._leaves if measure.is_float(values[name])]
        if seeds and floats:
            tap, feeds = self._model.tap(floats, grad=seeds, outputs=False), self._feeds(values)
            for given, grad in tap({name: feeds[name] for name in tap.inputs}).grads.items():
                name = given.removeprefix(GIVEN)
                found[name] = found.get(name, 0) + measure.wide(grad)
        return found
