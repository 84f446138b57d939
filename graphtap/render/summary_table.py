"""The table of `graphtap summary`: for a terminal, as JSON data and as CSV."""

from __future__ import annotations

import csv
import dataclasses
import io
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from graphtap.analysis.structure.summary_records import LayerSummary, Summary, TensorSummary
from graphtap.errors import byte_size, listing
from graphtap.render import words
from graphtap.render.repeated_layers import folded
from graphtap.render.terminal import number, safe, table

HEADER = ("layer", "type", "output", "parameters", "MACs", "activations")
# With the totals, this is about two screens.
_MOST_ROWS = 70
_LAST_ROWS = 15


def columns(summary: Summary) -> tuple[str, ...]:
    if not summary.has_graph:
        return ("weight", "dtype", "shape", "parameters")
    return HEADER if summary.seconds is None else (*HEADER, "time")


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.3f} ms"


def shown(summary: Summary) -> tuple[list[LayerSummary | None], str]:
    """The layers to show, with None for a gap, and a sentence on what is left out."""
    layers = summary.rows
    if summary.is_selection or len(layers) <= _MOST_ROWS:
        return [*layers], ""
    count, layers = len(layers), folded(layers)
    levels = Counter(layer.depth for layer in layers)
    depth = 1
    while depth < max(levels) and sum(levels[d] for d in range(depth + 2)) <= _MOST_ROWS:
        depth += 1
    rows: list[LayerSummary | None] = [layer for layer in layers if layer.depth <= depth]
    if len(rows) > _MOST_ROWS + _LAST_ROWS:
        rows[_MOST_ROWS - _LAST_ROWS : -_LAST_ROWS] = [None]
    kept = sum(row is not None for row in rows)
    every = f"{'--depth ' if summary.has_graph else 'depth='}{max(levels)} shows all."
    paths = {row.path for row in summary.rows}
    if summed := next((row for row in rows if row and row.path not in paths), None):
        return rows, f"A row such as {summed.path} adds up equal layers. {every}"
    return rows, f"{kept} of {count:,} layers are shown. {every}" if kept < count else ""


def _type(layer: LayerSummary) -> str:
    """The type, with the activation that a Keras layer has as a setting."""
    activation = layer.settings.get("activation")
    return f"{layer.type}+{activation}" if activation else layer.type


def cells(layers: Sequence[LayerSummary | None], header: Sequence[str] = ()) -> list[list[str]]:
    """The cells of each layer's row. A layer is indented under its nearest listed ancestor."""
    rows, above = [], list[LayerSummary]()
    timed = any(layer is not None and layer.seconds is not None for layer in layers)
    for layer in layers:
        if layer is None:
            rows.append(["…", *[""] * (len(HEADER) - 1 + timed)])
            continue
        while above and not layer.path.startswith(f"{above[-1].path}."):
            above.pop()
        name = layer.path.removeprefix(above[-1].path) if above else layer.path
        macs, memory = layer.macs, layer.activation_bytes
        outputs = [output for output in layer.outputs if not output.is_cache]
        rows.append(
            [
                "  " * len(above) + name,
                _type(layer),
                listing((words.shape(output.shape) for output in outputs or layer.outputs), 2),
                f"{layer.parameter_count:,}" if layer.parameter_count else "",
                words.at_least(words.count(macs), macs, layer.macs_exact),
                words.at_least(byte_size(memory), memory, layer.activation_bytes_exact),
            ]
        )
        rows[-1] += [_milliseconds(layer.seconds) if layer.seconds else ""] if timed else []
        above.append(layer)
    return [row[: len(header) or None] for row in rows]


def _tensors(tensors: Sequence[TensorSummary]) -> str:
    def text(tensor: TensorSummary) -> str:
        return f"{tensor.name} {tensor.dtype or ''} {words.shape(tensor.shape)}"

    caches = [tensor for tensor in tensors if tensor.is_cache]
    if len(caches) < 2:
        return listing(map(text, tensors)) or "none"
    own = listing(text(tensor) for tensor in tensors if not tensor.is_cache)
    cached = f"{len(caches)} caches such as {text(caches[0])}"
    return f"{own}, and {cached}" if own else cached


