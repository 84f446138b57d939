"""Resize, which is a linear map along each axis in turn.

The weights are not worked out here. The operator resizes a small probe with the node's own
attributes, which shows them as the runtime has them, in every mode and with every rounding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.sizes import either
from graphtap.autodiff.registry import Op, rule
from graphtap.errors import GradientError
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import DataType

# Up to this length, a product with the whole matrix is faster than adding up its band.
_LONGEST_DENSE = 1024
_FLOAT, _INT = DataType.FLOAT, DataType.INT64
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")}


@dataclass(frozen=True)
class _Resizing:
    """The node's settings for every axis. `targets` are sizes if they are integers, else scales."""

    op: Op
    targets: Tensor
    starts: Tensor
    ends: Tensor
    scales: Tensor
    # The axis whose scale the others take, where the aspect ratio is kept.
    reference_axis: Tensor | None

    def resize(self, probe: Tensor, axis: Tensor, **changes: object) -> Tensor:
        """Each row of the matrix `probe`, resized as `axis` is."""
        op, b = self.op, self.op.b
        # A second axis that changes keeps the runtime from copying a probe that keeps its length.
        other, height = b.const([2], self.targets.dtype), b.const(1)
        if self.reference_axis is not None:
            other, height = (
                _at(self.targets, self.reference_axis),
                _at(op.input.shape, self.reference_axis),
            )
        targets = b.concat([other, _at(self.targets, axis)], 0)
        zero, one = b.const([0], _FLOAT), b.const([1], _FLOAT)
        roi = b.concat([zero, _at(self.starts, axis), one, _at(self.ends, axis)], 0)
        image = probe.unsqueeze([0, 2]).expand([1, 1, height, 1])
        wanted = (None, targets) if targets.dtype == _INT else (targets, None)
        attrs = {**op.node.attributes, "axes": [2, 3], "extrapolation_value": 0.0, **changes}
        return image.op("Resize", roi, *wanted, **attrs).op("Gather", 0, axis=2).squeeze(0)


def _at(vector: Tensor, axis: Tensor) -> Tensor:
    return vector.op("Gather", axis.unsqueeze(0))


def _resizing(op: Op) -> _Resizing:
    b, shape = op.b, op.input.shape
    axes = b.ints(op.attr("axes")) if op.attr("axes") else b.arange(shape.size(0))
    zeros, ones = (b.full([shape.size(0)], fill, _FLOAT) for fill in (0, 1))

    def placed(values: Tensor, default: Tensor) -> Tensor:
        return default.op("ScatterElements", axes, values.cast(default.dtype))

    starts, ends = zeros, ones
    if op.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        starts = placed(op[1].slice(0, axes.size(0)), zeros)
        ends = placed(op[1].slice(axes.size(0), END), ones)
    sizes = op.optional(3)
    if sizes is None or sizes.dims == (0,):
        scales = placed(op[2], ones)
        return _Resizing(op, scales, starts, ends, scales, None)
    ratios = sizes.cast(_FLOAT) / shape.op("Gather", axes).cast(_FLOAT)
    policy, reference_axis = op.attr("keep_aspect_ratio_policy", "stretch"), None
    if policy != "stretch":
        if min(op.attr("axes") or [0]) < 0:
            raise GradientError(
                f"the Resize node {op.node.name!r} keeps the aspect ratio over negative `axes`, "
                "which ONNX Runtime overlooks. Count the axes from the front."
            )
        pick = ratios.op("ArgMin" if policy == "not_larger" else "ArgMax", keepdims=0)
        reference_axis, ratios = (
            axes.op("Gather", pick),
            ratios.op("Gather", pick).expand(axes.shape),
        )
    return _Resizing(op, placed(sizes, shape), starts, ends, placed(ratios, ones), reference_axis)


