"""How alike the values of every two families are, judged from a sample of their elements."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.pairing.layouts import Layout, Shape, layouts, positions
from graphtap.graph.facts import Array

# Distances below this are rounding, and say nothing of which partner is the better.
SAME = 1e-6
# Unrelated tensors are at a distance of about 1. Beyond this, the best layout is mere chance.
RELATED = 0.7


@dataclass(frozen=True)
class Link:
    """A tensor of the side that is fed, the one that feeds it, and the way from that to this."""

    tensor: str
    partner: str
    layout: Layout | None = None

    def bring(self, teacher: Side) -> Any:
        """The partner's value, in the layout of the tensor."""
        value = teacher.values[self.partner]
        return value if self.layout is None else self.layout.apply(value)

    def refitted(self, theirs: Any, own: Any) -> Any:
        """The partner's value for another batch, whose sizes may differ, laid out like `own`."""
        if self.layout is None or not isinstance(theirs, np.ndarray):
            return theirs
        ways = layouts(theirs.shape, np.shape(own)) if theirs.size else ()
        ways = ways if self.layout.reorders else ways[:1]
        options = [layout.apply(theirs) for layout in ways]
        return min(options, key=lambda option: measure.error(option, own), default=theirs)

    def send(self, value: Array, teacher: Side) -> Array:
        """An array in the layout of the tensor, in that of the partner."""
        shape = teacher.values[self.partner].shape
        return value if self.layout is None else self.layout.inverse(shape).apply(value)


def _by_shape(values: Mapping[str, Any]) -> dict[Shape, list[str]]:
    found = defaultdict(list)
    for name, value in values.items():
        if measure.is_float(value) and value.size:
            found[value.shape].append(name)
    return found


def _sample(x: Array, places: Array) -> Array:
    """The elements at `places`, without the masks and infinities that would drown the rest."""
    found = measure.wide(np.take(x, places)).astype(np.float64)
    found = np.nan_to_num(found, nan=0.0, posinf=0.0, neginf=-np.inf)
    low = measure.masked(found)
    return np.clip(found if low is None else np.where(low, -1.0, found), -1e100, 1e100)


def _spread(samples: Array) -> Array:
    """Mostly the squares about the mean, since any two outputs of a ReLU share a mean."""
    return np.asarray(samples.shape[-1] * (samples.var(-1) + 0.01 * samples.mean(-1) ** 2))


@functools.lru_cache(maxsize=256)
def _places(source: Shape, target: Shape) -> Array:
    at = positions(math.prod(target))
    return np.stack([layout.sources(at) for layout in layouts(source, target)])


class Likeness:
    """The distances between the tensors of `teacher` and the `values` of the tensors of `pupil`."""

    def __init__(self, teacher: Side, pupil: Side, values: Mapping[str, Any]) -> None:
        self.teacher, self.pupil, self.values = teacher, pupil, values
        self._rows = {name: i for i, name in enumerate(values)}
        self._columns = {name: i for i, name in enumerate(teacher.values)}
        self._partners = list(teacher.values)
        self._distance = np.full((len(self._rows), len(self._columns)), np.inf, np.float32)
        self._layout = np.zeros(self._distance.shape, np.int8)
        # Tensors whose sample is one number, which anything with that number would match.
        self.flat: set[str] = set()
        sources = _by_shape(teacher.values)
        for target, names in _by_shape(values).items():
            at = positions(math.prod(target))
            samples = np.stack([_sample(values[name], at) for name in names])
            flat = np.ptp(samples, axis=1) == 0
            self.flat.update(n for n, one in zip(names, flat, strict=True) if one and len(at) > 1)
            for source, partners in sources.items():
                if math.prod(source) == math.prod(target):
                    self._compare(names, samples, partners, _places(source, target))

    def _compare(self, names: list[str], own: Array, partners: list[str], places: Array) -> None:
        theirs = np.stack([_sample(self.teacher.values[name], places) for name in partners])
        squares = (own**2).sum(-1)[:, None, None] + (theirs**2).sum(-1)
        gaps = np.maximum(squares - 2 * np.tensordot(own, theirs, (1, 2)), 0)
        scale = _spread(own)[:, None, None] + _spread(theirs) + 1e-300
        distances = np.maximum(np.sqrt(gaps / scale), SAME)
        # A layout must be clearly better than a likelier one, and than chance, to be chosen.
        chance = RELATED * min(1, math.sqrt(own.shape[1]) / 12)
        handicap = 1.1 + 0.001 * np.arange(len(places))
        handicap[0] = 1
        best = np.where(distances.min(-1) < chance, (distances * handicap).argmin(-1), 0)
        cells = np.ix_([self._rows[n] for n in names], [self._columns[n] for n in partners])
        self._distance[cells] = np.take_along_axis(distances, best[..., None], -1)[..., 0]
        self._layout[cells] = best

    def _block(self, family: str, partner: str) -> Array:
        rows = [self._rows[name] for name in self.pupil.members[family]]
        return self._distance[rows][:, [self._columns[n] for n in self.teacher.members[partner]]]

    def distance(self, family: str, partner: str) -> float:
        """Infinite if their sizes differ."""
        if len(self.pupil.members[family]) == len(self.teacher.members[partner]) == 1:
            return float(self._distance[self._rows[family], self._columns[partner]])
        return float(self._block(family, partner).min())

    def nearest(self, family: str) -> list[str]:
        """The teacher's families whose values are closest."""
        row = self._distance[[self._rows[name] for name in self.pupil.members[family]]].min(0)
        close = np.flatnonzero(row < min(RELATED, 100 * row.min()))
        ranked = close[np.argsort(row[close], kind="stable")][:24]
        return list(dict.fromkeys(self.teacher.family[self._partners[i]] for i in ranked))

    def matched(self, partners: Iterable[str]) -> int:
        """How many of some tensors of the teacher are among the values."""
        rows = [row for name, row in self._rows.items() if name not in self.flat]
        block = self._distance[rows][:, [self._columns[name] for name in partners]]
        return int((block < 1e-3).any(0).sum())

    def link(self, family: str, partner: str) -> Link:
        """The members of two families that correspond best, and of those the earliest."""
        block = self._block(family, partner)
        # Each layout is sampled at other elements, so equal members differ a little.
        least = block.min()
        limit = 1.1 * least + min(least, 0.01) if least < RELATED else np.finfo(np.float32).max
        options = [
            self.between(self.pupil.members[family][i], self.teacher.members[partner][j])
            for i, j in np.argwhere(block <= limit)
        ]

        def cost(link: Link) -> tuple[bool, bool, bool]:
            shapes = self.values[link.tensor].shape, self.teacher.values[link.partner].shape
            reorders = link.layout is not None and link.layout.reorders
            return link.tensor != family, reorders, shapes[0] != shapes[1]

        return min(options, key=cost, default=Link(family, partner))

    def between(self, tensor: str, partner: str) -> Link:
        cell = self._rows[tensor], self._columns[partner]
        own, theirs = self.values[tensor], self.teacher.values[partner]
        if not isinstance(own, np.ndarray) or not isinstance(theirs, np.ndarray):
            return Link(tensor, partner)
        ways = layouts(theirs.shape, own.shape) if own.size else ()
        return Link(tensor, partner, ways[self._layout[cell]] if ways else None)