def totals(summary: Summary) -> dict[str, str]:
    macs, memory = summary.macs, summary.activation_bytes
    weights = f"{summary.parameter_count:,} ({byte_size(summary.parameter_bytes)})"
    if summary.statistic_count:
        weights += f", of which {summary.statistic_count:,} are running statistics"
    if not summary.has_graph:
        return {"Parameters": weights}
    found = {
        "Inputs": _tensors(summary.inputs),
        "Outputs": _tensors(summary.outputs),
        "Parameters": weights,
        "MACs": words.at_least(words.count(macs), macs, summary.macs_exact) or "0",
        "Activations": words.at_least(byte_size(memory), memory, summary.activation_bytes_exact),
        "Plain run": "" if summary.seconds is None else _milliseconds(summary.seconds),
        "Counted at": listing((f"{name}={size}" for name, size in summary.sizes.items()), 12),
    }
    return {name: text for name, text in found.items() if text}


def footer(summary: Summary, *more: str) -> list[str]:
    found = [f"{name + ':':13}{text}" for name, text in totals(summary).items()]
    if not (summary.macs_exact and summary.activation_bytes_exact):
        found.append("? and ≥ mark what only a run can tell.")
    return [safe(line) for line in ("", *found, *filter(None, more), *summary.notes)]


def lines(summary: Summary, width: int | None = None) -> list[str]:
    layers, more = shown(summary)
    rows = table(
        columns(summary), cells(layers, columns(summary)), left=3, flexible=(0, 1), width=width
    )
    return rows + footer(summary, more)


def parameter_lines(summary: Summary, width: int | None = None) -> list[str]:
    header = ("parameter", "dtype", "shape", "size", "mean", "std")
    rows = [
        [p.path, p.dtype, words.shape(p.shape), f"{p.count:,}", number(p.mean), number(p.std)]
        for p in summary.parameters.values()
    ]
    return table(header, rows, left=3, flexible=(0,), width=width) + footer(summary)


def _public(item: Any, *more: str) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(item) if not field.name.startswith("_")]
    names = [name for name in names if name != "seconds" or item.seconds is not None]
    names = [name for name in names if name != "is_cache" or item.is_cache]
    return {name: _plain(getattr(item, name)) for name in (*names, *more)}


def _plain(item: Any) -> Any:
    """A record as JSON data, which has no NaN or infinity."""
    if isinstance(item, tuple):
        return [_public(x) if isinstance(x, TensorSummary) else x for x in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def record(summary: Summary, parameters: bool) -> dict[str, Any]:
    found = _public(summary)
    found["layers"] = [_public(layer) for layer in summary.layers.values()]
    del found["parameters"]
    if parameters:
        found["parameters"] = [_public(p, "mean", "std") for p in summary.parameters.values()]
    return found


def as_csv(summary: Summary, parameters: bool) -> str:
    if parameters:
        header = ["path", "name", "dtype", "shape", "count", "bytes", "mean", "std"]
        rows = [
            _public(p, "mean", "std") | {"shape": _csv_shape(p.shape)}
            for p in summary.parameters.values()
        ]
    else:
        header = [field.name for field in dataclasses.fields(LayerSummary)]
        header = [name for name in header if name != "seconds" or summary.seconds is not None]
        rows = [
            _public(layer)
            | {"settings": words.settings(layer.settings)}
            | {"outputs": " ".join(_csv_shape(output.shape) for output in layer.outputs)}
            for layer in summary.layers.values()
        ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([header, *([_inert(row[name]) for name in header] for row in rows)])
    return text.getvalue()


def _csv_shape(shape: Sequence[int | None] | None) -> str:
    return words.shape(shape).replace("×", "x")


def _inert(cell: Any) -> Any:
    """A CSV cell that a spreadsheet will not run as a formula."""
    if not isinstance(cell, str):
        return cell
    return "'" + safe(cell) if cell.lstrip().startswith(("=", "+", "-", "@")) else safe(cell)
