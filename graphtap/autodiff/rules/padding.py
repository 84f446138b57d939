"""Padding and cropping."""

from __future__ import annotations

from graphtap.autodiff.registry import Op, rule
from graphtap.autodiff.rules.numerics import wide
from graphtap.autodiff.rules.positions import positions, send_back
from graphtap.graph.builder import Tensor


@rule("Pad")
def pad(op: Op, grad: Tensor) -> list[Tensor | None]:
    x, pads, axes, mode = op[0], op[1], op.optional(3), op.attr("mode", "constant")
    if mode != "constant":
        return [send_back(grad, positions(x).op("Pad", pads, None, axes, mode=mode), x)]
    dx = grad.op("Pad", -pads, None, axes)
    if not op.needs(2):
        return [dx]
    margin = wide(x).zeros_like().op("Pad", pads, 1.0, axes)
    return [dx, None, (wide(grad) * margin).sum().reshape_like(op[2])]


@rule("CenterCropPad")
def center_crop_pad(op: Op, grad: Tensor) -> Tensor:
    # Both a crop and a pad leave the odd element at the end, as Div's rounding towards zero does.
    change = op.input.shape - grad.shape
    return grad.op("Pad", [change // 2, change - change // 2])
