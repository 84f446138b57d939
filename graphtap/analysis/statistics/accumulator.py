"""Statistics of any amount of numbers, gathered array by array in constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.graph.facts import Array
from graphtap.support.memory import release

# As float64, this many numbers stay in the processor's cache. With fewer, threads wait for the GIL.
_CHUNK = 2**18
_MOST_BINS = 64
# Attention masks add this, or less, to the scores of what must be ignored.
_MASKED = -9000


@dataclass(frozen=True)
class Stats:
    """The figures that tables show of some numbers. `zeros` is the share that are zero."""

    mean: float
    std: float
    min: float
    max: float
    zeros: float

    @property
    def peak(self) -> float:
        return max(abs(self.min), abs(self.max))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.min) and math.isfinite(self.max)


@dataclass(frozen=True)
class Moments:
    """The sums that describe some finite numbers. `a + b` describes those of both."""

    count: int = 0
    zeros: int = 0
    mean: float = 0.0
    # The sum of squared differences from the mean.
    squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def __add__(self, other: Moments) -> Moments:
        if not self.count or not other.count:
            return self if self.count else other
        share, apart = other.count / (self.count + other.count), other.mean - self.mean
        return Moments(
            self.count + other.count,
            self.zeros + other.zeros,
            self.mean * (1 - share) + other.mean * share,
            self.squares + other.squares + apart * apart * self.count * share,
            min(self.low, other.low),
            max(self.high, other.high),
        )


@dataclass
class Histogram:
    """A histogram whose bins widen as the range of its numbers grows.

    Bin `i` starts at `(first + i) * 2**exponent`, so wider bins are exact sums of narrower.
    """

    exponent: int = -1000
    first: int = 0
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def edges(self) -> Array:
        steps = self.first + np.arange(len(self.counts) + 1)
        with np.errstate(over="ignore"):
            edges: Array = np.nan_to_num(np.ldexp(steps.astype(np.float64), self.exponent))
        return edges

    def add(self, x: Array, low: float, high: float) -> None:
        """Count the float64 numbers `x`. `low` and `high` bound them and all earlier ones."""
        # Past 2**-40 of their size, numbers count as equal, and their bins fit integers.
        finest = math.frexp(max(-low, high))[1] - 40 if low or high else self.exponent
        exponent = max(self.exponent, finest)
        while _bin(high, exponent) - _bin(low, exponent) >= _MOST_BINS:
            exponent += 1
        first = _bin(low, exponent)
        counts = np.zeros(_bin(high, exponent) - first + 1, np.int64)
        old = (self.first + np.arange(len(self.counts))) >> min(exponent - self.exponent, 63)
        np.add.at(counts, np.clip(old - first, 0, len(counts) - 1), self.counts)
        bins = np.floor(x * math.ldexp(1, -exponent)).astype(np.int64) - first
        counts += np.bincount(bins, minlength=len(counts))
        self.exponent, self.first, self.counts = exponent, first, counts


def _bin(x: float, exponent: int) -> int:
    return math.floor(x * math.ldexp(1, -exponent))


class Accumulator:
    """The statistics of all the numbers that were added. Complex numbers count by their modulus.

    NaN and infinities are counted apart from the `moments` and the `histogram`. With
    `holds_mask`, so are hugely negative numbers, which an attention mask has put there.
    """

    def __init__(self, histogram: bool = False, holds_mask: bool = False) -> None:
        self.moments = Moments()
        self.histogram = Histogram() if histogram else None
        self.nans = self.masked = 0
        self._holds_mask = holds_mask
        self._infinities = {-math.inf: 0, math.inf: 0}

    def add(self, value: Any) -> None:
        """Add every number in an array, list or map."""
        flat = (array.ravel("K") for array in arrays_in(value) if array.dtype.kind not in "OUS")
        with np.errstate(all="ignore"):
            for array in flat:
                for start in range(0, array.size, _CHUNK):
                    self._add(array[start : start + _CHUNK])
                release(array)

    def _add(self, chunk: Array) -> None:
        x = np.abs(chunk) if chunk.dtype.kind == "c" else chunk
        x = x if x.dtype == np.float32 else x.astype(np.float64, copy=False)
        if self._holds_mask and (hidden := x <= _MASKED).any():
            self.masked, x = self.masked + int(hidden.sum()), x[~hidden]
        if not x.size:
            return
        low, high = float(x.min()), float(x.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nans += int(np.isnan(x).sum())
            for infinity in self._infinities:
                self._infinities[infinity] += int((x == infinity).sum())
            self._add(x[np.isfinite(x)])
            return
        zeros = 0 if low > 0 or high < 0 else int(np.count_nonzero(x == 0))
        x = x.astype(np.float64, copy=False)
        mean = x.sum() / x.size
        # `dot` would wake the threads of BLAS, which then spin.
        raw = np.einsum("i,i", x, x)
        squares = raw - mean * mean * x.size
        if not squares > raw * 1e-4:
            # The spread is small beside the mean, so the subtraction lost digits.
            centred = x - mean
            squares = np.einsum("i,i", centred, centred)
        self.moments += Moments(x.size, zeros, float(mean), float(squares), low, high)
        if self.histogram is not None:
            self.histogram.add(x, self.moments.low, self.moments.high)

    @property
    def infinities(self) -> int:
        return sum(self._infinities.values())

    @property
    def finite(self) -> Stats | None:
        """The statistics of the finite numbers. None if there are none."""
        m = self.moments
        if not m.count:
            return None
        return Stats(m.mean, math.sqrt(m.squares / m.count), m.low, m.high, m.zeros / m.count)

    @property
    def stats(self) -> Stats | None:
        """The statistics of all numbers, as NumPy gives them: NaN and infinity carry through."""
        if not self.nans and not self.infinities:
            return self.finite
        m = self.moments
        zeros = m.zeros / (m.count + self.nans + self.infinities)
        if self.nans:
            return Stats(math.nan, math.nan, math.nan, math.nan, zeros)
        seen = [infinity for infinity, count in self._infinities.items() if count]
        return Stats(sum(seen), math.nan, min(m.low, *seen), max(m.high, *seen), zeros)

    @property
    def rms(self) -> float | None:
        """The root mean square of the finite numbers."""
        finite = self.finite
        return None if finite is None else math.hypot(finite.mean, finite.std)

    @property
    def peak(self) -> float:
        """The largest magnitude among the finite numbers, or 0."""
        finite = self.finite
        return 0 if finite is None else finite.peak


def stats(value: Any) -> Stats | None:
    """The statistics of every number in an array, list or map. None if it has none."""
    accumulator = Accumulator()
    accumulator.add(value)
    return accumulator.stats


def arrays_in(value: Any) -> Iterator[Array]:
    """The arrays in a value, which may be a list or a map."""
    if isinstance(value, dict):
        yield np.array(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)
    elif value is not None:
        yield np.asarray(value)
