"""Gradients of pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from graphtap.autodiff.helpers.interpolation import linear_taps
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import send_back
from graphtap.autodiff.helpers.sizes import CHUNK, Size, at_least, in_chunks, scalar
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

_INT = DataType.INT64


@dataclass(frozen=True)
class _Bins:
    """Along one axis of a region, the pixels that each bin reads: bins × taps.

    `slopes` holds the derivatives of `weight` at the region's start and at its end, stacked.
    """

    index: Tensor
    weight: Tensor
    slopes: Tensor


def _aligned_bins(op: Op, box: Tensor, axis: int) -> _Bins:
    """RoiAlign's bins. `box` is x1, y1, x2, y2, and `axis` is 2 for rows or 3 for columns."""
    b, scale, size = op.b, op.attr("spatial_scale", 1.0), op.input.size(axis)
    count = op.attr("output_height" if axis == 2 else "output_width", 1)
    centred = op.attr("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    start, end = (box.op("Gather", i - axis) * scale - 0.5 * centred for i in (3, 5))
    extent = end - start if centred else (end - start).op("Max", 1.0)
    width = extent / count
    stated = op.attr("sampling_ratio", 0)
    samples = box.like(stated) if stated > 0 else width.op("Ceil")
    steps = b.arange(samples.op("Max", 1.0).cast(_INT)).cast(box.dtype) + 0.5
    bins = b.arange(count).cast(box.dtype).unsqueeze(1)
    at = start + bins * width + steps * width / samples.op("Max", 1.0)
    last = scalar(b, size - 1, box.dtype)
    taps = linear_taps(at.op("Clip", 0.0, last)).clamped(size)
    taps = taps.where((at >= -1) & (at <= last + 1) & (samples > 0))
    slope = scale * taps.slope * ((at > 0) & (at < last)).cast(box.dtype)
    # How far a sample follows the end. A region that was widened to one pixel does not.
    follows = (bins + steps / samples.op("Max", 1.0)) / count
    follows = follows * extent.equal(end - start).cast(box.dtype)
    index, weight, to_start, to_end = (
        t.transpose([1, 2, 0]).reshape([count, -1])
        for t in (taps.index, taps.weight, slope * (1 - follows), slope * follows)
    )
    return _Bins(index, weight, b.concat([to_start.unsqueeze(0), to_end.unsqueeze(0)], 0))


def _as_boxes(rows: Tensor, columns: Tensor) -> Tensor:
    """… × (start, end) for each axis, as … × (x1, y1, x2, y2)."""
    return rows.b.concat([columns, rows], -1).op("Gather", [0, 2, 1, 3], axis=-1)


def _through_maximum(
    op: Op, grad: Tensor, images: Tensor, bins_of: Callable[[Tensor, int], _Bins]
) -> list[Tensor]:
    """Each output is the largest weighted pixel of its bin, as in the runtime."""
    b, x, boxes = op.b, wide(op.input), wide(op[1])
    channels, height, width = (x.size(axis) for axis in (1, 2, 3))
    flat = x.reshape([-1])

    def step(i: Tensor) -> list[Tensor]:
        rows, columns = (bins_of(boxes.op("Gather", i), axis) for axis in (2, 3))
        planes = (images.op("Gather", i) * channels + b.arange(channels)) * height * width
        planes, dy = planes.reshape([-1, 1, 1, 1]), wide(grad.op("Gather", i)).unsqueeze(3)

        def crossed(join: Callable[[Tensor, Tensor], Tensor], a: Tensor, c: Tensor) -> Tensor:
            """1 × row bins × column bins × pairs of taps."""
            pairs = join(a.unsqueeze([0, 2, 4]), c.unsqueeze([0, 1, 3]))
            return pairs.op("Reshape", [0, 0, 0, -1])

        places = planes + crossed(Tensor.__add__, rows.index * width, columns.index)
        weights = crossed(Tensor.__mul__, rows.weight, columns.weight)
        best = (flat.op("Gather", places) * weights).op("ArgMax", axis=3)
        winners = places.op("GatherElements", best, axis=3)

        def sent(row: Tensor, column: Tensor) -> Tensor:
            every = crossed(Tensor.__mul__, row, column).expand(places.shape)
            return dy * every.op("GatherElements", best, axis=3)

        found = [winners, sent(rows.weight, columns.weight)]
        if op.needs(1):
            moves = [
                move
                for end in (0, 1)
                for move in (
                    sent(rows.weight, columns.slopes.op("Gather", end)),
                    sent(rows.slopes.op("Gather", end), columns.weight),
                )
            ]
            pixels = flat.op("Gather", winners)
            found.append(b.concat([(move * pixels).sum().unsqueeze(0) for move in moves], 0))
        return found

    winners, updates, *dboxes = b.loop(boxes.size(0), [], step)
    return [send_back(updates, winners, x), *(d.reshape([boxes.size(0), 4]) for d in dboxes)]


def _mean_matrices(op: Op, boxes: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The means along one axis as regions × bins × pixels, and their slopes: regions × 2 × …."""
    b, size, count = op.b, op.input.size(axis), op.output.size(axis)

    def step(i: Tensor) -> list[Tensor]:
        bins = _aligned_bins(op, boxes.op("Gather", i), axis)
        parts = b.concat([bins.weight.unsqueeze(0), bins.slopes], 0)
        parts = parts * 2 / scalar(b, bins.index.size(1), boxes.dtype)
        zeros, places = b.full([3, count, size], 0, boxes.dtype), bins.index.expand([3, 1, 1])
        return [zeros.op("ScatterElements", places, parts, axis=2, reduction="add")]

    stacked = b.loop(boxes.size(0), [], step)[0].reshape([boxes.size(0), 3, count, size])
    return stacked.op("Gather", 0, axis=1), stacked.slice(1, 3, 1)


def _through_mean(op: Op, grad: Tensor) -> list[Tensor]:
    """For each region and channel, y = rows @ x @ columns.T."""
    b, x, boxes, grad = op.b, wide(op.input), wide(op[1]), wide(grad)
    channels, height, width = (x.size(axis) for axis in (1, 2, 3))
    (rows, row_slopes), (columns, column_slopes) = (_mean_matrices(op, boxes, a) for a in (2, 3))
    step = at_least(4 * CHUNK // (channels * width * op.output.size(2)), 16)

    def per_image(n: Tensor, dboxes: Tensor) -> list[Tensor]:
        members = op[2].equal(n).op("NonZero").reshape([-1])
        image = x.op("Gather", n).transpose([1, 0, 2]).reshape([height, channels * width])

        def add_chunk(start: Size, end: Size, total: Tensor, dboxes: Tensor) -> list[Tensor]:
            chosen = members.slice(start, end)
            dy, down, across = (t.op("Gather", chosen) for t in (grad, rows, columns))
            dy = dy.transpose([0, 2, 1, 3]).op("Reshape", [0, -1, dy.size(3)])
            lines = (dy @ across).reshape([-1, channels * width])
            down = down.reshape([-1, height])
            if op.needs(1):
                drows = (lines @ image.transpose([1, 0])).reshape([chosen.size(0), 1, -1, height])
                read = (down @ image).reshape([chosen.size(0), -1, width])
                dcolumns = (dy.transpose([0, 2, 1]) @ read).unsqueeze(1)
                moves = _as_boxes(
                    (drows * row_slopes.op("Gather", chosen)).sum([2, 3]),
                    (dcolumns * column_slopes.op("Gather", chosen)).sum([2, 3]),
                )
                dboxes = dboxes.op("ScatterND", chosen.unsqueeze(1), moves)
            return [total + down.transpose([1, 0]) @ lines, dboxes]

        total, dboxes = in_chunks(b, members.size(0), step, [image.zeros_like(), dboxes], add_chunk)
        return [dboxes, total.reshape([height, channels, width]).transpose([1, 0, 2])]

    dboxes, dx = b.loop(x.size(0), [boxes.zeros_like()], per_image)
    return [dx, dboxes]


@rule("RoiAlign")
def roi_align(op: Op, grad: Tensor) -> list[Tensor]:
    if op.attr("mode", "avg").lower() == "avg":
        return _through_mean(op, grad)
    return _through_maximum(op, grad, op[2], lambda box, axis: _aligned_bins(op, box, axis))


@rule("MaxRoiPool")
def max_roi_pool(op: Op, grad: Tensor) -> Tensor:
    b, scale = op.b, op.attr("spatial_scale", 1.0)

    def bins_of(box: Tensor, axis: int) -> _Bins:
        """`box` is the image's number, then x1, y1, x2, y2."""
        count, size = op.attr("pooled_shape")[axis - 2], op.input.size(axis)
        # The runtime rounds halves away from zero.
        corners = box.op("Sign") * ((box * scale).op("Abs") + 0.5).op("Floor")
        start, end = (corners.op("Gather", i - axis) for i in (4, 6))
        edges = b.arange(count + 1).cast(box.dtype) * ((end - start + 1).op("Max", 1.0) / count)
        first, stop = (
            (start + edge).cast(_INT).op("Max", 0).op("Min", size).unsqueeze(1)
            for edge in (edges.slice(0, -1).op("Floor"), edges.slice(1, count + 1).op("Ceil"))
        )
        longest = (stop - first).reduce("ReduceMax").op("Max", 1)
        index = (first + b.arange(longest)).op("Min", stop - 1).op("Max", 0)
        weight = (stop > first).cast(box.dtype).expand(index.shape)
        return _Bins(index, weight, weight.like(0).expand([2, index.shape]))

    return _through_maximum(op, grad, op[1].op("Gather", 0, axis=1).cast(_INT), bins_of)[0]
