"""The ONNX Runtime engine."""

from __future__ import annotations

from pathlib import Path

from graphtap.engines import Feeds, Fetched, Runtime
from graphtap.engines.rewrite import rewrite
from graphtap.engines.session import Session, oracle, providers
from graphtap.formats import onnx_write
from graphtap.formats.source import Source
from graphtap.graph.quantised import is_quantised
from graphtap.plan import Plan


class OnnxProgram:
    def __init__(self, source: Source, plan: Plan, runtime: Runtime) -> None:
        providers(runtime)
        self._source, self._runtime = source, runtime
        self._tapped = rewrite(source, plan, oracle(runtime))
        self.inputs = self._tapped.inputs
        self.notes = self._tapped.notes
        # Fusion changes the results of a quantised graph by far more than rounding does.
        optimise = not is_quantised(source.standard.graph)
        self._session = Session(self._tapped.model, runtime, source.name, optimise)

    def __call__(self, feeds: Feeds) -> Fetched:
        return self._tapped.read(self._session.run(self._tapped.feed(feeds)))

    def save(self, path: Path) -> None:
        onnx_write.write(self._tapped.model, path)
