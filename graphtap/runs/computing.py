"""Runs a tap on the batches of a data set, and finds each tensor's samples."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.datasets.fingerprints import digest
from graphtap.datasets.samples import Samples
from graphtap.errors import GraphtapError, InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.kinds import Kind, kinds
from graphtap.inputs import masks
from graphtap.inputs.sample_axis import SampleLayout, fixed_batch_size, stacked, traced_layout
from graphtap.plan import CrossEntropy, MeanSquaredError
from graphtap.results import Result
from graphtap.runs.batch import Batch, Key
from graphtap.runs.runner import Runner
from graphtap.runs.sample_probe import measured_layout

SECTIONS = ("values", "grads", "outputs")
# These scale a tensor by its range over the whole batch.
_BATCH_WIDE = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_SELECTING = ("NonZero", "NonMaxSuppression", "Compress", "Unique")


@dataclass
class Survey:
    """What the first samples showed. Every process of a run works from the same one."""

    layouts: dict[Key, SampleLayout | None] = field(default_factory=dict)
    # The fingerprints of tensors that may be the same in every batch.
    constants: dict[Key, str] = field(default_factory=dict)


def tensors_of(result: Result) -> Iterator[tuple[Key, Any]]:
    for section in SECTIONS:
        yield from (((section, name), value) for name, value in getattr(result, section).items())


def batch_notes(source: Source) -> list[str]:
    if any(node.op_type in _BATCH_WIDE for node in topology.all_nodes(source.standard.graph)):
        return [
            "This model quantises dynamically, so a sample's numbers depend on the rest of its "
            "batch. With a batch size of 1 they do not."
        ]
    return []


class Computer:
    def __init__(self, runner: Runner, survey: Survey, has_masks: bool = False) -> None:
        self.runner, self.survey, self.has_masks = runner, survey, has_masks
        self._source, self._surveying = runner.source, threading.Lock()

    def __call__(self, samples: Samples) -> Batch:
        parts = [samples.take([i]) for i in range(len(samples))] if samples.apart else [samples]
        batches = [self._batch(part, self._run(part)) for part in parts]
        return self._joined(samples, batches) if samples.apart else batches[0]

    def explore(self, samples: Samples) -> Batch:
        """Fill the survey from the first batch, and give a few of its samples' results."""
        samples = samples.take([0]) if samples.apart else samples
        pair = self._probe(samples)
        few, result = pair[0] if pair else (samples, self._run(samples))
        self._learn(result, pair)
        others = dict(tensors_of(pair[1][1] if pair else result))
        for key, value in tensors_of(result):
            if self.survey.layouts[key] is None and digest(value) == digest(others.get(key)):
                self.survey.constants[key] = digest(value)
        return self._batch(few, result)

    def _run(self, samples: Samples) -> Result:
        objective, labels = self.runner.plan.objective, None
        try:
            if isinstance(objective, CrossEntropy | MeanSquaredError):
                labels = samples.labels
                if self.has_masks:
                    labels = masks.resized_to_output(
                        self._source, objective, labels, samples.inputs
                    )
            return self.runner.run(samples.inputs, labels, any_batch=True)
        except GraphtapError as error:
            where = f"This was batch {samples.index}, with the samples {listing(samples.ids, 3)}."
            raise type(error)(f"{error}\n{where}") from error

    def _batch(self, samples: Samples, result: Result) -> Batch:
        with self._surveying:
            if any(key not in self.survey.layouts for key, _ in tensors_of(result)):
                # This batch took a branch that none before it did.
                self._learn(result, self._probe(samples))
            known = dict(self.survey.layouts)
        if None in samples.axes.values():
            whole = SampleLayout(runs=True)
            known = {key: None if key in self.survey.constants else whole for key in known}
        return Batch(
            result, samples.index, samples.ids, samples.inputs, samples.labels, layouts=known
        )

    def _probe(self, samples: Samples) -> list[tuple[Samples, Result]]:
        """The runs that `measured_layout` compares, or none if the tap refuses their sizes."""
        if None not in samples.axes.values():
            with contextlib.suppress(GraphtapError):
                two = self._unlike(samples.take([0, len(samples) - 1]))
                return [(few, self._run(few)) for few in (two, two.take([0, 0, 1]))]
        return []

    def _unlike(self, two: Samples) -> Samples:
        """Two samples that differ. Equal ones would not show how an axis interleaves them."""
        mask = self._source.axes.mask
        for name, axis in two.axes.items():
            first, second = np.moveaxis(two.inputs[name], axis or 0, 0)[:, None]
            if not np.array_equal(first, second):
                continue
            if mask is not None and name == mask.name:
                second[..., 1:][..., -1:] = 0
            elif second.dtype.kind == "f":
                second += np.random.default_rng(0).uniform(0, 0.1, second.shape)
        return two

    def _learn(self, result: Result, pair: list[tuple[Samples, Result]]) -> None:
        two, three = [dict(tensors_of(probe)) for _, probe in pair] or ({}, {})
        fixed = fixed_batch_size(self._source)
        for key, value in tensors_of(result):
            if key in self.survey.layouts:
                continue
            if not fixed and key[1] in self._found_in_data:
                self.survey.layouts[key] = None
            elif key in two and key in three:
                self.survey.layouts[key] = measured_layout(two[key], three[key], fixed == 1)
            else:
                reduced = self.runner.plan.reduce is not None and key[0] != "outputs"
                self.survey.layouts[key] = traced_layout(self._source, key[1], value, reduced)

    @functools.cached_property
    def _found_in_data(self) -> set[str]:
        """Tensors such as lists of detections, whose length can match the samples' by chance."""
        graph, axes = self._source.standard.graph, self._source.axes
        kind = kinds(graph)
        found: set[str] = set()
        for node in topology.all_nodes(graph):
            results = [value for inner in topology.subgraphs(node) for value in inner.outputs]
            # Scattering puts what was picked back into a tensor of the first input's shape.
            read = [*topology.inputs_of(node), *results][: 1 if "Scatter" in node.op_type else None]
            selects = node.op_type in _SELECTING and any(kind[v] is Kind.DATA for v in read)
            if selects or any(value.name in found for value in read):
                made = topology.outputs_of(node)
                found.update(topology.name_of(v) for v in made if axes.merged_batch(v) is None)
        return found

    def _joined(self, samples: Samples, batches: list[Batch]) -> Batch:
        """One batch from samples that ran alone. Its tensors have the samples first."""
        found: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        known: dict[Key, SampleLayout | None] = {}
        weights = {("grads", name) for name in self.runner.plan.weight_grads}
        for key in dict.fromkeys(key for batch in batches for key, _ in tensors_of(batch)):
            section, name = key
            wholes = [getattr(batch, section).get(name) for batch in batches]
            constant = self.survey.constants.get(key)
            if key in weights:
                found[section][name], known[key] = sum(w for w in wholes if w is not None), None
            elif constant and all(digest(whole) == constant for whole in wholes):
                found[section][name], known[key] = wholes[0], None
            else:
                rows = [batch.by_sample(*key) for batch in batches]
                each = [w if row is None else row[0] for w, row in zip(wholes, rows, strict=True)]
                found[section][name], known[key] = stacked(each), SampleLayout()
        losses = [batch.loss.sum(keepdims=True) for batch in batches if batch.loss is not None]
        result = Result(
            *found.values(),
            notes=list(dict.fromkeys(note for batch in batches for note in batch.notes)),
            loss=np.concatenate(losses) if losses else None,
            context=self.runner.context,
        )
        return Batch(
            result, samples.index, samples.ids, samples.inputs, samples.labels, layouts=known
        )


def storage_type(given: Any) -> str | None:
    """The name of the type that floating-point tensors are narrowed to."""
    with contextlib.suppress(TypeError):
        if given is None or np.dtype(given).name in ("float16", "float32"):
            return None if given is None else np.dtype(given).name
    raise InputError(f"a store's dtype is float16 or float32, not {given!r}.")
