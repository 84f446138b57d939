"""A plan compiled for MXNet's executor."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.engines import Runtime
from graphtap.engines.mxnet.backward import BackwardPass
from graphtap.engines.mxnet.division import Division, result_of
from graphtap.engines.mxnet.executor import Executor
from graphtap.engines.mxnet.rewrite import SymbolRewrite
from graphtap.engines.mxnet.sidecars import ReductionGraph, ValueGraph
from graphtap.errors import InputError
from graphtap.formats.files import atomic
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.derivative_nodes import Derivative
from graphtap.graph.facts import Array
from graphtap.graph.topology import name_of
from graphtap.plan import PATCHED, Cotangents, Patch, Plan
from graphtap.support.forks import ForkSafeLock

__all__ = ["MXNetProgram"]


class _Expressions:
    """Computes those of the tensors `names` that are expressions, and `needs` the others."""

    def __init__(self, division: Division, names: Iterable[str]) -> None:
        wanted = dict.fromkeys(names)
        self.computed = [name for name in wanted if name not in division.given]
        self._graph = ValueGraph(division, self.computed) if self.computed else None
        self.needs = [*wanted, *(self._graph.needs if self._graph else ())]

    def __call__(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return self._graph(values) if self._graph else {}


class _Derivatives:
    """Computes the gradients, or the Jacobians, that expressions take of one tensor."""

    def __init__(self, division: Division, plan: Plan, group: Sequence[Derivative]) -> None:
        self._y, self._is_jacobian = name_of(group[0].y), group[0].is_jacobian
        self._sources = {result_of(derivative): name_of(derivative.x) for derivative in group}
        grads = tuple(dict.fromkeys(self._sources.values()))
        own = Plan(objective=Cotangents((self._y,)), grads=grads, patches=plan.patches)
        self.backward = BackwardPass(division, own)
        self._operands = _Expressions(division, [self._y, *grads])
        self.needs = [*self._operands.needs, *self.backward.needs]

    def __call__(self, executor: Executor, given: Mapping[str, Array]) -> dict[str, Array]:
        values = {**given, **self._operands(given)}
        y = values[self._y]

        def gradients(cotangent: Array) -> dict[str, Array]:
            return self.backward(executor, values, {self._y: cotangent}).grads

        if not self._is_jacobian:
            grads = gradients(np.ones_like(y))
            return {name: grads[x] for name, x in self._sources.items()}
        sources = self._sources.items()
        found = {name: np.empty(y.shape + values[x].shape, values[x].dtype) for name, x in sources}
        for position in np.ndindex(y.shape):
            cotangent = np.zeros_like(y)
            cotangent[position] = 1
            grads = gradients(cotangent)
            for name, x in sources:
                found[name][position] = grads[x]
        return found


class MXNetProgram:
    """Runs the rewritten symbol on MXNet, and all that a plan adds to it on ONNX Runtime."""

    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        if source.native is None:
            raise InputError(f"{source.name} is no MXNet model, so it runs on 'onnxruntime' only.")
        if runtime.provider is not None or runtime.custom_ops or runtime.device == "webgpu":
            raise InputError("WebGPU, providers and custom operator libraries are ONNX Runtime's.")
        self._source, self._plan, self._runtime = source, plan, runtime
        self._running, self._weights = ForkSafeLock(), dict[str, Any]()
        division = Division(source, plan, runtime)
        self._patches = [
            _Expressions(division, (PATCHED + name for name in level))
            for level in division.patch_levels
        ]
        groups: dict[tuple[str, bool], list[Derivative]] = {}
        for each in division.derivatives:
            groups.setdefault((name_of(each.y), each.is_jacobian), []).append(each)
        derivatives = [_Derivatives(division, plan, group) for group in groups.values()]
        self._derivatives = [(each, self._executor_for(each.backward)) for each in derivatives]
        self._selected = _Expressions(division, [*plan.outputs, *plan.values])
        self._backward = BackwardPass(division, plan) if plan.objective else None
        self._reduction = ReductionGraph(division, plan) if plan.reduce else None

        last = [part for part in (self._backward, self._reduction) if part is not None]
        parts: list[Any] = [self._selected, *last, *self._patches, *derivatives]
        needs = dict.fromkeys(name for part in parts for name in part.needs)
        shown = [name for name in needs if name in division.native]
        self._executor = self._executor_for(self._backward, shown)
        self.symbol = self._executor.symbol
        self.inputs = [*self._executor.inputs, *(n for n in source.placeholders if n in needs)]
        noting: list[Any] = [*(each.backward for each in derivatives), *last]
        self.notes = list(dict.fromkeys(note for part in noting for note in part.notes))

    def _executor_for(self, backward: BackwardPass | None, shown: Sequence[str] = ()) -> Executor:
        source = self._source
        floats = {
            name: value.dtype.numpy().name
            for name, value in source.values.items()
            if value.dtype is not None and facts.is_float(value)
        }
        plan, seeds = (backward.native_plan, backward.seeds) if backward else (self._plan, [])
        rewrite = SymbolRewrite(source.native.symbol, plan, shown, seeds, floats)
        return Executor(rewrite, source, self._runtime, self._weights)

    def __call__(self, feeds: Feeds) -> Fetched:
        plan, fetched = self._plan, Fetched()
        whole = {p.tensor: feeds.patches[p.tensor] for p in plan.patches if p.mode == "whole"}
        partial = {
            patch.tensor: functools.partial(self._patch, patch, feeds.patches[patch.tensor])
            for patch in plan.patches
            if patch.mode not in ("whole", "expression")
        }
        computed: dict[str, Array] = {}

        def forward(executor: Executor) -> dict[str, Array]:
            return feeds.inputs | executor.forward(feeds.inputs, whole, partial, computed)

        with self._running:
            # Each pass gives the tensors that the next level of patch functions reads.
            for level in self._patches:
                found = level(forward(self._executor))
                computed.update({name.removeprefix(PATCHED): x for name, x in found.items()})
            values = forward(self._executor)
            for derivatives, executor in self._derivatives:
                forward(executor)
                values |= derivatives(executor, values)
            values |= self._selected(values)
            if self._backward is not None:
                fetched = self._backward(self._executor, values, feeds.cotangents, feeds.labels)
        # A placeholder is the caller's own array.
        values |= {n: np.array(values[n]) for n in self._source.placeholders if n in plan.values}
        fetched.outputs = {name: values[name] for name in plan.outputs}
        fetched.values = {name: values[name] for name in plan.values}
        return self._reduction(values, fetched) if self._reduction else fetched

    def _patch(self, patch: Patch, given: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """A mask of the elements that a patch keeps, and the values that replace the others."""
        if patch.mode == "broadcast":
            return np.zeros(shape, bool), np.broadcast_to(given, shape)
        value, axis = self._source.values[patch.tensor], self._plan.channel_axis
        if axis is None:
            if not facts.rank_of(value):
                raise InputError(f"{patch.tensor!r} has no channel axis that is known.")
            axis = self._source.axes.channel_or_usual(value, len(shape))
        keep = np.ones(shape, bool)
        np.moveaxis(keep, axis, 0)[given] = False
        return keep, np.zeros(shape, np.float32)

    def save(self, path: Path) -> None:
        """Write the rewritten symbol to a `.json` path, or the same plan as ONNX to any other."""
        if path.suffix.lower() == ".json":
            if self._patches or self._derivatives or self._selected.computed:
                raise InputError("a symbol cannot hold this tap's expressions. Save it as `.onnx`.")
            with atomic(path) as partial:
                partial.write_text(self.symbol.tojson(), "utf-8")
        else:
            from graphtap.compiler.rewrite import rewrite

            rewrite(self._source, self._plan).save(path)
