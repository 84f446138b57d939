"""How the numbers of one tensor are spread, gathered batch by batch in little memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.analysis.statistics.tensors import Stats, arrays_in, stats
from graphtap.graph.facts import Array

_MOST_BINS = 64
_CHUNK = 2**18
# Attention masks add this, or less, to the scores of what must be ignored.
_MASKED = -9000


@dataclass
class Histogram:
    """Bin `i` starts at `(first + i) * 2**exponent`, so wider bins are exact sums of narrower."""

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
        """`low` and `high` bound `x` and all that came before it."""
        # Past 2**-40 of their size, numbers count as equal, and their bins fit integers.
        finest = math.frexp(max(-low, high))[1] - 40 if low or high else self.exponent
        exponent = max(self.exponent, finest)
        while _bin(high, exponent) - _bin(low, exponent) >= _MOST_BINS:
            exponent += 1
        first = _bin(low, exponent)
        counts = np.zeros(_bin(high, exponent) - first + 1, np.int64)
        old = (self.first + np.arange(len(self.counts))) >> min(exponent - self.exponent, 63)
        np.add.at(counts, np.clip(old - first, 0, len(counts) - 1), self.counts)
        for start in range(0, x.size, _CHUNK):
            scaled = x[start : start + _CHUNK].astype(np.float64)
            scaled *= math.ldexp(1, -exponent)
            bins = np.floor(scaled, out=scaled).astype(np.int64) - first
            counts += np.bincount(bins, minlength=len(counts))
        self.exponent, self.first, self.counts = exponent, first, counts


def _bin(x: float, exponent: int) -> int:
    return math.floor(x * math.ldexp(1, -exponent))


@dataclass
class Spread:
    """`count`, `stats` and `histogram` are of the finite numbers that are not `masked`."""

    count: int = 0
    nans: int = 0
    infinities: int = 0
    masked: int = 0
    stats: Stats | None = None
    histogram: Histogram = field(default_factory=Histogram)

    @property
    def rms(self) -> float | None:
        return None if self.stats is None else math.hypot(self.stats.mean, self.stats.std)

    @property
    def peak(self) -> float:
        return 0 if self.stats is None else self.stats.peak

    def add(self, value: Any, masks: bool = False) -> None:
        """With `masks`, hugely negative numbers are an attention mask, and are only counted."""
        for array in arrays_in(value):
            if array.dtype.kind in "OUSc":
                continue
            x = (array if array.dtype.kind in "fiub" else array.astype(np.float32)).reshape(-1)
            if masks and (hidden := x <= _MASKED).any():
                self.masked, x = self.masked + int(hidden.sum()), x[~hidden]
            own = stats(x)
            if own is not None and own.fault:
                self.nans += int(np.isnan(x).sum())
                self.infinities += int(np.isinf(x).sum())
                own = stats(x := x[np.isfinite(x)])
            if own is not None:
                self.stats = own if self.stats is None else self._joined(self.stats, own, x.size)
                self.count += x.size
                self.histogram.add(x, self.stats.min, self.stats.max)

    def _joined(self, old: Stats, new: Stats, count: int) -> Stats:
        share = count / (self.count + count)
        rest = 1 - share
        apart = (new.mean - old.mean) * math.sqrt(share * rest)
        return Stats(
            old.mean * rest + new.mean * share,
            math.hypot(old.std * math.sqrt(rest), new.std * math.sqrt(share), apart),
            min(old.min, new.min),
            max(old.max, new.max),
            old.zeros * rest + new.zeros * share,
        )
