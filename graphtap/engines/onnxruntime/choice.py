"""Chooses the program for a plan, by the way of pooling that is fastest for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from graphtap.compiler.program import Program
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.program import OnnxProgram
from graphtap.engines.onnxruntime.providers import CPU, providers
from graphtap.engines.onnxruntime.staged import NoStagesError, StagedProgram
from graphtap.formats.source import Source
from graphtap.graph.rewrites.reduce import PoolingMode
from graphtap.graph.rewrites.reductions import REDUCTIONS
from graphtap.graph.shapes.footprint import nominal_bytes
from graphtap.plan import Plan

# Another way pays if the tensors that are slow to reduce plainly are this share of all bytes.
_LEAST_SHARE = 1 / 8


def compile_program(source: Source, plan: Plan, runtime: Runtime) -> Program:
    is_plain_cpu = providers(runtime)[0].name == CPU and not runtime.rounds_halves
    mode = _pooling_mode(source, plan, runtime) if is_plain_cpu else PoolingMode.PLAIN
    if mode is PoolingMode.ARRAYS:
        with contextlib.suppress(NoStagesError):
            return StagedProgram(source, plan, runtime)
        mode = PoolingMode.PLAIN
    return OnnxProgram(source, plan, runtime, mode)


def _pooling_mode(source: Source, plan: Plan, runtime: Runtime) -> PoolingMode:
    graph, values = source.standard.graph, source.values
    chosen = {name: plan.reduction_of(name) for name in plan.values if values[name].graph is graph}

    def is_masked(name: str) -> bool:
        return bool(source.axes.padding.masks_of(values[name]))

    def is_masked_mean(name: str, how: str | None) -> bool:
        # Products run faster than NumPy, but take longer to compile than one run saves.
        return how == "mean" and not runtime.summarises and is_masked(name)

    def needs_arrays(name: str, how: str | None) -> bool:
        if how not in REDUCTIONS or REDUCTIONS[how].on_arrays is None:
            return how is None and runtime.summarises
        # One masked pass over the values alone costs as much in the graph, and less memory.
        is_slow = how == "stats" or (bool(plan.grads) and is_masked(name))
        return is_slow and not is_masked_mean(name, how)

    def are_many(test: Callable[[str, str | None], bool]) -> bool:
        slow = sum(nominal_bytes(values[name]) for name, how in chosen.items() if test(name, how))
        every = (value for node in graph for value in node.outputs)
        return slow > 0 and slow >= _LEAST_SHARE * sum(map(nominal_bytes, every))

    if are_many(needs_arrays):
        return PoolingMode.ARRAYS
    return PoolingMode.PRODUCTS if are_many(is_masked_mean) else PoolingMode.PLAIN
