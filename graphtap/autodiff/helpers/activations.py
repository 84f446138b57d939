"""Activation functions and their derivatives, for the rules of plain, fused and recurrent nodes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphtap.autodiff.helpers.numerics import wide
from graphtap.errors import GradientError
from graphtap.graph.builder import Tensor


@dataclass(frozen=True)
class Activation:
    """An activation that a fused or recurrent node names in an attribute, in lower case."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        alpha, beta, where = self.alpha, self.beta, x.b.where
        match self.name:
            case "relu" | "tanh" | "sigmoid":
                return x.op(self.name.capitalize())
            case "affine":
                return alpha * x + beta
            case "leakyrelu":
                return where(x > 0, x, alpha * x)
            case "thresholdedrelu":
                return where(x > alpha, x, 0.0)
            case "scaledtanh":
                return alpha * (beta * x).op("Tanh")
            case "hardsigmoid":
                return (alpha * x + beta).op("Clip", 0.0, 1.0)
            case "elu":
                return where(x > 0, x, alpha * (x.op("Exp") - 1))
            case "softsign":
                return x / (1 + x.op("Abs"))
            case "softplus":
                # Relu and Abs would have the same value, but lose the slope at 0.
                return where(x > 0, x, 0.0) + (1 + where(x > 0, -x, x).op("Exp")).op("Log")
        raise self._unknown()

    def slope(self, x: Tensor, y: Tensor) -> Tensor:
        """The derivative at `x`. It prefers the result `y`, since a fused node hides `x`."""
        alpha, beta, where = self.alpha, self.beta, x.b.where
        match self.name:
            case "relu":
                return y.op("Sign")
            case "tanh":
                return 1 - y * y
            case "sigmoid":
                return y * (1 - y)
            case "affine":
                return x.like(alpha)
            case "leakyrelu":
                return where((y if alpha >= 0 else x) > 0, y.like(1), alpha)
            case "thresholdedrelu":
                return (x > alpha).cast(x.dtype)
            case "scaledtanh":
                return alpha * beta * (1 - (beta * x).op("Tanh") ** 2)
            case "hardsigmoid":
                return alpha * ((y > 0) & (y < 1)).cast(y.dtype)
            case "hardswish":
                return where(x < 3, where(x > -3, x / 3 + 0.5, 0.0), 1.0)
            case "clip":
                return ((y > alpha) & (y < beta)).cast(y.dtype)
            case "elu":
                return where(x > 0, 1.0, y + alpha)
            case "softsign":
                return 1 / (1 + x.op("Abs")) ** 2
            case "softplus":
                return x.op("Sigmoid")
        raise self._unknown()

    def _unknown(self) -> GradientError:
        return GradientError(
            f"the fused activation {self.name!r} has no gradient rule. Export the model with the "
            "activation as a node of its own."
        )


def swish_slope(x: Tensor, alpha: float) -> Tensor:
    """The derivative of `x * sigmoid(alpha * x)`."""
    scaled = x if alpha == 1 else x * alpha
    gate = scaled.op("Sigmoid")
    return gate * (1 + scaled * (1 - gate))


def gelu_slope(x: Tensor) -> Tensor:
    """The derivative of the exact GELU."""
    below = (x * math.sqrt(0.5)).op("Erf") * 0.5 + 0.5
    return below + x * (x * x * -0.5 - math.log(2 * math.pi) / 2).op("Exp")


def tanh_gelu_slope(x: Tensor) -> Tensor:
    """The derivative of GELU's tanh approximation."""
    # The cube overflows in 16 bits.
    z, scale = wide(x), math.sqrt(2 / math.pi)
    cubic = z * z * (0.044715 * scale)
    gate = (z * (scale + cubic)).op("Tanh")
    return ((0.5 + 0.5 * gate) * (1 + (1 - gate) * z * (scale + 3 * cubic))).cast(x.dtype)
