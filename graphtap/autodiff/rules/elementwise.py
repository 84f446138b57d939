"""Arithmetic and elementary functions, which work on each element by itself."""

from __future__ import annotations

import functools
import math

import numpy as np

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.helpers.numerics import (
    divided,
    gated,
    guarded,
    is_sum_of_squares,
    masked,
    never_zero,
    wide,
)
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


@rule(["Identity", "Cast", "CastLike"])
def identity(op: Op, grad: Tensor) -> Tensor:
    return grad


@rule(["Add", "Sum"], broadcasts=True)
def add(op: Op, grad: Tensor) -> list[Tensor]:
    return [grad] * len(op.inputs)


@rule("Mean", broadcasts=True)
def mean(op: Op, grad: Tensor) -> list[Tensor]:
    return [grad / len(op.inputs)] * len(op.inputs)


@rule("Sub", broadcasts=True)
def sub(op: Op, grad: Tensor) -> list[Tensor | None]:
    return [grad, -unbroadcast(grad, op[1]) if op.needs(1) else None]


@rule("Neg")
def neg(op: Op, grad: Tensor) -> Tensor:
    return -grad


@rule("Mul", broadcasts=True)
def mul(op: Op, grad: Tensor) -> list[Tensor | None]:
    return [grad * op[1] if op.needs(0) else None, grad * op[0] if op.needs(1) else None]


@rule("Div", broadcasts=True)
def div(op: Op, grad: Tensor) -> list[Tensor]:
    share = divided(grad, op[1])
    if not op.needs(1):
        return [share]
    pull = share * op.output
    return [share, -unbroadcast(pull if never_zero(op[1]) else guarded(grad, pull), op[1])]


@rule("Reciprocal")
def reciprocal(op: Op, grad: Tensor) -> Tensor:
    result = -grad * op.output * op.output
    return result if never_zero(op.input) else guarded(grad, result)


@rule("Mod", broadcasts=True)
def mod(op: Op, grad: Tensor) -> list[Tensor]:
    # Rounding a / b could land on the other side of a whole number from the remainder's own.
    quotient = ((wide(op[0]) - wide(op.output)) / wide(op[1])).op("Round")
    return [grad, guarded(grad, -wide(grad) * quotient)]


@rule("Pow", broadcasts=True)
def power(op: Op, grad: Tensor) -> list[Tensor | None]:
    x, n = op[0], op[1]
    return [
        _power_to_base(grad, x, n) if op.needs(0) else None,
        _power_to_exponent(grad, x, op.output) if op.needs(1) else None,
    ]


def _power_to_base(grad: Tensor, x: Tensor, exponent: Tensor) -> Tensor:
    known = exponent.constant
    if known is None or np.unique(known).size != 1:
        grad, x = wide(grad), wide(x)
        n = exponent.cast(x.dtype)
        return guarded(grad * n, grad * n * x ** (n - 1))
    match float(known.flat[0]):
        case 0:
            return grad.zeros_like()
        case 1:
            return grad
        case 2:
            return grad * x * 2
        case 3:
            return grad * x * x * 3
        case 0.5:
            return _through_root(grad, x, x.op("Sqrt"))
        case fixed:
            return guarded(grad, grad * fixed * x ** (fixed - 1))


