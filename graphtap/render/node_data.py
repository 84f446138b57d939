"""A page's measures as node data for Model Explorer, which colours its own graph by them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from graphtap.analysis.structure.boxes import Box
from graphtap.analysis.structure.measures import Measure, largest
from graphtap.errors import InputError
from graphtap.formats.files import writing_to
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.rewrites.inline import calls_of
from graphtap.render import html
from graphtap.render.colours import NAN

_GRADIENT = [
    {"stop": 0, "bgColor": "#fff9e2", "textColor": "#000000"},
    {"stop": 1, "bgColor": "#ee6a3c", "textColor": "#000000"},
]
_NOT_FINITE = "#" + bytes(NAN).hex()


def check(folder: Path, source: Source | None) -> Path:
    """The ONNX file that Model Explorer would open. Fail early if there is none, or no folder."""
    if source is None or not source.files or source.files[0].suffix.lower() != ".onnx":
        raise InputError(
            "Model Explorer's node data names the nodes of an .onnx file, and this model was not "
            "read from one. Save it as ONNX first."
        )
    if not (folder.is_dir() or (folder.parent.is_dir() and not folder.exists())):
        why = "it is not a folder" if folder.exists() else f"{folder.parent} does not exist"
        raise InputError(f"cannot write node data to {folder}: {why}.")
    return source.files[0]


def write(folder: Path, source: Source | None, measures: Sequence[Measure]) -> list[Path]:
    """Write one file for each measure that has values."""
    ids = _ids(check(folder, source))
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
    written = []
    for measure in (measure for measure in measures if measure.values):
        by_id: dict[tuple[str, str], list[float]] = {}
        for box, value in measure.values.items():
            for key in _keys(box, ids):
                by_id.setdefault(key, []).append(value)
        graphs: dict[str, Any] = {}
        for (graph, node), values in by_id.items():
            empty = {"name": measure.title, "gradient": _GRADIENT, "results": {}}
            result = _result(sum(values) if measure.adds else largest(values) or 0)
            graphs.setdefault(graph, empty)["results"][node] = result
        written.append(folder / f"{measure.name}.json")
        html.write(written[-1], json.dumps(graphs, indent=1), source.files if source else ())
    return written


def _result(value: float) -> dict[str, Any]:
    if math.isfinite(value):
        return {"value": float(f"{value:.4g}")}
    return {"value": "NaN" if math.isnan(value) else "inf", "bgColor": _NOT_FINITE}


def _keys(box: Box, ids: dict[str, list[tuple[str, str]]]) -> list[tuple[str, str]]:
    """The graphs and ids of a box. A node of an inlined function counts for the function's call."""
    if box.node is None:
        return ids.get(f"[value] {box.path}", [])
    tensors = next((call.outputs for call in calls_of(box.node)), box.tensors)
    return next((ids[name] for name in tensors if name in ids), [])


def _ids(path: Path) -> dict[str, list[tuple[str, str]]]:
    """For each tensor, the graph and the id that Model Explorer's ONNX adapter gives its node.

    graphtap names unnamed and equally named nodes in its own way, so the file is read again.
    """
    proto = onnx.load(path, load_external_data=False)
    # Only names matter, and onnx-ir does not take every type.
    del proto.graph.value_info[:]
    for output in proto.graph.output:
        output.ClearField("type")
    model = ir.serde.deserialize_model(proto)
    tensors = {node: [x.name for x in node.outputs] for node in topology.all_nodes(model.graph)}
    NameFixPass()(model)
    main = model.graph.name or "<main>"
    ends = (f"[value] {value.name}" for value in (*model.graph.inputs, *model.graph.outputs))
    found = {name: [(main, name)] for name in ends}
    for node, key in _node_ids(model.graph, main, ""):
        for name in filter(None, tensors[node]):
            found.setdefault(name, []).append(key)
    return found


def _node_ids(graph: ir.Graph, name: str, prefix: str) -> Iterator[tuple[ir.Node, tuple[str, str]]]:
    """The adapter moves an If's branches into the graph around it. A body is a graph of its own."""
    for node in graph:
        own = f"{prefix}{node.name}"
        yield node, (name, own)
        for key, attribute in node.attributes.items():
            if attribute.type is ir.AttributeType.GRAPH:
                inner = (name, f"{own}/{key}/") if node.op_type == "If" else (f"{own}/{key}", "")
                yield from _node_ids(attribute.as_graph(), *inner)
