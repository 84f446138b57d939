"""The harm of each range that a tensor's quantiser could have, from histograms of its gradient."""

from __future__ import annotations

import itertools

import numpy as np

from graphtap.analysis.precision.calibration import Range
from graphtap.graph.facts import Array

_BINS, _STEPS = 4096, 255
# Further samples share these rows. Their signs are random, so the mean square stays the same.
_ROWS = 16
# The shares of each end of the calibrated range that are tried.
_SHARES = (1.0, 0.85, 0.7, 0.56, 0.44, 0.33, 0.22)
# A range is narrowed only for a clear gain, since the scored samples are few.
_CLEAR_GAIN = 0.85
# The ends of so few elements are soon exceeded, which costs more than a coarser step does.
_FEW_ELEMENTS, _ROOM = 3000, 1.3


class GradientHistogram:
    """Sums the gradient over the elements whose values fall in each narrow bin.

    All elements of a bin have about the same error under any range, so the sums give the harm of
    every range without another pass.
    """

    def __init__(self, calibrated: Range) -> None:
        # Zero always lies on the grid.
        self.range = min(calibrated[0], 0.0), max(calibrated[1], 0.0)
        self._width = (self.range[1] - self.range[0]) / _BINS
        self._squares, self._sums = np.zeros(_BINS), np.zeros((_ROWS, _BINS), np.float32)
        self._count = self._samples = 0

    def add(self, values: Array, gradient: Array) -> None:
        """Count a batch, with a row for each sample."""
        if not self._width or not values.size:
            return
        places = (values - np.float32(self.range[0])) * np.float32(1 / self._width)
        places = np.clip(places, 0, _BINS - 1, out=places).astype(np.intp)
        for own, x, grad in zip(places, values, gradient, strict=True):
            weights = np.nan_to_num(np.multiply(grad, x != 0, dtype=np.float64), copy=False)
            self._sums[self._samples % _ROWS] += np.bincount(own, weights, _BINS)
            self._samples += 1
            self._squares += np.bincount(own, np.square(weights, out=weights), _BINS)
        self._count += values.size

    def harms(self, ranges: list[Range]) -> Array:
        """The summed harm of each range, as `sensitivity.harm_of` defines it."""
        if not self._samples:
            return np.zeros(len(ranges))
        middles = self.range[0] + (np.arange(_BINS) + 0.5) * self._width
        low, high = np.array(ranges).T[:, :, None]
        step = np.maximum(high - low, 1e-30) / _STEPS
        zero = np.rint(-low / step)
        errors = (np.clip(np.rint(middles / step) + zero, 0, _STEPS) - zero) * step - middles
        together = np.square(errors @ self._sums[: self._samples].T).sum(1)
        # Some calibration sample reached each end, even if no scored one did.
        ends = np.square(errors[:, [0, -1]]).sum(1) * self._squares.sum() / self._count
        return np.asarray((np.square(errors) @ self._squares + together) / 2 + ends)

    def best_range(self, may_widen: bool = True) -> Range:
        if self._count < _FEW_ELEMENTS:
            return (_ROOM * self.range[0], _ROOM * self.range[1]) if may_widen else self.range
        ends = ([share * end for share in _SHARES] if end else [0.0] for end in self.range)
        ranges = [(low, high) for low, high in itertools.product(*ends)]
        harms = self.harms(ranges)
        return ranges[int(harms.argmin())] if harms.min() < _CLEAR_GAIN * harms[0] else self.range
