"""Turns a model and a plan into one ONNX graph that computes all that the plan asks for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from graphtap.compiler.program import Feeds, Fetched
from graphtap.compiler.reducing import PlanReducer
from graphtap.errors import GradientError, ModelError, listing
from graphtap.formats.onnx import writing
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder
from graphtap.graph.derivative_nodes import derivatives_in
from graphtap.graph.rewrites.array_reductions import ArrayPooling
from graphtap.graph.rewrites.expose import ABSENT, NESTED_OPSET, Exposer, Probe, can_expose
from graphtap.graph.rewrites.loops import scans_to_loops
from graphtap.graph.rewrites.output_names import name_outputs
from graphtap.graph.rewrites.patch import UNPATCHED, apply_patches
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.rewrites.reduce import PoolingMode, reduce_opset
from graphtap.graph.rewrites.seeding import seed_random_nodes
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.graph.shapes.inference import Oracle, infer
from graphtap.plan import Edge, Plan
from graphtap.support.memory import paused_collector

K = TypeVar("K")
# A tensor to expose, with any new name for it, or the probe of one that is pooled after the run.
_Wanted = tuple[ir.Value, str | None] | Probe


@dataclass
class RewrittenModel:
    """A rewritten model, with the way to feed it and to read what it gives."""

    model: ir.Model
    notes: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    # The graph inputs that were added, by the tensor that each belongs to.
    patches: dict[str, str] = field(default_factory=dict)
    cotangents: dict[str, str] = field(default_factory=dict)
    labels: str | None = None
    outputs: dict[str, Probe] = field(default_factory=dict)
    values: dict[str, Probe] = field(default_factory=dict)
    grads: dict[str, Probe] = field(default_factory=dict)
    weight_grads: dict[str, Probe] = field(default_factory=dict)
    edges: dict[Edge, Probe] = field(default_factory=dict)
    loss: Probe | None = None
    # The name of each output in a saved file, where that is not its name in the graph.
    saved_names: list[tuple[str, str]] = field(default_factory=list)
    # The outputs that a saved file has only under those names.
    renamed: set[str] = field(default_factory=set)
    # The results that are left to be pooled from the outputs, by the names that their probes read.
    poolings: dict[str, ArrayPooling] = field(default_factory=dict)

    def probes(self) -> Iterator[Probe]:
        for probes in (self.outputs, self.values, self.grads, self.weight_grads, self.edges):
            yield from probes.values()
        yield from filter(None, [self.loss])

    def feed(self, feeds: Feeds) -> dict[str, Any]:
        given = {
            **feeds.inputs,
            **{UNPATCHED + name: feeds.inputs.get(name) for name in self._patched_inputs},
            **{name: feeds.patches[tensor] for tensor, name in self.patches.items()},
            **{name: feeds.cotangents[tensor] for tensor, name in self.cotangents.items()},
            **({self.labels: feeds.labels} if self.labels else {}),
        }
        return {name: given[name] for name in self._input_names if given.get(name) is not None}

    @functools.cached_property
    def _input_names(self) -> list[str]:
        return list(map(topology.name_of, self.model.graph.inputs))

    @functools.cached_property
    def _patched_inputs(self) -> list[str]:
        return [n.removeprefix(UNPATCHED) for n in self._input_names if n.startswith(UNPATCHED)]

    def save(self, path: Path) -> None:
        """Write the graph, with a rank declared for the labels, since ONNX's checker wants one."""
        model = self.model.clone()
        for value in model.graph.inputs:
            for node in value.consumers() if value.name == self.labels else ():
                if node.op_type == "Reshape" and (rank := facts.rank_of(node.outputs[0])):
                    # Class numbers lack the axis of classes.
                    value.shape = ir.Shape([None] * (rank - (value.dtype == ir.DataType.INT64)))
        name_outputs(model.graph, self.saved_names, self.renamed)
        writing.write(model, path)

    def host_only(self) -> list[str]:
        """The tensors that are put together after the run, or that DLPack cannot carry."""
        values = topology.values_by_name(self.model.graph)
        return [
            name
            for probes in (self.outputs, self.values, self.grads, self.weight_grads)
            for name, probe in probes.items()
            if probe != Probe(probe.output)
            or not facts.is_tensor(values[probe.output])
            or values[probe.output].dtype == ir.DataType.STRING
        ]

    def read(self, results: Mapping[str, Any]) -> Fetched:
        def section(probes: Mapping[K, Probe]) -> dict[K, Any]:
            found = {key: probe.read(results) for key, probe in probes.items()}
            return {key: value for key, value in found.items() if value is not ABSENT}

        return Fetched(
            section(self.outputs),
            section(self.values),
            section(self.grads),
            section(self.weight_grads),
            section(self.edges),
            self.loss.read(results) if self.loss else None,
        )


