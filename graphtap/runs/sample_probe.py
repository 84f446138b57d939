"""Finds where a tensor has its samples by comparing two runs.

Sizes can coincide, so one run decides nothing. Two do: one of the samples A, B, and one of A, A, B.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphtap.datasets.fingerprints import digest
from graphtap.datasets.samples import Samples
from graphtap.errors import GraphtapError
from graphtap.formats.source import Source
from graphtap.graph import operators, topology
from graphtap.graph.facts import Array
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.padding import RealIf
from graphtap.inputs.sample_axis import SampleLayout, fixed_batch_size, result_layout, traced_layout
from graphtap.plan import Plan
from graphtap.results import Result
from graphtap.runs.batch import Key, tensors_of


@dataclass
class TensorLayouts:
    """The layouts of a run's tensors. Every process of a run starts from the same ones."""

    layouts: dict[Key, SampleLayout | None] = field(default_factory=dict)
    # The fingerprints of tensors that may be the same in every batch.
    constants: dict[Key, str] = field(default_factory=dict)


class LayoutFinder:
    """Adds to `known` the layout of each tensor that `run` returns, the first time that it does."""

    def __init__(
        self, source: Source, run: Callable[[Samples], Result], plan: Plan, known: TensorLayouts
    ) -> None:
        self._source, self._run, self._plan, self.known = source, run, plan, known
        self._lock = threading.Lock()

    def explore(self, samples: Samples) -> tuple[Samples, Result]:
        """Find the layouts and the constants. Returns one of the runs that this took."""
        runs = self._probe(samples)
        few, result = runs[0] if runs else (samples, self._run(samples))
        self._record(result, runs)
        others = dict(tensors_of(runs[1][1] if runs else result))
        for key, value in tensors_of(result):
            if self.known.layouts[key] is None and digest(value) == digest(others.get(key)):
                self.known.constants[key] = digest(value)
        return few, result

    def layouts_of(self, samples: Samples, result: Result) -> dict[Key, SampleLayout | None]:
        """The layout of each tensor in the result of a batch."""
        with self._lock:
            if any(key not in self.known.layouts for key, _ in tensors_of(result)):
                # This batch took a branch that none before it did.
                self._record(result, self._probe(samples))
            layouts = dict(self.known.layouts)
        if None not in samples.axes.values():
            return layouts
        # The model has no axis of samples, so all that a run gives belongs to its one sample.
        whole = SampleLayout(runs=True)
        return {key: None if key in self.known.constants else whole for key in layouts}

    def _probe(self, samples: Samples) -> list[tuple[Samples, Result]]:
        """The runs that `measured_layout` compares, or none if the tap refuses their sizes."""
        if None not in samples.axes.values():
            with contextlib.suppress(GraphtapError):
                two = self._made_different(samples.take([0, len(samples) - 1]))
                return [(few, self._run(few)) for few in (two, two.take([0, 0, 1]))]
        return []

    def _made_different(self, two: Samples) -> Samples:
        """Two samples that differ. Equal ones would not show how an axis interleaves them."""
        every = self._source.axes.padding.masks
        masks = {mask.name: mask for mask in every if mask.real_if is not RealIf.WITHIN_LENGTH}
        for name, axis in two.axes.items():
            assert axis is not None
            first, second = np.moveaxis(two.inputs[name], axis, 0)[:, None]
            if not np.array_equal(first, second):
                continue
            if name in masks:
                second[..., 1:][..., -1:] = masks[name].padding_entry
            elif second.dtype.kind == "f":
                second += np.random.default_rng(0).uniform(0, 0.1, second.shape)
        return two

    def _record(self, result: Result, runs: list[tuple[Samples, Result]]) -> None:
        two, three = [dict(tensors_of(probe)) for _, probe in runs] or ({}, {})
        fixed, layouts = fixed_batch_size(self._source), self.known.layouts
        for key, value in tensors_of(result):
            if key in layouts:
                continue
            tensor = key[1] if key[0] == "outputs" else dict(self._plan.names).get(key[1], key[1])
            if not fixed and tensor in self._data_dependent:
                layouts[key] = None
            elif key in two and key in three:
                layouts[key] = measured_layout(two[key], three[key], fixed == 1)
            elif key[0] == "outputs":
                layouts[key] = traced_layout(self._source, key[1], value)
            else:
                layouts[key] = result_layout(self._source, self._plan, tensor, value)

    @functools.cached_property
    def _data_dependent(self) -> set[str]:
        """The tensors, such as detections, whose length can match the samples' by chance."""
        graph, axes = self._source.standard.graph, self._source.axes
        kind = kinds(graph)
        found: set[str] = set()
        for node in topology.all_nodes(graph):
            results = [value for inner in topology.subgraphs(node) for value in inner.outputs]
            # Scattering puts what was picked back into a tensor of the first input's shape.
            read = [*topology.inputs_of(node), *results][: 1 if "Scatter" in node.op_type else None]
            selects = node.op_type in operators.DATA_DEPENDENT_SIZE and any(
                kind[v] is Kind.DATA for v in read
            )
            if selects or any(value.name in found for value in read):
                made = topology.outputs_of(node)
                found.update(topology.name_of(v) for v in made if axes.merged_batch(v) is None)
        return found


def measured_layout(two: Any, three: Any, one_at_a_time: bool = False) -> SampleLayout | None:
    """A tensor's layout, from its value for A, B and for A, A, B. None if it has no samples."""
    if isinstance(two, list) and isinstance(three, list):
        if (len(two), len(three)) == (2, 3):
            return SampleLayout(runs=one_at_a_time and not isinstance(two[0], dict))
        items = [measured_layout(a, b) for a, b in zip(two, three, strict=False) if a is not None]
        if len(two) != len(three) or not items or (first := items[0]) is None:
            return None
        same = all(
            item and (item.axis, item.merged) == (first.axis, first.merged) for item in items
        )
        return replace(first, listed=True) if same and not first.listed else None
    if not isinstance(two, np.ndarray) or not isinstance(three, np.ndarray):
        return None
    grown = [
        a for a, sizes in enumerate(zip(two.shape, three.shape, strict=False)) if np.ptp(sizes)
    ]
    if two.ndim != three.ndim or len(grown) != 1:
        return None
    (axis,) = grown
    before, size, after = two.shape[:axis], two.shape[axis], two.shape[axis + 1 :]
    if size * 3 != three.shape[axis] * 2:
        return None
    if size == 2:
        return SampleLayout(axis, before + after)
    ways = [SampleLayout(axis, (*before, size // 2, *after), way) for way in ("outer", "inner")]
    fitting = [way for way in ways if _close(way.split(two, 2)[[0, 0, 1]], way.split(three, 3))]
    return fitting[0] if len(fitting) == 1 else None


def _close(a: Array, b: Array) -> bool:
    """Whether two arrays are equal up to the rounding by which runs of two sizes differ."""
    if a.dtype.kind in "OUSbiuc":
        return np.array_equal(a, b)
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=1e30, neginf=-1e30) for x in (a, b))
    # A mask's huge numbers must not hide every other difference.
    usual = np.abs(a[np.abs(a) < 1e4]).max(initial=0)
    return np.allclose(a, b, rtol=1e-2, atol=1e-3 * usual)
