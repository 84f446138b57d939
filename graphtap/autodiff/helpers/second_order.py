"""What rules need where their nodes are differentiated in turn, as those of `gt.grad` may be.

A formula can have the right value and the wrong slope: a guard that writes 0 where the gradient is
0 also drops the change of that gradient. Rules use the cheaper such formulas only for a last pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from graphtap.graph import topology
from graphtap.graph.builder import STOP_IS_EXPECTED, Builder, Tensor

# Keys of `Graph.meta` and `Node.meta`.
_DIFFERENTIABLE, _FIRST_ORDER = "differentiable_backward", "first_order"


@contextlib.contextmanager
def differentiable_backward(b: Builder) -> Iterator[None]:
    """Build backward nodes that a later walk can differentiate."""
    forward = set(topology.all_nodes(b.root))
    b.root.meta[_DIFFERENTIABLE] = True
    try:
        yield
    finally:
        b.root.meta[_DIFFERENTIABLE] = False
    for node in topology.all_nodes(b.root):
        if node not in forward:
            # The masks and indices of a backward pass are constant between kinks.
            node.meta[STOP_IS_EXPECTED] = True


def needs_exact_slopes(b: Builder) -> bool:
    """Whether the nodes that are being built may be differentiated."""
    return bool(b.root.meta.get(_DIFFERENTIABLE))


def first_order_only(grad: Tensor, operator: str) -> Tensor:
    """`grad`, marked so that to differentiate it is an error that names `operator`."""
    node = grad.b.node("Identity", 1, grad)
    node.meta[_FIRST_ORDER] = operator
    return grad.b[node.outputs[0]]


def lacks_second_order(node: ir.Node) -> str | None:
    """The operator whose gradient `node` holds, if that gradient cannot be differentiated."""
    operator: str | None = node.meta.get(_FIRST_ORDER)
    return operator
