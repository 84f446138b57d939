"""A small line chart, as SVG for a page."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from markupsafe import Markup

from graphtap.render import html
from graphtap.render.terminal import number

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 240, 56, 12, 28, 28
# With more points than this, dots would hide the line.
_MOST_DOTS = 150
# The height of the band for NaN and infinity, and of the gap below it.
_BAND, _GAP = 18, 12


def chart(
    labels: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    *,
    log: bool = False,
    across: str = "",
    marked: Collection[int] = (),
    width: int = 760,
) -> Markup:
    """A line for each series, with one point for each label. A label shows on pointing at it.

    `across` names the horizontal axis, and `marked` are positions to point out. NaN and infinity
    are crosses in a band above the scale. None, and what a `log` scale cannot show, leave a gap.
    """
    heights = {name: [_height(y, log) for y in ys] for name, ys in series.items()}
    finite = [y for ys in heights.values() for y in ys if y is not None]
    ticks = _ticks(finite, log)
    faults = {
        i: "NaN" if math.isnan(y) else "∞"
        for ys in series.values()
        for i, y in enumerate(ys)
        if y is not None and not math.isfinite(y)
    }
    top = _TOP + _BAND + _GAP if faults else _TOP
    step = (width - _LEFT - _RIGHT) / max(len(labels), 1)

    def x(index: int) -> float:
        return round(_LEFT + (index + 0.5) * step, 2)

    def y(height: float) -> float:
        share = (height - ticks[0]) / (ticks[-1] - ticks[0])
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - top - _BOTTOM), 1)

    lines = []
    for name, ys in heights.items():
        points = [None if h is None else (x(i), y(h)) for i, h in enumerate(ys)]
        runs = [list(run) for shown, run in itertools.groupby(points, bool) if shown]
        dots = [p for run in runs for p in run if len(labels) <= _MOST_DOTS or len(run) == 1]
        lines.append({"name": name, "runs": runs, "dots": dots})
    columns = [
        {
            "x": x(i),
            "label": label,
            "marked": i in marked,
            "numbers": [(name, ys[i]) for name, ys in series.items() if ys[i] is not None],
        }
        for i, label in enumerate(labels)
    ]
    return html.render(
        "chart.svg",
        width=width,
        height=_HEIGHT,
        frame=(_LEFT, _TOP, width - _RIGHT, _HEIGHT - _BOTTOM),
        ticks=[(y(tick), _tick_text(tick, log)) for tick in ticks if finite or not faults],
        band=_BAND,
        faults=[x(i) for i in sorted(faults)],
        fault_kinds=", ".join(sorted(set(faults.values()))),
        lines=lines,
        columns=columns,
        step=round(step, 3),
        across=across,
    )


def _height(y: float | None, log: bool) -> float | None:
    if y is None or not math.isfinite(y) or (log and y <= 0):
        return None
    return math.log10(y) if log else y


def _ticks(heights: Sequence[float], log: bool) -> list[float]:
    """Round numbers that span `heights`; for a log scale, whole exponents."""
    low, high = min(heights, default=0), max(heights, default=1)
    rough = high / 5 - low / 5 or abs(high) / 5 or 1
    unit = 10.0 ** math.floor(math.log10(max(rough, 1e-300)))
    step = next((unit * k for k in (1, 2, 5) if unit * k >= rough), unit * 10)
    step = max(step, 1) if log else step
    first = math.floor(low / step)
    return [k * step for k in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _tick_text(tick: float, log: bool) -> str:
    if log:
        return f"{10**tick:g}" if abs(tick) <= 3 else f"1e{tick:.0f}"
    return f"{tick:.6g}" if abs(tick) < 1e5 else number(tick)
