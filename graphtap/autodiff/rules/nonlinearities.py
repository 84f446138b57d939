"""Activation functions. At a kink, each has the slope that PyTorch gives it."""

from __future__ import annotations

import onnx_ir as ir

from graphtap.autodiff.helpers import blocked
from graphtap.autodiff.helpers.activations import gelu_slope, swish_slope, tanh_gelu_slope
from graphtap.autodiff.helpers.numerics import gated, may_be_singular
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


@rule("Relu")
def relu(op: Op, grad: Tensor) -> Tensor:
    # Reading the input would stop the runtime from fusing the Relu into the node before it.
    if blocked.is_blockable(op.output) and not may_be_singular(grad):
        return blocked.where_positive(grad, op.output)
    return gated(grad, op.output > 0)


def _slope(x: Tensor, left: Tensor | float) -> Tensor:
    """1 where `x` is positive, else `left`, which must be finite. A Where would be slower."""
    right = (x > 0).cast(x.dtype)
    return right + (1 - right) * left


def _left_exp(x: Tensor, scale: float = 1.0) -> Tensor:
    return (x.op("Min", 0.0) / scale).op("Exp")


@rule("LeakyRelu")
def leaky_relu(op: Op, grad: Tensor) -> Tensor:
    return grad * _slope(op.input, op.attr("alpha", 0.01))


@rule("PRelu", broadcasts=True)
def prelu(op: Op, grad: Tensor) -> list[Tensor]:
    return [grad * _slope(op[0], op[1]), grad * op[0].op("Min", 0.0)]


@rule("ThresholdedRelu")
def thresholded_relu(op: Op, grad: Tensor) -> Tensor:
    return gated(grad, op.input > op.attr("alpha", 1.0))


@rule("Shrink")
def shrink(op: Op, grad: Tensor) -> Tensor:
    x, limit = op.input, op.attr("lambd", 0.5)
    return gated(grad, (x < -limit) | (x > limit))


@rule("Elu")
def elu(op: Op, grad: Tensor) -> Tensor:
    return grad * _slope(op.input, _left_exp(op.input) * op.attr("alpha", 1.0))


@rule("Selu")
def selu(op: Op, grad: Tensor) -> Tensor:
    slope = _slope(op.input, _left_exp(op.input) * op.attr("alpha", 1.67326319217681884765625))
    return grad * slope * float(op.attr("gamma", 1.05070102214813232421875))


@rule("Celu")
def celu(op: Op, grad: Tensor) -> Tensor:
    return grad * _left_exp(op.input, op.attr("alpha", 1.0))


@rule("Sigmoid")
def sigmoid(op: Op, grad: Tensor) -> Tensor:
    return grad * op.output * (1 - op.output)


@rule("HardSigmoid")
def hard_sigmoid(op: Op, grad: Tensor) -> Tensor:
    y = op.output
    return gated(grad * op.attr("alpha", 0.2), (y > 0) & (y < 1))


@rule("HardSwish")
def hard_swish(op: Op, grad: Tensor) -> Tensor:
    x = op.input
    return gated(grad * op.b.where(x < 3, x / 3 + 0.5, 1), x > -3)


@rule("Softplus")
def softplus(op: Op, grad: Tensor) -> Tensor:
    return grad * op.input.op("Sigmoid")


@rule("Softsign")
def softsign(op: Op, grad: Tensor) -> Tensor:
    divisor = 1 + op.input.op("Abs")
    return grad / divisor / divisor


@rule("Mish")
def mish(op: Op, grad: Tensor) -> Tensor:
    x = op.input
    gate = x.op("Softplus").op("Tanh")
    return grad * (gate + x * x.op("Sigmoid") * (1 - gate * gate))


@rule("Swish")
def swish(op: Op, grad: Tensor) -> Tensor:
    return grad * swish_slope(op.input, op.attr("alpha", 1.0))


@rule("SwiGLU")
def swiglu(op: Op, grad: Tensor) -> list[Tensor]:
    gate, alpha = op[0], op.attr("alpha", 1.0)
    return [grad * op[1] * swish_slope(gate, alpha), grad * gate * (gate * alpha).op("Sigmoid")]


@rule("Gelu")
def gelu(op: Op, grad: Tensor) -> Tensor:
    slope = tanh_gelu_slope if op.attr("approximate") == "tanh" else gelu_slope
    return grad * slope(op.input)


@rule("Softmax")
def softmax(op: Op, grad: Tensor) -> Tensor:
    y = op.output
    if _feeds_where(y.value):
        y = op.b.where(y.op("IsNaN") & grad.equal(0), 0, y)
    return y * (grad - (grad * y).sum(op.attr("axis", -1), keepdims=True))


def _feeds_where(value: ir.Value) -> bool:
    """Whether a Where reads `value`, as in attention that drops the NaNs of a fully masked row."""
    return any(
        reader.op_type == "Where"
        or (reader.op_type in ("Cast", "Identity") and _feeds_where(reader.outputs[0]))
        for reader in value.consumers()
    )


@rule("LogSoftmax")
def log_softmax(op: Op, grad: Tensor) -> Tensor:
    return grad - op.output.op("Exp") * grad.sum(op.attr("axis", -1), keepdims=True)
