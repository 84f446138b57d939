"""The block diagram. graphlay places the blocks and routes the arrows; it is given only sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from graphtap.analysis.structure.diagram import Block, Repeat, layer_of
from graphtap.analysis.structure.inferred_modules import InferredModule
from graphtap.analysis.structure.tree import UNNAMED
from graphtap.errors import GraphtapError
from graphtap.render import words
from graphtap.render.canvas import FAINT, Canvas, Point, colour, shortened, text_width
from graphtap.render.trees import span

_SIGN, _WASH = 9, "#f5f7fa"
_SPACING = {
    "layer_gap": 20,
    "node_gap": 18,
    "dummy_gap": 14,
    "port_gap": 12,
    "stub": 9,
    "isolated_gap": 18,
    "compound_padding": 21,
    "compound_header": 0,
}
_LONGEST_TITLE = 36
# A figure has no room for the rest.
_SETTINGS = ("type", "in", "out", "kernel", "stride", "heads", "dropout")


class MissingLayoutError(GraphtapError):
    """graphlay is not installed, as on the platforms for which it has no wheel."""


def draw(blocks: Sequence[Block]) -> Canvas:
    try:
        import graphlay
    except ImportError as cause:
        raise MissingLayoutError(
            f"a block diagram needs graphlay, which cannot be imported ({cause}). Run "
            '`pip install "graphlay<0.4"`, which needs a Rust compiler where it has no wheel.'
        ) from cause

    repeats = list(dict.fromkeys(repeat for block in blocks for repeat in _repeats(block.repeat)))
    graph = graphlay.Graph()
    places: dict[Repeat | None, int | None] = {None: None}
    for repeat in repeats:
        # The main line runs down the middle, with the title beside it.
        width = min(2 * text_width(_title(repeat), 12) + 56, 280)
        places[repeat] = graph.node(width=width, height=30, parent=places[repeat.parent])
    index = {}
    for block in blocks:
        (width, height), shape = _size(block), "ellipse" if block.family == "sign" else "box"
        index[block] = graph.node(
            width=width, height=height, shape=shape, parent=places[block.repeat]
        )
    for block in blocks:
        for source in block.sources:
            graph.edge(index[source], index[block])
    options = {"direction": "topbottom", "spacing": _SPACING}
    layout, canvas = graphlay.layout(graph, options=options), Canvas()
    wires = [[_point(point) for point in edge["points"]] for edge in layout.edges]
    centres = {block: _point(layout.nodes[index[block]]["center"]) for block in blocks}
    _tidy_signs(centres, wires)
    boxes = [
        (repeat, _point(placed["center"]), placed["size"]["width"], placed["size"]["height"])
        for repeat, placed in zip(repeats, layout.nodes, strict=False)
    ]
    for repeat, centre, width, height in boxes:
        with canvas.layer(layer_of(repeat.units[0][0])):
            canvas.box(centre, width, height, rx=9, fill=_WASH, stroke="#aab4be")
    for wire in wires:
        canvas.wire(wire)
    for repeat, centre, width, height in boxes:
        _caption(canvas, repeat, wires, centre, width, height)
    for block in blocks:
        with canvas.layer(block.layer):
            _block(canvas, block, centres[block])
    return canvas


def _tidy_signs(centres: Mapping[Block, Point], wires: list[list[Point]]) -> None:
    """Lead one arrow into the side of each sign, which is too small for two from above."""
    for sign, (x, y) in ((b, at) for b, at in centres.items() if b.family == "sign"):
        above = [w for w in wires if math.dist(w[-1], (x, y)) < 1.5 * _SIGN and w[-1][1] < y - 3]
        for wire in list(above):
            if len(wire) < 4 or len(above) < 2 or abs(far := wire[-3][0] - x) < 2.5 * _SIGN:
                continue
            side = x + math.copysign(_SIGN, far), y
            # Where a block is in the way, the arrow comes down close to the sign.
            near = side[0] + math.copysign(11, far)
            ways = [
                [wire[-3], (x + far, y), side],
                [wire[-3], wire[-3], (near, wire[-3][1]), (near, y), side],
            ]
            others = [(centres[b], *_size(b)) for b in centres if b is not sign]
            way = next((w for w in ways if not any(_crosses(w, *box) for box in others)), None)
            if way is None or any(math.dist(w[-1], side) < 3 for w in wires):
                continue
            wire[-3:] = way[1:]
            above.remove(wire)
            for leaving in (w for w in wires if math.dist(w[0], side) < 3 and len(w) > 2):
                fork = y + _SIGN + 7
                leaving[:2] = [(x, y + _SIGN), (x, fork), (leaving[1][0], fork)]
        if len(above) == 1 and all(abs(point[0] - x) <= _SIGN for point in above[0]):
            above[0][:] = [(x, above[0][0][1]), (x, y - _SIGN)]


def _crosses(wire: Sequence[Point], centre: Point, width: float, height: float) -> bool:
    x, y = centre
    return any(
        min(a[0], b[0]) < x + width / 2
        and max(a[0], b[0]) > x - width / 2
        and min(a[1], b[1]) < y + height / 2
        and max(a[1], b[1]) > y - height / 2
        for a, b in itertools.pairwise(wire)
    )


def _point(point: dict[str, Any]) -> Point:
    return float(point["x"]), float(point["y"])


def _repeats(repeat: Repeat | None) -> list[Repeat]:
    """A repeat and those around it, the outermost first."""
    return [] if repeat is None else [*_repeats(repeat.parent), repeat]


def _title(repeat: Repeat) -> str:
    first, *others = repeat.units[0]
    if not any(isinstance(module, InferredModule) for module in repeat.units[0]):
        name = span([module.name for unit in repeat.units for module in unit])
    else:
        name = "" if others or not first.children else first.type.removesuffix(" block")
    return f"{shortened(name, 24)}  × {len(repeat.units)}".strip()


def _caption(
    canvas: Canvas, repeat: Repeat, wires: Sequence[Sequence[Point]], centre: Point, *size: float
) -> None:
    """Label a repeat in a corner that no arrow crosses, with its count alone if need be."""
    (x, y), (width, height) = centre, size
    titles = _title(repeat), f"× {len(repeat.units)}"
    places = [
        (title, (x + side * (width - text_width(title, 12) - 16) / 2, y + end * (height / 2 - 11)))
        for title in titles
        for end in (-1, 1)
        for side in (-1, 1)
    ]

    def crossings(place: tuple[str, Point]) -> int:
        return sum(_crosses(wire, place[1], text_width(place[0], 12) + 4, 16) for wire in wires)

    title, (x, y) = best = min(places, key=crossings)
    with canvas.layer(layer_of(repeat.units[0][0])):
        if crossings(best):
            canvas.box((x, y), text_width(title, 12), 14, fill=_WASH)
        canvas.text((x, y + 4), title, 12, bold=True)


def _lines(block: Block) -> tuple[str, str]:
    settings = words.settings({k: v for k, v in block.settings.items() if k in _SETTINGS})
    name = shortened(block.name, 34)
    title = block.type
    # A layer whose class is unknown is better told by its name.
    if block.type == UNNAMED:
        title, name = (name, block.purpose) if name else (block.purpose or "Block", "")
    shape = words.shape(block.shape) if block.shape else ""
    title, is_long = shortened(title, 56), len(title + settings) > _LONGEST_TITLE
    below = " · ".join(filter(None, (name, settings * is_long, shape)))
    return title if is_long else f"{title} {settings}".strip(), below


def _size(block: Block) -> tuple[float, float]:
    if block.family == "sign":
        return 2 * _SIGN, 2 * _SIGN
    title, below = _lines(block)
    width = max(text_width(title, 13.2), text_width(below, 10)) + 20
    return max(width, 84), 36 if below else 24


def _block(canvas: Canvas, block: Block, centre: Point) -> None:
    if block.family == "sign":
        canvas.sign(centre, block.type, _SIGN)
        return
    (x, y), (width, height), (title, below) = centre, _size(block), _lines(block)
    end = block.family in ("input", "output")
    fill = "white" if end else colour(block.family, 0.7)
    edge = colour(block.family, -0.25)
    canvas.box(centre, width, height, rx=height / 2 if end else 5, fill=fill, stroke=edge)
    canvas.text((x, y + (-2 if below else 4)), title, 12, bold=not end)
    canvas.text((x, y + 11.5), below, 10, fill=FAINT)
