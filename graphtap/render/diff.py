"""A comparison as one screen of text, as a page, and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup

from graphtap.analysis.diff import Culprit, Diff, Pair
from graphtap.analysis.diff.verdict import format_error
from graphtap.errors import listing
from graphtap.render import html
from graphtap.render.chart import chart
from graphtap.render.terminal import safe, table
from graphtap.render.words import several

TOP = 5
_ROWS, _COLUMNS = 6, 64
_TOTAL, _LOCAL, _CULPRIT = "·", "o", "X"


def lines(found: Diff, width: int | None = None, top: int = TOP) -> list[str]:
    """The verdict, then the worst culprits, the plot and what was paired."""
    sections = [
        [safe(found.verdict), safe(f"A: {found.a}   B: {found.b}")],
        _culprits(found.culprits, width, top),
        _nodes_to_exclude(found.nodes_to_exclude[:top]),
        _plot(found, min(_COLUMNS, max((width or 80) - 8, 20))),
        [safe(line) for line in (*_outputs(found), *_pairing(found), *_first_notes(found.notes))],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def _first_notes(notes: Sequence[str]) -> list[str]:
    return (
        [*notes[:4], f"--json has {several(len(notes) - 4, 'more note')}."]
        if notes[5:]
        else [*notes]
    )


def _error(error: float | None) -> str:
    return "" if error is None else format_error(error)


def _effect(effect: float) -> str:
    return "<1%" if 0 < effect < 0.005 else f"{effect:.0%}"


def _culprits(culprits: Sequence[Culprit], width: int | None, top: int) -> list[str]:
    if not culprits:
        return []
    worst = culprits[:top]
    columns = {
        "culprit": [c.node for c in worst],
        "layer": [c.layer for c in worst],
        "op": [c.op for c in worst],
        "effect": [_effect(c.effect) for c in worst],
        "local error": [_error(c.local_error) for c in worst],
        "total error": [_error(c.total_error) for c in worst],
    }
    if all(c.layer in (c.node, "model") for c in worst):
        del columns["layer"]
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    left = list(columns).index("effect")
    flexible = range(1 + ("layer" in columns))
    rows = list(zip(*columns.values(), strict=True))
    header, *cells = table(list(columns), rows, left=left, flexible=flexible, width=width)
    found = [header]
    for row, culprit in zip(cells, worst, strict=True):
        found += [row, f"  {safe(culprit.cause)}"] if culprit.cause else [row]
    if rest := culprits[top:]:
        share = _effect(sum(culprit.effect for culprit in rest))
        found.append(f"and {len(rest):,} more, with {share} of the effect. --top N shows more.")
    return found


def _nodes_to_exclude(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    items = [f"  {json.dumps(name)}," for name in names]
    return ["Best left in float: nodes_to_exclude=[", *items, "]"]


def _culprit_indices(found: Diff, top: int | None = None) -> set[int]:
    worst = {culprit.pair for culprit in found.culprits[:top]}
    return {index for index, pair in enumerate(found.pairs) if pair in worst}


def _plot(found: Diff, most: int) -> list[str]:
    """A text plot of error against depth, on a log scale.

    A column shows its pairs' largest errors.
    """
    pairs, marked = found.pairs, _culprit_indices(found, TOP)
    if len(pairs) < 3:
        return []
    columns = min(most, 3 * len(pairs))
    series: dict[str, list[float | None]] = {
        _TOTAL: [pair.total_error for pair in pairs],
        _LOCAL: [pair.local_error for pair in pairs],
    }
    peaks: dict[tuple[str, int], float] = {}
    for symbol, errors in series.items():
        for index, error in enumerate(errors):
            if error is not None:
                key = symbol, index * columns // len(pairs)
                peaks[key] = max(error, peaks.get(key, 0))
    for index in marked:
        error = pairs[index].local_error or pairs[index].total_error
        peaks[_CULPRIT, index * columns // len(pairs)] = error
    exponents = [math.log10(error) for error in peaks.values() if 0 < error < math.inf]
    if not exponents:
        return []
    high, low = round(max(exponents)), max(round(min(exponents)), round(max(exponents)) - 10)
    step = max(math.ceil((high - low) / (_ROWS - 1)), 1)
    ticks = [f"1e{t}" if t else "1" for t in range(high, low - step, -step)]
    above = ["inf"] if math.inf in peaks.values() else []
    labels = above + ticks + (["0"] if 0 in peaks.values() else [])
    grid = {label: [" "] * columns for label in labels}
    for (symbol, column), error in peaks.items():
        label = "inf" if error else "0"
        if 0 < error < math.inf:
            label = ticks[min(max(round((high - math.log10(error)) / step), 0), len(ticks) - 1)]
        grid[label][column] = symbol
    keys = {_TOTAL: "total", _LOCAL: "local", _CULPRIT: "culprit"}
    legend = "  ".join(f"{symbol} {keys[symbol]}" for symbol in dict.fromkeys(m for m, _ in peaks))
    rows = [f"{label:>6} |{''.join(row)}".rstrip() for label, row in grid.items()]
    return [f"Error against depth:  {legend}", *rows, f"{'':6} +{'-' * columns}"]


def _outputs(found: Diff) -> Iterator[str]:
    if len(found.outputs) > 1:
        worst = sorted(found.outputs, key=lambda pair: -pair.total_error)
        errors = (f"{pair.tensor} {format_error(pair.total_error)}" for pair in worst)
        yield f"Outputs: {listing(errors, 4)}."


def _pairing(found: Diff) -> Iterator[str]:
    yield f"{several(len(found.pairs), 'pair')} of tensors."
    for letter, names in (("A", found.unpaired_a), ("B", found.unpaired_b)):
        if names:
            yield f"Unpaired in {letter}: {listing(names, 2)}."


def page(found: Diff) -> Markup:
    return html.render("diff.html", title=f"{found.b} against {found.a}", **_context(found))


def _context(found: Diff) -> dict[str, Any]:
    pairs, marked = found.pairs, _culprit_indices(found)
    series = {"total error": [pair.total_error for pair in pairs]}
    local = any(pair.local_error is not None for pair in pairs)
    if local:
        series["local error"] = [pair.local_error or 0.0 for pair in pairs]
    labels = [pair.tensor for pair in pairs]
    plotted = any(0 < error < math.inf for errors in series.values() for error in errors)
    across = "pairs, in B's order of execution"
    figure = plotted and chart(
        labels, series, log=True, across=across, marked=_culprit_indices(found, TOP), width=1100
    )
    return {
        "found": found,
        "figure": figure,
        "marked": marked,
        "local": local,
        "error": _error,
        "effect": _effect,
        "excluded": json.dumps(found.nodes_to_exclude, indent=4),
    }


def record(found: Diff) -> dict[str, Any]:
    """The result as data for JSON, which has no infinity: an infinite error is the text `inf`."""

    def plain(error: float | None) -> float | str | None:
        return "inf" if error == math.inf else error

    def errors(item: Pair | Culprit) -> dict[str, Any]:
        return {"total_error": plain(item.total_error), "local_error": plain(item.local_error)}

    def culprit(item: Culprit) -> dict[str, Any]:
        fields = {key: value for key, value in vars(item).items() if key != "pair"}
        return fields | {"reference": item.pair.reference} | errors(item)

    return vars(found) | {
        "output_error": plain(found.output_error),
        "culprits": list(map(culprit, found.culprits)),
        "pairs": [vars(pair) | errors(pair) for pair in found.pairs],
        "outputs": [vars(pair) | errors(pair) for pair in found.outputs],
    }
