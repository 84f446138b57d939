"""The block diagram. graphlay places the blocks and routes the arrows; it is given only sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphtap.analysis.diagram import Block, Frame
from graphtap.render import words
from graphtap.render.canvas import FAINT, Canvas, Point, colour, shortened, text_width
from graphtap.render.trees import span

_SIGN = 9
_SPACING = {
    "layer_gap": 20,
    "node_gap": 18,
    "dummy_gap": 14,
    "port_gap": 12,
    "stub": 9,
    "isolated_gap": 18,
    "compound_padding": 14,
    "compound_header": 14,
}
# A figure has no room for the rest.
_SETTINGS = ("type", "in", "out", "kernel", "stride", "heads", "dropout")


def draw(blocks: Sequence[Block], across: bool = False) -> Canvas:
    """From top to bottom, or `across` from left to right."""
    import graphlay

    frames = list(dict.fromkeys(frame for block in blocks for frame in _frames(block.frame)))
    graph = graphlay.Graph()
    places: dict[Frame | None, int | None] = {None: None}
    for frame in frames:
        width = text_width(_title(frame), 12) + 24
        places[frame] = graph.node(width=width, height=30, parent=places[frame.parent])
    index = {}
    for block in blocks:
        (width, height), shape = _size(block), "ellipse" if block.family == "sign" else "box"
        index[block] = graph.node(
            width=width, height=height, shape=shape, parent=places[block.frame]
        )
    for block in blocks:
        for source in block.sources:
            graph.edge(index[source], index[block])
    options = {"direction": "leftright" if across else "topbottom", "spacing": _SPACING}
    layout, canvas = graphlay.layout(graph, options=options), Canvas()
    for frame, placed in zip(frames, layout.nodes, strict=False):
        _frame(canvas, frame, _point(placed["center"]), **placed["size"])
    for edge in layout.edges:
        canvas.wire([_point(point) for point in edge["points"]])
    for block in blocks:
        with canvas.layer(block.layer):
            _block(canvas, block, _point(layout.nodes[index[block]]["center"]))
    return canvas


def _point(point: dict[str, Any]) -> Point:
    return float(point["x"]), float(point["y"])


def _frames(frame: Frame | None) -> list[Frame]:
    """The outermost first."""
    return [] if frame is None else [*_frames(frame.parent), frame]


def _title(frame: Frame) -> str:
    return f"× {len(frame.units)}"


def _frame(canvas: Canvas, frame: Frame, centre: Point, width: float, height: float) -> None:
    name = span([module.name for unit in frame.units for module in unit])
    with canvas.layer(frame.units[0][0].path):
        canvas.box(centre, width, height, rx=9, fill="#f5f7fa", stroke="#aab4be")
        x, y = centre[0] - width / 2 + 9, centre[1] - height / 2 + 17
        canvas.text(
            (x, y), f"{_title(frame)}  {shortened(name, 24)}", 12, anchor="start", bold=True
        )


def _lines(block: Block) -> tuple[str, str]:
    settings = words.settings({k: v for k, v in block.settings.items() if k in _SETTINGS})
    name = shortened(block.name, 34)
    # A layer whose class is unknown is better told by its name.
    title, name = (name, "") if block.type == "Module" and name else (block.type, name)
    shape = words.shape(block.shape) if block.shape else ""
    return f"{shortened(title, 34)} {settings}".strip(), " · ".join(filter(None, (name, shape)))


def _size(block: Block) -> tuple[float, float]:
    if block.family == "sign":
        return 2 * _SIGN, 2 * _SIGN
    title, below = _lines(block)
    width = max(text_width(title, 12.5), text_width(below, 10)) + 20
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
