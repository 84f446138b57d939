"""The distance between each tensor of one side and each of the other, from sampled elements."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.layouts import Shape, layouts, positions
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.graph.facts import Array

# Distances below this are rounding, and say nothing of which partner is the better.
SAME = 1e-6
# Unrelated tensors are at a distance of about 1. Beyond this, the best layout is mere chance.
RELATED = 0.7


def _by_shape(values: Mapping[str, Any]) -> dict[Shape, list[str]]:
    found = defaultdict(list)
    for name, value in values.items():
        if measure.is_float(value) and value.size:
            found[value.shape].append(name)
    return found


def _sample(x: Array, indices: Array) -> Array:
    """The elements at flat `indices`, with masks and infinities made too small to dominate."""
    found = measure.wide(np.take(x, indices)).astype(np.float64)
    found = np.nan_to_num(found, nan=0.0, posinf=0.0, neginf=-np.inf)
    low = measure.masked(found)
    return np.clip(found if low is None else np.where(low, -1.0, found), -1e100, 1e100)


def _spread(samples: Array) -> Array:
    """The squared scale of each sample. It discounts the mean, which any two ReLU outputs share."""
    return np.asarray(samples.shape[-1] * (samples.var(-1) + 0.01 * samples.mean(-1) ** 2))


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
        self._rows = {name: i for i, name in enumerate(values)}
        self._columns = {name: i for i, name in enumerate(reference.values)}
        self._partners = list(reference.values)
        self._distance = np.full((len(self._rows), len(self._columns)), np.inf, np.float32)
        self._layout = np.zeros(self._distance.shape, np.int8)
        # Tensors whose sampled elements are all equal. Their agreement is weak evidence.
        self.flat: set[str] = set()
        sources = _by_shape(reference.values)
        for target, names in _by_shape(values).items():
            at = positions(math.prod(target))
            samples = np.stack([_sample(values[name], at) for name in names])
            flat = np.ptp(samples, axis=1) == 0
            self.flat.update(n for n, one in zip(names, flat, strict=True) if one and len(at) > 1)
            for source, partners in sources.items():
                if math.prod(source) == math.prod(target):
                    self._compare(names, samples, partners, _sample_positions(source, target))

    def _compare(self, names: list[str], cand: Array, partners: list[str], indices: Array) -> None:
        ref = np.stack([_sample(self.reference.values[name], indices) for name in partners])
        squares = (cand**2).sum(-1)[:, None, None] + (ref**2).sum(-1)
        gaps = np.maximum(squares - 2 * np.tensordot(cand, ref, (1, 2)), 0)
        scale = _spread(cand)[:, None, None] + _spread(ref) + 1e-300
        by_layout = np.maximum(np.sqrt(gaps / scale), SAME)
        # A layout must be clearly better than a likelier one, and than chance, to be chosen.
        chance = RELATED * min(1, math.sqrt(cand.shape[1]) / 12)
        handicap = 1.1 + 0.001 * np.arange(len(indices))
        handicap[0] = 1
        best = np.where(by_layout.min(-1) < chance, (by_layout * handicap).argmin(-1), 0)
        cells = np.ix_([self._rows[n] for n in names], [self._columns[n] for n in partners])
        self._distance[cells] = np.take_along_axis(by_layout, best[..., None], -1)[..., 0]
        self._layout[cells] = best

    def _block(self, group: str, partner: str) -> Array:
        rows = [self._rows[name] for name in self.candidate.members[group]]
        return self._distance[rows][:, [self._columns[n] for n in self.reference.members[partner]]]

    def distance(self, group: str, partner: str) -> float:
        """The least distance between members of two groups.

        It is infinite if their sizes differ.
        """
        if len(self.candidate.members[group]) == len(self.reference.members[partner]) == 1:
            return float(self._distance[self._rows[group], self._columns[partner]])
        return float(self._block(group, partner).min())

    def nearest(self, group: str) -> list[str]:
        """The reference's groups that are closest to a group of the candidate, closest first."""
        row = self._distance[[self._rows[name] for name in self.candidate.members[group]]].min(0)
        close = np.flatnonzero(row < min(RELATED, 100 * row.min()))
        ranked = close[np.argsort(row[close], kind="stable")][:24]
        return list(dict.fromkeys(self.reference.group[self._partners[i]] for i in ranked))

    def matched(self, partners: Iterable[str]) -> int:
        """How many of the reference's tensors `partners` agree with some tensor in `values`."""
        rows = [row for name, row in self._rows.items() if name not in self.flat]
        block = self._distance[rows][:, [self._columns[name] for name in partners]]
        return int((block < 1e-3).any(0).sum())

    def best_pair(self, group: str, partner: str) -> TensorPair:
        """The members of two groups that agree best, as a pair."""
        block = self._block(group, partner)
        # Each layout is sampled at other elements, so equal members differ a little.
        least = block.min()
        limit = 1.1 * least + min(least, 0.01) if least < RELATED else np.finfo(np.float32).max
        options = [
            self.between(self.candidate.members[group][i], self.reference.members[partner][j])
            for i, j in np.argwhere(block <= limit)
        ]

        def cost(pair: TensorPair) -> tuple[bool, bool, bool]:
            shapes = self.values[pair.tensor].shape, self.reference.values[pair.partner].shape
            reorders = pair.layout is not None and pair.layout.reorders
            return pair.tensor != group, reorders, shapes[0] != shapes[1]

        return min(options, key=cost, default=TensorPair(group, partner))

    def between(self, tensor: str, partner: str) -> TensorPair:
        """The pair of two given tensors, with the layout change that fits best."""
        cell = self._rows[tensor], self._columns[partner]
        cand, ref = self.values[tensor], self.reference.values[partner]
        if not isinstance(cand, np.ndarray) or not isinstance(ref, np.ndarray):
            return TensorPair(tensor, partner)
        ways = layouts(ref.shape, cand.shape) if cand.size else ()
        return TensorPair(tensor, partner, ways[self._layout[cell]] if ways else None)
