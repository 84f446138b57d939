"""Runs any number of samples through a model whose batch size is fixed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from graphtap.compiler.program import Feeds, Fetched
from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.protos import FOREIGN_TYPE
from graphtap.inputs.feeds import Inputs
from graphtap.inputs.sample_axis import (
    SampleLayout,
    fixed_batch_size,
    loops_around,
    padded_runs,
    result_layout,
    split_layout,
    sum_without_padding,
    traced_layout,
)
from graphtap.inputs.targets import label_sample_axis, shape_over_samples
from graphtap.plan import FUNCTION, Edge, Index, Objective, Plan, Sum, WeightedSum
from graphtap.support.notes import Note, NoteKind, without_kind

K = TypeVar("K")


class FixedBatch:
    """Splits feeds into runs of the model's batch size, and joins their results."""

    def __init__(self, source: Source, plan: Plan, inputs: Inputs) -> None:
        assert inputs.split is not None
        self._source, self._plan, self._input_axes = source, plan, inputs.mismatched_batch
        self._count, self._size = inputs.split
        self._not_joined: dict[str, None] = {}

    def _rows(self, feeds: Feeds, rows: Array) -> Feeds:
        """The feeds of the run that has the samples `rows`."""
        labels, by_channel = (
            feeds.labels,
            {p.tensor for p in self._plan.patches if p.mode == "channels"},
        )
        if labels is not None:
            labels = labels.take(
                rows, label_sample_axis(self._source, self._plan.objective, labels)
            )
        return Feeds(
            feeds.inputs
            | {n: feeds.inputs[n].take(rows, axis) for n, axis in self._input_axes.items()},
            {n: a if n in by_channel else self._take(n, a, rows) for n, a in feeds.patches.items()},
            {name: self._take(name, array, rows) for name, array in feeds.cotangents.items()},
            labels,
        )

    def _take(self, name: str, array: Array, rows: Array) -> Array:
        """Some samples of an array that broadcasts to a tensor. One that all share stays whole."""
        value = self._source.values[name]
        layout = split_layout(self._source, value, self._size)
        if layout is None:
            return array
        axis = layout.axis + array.ndim - (facts.rank_of(value) or array.ndim)
        if not 0 <= axis < array.ndim or array.shape[axis] == 1:
            return array
        if array.shape[axis] % self._count if layout.merged else array.shape[axis] != self._count:
            raise InputError(
                f"the array for {name!r} has shape {list(array.shape)}, which does not fit "
                f"{self._count} samples."
            )
        return replace(layout, axis=axis).take(array, self._count, rows)

    def run(self, program: Callable[[Feeds], Fetched], feeds: Feeds) -> tuple[Fetched, list[str]]:
        """What one run of all the samples would give, and notes on how it differs."""
        count, size = self._count, self._size

        def part(rows: Array) -> Fetched:
            return program(self._rows(feeds, rows))

        runs = list(padded_runs(count, size))
        parts, real = [part(rows) for rows, _ in runs], runs[-1][1]
        per_sample = self._plan.per_sample
        has_sums = parts[0].grads or (parts[0].weight_grads and not per_sample)
        padding = part(np.full(size, count - 1)) if real < size and has_sums else None

        def section(
            get: Callable[[Fetched], dict[K, Any]], gradient: bool, reduced: bool
        ) -> dict[K, Any]:
            joined = {}
            for key in dict.fromkeys(key for p in parts for key in get(p)):
                name = key.tensor if isinstance(key, Edge) else str(key)
                items: list[Any] = [get(p).get(key) for p in parts]
                if self._source.values[name] in self._source.sample_dependent or not _alike(items):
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
            section(lambda p: p.values, False, True),
            section(lambda p: p.grads, True, True),
            _joined_rows(parts, count)
            if per_sample
            else section(lambda p: p.weight_grads, True, False),
            section(lambda p: p.edges, True, True),
            np.concatenate(losses)[:count] if losses else None,
            without_kind(parts[-1].notes, NoteKind.ONE_BATCH),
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
        value = self._source.values[name]
        if reduced:
            layout = result_layout(self._source, self._plan, name, array)
        else:
            layout = traced_layout(self._source, name, array)
        if layout is not None or (reduced and self._plan.reduction_of(name) == FUNCTION):
            return layout
        axis = loops_around(self._source, value)
        leading_one = array.shape[axis : axis + 1] == (1,)
        known = leading_one and split_layout(self._source, value, self._size) is not None
        return SampleLayout(axis) if known else None


class SampleIndex(NamedTuple):
    """The part of an objective's index that picks samples of a fixed batch."""

    # The objective without that part. Its cotangent is `weights`.
    objective: WeightedSum
    axis: int
    item: Index

    @classmethod
    def of(cls, source: Source, objective: Objective | None) -> SampleIndex | None:
        """None unless the model has a fixed batch, and the objective picks from its samples."""
        size = fixed_batch_size(source) if isinstance(objective, Sum) and objective.index else None
        if size is None or not isinstance(objective, Sum):
            return None
        value = source.values[objective.tensor]
        layout, rank = split_layout(source, value, size), facts.rank_of(value)
        items = objective.by_axis()
        if layout is None or rank is None or len(items) > rank:
            return None
        index = [items.get(axis, items.get(axis - rank, slice(None))) for axis in range(rank)]
        item, index[layout.axis] = index[layout.axis], slice(None)
        if item == slice(None) or not isinstance((facts.shape_of(value) or ())[layout.axis], int):
            return None
        return cls(WeightedSum(objective.tensor, tuple(index)), layout.axis, item)

    def weights(self, source: Source, inputs: Inputs) -> Array:
        """How often the index picks each position of the axis, over all the call's samples."""
        name = self.objective.tensor
        shape = shape_over_samples(source, name, inputs) or []
        counts = np.zeros(shape[self.axis] or 0)
        picked: Any = list(self.item) if isinstance(self.item, tuple) else self.item
        try:
            np.add.at(counts, picked, 1)
        except IndexError:
            raise GradientError(
                f"index {self.item} is out of range for axis {self.axis} of {name!r}, which has "
                f"size {len(counts)}."
            ) from None
        return counts.reshape([-1 if axis == self.axis else 1 for axis in range(len(shape))])


def _joined_rows(parts: list[Fetched], count: int) -> dict[str, Any]:
    """The per-sample gradients of weights from several runs, without the rows of padding."""
    return {
        name: np.concatenate([part.weight_grads[name] for part in parts])[:count]
        for name in parts[0].weight_grads
    }


def _alike(items: list[Any]) -> bool:
    return all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
