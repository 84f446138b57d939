"""Views and sums of an N × C × … tensor by channel, at any rank."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.sizes import product
from graphtap.graph.builder import END, Tensor


def by_channel(x: Tensor) -> Tensor:
    """N × C × …, or a vector of one channel, as N × C × area."""
    if x.rank is not None and x.rank > 1:
        return x.reshape([x.size(0), x.size(1), product(x.size(i) for i in range(2, x.rank))])
    shape = x.b.ints([x.shape, 1, 1])
    return x.reshape([shape.slice(0, 2), shape.slice(2, END).reduce("ReduceProd", keepdims=True)])


def channel_sum(x: Tensor) -> Tensor:
    """The sum over every axis but the channels'."""
    return by_channel(wide(x)).sum(2).sum(0)
