"""The gradient of a layer or RMS normalisation, which several operators contain."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import product
from graphtap.graph.builder import Tensor
from graphtap.graph.tensor_methods import Ints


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
