"""Running sums for each channel of a tensor, and the groups of channels with a scale of their own.

A channel can be small by chance, or because nothing in the data sets it off. Judged alone, it would
raise a false alarm. So small channels form a group only on good evidence, and all others stay with
the larger ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import numpy as np

from graphtap.graph.facts import Array

# Two scales differ if they are this factor apart.
_GAP = 5.0
# Where no gap shows, most channels must be this much smaller than the largest.
_SPREAD = 20.0
# The least odds against a gap that chance has made.
_ODDS = 1e5
# The most elements of one channel that count as independent evidence.
_INDEPENDENT = 16
# A channel is empty below this share of the largest value, or of 1 if that is less.
_EMPTY = 1e-3
# It is nearly constant if it varies by less than this share of its size.
_CONSTANT = 0.02


@dataclass
class ChannelSums:
    """Sums over the compared elements of each channel. The values are the reference's."""

    count: Array
    nonzero: Array
    total: Array
    squares: Array
    # Of the differences between the sides. It is infinite where only one side is not finite.
    gap_squares: Array
    low: Array
    high: Array
    # The largest magnitude on the other side.
    other_peak: Array

    @classmethod
    def of(cls, reference: Array, other: Array, compared: Array, axis: int | None) -> ChannelSums:
        """The sums of one batch. Without an `axis`, the tensor is one channel.

        Both arrays are zero where `compared` is false.
        """
        shape = reference.shape
        size = 1 if axis is None else shape[axis]
        outer = 1 if axis is None else math.prod(shape[:axis])
        a, b, known = (x.reshape(outer, size, -1) for x in (reference, other, compared))
        with np.errstate(all="ignore"):
            gap = b - a
            gap_squares = np.einsum("ocs,ocs->c", gap, gap, dtype=np.float64)
            return cls(
                np.count_nonzero(known, (0, 2)),
                np.count_nonzero(a, (0, 2)),
                a.sum((0, 2), np.float64),
                np.einsum("ocs,ocs->c", a, a, dtype=np.float64),
                np.where(np.isfinite(gap_squares), gap_squares, np.inf),
                a.min((0, 2)),
                a.max((0, 2)),
                np.maximum(b.max((0, 2)), -b.min((0, 2))),
            )

    def __add__(self, later: ChannelSums) -> ChannelSums:
        merge = {"low": np.minimum, "high": np.maximum, "other_peak": np.maximum}
        names = [field.name for field in fields(self)]
        with np.errstate(all="ignore"):
            return ChannelSums(
                *(merge.get(n, np.add)(getattr(self, n), getattr(later, n)) for n in names)
            )

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    def mean_square(self, channels: Array) -> float:
        return float(self.squares[channels].sum() / max(self.count[channels].sum(), 1))

    def is_empty(self) -> Array:
        """Whether each channel is all but zero, beside the largest."""
        return np.asarray(self.peak <= _EMPTY * min(float(self.peak.max()), 1.0))


def scale_groups(sums: ChannelSums, channels: Array) -> list[Array]:
    """`channels` in groups of one scale each, the largest first. Empty ones join the last."""
    if not np.isfinite(sums.squares[channels]).all():
        return [channels]
    grouping, empty = _Grouping(sums), sums.is_empty()[channels]
    live = channels[~empty]
    groups = grouping.split(live[np.argsort(-grouping.rms[live], kind="stable")])
    groups[-1] = np.concatenate([groups[-1], channels[empty]])
    return [np.sort(group) for group in groups]


def is_no_accident(ratio: float, evidence: float) -> bool:
    """Whether so many independent values would hardly be this much smaller by chance."""
    return ratio >= _GAP and evidence * math.log(ratio) >= math.log(_ODDS)


class _Grouping:
    def __init__(self, sums: ChannelSums) -> None:
        self.sums, count = sums, np.maximum(sums.count, 1)
        self.rms = np.sqrt(sums.squares / count)
        self.deviation = np.sqrt(np.maximum(self.rms**2 - (sums.total / count) ** 2, 0))

    def split(self, channels: Array) -> list[Array]:
        """The groups of some channels that are sorted by falling size."""
        if len(channels) < 2:
            return [channels]
        rms = self.rms[channels]
        ratios = rms[:-1] / rms[1:]
        cuts = [int(place) + 1 for place in np.argsort(-ratios)[:8] if ratios[place] >= _GAP]
        cut = next((c for c in cuts if self._is_gap(channels[:c], channels[c:], ratios[c - 1])), 0)
        if not cut and self._is_spread(channels):
            cut = int(np.sum(rms > rms[0] / _GAP))
        return [*self.split(channels[:cut]), *self.split(channels[cut:])] if cut else [channels]

    def _is_gap(self, large: Array, small: Array, ratio: float) -> bool:
        sums = self.sums
        if self._is_faint(large, small):
            return False
        varies = self.deviation / np.maximum(self.rms, 1e-300)
        least = min(_CONSTANT, float(np.median(varies[large])) / 10)
        informative = small[varies[small] >= least]
        # Samples can be nearly alike, so many count for more than one only if they vary less too.
        narrower = np.median(self.deviation[large]) >= _GAP * self.deviation[small].max()
        counts = np.minimum(sums.nonzero[informative], _INDEPENDENT if narrower else 1)
        return is_no_accident(ratio, float(counts.sum()))

    def _is_faint(self, large: Array, small: Array) -> bool:
        """Whether the small channels look like classes or ReLUs that the data hardly sets off."""
        sums, both = self.sums, np.concatenate([large, small])
        share = sums.peak[small].max() / sums.peak[large].max()
        if sums.low[both].min() >= 0 and sums.high[both].max() <= 1:
            return bool(share < 0.25)
        active = [sums.nonzero[x].sum() / sums.count[x].sum() for x in (large, small)]
        return bool(active[1] < active[0] / 2 and share < 0.1)

    def _is_spread(self, channels: Array) -> bool:
        """Whether the channels' scales fall so far, with no gap, that most of them would hide."""
        sums, first, rest = (
            self.sums,
            channels[: len(channels) // 2],
            channels[len(channels) // 2 :],
        )
        return bool(
            sums.count[channels].min() >= _INDEPENDENT // 2
            and self.rms[channels[0]] > _SPREAD * self.rms[rest[0]]
            and self.deviation[channels].max() > _SPREAD * np.median(self.deviation[channels])
            and sums.nonzero[rest].sum() > 0.95 * sums.count[rest].sum()
            and not self._is_faint(first, rest)
        )
