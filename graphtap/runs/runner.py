"""Runs one batch through a tap: validates the feeds, runs the program, and names the results."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.compiler.expressions.calls import CallNode
from graphtap.compiler.expressions.expression import Arithmetic
from graphtap.compiler.expressions.mixing import mixing_expression
from graphtap.compiler.options import TapOptions
from graphtap.compiler.program import Feeds, Program
from graphtap.compiler.request import request_for
from graphtap.compiler.selectors import branch_of
from graphtap.datasets.fingerprints import of_graph
from graphtap.engines import Runtime, compile_plan
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.derivative_nodes import derivatives_in
from graphtap.graph.rewrites.branches import switch_of
from graphtap.graph.shapes.footprint import Footprint, bytes_of
from graphtap.graph.topology import name_of
from graphtap.inputs import feeds, targets
from graphtap.inputs.sample_axis import sample_count
from graphtap.plan import Patch, Plan, ZeroChannels
from graphtap.results import Result
from graphtap.runs.fixed_batch import FixedBatch, SampleIndex
from graphtap.runs.program_cache import ProgramCache, Programs
from graphtap.runs.result_names import ResultNames
from graphtap.support.forks import ForkSafeLock
from graphtap.support.memory import check_fits
from graphtap.support.notes import NoteKind, without_kind


class Runner:
    """The implementation of a `Tap`, and the interface that data-set runs and analyses use."""

    def __init__(
        self,
        source: Source,
        runtime: Runtime,
        options: TapOptions,
        is_twin: bool = False,
        cache: ProgramCache | None = None,
    ) -> None:
        """`is_twin` says that the options were written for another graph of the same model.

        `cache` holds earlier programs for `source`.
        """
        if options.per_sample:
            runtime.require("runs_onnx", "per_sample")
        self._request = request = request_for(source, options)
        if not is_twin:
            _check_one_model(
                source.loaded or source, [*request.expressions.given, *request.expressions.trees]
            )
        # The model as it was loaded, and the same with this tap's expressions.
        self.loaded, self.source = source.loaded or source, request.source
        self.runtime, self.options = runtime, _with_own_arrays(request.options)
        self.names = ResultNames(request)
        self._compiling = ForkSafeLock()
        self._twins: dict[int, Runner] = {}
        grad, patches = self.options.grad, self._by_tensor(self.options.patch, "patch")
        # The arrays that a call uses unless it brings its own, by tensor name.
        self.cotangents = self._by_tensor(grad if isinstance(grad, Mapping) else None, "grad")
        self.patches = {n: x for n, x in patches.items() if n not in request.expressions.patches}
        self.plan = plan = self._with_patches(self.patches)
        self._footprint = Footprint(self.source.standard.graph, self.source.values, plan)
        self._sample_index = SampleIndex.of(self.source, plan.objective)
        # A tap must not keep the model's other programs alive.
        self._cache = None if cache is None else weakref.ref(cache)
        self._programs = Programs() if cache is None else cache.programs(request, runtime)
        self._check_memory(feeds.Inputs())
        self.program = self._compiled(self._runnable(self.plan))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs that the plan needs, and that a call must give."""
        bound = self.options.placeholders or ()
        return tuple(name for name in self.program.inputs if name not in bound)

    @property
    def expression_keys(self) -> list[str]:
        """A hash of each of the tap's expressions."""
        return [tree.key for tree in self._request.expressions.trees]

    @functools.cached_property
    def has_gradients(self) -> bool:
        return self.plan.objective is not None or bool(derivatives_in(self.source.standard.graph))

    def on(self, source: Source) -> Runner:
        """The same tap on another graph of this model. It is compiled once."""
        with self._compiling:
            if id(source) not in self._twins:
                options = replace(self.options, placeholders=None)
                self._twins[id(source)] = Runner(source, self.runtime, options, is_twin=True)
            twin = self._twins[id(source)]
        bound = self.options.placeholders
        return twin.with_placeholders(bound) if bound else twin

    def with_placeholders(self, arrays: Mapping[str, Any]) -> Runner:
        """The same tap, with arrays for some placeholders that every call then gets."""
        if not isinstance(arrays, Mapping) or not arrays.keys() <= set(self.source.placeholders):
            known = listing(self.source.placeholders) or "none"
            raise InputError(
                f"`placeholders` is a dict of arrays for this tap's, which are: {known}."
            )
        bound = copy.copy(self)
        bound.options = _with_own_arrays(replace(self.options, placeholders=arrays))
        return bound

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
        state: Collection[str] | None = None,
        is_later_step: bool = False,
        summarise: Callable[[str, Any], Any] | None = None,
    ) -> Result:
        """Run one batch, as a call of the tap does.

        With `any_batch`, a fixed batch takes any number of samples. With `samples_first`, the
        labels are a data set's, and not yet laid out like the tensor that the loss reads. With
        `state`, the run is a step: it gives every output, and those named may stay on the device.
        With `is_later_step`, the first step's check of the names and estimate of the memory stand.
        `Feeds` describes `summarise`.
        """
        if keep_on_device:
            self.runtime.require("keeps_on_device", "keep_on_device")
        source = self.source
        if self.options.placeholders:
            given = feeds.by_name(source, given, self.inputs) | dict(self.options.placeholders)
        if self._switch is not None:
            given = feeds.filled_in(self.loaded, feeds.by_name(source, given, self.inputs))
        if (other := self._other_graph(given)) is not None:
            return self.on(other).run(
                given,
                labels,
                grad=grad,
                patch=patch,
                any_batch=any_batch,
                samples_first=samples_first,
                keep_on_device=keep_on_device,
                state=state,
                is_later_step=is_later_step,
            )
        named = given if is_later_step else feeds.by_name(source, given, self.program.inputs)
        patches = self._overridden(self.patches, patch, "patch")
        patches |= {name: value for name, value in named.items() if name in source.defaults}
        plan = self._runnable(self._with_patches(patches))
        if state is not None and not plan.outputs:
            plan = replace(plan, outputs=tuple(map(name_of, source.model.graph.outputs)))
        program = self._compiled(plan)
        inputs = feeds.fit_inputs(source, named, program.inputs, any_batch)
        if patches:
            arrays = [(n, a) for n, a in patches.items() if not isinstance(a, ZeroChannels)]
            targets.count_samples(source, inputs, [*named.items(), *arrays], any_batch)
        run = Feeds(inputs.arrays, keep_on_device=keep_on_device)
        if state and inputs.split is None:
            run.kept_outputs = state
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
        if not is_later_step:
            self._check_memory(inputs)
        program = self._compiled(replace(plan, soft_labels=soft, trust_names=inputs.names_agree))
        notes = without_kind(source.notes, NoteKind.ASSUMED_SHAPE)
        notes += [*self._request.notes, *inputs.notes, *program.notes]
        if inputs.split is None:
            run.summarise, run.sizes = summarise, inputs.sizes
            return self.names.result(program(run), notes)
        if keep_on_device:
            raise InputError(
                f"{source.name} takes a fixed batch, and several runs are joined on the host. "
                "Give a batch of that size, or leave out keep_on_device."
            )
        if self._mixing is not None:
            raise InputError(
                f"`{self._mixing}` may combine the samples of a batch, and {source.name} takes "
                f"{inputs.split.size} at a time, not {inputs.split.samples}. Give batches of that "
                "size, or keep the axis of samples in the expression."
            )
        fetched, more = FixedBatch(source, plan, inputs).run(program, run)
        return self.names.result(fetched, notes + more)

    def save(self, path: Path) -> None:
        """Write the rewritten graph. It runs one batch, so it takes the objective as given."""
        self._compiled(self.plan).save(path)

    @functools.cached_property
    def _mixing(self) -> str | None:
        return None if self.source is self.loaded else mixing_expression(self.source)

    def _with_patches(self, arrays: Mapping[str, Any]) -> Plan:
        plan = self._request.plan
        return replace(plan, patches=(*plan.patches, *map(self._patch, arrays.items())))

    def _runnable(self, plan: Plan) -> Plan:
        """The plan, with any index into a fixed batch replaced by weights for the samples."""
        index = self._sample_index
        return plan if index is None else replace(plan, objective=index.objective)

    @functools.cached_property
    def _switch(self) -> str | None:
        """The flag of a merged decoder, if this tap runs just one of its branches."""
        flag = None if self.source.branch is None else switch_of(self.loaded.standard.graph)
        return None if flag is None else flag.name

    def _other_graph(self, given: Any) -> Source | None:
        """The graph that these inputs need, if it is not this tap's own."""
        if self._switch is not None and given.get(self._switch) is not None:
            flag = bool(feeds.as_array(given[self._switch], self._switch).all())
            return None if flag == self.source.branch else branch_of(self.loaded, flag)
        fitted = self.loaded.fitted_to(given)
        return None if fitted is self.loaded else fitted

    def _compiled(self, plan: Plan) -> Program:
        """The program for a variant of the plan, as for labels that are probabilities."""
        compiled = self._programs.compiled
        with self._programs.lock:
            program = next((program for known, program in compiled if known == plan), None)
            if program is None:
                program = compile_plan(self.source, plan, self.runtime, self.options.max_memory)
                compiled.append((plan, program))
        return program

    def _check_memory(self, inputs: feeds.Inputs) -> None:
        # The runs of a fixed batch are joined in memory.
        most = None if inputs.split else self.options.max_memory
        runs = -(-inputs.split.samples // inputs.split.size) if inputs.split else 1
        needed = self._footprint.bytes(inputs.sizes, inputs.arrays, most) * runs
        if self.plan.per_sample:
            graph, values = self.source.standard.graph, self.source.values
            row = sum(bytes_of(values[name], graph, {}) or 0 for name in self.plan.weight_grads)
            rows = row * sample_count(self.source, inputs.arrays)
            needed = max(needed, min(rows, most or rows))
        if self._cache and (cache := self._cache()):
            cache.note_run(self._programs, self._footprint.total(inputs.sizes))
        check_fits(
            needed,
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
        if callable(given) or isinstance(given, Arithmetic):
            raise InputError(
                "a function or an expression is compiled with the tap, and cannot come with a "
                "call. Let it read a `gt.placeholder`."
            )
        if isinstance(given, ZeroChannels):
            return Patch(name, "channels")
        sizes, shape = feeds.as_array(given, f"the patch of {name!r}").shape, facts.shape_of(value)
        # A size of 1 on a dynamic axis may stand for any number of samples.
        whole = shape is not None and len(sizes) == len(shape)
        whole = whole and all(a != 1 or b == 1 for a, b in zip(sizes, shape or (), strict=True))
        return Patch(name, "whole" if whole else "broadcast")


def _with_own_arrays(options: TapOptions) -> TapOptions:
    """The options with copies of their arrays, which the caller may change."""

    def own(name: str, given: Any) -> Any:
        if isinstance(given, Arithmetic):
            return given
        if isinstance(given, ZeroChannels):
            return ZeroChannels(own(name, given.channels))
        return np.array(feeds.as_array(given, f"the array for {name!r}"))

    def copies(given: Any) -> Any:
        return {k: own(k, x) for k, x in given.items()} if isinstance(given, Mapping) else given

    return replace(
        options,
        grad=copies(options.grad),
        patch=copies(options.patch),
        placeholders=copies(options.placeholders),
    )


def _check_one_model(source: Source, trees: Iterable[CallNode]) -> None:
    """Refuse an expression of another model, whose names would be taken for this one's."""
    others = {
        id(other): other
        for tree in trees
        for other in tree.sources
        if (other.loaded or other) is not source
    }
    for other in others.values():
        if of_graph((other.loaded or other).model.graph) != of_graph(source.model.graph):
            raise InputError(
                f"an expression reads another model, {other.name}, and a tap runs one. Pass that "
                "model's values through a `gt.placeholder`."
            )
