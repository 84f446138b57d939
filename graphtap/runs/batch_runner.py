"""Runs a tap on the batches of a data set, and records where each tensor has its samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.datasets.fingerprints import digest
from graphtap.datasets.samples import Samples
from graphtap.errors import GraphtapError, listing
from graphtap.inputs import masks
from graphtap.inputs.sample_axis import SampleLayout, stacked
from graphtap.plan import CrossEntropy, MeanSquaredError
from graphtap.results import Result
from graphtap.runs.batch import SECTIONS, Batch, Key, tensors_of
from graphtap.runs.runner import Runner
from graphtap.runs.sample_probe import LayoutFinder, TensorLayouts


class BatchRunner:
    """Turns `Samples` into a `Batch`. With `has_masks`, the labels are resized to the output."""

    def __init__(self, runner: Runner, known: TensorLayouts, has_masks: bool = False) -> None:
        self.runner, self.has_masks = runner, has_masks
        self.finder = LayoutFinder(runner.source, self._run, runner.plan, known)

    def __call__(self, samples: Samples) -> Batch:
        parts = [samples.take([i]) for i in range(len(samples))] if samples.apart else [samples]
        batches = [self._batch(part, self._run(part)) for part in parts]
        return self._joined(samples, batches) if samples.apart else batches[0]

    def explore(self, samples: Samples) -> Batch:
        """Find the layouts and the constants on a first batch, and return a few of its samples."""
        return self._batch(*self.finder.explore(samples.take([0]) if samples.apart else samples))

    def _run(self, samples: Samples) -> Result:
        objective, labels = self.runner.plan.objective, None
        try:
            if isinstance(objective, CrossEntropy | MeanSquaredError):
                labels = samples.labels
                if self.has_masks:
                    labels = masks.resized_to_output(
                        self.runner.source, objective, labels, samples.inputs
                    )
            return self.runner.run(samples.inputs, labels, any_batch=True, samples_first=True)
        except GraphtapError as error:
            where = f"This was batch {samples.index}, with the samples {listing(samples.ids, 3)}."
            raise type(error)(f"{error}\n{where}") from error

    def _batch(self, samples: Samples, result: Result) -> Batch:
        known = self.finder.layouts_of(samples, result)
        return Batch(
            result, samples.index, samples.ids, samples.inputs, samples.labels, layouts=known
        )

    def _joined(self, samples: Samples, batches: list[Batch]) -> Batch:
        """One batch from samples that ran alone. Its tensors have the samples first."""
        found: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        known: dict[Key, SampleLayout | None] = {}
        plan = self.runner.plan
        summed = {("grads", name) for name in plan.weight_grads if not plan.per_sample}
        for key in dict.fromkeys(key for batch in batches for key, _ in tensors_of(batch)):
            section, name = key
            wholes = [getattr(batch, section).get(name) for batch in batches]
            constant = self.finder.known.constants.get(key)
            if key in summed:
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
            context=self.runner.names.context,
        )
        return Batch(
            result, samples.index, samples.ids, samples.inputs, samples.labels, layouts=known
        )
