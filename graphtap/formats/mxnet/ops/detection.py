"""Anchors, boxes, regions and non-maximum suppression."""

from __future__ import annotations

import math

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops.registry import (
    SymbolOp,
    Unsupported,
    detached,
    lowers,
    product,
    reshape,
    shape,
    sizes,
    with_shape,
)
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import DataType


def _real(op: SymbolOp, size: int | Tensor) -> Tensor:
    return op.b.ints([size]).cast(DataType.FLOAT)


@lowers("_contrib_MultiBoxPrior")
def _anchors(op: SymbolOp) -> Tensor:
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
    """Greedy non-maximum suppression over images × boxes, given as corners, the best first.

    NonMaxSuppression would flip a box whose corners are swapped, and takes no class for each box.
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
        return [with_shape(alive & ~beaten, shape(valid))]

    trips = valid.cast(DataType.INT64).sum([1]).reduce("ReduceMax")
    return with_shape(b.loop(trips, [valid], step)[0], shape(valid))


def _rows(x: Tensor, order: Tensor) -> Tensor:
    places = order.unsqueeze([2]).expand([1, 1, x.size(2)])
    return with_shape(x.op("GatherElements", places, axis=1), shape(x))


def _best_first(keys: Tensor) -> Tensor:
    """Sorts by falling key. Equal keys keep their order."""
    return with_shape(keys.b.ops("TopK", 2, keys, [keys.size(1)], axis=1)[1], shape(keys))


@lowers("_contrib_box_nms")
def _box_nms(op: SymbolOp) -> Tensor:
    """Rows that survive come first, by score, and the rest are -1."""
    b, x, attrs = op.b, op.ranked(2, 3, 4, 5), op.attrs
    start, score = (
        attrs.integer("coord_start", 2, least=0),
        attrs.integer("score_index", 1, least=0),
    )
    label, background = attrs.integer("id_index", -1), attrs.integer("background_id", -1)
    given, wanted = (attrs.choice(name, "corner center") for name in ("in_format", "out_format"))
    needed = max(start + 4, score + 1, label + 1)
    op.require(shape(x)[-1], "at least", needed, "reads <wanted> columns of <found>")
    rows = reshape(x, [product(sizes(x)[:-2]), *sizes(x)[-2:]])

    def classes(table: Tensor) -> Tensor:
        return table.op("Gather", label, axis=2).cast(DataType.INT64)

    scores = rows.op("Gather", score, axis=2)
    valid = scores > attrs.number("valid_thresh", 0.0)
    if label >= 0:
        valid = valid & ~classes(rows).equal(background)
    order = _best_first(b.where(valid, scores, -math.inf))
    rows, valid = (
        _rows(rows, order),
        with_shape(valid.op("GatherElements", order, axis=1), shape(order)),
    )
    if (most := attrs.integer("topk", -1)) > 0:
        valid = with_shape(valid & (b.arange(rows.size(1)) < most), shape(order))
    boxes = rows.slice(start, start + 4, 2)
    by_class = classes(rows) if label >= 0 and not attrs.flag("force_suppress") else None
    limit = attrs.number("overlap_thresh", 0.5)
    alive = _survivors(valid, _converted(boxes, given, "corner"), by_class, limit)
    if given != wanted:
        # MXNet leaves a box whose first coordinate is negative as it is.
        boxes = b.where(boxes.slice(0, 1, 2) < 0, boxes, _converted(boxes, given, wanted))
        parts = [rows.slice(0, start, 2), boxes, rows.slice(start + 4, END, 2)]
        rows = with_shape(b.concat(parts, 2), shape(rows))
    rows = with_shape(b.where(alive.unsqueeze([2]), rows, -1), shape(rows))
    return reshape(_rows(rows, _best_first(alive.cast(DataType.FLOAT))), sizes(x))


def _decoded(offsets: Tensor, anchors: Tensor, scales: list[float], most: float = -1) -> Tensor:
    """Corners, from offsets to anchors that are centres and sizes."""
    offsets = offsets * offsets.b.const(scales, offsets.dtype)
    centre, extent, growth = anchors.slice(0, 2, 2), anchors.slice(2, 4, 2), offsets.slice(2, 4, 2)
    growth = growth.op("Min", most) if most > 0 else growth
    parts = [centre + offsets.slice(0, 2, 2) * extent, growth.op("Exp") * extent]
    return with_shape(_converted(offsets.b.concat(parts, 2), "center", "corner"), shape(offsets))


@lowers("_contrib_box_decode")
def _box_decode(op: SymbolOp) -> Tensor:
    count, boxes, _ = shape(op.ranked(3))
    offsets, anchors = op.shaped(0, (count, boxes, 4)), op.shaped(1, (1, boxes, 4))
    anchors = _converted(anchors, op.attrs.choice("format", "center corner"), "center")
    scales = [op.attrs.number(f"std{index}", 1.0) for index in range(4)]
    return detached(_decoded(offsets, anchors, scales, op.attrs.number("clip", -1.0)))


@lowers("_contrib_MultiBoxDetection")
def _detections(op: SymbolOp) -> Tensor:
    """Rows of class, score and corners. A box that is suppressed keeps its row, as class -1."""
    b, attrs, chances = op.b, op.attrs, op.ranked(3)
    count, _, boxes = shape(chances)
    offsets = reshape(op.shaped(1, (count, boxes * 4)), [chances.size(0), chances.size(2), 4])
    anchors = _converted(op.shaped(2, (1, boxes, 4)), "corner", "center")
    corners = _decoded(offsets, anchors, attrs.numbers("variances", [0.1, 0.1, 0.2, 0.2]))
    corners = corners.op("Clip", 0.0, 1.0) if attrs.flag("clip", True) else corners
    objects = chances.slice(1, END, 1)
    scores = objects.reduce("ReduceMax", [1])
    classes = objects.op("ArgMax", axis=1, keepdims=0).cast(chances.dtype)
    rows = b.concat([classes.unsqueeze([2]), scores.unsqueeze([2]), corners], 2)
    valid = with_shape(scores >= attrs.number("threshold", 0.01), (count, boxes))
    rows = with_shape(b.where(valid.unsqueeze([2]), rows, -1), (count, boxes, 6))
    packed, limit = (
        _rows(rows, _best_first(valid.cast(rows.dtype))),
        attrs.number("nms_threshold", 0.5),
    )
    if not 0 < limit <= 1:
        return detached(packed)
    rows = _rows(rows, _best_first(with_shape(b.where(valid, scores, -math.inf), shape(valid))))
    classes = rows.op("Gather", 0, axis=2)
    valid = classes >= 0
    if (most := attrs.integer("nms_topk", -1)) > 0:
        # MXNet sorts only the rows that it keeps.
        kept = b.arange(rows.size(1)) < most
        valid, rows = valid & kept, b.where(kept.unsqueeze([1]), rows, packed)
    by_class = None if attrs.flag("force_suppress") else classes
    alive = _survivors(with_shape(valid, (count, boxes)), rows.slice(2, 6, 2), by_class, limit)
    parts = [b.where(alive, classes, -1).unsqueeze([2]), rows.slice(1, 6, 2)]
    return detached(with_shape(b.concat(parts, 2), (count, boxes, 6)))


@lowers("_contrib_ROIAlign")
def _regions(op: SymbolOp) -> Tensor:
    """The regions of interest, each as the number of its image and its corners."""
    x, grid = op.ranked(4), op.attrs.integers("pooled_size", least=1)
    if len(grid) != 2:
        raise NodeError("needs a pooled_size of two numbers")
    if op.attrs.flag("position_sensitive"):
        raise Unsupported("position_sensitive")
    count = shape(op[1])[0]
    regions = detached(op.shaped(1, (count, 5)))
    y = x.op(
        "RoiAlign",
        regions.slice(1, 5, 1),
        regions.op("Gather", 0, axis=1).cast(DataType.INT64),
        output_height=grid[0],
        output_width=grid[1],
        sampling_ratio=max(op.attrs.integer("sample_ratio", -1), 0),
        spatial_scale=op.attrs.number("spatial_scale"),
        coordinate_transformation_mode=("" if op.attrs.flag("aligned") else "output_")
        + "half_pixel",
    )
    return with_shape(y, (count, shape(x)[1], *grid))
