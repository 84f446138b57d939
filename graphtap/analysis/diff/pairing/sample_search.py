"""Compares sampled elements of the tensors of two shapes, without comparing all with all.

Where the tensors are many, both sides' samples are split at the median along a random direction,
again and again, and only those that end up together are compared. This is a random projection
tree. Close samples seldom part in one tree, and hardly ever in all of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from graphtap.graph.facts import Array

# Distances below this are rounding, and say nothing of which partner is the better.
SAME = 1e-6
# Unrelated tensors are at a distance of about 1. Beyond this, the best layout is mere chance.
RELATED = 0.7
# How many of its nearest partners are kept for each tensor.
SHORTLIST = 24
# All are compared with all, if either side has at most this many tensors.
_FEW = 256
_TREES, _LEAF = 3, 128


def _spread(samples: Array) -> Array:
    """The squared scale of each sample. It discounts the mean, which any two ReLU outputs share."""
    return np.asarray(samples.shape[-1] * (samples.var(-1) + 0.01 * samples.mean(-1) ** 2))


class SampleSearch:
    """The distances from the samples `cand[row]` to the samples `ref[column, layout]`."""

    def __init__(self, cand: Array, ref: Array) -> None:
        self._cand, self._ref = cand, ref
        self._spreads = _spread(cand), _spread(ref) + 1e-300
        # A layout must be clearly better than a likelier one, and than chance, to be chosen.
        self._chance = RELATED * min(1, math.sqrt(cand.shape[1]) / 12)
        self._handicap = 1.1 + 0.001 * np.arange(ref.shape[1])
        self._handicap[0] = 1
        self._table: tuple[Array, Array] | None = None
        if min(len(cand), len(ref)) <= _FEW:
            self._table = self._compare(np.arange(len(cand)), np.arange(len(ref)))
            self._shortlists = _nearest(self._table[0], np.arange(len(ref))[None])
            del self._cand, self._ref
        else:
            self._shortlists = self._search()

    def cell(self, row: int, column: int) -> tuple[float, int]:
        """The distance between two tensors, and the index of the layout that gives it."""
        if self._table is not None:
            return float(self._table[0][row, column]), int(self._table[1][row, column])
        gaps = self._ref[column] - self._cand[row]
        squares = (gaps * gaps).sum(1) / (self._spreads[1][column] + self._spreads[0][row])
        # Python's own floats are quicker than NumPy for so few.
        by_layout = [max(math.sqrt(x), SAME) for x in squares.tolist()]
        if len(by_layout) == 1 or min(by_layout) >= self._chance:
            return by_layout[0], 0
        best = int((self._handicap * by_layout).argmin())
        return by_layout[best], best

    def shortlist(self, row: int) -> Iterator[tuple[float, int]]:
        """The distance and the column of a row's nearest tensors."""
        distances, columns = self._shortlists
        return zip(distances[row].tolist(), columns[row].tolist(), strict=True)

    def _compare(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        cand, ref = self._cand[rows], self._ref[columns]
        squares = (cand**2).sum(-1)[:, None, None] + (ref**2).sum(-1)
        gaps = np.maximum(squares - 2 * np.tensordot(cand, ref, (1, 2)), 0)
        scale = self._spreads[0][rows, None, None] + self._spreads[1][columns]
        by_layout = np.maximum(np.sqrt(gaps / scale), SAME)
        best = (by_layout * self._handicap).argmin(-1)
        best = np.where(by_layout.min(-1) < self._chance, best, 0)
        distances = np.take_along_axis(by_layout, best[..., None], -1)[..., 0]
        return distances.astype(np.float32), best.astype(np.int8)

    def _search(self) -> tuple[Array, Array]:
        count, layouts = len(self._cand), self._ref.shape[1]
        distances: Array = np.full((count, _TREES, SHORTLIST), np.inf, np.float32)
        columns: Array = np.zeros(distances.shape, np.int32)
        for tree in range(_TREES):
            for leaf in self._leaves(np.random.default_rng(tree)):
                rows, points = leaf[leaf < count], leaf[leaf >= count] - count
                if rows.size and points.size:
                    near = np.unique(points // layouts)
                    found = _nearest(self._compare(rows, near)[0], near[None])
                    kept = rows, tree, slice(found[0].shape[1])
                    distances[kept], columns[kept] = found
        distances, columns = distances.reshape(count, -1), columns.reshape(count, -1)
        # Several trees find the same tensor.
        order = np.lexsort((distances, columns))
        distances, columns = (np.take_along_axis(x, order, 1) for x in (distances, columns))
        distances[:, 1:][columns[:, 1:] == columns[:, :-1]] = np.inf
        return _nearest(distances, columns)

    def _leaves(self, random: np.random.Generator) -> Iterator[Array]:
        """The leaves of a tree. Its points are the rows, and then each column in each layout."""
        cand, ref = self._cand, self._ref.reshape(-1, self._cand.shape[1])
        # Equal samples stay with those that are as far through their own side.
        progress = np.concatenate([np.linspace(0, 1, len(x)) for x in (cand, ref)])
        parts = [np.arange(len(progress))]
        while parts:
            direction = random.standard_normal(cand.shape[1])
            along = np.concatenate([np.einsum("ij,j->i", x, direction) for x in (cand, ref)])
            ordered = (part[np.lexsort((progress[part], along[part]))] for part in parts)
            # Another share in each tree, or equal samples would part at the same place in all.
            share = random.uniform(0.4, 0.6)
            parts = [half for x in ordered for half in np.split(x, [int(share * len(x))])]
            yield from (part for part in parts if len(part) <= _LEAF)
            parts = [part for part in parts if len(part) > _LEAF]


def _nearest(distances: Array, columns: Array) -> tuple[Array, Array]:
    """The least distances of each row, and their columns."""
    order = np.argsort(distances, axis=1, kind="stable")[:, :SHORTLIST]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(columns, order, 1)
