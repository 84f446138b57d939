"""A side that is a model's run on one batch. Parts of it can be run again on other values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations, Producer, WeightSignature
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.activations.tapped_model import TappedModel
from graphtap.compiler.program import Feeds
from graphtap.engines import DEFAULT_ENGINE
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import ROOT, Layer
from graphtap.graph.operators import MOVES, PASS_THROUGH
from graphtap.graph.rewrites.rounding import round_after_every_node
from graphtap.graph.subgraph import FACTOR, GIVEN
from graphtap.graph.topology import name_of
from graphtap.inputs.feeds import fit_inputs

_QUANTISING = ("QuantizeLinear", "DynamicQuantizeLinear")
_DEFAULT_RUNTIME = (DEFAULT_ENGINE, "cpu", None)

PartRunner = Callable[..., dict[str, Any]]


class ModelRun(Activations):
    """The activations that a model computed for one batch, and the means to rerun its parts."""

    def __init__(self, tapped: TappedModel, feeds: Mapping[str, Any]) -> None:
        runtime = tapped.model.runtime
        options = runtime.engine, runtime.device, runtime.provider
        where = [option for option in options if option not in _DEFAULT_RUNTIME]
        super().__init__(" on ".join([tapped.source.name, *map(str, where)]), has_graph=True)
        self.tapped, self.uses_tf32 = tapped, runtime.tf32
        fitted = fit_inputs(tapped.source, feeds, tapped.tap.inputs)
        self.feeds = feeds = {**feeds, **fitted.arrays}
        self._sizes = fitted.sizes
        # For each input, the name under which the user gave it.
        self.origins: dict[str, str] = {}
        self.tensors = tapped.source.values
        # Whether parts are kept compiled for later batches.
        self.reuses_parts = False
        # Another engine's kernels cannot be run a few at a time.
        self.replayable = runtime.abilities.runs_onnx
        result = tapped.tap(feeds)
        self.notes = list(result.notes)
        self.inputs = [name for name in map(name_of, tapped.graph.inputs) if name in feeds]
        self.outputs = list(result.outputs)
        for name in self.inputs:
            self.add(name, feeds[name], Producer(name, ROOT, "Input"))
        self._add_all(self._decoded({**result.values, **result.outputs}))
        for name in self.outputs:
            if name not in self.values:
                self.add(name, result.outputs[name], Producer(name, ROOT))

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self.tapped.outline.layers

    def _add_all(self, arrays: Mapping[str, Any]) -> None:
        """Add the tensors in `arrays`.

        A node whose result is not among them is merged into the nodes that read it.
        """
        hidden: dict[ir.Value, tuple[list[str], set[WeightSignature], set[str]]] = {}
        for node, own in self.tapped.signatures.items():
            parents, signatures, kinds = [], set(own), {kind_of(node)}
            for value in topology.reads(node):
                if value.name in self.values:
                    parents.append(name_of(value))
                elif value in hidden:
                    parents += hidden[value][0]
                    signatures |= hidden[value][1]
                    kinds |= hidden[value][2]
            for value in topology.outputs_of(node):
                name = name_of(value)
                if name in self.outputs or (name in arrays and arrays[name].size):
                    self._add(node, name, arrays.get(name), parents, kinds)
                    self.signatures[name] = signatures
                else:
                    hidden[value] = list(dict.fromkeys(parents)), signatures, kinds

    def _add(
        self, node: ir.Node, name: str, array: Any, parents: list[str], kinds: set[str]
    ) -> None:
        """Add a tensor: to its parent's group if it only rearranges that, else as a new group."""
        producer = self.tapped.producer(node)
        source = self.values[parents[0]] if parents else None
        alike = measure.is_float(array) and measure.is_float(source) and source.size == array.size
        on_grid = alike and parents[0] in self.tapped.grids and kinds.isdisjoint(_QUANTISING)
        if alike and (kinds <= MOVES or (on_grid and kinds <= PASS_THROUGH)):
            self.values[name], self.producers[name] = array, producer
            self.group[name] = self.group[parents[0]]
            return
        self.add(name, array, producer, parents)
        if alike and kinds <= PASS_THROUGH:
            self.copies[name] = self.group[parents[0]]

    def _decoded(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        grids = self.tapped.grids
        return {name: grids[name].decode(x) if name in grids else x for name, x in arrays.items()}

    def encoded(self, name: str, value: Any) -> Any:
        """`value` cast or quantised to the type that the tensor `name` has in the graph."""
        dtype = self.tensors[name].dtype
        if name in self.tapped.grids:
            return self.tapped.grids[name].encode(value)
        if not isinstance(value, np.ndarray) or dtype is None:
            return value
        with np.errstate(all="ignore"):
            return np.asarray(value, dtype.numpy(), order="C")

    def nodes_between(self, tensor: str, stops: Container[str]) -> list[ir.Node]:
        """The nodes that compute `tensor` from the tensors in `stops`, in order."""
        found: set[ir.Node] = set()
        pending = [self.tensors[tensor]]
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found and node in self.tapped.signatures:
                found.add(node)
                pending += [value for value in topology.reads(node) if value.name not in stops]
        return sorted(found, key=self._position.__getitem__)

    @functools.cached_property
    def _position(self) -> dict[ir.Node, int]:
        return {node: index for index, node in enumerate(self.tapped.nodes)}

    def compile_part(
        self,
        wanted: Iterable[str],
        given: Iterable[str],
        scaled: Iterable[str] = (),
        edit: Callable[[ir.Graph], None] | None = None,
        by: str = "Mul",
    ) -> PartRunner:
        """Compile the part of the graph that computes the `wanted` tensors from the `given` ones.

        The function that is returned takes the given values and, for each tensor in `scaled`, a
        factor to multiply it by, or an operand for `by`. `edit` changes the part's own copy of the
        graph.
        """
        key = tuple(dict.fromkeys(wanted)), frozenset((*given, *self.feeds))
        if self.reuses_parts and not scaled and edit is None:
            program = self.tapped.reused_part(*key)
        else:
            program = self.tapped.part(*key, scaled, edit, by)

        def run_part(
            values: Mapping[str, Any], factors: Mapping[str, Array] = {}
        ) -> dict[str, Any]:
            feeds = {FACTOR + name: factor for name, factor in factors.items()}
            for key in program.inputs:
                if key.startswith(GIVEN):
                    name = key.removeprefix(GIVEN)
                    value = values[name] if name in values else self.feeds[name]
                    feeds[key] = self.encoded(name, value)
            return self._decoded(program(Feeds(feeds, sizes=self._sizes)).outputs)

        return run_part

    def run_part(self, wanted: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
        """The `wanted` tensors, computed once from the `given` values."""
        return self.compile_part(wanted, given)(given)

    def unrounded(self, tensor: str, given: Mapping[str, Any]) -> Any:
        """A half-precision tensor in float32, as its node gives it before any rounding."""

        def widen(graph: ir.Graph) -> None:
            round_after_every_node(graph)
            [value] = graph.outputs
            if (last := value.producer()) is not None and last.op_type == "Cast":
                last.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
                value.type = ir.TensorType(ir.DataType.FLOAT)

        return self.compile_part([tensor], given, edit=widen)(given)[tensor]

    def gradients(
        self, tensors: Iterable[str], cotangents: Mapping[str, Array]
    ) -> Mapping[str, Any]:
        """The gradients at some tensors, from the cotangents at others."""
        tap = self.tapped.gradient_tap(tensors, cotangents)
        feeds = {name: self.feeds[name] for name in tap.inputs if name in self.feeds}
        return tap(feeds, grad=cotangents).grads

    def constant(self, value: ir.Value) -> Array | None:
        """The value of a constant, after any nodes that transpose or dequantise it."""
        if (tensor := facts.stored_tensor(value)) is not None:
            return tensor.numpy()
        if (known := facts.constant_of(value)) is not None:
            return known
        if value.graph is not self.tapped.graph:
            return None
        found = self.run_part([name_of(value)], {})[name_of(value)]
        return found if isinstance(found, np.ndarray) else None
