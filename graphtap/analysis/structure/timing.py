"""The measured time of each of the author's nodes, on made-up inputs."""

from __future__ import annotations

import collections
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphtap.analysis.structure.compute import Compute
from graphtap.engines.onnxruntime.profiling import Profiler
from graphtap.graph.builder import origin_of
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.rewrites.prune import prune
from graphtap.graph.topology import name_of
from graphtap.inputs.synthetic import run_on_synthetic
from graphtap.model import Model

# How far the layers' sum may be from a plain run's time before a note says so.
_CLOSE = 0.15


@dataclass(frozen=True)
class Timing:
    """The seconds of a plain run, those of each node by name, and notes on how to read them."""

    seconds: float
    by_node: Mapping[str, float]
    notes: tuple[str, ...]

    def total(self, nodes: Iterable[str]) -> float:
        return sum(self.by_node.get(name, 0.0) for name in nodes)


def timing(model: Model, sizes: Mapping[str, int], products: Compute) -> Timing:
    """Time the model in a default session. The nodes of a fused kernel share it by their MACs."""
    model.runtime.require("runs_onnx", "the time of each layer")
    source, runnable = model.source, model.source.standard.clone()
    prune(runnable.graph)
    source.verify(runnable.graph)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        profiler = Profiler(runnable, model.runtime, source.name, Path(folder))
        needed = list(map(name_of, runnable.graph.inputs))
        inputs: dict[str, Any] = run_on_synthetic(source, profiler.plain.run, needed, sizes)[0]
        seconds, kernels = profiler.measure(inputs)
    by_node: dict[str, float] = collections.defaultdict(float)
    kind_of, fused = kinds(runnable.graph), False
    for kernel in kernels:
        working = [n for n in kernel.nodes if any(kind_of[v] is Kind.DATA for v in n.outputs)]
        macs = {
            name: products.total([name]).value for name in map(origin_of, working or kernel.nodes)
        }
        shares = macs if any(macs.values()) else dict.fromkeys(macs, 1)
        fused = fused or len(shares) > 1
        for name, share in shares.items():
            by_node[name] += kernel.seconds * share / sum(shares.values())
    ratio = sum(by_node.values()) / seconds
    notes = []
    if abs(ratio - 1) > _CLOSE:
        why = "profiling slows small kernels" if ratio > 1 else "the rest lies between kernels"
        notes.append(
            f"The layers add up to {ratio:.0%} of a plain run, since {why}, or the machine is busy."
        )
    if fused:
        notes.append("Fused layers share their time by MACs, so an activation may have none.")
    if profiler.plain.provider.is_software:
        notes.append("These are the times of a software adapter on the CPU, not of a GPU.")
    return Timing(seconds, by_node, tuple(notes))
