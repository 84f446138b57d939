"""The distance between a tensor of one side and one of the other, from sampled elements."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.layouts import Shape, layouts, positions
from graphtap.analysis.diff.pairing.sample_search import RELATED, SAME, SHORTLIST, SampleSearch
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.graph.facts import Array

__all__ = ["RELATED", "SAME", "Distances"]

# Of a long run of reshapes and transposes, only so many at each end are compared.
_END_MEMBERS = 8
_MANY = SHORTLIST // 2


def _by_shape(values: Mapping[str, Any]) -> dict[Shape, list[str]]:
    found = defaultdict(list)
    for name, value in values.items():
        if measure.is_float(value) and value.size:
            found[value.shape].append(name)
    return found


def _sample(x: Array, indices: Array) -> Array:
    """The elements at flat `indices`, with masks and infinities made too small to dominate."""
    found = measure.wide(np.take(x, indices)).astype(np.float64)
    if np.abs(found).max() < 1e3:
        return found
    found = np.nan_to_num(found, nan=0.0, posinf=0.0, neginf=-np.inf)
    low = measure.masked(found)
    return np.clip(found if low is None else np.where(low, -1.0, found), -1e100, 1e100)


def _members(side: Activations, group: str) -> list[str]:
    names = side.members[group]
    return names if len(names) <= 2 * _END_MEMBERS else names[:_END_MEMBERS] + names[-_END_MEMBERS:]


@functools.lru_cache(maxsize=256)
def _sample_positions(source: Shape, target: Shape) -> Array:
    """For each layout change, the positions in the source that give the target's sample."""
    at = positions(math.prod(target))
    return np.stack([layout.sources(at) for layout in layouts(source, target)])


class Distances:
    """The distances between the reference's tensors and `values`, under the best layout of each.

    `values` are the candidate's tensors, from its own run or from a replay. Equal tensors are at
    `SAME`, and unrelated ones at about 1.
    """

    def __init__(
        self, reference: Activations, candidate: Activations, values: Mapping[str, Any]
    ) -> None:
        self.reference, self.candidate, self.values = reference, candidate, values
        # Tensors whose sampled elements are all equal. Their agreement is weak evidence.
        self.flat: set[str] = set()
        self._order = {name: i for i, name in enumerate(reference.values)}
        self._sources, targets = _by_shape(reference.values), _by_shape(values)
        self._rows, self._columns = (
            {name: (shape, i) for shape, names in found.items() for i, name in enumerate(names)}
            for found in (targets, self._sources)
        )
        by_size = defaultdict(list)
        for source in self._sources:
            by_size[math.prod(source)].append(source)
        self._searches: dict[Shape, dict[Shape, SampleSearch]] = {}
        for target, names in targets.items():
            at = positions(math.prod(target))
            samples = np.stack([_sample(values[name], at) for name in names])
            flat = np.ptp(samples, axis=1) == 0
            self.flat.update(n for n, one in zip(names, flat, strict=True) if one and len(at) > 1)
            self._searches[target] = {
                source: SampleSearch(samples, self._reference_samples(source, target))
                for source in by_size[math.prod(target)]
            }
        self._distances: dict[tuple[str, str], float] = {}
        self._nearest: dict[str, list[str]] = {}

    def _reference_samples(self, source: Shape, target: Shape) -> Array:
        at = _sample_positions(source, target)
        return np.stack([_sample(self.reference.values[n], at) for n in self._sources[source]])

    def _cell(self, tensor: str, partner: str) -> tuple[float, int]:
        """The distance between two tensors, and the index of the layout change that gives it."""
        if tensor in self._rows and partner in self._columns:
            (target, row), (source, column) = self._rows[tensor], self._columns[partner]
            if (search := self._searches[target].get(source)) is not None:
                return search.cell(row, column)
        return math.inf, 0

    def _block(self, group: str, partner: str) -> dict[tuple[str, str], float]:
        members = _members(self.candidate, group), _members(self.reference, partner)
        return {names: self._cell(*names)[0] for names in itertools.product(*members)}

    def _close_to(self, tensor: str) -> Iterator[tuple[float, str]]:
        if tensor in self._rows:
            target, row = self._rows[tensor]
            for source, search in self._searches[target].items():
                names = self._sources[source]
                yield from ((gap, names[i]) for gap, i in search.shortlist(row) if gap < RELATED)

    def distance(self, group: str, partner: str) -> float:
        """The least distance between members of two groups.

        It is infinite if their sizes differ.
        """
        if (group, partner) not in self._distances:
            self._distances[group, partner] = min(self._block(group, partner).values())
        return self._distances[group, partner]

    def nearest(self, group: str) -> list[str]:
        """The reference's groups that are closest to a group of the candidate, closest first."""
        if group not in self._nearest:
            close = [x for name in _members(self.candidate, group) for x in self._close_to(name)]
            limit = 100 * min(close, default=(0.0, ""))[0]
            ranked = sorted((gap, self._order[name], name) for gap, name in close if gap < limit)
            names = list(dict.fromkeys(name for *_, name in ranked))[:SHORTLIST]
            self._nearest[group] = list(dict.fromkeys(map(self.reference.group.__getitem__, names)))
        return self._nearest[group]

    def is_ambiguous(self, group: str) -> bool:
        """Whether many of the reference's groups are about as close to a group as the closest."""
        near = self.nearest(group)
        return len(near) > _MANY and self.distance(group, near[_MANY]) < 2 * self.distance(
            group, near[0]
        )

    def matched(self, partners: Iterable[str]) -> int:
        """How many of the reference's tensors `partners` agree with some tensor in `values`."""
        close = (x for name in self.values if name not in self.flat for x in self._close_to(name))
        return len({name for gap, name in close if gap < 1e-3}.intersection(partners))

    def best_pair(self, group: str, partner: str) -> TensorPair:
        """The members of two groups that agree best, as a pair."""
        block = self._block(group, partner)
        # Each layout is sampled at other elements, so equal members differ a little.
        least = min(block.values())
        limit = 1.1 * least + min(least, 0.01) if least < RELATED else sys.float_info.max
        options = [self.between(*names) for names, gap in block.items() if gap <= limit]

        def cost(pair: TensorPair) -> tuple[bool, bool, bool]:
            shapes = self.values[pair.tensor].shape, self.reference.values[pair.partner].shape
            reorders = pair.layout is not None and pair.layout.reorders
            return pair.tensor != group, reorders, shapes[0] != shapes[1]

        return min(options, key=cost, default=TensorPair(group, partner))

    def between(self, tensor: str, partner: str) -> TensorPair:
        """The pair of two given tensors, with the layout change that fits best."""
        cand, ref = self.values[tensor], self.reference.values[partner]
        if not isinstance(cand, np.ndarray) or not isinstance(ref, np.ndarray):
            return TensorPair(tensor, partner)
        ways = layouts(ref.shape, cand.shape) if cand.size else ()
        return TensorPair(tensor, partner, ways[self._cell(tensor, partner)[1]] if ways else None)
