"""A plan compiled for ONNX Runtime."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.compiler.program import Feeds, Fetched
from graphtap.compiler.rewrite import RewrittenModel, rewrite
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import cross_check, placement, transpose_fusion, versions
from graphtap.engines.onnxruntime.library import too_old
from graphtap.engines.onnxruntime.output_buffers import output_buffers
from graphtap.engines.onnxruntime.providers import CPU, providers
from graphtap.engines.onnxruntime.qualified import is_qualified
from graphtap.engines.onnxruntime.session import Session
from graphtap.errors import DeviceError, InputError, listing
from graphtap.formats.files import check_distinct
from graphtap.formats.onnx import writing
from graphtap.formats.source import Source
from graphtap.graph.derivative_nodes import derivatives_in
from graphtap.graph.operators import is_quantised
from graphtap.graph.rewrites.reduce import PoolingMode
from graphtap.graph.rewrites.rounding import round_after_every_node
from graphtap.plan import Plan
from graphtap.support.forks import ForkSafeLock

_LARGE_RUN_BYTES = 2**26


def program_notes(source: Source, rewritten: RewrittenModel, runtime: Runtime) -> list[str]:
    """The notes that hold for every run."""
    notes = [*rewritten.notes, *versions.notes(rewritten.model.graph)]
    notes += transpose_fusion.notes(source.standard.graph)
    if providers(runtime)[0].name == CPU and runtime.provider_options:
        ignored = listing(dict(runtime.provider_options))
        notes.append(
            f"This runs on the CPU, which ignores the provider options {ignored}. Give "
            "`--device` or `--provider` too."
        )
    return notes


def is_optimised(source: Source, runtime: Runtime) -> bool:
    if runtime.runs_briefly and providers(runtime)[0].name == CPU:
        return False
    # Fusion changes the results of a quantised graph by far more than rounding does.
    return runtime.fuses_quantised or not is_quantised(source.standard.graph)


class OnnxProgram:
    """The rewritten graph in one session."""

    def __init__(
        self, source: Source, plan: Plan, runtime: Runtime, pooling: PoolingMode = PoolingMode.PLAIN
    ) -> None:
        self._provider = provider = providers(runtime)[0]
        self._source, self._runtime, self._pooling = source, runtime, pooling
        self._rewrite = functools.partial(
            rewrite, source, plan, provider.name == CPU, optimised=is_optimised(source, runtime)
        )
        self._rewritten = self._rewrite(pooling=pooling)
        if runtime.rounds_halves and provider.widens_halves:
            round_after_every_node(self._rewritten.model.graph)
        self.inputs = self._rewritten.inputs
        self._lock, self._has_run = ForkSafeLock(), False
        self._open()
        self.notes = program_notes(source, self._rewritten, runtime)
        # The notes on the device, with the number of moves to the CPU that they allow for.
        self._placed: tuple[int, list[str]] | None = None
        # What the comparison with the CPU found, or None while it is still to be made.
        self._check_notes: list[str] | None = None
        if not runtime.check_device or is_qualified(provider, self._rewritten.model.graph):
            self._check_notes = []

    def _open(self) -> None:
        self._session, self._process = self._session_on(self._runtime), os.getpid()

    def _session_on(self, runtime: Runtime) -> Session:
        optimise = is_optimised(self._source, runtime)
        return Session(self._rewritten.model, runtime, self._source.name, optimise)

    # It is not cached, since a node that fails in a run is moved to the CPU.
    @property
    def _assigned(self) -> dict[ir.Node, str] | None:
        """The provider of each node that the runtime kept, or None if it does not say."""
        assignment = {} if self._provider.name == CPU else self._session.assignment()
        graph = self._rewritten.model.graph
        return None if assignment is None else placement.assigned_nodes(graph, assignment)

    @property
    def placement(self) -> dict[str, str]:
        if (assigned := self._assigned) is None:
            raise DeviceError(too_old("a tap's placement", "1.24"))
        graph = self._rewritten.model.graph
        return placement.placement(graph, assigned, self._provider.name)

    @property
    def device_notes(self) -> list[str]:
        """The notes on where the nodes run now. Each result has them, since a run may move one."""
        moves = list(self._session.notes)
        if self._provider.name == CPU:
            return moves
        if self._placed is None or self._placed[0] != len(moves):
            self._placed = len(moves), self._placement_notes()
        return [*self._placed[1], *moves]

    def _placement_notes(self) -> list[str]:
        software = "WebGPU runs on a software adapter, so on the CPU: its speed is not a GPU's."
        graph = self._rewritten.model.graph
        fallen = placement.fallback_notes(graph, self._assigned or {}, self._provider.name)
        return [software, *fallen] if self._provider.is_software else fallen

    def _reopen_after_fork(self) -> None:
        """Give a forked child a session of its own, since its parent's has lost its threads."""
        if self._provider.name != CPU:
            raise DeviceError(
                f"this tap runs on {self._runtime.place}, which a "
                "forked process cannot use. Start processes with `spawn`, and make a tap in each."
            )
        with self._lock:
            if self._process != os.getpid():
                self._open()

    def __call__(self, feeds: Feeds) -> Fetched:
        if self._process != os.getpid():
            self._reopen_after_fork()
        given = self._rewritten.feed(feeds)
        if feeds.keep_on_device and self._host_only:
            raise InputError(
                "only plain tensors of NumPy's number types, outside branches and loops, can stay "
                f"on the device. Select others than {listing(dict.fromkeys(self._host_only))}."
            )
        doubts = versions.check_feeds(self._rewritten.model.graph, given)
        fetched = self._rewritten.read(self._run(given, feeds))
        if fetched.loss is not None:
            fetched.loss = np.asarray(fetched.loss)
        fetched.notes = [*self._checked(given, fetched), *self.device_notes, *doubts]
        return fetched

    def _run(self, given: dict[str, Any], feeds: Feeds) -> dict[str, Any]:
        is_first, self._has_run, kept = not self._has_run, True, self._kept(feeds)
        # Later runs reuse the session's arena, whose pages are then in place.
        if is_first and self._provider.name == CPU and not kept:
            buffers = output_buffers(
                self._rewritten.model.graph.outputs, feeds.sizes, _LARGE_RUN_BYTES
            )
            if buffers and not self._host_only:
                return self._session.run_into(given, buffers)
        return self._session.run(given, kept)

    def _kept(self, feeds: Feeds) -> bool | set[str]:
        """Whether the outputs stay on the device, or which do. What is selected comes back."""
        if not feeds.kept_outputs or not self._session.has_own_memory or self._host_only:
            return feeds.keep_on_device
        outputs, values = self._rewritten.outputs, self._rewritten.values.values()
        kept = {outputs[name].output for name in feeds.kept_outputs if name in outputs}
        return kept - {probe.output for probe in values}

    def _checked(self, given: dict[str, Any], fetched: Fetched) -> list[str]:
        """The notes of the comparison with the CPU, which is made on the first batch."""

        def on_cpu() -> Fetched:
            return self._rewritten.read(self._session_on(self._runtime.on_cpu()).run(given))

        with self._lock:
            if self._check_notes is None:
                graph, derivatives = (
                    self._rewritten.model.graph,
                    derivatives_in(self._source.standard.graph),
                )
                self._check_notes = cross_check.notes(
                    graph, self._provider, fetched, on_cpu, bool(derivatives)
                )
            return list(self._check_notes)

    @functools.cached_property
    def _host_only(self) -> list[str]:
        return self._rewritten.host_only()

    def save(self, path: Path) -> None:
        # The file may run on any device, and most are slow at the branches of other modes.
        plain = self._rewritten if self._pooling is PoolingMode.PLAIN else self._rewrite()
        check_distinct(writing.files(plain.model, path), self._source.files)
        plain.save(path)
