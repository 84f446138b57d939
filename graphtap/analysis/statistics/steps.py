"""The rows of `extract`'s table of steps: each token, and the results that are small."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphtap.analysis.statistics.tensors import MOST_SHOWN
from graphtap.graph.facts import Array
from graphtap.runs.batch import Batch
from graphtap.tap import Tap


@dataclass(frozen=True)
class StepRow:
    """One step of one sample. The token and its probability are None outside a generation."""

    step: int
    sample: int
    token: int | None
    probability: float | None
    results: dict[str, Array]


class StepRows:
    """A callback that keeps a row for each step of each sample that has not ended."""

    def __init__(self, tap: Tap) -> None:
        self._named = dict(tap.runner.plan.names)
        self.rows: list[StepRow] = []
        self.count = 0

    def on_batch(self, batch: Batch) -> None:
        self.count += 1
        keys = [("values", name) for name in self._named if name in batch.values]
        keys += [("outputs", name) for name in batch.outputs] if batch.labels is None else []
        for sample in range(len(batch.ids)):
            token = probability = None
            if batch.labels is not None and batch.predictions is not None:
                if (token := int(batch.labels[sample])) < 0:
                    continue
                logits = batch.predictions[sample].astype(np.float64)
                with np.errstate(all="ignore"):
                    probability = float(np.exp(logits[token] - np.logaddexp.reduce(logits)))
            results = {}
            for section, name in keys:
                rows = batch.by_sample(section, name)
                own = np.asarray(getattr(batch, section)[name] if rows is None else rows[sample])
                if 0 < own.size <= MOST_SHOWN:
                    results[name] = own.squeeze()
            self.rows.append(StepRow(batch.index, sample, token, probability, results))
