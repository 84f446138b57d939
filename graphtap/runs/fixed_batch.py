"""Runs any number of samples through a model whose batch size is fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.errors import listing
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.protos import FOREIGN_TYPE
from graphtap.inputs.feeds import Inputs
from graphtap.plan import Edge, Patch, Plan
from graphtap.support.notes import Note, NoteKind

K = TypeVar("K")


class FixedBatch:
    """Splits feeds into runs of the model's size, and joins what they give."""

    def __init__(self, source: Source, plan: Plan, inputs: Inputs) -> None:
        self._source, self._plan, self._misfits = source, plan, inputs.misfits
        self._count, self._size = _counts(source, inputs)
        self._kinds = kinds(source.standard.graph)
        self._owners = topology.owners(source.standard.graph)
        self._apart: dict[str, None] = {}

    @staticmethod
    def runs(source: Source, inputs: Inputs) -> int:
        count, size = _counts(source, inputs) if inputs.misfits else (1, 1)
        return -(-count // size)

    def _rows(self, feeds: Feeds, rows: Array) -> Feeds:
        def cut(name: str, array: Array) -> Array:
            if Patch(name, "channels") in self._plan.patches:
                return array
            at = (self._axis(name) or 0) + array.ndim - (len(self._shape(name)) or array.ndim)
            whole = 0 <= at < array.ndim and array.shape[at] == self._count
            return array.take(rows, at) if whole and self._is_data(name) else array

        labels = feeds.labels
        return Feeds(
            feeds.inputs
            | {n: feeds.inputs[n].take(rows, axis) for n, axis in self._misfits.items()},
            {name: cut(name, array) for name, array in feeds.patches.items()},
            {name: cut(name, array) for name, array in feeds.cotangents.items()},
            None if labels is None else labels.take(rows, labels.shape.index(self._count)),
        )

    def _is_data(self, name: str) -> bool:
        return self._kinds[self._source.values[name]] is Kind.DATA

    def run(self, program: Callable[[Feeds], Fetched], feeds: Feeds) -> tuple[Fetched, list[str]]:
        """What one run of all the samples would give, and notes on how it differs."""
        count, size, reduces = self._count, self._size, self._plan.reduce is not None

        def part(rows: Array) -> Fetched:
            return program(self._rows(feeds, rows))

        # The last sample fills the last run. What it adds to sums over samples is taken off again.
        spare = -count % size
        parts = [
            part(rows) for rows in np.minimum(np.arange(count + spare), count - 1).reshape(-1, size)
        ]
        filler = (
            part(np.full(size, count - 1))
            if spare and (parts[0].grads or parts[0].weight_grads)
            else None
        )

        def section(
            get: Callable[[Fetched], dict[K, Any]], gradient: bool, reduced: bool
        ) -> dict[K, Any]:
            joined = {}
            for key in dict.fromkeys(key for p in parts for key in get(p)):
                name = key.tensor if isinstance(key, Edge) else str(key)
                items: list[Any] = [get(p).get(key) for p in parts]
                if self._is_data(name) or not _alike(items):
                    joined[key] = self._join(name, items, reduced)
                elif gradient:
                    extra = 0 if filler is None else get(filler)[key] * (spare / size)
                    joined[key] = np.asarray(np.sum(items, 0) - extra, items[0].dtype)
                else:
                    joined[key] = items[0]
            return joined

        losses = [p.loss for p in parts if p.loss is not None]
        fetched = Fetched(
            section(lambda p: p.outputs, False, False),
            section(lambda p: p.values, False, reduces),
            section(lambda p: p.grads, True, reduces),
            section(lambda p: p.weight_grads, True, False),
            section(lambda p: p.edges, True, reduces),
            np.concatenate(losses)[:count] if losses else None,
        )
        how = f"{count} samples took {len(parts)} runs" if count > size else "this was filled up"
        notes: list[str] = [
            Note(f"The model takes a batch of {size}, so {how}.", NoteKind.ONE_BATCH)
        ]
        if self._apart:
            notes.append(
                f"With no batch axis, these have one entry for each run: {listing(self._apart)}."
            )
        return fetched, notes

    def _shape(self, name: str) -> tuple[Any, ...]:
        return facts.shape_of(self._source.values[name]) or ()

    def _axis(self, name: str) -> int | None:
        axis = self._source.axes.batch(self._source.values[name])
        return 0 if axis is None and self._size == 1 and self._shape(name)[:1] == (1,) else axis

    def _join(self, name: str, items: list[Any], reduced: bool) -> Any:
        value = self._source.values[name]
        if FOREIGN_TYPE in value.meta and all(isinstance(item, list) for item in items):
            return [row for item in items for row in item][: self._count]
        if _alike(items):
            axis = self._axis(name)
            if (
                axis is None
                and facts.shape_of(value) is None
                and items[0].shape[:1] == (1,) == (self._size,)
            ):
                axis = 0
            merge = self._source.axes.merges.get(value) if axis is None else None
            axis = merge.axis if merge and 1 in (merge.outer, merge.inner) else axis
            if axis is not None:
                axis = 0 if reduced and len(self._shape(name)) > 2 else axis
                axis += self._loops_around(value)
                if merge is None:
                    return np.concatenate(items, axis).take(range(self._count), axis)
                if items[0].shape[axis] % self._size == 0:
                    return self._join_merged(items, axis, merge.outer == 1)
        self._apart[name] = None
        return np.stack(items) if _alike(items) else items

    def _join_merged(self, items: list[Array], axis: int, outer: bool) -> Array:
        """Along an axis that has the samples outside or inside something else, such as heads."""
        shape = items[0].shape
        before, rest, after = shape[:axis], shape[axis] // self._size, shape[axis + 1 :]
        pair, at = ((self._size, rest), axis) if outer else ((rest, self._size), axis + 1)
        apart = np.concatenate([item.reshape(*before, *pair, *after) for item in items], at)
        return apart.take(range(self._count), at).reshape(*before, rest * self._count, *after)

    def _loops_around(self, value: Any) -> int:
        count = 0
        while (owner := self._owners.get(topology.graph_of(value))) is not None:
            count, value = count + (owner.op_type != "If"), owner
        return count


def _counts(source: Source, inputs: Inputs) -> tuple[int, int]:
    """How many samples were given, and how many the model takes."""
    name, axis = next(iter(inputs.misfits.items()))
    size = (facts.shape_of(source.values[name]) or ())[axis]
    assert isinstance(size, int)
    return inputs.arrays[name].shape[axis], size


def _alike(items: list[Any]) -> bool:
    return all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
