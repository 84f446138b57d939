"""Where a tensor has its samples, and how to split, join, pad and unpad it along them.

Sizes can coincide, so an axis is never found by its size. It is traced through the graph
(`traced_layout`), or measured by two runs (`runs/sample_probe.py`). An axis that neither finds
stays unknown: functions here then return None, and the caller says so or refuses.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.plan import FUNCTION, REDUCED, Plan


@dataclass(frozen=True)
class SampleLayout:
    """Where one tensor has its samples. A store's manifest holds these fields by name."""

    axis: int = 0
    # One sample's shape when the layout was found, or None if the samples are a list's items.
    shape: tuple[int, ...] | None = None
    # `outer` or `inner`, where the axis holds the samples merged with something else, as heads.
    merged: str | None = None
    # Whether the value is a list, and this is the layout of each item.
    listed: bool = False
    # Whether the list has an item for each run of a model that takes one sample.
    runs: bool = False

    def split(self, value: Any, count: int) -> Any:
        """`value` with one entry for each of `count` samples first, or None if it does not fit."""
        if self.listed:
            return _split_items(self, value, count)
        if self.shape is None:
            alone = count == 1 and self.runs
            return [value] if alone else value if _length(value) == count else None
        if not isinstance(value, np.ndarray):
            # A loop's iterations were stacked when the layout was found, and are ragged here.
            if self.axis:
                inner = replace(self, axis=self.axis - 1, shape=self.shape[1:])
                return _split_items(inner, value, count)
            return value if _length(value) == count else None
        if value.ndim != len(self.shape) + (self.merged is None):
            # A model may squeeze a batch of one away.
            squeezed = np.squeeze(value).shape == tuple(n for n in self.shape if n != 1)
            sample = value.reshape(self.shape) if squeezed else value
            return sample[None] if count == 1 else None
        if self.merged:
            if value.shape[self.axis] % count:
                return None
            return np.moveaxis(self._unmerged(value, count), self._unmerged_axis, 0)
        return np.moveaxis(value, self.axis, 0) if value.shape[self.axis] == count else None

    def join(self, runs: Sequence[Array], size: int, count: int) -> Array | None:
        """One array from runs of `size` samples each, without the padding after `count` samples.

        It is None if the arrays do not have this layout.
        """
        if not self.merged:
            return np.concatenate(runs, self.axis).take(range(count), self.axis)
        shape, axis = runs[0].shape, self._unmerged_axis
        if shape[self.axis] % size:
            return None
        whole = np.concatenate([self._unmerged(run, size) for run in runs], axis)
        merged = shape[self.axis] // size * count
        return whole.take(range(count), axis).reshape(
            *shape[: self.axis], merged, *shape[self.axis + 1 :]
        )

    def take(self, value: Array, count: int, rows: Array) -> Array:
        """The samples `rows` of an array that has `count`, in the same layout."""
        if not self.merged:
            return value.take(rows, self.axis)
        taken, shape = self._unmerged(value, count).take(rows, self._unmerged_axis), value.shape
        merged = shape[self.axis] // count * len(rows)
        return taken.reshape(*shape[: self.axis], merged, *shape[self.axis + 1 :])

    def axis_after_split(self, axis: int) -> int | None:
        """Where an axis of the tensor is in the result of `split`. None for the samples' own."""
        if self.merged:
            return axis + 1
        return None if axis == self.axis else axis + (axis < self.axis)

    @property
    def _unmerged_axis(self) -> int:
        return self.axis + (self.merged == "inner")

    def _unmerged(self, value: Array, count: int) -> Array:
        """`value` with its merged axis as two, of which `_unmerged_axis` has the samples."""
        rest = value.shape[self.axis] // count
        pair = (count, rest) if self.merged == "outer" else (rest, count)
        return value.reshape(value.shape[: self.axis] + pair + value.shape[self.axis + 1 :])


def _split_items(layout: SampleLayout, value: Any, count: int) -> Any:
    """A list of tensors as a list with, for each sample, its part of each tensor."""
    if _length(value) is None:
        return None
    each = replace(layout, listed=False)
    parts = [[None] * count if item is None else each.split(item, count) for item in value]
    if any(part is None for part in parts):
        return None
    return [[part[sample] for part in parts] for sample in range(count)]


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or np.ndim(value) else None


