"""Runs one batch through a tap: validates the feeds, runs the program, and names the results."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.compiler.options import TapOptions
from graphtap.compiler.program import Feeds, Fetched, Program
from graphtap.compiler.request import Request
from graphtap.engines import Runtime, compile_plan
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.names import public_name
from graphtap.graph.shapes.footprint import Footprint
from graphtap.inputs import feeds, targets
from graphtap.plan import Patch, Plan, ZeroChannels
from graphtap.results import Collection, Context, Result
from graphtap.runs.fixed_batch import FixedBatch, SampleIndex
from graphtap.support.memory import check_fits
from graphtap.support.notes import NoteKind, without_kind


class Runner:
    """The implementation of a `Tap`, and the interface that data-set runs and analyses use."""

    def __init__(self, source: Source, runtime: Runtime, options: TapOptions) -> None:
        self.source, self.runtime = source, runtime
        self.options = options = _with_own_arrays(options)
        self._compiling = threading.Lock()
        self._for_other_shapes: dict[int, Runner] = {}
        self._request = Request(source)
        plan = self._request.plan(options)
        grad = options.grad
        # The arrays that a call uses unless it brings its own, by tensor name.
        self.cotangents = self._by_tensor(grad if isinstance(grad, Mapping) else None, "grad")
        self.patches = self._by_tensor(options.patch, "patch")
        self.plan = replace(plan, patches=tuple(map(self._patch, self.patches.items())))
        self._footprint = Footprint(source.standard.graph, source.values, plan)
        self._sample_index = SampleIndex.of(source, plan.objective)
        self._programs: list[tuple[Plan, Program]] = []
        self._check_memory(feeds.Inputs())
        self.program = self._compiled(self._runnable(self.plan))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The model's inputs that the plan needs."""
        return tuple(self.program.inputs)

    def run(
        self,
        given: Any,
        labels: Any = None,
        *,
        grad: Mapping[str, Any] | None = None,
        patch: Mapping[str, Any] | None = None,
        any_batch: bool = False,
        samples_first: bool = False,
        keep_on_device: bool = False,
    ) -> Result:
        """Run one batch, as a call of the tap does.

        With `any_batch`, a fixed batch takes any number of samples. With `samples_first`, the
        labels are a data set's, and not yet laid out like the tensor that the loss reads.
        """
        if keep_on_device:
            self.runtime.require("keeps_on_device", "keep_on_device")
        source = self.source.fitted_to(given)
        if source is not self.source:
            return self._runner_of(source).run(
                given,
                labels,
                grad=grad,
                patch=patch,
                any_batch=any_batch,
                samples_first=samples_first,
                keep_on_device=keep_on_device,
            )
        named = feeds.by_name(source, given, self.program.inputs)
        patches = self._overridden(self.patches, patch, "patch")
        patches |= {name: value for name, value in named.items() if name in source.defaults}
        plan = replace(self.plan, patches=tuple(map(self._patch, patches.items())))
        plan = self._runnable(plan)
        program = self._compiled(plan)
        inputs = feeds.fit_inputs(source, named, program.inputs, any_batch)
        if patches:
            arrays = [(n, a) for n, a in patches.items() if not isinstance(a, ZeroChannels)]
            targets.count_samples(source, inputs, [*named.items(), *arrays], any_batch)
        run = Feeds(inputs.arrays, keep_on_device=keep_on_device)
        if samples_first:
            labels = targets.in_tensor_layout(source, plan.objective, labels)
        run.labels, soft = targets.fit_labels(source, plan.objective, labels, inputs)
        cotangents = self._overridden(self.cotangents, grad, "grad")
        if (index := self._sample_index) is not None:
            cotangents[index.objective.tensor] = index.weights(source, inputs)
        for name, value in cotangents.items():
            run.cotangents[name] = targets.fit_like(source, name, value, inputs, "cotangent")
        for name, value in patches.items():
            run.patches[name] = targets.fit_patch(source, name, value, inputs, plan.channel_axis)
        self._check_memory(inputs)
        program = self._compiled(replace(plan, soft_labels=soft, trust_names=inputs.names_agree))
        notes = without_kind(source.notes, NoteKind.ASSUMED_SHAPE)
        notes += [*self._request.notes, *inputs.notes, *program.notes]
        if inputs.split is None:
            return self._result(program(run), notes)
        if keep_on_device:
            raise InputError(
                f"{source.name} takes a fixed batch, and several runs are joined on the host. "
                "Give a batch of that size, or leave out keep_on_device."
            )
        fetched, more = FixedBatch(source, plan, inputs).run(program, run)
        return self._result(fetched, notes + more)

    def save(self, path: Path) -> None:
        """Write the rewritten graph. It runs one batch, so it takes the objective as given."""
        self._compiled(self.plan).save(path)

    def _runnable(self, plan: Plan) -> Plan:
        """The plan, with any index into a fixed batch replaced by weights for the samples."""
        index = self._sample_index
        return plan if index is None else replace(plan, objective=index.objective)

    def _runner_of(self, source: Source) -> Runner:
        with self._compiling:
            if id(source) not in self._for_other_shapes:
                self._for_other_shapes[id(source)] = Runner(source, self.runtime, self.options)
            return self._for_other_shapes[id(source)]

    def _compiled(self, plan: Plan) -> Program:
        """The program for a variant of the plan, as for labels that are probabilities."""
        with self._compiling:
            program = next((program for known, program in self._programs if known == plan), None)
            if program is None:
                program = compile_plan(self.source, plan, self.runtime, self.options.max_memory)
                self._programs.append((plan, program))
        return program

    def _check_memory(self, inputs: feeds.Inputs) -> None:
        # The runs of a fixed batch are joined in memory.
        most = None if inputs.split else self.options.max_memory
        runs = -(-inputs.split.samples // inputs.split.size) if inputs.split else 1
        check_fits(
            self._footprint.bytes(inputs.sizes, inputs.arrays, most) * runs,
            f"this request of {self.source.name}",
            "Select fewer tensors (`--select`), reduce them (`--reduce mean`), "
            "split them into passes (`--max-memory 2GB`), or use smaller inputs.",
        )

    def _by_tensor(self, given: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f"{what} is a dict from tensor names to arrays, not {given!r:.80}.")
        return {self._request.tensor(key, what): value for key, value in (given or {}).items()}

    def _overridden(
        self, own: dict[str, Any], given: Mapping[str, Any] | None, what: str
    ) -> dict[str, Any]:
        new = self._by_tensor(given, what)
        if extra := new.keys() - own.keys():
            raise InputError(
                f"this tap was compiled without a {what} for {listing(map(repr, extra))}. "
                f"Name it in `model.tap({what}=...)`."
            )
        return own | new

    def _patch(self, item: tuple[str, Any]) -> Patch:
        name, given = item
        value = self.source.values[name]
        if not facts.is_tensor(value):
            raise InputError(f"{name!r} is not a plain tensor, so it cannot be patched.")
        if isinstance(given, ZeroChannels):
            return Patch(name, "channels")
        sizes, shape = feeds.as_array(given, f"the patch of {name!r}").shape, facts.shape_of(value)
        # A size of 1 on a dynamic axis may stand for any number of samples.
        whole = shape is not None and len(sizes) == len(shape)
        whole = whole and all(a != 1 or b == 1 for a, b in zip(sizes, shape or (), strict=True))
        return Patch(name, "whole" if whole else "broadcast")

    def _result(self, fetched: Fetched, notes: list[str]) -> Result:
        def public(items: Mapping[str, Any], order: Mapping[str, str]) -> dict[str, Any]:
            found: dict[str, Any] = {}
            for name, shown in order.items():
                if name in items:
                    found[shown] = _merge_branches(found.get(shown), items[name])
            return found

        values, grads = self.public_names
        sent_back = {
            key: fetched.edges[e] for key, e in self._request.edges.items() if e in fetched.edges
        }
        return Result(
            public(fetched.values, values),
            public(fetched.grads | fetched.weight_grads, grads),
            fetched.outputs,
            notes=notes + fetched.notes,
            loss=fetched.loss,
            context=self.context,
            sent_back=sent_back,
        )

    @functools.cached_property
    def public_names(self) -> tuple[dict[str, str], dict[str, str]]:
        """The public name of each value and each gradient, in forward order."""
        outline = self.source.outline
        weights: dict[str | None, list[str]] = {}
        for weight in outline.parameters.values():
            weights.setdefault(weight.readers[0], []).append(weight.name)
        held = {weight.name for weight in outline.parameters.values()}
        names: dict[str, str] = {}
        for value in topology.all_values(outline.graph):
            node = value.producer()
            names.update(
                (name, name) for name in weights.get(None if node is None else node.name, ())
            )
            if value.name not in held:
                names[topology.name_of(value)] = public_name(value)
        wanted = {*self.plan.grads, *self.plan.weight_grads}
        return (
            {name: names[name] for name in self.plan.values},
            {name: shown for name, shown in names.items() if name in wanted},
        )

    @functools.cached_property
    def context(self) -> Context:
        """The layers and weights that every result of this tap refers to."""
        outline, request = self.source.outline, self._request
        selected = set(self.public_names[0].values())
        nodes = {info.producer for name, info in outline.tensors.items() if name in selected}
        for layer in outline.layers.values():
            if layer.outputs and selected.issuperset(layer.outputs) and request.chose(layer.path):
                nodes.update(layer.nodes)
        selected.update(self.plan.weight_grads)
        weights = [
            p for p in outline.parameters.values() if p.name in selected or nodes & set(p.readers)
        ]
        by_path = {p.path: [p.name] for p in outline.parameters.values()}
        index = replace(request.index, tables=[*request.index.tables, by_path])
        return Context(
            outline.layers,
            outline.tensors,
            Collection({weight.path: weight.numpy for weight in weights}, request.weights.tables),
            index,
            self.plan.reduce,
            self.source.files,
            fused=outline.fused,
        )


def _with_own_arrays(options: TapOptions) -> TapOptions:
    """The options with copies of their patches and cotangents, which the caller may change."""

    def copy(name: str, given: Any) -> Any:
        if isinstance(given, ZeroChannels):
            return ZeroChannels(copy(name, given.channels))
        return np.array(feeds.as_array(given, f"the array for {name!r}"))

    def copies(given: Any) -> Any:
        return {k: copy(k, x) for k, x in given.items()} if isinstance(given, Mapping) else given

    return replace(options, grad=copies(options.grad), patch=copies(options.patch))


def _merge_branches(a: Any, b: Any) -> Any:
    """Join the values that opposite branches have under one name. In a loop, both can occur."""
    if a is None or b is None:
        return b if a is None else a
    items = [_merge_branches(x, y) for x, y in zip(a, b, strict=True)]
    alike = all(isinstance(x, np.ndarray) and x.shape == items[0].shape for x in items)
    return np.stack(items) if alike else items
