"""A plan compiled for ONNX Runtime."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.compiler.rewrite import rewrite
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.session import CPU, Session, providers
from graphtap.errors import DeviceError, InputError, listing
from graphtap.formats.files import check_distinct
from graphtap.formats.onnx import writing
from graphtap.formats.source import Source
from graphtap.graph.operators import is_quantised
from graphtap.plan import Plan
from graphtap.support.forks import ForkSafeLock


class OnnxProgram:
    """The rewritten graph in one session."""

    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        on_cpu = providers(runtime)[0][0] == CPU
        self._source, self._runtime = source, runtime
        self._rewritten = rewrite(source, plan, on_cpu)
        self.inputs = self._rewritten.inputs
        self.notes = self._rewritten.notes
        self._on_cpu, self._reopening = on_cpu, ForkSafeLock()
        self._open()

    def _open(self) -> None:
        # Fusion changes the results of a quantised graph by far more than rounding does.
        optimise = not is_quantised(self._source.standard.graph)
        self._session = Session(self._rewritten.model, self._runtime, self._source.name, optimise)
        self._process = os.getpid()

    def _reopen_after_fork(self) -> None:
        """Give a forked child a session of its own, since its parent's has lost its threads."""
        if not self._on_cpu:
            raise DeviceError(
                f"this tap runs on {self._runtime.provider or self._runtime.device}, which a "
                "forked process cannot use. Start processes with `spawn`, and make a tap in each."
            )
        with self._reopening:
            if self._process != os.getpid():
                self._open()

    def __call__(self, feeds: Feeds) -> Fetched:
        if self._process != os.getpid():
            self._reopen_after_fork()
        given = self._rewritten.feed(feeds)
        if not feeds.keep_on_device:
            return self._rewritten.read(self._session.run(given))
        if self._host_only:
            raise InputError(
                "only plain tensors of NumPy's number types, outside branches and loops, can stay "
                f"on the device. Select others than {listing(dict.fromkeys(self._host_only))}."
            )
        fetched = self._rewritten.read(self._session.run(given, keep_on_device=True))
        return replace(fetched, loss=None if fetched.loss is None else np.asarray(fetched.loss))

    @functools.cached_property
    def _host_only(self) -> list[str]:
        return self._rewritten.host_only()

    def save(self, path: Path) -> None:
        check_distinct(writing.files(self._rewritten.model, path), self._source.files)
        self._rewritten.save(path)