def traced_layout(
    source: Source, name: str, array: Any, reduced: bool = False
) -> SampleLayout | None:
    """The layout of `array`, a value or gradient of the tensor `name`, if the graph shows it.

    `reduced` says that the array went through a reduction, which puts the samples first.
    """
    value = source.values.get(name)
    if value is None or not isinstance(array, np.ndarray):
        return None
    if (declared := declared_layout(source, value)) is None:
        return None
    axis, merged = declared.axis, declared.merged
    axis = 0 if reduced and (facts.rank_of(value) or 0) > 2 else axis
    axis += loops_around(source, value)
    if axis >= array.ndim:
        return None
    size = fixed_batch_size(source) if merged else None
    own = (array.shape[axis] // size,) if size else ()
    return SampleLayout(axis, array.shape[:axis] + own + array.shape[axis + 1 :], merged)


def result_layout(source: Source, plan: Plan, name: str, array: Any) -> SampleLayout | None:
    """As `traced_layout`, for a value or gradient that went through the plan's reduction of it."""
    is_weight = plan.per_sample and name in plan.weight_grads
    if is_weight and np.ndim(array) - 1 == facts.rank_of(source.values[name]):
        return SampleLayout(0, array.shape[1:])
    how = plan.reduction_of(name)
    if how == FUNCTION:
        return traced_layout(source, REDUCED + name, array)
    return traced_layout(source, name, array, reduced=how is not None)


def declared_layout(source: Source, value: ir.Value) -> SampleLayout | None:
    """The axis of a tensor that holds the samples in the graph, and whether they are merged."""
    if (axis := source.axes.batch(value)) is not None:
        return SampleLayout(axis)
    merge = source.axes.merges.get(value)
    if merge is None or 1 not in (merge.outer, merge.inner):
        return None
    return SampleLayout(merge.axis, merged="outer" if merge.outer == 1 else "inner")


def split_layout(source: Source, value: ir.Value, size: int) -> SampleLayout | None:
    """The layout along which a tensor is split into runs of a fixed batch, and joined again.

    With a batch of one, a leading axis of size 1 holds the sample where the graph shows no other.
    """
    if value not in source.sample_dependent:
        return None
    leading_one = size == 1 and (facts.shape_of(value) or (1,))[:1] == (1,)
    leading_one = leading_one and facts.rank_of(value) != 0
    return declared_layout(source, value) or (SampleLayout() if leading_one else None)


def loops_around(source: Source, value: ir.Value) -> int:
    """The number of loops that enclose a tensor. Each puts an axis of iterations in front of it."""
    if value.graph is source.standard.graph:
        return 0
    owners, count = topology.owners(source.standard.graph), 0
    inner: ir.Value | ir.Node = value
    while (owner := owners.get(topology.graph_of(inner))) is not None:
        count, inner = count + (owner.op_type != "If"), owner
    return count


def by_sample(source: Source, name: str, array: Any, count: int, reduced: bool = False) -> Any:
    """A tensor with its `count` samples first, or None if the graph does not show them."""
    layout = traced_layout(source, name, array, reduced)
    return None if layout is None else layout.split(array, count)


def input_axis(source: Source, name: str) -> int:
    """The axis along which samples are stacked to feed an input.

    Where the graph shows none, it is the first: the caller chooses it, so this is no guess at a
    computed tensor's layout.
    """
    axis = source.axes.batch(source.values[name])
    return 0 if axis is None else axis


def fixed_batch_size(source: Source) -> int | None:
    """The number of samples that a model takes, or None if it takes any."""
    for value in source.standard.graph.inputs:
        axis = source.axes.batch(value)
        if axis is not None and isinstance(size := (facts.shape_of(value) or ())[axis], int):
            return size
    return None


def sample_count(source: Source, inputs: Mapping[str, Any]) -> int:
    """The number of samples in a call's inputs, or 1 if none shows an axis of samples."""
    for value in source.model.graph.inputs:
        name = topology.name_of(value)
        axis = source.axes.batch(source.values[name]) if name in source.values else None
        if axis is not None and isinstance(array := inputs.get(name), np.ndarray):
            return int(array.shape[axis])
    return 1


def padded_runs(count: int, size: int) -> Iterator[tuple[Array, int]]:
    """The rows of each run of `size` samples, and how many of them are real.

    Copies of the last sample pad the last run.
    """
    for start in range(0, count, size):
        yield np.minimum(np.arange(start, start + size), count - 1), min(size, count - start)


def sum_without_padding(total: Array, of_padding: Array, size: int, real: int) -> Array:
    """A sum over a padded run, such as a weight's gradient, for its `real` samples alone.

    `of_padding` is the same sum over a run that holds nothing but the padding sample.
    """
    return np.asarray(total - of_padding * (1 - real / size), total.dtype)


def stacked(items: list[Any], axis: int | None = 0) -> Any:
    """Samples stacked along a new axis if they are arrays of one shape and type, else the list."""
    arrays = all(isinstance(item, np.ndarray | np.generic) for item in items)
    if axis is None or not arrays or len({(item.shape, item.dtype) for item in items}) != 1:
        return items
    return np.stack(items, axis)
