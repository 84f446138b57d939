"""Gradients and Jacobians. Each adds a placeholder node, which autodiff replaces."""

from __future__ import annotations

from graphtap.compiler.expressions.functions.operands import function
from graphtap.errors import GradientError
from graphtap.graph import derivative_nodes, facts
from graphtap.graph.builder import STOPS_GRADIENT, Builder, Tensor


def _check_floats(y: Tensor, x: Tensor) -> None:
    for each in (y, x):
        if not facts.is_float(each.value):
            raise GradientError(f"a tensor of {each.dtype.numpy()} has no gradient.")


@function("grad")
def grad(b: Builder, y: Tensor, x: Tensor) -> Tensor:
    _check_floats(y, x)
    return derivative_nodes.gradient(y, x)


@function("jacobian")
def jacobian(b: Builder, y: Tensor, x: Tensor) -> Tensor:
    _check_floats(y, x)
    return derivative_nodes.jacobian(y, x)


@function("detach")
def detach(b: Builder, x: Tensor) -> Tensor:
    node = b.node("Identity", 1, x)
    node.meta[STOPS_GRADIENT] = True
    return b[node.outputs[0]]
