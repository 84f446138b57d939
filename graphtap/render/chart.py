"""A small line chart, as SVG that a page shows and can save."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from markupsafe import Markup

from graphtap.render import html
from graphtap.render.canvas import shortened, text_width
from graphtap.render.terminal import number

_PLOT_HEIGHT, _LEFT, _RIGHT, _LINE = 190, 72, 12, 18
# The angle of the names below the plot, the room between two, and their greatest length.
_SLANT, _NAME_GAP, _LONGEST_NAME = 45, 22, 28
# With more points than this, dots would hide the line.
_MOST_DOTS = 150
# The height of the band for NaN and infinity, and of the gap below it.
_BAND, _GAP = 18, 12


def chart(
    labels: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    *,
    title: str,
    across: str,
    up: str,
    log: bool = False,
    errors: Mapping[str, Sequence[float | None]] | None = None,
    marked: Collection[int] = (),
    mark: str = "",
    width: int = 760,
) -> Markup:
    """A line for each series, with one point for each label. As many labels show as have room.

    `across` and `up` name the axes. `errors` are the standard errors of some series. `marked` are
    positions to point out, and `mark` says why. NaN and infinity are crosses in a band above the
    scale. None, and what a `log` scale cannot show, leave a gap.
    """
    bars = {
        name: [
            (i, _height(y - e, log), _height(y + e, log))
            for i, (y, e) in enumerate(zip(series[name], spreads, strict=True))
            if y is not None and e is not None
        ]
        for name, spreads in (errors or {}).items()
    }
    heights = {name: [_height(y, log) for y in ys] for name, ys in series.items()}
    finite = [y for ys in heights.values() for y in ys if y is not None]
    finite += [y for each in bars.values() for _, *ends in each for y in ends if y is not None]
    ticks = _ticks(finite, log)
    faults = {
        i: "NaN" if math.isnan(y) else "∞"
        for ys in series.values()
        for i, y in enumerate(ys)
        if y is not None and not math.isfinite(y)
    }
    names = _names(labels, marked, (width - _LEFT - _RIGHT) * 0.9)
    lean = math.sin(math.radians(_SLANT))
    reaches = {i: lean * text_width(text, 11) for i, text in names.items()}
    rough = (width - _LEFT - _RIGHT) * 0.9 / max(len(labels), 1)
    left = round(max([_LEFT, *(reach - (i + 0.5) * rough + 4 for i, reach in reaches.items())]))
    explained: dict[int | str, str] = dict(enumerate(series))
    explained |= {"bar": "± one standard error"} if any(bars.values()) else {}
    explained |= {"mark": mark} if marked else {}
    explained |= {"cross": "NaN or infinite"} if faults else {}
    keys = _keys(explained, left, width)
    frame_top = keys[-1][1] + 14
    top = frame_top + _BAND + _GAP if faults else frame_top
    bottom, step = top + _PLOT_HEIGHT, (width - left - _RIGHT) / max(len(labels), 1)

    def x(index: int) -> float:
        return round(left + (index + 0.5) * step, 2)

    def y(height: float) -> float:
        return round(bottom - (height - ticks[0]) / (ticks[-1] - ticks[0]) * _PLOT_HEIGHT, 1)

    lines = []
    for name, ys in heights.items():
        points = [None if h is None else (x(i), y(h)) for i, h in enumerate(ys)]
        runs = [list(run) for shown, run in itertools.groupby(points, bool) if shown]
        dots = [p for run in runs for p in run if len(labels) <= _MOST_DOTS or len(run) == 1]
        spans = [
            (x(i), y(a), y(b)) for i, a, b in bars.get(name, ()) if not (a is None or b is None)
        ]
        lines.append({"runs": runs, "dots": dots, "bars": spans})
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
        height=round(bottom + max(reaches.values(), default=0) + 36),
        frame=(left, frame_top, width - _RIGHT, bottom),
        title=title,
        keys=keys,
        names=[(x(i), text) for i, text in names.items()],
        slant=_SLANT,
        up=f"{up} (log scale)" if log else up,
        ticks=[(y(tick), _tick_text(tick, log)) for tick in ticks if finite or not faults],
        band=_BAND,
        faults=[x(i) for i in sorted(faults)],
        fault_kinds=", ".join(sorted(set(faults.values()))),
        lines=lines,
        columns=columns,
        step=round(step, 3),
        across=across,
    )


def _names(labels: Sequence[str], marked: Collection[int], room: float) -> dict[int, str]:
    """The labels that have room, by position. Marked ones come first, and then both ends."""
    apart = _NAME_GAP * len(labels) / room
    found: dict[int, str] = {}
    ends = [0, len(labels) - 1] if labels else []
    for i in [*sorted(marked), *ends, *range(0, len(labels), max(math.ceil(apart), 1))]:
        if all(abs(i - other) >= apart for other in found):
            found[i] = shortened(labels[i], _LONGEST_NAME)
    return dict(sorted(found.items()))


def _keys(
    explained: Mapping[int | str, str], left: int, width: int
) -> list[tuple[float, float, int | str, str]]:
    """The place of each entry of the legend, in as many lines as it takes."""
    found, x, y = [], float(left), 14.0
    for kind, text in explained.items():
        own = text_width(text, 13) + 32
        x, y = (left, y + _LINE) if x > left and x + own > width else (x, y)
        found.append((round(x, 1), y, kind, text))
        x += own
    return found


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
