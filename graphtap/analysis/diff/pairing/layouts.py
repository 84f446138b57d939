"""The reshapes and transposes that can turn a tensor of one shape into another shape."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphtap.graph.facts import Array

Shape = tuple[int, ...]
_MAX_LAYOUTS, _HIGHEST_RANK = 48, 6


@dataclass(frozen=True)
class LayoutChange:
    """A reshape to `split`, a transpose by `axes`, and a reshape to `shape`."""

    split: Shape
    axes: Shape
    shape: Shape

    @property
    def reorders(self) -> bool:
        """Whether the order of the elements in memory changes."""
        moved = [axis for axis in self.axes if self.split[axis] != 1]
        return moved != sorted(moved)

    def apply(self, x: Array) -> Array:
        return x.reshape(self.split).transpose(self.axes).reshape(self.shape)

    def inverse(self, shape: Shape) -> LayoutChange:
        """The change that leads back to a tensor of `shape`."""
        return LayoutChange(_permuted(self.split, self.axes), _inverse_order(self.axes), shape)

    def sources(self, positions: Array) -> Array:
        """The flat positions in the input of the elements at flat `positions` of the result."""
        if not self.reorders:
            return positions
        index = np.unravel_index(positions, _permuted(self.split, self.axes))
        return np.asarray(
            np.ravel_multi_index([index[i] for i in _inverse_order(self.axes)], self.split)
        )


def transposition(shape: Shape, axes: Shape) -> LayoutChange:
    return LayoutChange(shape, axes, _permuted(shape, axes))


def _permuted(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _inverse_order(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def orders(rank: int) -> list[Shape]:
    """Every order of axes, the likeliest first: none moved, then channels to the end and back."""
    plain = tuple(range(rank))
    if rank < 2 or rank > _HIGHEST_RANK:
        return [plain]
    to_end = (0, *plain[2:], 1)
    return list(
        dict.fromkeys([plain, to_end, _inverse_order(to_end), *itertools.permutations(plain)])
    )


def _merges(fine: Shape, coarse: Shape) -> bool:
    """Whether joining neighbouring axes of `fine` can give `coarse`."""
    ends = {1, *itertools.accumulate(fine, operator.mul)}
    return ends.issuperset(itertools.accumulate(coarse, operator.mul))


def _candidates(source: Shape, target: Shape) -> Iterator[LayoutChange]:
    for axes in orders(len(source)):
        if _permuted(source, axes) == target:
            yield LayoutChange(source, axes, target)
    if _merges(source, target) or _merges(target, source):
        yield LayoutChange(source, tuple(range(len(source))), target)
    for axes in orders(len(source)):
        if _merges(_permuted(source, axes), target):
            yield LayoutChange(source, axes, target)
    for axes in orders(len(target)):
        if _merges(_permuted(target, axes), source):
            yield LayoutChange(_permuted(target, axes), _inverse_order(axes), target)
    yield LayoutChange(source, tuple(range(len(source))), target)


@functools.lru_cache(maxsize=4096)
def layouts(source: Shape, target: Shape) -> tuple[LayoutChange, ...]:
    """The distinct layout changes from one shape to another, the likeliest first."""
    if math.prod(source) != math.prod(target):
        return ()
    found: dict[bytes, LayoutChange] = {}
    probe = positions(math.prod(source))[:32]
    for layout in _candidates(source, target):
        found.setdefault(layout.sources(probe).tobytes(), layout)
    return tuple(found.values())[:_MAX_LAYOUTS]


@functools.lru_cache(maxsize=256)
def positions(size: int, count: int = 512) -> Array:
    """The flat positions at which tensors of one size are sampled."""
    return np.random.default_rng(0).choice(size, min(size, count), replace=False)
