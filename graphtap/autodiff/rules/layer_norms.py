"""Normalisations that take their statistics from the tensor itself, over given axes."""

from __future__ import annotations

from graphtap.autodiff.helpers.normalisation import through_norm
from graphtap.autodiff.helpers.numerics import nonzero, wide
from graphtap.autodiff.helpers.positions import axes_from
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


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
