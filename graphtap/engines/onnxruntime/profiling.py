"""Times a model's nodes from the runtime's profile, and maps fused nodes back to the graph's."""

from __future__ import annotations

import collections
import json
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.fusion import save_optimised
from graphtap.engines.onnxruntime.placement import original_name
from graphtap.engines.onnxruntime.session import Session
from graphtap.errors import DeviceError, ModelError
from graphtap.graph import topology
from graphtap.graph.topology import name_of

_KERNEL = "_kernel_time"
_WARM_UP_RUNS, _FEWEST_RUNS, _MOST_RUNS, _SECONDS = 2, 5, 50, 3.0
# The runtime stops recording at a million events.
_MOST_EVENTS = 200_000


@dataclass(frozen=True)
class Kernel:
    """One node that the runtime ran: its time in a run, and the graph's nodes that it does."""

    seconds: float
    nodes: tuple[ir.Node, ...]


class Profiler:
    """A model in two default sessions, one of which records a profile."""

    def __init__(self, model: ir.Model, runtime: Runtime, name: str, folder: Path) -> None:
        self._graph, path = model.graph, folder / "optimised.onnx"

        def configure(options: Any) -> None:
            save_optimised(options, path)
            options.enable_profiling = True
            options.profile_file_prefix = str(folder / "profile")

        self.plain = Session(model, runtime, name)
        try:
            self._profiled = Session(model, runtime, name, configure=configure)
        except ModelError as cause:
            raise DeviceError(
                f"{self.plain.provider.name} compiles many layers into one kernel, so their times "
                "cannot be told apart. Use another device, or that provider's own profiler."
            ) from cause
        self._optimised = onnx.load(path, load_external_data=False).graph

    def measure(self, feeds: Mapping[str, Any]) -> tuple[float, list[Kernel]]:
        """The median seconds of a plain run, and the kernels. The two sessions take turns."""
        most = min(_MOST_RUNS, _MOST_EVENTS // max(len(self._optimised.node), 1))
        times: list[float] = []
        while len(times) < _WARM_UP_RUNS + _FEWEST_RUNS or (
            len(times) < most and sum(times) < _SECONDS
        ):
            self._profiled.run(feeds)
            start = time.perf_counter()
            self.plain.run(feeds)
            times.append(time.perf_counter() - start)
        runs = _runs(
            json.loads(self._profiled.end_profiling().read_text(errors="replace"), strict=False)
        )
        # The mean of the middle half is as steady as a median, and adds up as medians do not.
        runs = sorted(runs[_WARM_UP_RUNS:] or runs, key=lambda run: sum(run.values()))
        runs = runs[len(runs) // 4 : len(runs) - len(runs) // 4]
        groups = _graph_nodes(self._graph, self._optimised)
        kernels = [
            Kernel(statistics.fmean(run.get(name, 0) for run in runs) / 1e6, groups.get(name, ()))
            for name in dict.fromkeys(name for run in runs for name in run)
        ]
        return statistics.median(times[_WARM_UP_RUNS:]), kernels


def _runs(events: list[dict[str, Any]]) -> list[dict[str, float]]:
    """The microseconds of each node in each run. Those of a loop or branch exclude its inside."""
    runs: list[dict[str, float]] = []
    on_device = [e for e in events if e["cat"] in ("Kernel", "Api") and _node_name(e)]
    timed = on_device or [event for event in events if event["cat"] == "Node" and _node_name(event)]
    starts = [event for event in events if event["name"] == "model_run"]
    around: list[dict[str, Any]] = []
    for event in sorted([*starts, *timed], key=lambda e: (e["ts"], -e["dur"])):
        if (name := _node_name(event)) is None:
            runs.append(collections.defaultdict(float))
        elif runs:
            around = [e for e in around if event["ts"] + event["dur"] <= e["ts"] + e["dur"]]
            runs[-1][name] += event["dur"]
            if around and not on_device:
                runs[-1][str(_node_name(around[-1]))] -= event["dur"]
            around.append(event)
    return runs


def _node_name(event: Mapping[str, Any]) -> str | None:
    """The node that an event times. CUDA's kernels name it as their parent, and WebGPU's first."""
    name: str = event.get("args", {}).get("parent_name") or event["name"]
    if event["cat"] == "Api" and "&" in name:
        return name.partition("&")[0]
    return name.removesuffix(_KERNEL) if name.endswith(_KERNEL) else None


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g) if attribute.HasField("g") else ()


def _graph_nodes(graph: ir.Graph, optimised: onnx.GraphProto) -> dict[str, tuple[ir.Node, ...]]:
    """For each node of the optimised graph, by name, the graph's nodes whose work it does.

    A fused node keeps the name, or an output, of one of them. The others lie before that one, and
    belong to no other node. A node that only changes a layout or a type goes with its neighbour.
    """
    nodes = {name_of(node): node for node in topology.all_nodes(graph)}
    makers = {name_of(v): v.producer() for v in topology.all_values(graph)}
    ran, owner = list(_all_nodes(optimised)), dict[ir.Node, str]()
    for find in (
        lambda node: [nodes.get(node.name)],
        lambda node: [makers.get(name := original_name(node.name)) or nodes.get(name)],
        lambda node: map(makers.get, node.output),
    ):
        for kernel in ran:
            for found in filter(None, find(kernel)):
                owner.setdefault(found, kernel.name)
    # The results that the runtime holds as constants were computed when the model was opened.
    folded = {makers.get(tensor.name) for tensor in optimised.initializer}
    order = list(topology.all_nodes(graph))
    for node in order:
        # An activation or a sum that was fused into the product before it.
        before = [n for n in node.predecessors() if n in owner and len(n.successors()) == 1]
        if node not in owner and before and _is_epilogue(node):
            owner[node] = owner[before[0]]
    for node in reversed(order):
        readers = [owner[reader] for reader in node.successors() if reader in owner]
        if node not in owner and node not in folded and readers:
            owner[node] = readers[0]
    groups: dict[str, list[ir.Node]] = collections.defaultdict(list)
    for node in filter(owner.__contains__, order):
        groups[owner[node]].append(node)
    return _with_neighbours(ran, {name: tuple(group) for name, group in groups.items()})


def _is_epilogue(node: ir.Node) -> bool:
    return node.op_type in ("Relu", "Clip", "Add", "BatchNormalization", "HardSigmoid", "LeakyRelu")


def _with_neighbours(
    ran: Iterable[onnx.NodeProto], groups: dict[str, tuple[ir.Node, ...]]
) -> dict[str, tuple[ir.Node, ...]]:
    """`groups`, in which each node that the runtime has added has those of a reader or a maker."""
    ran = list(ran)
    for nodes, ahead, behind in ((ran[::-1], "output", "input"), (ran, "input", "output")):
        near: dict[str, tuple[ir.Node, ...]] = {}
        for node in nodes:
            known = [near[name] for name in getattr(node, ahead) if name in near]
            if node.name in groups or known:
                group = groups.setdefault(node.name, known[0] if known else ())
                near |= dict.fromkeys(getattr(node, behind), group)
    return groups
