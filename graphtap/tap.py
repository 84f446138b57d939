"""A model compiled to give chosen tensors."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphtap.compiler.program import Feeds, Fetched, Program
from graphtap.compiler.request import Request
from graphtap.engines import Runtime, compile_plan
from graphtap.errors import InputError, listing
from graphtap.formats.files import check_writable
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.layers.selection import Patterns
from graphtap.graph.names import public_name
from graphtap.graph.shapes.footprint import Footprint
from graphtap.inputs import feeds, targets
from graphtap.plan import Patch, Plan, ZeroChannels
from graphtap.results import Collection, Context, Result
from graphtap.runs.fixed_batch import FixedBatch
from graphtap.support.memory import check_fits

if TYPE_CHECKING:
    from graphtap.runs.store.reading import Run


class Tap:
    """Call it on one batch to get a `Result`. `Model.tap` makes one."""

    def __init__(
        self,
        source: Source,
        runtime: Runtime,
        select: Patterns | None,
        *,
        grad: Any,
        grad_parameters: Patterns | None,
        reduce: str | None,
        channel_axis: int | None,
        patch: Mapping[str, Any] | None,
        outputs: bool,
    ) -> None:
        self._source, self._runtime = source, runtime
        self._on = functools.partial(
            Tap,
            runtime=runtime,
            select=select,
            grad=grad,
            grad_parameters=grad_parameters,
            reduce=reduce,
            channel_axis=channel_axis,
            patch=patch,
            outputs=outputs,
        )
        self._compiling = threading.Lock()
        self._refitted: dict[int, Tap] = {}
        self._request = Request(source)
        plan = self._request.plan(select, grad, grad_parameters, reduce, channel_axis, outputs)
        self._cotangents = self._by_tensor(grad if isinstance(grad, Mapping) else None, "grad")
        self._patches = self._by_tensor(patch, "patch")
        self._plan = replace(plan, patches=tuple(map(self._patch, self._patches.items())))
        self._footprint = Footprint(source.standard.graph, source.values, plan)
        self._programs: list[tuple[Plan, Program]] = []
        self._check_memory(feeds.Inputs())
        self._program = self._compiled(self._plan)

    def __repr__(self) -> str:
        plan = self._plan
        grads = len(plan.grads) + len(plan.weight_grads)
        return f"Tap({self._source.name!r}, {len(plan.values)} values, {grads} gradients)"

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs that a call must give. Pruning may have made the model's others needless."""
        return tuple(self._program.inputs)

    @property
    def symbol(self) -> Any:
        """The rewritten MXNet Symbol, on the `mxnet` engine."""
        if not hasattr(self._program, "symbol"):
            raise InputError("only a tap on the engine 'mxnet' has a symbol.")
        return self._program.symbol

    def __call__(
        self,
        inputs: Any = None,
        *,
        labels: Any = None,
        grad: Mapping[str, Any] | None = None,
        patch: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
    ) -> Result:
        """Run one batch: an array, or a dict by input name.

        `grad` and `patch` bring new values for the tap's cotangents and patches, for this call.
        With `keep_on_device`, tensors stay where they were computed, to be taken through DLPack.
        """
        if keep_on_device and self._runtime.engine != "onnxruntime":
            raise InputError("keep_on_device needs the engine 'onnxruntime'.")
        return self._call(inputs, labels, grad, patch, keep_on_device=keep_on_device)

    def run(
        self,
        data: Any,
        *,
        out: str | os.PathLike[str] | None = None,
        callbacks: Any = (),
        scheduler: Any = None,
        workers: int | None = None,
        shard: str | tuple[int, int] | None = None,
        dtype: Any = None,
        skip_bad: bool = False,
        overwrite: bool = False,
    ) -> Run | None:
        """Run a whole data set: a `gt.dataset`, or anything that it takes.

        `out` is the folder of a store, which is returned, and which the same call resumes. `dtype`
        narrows what it keeps. Each of the `callbacks` sees every batch. `scheduler` is a Dask
        client or address, `workers` the size of a local cluster, and `shard` one job, as in "3/16".
        """
        from graphtap.runs import loop

        options = loop.Options(
            out, callbacks, scheduler, workers, shard, dtype, skip_bad, overwrite
        )
        return loop.run(self, data, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rewritten graph, as plain ONNX."""
        check_writable(Path(path), self._source.files)
        self._program.save(Path(path))

    def _call(
        self,
        given: Any,
        labels: Any = None,
        grad: Mapping[str, Any] | None = None,
        patch: Mapping[str, Any] | None = None,
        any_batch: bool = False,
        keep_on_device: bool = False,
    ) -> Result:
        source = self._source
        if (other := source.refit(given)) is not None:
            with self._compiling:
                if id(other) not in self._refitted:
                    self._refitted[id(other)] = self._on(other)
            return self._refitted[id(other)]._call(
                given, labels, grad, patch, any_batch, keep_on_device
            )
        named = feeds.by_name(source, given, self._program.inputs)
        patches = self._renewed(self._patches, patch, "patch")
        patches |= {name: value for name, value in named.items() if name in source.defaults}
        plan = replace(self._plan, patches=tuple(map(self._patch, patches.items())))
        program = self._compiled(plan)
        inputs = feeds.fit_inputs(source, named, program.inputs, any_batch)
        run = Feeds(inputs.arrays, keep_on_device=keep_on_device)
        run.labels, soft = targets.fit_labels(source, plan.objective, labels, inputs)
        for name, value in self._renewed(self._cotangents, grad, "grad").items():
            run.cotangents[name] = targets.fit_like(source, name, value, inputs, "cotangent")
        for name, value in patches.items():
            run.patches[name] = targets.fit_patch(source, name, value, inputs, plan.channel_axis)
        self._check_memory(inputs)
        program = self._compiled(replace(plan, soft_labels=soft, trust_names=inputs.names_agree))
        notes = [note for note in source.notes if note not in source.guesses]
        notes += [*self._request.notes, *inputs.notes, *program.notes]
        if not inputs.misfits:
            return self._result(program(run), notes)
        if keep_on_device:
            raise InputError(
                f"{source.name} takes a fixed batch, and several runs are joined on the host. "
                "Give a batch of that size, or leave out keep_on_device."
            )
        fetched, more = FixedBatch(source, plan, inputs).run(program, run)
        return self._result(fetched, notes + more)

    def _compiled(self, plan: Plan) -> Program:
        """A call can need a variant of the plan, as for labels that are probabilities."""
        with self._compiling:
            program = next((program for known, program in self._programs if known == plan), None)
            if program is None:
                program = compile_plan(self._source, plan, self._runtime)
                self._programs.append((plan, program))
        return program

    def _check_memory(self, inputs: feeds.Inputs) -> None:
        # The runs of a fixed batch are joined in memory.
        most = None if inputs.misfits else self._runtime.max_memory
        check_fits(
            self._footprint.bytes(inputs.sizes, inputs.arrays, most)
            * FixedBatch.runs(self._source, inputs),
            f"this request of {self._source.name}",
            "Select fewer tensors (`--select`), reduce them (`--reduce mean`), "
            "split them into passes (`--max-memory 2GB`), or use smaller inputs.",
        )

    def _by_tensor(self, given: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f"{what} is a dict from tensor names to arrays, not {given!r:.80}.")
        return {self._request.tensor(key, what): value for key, value in (given or {}).items()}

    def _renewed(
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
        value = self._source.values[name]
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
                    found[shown] = _either(found.get(shown), items[name])
            return found

        values, grads = self._order
        sent_back = {
            key: fetched.edges[e] for key, e in self._request.edges.items() if e in fetched.edges
        }
        return Result(
            public(fetched.values, values),
            public(fetched.grads | fetched.weight_grads, grads),
            fetched.outputs,
            notes=notes + fetched.notes,
            loss=fetched.loss,
            context=self._context,
            sent_back=sent_back,
        )

    @functools.cached_property
    def _order(self) -> tuple[dict[str, str], dict[str, str]]:
        """The public name of each value and each gradient, in forward order."""
        outline = self._source.outline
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
        wanted = {*self._plan.grads, *self._plan.weight_grads}
        return (
            {name: names[name] for name in self._plan.values},
            {name: shown for name, shown in names.items() if name in wanted},
        )

    @functools.cached_property
    def _context(self) -> Context:
        outline, request = self._source.outline, self._request
        selected = set(self._order[0].values())
        nodes = {info.producer for name, info in outline.tensors.items() if name in selected}
        for layer in outline.layers.values():
            if layer.outputs and selected.issuperset(layer.outputs) and request.chose(layer.path):
                nodes.update(layer.nodes)
        selected.update(self._plan.weight_grads)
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
            self._plan.reduce,
            self._source.files,
            fused=outline.fused,
        )


def _either(a: Any, b: Any) -> Any:
    """Join the values that opposite branches have under one name. In a loop, both can occur."""
    if a is None or b is None:
        return b if a is None else a
    items = [_either(x, y) for x, y in zip(a, b, strict=True)]
    alike = all(isinstance(x, np.ndarray) and x.shape == items[0].shape for x in items)
    return np.stack(items) if alike else items