@paused_collector()
def rewrite(
    source: Source,
    plan: Plan,
    on_cpu: bool = True,
    pooling: PoolingMode = PoolingMode.PLAIN,
    optimised: bool = True,
) -> RewrittenModel:
    """Build the graph for a plan. The source is unchanged, and shares its weights with it.

    `on_cpu` and `optimised` say how it will run, so that the backward graph can suit that.
    """
    rewritten = RewrittenModel(source.standard.clone())
    graph = rewritten.model.graph
    if not plan.trust_names:
        _split_dimension_names(graph, source.oracle)
    if plan.seed is not None:
        seed_random_nodes(graph, plan.seed)
    if plan.patches:
        rewritten.patches = apply_patches(graph, plan, source.oracle)
    tensors = topology.values_by_name(graph)
    if plan.objective is not None or derivatives_in(graph):
        from graphtap import autodiff

        graph.meta.update(on_accelerator=not on_cpu, unoptimised=on_cpu and not optimised)
        autodiff.prepare(rewritten.model, plan)
        if derivatives_in(graph):
            with _naming_the_cause(source, graph):
                rewritten.notes += autodiff.expand_derivatives(Builder(graph))
    elif any(tensors[name].graph is not graph for name in plan.values):
        upgrade(rewritten.model, NESTED_OPSET)
        scans_to_loops(graph)
    elif plan.reduce is not None:
        upgrade(rewritten.model, reduce_opset(graph))

    tensors = topology.values_by_name(graph)
    b = Builder(graph)
    reducer = PlanReducer(b, plan, tensors, pooling)
    to_pool: dict[ir.Value, None] = {}

    def expose(value: ir.Value) -> str:
        to_pool[value] = None
        return topology.name_of(value)

    def reduced(name: str, grad: ir.Value | None = None, label: str = "") -> _Wanted:
        if pooling is PoolingMode.ARRAYS and (later := reducer.on_arrays(name, grad, expose)):
            probe = Probe(b.name(f"pooled:{label}:{name}"))
            rewritten.poolings[probe.output] = later
            return probe
        result, new_name = reducer(name, grad)
        return result, f"{label}:{name}" if label else new_name

    outputs = {name: (tensors[name], None) for name in plan.outputs}
    values = {name: reduced(name) for name in _exposable(graph, tensors, plan, rewritten)}
    wanted: list[tuple[dict[Any, Probe], Mapping[Any, _Wanted]]] = [
        (rewritten.outputs, outputs),
        (rewritten.values, values),
    ]
    loss = None
    if plan.objective is not None:
        with _naming_the_cause(source, graph):
            found = autodiff.differentiate(b, plan, _sample_axes(source) if plan.per_sample else {})
        rewritten.notes = list(dict.fromkeys(rewritten.notes + found.notes))
        rewritten.cotangents, rewritten.labels, loss = found.cotangents, found.labels, found.loss
        grads = {
            name: reduced(name, found.grads[name], "grad")
            for name in plan.grads
            if name in found.grads
        }
        edges = {
            edge: grads[edge.tensor]
            if grad is found.grads[edge.tensor]
            else reduced(edge.tensor, grad, "partial_grad")
            for edge, grad in found.edges.items()
        }
        weights = {
            name: (found.grads[name], f"grad:{name}")
            for name in plan.weight_grads
            if name in found.grads
        }
        wanted += [
            (rewritten.grads, grads),
            (rewritten.weight_grads, weights),
            (rewritten.edges, edges),
        ]
    rewritten.notes += reducer.notes()

    graph.outputs.clear()
    exposer = Exposer(b, tensors)
    # These come first, so that they keep their names.
    graph.outputs.extend(to_pool)
    for probes, items in wanted:
        for key, item in items.items():
            probes[key] = item if isinstance(item, Probe) else exposer.add(*item)
    rewritten.loss = None if loss is None else exposer.add(loss, "loss")
    exposer.finish()
    prune(graph)
    reducer.schedule()
    source.verify(graph)
    if not graph.outputs:
        raise ModelError(
            f"nothing that was asked of {source.name} can be read. {rewritten.notes[0]}"
        )
    _record_saved_names(rewritten, plan)
    kept = set(map(topology.name_of, graph.inputs))
    own = map(topology.name_of, source.inputs)
    rewritten.inputs = [name for name in own if name in kept or UNPATCHED + name in kept]
    return rewritten


@contextlib.contextmanager
def _naming_the_cause(source: Source, graph: ir.Graph) -> Iterator[None]:
    """An operator that the format could not lower has no rule either, and that is the cause."""
    try:
        yield
    except GradientError:
        source.verify(graph)
        raise


def _sample_axes(source: Source) -> dict[str, int]:
    """The axis of samples of each tensor that shows one, by name and in forward order."""
    return {
        name: axis
        for name, value in source.values.items()
        if value in source.sample_dependent and (axis := source.axes.batch(value)) is not None
    }


def _split_dimension_names(graph: ir.Graph, oracle: Oracle | None) -> None:
    """Give each dynamic dimension of each input a size of its own."""
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    infer(graph, oracle)


def _record_saved_names(rewritten: RewrittenModel, plan: Plan) -> None:
    for prefix, probes in (("", rewritten.values), ("grad:", rewritten.grads)):
        for name, tensor in plan.names:
            if tensor in probes:
                rewritten.saved_names.append((prefix + name, probes[tensor].output))
    model_outputs = {probe.output for probe in rewritten.outputs.values()}
    rewritten.renamed = {output for _, output in rewritten.saved_names} - model_outputs


def _exposable(
    graph: ir.Graph, tensors: Mapping[str, ir.Value], plan: Plan, rewritten: RewrittenModel
) -> list[str]:
    owners = topology.owners(graph)
    hidden = {name: None for name in plan.values if not can_expose(tensors[name], graph, owners)}
    if hidden:
        rewritten.notes.append(
            f"Left out, since ONNX gives them no way out of their nested graph: {listing(hidden)}."
        )
    return [name for name in plan.values if name not in hidden]
