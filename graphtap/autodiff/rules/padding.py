"""Padding and cropping."""

from __future__ import annotations

from graphtap.autodiff.registry import Op, rule
from graphtap.autodiff.rules.sizes import add_at, widened
from graphtap.graph.builder import Tensor


@rule("Pad")
def pad(op: Op, grad: Tensor) -> list[Tensor | None]:
    x, pads, axes, mode = op[0], op[1], op.optional(3), op.attr("mode", "constant")
    if mode != "constant":
        places = op.b.arange(x.op("Size")).reshape_like(x)
        return [add_at(x, places.op("Pad", pads, None, axes, mode=mode), grad)]
    dx = grad.op("Pad", -pads, None, axes)
    if not op.needs(2):
        return [dx]
    margin = widened(x).zeros_like().op("Pad", pads, 1.0, axes)
    return [dx, None, (widened(grad) * margin).sum().reshape_like(op[2])]
