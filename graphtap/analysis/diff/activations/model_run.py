"""A side that has a graph, so that its steps can be read, and run again on other values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Mark, Place, Side, marks_of
from graphtap.compiler.program import Feeds
from graphtap.engines import compile_plan
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.builder import origin_of
from graphtap.graph.excerpt import FACTOR, GIVEN, excerpt, nodes_behind
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.layers.outline import ROOT, Layer, Outline
from graphtap.graph.shapes.shape_rules import operators
from graphtap.graph.topology import name_of
from graphtap.inputs.feeds import fit_inputs
from graphtap.model import Model
from graphtap.plan import Plan
from graphtap.tap import Tap

MOVES = operators("Identity Reshape Transpose Flatten Squeeze Unsqueeze Dropout")
CONVERSIONS = operators("Cast CastLike QuantizeLinear DequantizeLinear")
# Operators that give integers on a grid, with the input that holds the grid's scale.
_GRID_AT = {
    **dict.fromkeys(operators("QLinearConv QLinearMatMul QLinearAdd QLinearMul"), 6),
    **dict.fromkeys(operators("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax"), 3),
    **dict.fromkeys(operators("QLinearAveragePool QLinearGlobalAveragePool"), 3),
    "QGemm": 7,
    "QLinearConcat": 0,
}
_KINDS = {"Gemm": "MatMul", "FusedGemm": "MatMul", "FusedMatMul": "MatMul", "FusedConv": "Conv"}
_USUAL = ("onnxruntime", "cpu", None)

Replay = Callable[..., dict[str, Any]]


def kind_of(node: ir.Node) -> str:
    """The operator, under one name for all its forms."""
    op = node.op_type.removeprefix("QLinear").removesuffix("Integer").replace("QGemm", "Gemm")
    return _KINDS.get(op, op)


@dataclass(frozen=True)
class _Grid:
    """What the integers of a quantised tensor stand for."""

    scale: Array
    zero: Array

    def decode(self, x: Array) -> Array:
        return np.asarray((x.astype(np.float32) - self.zero) * self.scale, np.float32)

    def encode(self, x: Array) -> Array:
        limits = np.iinfo(self.zero.dtype)
        steps = np.rint(np.nan_to_num(x) / self.scale) + self.zero
        return np.asarray(np.clip(steps, limits.min, limits.max), self.zero.dtype)


def _grid(value: ir.Value) -> _Grid | None:
    node = value.producer()
    if node is None or (at := _GRID_AT.get(node.op_type)) is None or facts.is_float(value):
        return None
    parts = facts.input_at(node, at), facts.input_at(node, at + 1)
    scale, zero = (None if part is None else facts.constant_of(part) for part in parts)
    if scale is None or zero is None or scale.size != 1:
        return None
    return _Grid(scale.reshape(()), zero.reshape(()))


class Subject:
    """A model, compiled once for every batch that it is compared on. `outline` names it."""

    def __init__(self, model: Model, outline: Outline) -> None:
        self.model, self.source, self.outline = model, model.source, outline
        self.graph = self.source.standard.graph
        self.kinds = kinds(self.graph)
        live = topology.ancestors(self.graph.outputs)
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

    def _inside_quantisers(self) -> set[ir.Value]:
        """Scales that are found at run time, and sums of integers that are not yet scaled."""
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
    def marks(self) -> dict[ir.Node, set[Mark]]:
        def stored(node: ir.Node) -> Iterable[Array]:
            constants = self.constants(node)
            behind = [v for n in nodes_behind(constants, ()) for v in topology.inputs_of(n)]
            tensors = map(facts.stored_tensor, constants + behind)
            return (t.numpy() for t in tensors if t is not None and t.dtype in facts.FLOAT_TYPES)

        return {node: marks_of(stored(node)) for node in self.nodes if self.is_work(node)}

    def is_work(self, node: ir.Node) -> bool:
        return any(self.kinds[value] is Kind.DATA for value in node.outputs)

    def constants(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in topology.reads(node) if self.kinds[value] is Kind.CONSTANT]

    def place(self, node: ir.Node) -> Place:
        name = origin_of(node)
        return Place(name, self._layers.get(name, ROOT), kind_of(node))

    def operator(self, node: ir.Node) -> str:
        """The operator as the author's graph has it, which for MXNet is not its lowering's."""
        return self._operators.get(origin_of(node), node.op_type)

    @functools.cached_property
    def _operators(self) -> dict[str, str]:
        return {name_of(node): node.op_type for node in self.outline.scopes}

    @functools.cached_property
    def _layers(self) -> dict[str, str]:
        scopes = self.outline.scopes
        return {name_of(node): scope[-1].path for node, scope in scopes.items() if scope}


class Run(Side):
    """What a model computed for one batch."""

    def __init__(self, subject: Subject, feeds: Mapping[str, Any]) -> None:
        runtime = subject.model.runtime
        where = [x for x in (runtime.engine, runtime.device, runtime.provider) if x not in _USUAL]
        super().__init__(" on ".join([subject.source.name, *map(str, where)]), wired=True)
        self.subject, self.coarse = subject, runtime.tf32
        fitted = fit_inputs(subject.source, feeds, subject.tap.inputs)
        self.feeds = feeds = {**feeds, **fitted.arrays}
        # The name that each input had where it was given.
        self.origins: dict[str, str] = {}
        self.tensors = subject.source.values
        # Another engine's kernels cannot be run a few at a time.
        self.replayable = runtime.abilities.runs_onnx
        result = subject.tap(feeds)
        self.notes = list(result.notes)
        self.inputs = [name for name in map(name_of, subject.graph.inputs) if name in feeds]
        self.outputs = list(result.outputs)
        for name in self.inputs:
            self.add(name, feeds[name], Place(name, ROOT, "Input"))
        self._follow(self._decoded({**result.values, **result.outputs}))
        for name in self.outputs:
            if name not in self.values:
                self.add(name, result.outputs[name], Place(name, ROOT))

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self.subject.outline.layers

    def _follow(self, arrays: Mapping[str, Any]) -> None:
        """Add the tensors in `arrays`. The nodes that make any others count for the next one."""
        hidden: dict[ir.Value, tuple[list[str], set[Mark], set[str]]] = {}
        for node, own in self.subject.marks.items():
            parents, marks, kinds = [], set(own), {kind_of(node)}
            for value in topology.reads(node):
                if value.name in self.values:
                    parents.append(name_of(value))
                elif value in hidden:
                    parents += hidden[value][0]
                    marks |= hidden[value][1]
                    kinds |= hidden[value][2]
            for value in topology.outputs_of(node):
                name = name_of(value)
                if name in self.outputs or (name in arrays and arrays[name].size):
                    self._add(node, name, arrays.get(name), parents, kinds)
                    self.marks[name] = marks
                else:
                    hidden[value] = list(dict.fromkeys(parents)), marks, kinds

    def _add(
        self, node: ir.Node, name: str, array: Any, parents: list[str], kinds: set[str]
    ) -> None:
        place = self.subject.place(node)
        source = self.values[parents[0]] if parents else None
        alike = measure.is_float(array) and measure.is_float(source) and source.size == array.size
        on_grid = alike and parents[0] in self.subject.grids and "QuantizeLinear" not in kinds
        if alike and (kinds <= MOVES or (on_grid and kinds <= MOVES | CONVERSIONS)):
            self.values[name], self.places[name] = array, place
            self.family[name] = self.family[parents[0]]
            return
        self.add(name, array, place, parents)
        if alike and kinds <= MOVES | CONVERSIONS:
            self.copies[name] = self.family[parents[0]]

    def _decoded(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        grids = self.subject.grids
        return {name: grids[name].decode(x) if name in grids else x for name, x in arrays.items()}

    def encoded(self, name: str, value: Any) -> Any:
        """`value` in the type that the graph has for a tensor."""
        dtype = self.tensors[name].dtype
        if name in self.subject.grids:
            return self.subject.grids[name].encode(value)
        if not isinstance(value, np.ndarray) or dtype is None:
            return value
        with np.errstate(all="ignore"):
            return np.asarray(value, dtype.numpy(), order="C")

    def step(self, tensor: str, stops: Collection[str]) -> list[ir.Node]:
        """The nodes that work on data between `stops` and `tensor`, in order."""
        found: set[ir.Node] = set()
        pending = [self.tensors[tensor]]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found and node in self.subject.marks:
                found.add(node)
                pending += [value for value in topology.reads(node) if value.name not in stops]
        return sorted(found, key=self._position.__getitem__)

    @functools.cached_property
    def _position(self) -> dict[ir.Node, int]:
        return {node: index for index, node in enumerate(self.subject.nodes)}

    def compile(
        self, wanted: Iterable[str], given: Iterable[str], scaled: Iterable[str] = ()
    ) -> Replay:
        """A function from values for `given`, and factors for `scaled`, to the `wanted` tensors."""
        names, source = tuple(dict.fromkeys(wanted)), self.subject.source
        model = excerpt(
            source.standard,
            [self.tensors[name] for name in names],
            {self.tensors[name] for name in (*given, *self.feeds)},
            {self.tensors[name] for name in scaled},
        )
        part = Source(source.name, model, model, verify=source.verify)
        runtime = replace(self.subject.model.runtime, engine="onnxruntime")
        program = compile_plan(part, Plan(outputs=names), runtime)

        def replay(values: Mapping[str, Any], factors: Mapping[str, Array] = {}) -> dict[str, Any]:
            feeds = {FACTOR + name: factor for name, factor in factors.items()}
            for key in program.inputs:
                if key.startswith(GIVEN):
                    name = key.removeprefix(GIVEN)
                    value = values[name] if name in values else self.feeds[name]
                    feeds[key] = self.encoded(name, value)
            return self._decoded(program(Feeds(feeds)).outputs)

        return replay

    def replay(self, wanted: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
        return self.compile(wanted, given)(given)

    def constant(self, value: ir.Value) -> Array | None:
        """The contents of a constant, after whatever transposes or dequantises it."""
        if (tensor := facts.stored_tensor(value)) is not None:
            return tensor.numpy()
        if (known := facts.constant_of(value)) is not None:
            return known
        if value.graph is not self.subject.graph:
            return None
        found = self.replay([name_of(value)], {})[name_of(value)]
        return found if isinstance(found, np.ndarray) else None
