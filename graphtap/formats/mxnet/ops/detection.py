"""Anchors and non-maximum suppression."""

from __future__ import annotations

import math

from graphtap.formats.mxnet.ops.registry import (
    Op,
    lowers,
    product,
    reshape,
    shape,
    sizes,
    vouch,
)
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import DataType


def _real(op: Op, size: int | Tensor) -> Tensor:
    return op.b.ints([size]).cast(DataType.FLOAT)


@lowers("_contrib_MultiBoxPrior")
def _anchors(op: Op) -> Tensor:
    b, x = op.b, op.ranked(4)
    scales, ratios = op.attrs.numbers("sizes", [1.0]), op.attrs.numbers("ratios", [1.0])
    steps, offsets = op.attrs.numbers("steps", [-1.0, -1.0]), op.attrs.numbers("offsets", [0.5] * 2)
    height, width = sizes(x)[2:]

    def centres(size: int | Tensor, index: int) -> Tensor:
        step = steps[index] if min(steps) > 0 else 1 / _real(op, size)
        return (b.arange(size).cast(DataType.FLOAT) + offsets[index]) * step

    kinds = [(scale, ratios[0]) for scale in scales] + [(scales[0], r) for r in ratios[1:]]
    across = b.const([s * math.sqrt(r) / 2 for s, r in kinds], DataType.FLOAT)
    across = across * _real(op, height) / _real(op, width)
    down = b.const([s / math.sqrt(r) / 2 for s, r in kinds], DataType.FLOAT)
    ys, xs = centres(height, 0).unsqueeze([1, 2]), centres(width, 1).unsqueeze([1])
    sides = [xs - across, ys - down, xs + across, ys + down]
    boxes = b.concat([s.expand([height, width, len(kinds)]).unsqueeze([3]) for s in sides], 3)
    boxes = reshape(boxes, [1, height * width * len(kinds), 4])
    return (boxes.op("Clip", 0.0, 1.0) if op.attrs.flag("clip") else boxes).cast(x.dtype)


def _converted(boxes: Tensor, given: str, wanted: str) -> Tensor:
    if given == wanted:
        return boxes
    a, b = boxes.slice(0, 2, -1), boxes.slice(2, 4, -1)
    parts = [a - b / 2, a + b / 2] if wanted == "corner" else [(a + b) / 2, b - a]
    return boxes.b.concat(parts, 2)


def _area(extent: Tensor) -> Tensor:
    sides = extent.op("Max", extent.like(0))
    return sides.op("Gather", 0, axis=2) * sides.op("Gather", 1, axis=2)


def _survivors(valid: Tensor, boxes: Tensor, classes: Tensor | None, limit: float) -> Tensor:
    """Greedy suppression over images × boxes, which are corners, the best first.

    NonMaxSuppression would turn an inside-out box round, and knows no class for each box.
    """
    b = valid.b
    low, high = boxes.slice(0, 2, 2), boxes.slice(2, 4, 2)
    area, places = _area(high - low), b.arange(valid.size(1))

    def step(index: Tensor, alive: Tensor) -> list[Tensor]:
        def own(x: Tensor) -> Tensor:
            return x.op("Gather", index.unsqueeze([0]), axis=1)

        shared = _area(high.op("Min", own(high)) - low.op("Max", own(low)))
        beaten = (shared / (area + own(area) - shared) > limit) & own(alive) & (places > index)
        if classes is not None:
            beaten = beaten & classes.equal(own(classes))
        return [vouch(alive & ~beaten, shape(valid))]

    trips = valid.cast(DataType.INT64).sum([1]).reduce("ReduceMax")
    return vouch(b.loop(trips, [valid], step)[0], shape(valid))


def _rows(x: Tensor, order: Tensor) -> Tensor:
    places = order.unsqueeze([2]).expand([1, 1, x.size(2)])
    return vouch(x.op("GatherElements", places, axis=1), shape(x))


def _best_first(keys: Tensor) -> Tensor:
    """Equal keys keep their order."""
    return vouch(keys.b.ops("TopK", 2, keys, [keys.size(1)], axis=1)[1], shape(keys))


@lowers("_contrib_box_nms")
def _box_nms(op: Op) -> Tensor:
    """Rows that survive come first, by score, and the rest are -1."""
    b, x, attrs = op.b, op.ranked(2, 3, 4, 5), op.attrs
    start, score = (
        attrs.integer("coord_start", 2, least=0),
        attrs.integer("score_index", 1, least=0),
    )
    label, background = attrs.integer("id_index", -1), attrs.integer("background_id", -1)
    given, wanted = (attrs.choice(name, "corner center") for name in ("in_format", "out_format"))
    needed = max(start + 4, score + 1, label + 1)
    op.demand(shape(x)[-1], "at least", needed, "reads <wanted> columns of <found>")
    rows = reshape(x, [product(sizes(x)[:-2]), *sizes(x)[-2:]])

    def classes(table: Tensor) -> Tensor:
        return table.op("Gather", label, axis=2).cast(DataType.INT64)

    scores = rows.op("Gather", score, axis=2)
    valid = scores > attrs.number("valid_thresh", 0.0)
    if label >= 0:
        valid = valid & ~classes(rows).equal(background)
    order = _best_first(b.where(valid, scores, -math.inf))
    rows, valid = _rows(rows, order), vouch(valid.op("GatherElements", order, axis=1), shape(order))
    if (most := attrs.integer("topk", -1)) > 0:
        valid = vouch(valid & (b.arange(rows.size(1)) < most), shape(order))
    boxes = rows.slice(start, start + 4, 2)
    by_class = classes(rows) if label >= 0 and not attrs.flag("force_suppress") else None
    limit = attrs.number("overlap_thresh", 0.5)
    alive = _survivors(valid, _converted(boxes, given, "corner"), by_class, limit)
    if given != wanted:
        # MXNet leaves a box whose first coordinate is negative as it is.
        boxes = b.where(boxes.slice(0, 1, 2) < 0, boxes, _converted(boxes, given, wanted))
        parts = [rows.slice(0, start, 2), boxes, rows.slice(start + 4, END, 2)]
        rows = vouch(b.concat(parts, 2), shape(rows))
    rows = vouch(b.where(alive.unsqueeze([2]), rows, -1), shape(rows))
    return reshape(_rows(rows, _best_first(alive.cast(DataType.FLOAT))), sizes(x))
