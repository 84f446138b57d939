"""A plan compiled for ONNX Runtime."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.compiler.rewrite import rewrite
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.session import CPU, Session, providers
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.operators import is_quantised
from graphtap.plan import Plan


class OnnxProgram:
    """The rewritten graph in one session."""

    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        on_cpu = providers(runtime)[0][0] == CPU
        self._source, self._runtime = source, runtime
        self._rewritten = rewrite(source, plan, on_cpu)
        self.inputs = self._rewritten.inputs
        self.notes = self._rewritten.notes
        # Fusion changes the results of a quantised graph by far more than rounding does.
        optimise = not is_quantised(source.standard.graph)
        self._session = Session(self._rewritten.model, runtime, source.name, optimise)

    def __call__(self, feeds: Feeds) -> Fetched:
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
        self._rewritten.save(path)
