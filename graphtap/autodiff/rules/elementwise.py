"""Operators that work on each element by itself."""

from __future__ import annotations

from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


@rule(["Identity", "Cast"])
def identity(op: Op, grad: Tensor) -> Tensor:
    return grad


@rule("Add", broadcasts=True)
def add(op: Op, grad: Tensor) -> list[Tensor]:
    return [grad, grad]


@rule("Mul", broadcasts=True)
def mul(op: Op, grad: Tensor) -> list[Tensor]:
    return [grad * op[1], grad * op[0]]


@rule("Tanh")
def tanh(op: Op, grad: Tensor) -> Tensor:
    return grad * (1 - op.output * op.output)
