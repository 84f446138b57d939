"""A plan compiled for MXNet's executor."""

from __future__ import annotations

import functools
import operator
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.engines import Runtime
from graphtap.engines.mxnet.executor import Executor
from graphtap.engines.mxnet.rewrite import SymbolRewrite
from graphtap.engines.mxnet.sidecars import ObjectiveGraph, ReductionGraph
from graphtap.errors import InputError
from graphtap.formats.files import atomic
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.plan import Edge, Patch, Plan

__all__ = ["MXNetProgram"]


class MXNetProgram:
    """Runs the rewritten symbol on MXNet, and the objective and reductions on ONNX Runtime."""

    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        if source.native is None:
            raise InputError(f"{source.name} is no MXNet model, so it runs on 'onnxruntime' only.")
        if runtime.provider is not None or runtime.custom_ops or runtime.device == "webgpu":
            raise InputError("WebGPU, providers and custom operator libraries are ONNX Runtime's.")
        self._source, self._plan = source, plan
        self._objective = ObjectiveGraph(source, plan) if plan.objective else None
        self._reduction = ReductionGraph(source, plan) if plan.reduce else None
        helpers = [part for part in (self._objective, self._reduction) if part is not None]
        shown = [*plan.outputs, *plan.values, *plan.grads, *plan.weight_grads]
        shown += [name for part in helpers for name in part.needs]
        seeds = self._objective.seeds if self._objective else []
        floats = {
            name: value.dtype.numpy().name
            for name, value in source.values.items()
            if value.dtype is not None and facts.is_float(value)
        }
        self._rewrite = SymbolRewrite(source.native.symbol, plan, shown, seeds, floats)
        self._executor = Executor(self._rewrite, source, runtime)
        self.symbol = self._executor.symbol
        self.inputs = self._executor.inputs
        self.notes = [note for part in helpers for note in part.notes]

    def __call__(self, feeds: Feeds) -> Fetched:
        plan, fetched, tapped = self._plan, Fetched(), dict[str, Array]()
        whole = {p.tensor: feeds.patches[p.tensor] for p in plan.patches if p.mode == "whole"}
        partial = {
            patch.tensor: functools.partial(self._patch, patch, feeds.patches[patch.tensor])
            for patch in plan.patches
            if patch.mode != "whole"
        }
        with self._executor.lock:
            values = self._executor.forward(feeds.inputs, whole, partial)
            if self._objective is not None:
                seeds, fetched.loss = self._objective(values, feeds)
                tapped = self._executor.backward(seeds)

        def gradient(name: str, taps: list[str]) -> Array:
            parts = [tapped[tap] for tap in taps if tap in tapped]
            return functools.reduce(operator.add, parts) if parts else np.zeros_like(values[name])

        taps = self._rewrite.taps
        fetched.outputs = {name: values[name] for name in plan.outputs}
        fetched.values = {name: values[name] for name in plan.values}
        fetched.grads = {name: gradient(name, taps(name)) for name in plan.grads}
        fetched.weight_grads = {name: gradient(name, taps(name)) for name in plan.weight_grads}
        fetched.edges = {edge: self._edge(edge, fetched, gradient) for edge in plan.edges}
        return self._reduction(values, fetched) if self._reduction else fetched

    def _edge(self, edge: Edge, fetched: Fetched, gradient: Any) -> Any:
        if self._rewrite.is_whole(edge):
            return fetched.grads[edge.tensor]
        return gradient(edge.tensor, self._rewrite.taps(edge.tensor, edge.readers))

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
            with atomic(path) as partial:
                partial.write_text(self.symbol.tojson(), "utf-8")
        else:
            from graphtap.compiler.rewrite import rewrite

            rewrite(self._source, self._plan).save(path)
