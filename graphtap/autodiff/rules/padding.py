"""Padding and cropping."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import positions, rank, send_back
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType


def _every_axis(op: Op) -> Tensor:
    """The pads, without `axes`, which the runtime's optimiser misreads after a Transpose."""
    pads, axes = op[1], op.optional(3)
    if axes is None:
        return pads
    places = axes.cast(pads.dtype).unsqueeze(0).expand([2, 1])
    zeros = op.b.full([2, rank(op.input)], 0, pads.dtype)
    return zeros.op("ScatterElements", places, pads.reshape_like(places), axis=1).reshape([-1])


@rule("Pad")
def pad(op: Op, grad: Tensor) -> list[Tensor | None]:
    x, pads, mode = op[0], _every_axis(op), op.attr("mode", "constant")
    if mode != "constant":
        # CUDA's Pad takes no integers.
        sources = positions(x).cast(DataType.DOUBLE).op("Pad", pads, mode=mode)
        dx = send_back(grad, sources.cast(DataType.INT64), x)
        return [dx, None, op[2].zeros_like() if op.needs(2) else None]
    dx = grad.op("Pad", -pads)
    if not op.needs(2):
        return [dx]
    margin = wide(x).zeros_like().op("Pad", pads, 1.0)
    return [dx, None, (wide(grad) * margin).sum().reshape_like(op[2])]


@rule("CenterCropPad")
def center_crop_pad(op: Op, grad: Tensor) -> Tensor:
    # Both a crop and a pad leave the odd element at the end, as Div's rounding towards zero does.
    change = op.input.shape - grad.shape
    return grad.op("Pad", [change // 2, change - change // 2])
