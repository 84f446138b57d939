"""A model with a tap on every activation that can be compared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff.activations.base import Producer, WeightSignature, weight_signatures
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.compiler.program import Program
from graphtap.engines import DEFAULT_ENGINE, compile_plan
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import origin_of
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.layers.outline import ROOT, Outline
from graphtap.graph.subgraph import excerpt, nodes_behind
from graphtap.graph.topology import name_of
from graphtap.model import Model
from graphtap.plan import Plan
from graphtap.tap import Tap


@dataclass(frozen=True)
class _QuantisationGrid:
    """The scale and zero point that give a quantised tensor's integers their real values."""

    scale: Array
    zero: Array

    def decode(self, x: Array) -> Array:
        return np.asarray((x.astype(np.float32) - self.zero) * self.scale, np.float32)

    def encode(self, x: Array) -> Array:
        limits = np.iinfo(self.zero.dtype)
        steps = np.rint(np.nan_to_num(x) / self.scale) + self.zero
        return np.asarray(np.clip(steps, limits.min, limits.max), self.zero.dtype)


def _grid(value: ir.Value) -> _QuantisationGrid | None:
    """The constant, per-tensor grid of a quantised operator's integer result, if it has one."""
    node = value.producer()
    if (
        node is None
        or (at := operators.output_scale(node.op_type)) is None
        or facts.is_float(value)
    ):
        return None
    parts = facts.input_at(node, at), facts.input_at(node, at + 1)
    scale, zero = (None if part is None else facts.constant_of(part) for part in parts)
    if scale is None or zero is None or scale.size != 1:
        return None
    return _QuantisationGrid(scale.reshape(()), zero.reshape(()))


class TappedModel:
    """A model that is compiled once for all batches, and the facts about its graph.

    `watched` names the activations that are fetched. `outline` is that of the model as the user
    gave it, before any branch was inlined.
    """

    def __init__(self, model: Model, outline: Outline) -> None:
        self.model, self.source, self.outline = model, model.source, outline
        self.graph = self.source.standard.graph
        self.kinds = kinds(self.graph)
        live = nodes_behind(self.graph.outputs)
        self.nodes = [node for node in self.graph if node in live]
        made = [value for node in self.nodes for value in topology.outputs_of(node)]
        self.grids = {name_of(value): grid for value in made if (grid := _grid(value))}
        inner = self._inside_quantisers()
        self.watched = [
            name_of(value)
            for value in made
            if self.kinds[value] is Kind.DATA
            and value not in inner
            and value.name in self.outline.tensors
            and facts.is_tensor(value)
            and (facts.is_float(value) or value.name in self.grids)
        ]
        self.reused_part = functools.lru_cache(2)(self.part)
        self._gradient_tap: tuple[set[str], set[str], Tap] | None = None

    def part(
        self,
        wanted: tuple[str, ...],
        given: frozenset[str],
        scaled: Iterable[str] = (),
        edit: Callable[[ir.Graph], None] | None = None,
        by: str = "Mul",
    ) -> Program:
        """The program of an `excerpt` of the graph."""
        source, tensors = self.source, self.source.values
        model = excerpt(
            source.standard,
            [tensors[name] for name in wanted],
            {tensors[name] for name in given},
            {tensors[name] for name in scaled},
            by,
        )
        if edit is not None:
            edit(model.graph)
        # No shapes are inferred, since a given value may differ in size from the one it replaces.
        part = Source(source.name, model, model, verify=source.verify)
        runtime = replace(self.model.runtime, engine=DEFAULT_ENGINE, check_device=False)
        return compile_plan(part, Plan(outputs=wanted), runtime)

    def gradient_tap(self, tensors: Iterable[str], cotangents: Mapping[str, Array]) -> Tap:
        """A tap for the gradients at these tensors at least. Later batches mostly reuse it."""
        known, seeds, tap = self._gradient_tap or (set[str](), set[str](), None)
        wanted = known.union(tensors)
        if tap is None or wanted != known or seeds != cotangents.keys():
            tap = self.model.tap(sorted(wanted), grad=dict(cotangents), outputs=False)
            self._gradient_tap = wanted, set(cotangents), tap
        return tap

    def _inside_quantisers(self) -> set[ir.Value]:
        """The intermediates of dynamic quantisation: scales, and unscaled integer sums."""
        scales: set[ir.Value] = set()
        sums: set[ir.Value] = set()
        for node in self.nodes:
            data = [value for value in topology.reads(node) if self.kinds[value] is Kind.DATA]
            if node.op_type == "DynamicQuantizeLinear":
                scales.update(node.outputs[1:])
            elif data and scales.issuperset(data):
                scales.update(node.outputs)
            elif node.op_type.endswith("Integer") or (
                data and sums.issuperset(data) and node.op_type != "Mul"
            ):
                sums.update(node.outputs)
        return scales | sums

    @functools.cached_property
    def tap(self) -> Tap:
        return self.model.tap(self.watched)

    @functools.cached_property
    def signatures(self) -> dict[ir.Node, set[WeightSignature]]:
        """The signatures of the weights of each node that computes on data."""

        def stored(node: ir.Node) -> Iterable[Array]:
            constants = self.constants(node)
            behind = [v for n in nodes_behind(constants) for v in topology.inputs_of(n)]
            tensors = map(facts.stored_tensor, constants + behind)
            return (t.numpy() for t in tensors if t is not None and t.dtype in facts.FLOAT_TYPES)

        return {node: weight_signatures(stored(node)) for node in self.nodes if self.is_work(node)}

    def is_work(self, node: ir.Node) -> bool:
        """Whether a node computes on data, and not only on constants or shapes."""
        return any(self.kinds[value] is Kind.DATA for value in node.outputs)

    def constants(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in topology.reads(node) if self.kinds[value] is Kind.CONSTANT]

    def producer(self, node: ir.Node) -> Producer:
        name = origin_of(node)
        return Producer(name, self._layers.get(name, ROOT), kind_of(node))

    def operator(self, node: ir.Node) -> str:
        """A node's operator in the author's graph: for MXNet, the one before lowering."""
        return self._operators.get(origin_of(node), node.op_type)

    @functools.cached_property
    def _operators(self) -> dict[str, str]:
        return {name_of(node): node.op_type for node in self.outline.scopes}

    @functools.cached_property
    def _layers(self) -> dict[str, str]:
        scopes = self.outline.scopes
        return {name_of(node): scope[-1].path for node, scope in scopes.items() if scope}
