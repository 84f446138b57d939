"""Compares the outputs over all batches, and picks the worst batch for the search for culprits."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.diff.feeding.comparison_runner import Batch, ComparisonRunner
from graphtap.analysis.diff.judge import Judge, Values
from graphtap.analysis.diff.pairing.paired_sides import PairedSides
from graphtap.analysis.diff.scoring.scorer import OutputScorer
from graphtap.analysis.diff.scoring.tally import Mean
from graphtap.errors import ModelError, listing
from graphtap.graph.operators import is_quantised
from graphtap.model import Model, load
from graphtap.tap import Tap


class OutputErrors:
    """Gives each batch to the judge, and keeps the total error of each pair of outputs.

    Quantised models are run as written, so that their tensors can be read. They are also scored
    as a default session runs them, with its fused integer kernels, in `deployed`.
    """

    def __init__(
        self, runner: ComparisonRunner, first: PairedSides, judge: Judge, is_fused: bool
    ) -> None:
        self._runner, self._judge, self._ends = runner, judge, first.ends
        self._names = {pair.tensor: first.names_of(pair) for pair in first.ends}
        self._reversed = first.reversed
        # The index of the assignment of inputs that suited each side on the first batch.
        self._assignments = list(runner.chosen)
        self._fusable = [
            isinstance(side, ModelRun) and side.replayable and is_quantised(side.tapped.graph)
            for side in (first.a, first.b)
        ]
        scorer, wanted = judge.scorer, any(self._fusable) and not is_fused
        self.deployed = OutputScorer(scorer.judged, scorer.metric) if wanted else None
        self._tap = functools.cache(self._compile)
        # For each pair of outputs, the squared error, weighted by the size of A's values.
        self._squares: dict[tuple[str, str], Mean] = defaultdict(Mean)
        self.worst: SampleBatch | None = None
        self._worst_value, self._notes = -math.inf, list[str]()
        self.samples = self.runs = self.worst_index = 0
        self._kept_in: dict[str, None] = {}

    def _model(self, index: int) -> Model:
        model = (self._runner.a, self._runner.b)[index]
        assert isinstance(model, Model)
        return model

    def _compile(self, index: int, fused: bool) -> Tap:
        model = self._model(index)
        model = Model(model.source, replace(model.runtime, fuses_quantised=fused))
        return model.tap([name for name in self._judge.reads(index) if name not in model.outputs])

    def _run(self, index: int, feeds: Values, fused: bool = False) -> dict[str, Any]:
        result = self._tap(index, fused)(feeds)
        return {**result.values, **result.outputs}

    def add_sides(self, batch: SampleBatch, sides: PairedSides) -> None:
        """Count a batch whose activations are at hand."""
        a, b = (side.feeds if isinstance(side, ModelRun) else {} for side in (sides.a, sides.b))
        self._add(batch, (sides.a.values, sides.b.values), (a, b))

    def add(self, batch: SampleBatch) -> None:
        """Run both models on a batch, and count it."""
        assert batch.inputs is not None
        a, b = (self._feeds(index, batch.inputs) for index in (0, 1))
        self._add(batch, (self._run(0, a), self._run(1, b)), (a, b))

    def _feeds(self, index: int, given: Batch) -> Batch:
        return self._runner.assignments(index, given)[self._assignments[index]][0]

    def _add(
        self, batch: SampleBatch, values: tuple[Values, Values], feeds: tuple[Values, Values]
    ) -> None:
        judge = self._judge
        value = judge.scorer.add(judge.batch(values, feeds, batch.padding))
        if value > self._worst_value:
            self.worst, self.worst_index, self._worst_value = batch, self.runs, value
        if all(isinstance(side, Model) for side in (self._runner.a, self._runner.b)):
            self._add_totals(batch, values, feeds)
        if self.deployed is not None:
            try:
                a, b = (
                    self._run(i, feeds[i], True) if self._fusable[i] else values[i] for i in (0, 1)
                )
                self.deployed.add(judge.batch((a, b), feeds, batch.padding))
            except ModelError as error:
                self.deployed = None
                self._notes.append(f"A default session fails, so it was not compared: {error}")
        self._kept_in |= batch.padding.kept_in
        self.samples, self.runs = self.samples + len(batch.ids), self.runs + 1

    def _add_totals(
        self, batch: SampleBatch, values: tuple[Values, Values], feeds: tuple[Values, Values]
    ) -> None:
        own = int(not self._reversed)
        source = load(self._model(own), feeds[own]).source
        for pair in self._ends:
            actual = values[own][pair.tensor]
            both = pair.laid_out_like(values[1 - own][pair.partner], actual), actual
            a, b = (batch.padding.removed(source, pair.tensor, x) for x in both)
            a, b = (b, a) if self._reversed else (a, b)
            size = measure.finite_norm(a) ** 2 if measure.is_float(a) else len(batch.ids)
            weight = size or 1e-300
            self._squares[self._names[pair.tensor]] += Mean(
                measure.error(a, b) ** 2 * weight, weight
            )

    @property
    def errors(self) -> dict[tuple[str, str], float]:
        """The total error over all batches, by the names of A's output and B's."""
        totals = self._squares.items() if self.runs > 1 else ()
        return {names: math.sqrt(mean) for names, mean in totals}

    def notes(self, effects_from_all: bool) -> list[str]:
        assert self.worst is not None
        kept_in = self._kept_in | self.worst.padding.kept_in
        note = (
            f"The outputs were compared on {self.samples:,} samples, and the steps on the batch "
            f"where they differ most: {listing(self.worst.ids, 3)}."
        )
        note += " The effects are from all samples." if effects_from_all else ""
        padding = replace(self.worst.padding, kept_in=kept_in)
        return [*([note] if self.runs > 1 else []), *self._notes, *padding.notes]
