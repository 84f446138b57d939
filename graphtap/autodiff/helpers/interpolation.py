"""Interpolating an image between its pixels, and the gradients of that."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphtap.autodiff.helpers.sizes import Size, scalar
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

# Coordinates past this are far outside any image, and would overflow as integers.
_FAR = 2.0**40


@dataclass(frozen=True)
class Taps:
    """Along one axis, the pixels that each point reads. All three are taps × the points' shape.

    `slope` is the derivative of `weight` at the point's coordinate.
    """

    index: Tensor
    weight: Tensor
    slope: Tensor

    def where(self, keep: Tensor) -> Taps:
        """These taps, with zero weight where `keep` is false."""
        where = keep.b.where
        return Taps(self.index, where(keep, self.weight, 0.0), where(keep, self.slope, 0.0))

    def clamped(self, size: Size) -> Taps:
        """These taps for border padding, which repeats the edge pixels."""
        return replace(self, index=self.index.op("Min", size - 1).op("Max", 0))

    def inside(self, size: Size) -> Taps:
        """These taps for zero padding."""
        return self.where((self.index >= 0) & (self.index < size)).clamped(size)

    def reflected(self, size: Size, at_centres: bool) -> Taps:
        """These taps for padding that mirrors at the centres or the edges of the outer pixels."""
        period = scalar(self.index.b, 2 * size - 2 * at_centres).op("Max", 1)
        index = self.index % period
        return replace(self, index=index.op("Min", period - index - (not at_centres)))


def _stack(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].b.concat([part.unsqueeze(0) for part in parts], 0)


def _index(whole: Tensor) -> Tensor:
    return whole.op("Clip", -_FAR, _FAR).cast(DataType.INT64)


def nearest_taps(at: Tensor) -> Taps:
    zeros = at.zeros_like().unsqueeze(0)
    return Taps(_index(at.op("Round")).unsqueeze(0), zeros + 1, zeros)


def linear_taps(at: Tensor) -> Taps:
    floor, ones = at.op("Floor"), at.zeros_like() + 1
    low, t = _index(floor), at - floor
    return Taps(_stack([low, low + 1]), _stack([1 - t, t]), _stack([-ones, ones]))


def cubic_taps(at: Tensor, a: float = -0.75) -> Taps:
    """Keys' cubic convolution kernel."""
    floor = at.op("Floor")
    t = at - floor
    s = 1 - t
    weights = [
        a * t * s * s,
        ((a + 2) * t - (a + 3)) * t * t + 1,
        ((a + 2) * s - (a + 3)) * s * s + 1,
        a * s * t * t,
    ]
    slopes = [
        a * s * (s - 2 * t),
        (3 * (a + 2) * t - 2 * (a + 3)) * t,
        (2 * (a + 3) - 3 * (a + 2) * s) * s,
        a * t * (2 * s - t),
    ]
    low = _index(floor)
    return Taps(_stack([low + step for step in (-1, 0, 1, 2)]), _stack(weights), _stack(slopes))


class Sampler:
    """Reads `image`, which is N × C × area, at N × P points. `taps` has an entry for each axis.

    It loops over the corners around the points, so memory does not grow with their number.
    """

    def __init__(self, image: Tensor, sizes: Sequence[Size], taps: Sequence[Taps]) -> None:
        self._image, self._taps = image, taps
        index = taps[0].index
        for size, axis in zip(sizes[1:], taps[1:], strict=True):
            index = _merged((index * size).unsqueeze(1) + axis.index)
        self._index = index
        self._weight = _outer([axis.weight for axis in taps])

    def _places(self, corner: Tensor) -> Tensor:
        return _by_channel(self._index, corner).expand([1, self._image.size(1), 1])

    def _pixels(self, corner: Tensor) -> Tensor:
        return self._image.op("GatherElements", self._places(corner), axis=2)

    def values(self) -> Tensor:
        """The interpolated values: N × C × P."""

        def add(corner: Tensor, total: Tensor) -> list[Tensor]:
            return [total + self._pixels(corner) * _by_channel(self._weight, corner)]

        image, corners = self._image, self._index.size(0)
        zeros = image.like(0).expand([image.size(0), image.size(1), self._index.size(2)])
        return image.b.loop(corners, [zeros], add)[0]

    def to_image(self, grad: Tensor) -> Tensor:
        """The gradient at the image, given that of `values`."""

        def add(corner: Tensor, total: Tensor) -> list[Tensor]:
            places, updates = self._places(corner), grad * _by_channel(self._weight, corner)
            return [total.op("ScatterElements", places, updates, axis=2, reduction="add")]

        return grad.b.loop(self._index.size(0), [self._image.zeros_like()], add)[0]

    def to_coordinates(self, grad: Tensor) -> list[Tensor]:
        """For each axis, the gradient at the points' coordinates: N × P."""
        (pulls,) = grad.b.loop(self._index.size(0), [], lambda i: [(grad * self._pixels(i)).sum(1)])
        return [
            (pulls * _outer([t.slope if t is moved else t.weight for t in self._taps])).sum(0)
            for moved in self._taps
        ]


def _by_channel(corners: Tensor, corner: Tensor) -> Tensor:
    return corners.op("Gather", corner).unsqueeze(1)


def _merged(pairs: Tensor) -> Tensor:
    return pairs.reshape([pairs.size(0) * pairs.size(1), pairs.size(2), pairs.size(3)])


def _outer(factors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: _merged(a.unsqueeze(1) * b), factors)
