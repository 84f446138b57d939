"""Normalisations of N × C × … tensors, which have their parameters by channel."""

from __future__ import annotations

from graphtap.autodiff.helpers.channels import by_channel, channel_sum
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.sizes import Size, scalar
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


def _standardised(x: Tensor, axes: list[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """`x` with a mean of 0 and a variance of 1 over `axes`, and what it was divided by."""
    centred = x - x.mean(axes, keepdims=True)
    deviation = ((centred * centred).mean(axes, keepdims=True) + epsilon).op("Sqrt")
    return centred / deviation, deviation


def _through_standardised(grad: Tensor, z: Tensor, deviation: Tensor, axes: list[int]) -> Tensor:
    along = z * (grad * z).mean(axes, keepdims=True)
    return (grad - grad.mean(axes, keepdims=True) - along) / deviation


@rule("BatchNormalization")
def batch_normalization(
    op: Op, grad: Tensor | None, *running: Tensor | None
) -> list[Tensor | None]:
    if op.attr("training_mode", 0) or len(op.outputs) > 1:
        return _batch_training(op, grad, *running)
    assert grad is not None
    x, epsilon = wide(op.input), op.attr("epsilon", 1e-5)
    scale, mean, variance = (op[i].cast(x.dtype) for i in (1, 3, 4))
    zeros, deviation = scale.zeros_like(), (variance + epsilon).op("Sqrt")
    # The operator itself scales by channel at any rank, and fuses with a Conv before it.
    dx = wide(grad).op("BatchNormalization", scale, zeros, zeros, variance, epsilon=epsilon)
    if not any(op.wanted[1:]):
        return [dx]
    dscale = channel_sum(by_channel(wide(grad)) * (by_channel(x) - mean.unsqueeze(1)))
    dscale, dbias, gain = dscale / deviation, channel_sum(grad), scale / deviation
    return [dx, dscale, dbias, -dbias * gain, -0.5 * dscale * gain / deviation]


def _batch_training(
    op: Op,
    grad: Tensor | None,
    grad_mean: Tensor | None = None,
    grad_variance: Tensor | None = None,
    *_: Tensor | None,
) -> list[Tensor | None]:
    x, momentum = by_channel(wide(op.input)), op.attr("momentum", 0.9)
    dy = x.zeros_like() if grad is None else by_channel(wide(grad))
    z, deviation = _standardised(x, [0, 2], op.attr("epsilon", 1e-5))
    dx = _through_standardised(dy * op[1].cast(x.dtype).unsqueeze(1), z, deviation, [0, 2])
    share = (1 - momentum) / scalar(op.b, x.size(0) * x.size(2), x.dtype)
    if grad_mean is not None:
        dx = dx + share * grad_mean.cast(x.dtype).unsqueeze(1)
    if grad_variance is not None:
        dx = dx + 2 * share * grad_variance.cast(x.dtype).unsqueeze(1) * deviation * z
    kept = [None if g is None else momentum * g for g in (grad_mean, grad_variance)]
    return [dx.reshape_like(op.input), channel_sum(dy * z), channel_sum(dy), *kept]


@rule(["InstanceNormalization", "GroupNormalization"])
def group_normalization(op: Op, grad: Tensor) -> list[Tensor]:
    x, dy = by_channel(wide(op.input)), by_channel(wide(grad))
    groups: Size = op.attr("num_groups") or x.size(1)
    grouped = [x.size(0), groups, x.size(1) // groups * x.size(2)]
    z, deviation = _standardised(x.reshape(grouped), [2], op.attr("epsilon", 1e-5))
    dz = (dy * op[1].cast(x.dtype).unsqueeze(1)).reshape(grouped)
    dx = _through_standardised(dz, z, deviation, [2])
    return [dx.reshape_like(op.input), channel_sum(dy * z.reshape_like(x)), channel_sum(dy)]


@rule("LRN")
def local_response_normalization(op: Op, grad: Tensor) -> Tensor:
    """y = x / base^beta, where base = bias + alpha × the mean of x² over nearby channels."""
    size, alpha, beta = op.attr("size"), float(op.attr("alpha", 1e-4)), float(op.attr("beta", 0.75))
    x, dy = by_channel(wide(op.input)), by_channel(wide(grad))

    def nearby_mean(t: Tensor, before: int) -> Tensor:
        pads = [before, 0, size - 1 - before, 0]
        attrs = {"kernel_shape": [size, 1], "pads": pads, "count_include_pad": 1}
        return t.unsqueeze(1).op("AveragePool", **attrs).squeeze(1)

    base = float(op.attr("bias", 1.0)) + alpha * nearby_mean(x * x, (size - 1) // 2)
    direct = dy * (-beta * base.op("Log")).op("Exp")
    dx = direct - 2 * alpha * beta * x * nearby_mean(direct * x / base, size // 2)
    return dx.reshape_like(op.input)
