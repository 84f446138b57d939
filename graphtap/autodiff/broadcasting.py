"""Sums a gradient over the axes along which its tensor was broadcast."""

from __future__ import annotations

from graphtap.graph.builder import Tensor
from graphtap.graph.shapes import dims


def unbroadcast(grad: Tensor, x: Tensor) -> Tensor:
    """Sum `grad`, whose shape `x` broadcasts to, back to the shape of `x`."""
    if x.dims is not None and all(size == 1 for size in x.dims) and grad.dims != x.dims:
        return grad.sum().reshape_like(x)
    axes = _known_axes(grad, x)
    if axes is None:
        return _at_run_time(grad, x)
    assert grad.rank is not None and x.rank is not None
    if axes == list(range(grad.rank - x.rank)):
        return grad.sum(axes)
    summed = grad.sum(axes, keepdims=True)
    return summed if summed.rank == x.rank else summed.reshape_like(x)


def _known_axes(grad: Tensor, x: Tensor) -> list[int] | None:
    """The axes of `grad` to sum over, if they are the same on every run."""
    if grad.dims is None or x.dims is None or len(grad.dims) < len(x.dims):
        return None
    extra = len(grad.dims) - len(x.dims)
    stretched = [
        axis for axis, own in enumerate(x.dims, extra) if not dims.unstretched(own, grad.dims[axis])
    ]
    if any(x.dims[axis - extra] != 1 for axis in stretched):
        return None
    return [*range(extra), *stretched]


def _at_run_time(grad: Tensor, x: Tensor) -> Tensor:
    b = grad.b
    extra = grad.shape.op("Size") - x.shape.op("Size")
    padded = b.ints([b.full([extra], 1, x.shape.dtype), x.shape])
    axes = (~padded.equal(grad.shape)).op("NonZero").reshape([-1])
    return grad.sum(axes, keepdims=True).reshape_like(x)
