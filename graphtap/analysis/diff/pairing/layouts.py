"""The ways in which one tensor can hold the elements of another in a different order."""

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
_MOST, _HIGHEST_RANK = 48, 6


@dataclass(frozen=True)
class Layout:
    """Reshape to `split`, transpose by `axes`, and reshape to `shape`."""

    split: Shape
    axes: Shape
    shape: Shape

    @property
    def reorders(self) -> bool:
        moved = [axis for axis in self.axes if self.split[axis] != 1]
        return moved != sorted(moved)

    def apply(self, x: Array) -> Array:
        return x.reshape(self.split).transpose(self.axes).reshape(self.shape)

    def inverse(self, shape: Shape) -> Layout:
        """The way back to a tensor of `shape`."""
        return Layout(_permuted(self.split, self.axes), _undone(self.axes), shape)

    def sources(self, positions: Array) -> Array:
        """Where the elements at some flat `positions` of the result come from."""
        if not self.reorders:
            return positions
        index = np.unravel_index(positions, _permuted(self.split, self.axes))
        return np.asarray(np.ravel_multi_index([index[i] for i in _undone(self.axes)], self.split))


def transposition(shape: Shape, axes: Shape) -> Layout:
    return Layout(shape, axes, _permuted(shape, axes))


def _permuted(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _undone(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def orders(rank: int) -> list[Shape]:
    """Every order of axes, the likeliest first: none moved, then channels to the end and back."""
    plain = tuple(range(rank))
    if rank < 2 or rank > _HIGHEST_RANK:
        return [plain]
    to_end = (0, *plain[2:], 1)
    return list(dict.fromkeys([plain, to_end, _undone(to_end), *itertools.permutations(plain)]))


def _merges(fine: Shape, coarse: Shape) -> bool:
    """Whether joining neighbouring axes of `fine` can give `coarse`."""
    ends = {1, *itertools.accumulate(fine, operator.mul)}
    return ends.issuperset(itertools.accumulate(coarse, operator.mul))


def _candidates(source: Shape, target: Shape) -> Iterator[Layout]:
    for axes in orders(len(source)):
        if _permuted(source, axes) == target:
            yield Layout(source, axes, target)
    if _merges(source, target) or _merges(target, source):
        yield Layout(source, tuple(range(len(source))), target)
    for axes in orders(len(source)):
        if _merges(_permuted(source, axes), target):
            yield Layout(source, axes, target)
    for axes in orders(len(target)):
        if _merges(_permuted(target, axes), source):
            yield Layout(_permuted(target, axes), _undone(axes), target)
    yield Layout(source, tuple(range(len(source))), target)


@functools.lru_cache(maxsize=4096)
def layouts(source: Shape, target: Shape) -> tuple[Layout, ...]:
    """The distinct ways from one shape to another, the likeliest first."""
    if math.prod(source) != math.prod(target):
        return ()
    found: dict[bytes, Layout] = {}
    probe = positions(math.prod(source))[:32]
    for layout in _candidates(source, target):
        found.setdefault(layout.sources(probe).tobytes(), layout)
    return tuple(found.values())[:_MOST]


@functools.lru_cache(maxsize=256)
def positions(size: int, count: int = 512) -> Array:
    """The flat positions at which tensors of one size are sampled."""
    return np.random.default_rng(0).choice(size, min(size, count), replace=False)
