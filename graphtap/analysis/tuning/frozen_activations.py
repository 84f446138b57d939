"""The tensors that no trained weight can change, computed once for each sample."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.task import Task
from graphtap.datasets.samples import Samples
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.subgraph import made_from, reached_by
from graphtap.graph.topology import name_of
from graphtap.support import memory
from graphtap.tap import Tap


class FrozenActivations:
    """The tensors that training cannot change, each computed once for each sample.

    `groups` are the sets of weights that will be trained, by tensor name.
    """

    def __init__(
        self, adapted: AdaptedModel, task: Task, groups: Iterable[Collection[str]]
    ) -> None:
        self._adapted, source = adapted, adapted.source
        self.boundaries = {
            frozenset(g): self._boundary(g) if task.is_deterministic else [] for g in groups
        }
        self._names = list(dict.fromkeys(n for names in self.boundaries.values() for n in names))
        self._axes = {
            name: axis
            for name in self._names
            if (axis := source.axes.batch(source.values[name])) is not None
        }
        self._cache: dict[object, dict[str, Array]] = {}
        self._bytes_left = memory.available() // 4

    def add_like(self, group: Collection[str], other: Collection[str]) -> None:
        """Add a set of weights that starts where the set `other` does."""
        own = self._boundary(group) if self.boundaries[frozenset(other)] else []
        self.boundaries[frozenset(group)] = [name for name in own if name in self._axes]

    def _boundary(self, weights: Collection[str]) -> list[str]:
        """The frozen tensors that the trained part reads, if they cost something to compute."""
        source = self._adapted.source
        outline, values = source.outline, source.outline.values
        trained = reached_by(outline.graph, (values[name][0] for name in weights))
        learned = reached_by(
            outline.graph, (values[p.name][0] for p in outline.parameters.values())
        )
        learned &= reached_by(outline.graph, outline.graph.inputs)
        needed = trained & made_from(values[self._adapted.scores])
        read = {
            value
            for node in outline.graph
            if not needed.isdisjoint(node.outputs)
            for value in topology.reads(node)
        }
        return sorted(
            name_of(value)
            for value in (read & learned) - trained
            if facts.is_float(value)
            and facts.is_tensor(value)
            and source.axes.batch(source.values[name_of(value)]) is not None
        )

    @functools.cached_property
    def _tap(self) -> Tap:
        return self._adapted.model.tap(self._names, outputs=False)

    def __call__(self, run: Samples, names: Sequence[str]) -> dict[str, Array]:
        if not names:
            return {}
        # A text is padded to the length of its batch, and so are its tensors.
        sizes = tuple(
            np.shape(run.inputs[n])[:a] + np.shape(run.inputs[n])[a + 1 :]
            for n, a in run.axes.items()
            if a is not None
        )
        keys = [(row, sizes) for row in run.rows.tolist()]
        if not run.varies and all(key in self._cache for key in keys):
            return {
                n: np.stack([self._cache[key][n] for key in keys], self._axes[n]) for n in names
            }
        values = self._tap.runner.run(run.inputs, any_batch=True).values
        size = sum(values[name].nbytes for name in self._names)
        if not run.varies and size <= self._bytes_left:
            self._bytes_left -= size
            for position, key in enumerate(keys):
                self._cache[key] = {n: values[n].take(position, a) for n, a in self._axes.items()}
        return {name: values[name] for name in names}
