"""What an error looks like, for where its cause cannot be seen."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.analysis.diff import measure, weights


def describe(expected: Any, found: Any) -> str | None:
    if not measure.is_float(expected) or not measure.is_float(found):
        return None
    if expected.shape != found.shape:
        return f"gives the shape {list(found.shape)}, not {list(expected.shape)}"
    gap = measure.difference(expected, found)
    if not np.isfinite(gap).all():
        return "A has NaN or infinity here" if np.isfinite(found).all() else "gives NaN or infinity"
    factor, left = measure.gain(expected, found)
    if left < 0.05:
        return f"the result is scaled by {factor:.6g}"
    if left < 0.85 and abs(factor - 1) < 0.02:
        size = "large" if factor > 1 else "small"
        return f"the result is {weights.percent(abs(factor - 1))} too {size}, as by another epsilon"
    if measure.norm(gap - gap.mean()) < 0.05 * measure.norm(gap) and gap.size > 1:
        return f"the result is shifted by {gap.mean():.6g}"
    wrong = np.abs(gap) > 0.01 * np.abs(gap).max()
    if 0 < wrong.mean() < 0.3:
        return f"only {weights.percent(float(wrong.mean()))} of the elements are off"
    return None
