"""Where a computed tensor has its samples.

Sizes can coincide, so one run decides nothing. Two do: one of the samples A, B, and one of A, A, B.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.graph.facts import Array


@dataclass(frozen=True)
class Layout:
    axis: int = 0
    # One sample's shape in the probe, or None if the samples are the items of a list.
    shape: tuple[int, ...] | None = None
    # `outer` or `inner`, where the axis holds the samples merged with something else.
    merged: str | None = None
    # Whether the value is a list, and this is the layout of each item.
    listed: bool = False
    # Whether the list has an item for each run of a model that takes one sample.
    runs: bool = False

    def split(self, value: Any, count: int) -> Any:
        """An array or a list with an entry for each sample, or None if `value` does not fit."""
        if self.listed:
            return self._split_items(value, count)
        if self.shape is None:
            alone = count == 1 and self.runs
            return [value] if alone else value if _length(value) == count else None
        if not isinstance(value, np.ndarray):
            # What was stacked in the probe differs in shape here.
            if self.axis:
                inner = replace(self, axis=self.axis - 1, shape=self.shape[1:])
                return inner._split_items(value, count)
            return value if _length(value) == count else None
        if value.ndim != len(self.shape) + (self.merged is None):
            # A model may squeeze a batch of one away.
            squeezed = np.squeeze(value).shape == tuple(n for n in self.shape if n != 1)
            sample = value.reshape(self.shape) if squeezed else value
            return sample[None] if count == 1 else None
        if self.merged:
            return _unmerged(value, self.axis, count, self.merged)
        return np.moveaxis(value, self.axis, 0) if value.shape[self.axis] == count else None

    def _split_items(self, value: Any, count: int) -> Any:
        if _length(value) is None:
            return None
        each = replace(self, listed=False)
        parts = [[None] * count if item is None else each.split(item, count) for item in value]
        if any(part is None for part in parts):
            return None
        return [[part[sample] for part in parts] for sample in range(count)]


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or np.ndim(value) else None


def _unmerged(value: Array, axis: int, count: int, merged: str) -> Array | None:
    rest, odd = divmod(value.shape[axis], count)
    if odd:
        return None
    pair = (count, rest) if merged == "outer" else (rest, count)
    apart = value.reshape(value.shape[:axis] + pair + value.shape[axis + 1 :])
    return np.moveaxis(apart, axis + (merged == "inner"), 0)


def probed(two: Any, three: Any, one_at_a_time: bool = False) -> Layout | None:
    """From a tensor's value for the samples A, B and for A, A, B. None if it has no such axis."""
    if isinstance(two, list) and isinstance(three, list):
        if (len(two), len(three)) == (2, 3):
            return Layout(runs=one_at_a_time and not isinstance(two[0], dict))
        items = [probed(a, b) for a, b in zip(two, three, strict=False) if a is not None]
        if len(two) != len(three) or not items or (first := items[0]) is None:
            return None
        same = all(
            item and (item.axis, item.merged) == (first.axis, first.merged) for item in items
        )
        return replace(first, listed=True) if same and not first.listed else None
    if not isinstance(two, np.ndarray) or not isinstance(three, np.ndarray):
        return None
    grown = [
        a for a, sizes in enumerate(zip(two.shape, three.shape, strict=False)) if np.ptp(sizes)
    ]
    if two.ndim != three.ndim or len(grown) != 1:
        return None
    (axis,) = grown
    before, size, after = two.shape[:axis], two.shape[axis], two.shape[axis + 1 :]
    if size * 3 != three.shape[axis] * 2:
        return None
    if size == 2:
        return Layout(axis, before + after)
    ways = [Layout(axis, (*before, size // 2, *after), way) for way in ("outer", "inner")]
    fitting = [way for way in ways if _same(way.split(two, 2)[[0, 0, 1]], way.split(three, 3))]
    return fitting[0] if len(fitting) == 1 else None


def _same(a: Array, b: Array) -> bool:
    """Up to the rounding by which runs of two sizes differ."""
    if a.dtype.kind in "OUSbiuc":
        return np.array_equal(a, b)
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=1e30, neginf=-1e30) for x in (a, b))
    # A mask's huge numbers must not hide every other difference.
    usual = np.abs(a[np.abs(a) < 1e4]).max(initial=0)
    return np.allclose(a, b, rtol=1e-2, atol=1e-3 * usual)
