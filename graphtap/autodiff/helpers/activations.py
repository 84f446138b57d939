"""The activations that recurrent and fused operators name in an attribute."""

from __future__ import annotations

from dataclasses import dataclass

from graphtap.errors import GradientError
from graphtap.graph.builder import Tensor


@dataclass(frozen=True)
class Activation:
    """`name` is in lower case. The runtime has none but these."""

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
                return x.op("Relu") + (1 + (-x.op("Abs")).op("Exp")).op("Log")
        raise self._unknown()

    def slope(self, x: Tensor, y: Tensor) -> Tensor:
        """The derivative at `x`, where the value is `y`. A fused `x` is costly, so `y` is used."""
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
