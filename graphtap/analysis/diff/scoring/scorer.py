"""Scores every judged tensor of one side against the reference's, batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.result import Score
from graphtap.analysis.diff.scoring.judged import JudgedTensors
from graphtap.analysis.diff.scoring.metrics import ERROR, KL, TOP1, Metric
from graphtap.analysis.diff.scoring.roles import Roles, Sides
from graphtap.analysis.diff.scoring.tally import ScoreTally
from graphtap.errors import InputError
from graphtap.graph import facts
from graphtap.graph.facts import Array


@dataclass
class ScoredBatch:
    """Both sides' values of the tensors that are read, under one set of names and layouts."""

    reference: Mapping[str, Any]
    other: Mapping[str, Any]
    # The inputs, whose masks say which tokens are padding.
    feeds: Mapping[str, Any] = field(default_factory=dict)
    padding: BatchPadding = field(default_factory=BatchPadding)


class OutputScorer:
    """The scores of one side by one metric. Its memory does not grow with the batches."""

    def __init__(self, judged: JudgedTensors, metric: Metric = ERROR) -> None:
        self.judged, self.metric = judged, metric
        self.tallies: dict[str, ScoreTally] = {}

    def add(self, batch: ScoredBatch) -> float:
        """Count a batch, and return its own worst value."""
        return max((tally.add(sides) for _, tally, sides in self._sides(batch)), default=0.0)

    def value_of(self, batch: ScoredBatch) -> float:
        """A batch's worst value, by the parts that are known. The batch is not counted."""
        return max((tally.value_of(sides) for _, tally, sides in self._sides(batch)), default=0.0)

    @property
    def scores(self) -> list[Score]:
        """Of every tensor and of its parts, the worst first."""
        every = (score for tally in self.tallies.values() for score in tally.scores())
        return sorted(every, key=lambda score: -score.value)

    @property
    def value(self) -> float:
        """The worst score."""
        return max((score.value for score in self.scores), default=0.0)

    def probes(self, batch: ScoredBatch, random: np.random.Generator) -> dict[str, Array]:
        """Random cotangents at the tensors that are read, whose dot product with a small change
        has the square of its error as its mean square; or for classes, its KL divergence."""
        return self._pulled_back(batch, lambda tally, sides: tally.probe(sides, random))

    def cotangents(self, batch: ScoredBatch) -> dict[str, Array]:
        """This batch's share of the scores' gradient, at the other side's tensors that are read."""
        return self._pulled_back(batch, ScoreTally.gradient)

    def _pulled_back(
        self, batch: ScoredBatch, seed: Callable[[ScoreTally, Sides], Array | None]
    ) -> dict[str, Array]:
        found = {
            name: batch.padding.restored(self.judged.source, name, cotangent)
            for name, tally, sides in self._sides(batch)
            if facts.is_tensor(self.judged.source.values[name])
            and (cotangent := seed(tally, sides)) is not None
        }
        return self.judged.pull_back(found, batch.other)

    def _sides(self, batch: ScoredBatch) -> Iterator[tuple[str, ScoreTally, Sides]]:
        computed = [self.judged.compute(values) for values in (batch.reference, batch.other)]
        self.tallies = self.tallies or self._tallies(computed[0])
        for name, tally in self.tallies.items():
            a, b = (batch.padding.removed(self.judged.source, name, x[name]) for x in computed)
            a, b = _as_table(a, a), _as_table(b, a)
            yield name, tally, Sides(a, b, tally.roles.real(batch.feeds, a))

    def _tallies(self, first: Mapping[str, Any]) -> dict[str, ScoreTally]:
        judged = self.judged

        def roles(needs_classes: bool) -> dict[str, Roles]:
            return {
                x.tensor: Roles(
                    judged.source, x, _as_table(first[x.tensor], first[x.tensor]), needs_classes
                )
                for x in judged.items
            }

        found = roles(False)
        if self.metric in (KL, TOP1):
            # Outputs that are no scores, such as boxes, are left out, unless they were asked for.
            found = {name: own for name, own in found.items() if own.classes is not None}
            found = found if found and not judged.is_chosen else roles(True)
            if self.metric == KL:
                found = {name: own for name, own in found.items() if own.classes is not None}
            if not found:
                raise InputError(
                    f"{judged.items[0].name} holds no scores, so it has no KL divergence. Name "
                    "the logits or the probabilities with `--on`."
                )
            if mixed := [name for name, own in found.items() if own.is_mixed]:
                raise InputError(
                    f"{mixed[0]} joins scores with other numbers, so {self.metric} does not apply "
                    f"to all of it. Name the scores with `--on`, as in '{mixed[0]}[:, 4:]'."
                )
        names = {x.tensor: x.name for x in judged.items}
        return {
            tensor: ScoreTally(names[tensor], own, self.metric) for tensor, own in found.items()
        }


def _as_table(value: Any, reference: Any) -> Any:
    """A ZipMap's dicts of probabilities as samples × classes, in the reference's order of classes.

    Any other value stays as it is.
    """
    first = reference[0] if isinstance(reference, list) and reference else None
    if not isinstance(first, dict) or not isinstance(value, list):
        return value
    if not all(isinstance(row, dict) and row.keys() == first.keys() for row in value):
        return value
    return np.array([[row[key] for key in first] for row in value], np.float32)
