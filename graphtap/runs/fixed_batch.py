"""Runs any number of samples through a model whose batch size is fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.errors import listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.protos import FOREIGN_TYPE
from graphtap.inputs.feeds import Inputs
from graphtap.inputs.sample_axis import (
    SampleLayout,
    loops_around,
    padded_runs,
    sum_without_padding,
    traced_layout,
)
from graphtap.plan import Edge, Patch, Plan
from graphtap.support.notes import Note, NoteKind

K = TypeVar("K")


class FixedBatch:
    """Splits feeds into runs of the model's batch size, and joins their results."""

    def __init__(self, source: Source, plan: Plan, inputs: Inputs) -> None:
        self._source, self._plan, self._misfits = source, plan, inputs.mismatched_batch
        self._count, self._size = _counts(source, inputs)
        self._kinds = kinds(source.standard.graph)
        self._not_joined: dict[str, None] = {}

    @staticmethod
    def runs(source: Source, inputs: Inputs) -> int:
        count, size = _counts(source, inputs) if inputs.mismatched_batch else (1, 1)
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

        runs = list(padded_runs(count, size))
        parts, real = [part(rows) for rows, _ in runs], runs[-1][1]
        has_sums = parts[0].grads or parts[0].weight_grads
        padding = part(np.full(size, count - 1)) if real < size and has_sums else None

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
                    if padding is not None:
                        items[-1] = sum_without_padding(items[-1], get(padding)[key], size, real)
                    joined[key] = np.asarray(np.sum(items, 0), items[0].dtype)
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
        if self._not_joined:
            names = listing(self._not_joined)
            notes.append(f"With no batch axis, these have one entry for each run: {names}.")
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
        layout = self._layout(name, items[0], reduced) if _alike(items) else None
        joined = None if layout is None else layout.join(items, self._size, self._count)
        if joined is not None:
            return joined
        self._not_joined[name] = None
        return np.stack(items) if _alike(items) else items

    def _layout(self, name: str, array: Array, reduced: bool) -> SampleLayout | None:
        """The traced layout, or with a batch of one, a leading axis of size 1."""
        layout = traced_layout(self._source, name, array, reduced)
        if layout is not None or self._size != 1:
            return layout
        value = self._source.values[name]
        shape = facts.shape_of(value)
        if (array.shape if shape is None else shape)[:1] != (1,):
            return None
        return SampleLayout(loops_around(self._source, value))


def _counts(source: Source, inputs: Inputs) -> tuple[int, int]:
    """The number of samples that were given, and the number that the model takes."""
    name, axis = next(iter(inputs.mismatched_batch.items()))
    size = (facts.shape_of(source.values[name]) or ())[axis]
    assert isinstance(size, int)
    return inputs.arrays[name].shape[axis], size


def _alike(items: list[Any]) -> bool:
    return all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