def _taps(resizing: _Resizing, axis: Tensor, size: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs that each of `count` outputs reads, and their weights: both taps × `count`."""
    op, places = resizing.op, resizing.op.b.arange(size)
    mode = op.attr("mode", "nearest")
    changes = {"mode": "nearest", "nearest_mode": "round_prefer_floor"} if mode != "nearest" else {}
    plain = dict.fromkeys(["antialias", "exclude_outside"])
    # Counted from 1, since an output outside the crop is 0.
    numbers = (places + 1).cast(_FLOAT).unsqueeze(0)
    nearest = resizing.resize(numbers, axis, **changes, **plain).cast(_INT) - 1
    if mode == "nearest":
        return nearest.op("Max", 0), (nearest >= 0).cast(_FLOAT)
    radius = op.b.const(2 if mode == "cubic" else 1)
    if op.attr("antialias", 0):
        radius = radius * (2 * size // (2 * count - 1) + 1) + 1
    # Each probe is 1 at every `period`-th input. An output reads at most one of those, so its
    # result is that input's weight.
    period = 2 * radius + 1
    phases = op.b.arange(period).unsqueeze(1)
    weights = resizing.resize((places % period).equal(phases).cast(_FLOAT), axis)
    first = nearest - radius
    inputs = first + (phases - first) % period
    return inputs.op("Max", 0).op("Min", size - 1), weights


def _transposed(grad: Tensor, places: Tensor, weights: Tensor, size: Tensor) -> Tensor:
    """Take `grad`, which is outer × count × inner, back to outer × `size` × inner."""
    b, weights = grad.b, weights.cast(grad.dtype)
    outer, count, inner = (grad.shape.op("Gather", axis) for axis in range(3))

    def dense() -> Tensor:
        zeros = b.full([size, count], 0, grad.dtype)
        matrix = zeros.op("ScatterElements", places, weights, reduction="add")
        return either(
            inner.equal(1),
            lambda: (grad.reshape([outer, count]) @ matrix.transpose([1, 0])).unsqueeze(2),
            lambda: matrix @ grad,
        )

    def add_tap(tap: Tensor, total: Tensor) -> list[Tensor]:
        targets = places.op("Gather", tap).unsqueeze(1).expand(grad.shape)
        updates = grad * weights.op("Gather", tap).unsqueeze(1)
        return [total.op("ScatterElements", targets, updates, axis=1, reduction="add")]

    def banded() -> Tensor:
        return b.loop(places.size(0), [b.full([outer, size, inner], 0, grad.dtype)], add_tap)[0]

    return either(size <= _LONGEST_DENSE, dense, banded)


def _through_axis(resizing: _Resizing, axis: Tensor, grad: Tensor) -> Tensor:
    """The gradient through one axis.

    `grad` is flat, with the input's sizes before `axis` and the output's from there on.
    """
    before, after = resizing.op.input.shape, resizing.op.output.shape
    size, count = before.op("Gather", axis), after.op("Gather", axis)

    def resized() -> Tensor:
        outer = before.slice(0, axis).reduce("ReduceProd")
        inner = after.slice(axis + 1, END).reduce("ReduceProd")
        places, weights = _taps(resizing, axis, size, count)
        return _transposed(grad.reshape([outer, count, inner]), places, weights, size).reshape([-1])

    # The runtime copies a tensor whose shape stays, whatever the scales and the crop.
    copied = (before - after).op("Abs").sum().equal(0)
    return either(copied | resizing.scales.op("Gather", axis).equal(1), lambda: grad, resized)


def _is_kept(op: Op, axis: int) -> bool:
    """Whether an axis is known before the run to have a scale of 1."""
    x, y, scales = op.input, op.output, op.optional(2)
    assert x.rank is not None
    axes = [a % x.rank for a in op.attr("axes") or range(x.rank)]
    if axis not in axes:
        return True
    if scales is not None and scales.constant is not None and scales.constant.size:
        return bool(scales.constant[axes.index(axis)] == 1)
    stretched = op.optional(3) is not None and "keep_aspect_ratio_policy" not in op.node.attributes
    return stretched and None not in (x.dims, y.dims) and x.dims[axis] == y.dims[axis]  # type: ignore[index]


def _repeats(op: Op) -> list[int] | None:
    """How often each pixel is repeated along each spatial axis, if the node does no more."""
    scales = op.optional(2)
    known = None if scales is None or op.attr("axes") else scales.constant
    if known is None or not 3 <= known.size <= 5 or op.attr("mode", "nearest") != "nearest":
        return None
    rounding = (
        op.attr("coordinate_transformation_mode", "half_pixel"),
        op.attr("nearest_mode", "round_prefer_floor"),
    )
    whole = known[0] == known[1] == 1 and not (known % 1).any()
    return [int(n) for n in known[2:]] if whole and rounding in _REPEATING else None


@rule("Resize")
def resize(op: Op, grad: Tensor) -> Tensor:
    if grad.dtype != DataType.DOUBLE and (repeats := _repeats(op)):
        means = wide(grad).op("AveragePool", kernel_shape=repeats, strides=repeats)
        return means * math.prod(repeats)
    resizing, x, flat = _resizing(op), op.input, wide(grad).reshape([-1])
    if x.rank is None:
        (flat,) = op.b.loop(
            x.shape.size(0), [flat], lambda i, g: [_through_axis(resizing, i, g)], reshapes=True
        )
    for axis in range(x.rank or 0):
        if not _is_kept(op, axis):
            flat = _through_axis(resizing, op.b.const(axis), flat)
    return flat.reshape_like(x)
