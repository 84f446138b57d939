"""Nodes that stand for a gradient or a Jacobian until `autodiff.derivatives` computes it.

A derivative must be taken after a tap's patches, but its shape and axes are needed before. So it
is first a CastLike node, which has the right shape and depends on both tensors.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.builder import Tensor

# What a node stands for, as a key of `Node.meta`.
_DERIVATIVE = "derivative"
# Whether a Cast gives `y` the type of `x`, as a key of `Node.meta`.
_CONVERTED = "converted"
_GRADIENT, _JACOBIAN = "gradient", "jacobian"


class Derivative(NamedTuple):
    """What a node stands for: the gradient of the sum of `y` at `x`, or their Jacobian."""

    node: ir.Node
    y: ir.Value
    x: ir.Value
    is_jacobian: bool


def gradient(y: Tensor, x: Tensor) -> Tensor:
    return _stand_in(_GRADIENT, x, y)


def jacobian(y: Tensor, x: Tensor) -> Tensor:
    """It has the axes of `y`, and then those of `x`."""
    return _stand_in(_JACOBIAN, x.expand(x.b.concat([y.shape, x.shape], 0)), y)


def _stand_in(kind: str, like: Tensor, y: Tensor) -> Tensor:
    converted = y.cast(like.dtype)
    node = like.b.node("CastLike", 1, like, converted)
    node.meta[_CONVERTED] = converted is not y
    node.meta[_DERIVATIVE] = kind
    return like.b[node.outputs[0]]


def derivatives_in(graph: ir.Graph) -> list[Derivative]:
    """The derivatives that are still to be computed, in forward order."""
    found = []
    for node in graph:
        if kind := node.meta.get(_DERIVATIVE):
            x, y = topology.inputs_of(node)
            if kind == _JACOBIAN and (expand := x.producer()) is not None:
                x = topology.inputs_of(expand)[0]
            # Derivatives of one tensor share a backward pass, whatever types they are taken at.
            if node.meta[_CONVERTED] and (cast := y.producer()) is not None:
                y = topology.inputs_of(cast)[0]
            found.append(Derivative(node, y, x, kind == _JACOBIAN))
    return found
