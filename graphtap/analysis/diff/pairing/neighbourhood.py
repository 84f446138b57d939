"""What lies before and after each group of a side, at a bounded cost for each group."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping

import networkx as nx
import numpy as np

from graphtap.analysis.diff.activations.base import Activations
from graphtap.graph.facts import Array

# A search follows this many of a group's edges, and stops once it has found so many groups.
MAX_EDGES, _MAX_GROUPS = 32, 256
# Dependencies are known exactly between groups this close in the order of execution.
_WINDOW = 512


def within(edges: Mapping[str, Iterable[str]], start: str, steps: int) -> dict[str, int]:
    """The groups up to `steps` edges from `start`, with their distances, the nearest first.

    All direct neighbours are among them. Where the graph is wide, only some of the others are.
    """
    found = dict.fromkeys(edges[start], 1)
    level, limit = list(itertools.islice(found, MAX_EDGES)), len(found) + _MAX_GROUPS
    for distance in range(2, steps + 1):
        reached = (near for group in level for near in itertools.islice(edges[group], MAX_EDGES))
        level = [near for near in dict.fromkeys(reached) if near not in found]
        level = level[: limit - len(found)]
        found.update(dict.fromkeys(level, distance))
    return found


def reachable(edges: Mapping[str, Iterable[str]], starts: Iterable[str]) -> set[str]:
    """`starts`, and every group that a path leads to from one of them."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = [near for near in edges[pending.pop()] if near not in found]
        found.update(new)
        pending += new
    return found


class Neighbourhood:
    """The groups up to `steps` edges before (`above`) and after (`below`) each group of a side."""

    def __init__(self, side: Activations, steps: int) -> None:
        self._side, self._inputs = side, set(side.inputs)
        # Casts and quantised copies do not count as steps.
        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_nodes_from(g for g in side.dataflow if g not in side.copies)
        graph.add_edges_from((side.original(u), v) for u, v in side.dataflow.edges if v in graph)
        self.parents = {group: list(graph.pred[group]) for group in graph}
        self.children = {group: list(graph.succ[group]) for group in graph}
        self.index = {group: i for i, group in enumerate(graph)}
        self.below = functools.cache(functools.partial(within, self.children, steps=steps))
        self.above = functools.cache(functools.partial(within, self.parents, steps=steps))

    @functools.cached_property
    def first(self) -> dict[str, int]:
        """The groups near the start, with their depths. A recording may lack its inputs."""
        roots = [g for g in self.index if not self.parents[g]] if self._side.ordered else []
        found: dict[str, int] = {}
        for root in roots:
            found |= self.below(root) if root in self._inputs else {root: 1}
        return found

    @functools.cached_property
    def last(self) -> dict[str, int]:
        """The groups that nothing reads, each with a depth of 1."""
        ends = [g for g in self.index if not self.children[g] and g not in self._inputs]
        return dict.fromkeys(ends if self._side.ordered else (), 1)

    @functools.cached_property
    def _depends_on(self) -> Array:
        """At `[i, k]`, whether group `i` is computed from group `i - k`."""
        found = np.zeros((len(self.index), min(len(self.index), _WINDOW)), bool)
        for group, row in self.index.items() if self._side.ordered else ():
            for gap in (row - self.index[parent] for parent in self.parents[group]):
                if gap < found.shape[1]:
                    found[row, gap:] |= found[row - gap, :-gap]
                    found[row, gap] = True
        return found

    @functools.cached_property
    def _depths(self) -> Array:
        """The length of the longest path to each group."""
        found: dict[str, int] = {}
        for group, parents in self.parents.items():
            found[group] = max((found[parent] + 1 for parent in parents), default=0)
        return np.array(list(found.values()))

    def ancestors(self, index: int) -> Array:
        """The indices of the groups, shortly before one, that it is computed from."""
        return index - np.flatnonzero(self._depends_on[index])

    def descendants(self, index: int) -> Array:
        """The indices of the groups, shortly after one, that are computed from it."""
        return index + np.flatnonzero(self._depends_on[index:].diagonal())

    def any_follows(self, later: Array | int, earlier: Array | int) -> bool:
        """Whether any group of `later` is computed from its counterpart in `earlier`, by index.

        For groups far apart, it is assumed if the later one is also the deeper.
        """
        gaps: Array = np.subtract(later, earlier)
        deeper = (gaps > 0) & (self._depths[later] > self._depths[earlier])
        if not deeper.any():
            return False
        rows, gaps = np.add(gaps, earlier, dtype=np.intp)[deeper], gaps[deeper]
        return bool((gaps >= _WINDOW).any() or self._depends_on[rows, gaps].any())
