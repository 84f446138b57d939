"""The relative error between two arrays, which ignores what both mask in the same way."""

from __future__ import annotations

import math
from typing import Any, TypeGuard

import ml_dtypes
import numpy as np

from graphtap.graph.facts import Array

FLOAT32_EPS = float(np.finfo(np.float32).eps)
# Attention masks hold -10000, the lowest float or -inf, and all of those mean the same.
_MASK, _MASK_GAP = -9000.0, 20


def is_float(value: Any) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype.name.startswith(("float", "bfloat"))


def spacing(dtype: np.dtype[Any]) -> float:
    """The gap between 1 and the next number of a floating-point type."""
    return float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


def wide(x: Array) -> Array:
    """`x` as float32 or float64, which NumPy computes with quickly."""
    if x.dtype in (np.float32, np.float64):
        return x
    return x.astype(np.float32 if is_float(x) else np.float64)


def norm(x: Array) -> float:
    flat = wide(x).ravel(order="K")
    with np.errstate(all="ignore"):
        # BLAS would wake its threads for every call.
        squares = float(np.einsum("i,i", flat, flat))
        if not 1e-30 < squares < 1e30:
            squares = float(np.square(flat, dtype=np.float64).sum())
    return math.sqrt(squares)


def finite_norm(x: Array) -> float:
    """The norm of `x` without its masked, NaN and infinite elements."""
    return _comparable(x, x)[2]


def rms(x: Array) -> float:
    return norm(x) / math.sqrt(max(x.size, 1))


def masked(x: Array) -> Array | None:
    """Where `x` holds the huge negative number of an attention mask, or None if nowhere."""
    x = wide(x)
    if not x.size or not x.min() <= _MASK:
        return None
    low = x <= _MASK
    if not low.all() and np.abs(x[~low]).max() < float(-x[low].max()) / _MASK_GAP:
        return low
    return np.isneginf(x) if x.min() == -np.inf else None


def comparable(a: Array, b: Array) -> tuple[Array, Array]:
    """Both arrays, with zeros where both are masked, or are the same NaN or infinity."""
    return _comparable(a, b)[:2]


def _comparable(a: Array, b: Array) -> tuple[Array, Array, float]:
    """The same, with the norm of the first."""
    a, b = wide(a), wide(b)
    # One pass shows that most arrays hold neither.
    if (size := norm(a)) < -_MASK / 2:
        return a, b, size
    if (in_a := masked(a)) is not None and (in_b := masked(b)) is not None:
        a, b = np.where(in_a & in_b, 0, a), np.where(in_a & in_b, 0, b)
        size = norm(a)
    if not math.isfinite(size):
        same = ~np.isfinite(a) & ((a == b) | (np.isnan(a) & np.isnan(b)))
        a, b = np.where(same, 0, a), np.where(same, 0, b)
        size = norm(a)
    return a, b, size


def difference(a: Array, b: Array) -> Array:
    a, b = comparable(a, b)
    with np.errstate(all="ignore"):
        return np.asarray(b - a)


def error(a: Any, b: Any) -> float:
    """The norm of `b - a` divided by the norm of `a`, or of `b` if `a` is zero.

    For arrays that are not floating-point, it is the share of elements that differ. It is infinite
    for different shapes, and for a NaN or an infinity in only one array.
    """
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return error(np.array(list(a.values())), np.array([b[key] for key in a]))
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return max(map(error, a, b), default=0.0)
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray) or a.shape != b.shape:
        return 0.0 if a is None and b is None else math.inf
    if not (is_float(a) or is_float(b)) or "O" in (a.dtype.kind, b.dtype.kind):
        return float(np.mean(a != b)) if a.size else 0.0
    a, b, size = _comparable(a, b)
    with np.errstate(all="ignore"):
        gap = norm(np.asarray(b - a))
    if not math.isfinite(gap):
        return math.inf
    return gap and gap / (size or gap)


def gain(a: Array, b: Array) -> tuple[float, float]:
    """The factor that takes `a` nearest to `b`, and the share of their difference that is left."""
    a, b = (x.astype(np.float64).ravel() for x in comparable(a, b))
    gap = b - a
    if not np.isfinite(gap).all() or not a.any() or not gap.any():
        return 1.0, 1.0
    extra = float(gap @ a / (a @ a))
    return 1 + extra, norm(gap - extra * a) / norm(gap)
