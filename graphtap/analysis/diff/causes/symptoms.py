"""Describes an error from the values alone, where no cause can be seen in the graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.causes import number_range, weight_changes
from graphtap.graph.facts import Array

# GELU's two forms are this close.
_CLOSE = 2e-3


def is_activation(x: Any, y: Any) -> bool:
    """Whether `y` is one of the usual activation functions of `x`."""
    if not (measure.is_float(x) and measure.is_float(y) and x.ndim and x.size):
        return False
    with np.errstate(all="ignore"):
        close = min(_CLOSE, 0.01 * measure.error(y, x))
        return any(measure.error(y, option) < close for option in _activated(measure.wide(x)))


def _activated(x: Array) -> Iterator[Array]:
    yield from (np.maximum(x, 0), np.clip(x, 0, 6), np.where(x > 0, x, np.expm1(x)), np.tanh(x))
    sigmoid = 1 / (1 + np.exp(-x))
    yield from (sigmoid, x * sigmoid, x * np.clip(x / 6 + 0.5, 0, 1))
    yield x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    powers = np.exp(x - x.max(-1, keepdims=True))
    yield powers / powers.sum(-1, keepdims=True)


def describe(expected: Any, actual: Any) -> str | None:
    """The pattern of an error in words, such as a scale or a shift, or None if it has none."""
    if not measure.is_float(expected) or not measure.is_float(actual):
        return None
    if expected.shape != actual.shape:
        return f"gives the shape {list(actual.shape)}, not {list(expected.shape)}"
    gap = measure.difference(expected, actual)
    if not np.isfinite(gap).all():
        return number_range.overflow_in_values(expected, actual) or (
            "A has NaN or infinity here" if np.isfinite(actual).all() else "gives NaN or infinity"
        )
    factor, left = measure.gain(expected, actual)
    if left < 0.05:
        return f"the result is scaled by {factor:.6g}"
    if left < 0.85 and abs(factor - 1) < 0.02:
        size = "large" if factor > 1 else "small"
        share = weight_changes.percent(abs(factor - 1))
        return f"the result is {share} too {size}, as by another epsilon"
    if measure.norm(gap - gap.mean()) < 0.05 * measure.norm(gap) and gap.size > 1:
        return f"the result is shifted by {gap.mean():.6g}"
    wrong = np.abs(gap) > 0.01 * np.abs(gap).max()
    if 0 < wrong.mean() < 0.3:
        return f"only {weight_changes.percent(float(wrong.mean()))} of the elements are off"
    return None
