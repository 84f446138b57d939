"""Describes how B's weight differs from A's: transposed, scaled, rounded and so on."""

from __future__ import annotations

import itertools

import ml_dtypes
import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.pairing.layouts import layouts
from graphtap.graph.facts import Array


def _tolerance(a: Array, b: Array) -> float:
    spacings = (measure.spacing(x.dtype) for x in (a, b) if measure.is_float(x))
    return 2 * max([measure.FLOAT32_EPS, *spacings])


def equal(a: Array, b: Array) -> bool:
    """Whether two weights are equal, up to the rounding of their types and axes of size 1."""
    return measure.error(a.squeeze(), b.squeeze()) <= _tolerance(a, b)


def rearranged(a: Array, b: Array) -> Array:
    """`a` in the layout that is nearest to `b`, since each framework has its own."""
    options = [layout.apply(a) for layout in layouts(a.shape, b.shape)]
    return min(options, key=lambda option: measure.error(option, b), default=a)


def change(a: Array, b: Array) -> str | None:
    """What was done to `a` to give `b`, as in `is transposed`. None if they are equal."""
    if a.size != b.size:
        return f"has the shape {list(b.shape)}, not {list(a.shape)}"
    if a.squeeze().shape != b.squeeze().shape:
        a = rearranged(a, b)
    if equal(a, b):
        return None
    tolerance = _tolerance(a, b)
    a, b = measure.wide(a.reshape(b.shape)), measure.wide(b)
    if not np.isfinite(b).all():
        return "holds NaN or infinity"
    if not b.any():
        return "is all zeros"
    found = _reordering(a, b, tolerance) or _rescaling(a, b, tolerance) or _rounding(a, b)
    if found is None and (count := int(np.sum(a != b))) < a.size / 2:
        return f"differs in {count} of {a.size} elements"
    return found or f"differs by {percent(measure.error(a, b))}"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


def _reordering(a: Array, b: Array, tolerance: float) -> str | None:
    if measure.error(np.sort(a, axis=None), np.sort(b, axis=None)) > tolerance:
        return None
    long = [axis for axis, size in enumerate(a.shape) if size > 1]
    for first, second in itertools.combinations(long, 2):
        swapped = a.swapaxes(first, second)
        if measure.error(swapped, b) <= tolerance:
            return "is transposed" + (f" on axes {first} and {second}" if a.ndim > 2 else "")
        if measure.error(swapped.ravel(), b.ravel()) <= tolerance:
            return "was reshaped where it should have been transposed"
    for axes in (*itertools.combinations(long, 1), *itertools.combinations(long, 2)):
        if measure.error(np.flip(a, axes), b) <= tolerance:
            return f"is flipped on ax{'ie'[len(axes) - 1]}s {' and '.join(map(str, axes))}"
    return "has the same numbers in another order"


def _rescaling(a: Array, b: Array, tolerance: float) -> str | None:
    factor, _ = measure.gain(a, b)
    if measure.error(a * factor, b) <= 4 * tolerance:
        return f"is scaled by {factor:.6g}"
    shift = float(np.mean(b - a))
    if measure.error(a + shift, b) <= 4 * tolerance:
        return f"is shifted by {shift:.6g}"
    for axis in (0, a.ndim - 1) if a.ndim > 1 else ():
        rest = tuple(other for other in range(a.ndim) if other != axis)
        squares = (a * a).sum(rest, keepdims=True, dtype=np.float64)
        factors = (a * b).sum(rest, keepdims=True, dtype=np.float64) / np.maximum(squares, 1e-300)
        if factors.size < a.size and measure.error(a * factors, b) <= 4 * tolerance:
            used = factors[squares > 0]
            return f"is scaled channel by channel, by {used.min():.6g} to {used.max():.6g}"
    return None


def _rounding(a: Array, b: Array) -> str | None:
    for dtype in (np.float16, ml_dtypes.bfloat16):
        with np.errstate(over="ignore"):
            if np.array_equal(a.astype(dtype).astype(b.dtype), b):
                return f"is rounded to {np.dtype(dtype).name}"
    error = measure.error(a, b)
    levels = len(np.unique(b))
    if error < 0.5 and levels <= 0.7 * len(np.unique(a)) and np.mean(a != b) > 0.5:
        return f"is rounded to {levels} values, which moves it by {percent(error)}"
    return None


def nearest_change(candidates: list[Array], weight: Array) -> str | None:
    """The most specific change from one of `candidates` to `weight`. None if one equals it."""
    changes = [change(w, weight) for w in candidates if w.size == weight.size]
    if None in changes:
        return None
    return min(filter(None, changes), key=lambda text: text.startswith("differs"), default=None)
