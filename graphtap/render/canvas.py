"""The shapes that figures are made of.

They use plain attributes, with no style sheet, so that editors and LaTeX's converters keep them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from markupsafe import Markup
from rich.cells import cell_len

from graphtap.render import html
from graphtap.render.terminal import safe

Point: TypeAlias = tuple[float, float]

INK, FAINT, WIRE = "#1d2733", "#5d6b7a", "#55626f"
_COLOURS = {
    "conv": "#5b9bd5",
    "upsample": "#4db6ac",
    "dense": "#f0b440",
    "pool": "#e2776a",
    "attention": "#a583d1",
    "recurrent": "#a583d1",
    "concat": "#a583d1",
    "embedding": "#e58fb1",
    "norm": "#8cc17a",
    "activation": "#7cc4d8",
}
_GREY = "#aab4be"
_MARGIN = 14


def colour(family: str, light: float = 0) -> str:
    """A family's colour, mixed with white or, if `light` is negative, with black."""
    base = bytes.fromhex(_COLOURS.get(family, _GREY)[1:])
    mixed = (part + ((255 - part) if light > 0 else part) * light for part in base)
    return "#" + bytes(map(round, mixed)).hex()


def text_width(text: str, size: float) -> float:
    """A generous estimate of a text's width, since the viewer's font is unknown."""
    narrow, wide = sum(c in " .,:;()ijltfrI" for c in text), sum(c in "mwMW→…×" for c in text)
    capitals = sum(c.isupper() for c in text)
    return size * (0.58 * cell_len(safe(text)) - 0.25 * narrow + 0.3 * wide + 0.12 * capitals)


def shortened(text: str, most: int) -> str:
    """`text` cut to `most` characters. It keeps the end, where a model's names differ."""
    if len(text) <= most:
        return text
    tail = text[1 - most :]
    _, dot, whole = text[-most:].partition(".")
    return f"…{whole if dot and len(whole) > most // 3 else tail}"


@dataclass
class _Element:
    tag: str
    attributes: dict[str, Any]
    text: str = ""
    children: list[_Element] = field(default_factory=list)


class Canvas:
    """An SVG drawing that grows to hold whatever is drawn on it."""

    def __init__(self) -> None:
        self._elements: list[_Element] = []
        self._corners: list[Point] = []

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of all that is drawn."""
        xs, ys = zip(*(self._corners or [(0, 0)]), strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    def svg(self, title: str) -> Markup:
        left, top, right, bottom = self.bounds
        box = left - _MARGIN, top - _MARGIN, right - left + 2 * _MARGIN, bottom - top + 2 * _MARGIN
        return html.render(
            "figure.svg", title=title, box=[round(x) for x in box], elements=self._elements
        )

    def _add(self, tag: str, corners: Sequence[Point], text: str = "", **attributes: Any) -> None:
        plain = {
            name.replace("_", "-"): round(value, 1) if isinstance(value, float) else value
            for name, value in attributes.items()
        }
        self._elements.append(_Element(tag, plain, text))
        self._corners += corners

    @contextlib.contextmanager
    def measured(self) -> Iterator[list[Point]]:
        """A context whose list afterwards holds the corners of what was drawn inside it."""
        corners: list[Point] = []
        start = len(self._corners)
        yield corners
        corners += self._corners[start:]

    @contextlib.contextmanager
    def layer(self, path: str) -> Iterator[None]:
        """A context whose shapes stand for a layer. A viewer shows its path on pointing at them."""
        outer, self._elements = self._elements, [_Element("title", {}, path)]
        yield
        outer.append(_Element("g", {"data-layer": path}, children=self._elements))
        self._elements = outer

    def text(
        self,
        at: Point,
        text: str,
        size: float = 11,
        *,
        fill: str = INK,
        anchor: str = "middle",
        bold: bool = False,
    ) -> None:
        (x, y), width = at, text_width(text, size)
        left = x - width * {"start": 0, "middle": 0.5, "end": 1}[anchor]
        style = {"fill": fill, "text_anchor": anchor} | ({"font_weight": "bold"} if bold else {})
        if text:
            corners = [(left, y - size), (left + width, y + 3)]
            self._add("text", corners, text, x=x, y=y, font_size=size, **style)

    def box(self, centre: Point, width: float, height: float, **style: Any) -> None:
        x, y = centre[0] - width / 2, centre[1] - height / 2
        corners = [(x, y), (x + width, y + height)]
        self._add("rect", corners, x=x, y=y, width=width, height=height, **style)

    def polygon(self, points: Sequence[Point], **style: Any) -> None:
        self._add("polygon", points, points=" ".join(map(_spelled, points)), **style)

    def sign(self, centre: Point, sign: str, radius: float) -> None:
        """A circle with a plus, a minus or a cross, which are drawn so that they sit centred."""
        x, y = centre
        self.box(centre, 2 * radius, 2 * radius, rx=radius, fill="white", stroke=WIRE)
        r = radius * (0.4 if sign == "×" else 0.55)
        strokes = {"×": [(r, r), (r, -r)], "+": [(r, 0), (0, r)]}.get(sign, [(r, 0)])
        for dx, dy in strokes:
            self.wire([(x - dx, y - dy), (x + dx, y + dy)], head=False, stroke=INK)

    def wire(self, points: Sequence[Point], *, head: bool = True, stroke: str = WIRE) -> None:
        """A line with rounded corners, and an arrow's head at its end."""
        points = [p for p, before in zip(points, [None, *points], strict=False) if p != before]
        if len(points) < 2:
            return
        tip = points[-1]
        if head:
            back = _towards(tip, points[-2], 6, 1)
            dx, dy = (tip[0] - back[0]) * 0.45, (tip[1] - back[1]) * 0.45
            wings = [(back[0] - dy, back[1] + dx), (back[0] + dy, back[1] - dx)]
            self.polygon([tip, *wings], fill=stroke)
            points[-1] = back
        path = [f"M{_spelled(points[0])}"]
        for before, corner, after in zip(points, points[1:], points[2:], strict=False):
            enter, leave = _towards(corner, before, 7), _towards(corner, after, 7)
            path.append(f"L{_spelled(enter)} Q{_spelled(corner)} {_spelled(leave)}")
        path.append(f"L{_spelled(points[-1])}")
        self._add("path", points, d=" ".join(path), fill="none", stroke=stroke, stroke_width=1.1)


def _towards(start: Point, end: Point, distance: float, most: float = 0.5) -> Point:
    share = min(distance / (math.dist(start, end) or 1), most)
    return start[0] + (end[0] - start[0]) * share, start[1] + (end[1] - start[1]) * share


def _spelled(point: Point) -> str:
    return f"{round(point[0], 1):g},{round(point[1], 1):g}"
