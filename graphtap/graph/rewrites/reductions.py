"""The reductions that pool a tensor to samples × channels, one record each.

To add one, write a function of a `Pooling`, give it a row in `REDUCTIONS`, and add its name to
`plan.REDUCTIONS`, which the command line reads without importing ONNX. `reduce.py` does the rest:
it finds the axes, the masks and the type, and handles tensors of unknown rank.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphtap.graph.builder import Tensor
from graphtap.graph.facts import Array, DataType
from graphtap.graph.rewrites import array_reductions
from graphtap.plan import STATS


class MaskTensors:
    """Builds what follows from the masks alone once, for all the tensors that have those masks."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Tensor] = {}

    def __call__(self, function: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        key = function, *(x.value if isinstance(x, Tensor) else x for x in arguments)
        if key not in self._made:
            self._made[key] = function(*arguments)
        return self._made[key]


def _product(dtype: DataType, *masks: Tensor) -> Tensor:
    return functools.reduce(Tensor.__mul__, masks).cast(dtype)


def _count(weights: Tensor, axis: int) -> Tensor:
    return weights.sum([axis], keepdims=True)


def _share(weights: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """The mean of a mask is the share of real positions, whatever it is broadcast over."""
    return weights.mean(list(axes), keepdims).op("Max", weights.like(1e-30))


def _is_empty(mask: Tensor) -> Tensor:
    """Old runtimes leave a product over no rows unwritten."""
    return ~mask.op("Size").cast(DataType.BOOL)


def _as_row(mask: Tensor, rank: int) -> Tensor:
    return mask.transpose([*range(rank - 2), rank - 1, rank - 2])


@dataclass(frozen=True)
class Pooling:
    """A tensor, the axes that a reduction must remove from it, and the masks of its padding."""

    x: Tensor
    rank: int
    axes: Sequence[int]
    # By token axis: float32 that is 1 at real tokens and 0 at padding, and broadcasts against `x`.
    masks: Mapping[int, Tensor] = field(default_factory=dict)
    # Whether none of `axes` can be empty. A reduction must give a result even if one is.
    has_positions: bool = False

    shared: MaskTensors = field(default_factory=MaskTensors)
    # Whether a mean may use a matrix product and a branch. The samples are then before its rows.
    multiplies: bool = False

    def filled(self, y: Tensor, fill: float) -> Tensor:
        """`y`, which has the shape of `x`, with `fill` at the padding."""
        if not self.masks:
            return y
        return y.b.where(self.shared(_product, DataType.BOOL, *self.masks.values()), y, fill)

    def mean(self, y: Tensor, keepdims: bool = False) -> Tensor:
        """The mean of `y`, which has the shape of `x`, over the real positions."""
        if not self.masks:
            return y.mean(self.axes, keepdims)
        weights, rows = self.shared(_product, y.dtype, *self.masks.values()), self.rank - 2
        if self.multiplies and rows in self.masks and y.dims and y.dims[-1] != 1:
            others = replace(self, masks={a: m for a, m in self.masks.items() if a != rows})
            sums, counts = (
                others.filled(self._sum_of_rows(y), 0),
                self.shared(_count, weights, rows),
            )
            return sums.mean(self.axes, keepdims) / self.shared(
                _share, counts, (*self.axes,), keepdims
            )
        share = self.shared(_share, weights, (*self.axes,), keepdims)
        return self.filled(y, 0).mean(self.axes, keepdims) / share

    def _sum_of_rows(self, y: Tensor) -> Tensor:
        """The sum over the real positions of the last axis but one, which stays with size 1.

        On a CPU, a product is several times as fast as Where. But zero times an infinity at the
        padding is NaN, so a sum that comes out as NaN is taken again.
        """
        axis, mask = self.rank - 2, self.masks[self.rank - 2]
        real = self.shared(_product, DataType.BOOL, mask)
        fast = self.shared(_as_row, self.shared(_product, y.dtype, mask), self.rank) @ y
        (sums,) = y.b.branch(
            fast.sum().op("IsNaN") | self.shared(_is_empty, mask),
            lambda: [y.b.where(real, y, 0).sum([axis], keepdims=True)],
            lambda: [fast],
        )
        return sums

    @functools.cached_property
    def _has_nan(self) -> Tensor:
        return self.filled(self.x, 0).reduce("ReduceL1", self.axes).op("IsNaN")

    def extreme(self, op_type: str, fill: float) -> Tensor:
        """ReduceMin or ReduceMax of `x`, with `fill` at the padding."""
        # The runtime's minimum and maximum skip NaN, which would hide it.
        has_nan = self._has_nan
        return self.x.b.where(has_nan, np.nan, self.filled(self.x, fill).reduce(op_type, self.axes))


@dataclass(frozen=True)
class Reduction:
    """How one reduction is computed, and what its result looks like."""

    # Removes the pooled axes, and leaves the other two in their order.
    compute: Callable[[Pooling], Tensor]
    # Whether the reduction of one number is that number, so that samples × channels stays as it is.
    keeps_single: bool = False
    # Whether it only picks elements, and so needs no wider type than the tensor's own.
    keeps_type: bool = False
    # The length of a last axis that `compute` adds, or 0 for none.
    columns: int = 0
    # The same in NumPy, if that can be faster.
    on_arrays: Callable[[Array], Array] | None = None


def _mean(p: Pooling) -> Tensor:
    is_image = (p.rank, list(p.axes), p.x.dtype) == (4, [2, 3], DataType.FLOAT)
    if is_image and p.has_positions and not p.masks:
        # ReduceMean would force the tensor out of the CPU's blocked layout.
        return p.x.op("GlobalAveragePool").op("Flatten")
    return p.mean(p.x)


def _max(p: Pooling) -> Tensor:
    return p.extreme("ReduceMax", -np.inf)


def _first(p: Pooling) -> Tensor:
    x = p.x
    for axis in p.axes:
        if axis in p.masks:
            # The first real token may follow padding. If none is real, the added zeros are taken.
            mask = _extended(p.masks[axis], p.rank, axis, 1)
            places = mask.op("ArgMax", axis=axis).expand(_one_position(x, p.rank, axis))
            x = _extended(x, p.rank, axis, 0).op("GatherElements", places, axis=axis)
        elif not p.has_positions:
            x = _extended(_between(x, 0, 1, axis), p.rank, axis, 0)
    for axis in reversed(p.axes):
        x = x.op("Gather", 0, axis=axis)
    return x


def _last(p: Pooling) -> Tensor:
    x = p.x
    for axis in p.axes:
        if axis in p.masks:
            # Padding may follow the last real token. If none is real, the added zeros are taken.
            mask = _extended(p.masks[axis], p.rank, axis, 1, before=True)
            places = _last_real(mask, p.rank, axis).expand(_one_position(x, p.rank, axis))
            x = _extended(x, p.rank, axis, 0, before=True).op("GatherElements", places, axis=axis)
        else:
            x = _between(x, -1, 2**62, axis)
            # If there is no position, the added zeros come first.
            x = x if p.has_positions else _extended(x, p.rank, axis, 0)
    for axis in reversed(p.axes):
        x = x.op("Gather", 0, axis=axis)
    return x


def _last_real(mask: Tensor, rank: int, axis: int) -> Tensor:
    # Before opset 12 ArgMax finds only the first maximum, so the places are weighed by number.
    numbers = mask.b.full([mask.size(axis)], 1, DataType.FLOAT).op("NonZero").cast(DataType.FLOAT)
    along = [-1 if other == axis else 1 for other in range(rank)]
    return (mask * numbers.reshape(along)).op("ArgMax", axis=axis)


def _between(x: Tensor, start: int, end: int, axis: int) -> Tensor:
    if x.b.opset < 10:
        return x.op("Slice", starts=[start], ends=[end], axes=[axis])
    return x.slice(start, end, axis)


def _one_position(x: Tensor, rank: int, axis: int) -> list[int | Tensor]:
    return [1 if other == axis else x.size(other) for other in range(rank)]


def _extended(x: Tensor, rank: int, axis: int, fill: float, before: bool = False) -> Tensor:
    """`x` with one more position at the end of an axis, or `before` its start."""
    added = x.b.full(_one_position(x, rank, axis), fill, DataType.FLOAT).cast(x.dtype)
    return x.b.concat([added, x] if before else [x, added], axis)


def _norm(p: Pooling) -> Tensor:
    return p.filled(p.x, 0).reduce("ReduceL2", p.axes)


def _stats(p: Pooling) -> Tensor:
    if not p.masks and list(p.axes) == [p.rank - 1] and p.x.dims and p.x.dims[-1] == 1:
        # Most tensors of a transformer are sizes and constants, with one position. This takes far
        # fewer nodes. As in NumPy, the spread of an infinity is NaN.
        own = {"std": p.x - p.x, "zeros": (~p.x.cast(DataType.BOOL)).cast(p.x.dtype)}
        return p.x.b.concat([own.get(name, p.x) for name in STATS], p.rank - 1)
    mean = p.mean(p.x, keepdims=True)
    centred = p.x - mean
    stats = {
        "mean": mean.squeeze(p.axes),
        "std": p.mean(centred * centred).op("Sqrt"),
        "min": p.extreme("ReduceMin", np.inf),
        "max": _max(p),
        "zeros": p.mean((~p.x.cast(DataType.BOOL)).cast(p.x.dtype)),
    }
    last = p.rank - len(p.axes)
    return p.x.b.concat([stats[name].unsqueeze([last]) for name in STATS], last)


REDUCTIONS = {
    "mean": Reduction(_mean, keeps_single=True, on_arrays=array_reductions.mean),
    "max": Reduction(_max, keeps_single=True, on_arrays=array_reductions.maximum),
    "first": Reduction(_first, keeps_single=True, keeps_type=True),
    "last": Reduction(_last, keeps_single=True, keeps_type=True),
    "norm": Reduction(_norm, on_arrays=array_reductions.norm),
    "stats": Reduction(_stats, columns=len(STATS), on_arrays=array_reductions.stats),
}
