"""Gradients of pooling and unpooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphtap.autodiff.helpers.channels import by_channel
from graphtap.autodiff.helpers.numerics import masked, wide
from graphtap.autodiff.helpers.positions import overwrites, send_back
from graphtap.autodiff.helpers.sizes import fixed, scalar, settled
from graphtap.autodiff.helpers.windows import (
    WindowAxis,
    centred,
    convolve,
    spread,
    stated_axes,
    unframed,
)
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor

# Up to this size, a kernel is not worth trimming to an image whose size only the run will tell.
_SMALL_KERNEL = 32


def _pool_axes(op: Op) -> list[WindowAxis]:
    axes = stated_axes(op, op.input, op.output, op.attr("kernel_shape"))
    mode = op.attr("auto_pad", "")
    if mode.startswith("SAME"):
        # The runtime pads a dilated pool as if it were not dilated.
        needed = [(a.size - 1) // a.stride * a.stride + a.kernel - a.size for a in axes]
        axes = [centred(a, n, mode == "SAME_LOWER") for a, n in zip(axes, needed, strict=True)]
    return [_trimmed(axis) for axis in axes] if op.attr("ceil_mode") else axes


def _trimmed(axis: WindowAxis) -> WindowAxis:
    """The axis without the taps past the image's end. Some models pool with an oversized kernel."""
    assert isinstance(axis.kernel, int)
    inside = settled((axis.size + axis.before - 1) // axis.dilation + 1)
    if isinstance(inside, int):
        return replace(axis, kernel=min(axis.kernel, inside))
    large = axis.kernel > _SMALL_KERNEL
    return replace(axis, kernel=inside.op("Min", axis.kernel)) if large else axis


def _pooled(op: Op, x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """A result of the pool, marked with its true shape.

    Before opset 22, the runtime's shape inference counts a last window that its kernels drop.
    """
    counts = fixed(a.count for a in axes)
    return x.op("Reshape", [0, 0, *counts]) if counts and op.attr("ceil_mode") else x


def _box(like: Tensor, axes: Sequence[WindowAxis], channels: int = 1) -> Tensor:
    return like.like(1).expand([channels, 1, *(a.kernel for a in axes)])


def _share_out(grad: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """For each element, the sum of `grad` over the windows that hold it."""
    batch, channels = grad.size(0), grad.size(1)
    if all(a.dilation == 1 and fixed([a.kernel]) == [a.stride] for a in axes):
        tiles = grad.reshape([batch, channels, *(n for a in axes for n in (a.count, 1))])
        tiles = tiles.expand([n for a in axes for n in (1, a.kernel)])
        return unframed(tiles.reshape([batch, channels, *(a.span for a in axes)]), axes)
    if isinstance(channels, int):
        return spread(grad, _box(grad, axes, channels), axes, channels)
    planes = grad.reshape([batch * channels, 1, *(a.count for a in axes)])
    return spread(planes, _box(grad, axes), axes).reshape(
        [batch, channels, *(a.size for a in axes)]
    )


@rule("AveragePool")
def average_pool(op: Op, grad: Tensor) -> Tensor:
    axes, grad = _pool_axes(op), wide(grad)
    # Pooling ones shows what the runtime divides each window by, however it counts the padding.
    ones = grad.like(1).expand([1, 1, *(a.size for a in axes)])
    inside = convolve(ones, _box(grad, axes), axes).op("Max", 1.0)
    return _share_out(
        grad * (_pooled(op, ones.op("AveragePool", **op.node.attributes), axes) / inside), axes
    )


@rule("GlobalAveragePool")
def global_average_pool(op: Op, grad: Tensor) -> Tensor:
    grad = wide(grad)
    area = scalar(op.b, by_channel(op.input).size(2), grad.dtype)
    return (grad / area).expand(op.input.shape)


@rule("MaxPool")
def max_pool(op: Op, grad: Tensor, *_: Tensor | None) -> Tensor:
    attrs = {k: v for k, v in op.node.attributes.items() if k != "storage_order"}
    x = wide(op.input)
    y, winners = (_pooled(op, t, _pool_axes(op)) for t in op.b.ops("MaxPool", 2, x, **attrs))
    # A window of nothing but padding or -inf has no winner, and its index is meaningless.
    found = y > np.finfo(y.dtype.numpy()).min
    return send_back(wide(grad) * found.cast(y.dtype), winners * found.cast(winners.dtype), x)


@rule("GlobalMaxPool")
def global_max_pool(op: Op, grad: Tensor) -> Tensor:
    x = by_channel(op.input)
    winners = x.op("ArgMax", axis=2)
    return (
        x.zeros_like().op("ScatterElements", winners, by_channel(grad), axis=2).reshape_like(op[0])
    )


@rule(["LpPool", "GlobalLpPool"])
def lp_pool(op: Op, grad: Tensor) -> Tensor:
    x, y, p = wide(op.input), wide(op.output), op.attr("p", 2)
    axes = _pool_axes(op) if op.node.op_type == "LpPool" else []
    y = _pooled(op, y, axes)
    scaled = masked(wide(grad) / y ** (p - 1), y > 0)
    if axes:
        scaled = _share_out(scaled, axes)
    return scaled * (x if p == 2 else x.op("Sign") * x.op("Abs") ** (p - 1))


@rule("MaxUnpool")
def max_unpool(op: Op, grad: Tensor) -> Tensor:
    flat, targets = grad.reshape([-1]), op[1].reshape([-1])
    # Overlapping windows can name one place twice, and then only the last value is kept.
    kept, _ = overwrites(targets, flat)
    return masked(flat.op("Gather", targets), kept).reshape_like(op.input)