def _power_to_exponent(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The gradient of a power's exponent. It is zero where the base is not positive."""
    grad, y = wide(grad), wide(y)
    x = x.cast(y.dtype)
    # The logarithm stays finite outside the mask, where a second derivative multiplies it by 0.
    outside = x <= 0
    log = (x.op("Relu") + outside.cast(x.dtype)).op("Log")
    return guarded(grad, grad * y * log, outside)


@rule("Sqrt")
def sqrt(op: Op, grad: Tensor) -> Tensor:
    return _through_root(grad, op.input, op.output)


def _through_root(grad: Tensor, x: Tensor, root: Tensor) -> Tensor:
    """The gradient of a square root. For a norm, such as a spectrum's, it is zero at zero."""
    if is_sum_of_squares(x.value):
        return masked(grad / root, ~root.equal(0)) * 0.5
    return divided(grad, root) * 0.5


@rule("Exp")
def exp(op: Op, grad: Tensor) -> Tensor:
    # The branch of a Where that is not taken may overflow, as in an ELU that is written out.
    return guarded(grad, grad * op.output)


@rule("Log")
def log(op: Op, grad: Tensor) -> Tensor:
    return divided(grad, op.input)


@rule("Abs")
def absolute(op: Op, grad: Tensor) -> Tensor:
    return gated(grad, ~op.input.equal(0)) * op.input.op("Sign")


@rule("Erf")
def erf(op: Op, grad: Tensor) -> Tensor:
    x = op.input
    return grad * (math.log(2 / math.sqrt(math.pi)) - x * x).op("Exp")


@rule("Sin")
def sin(op: Op, grad: Tensor) -> Tensor:
    return grad * op.input.op("Cos")


@rule("Cos")
def cos(op: Op, grad: Tensor) -> Tensor:
    return -grad * op.input.op("Sin")


@rule("Tan")
def tan(op: Op, grad: Tensor) -> Tensor:
    return grad * (1 + op.output * op.output)


@rule("Sinh")
def sinh(op: Op, grad: Tensor) -> Tensor:
    return guarded(grad, grad * op.input.op("Cosh"))


@rule("Cosh")
def cosh(op: Op, grad: Tensor) -> Tensor:
    return guarded(grad, grad * op.input.op("Sinh"))


@rule("Tanh")
def tanh(op: Op, grad: Tensor) -> Tensor:
    return grad * (1 - op.output * op.output)


@rule("Asin")
def asin(op: Op, grad: Tensor) -> Tensor:
    return divided(grad, ((1 - op.input) * (1 + op.input)).op("Sqrt"))


@rule("Acos")
def acos(op: Op, grad: Tensor) -> Tensor:
    return -asin(op, grad)


@rule("Atan")
def atan(op: Op, grad: Tensor) -> Tensor:
    x = wide(op.input)
    return wide(grad) / (1 + x * x)


@rule("Asinh")
def asinh(op: Op, grad: Tensor) -> Tensor:
    return grad / op.output.op("Cosh")


@rule("Acosh")
def acosh(op: Op, grad: Tensor) -> Tensor:
    return divided(grad, (op.input - 1).op("Sqrt") * (op.input + 1).op("Sqrt"))


@rule("Atanh")
def atanh(op: Op, grad: Tensor) -> Tensor:
    return divided(grad, (1 - op.input) * (1 + op.input))


@rule("Where", broadcasts=True)
def where(op: Op, grad: Tensor) -> list[Tensor | None]:
    return [None, op.b.where(op[0], grad, 0), op.b.where(op[0], 0, grad)]


@rule(["Min", "Max"], broadcasts=True)
def extreme(op: Op, grad: Tensor) -> list[Tensor]:
    """Inputs that tie share the gradient equally."""
    grad, inputs = wide(grad), [wide(op[i]) for i in range(len(op.inputs))]
    # The runtime may round a 16-bit output but not the inputs, and then none would equal it.
    best = op.output if op.output.dtype == grad.dtype else op.b.op(op.node.op_type, *inputs)
    wins = [x.equal(best) | x.op("IsNaN") for x in inputs]
    share = grad / functools.reduce(Tensor.__add__, (won.cast(grad.dtype) for won in wins))
    return [gated(share, won) for won in wins]


@rule("Clip", broadcasts=True)
def clip(op: Op, grad: Tensor) -> list[Tensor | None]:
    """On a bound, the gradient goes to the input. If the bounds cross, the upper one wins."""
    x, low, high = op.input, op.optional(1), op.optional(2)
    to_low = to_high = None
    if high is not None:
        above = x > high if low is None else (x > high) | (low > high)
        grad, to_high = gated(grad, ~above), gated(grad, above)
    if low is not None:
        below = x < low
        grad, to_low = gated(grad, ~below), gated(grad, below)
    return [grad, to_low, to_high]


@rule("Dropout")
def dropout(op: Op, grad: Tensor, *_: Tensor | None) -> Tensor:
    """Training mode was turned off when the model was read."""
    return grad
