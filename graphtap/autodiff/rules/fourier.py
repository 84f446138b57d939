"""Fourier transforms. The last axis holds a real part, and an imaginary one if it has length 2."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import product, ungather
from graphtap.autodiff.helpers.sizes import either, scalar
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


def _cut_to(x: Tensor, shape: Tensor) -> Tensor:
    """`x` cut, or filled up with zeros, at the end of each axis."""
    return x.op("Pad", [shape * 0, shape - x.shape])


def _with_length(x: Tensor, axis: Tensor, length: Tensor) -> Tensor:
    return _cut_to(x, x.shape.op("ScatterElements", x.b.ints(axis), x.b.ints(length)))


def _transposed_dft(grad: Tensor, axis: Tensor, length: Tensor) -> Tensor:
    """The transpose of the forward transform. The bins that a one-sided one drops count as 0."""
    return _with_length(grad, axis, length).op("DFT", None, axis, inverse=1) * length.cast(
        grad.dtype
    )


@rule("DFT")
def dft(op: Op, grad: Tensor) -> Tensor:
    b, x, grad = op.b, op.input, wide(grad)
    stated, axis = op.optional(1), op.optional(2)
    axis = b.const(-2) if axis is None else axis.reshape([])
    if not op.attr("inverse", 0):
        length = x.shape.op("Gather", axis) if stated is None else stated.reshape([])
        return _cut_to(_transposed_dft(grad, axis, length.cast(axis.dtype)), x.shape)
    length = grad.shape.op("Gather", axis)
    if not op.attr("onesided", 0):
        return _cut_to(grad.op("DFT", None, axis) / length.cast(grad.dtype), x.shape)
    if stated is None:
        return _through_real_inverse(x, grad, axis, length)
    return either(
        x.shape.op("Gather", axis).equal(length // 2 + 1),
        lambda: _through_real_inverse(x, grad, axis, length),
        lambda: _through_resized_inverse(x, grad, axis, length),
    )


def _through_real_inverse(x: Tensor, grad: Tensor, axis: Tensor, length: Tensor) -> Tensor:
    dx = grad.op("DFT", None, axis, onesided=1) / length.cast(grad.dtype)
    # Each bin but the first and the middle one also stands for its mirror image.
    bins = x.b.arange(length // 2 + 1)
    copies = 1 + ((bins > 0) & (2 * bins < length)).cast(dx.dtype)
    return dx * copies.reshape((x.shape * 0 + 1).op("ScatterElements", x.b.ints(axis), bins.shape))


def _through_resized_inverse(x: Tensor, grad: Tensor, axis: Tensor, length: Tensor) -> Tensor:
    """The gradient of a real inverse DFT of another length, from the runtime's own matrix.

    The runtime mirrors too few or too many bins in its own way, so no formula would match it.
    """
    count, outer = x.shape.op("Gather", axis), product(x.shape.slice(0, axis))
    inner, parts = product(x.shape.slice(axis + 1, -1)), x.b.arange(2 * count)
    basis = parts.unsqueeze(1).equal(parts).cast(grad.dtype).reshape([2 * count, count, 2])
    matrix = basis.op("DFT", length, 1, inverse=1, onesided=1).squeeze(2)
    dx = (matrix @ grad.reshape([outer, length, inner])).reshape([outer, count, 2, inner])
    return dx.transpose([0, 1, 3, 2]).reshape(x.shape)


@rule("STFT")
def stft(op: Op, grad: Tensor) -> list[Tensor | None]:
    b, window, grad = op.b, op.optional(2), wide(grad)
    signal = wide(op.input).op("Reshape", [0, 0, -1])
    hop = op[1].reshape([]).cast(grad.shape.dtype)
    length = op[3].reshape([]).cast(hop.dtype) if window is None else scalar(b, window.size(0))
    dframes = _transposed_dft(grad, b.const(2), length).slice(0, signal.size(2), 3)
    times = (b.arange(grad.size(1)) * hop).unsqueeze(1) + b.arange(length)
    dwindow = (dframes * signal.op("Gather", times, axis=1)).sum([0, 1, 3])
    weighted = dframes if window is None else dframes * wide(window).unsqueeze(1)
    return [ungather(weighted, times, signal, 1).reshape_like(op.input), None, dwindow]
