"""The record of a quantisation as one screen of text, as a page, and as JSON."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markupsafe import Markup

from graphtap.analysis.diff.verdict import format_share, format_value
from graphtap.analysis.precision.result import Quantization, WideNode
from graphtap.errors import byte_size, listing
from graphtap.render import html
from graphtap.render.chart import chart
from graphtap.render.diff import score_lines
from graphtap.render.terminal import safe, table
from graphtap.render.words import several

# A terminal gets this many rows, and a file or a pipe all.
_ROWS = 20
# More nodes than this with one reason share a row.
_MOST_ALIKE = 4
# Times that are closer than this factor are the same, within noise.
_NOISE = 1.05


def lines(found: Quantization, width: int | None = None) -> list[str]:
    sections = [
        [safe(found.verdict)],
        [safe(line) for line in _facts(found)],
        _wide_table(found, width) if found.meets_budget else _measurements(found),
        [safe(note) for note in found.notes],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def _facts(found: Quantization) -> Iterator[str]:
    yield (
        f"Measured on {several(found.held_out_samples, 'held-out sample')}, in a default session "
        f"on {found.device}; calibrated on {found.calibration_samples:,} others."
    )
    yield from score_lines(found.scores, found.metric)
    before, after = found.sizes
    share = after / (before or 1)
    yield f"Size: {byte_size(after)}, {share:.0%} of the original's {byte_size(before)}."
    if found.times is not None:
        before_ms, after_ms = (
            f"{1000 * seconds:,.{0 if seconds >= 0.1 else 2}f} ms" for seconds in found.times
        )
        ratio = found.times[0] / found.times[1]
        verdict = f"{ratio:.1f} times as fast" if ratio > _NOISE else "no faster here"
        yield f"Speed: {after_ms} for a run, against the original's {before_ms}: {verdict}."
    count = f"{found.narrow_products:,} of {found.products:,} convolutions and matrix products"
    yield f"In {found.precision}: {count}, with {format_share(found.narrow_share)} of the MACs."
    if found.remedies:
        yield f"Remedies: {listing(found.remedies)}."


def _share(node: WideNode) -> str:
    return "" if node.only_output or not node.macs_share else f"{node.macs_share:.1%}"


def _op(node: WideNode) -> str:
    return f"{node.op}'s output" if node.only_output else node.op


def _grouped(wide: list[WideNode]) -> list[list[WideNode]]:
    """A row for each node, but one for many that have no MACs and share their reason."""
    counts = Counter(node.reason for node in wide if not node.macs_share)
    groups: dict[object, list[WideNode]] = {}
    for node in wide:
        is_grouped = not node.macs_share and counts[node.reason] > _MOST_ALIKE
        groups.setdefault(node.reason if is_grouped else node, []).append(node)
    return list(groups.values())


def _wide_table(found: Quantization, width: int | None) -> list[str]:
    groups = _grouped(found.wide)
    shown = groups if width is None else groups[:_ROWS]
    if not shown:
        return []
    rows = [
        (
            listing([node.node for node in group], 1),
            listing(dict.fromkeys(map(_op, group)), 2),
            group[0].reason,
            _share(group[0]),
        )
        for group in shown
    ]
    found_lines = table(
        ("left in float32", "op", "why", "MACs"), rows, left=3, flexible=[0], width=width
    )
    rest = len(found.wide) - sum(map(len, shown))
    return found_lines + (
        [f"and {rest:,} more. `--json` and `-o report.html` have all."] if rest else []
    )


def _measurements(found: Quantization) -> list[str]:
    rows = [
        (format_share(x.narrow_share), f"{x.wide_products:,}", format_value(x.error, found.metric))
        for x in found.curve
        if x.measured
    ]
    return table((f"MACs in {found.precision}", "layers in float32", found.metric), rows, left=0)


def page(found: Quantization) -> Markup:
    curve = found.curve
    labels = [
        f"{x.wide_products:,} in float32, {format_share(x.narrow_share)} in {found.precision}"
        for x in curve
    ]
    series: dict[str, list[float | None]] = {
        "estimated": [None if x.measured else x.error for x in curve],
        "measured": [x.error if x.measured else None for x in curve],
        "budget": [found.max_error] * len(curve),
    }
    chosen = [i for i, x in enumerate(curve) if x.measured and x.error == found.error]
    across = "more is left in float32, from left to right"
    return html.render(
        "quantization.html",
        title=f"{Path(found.model).name} in {found.precision}",
        found=found,
        facts=list(_facts(found)),
        figure=chart(
            labels,
            series,
            title="Error against what is left in float32",
            across=across,
            up=found.metric,
            log=True,
            marked=chosen,
            mark="this model",
            width=1100,
        ),
        value=lambda error: format_value(error, found.metric),
        share=format_share,
        macs=_share,
        op=_op,
    )


def record(found: Quantization) -> dict[str, Any]:
    """The record as data for JSON, which has no infinity: an infinite error is the text `inf`."""

    def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: "inf" if value == math.inf else value for key, value in items}

    return dataclasses.asdict(found, dict_factory=plain)
