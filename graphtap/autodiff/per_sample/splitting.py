"""Takes a tensor apart by sample, inside the graph."""

from __future__ import annotations

from graphtap.autodiff.helpers.sizes import Size
from graphtap.autodiff.per_sample.tracing import SampleAxis
from graphtap.graph.builder import Tensor


def by_sample(x: Tensor, at: SampleAxis, count: Size) -> Tensor:
    """`x` with a new first axis of samples. Each entry is `x` as it would be for one sample."""
    assert x.rank is not None
    axis, later = at.axis, range(at.axis + 2, x.rank + 1)
    if at.outer == at.inner == 1:
        return x.unsqueeze(axis + 1).transpose([axis, *range(axis), axis + 1, *later])
    before, after = ([x.size(a) for a in side] for side in (range(axis), range(axis + 1, x.rank)))
    outer, inner = _factors(x, at, count)
    apart = x.reshape([*before, outer, count, inner, *after])
    if at.outer != 1 or axis:
        apart = apart.transpose([axis + 1, *range(axis + 1), *range(axis + 2, x.rank + 2)])
    return apart.reshape([count, *before, outer * inner, *after])


def only_sample(x: Tensor, at: SampleAxis, count: Size, sample: Tensor) -> Tensor:
    """`x` with zeros for all samples but one."""
    assert x.rank is not None
    b, (outer, inner) = x.b, _factors(x, at, count)
    own = b.arange(count).equal(sample).unsqueeze(1).expand([outer, count, inner])
    return b.where(own.reshape([x.size(at.axis), *[1] * (x.rank - at.axis - 1)]), x, 0)


def _factors(x: Tensor, at: SampleAxis, count: Size) -> tuple[Size, Size]:
    """The sizes that the samples are merged with, of which the trace knows at least one."""
    _, outer, inner = at
    if isinstance(outer, int):
        return outer, inner if isinstance(inner, int) else x.size(at.axis) // (count * outer)
    assert isinstance(inner, int)
    return x.size(at.axis) // (count * inner), inner
