"""The scores of one judged tensor and of its parts, summed over batches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.result import Score
from graphtap.analysis.diff.scoring import metrics
from graphtap.analysis.diff.scoring.channels import ChannelSums
from graphtap.analysis.diff.scoring.metrics import COSINE, ERROR, KL, TOP1, Metric
from graphtap.analysis.diff.scoring.parts import TensorPart, parts_of
from graphtap.analysis.diff.scoring.roles import Roles, Sides
from graphtap.graph.facts import Array

_CHANGED, _DIVERGENCE, _NEXT_TOKEN, _UNEVEN = "changed", "divergence", "next token", "uneven"
_ALL = np.zeros(1, int)


@dataclass
class Mean:
    """A weighted mean that grows by batches."""

    total: float = 0.0
    weight: float = 0.0

    def __add__(self, later: Mean) -> Mean:
        return Mean(self.total + later.total, self.weight + later.weight)

    def __float__(self) -> float:
        return self.total / self.weight if self.weight else 0.0

    @classmethod
    def of(cls, values: Array) -> Mean:
        return cls(float(values.sum()), values.size)


@dataclass
class _Sums:
    """What some batches add up to."""

    # By the axis of the channels. Under None, the whole tensor is one channel.
    channels: dict[int | None, ChannelSums]
    # By a part's name for the chosen metric, and under the keys above for all else.
    means: dict[Any, Mean]

    def __add__(self, later: _Sums) -> _Sums:
        channels = self.channels or later.channels
        if self.channels and later.channels:
            pairs = ((a, x, later.channels.get(a)) for a, x in self.channels.items())
            channels = {a: x + y for a, x, y in pairs if y and len(y.count) == len(x.count)}
        means = defaultdict(Mean, self.means)
        for key, mean in later.means.items():
            means[key] += mean
        return _Sums(channels, dict(means))


class ScoreTally:
    """The scores of one tensor. Its parts follow from all of the reference's values so far."""

    def __init__(self, name: str, roles: Roles, metric: Metric) -> None:
        self.name, self.roles, self._metric = name, roles, metric
        self._sums, self._parts = _Sums({}, {}), list[TensorPart]()
        # The number of elements that were compared, and of those NaN or infinite on both sides.
        self.compared = self.undefined = 0

    def add(self, sides: Sides) -> float:
        """Count a batch, and return its own worst value."""
        batch = self._channel_sums(sides)
        self._sums += batch
        self._parts = parts_of(self.name, self.roles, self._sums.channels)
        compared = batch.channels[None].count[0] if batch.channels else _size(sides)
        self.compared, self.undefined = self.compared + compared, self.undefined + sides.undefined
        means = _Sums({}, self._means(sides))
        self._sums += means
        return self._worst(batch + means)

    def value_of(self, sides: Sides) -> float:
        """A batch's worst value, by the parts that are known. The batch is not counted."""
        return self._worst(self._channel_sums(sides) + _Sums({}, self._means(sides)))

    def _worst(self, batch: _Sums) -> float:
        return max(self._value(part, batch) for part in self._judged_parts(batch))

    def _judged_parts(self, sums: _Sums) -> list[TensorPart]:
        """The whole tensor first. Only the error and the cosine go by parts."""
        whole = TensorPart(self.name, None, _ALL)
        if self._metric not in (ERROR, COSINE):
            return [whole]
        return [whole, *(part for part in self._parts if part.fits(sums.channels))]

    def scores(self) -> Iterator[Score]:
        sums = self._sums
        for part in self._judged_parts(sums):
            means = sums.means if part.axis is None else {}
            changed, divergence, next_token = map(means.get, (_CHANGED, _DIVERGENCE, _NEXT_TOKEN))
            yield Score(
                part.name,
                self._value(part, sums),
                self._error(part, sums),
                None if changed is None else 1 - float(changed),
                None if divergence is None else float(divergence),
                None if next_token is None else 1 - float(next_token),
            )

    @property
    def largest_error(self) -> float:
        """The largest relative error of any part, whatever the metric."""
        parts = [TensorPart(self.name, None, _ALL), *self._parts]
        return max(self._error(part, self._sums) for part in parts)

    @property
    def is_zero(self) -> bool:
        whole = self._sums.channels.get(None)
        return whole is not None and not whole.nonzero[0] and not whole.gap_squares[0]

    def empty_parts(self) -> Iterator[tuple[TensorPart, float | None]]:
        """The branches that say nothing, each with the error that it has against its own size.

        That is None for one that is all NaN or infinite.
        """
        for part in (part for part in self._parts if part.least_scale):
            sums = self._sums.channels[part.axis]
            gap, size = (x[part.channels].sum() for x in (sums.gap_squares, sums.squares))
            if self.undefined and not sums.count[part.channels].any():
                yield part, None
            else:
                yield part, math.sqrt(gap / size) if size else float(bool(gap))

    def _channel_sums(self, sides: Sides) -> _Sums:
        if not sides.are_floats or not sides.reference.size:
            return _Sums({}, {})
        arrays, axes = sides.comparable, self.roles.split_axes(sides.reference.shape)
        return _Sums({axis: ChannelSums.of(*arrays, axis) for axis in (None, *axes)}, {})

    def _means(self, sides: Sides) -> dict[Any, Mean]:
        metric, found = self._metric, dict[Any, Mean]()
        a, b = sides.reference, sides.other
        count = self.roles.sample_count(a)
        if callable(metric):
            found[self.name] = Mean(metrics.call(metric, a, b) * count, count)
        if not sides.are_floats:
            return found | {_UNEVEN: Mean(measure.error(a, b) ** 2 * count, count)}
        if not sides.reference.size:
            return found
        if (classes := self.roles.class_scores(sides)) is not None:
            scores, kept = classes
            changed = scores.changed
            found |= {_CHANGED: Mean.of(changed), _DIVERGENCE: Mean.of(scores.divergences)}
            if (last := self.roles.last_tokens(kept)) is not None:
                found[_NEXT_TOKEN] = Mean.of(changed[last])
        if metric == COSINE:
            for part, cosines, weights in self._cosines(sides):
                distances = np.where(weights > 0, cosines.distances, 0)
                found[part.name] = Mean(float(distances @ weights), float(weights.sum()))
        return found

    def _cosines(self, sides: Sides) -> Iterator[tuple[TensorPart, metrics.Cosines, Array]]:
        """For each part, the cosine of each sample and the weight that the sample has."""
        a, b, known = sides.comparable
        for part in self._judged_parts(self._sums):
            if not part.least_scale and part.fits_shape(a.shape, self._sums.channels):
                cosines = metrics.Cosines(*(self.roles.by_sample(part.take(x)) for x in (a, b)))
                # A sample in which a part is all but empty has no direction there.
                counted = self.roles.by_sample(known).any(1).astype(float)
                yield part, cosines, counted if part.axis is None else cosines.norms[0] ** 2

    def _value(self, part: TensorPart, sums: _Sums) -> float:
        metric, means = self._metric, sums.means
        if callable(metric):
            return float(means.get(part.name, 0))
        uneven = float(means.get(_UNEVEN, 0))
        if metric == ERROR or uneven == math.inf or not sums.channels:
            return self._error(part, sums)
        key = {COSINE: part.name, KL: _DIVERGENCE, TOP1: _CHANGED}[metric]
        return float(means.get(key, 0))

    def _error(self, part: TensorPart, sums: _Sums) -> float:
        uneven = math.sqrt(float(sums.means.get(_UNEVEN, 0))) if part.axis is None else 0.0
        if part.axis not in sums.channels:
            return uneven
        own = sums.channels[part.axis]
        gap = float(own.gap_squares[part.channels].sum())
        if not math.isfinite(gap):
            return math.inf
        return max(uneven, gap and math.sqrt(gap / (self._size(part, own) or gap)))

    def _size(self, part: TensorPart, own: ChannelSums) -> float:
        """The sum of squares that a part's error is a share of."""
        size = float(own.squares[part.channels].sum())
        if part.axis is None:
            return size
        # A part may be empty in one batch alone.
        usual = max(self._sums.channels[part.axis].mean_square(part.channels), part.least_scale**2)
        return max(size, usual * float(own.count[part.channels].sum()))

    def gradient(self, sides: Sides) -> Array | None:
        """This batch's share of the gradient of the scores over all batches, at the other side.

        For the error, it is that of half the sum of its parts' squares. KL divergence stands in for
        top-1 agreement, and the error for a user's function.
        """
        if not sides.are_floats or not sides.reference.size or not self._sums.channels:
            return None
        a, b, _ = sides.comparable
        if self._metric in (KL, TOP1):
            return self.roles.laid_out(sides, lambda scores: scores.gradient) / self._predictions
        found = np.zeros(a.shape)
        if self._metric == COSINE:
            for part, cosines, weights in self._cosines(sides):
                total = self._sums.means.get(part.name, Mean()).weight or 1
                rows = cosines.gradient * weights[:, None] / total
                found[part.index] += self.roles.from_samples(rows, part.take(a).shape)
            return found
        with np.errstate(all="ignore"):
            return np.asarray((b - a) * self._error_weights(a.shape))

    def probe(self, sides: Sides, random: np.random.Generator) -> Array | None:
        """Random signs, weighted so that each part counts by its own scale."""
        if not sides.are_floats or not self._sums.channels:
            return None
        if self._metric in (KL, TOP1) and sides.reference.size:
            rows = self.roles.laid_out(sides, lambda scores: scores.probe(random))
            return rows / math.sqrt(self._predictions)
        shape = sides.reference.shape
        signs = (2 * random.integers(0, 2, shape, np.int8) - 1) * sides.comparable[2]
        return np.asarray(signs * np.sqrt(self._error_weights(shape)).astype(np.float32))

    @property
    def _predictions(self) -> float:
        return self._sums.means[_CHANGED].weight or 1

    def _error_weights(self, shape: tuple[int, ...]) -> Array:
        """What each element's squared difference adds to the sum of the parts' squared errors."""
        found = np.zeros([1] * len(shape))
        sums = self._sums.channels
        parts = [part for part in self._parts if part.fits_shape(shape, sums)]
        for part in [TensorPart(self.name, None, _ALL), *parts]:
            own = np.zeros([size if axis == part.axis else 1 for axis, size in enumerate(shape)])
            own[part.index] = 1 / (self._size(part, sums[part.axis]) or 1)
            found = found + own
        return found


def _size(sides: Sides) -> int:
    """The larger number of elements or items, for values that are not compared as floats."""
    both = sides.reference, sides.other
    return max(len(x) if isinstance(x, list | dict) else np.size(x) for x in both)
