"""A plan that runs on the CPU in stages, with the tensors of each reduced before the next starts.

Reducing most of a model's tensors inside its graph takes tens of nodes for each, and many passes
over it. NumPy is faster, but to fetch every tensor first would take too much memory.
"""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.compiler.program import Feeds, Fetched
from graphtap.compiler.rewrite import RewrittenModel, rewrite
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import versions
from graphtap.engines.onnxruntime.output_buffers import output_buffers
from graphtap.engines.onnxruntime.program import OnnxProgram, is_optimised, program_notes
from graphtap.engines.onnxruntime.session import Session
from graphtap.errors import GraphtapError
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.operators import is_random
from graphtap.graph.rewrites.array_reductions import ArrayPooling
from graphtap.graph.rewrites.reduce import PoolingMode
from graphtap.graph.rewrites.stages import GraphStage, into_stages
from graphtap.graph.shapes.footprint import nominal_bytes
from graphtap.graph.topology import all_nodes, name_of
from graphtap.plan import Plan
from graphtap.support.forks import ForkSafeLock
from graphtap.support.memory import LARGEST_REUSED, paused_collector, reuse_large_blocks, trim_heap

# Short stages take less memory, but each has a session, with its threads. A backward pass
# may take as many again.
_LEAST_STAGE_BYTES, _MOST_STAGES = 2**24, 32
# For all the sessions together. Containers and clusters often allow only a few thousand.
_MOST_THREADS = 512
# A stage that gives less is worth neither a block of memory nor a thread.
_LARGE_STAGE_BYTES = 2**20


class NoStagesError(Exception):
    """The graph cannot be cut finely enough, or the runtime refuses a stage."""


@dataclass
class _AfterStage:
    """The tensors that a stage has made, and by name what is done before the next one starts."""

    made: list[str]
    kept: list[str] = field(default_factory=list)
    pooled: list[str] = field(default_factory=list)
    summarised: list[str] = field(default_factory=list)
    freed: list[str] = field(default_factory=list)


