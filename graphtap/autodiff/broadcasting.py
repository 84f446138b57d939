"""Sums a gradient over the axes along which its tensor was broadcast."""

from __future__ import annotations

from graphtap.graph import dims
from graphtap.graph.builder import Tensor


def unbroadcast(grad: Tensor, x: Tensor) -> Tensor:
    """`grad` has a shape that `x` broadcasts to. The result has the shape of `x`."""
    if grad.dims is not None and x.dims is not None:
        extra = len(grad.dims) - len(x.dims)
        pairs = list(enumerate(zip(x.dims, grad.dims[extra:], strict=True), extra))
        stretched = [axis for axis, (own, full) in pairs if not dims.unstretched(own, full)]
        if all(x.dims[axis - extra] == 1 for axis in stretched):
            if not stretched:
                return grad.sum(list(range(extra)))
            return grad.sum([*range(extra), *stretched], keepdims=True).reshape_like(x)
    b = grad.b
    extra_axes = grad.shape.op("Size") - x.shape.op("Size")
    padded = b.ints([b.full([extra_axes], 1, x.shape.dtype), x.shape])
    axes = (~padded.equal(grad.shape)).op("NonZero").reshape([-1])
    return grad.sum(axes, keepdims=True).reshape_like(x)
