"""Finds where a tensor has its samples by comparing two runs.

Sizes can coincide, so one run decides nothing. Two do: one of the samples A, B, and one of A, A, B.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.graph.facts import Array
from graphtap.inputs.sample_axis import SampleLayout


def measured_layout(two: Any, three: Any, one_at_a_time: bool = False) -> SampleLayout | None:
    """A tensor's layout, from its value for A, B and for A, A, B. None if it has no samples."""
    if isinstance(two, list) and isinstance(three, list):
        if (len(two), len(three)) == (2, 3):
            return SampleLayout(runs=one_at_a_time and not isinstance(two[0], dict))
        items = [measured_layout(a, b) for a, b in zip(two, three, strict=False) if a is not None]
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
        return SampleLayout(axis, before + after)
    ways = [SampleLayout(axis, (*before, size // 2, *after), way) for way in ("outer", "inner")]
    fitting = [way for way in ways if _close(way.split(two, 2)[[0, 0, 1]], way.split(three, 3))]
    return fitting[0] if len(fitting) == 1 else None


def _close(a: Array, b: Array) -> bool:
    """Whether two arrays are equal up to the rounding by which runs of two sizes differ."""
    if a.dtype.kind in "OUSbiuc":
        return np.array_equal(a, b)
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=1e30, neginf=-1e30) for x in (a, b))
    # A mask's huge numbers must not hide every other difference.
    usual = np.abs(a[np.abs(a) < 1e4]).max(initial=0)
    return np.allclose(a, b, rtol=1e-2, atol=1e-3 * usual)