class StagedProgram:
    """A session for each stage. What needs the whole graph goes to an `OnnxProgram`."""

    @paused_collector()
    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        self._source, self._plan, self._runtime = source, plan, runtime
        self._rewritten = rewritten = rewrite(
            source, plan, pooling=PoolingMode.ARRAYS, optimised=is_optimised(source, runtime)
        )
        self.inputs, self.notes = rewritten.inputs, program_notes(source, rewritten, runtime)
        self._summarised = _summarised(rewritten, plan) if runtime.summarises else {}
        pooled = {name for pooling in rewritten.poolings.values() for name in pooling.reads}
        kept = {name for probe in rewritten.probes() for name in probe.outputs()}
        self._stages = _stages(rewritten, (pooled - kept) | self._summarised.keys())
        self._after = self._schedule(kept)
        self._lock = ForkSafeLock()
        try:
            self._open()
        except GraphtapError as cause:
            raise NoStagesError from cause

    def _open(self) -> None:
        def configure(options: Any) -> None:
            # Each session's arena would keep the memory that the next stage should use.
            options.enable_cpu_mem_arena = False
            # The idle threads of all the sessions would take the cores from the one that runs.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            if (self._runtime.threads or os.cpu_count() or 1) > most_threads:
                options.intra_op_num_threads = most_threads

        most_threads = max(_MOST_THREADS // len(self._stages), 1)
        reuse_large_blocks()
        name, optimise = self._source.name, is_optimised(self._source, self._runtime)
        self._sessions = [
            Session(stage.model, self._runtime, name, optimise, configure) for stage in self._stages
        ]
        self._process = os.getpid()

    @functools.cached_property
    def _whole(self) -> OnnxProgram:
        return OnnxProgram(self._source, self._plan, self._runtime)

    @property
    def placement(self) -> dict[str, str]:
        return self._whole.placement

    def save(self, path: Path) -> None:
        self._whole.save(path)

    def __call__(self, feeds: Feeds) -> Fetched:
        if feeds.keep_on_device:
            return self._whole(feeds)
        with self._lock:
            if self._process != os.getpid():
                # A forked child has none of its parent's threads.
                self._open()
        given = self._rewritten.feed(feeds)
        doubts = versions.check_feeds(self._rewritten.model.graph, given)
        try:
            results = self._run(given, feeds)
        except (GraphtapError, ValueError):
            # Its error names the user's inputs, and not a stage's.
            return self._whole(feeds)
        fetched = self._rewritten.read(results)
        if fetched.loss is not None:
            fetched.loss = np.asarray(fetched.loss)
        fetched.notes = [*(note for session in self._sessions for note in session.notes), *doubts]
        return fetched

    def _run(self, given: Mapping[str, Any], feeds: Feeds) -> dict[str, Any]:
        results: dict[str, Any] = {}
        # An input that is also a result is copied, since the caller may write into it again.
        kept, summarise = self._after[0].kept, feeds.summarise
        alive = {name: np.array(x) if name in kept else np.asarray(x) for name, x in given.items()}

        def reduce(after: _AfterStage, arrays: dict[str, Any]) -> None:
            # Both terms of a sum have the same gradient.
            first: dict[ArrayPooling, str] = {}
            for name in after.pooled:
                twin = first.setdefault(pooling := self._rewritten.poolings[name], name)
                results[name] = pooling(arrays) if twin == name else results[twin].copy()
            if summarise is not None:
                for name in after.summarised:
                    results[name] = summarise(self._summarised[name], arrays[name])
            arrays.clear()

        # One thread reduces while later stages run. More would mostly wait for the GIL.
        with ThreadPoolExecutor(1) as pool:
            pending: deque[Future[None]] = deque()
            for stage, session, after in zip(
                self._stages, self._sessions, self._after, strict=True
            ):
                alive |= _run_stage(stage, session, after, alive, feeds)
                results |= {name: alive[name] for name in after.kept}
                size = sum(getattr(alive[name], "nbytes", 0) for name in after.made)
                is_inline = self._runtime.threads == 1 or size < _LARGE_STAGE_BYTES
                # Stages that are slow to run alternate with those that are slow to reduce.
                while len(pending) > (0 if size > LARGEST_REUSED else 1):
                    pending.popleft().result()
                job = None if is_inline else _submitted(pool, reduce, after, dict(alive))
                if job is None:
                    reduce(after, dict(alive))
                else:
                    pending.append(job)
                for name in after.freed:
                    del alive[name]
                if size > LARGEST_REUSED:
                    # Its pages are new in any case, and the heap's gaps are large.
                    trim_heap()
            while pending:
                pending.popleft().result()
        return results

    def _schedule(self, kept: set[str]) -> list[_AfterStage]:
        steps = [_AfterStage(list(map(name_of, s.model.graph.outputs))) for s in self._stages]
        made = dict.fromkeys(map(name_of, self._rewritten.model.graph.inputs), 0)
        last: dict[str, int] = {}
        for place, (stage, step) in enumerate(zip(self._stages, steps, strict=True)):
            made |= dict.fromkeys(step.made, place)
            last |= dict.fromkeys([*step.made, *stage.reads.values()], place)
        for name, pooling in self._rewritten.poolings.items():
            place = max(made[read] for read in pooling.reads)
            steps[place].pooled.append(name)
            last |= {read: max(last.get(read, 0), place) for read in pooling.reads}
        for name in self._summarised:
            steps[made[name]].summarised.append(name)
        for name in kept.intersection(made):
            steps[made[name]].kept.append(name)
        for name, place in last.items():
            steps[place].freed.append(name)
        return steps


def _submitted(pool: Executor, function: Callable[..., None], *given: Any) -> Future[None] | None:
    """None if the pool takes no work, as once the main thread has ended while others go on."""
    try:
        return pool.submit(function, *given)
    except RuntimeError:
        return None


def _run_stage(
    stage: GraphStage, session: Session, after: _AfterStage, alive: Mapping[str, Any], feeds: Feeds
) -> dict[str, Any]:
    kept = {*after.kept}.difference(after.summarised if feeds.summarise else ())
    # One block for what is freed together keeps the heap from fragmenting.
    passing = {*after.freed} - kept
    outputs = [value for value in stage.model.graph.outputs if value.name in passing]
    buffers = output_buffers(outputs, feeds.sizes, _LARGE_STAGE_BYTES)
    return session.run_into({name: alive[read] for name, read in stage.reads.items()}, buffers)


def _summarised(rewritten: RewrittenModel, plan: Plan) -> dict[str, str]:
    """The outputs that are an unreduced value or gradient, each with the name of its tensor."""
    return {
        probe.output: name
        for name, probe in (*rewritten.values.items(), *rewritten.grads.items())
        if probe.is_plain and plan.reduction_of(name) is None and name not in plan.outputs
    }


def _stages(rewritten: RewrittenModel, passing: set[str]) -> list[GraphStage]:
    """The stages, each with a share of the outputs that are `passing`, and not kept."""
    graph = rewritten.model.graph
    sizes = {value: nominal_bytes(value) * (value.name in passing) for value in _ordered(rewritten)}
    total, largest = sum(sizes.values()), max(sizes.values())
    most = _MOST_STAGES * (2 if rewritten.grads else 1)
    budget = max(largest, total // most, _LEAST_STAGE_BYTES)
    if not all(facts.is_tensor(value) for value in graph.inputs):
        raise NoStagesError
    stages = into_stages(rewritten.model, sizes, budget)
    by_name = {name_of(value): size for value, size in sizes.items()}
    given = (sum(by_name.get(name_of(v), 0) for v in s.model.graph.outputs) for s in stages)
    if not stages or max(given) > 4 * budget or sum(map(_draws_unseeded, stages)) > 1:
        raise NoStagesError
    return stages


def _draws_unseeded(stage: GraphStage) -> bool:
    """The runtime seeds such a node by its place in the session, so two stages could draw alike."""
    return any(is_random(n) and "seed" not in n.attributes for n in all_nodes(stage.model.graph))


def _ordered(rewritten: RewrittenModel) -> Iterator[ir.Value]:
    """The outputs as the graph computes them, but with each mask before its first tensor."""
    graph = rewritten.model.graph
    place: dict[ir.Node | None, int] = {node: i for i, node in enumerate(graph)}
    outputs = {name_of(value): value for value in graph.outputs}
    reads = {pooling.output: pooling.reads for pooling in rewritten.poolings.values()}
    for name in sorted(outputs, key=lambda name: place.get(outputs[name].producer(), -1)):
        yield from (outputs[read] for read in reads.get(name, [name]))
