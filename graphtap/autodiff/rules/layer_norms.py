"""Normalisations that take their statistics from the tensor itself, over given axes."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import nonzero, wide
from graphtap.autodiff.helpers.positions import axes_from, product
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Ints, Tensor


def through_norm(
    grad: Tensor | None,
    x: Tensor,
    scale: Tensor | None,
    axes: Ints,
    epsilon: float,
    *,
    centred: bool,
    to_mean: Tensor | None = None,
    to_inverse: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of `x`, the scale and the bias of a layer or RMS normalisation.

    The last two are still to be summed. `to_mean` and `to_inverse` are the gradients of the mean
    and of the inverse standard deviation, which some nodes give out.
    """
    x = wide(x)
    grad = x.zeros_like() if grad is None else grad.cast(x.dtype)
    # With ReduceMean, the runtime would share these nodes with the forward ones, and fuse neither.
    count = _count(x, axes)
    if centred:
        x = x - x.sum(axes, keepdims=True) / count
    variance = x.reduce("ReduceSumSquare", axes, keepdims=True) / count
    inverse = (variance + epsilon).op("Sqrt").op("Reciprocal")
    scaled = grad if scale is None else grad * scale.cast(x.dtype)
    along = (scaled * x).sum(axes, keepdims=True)
    if to_inverse is not None:
        along = along + to_inverse.cast(x.dtype)
    if centred:
        scaled = scaled - scaled.sum(axes, keepdims=True) / count
    to_x = (scaled - x * (along * inverse * inverse / count)) * inverse
    if to_mean is not None:
        to_x = to_x + to_mean.cast(x.dtype) / count
    return [to_x, grad * (x * inverse), grad]


def _count(x: Tensor, axes: Ints) -> Tensor:
    count = product(x.shape.op("Gather", x.b.ints(axes)))
    return count.cast(x.dtype) if count.constant is None else x.like(count.constant)


@rule("LayerNormalization", broadcasts=True)
def layer_norm(
    op: Op, grad: Tensor | None, to_mean: Tensor | None = None, to_inverse: Tensor | None = None
) -> list[Tensor]:
    axes, epsilon = axes_from(op.input, op.attr("axis", -1)), op.attr("epsilon", 1e-5)
    return through_norm(
        grad, op[0], op[1], axes, epsilon, centred=True, to_mean=to_mean, to_inverse=to_inverse
    )[: len(op.inputs)]


@rule(["RMSNormalization", "SimplifiedLayerNormalization"], broadcasts=True)
def rms_norm(op: Op, grad: Tensor | None, to_inverse: Tensor | None = None) -> list[Tensor]:
    axes, epsilon = axes_from(op.input, op.attr("axis", -1)), op.attr("epsilon", 1e-5)
    return through_norm(grad, op[0], op[1], axes, epsilon, centred=False, to_inverse=to_inverse)[:2]


@rule("LpNormalization")
def lp_norm(op: Op, grad: Tensor) -> Tensor:
    """A vector of zeros gives zeros, and gets zeros."""
    x, y, grad, axis = wide(op.input), wide(op.output), wide(grad), op.attr("axis", -1)
    euclidean = op.attr("p", 2) == 2
    norm = x.reduce("ReduceL2" if euclidean else "ReduceL1", axis, keepdims=True)
    radial = (y if euclidean else x.op("Sign")) * (grad * y).sum(axis, keepdims=True)
    return (grad - radial) * op.b.where(norm.equal(0), 0, 1 / norm)


@rule("MeanVarianceNormalization")
def mean_variance_norm(op: Op, grad: Tensor) -> Tensor:
    x, grad, axes = wide(op.input), wide(grad), op.attr("axes", [0, 2, 3])
    x = x - x.mean(axes, keepdims=True)
    deviation = (x * x).mean(axes, keepdims=True).op("Sqrt")
    divisor = deviation + 1e-9
    along = (grad * x).mean(axes, keepdims=True) / divisor / nonzero(deviation)
    return (grad - grad.mean(axes, keepdims=True) - x * along) / divisor
