"""Selects what to leave wide, measures it, and corrects the estimate, until the budget is met."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.diff.scoring import metrics, selections
from graphtap.analysis.diff.verdict import format_share, format_value
from graphtap.analysis.precision.evaluation import Evaluator, Measurement
from graphtap.analysis.precision.result import CurvePoint, Quantization
from graphtap.analysis.precision.selection import GreedyOrder
from graphtap.analysis.precision.strategy import Choice, Strategy
from graphtap.errors import BudgetError
from graphtap.formats.onnx.writing import stored_bytes
from graphtap.formats.source import Source

_MOST_EVALUATIONS = 9
# Each round aims at this share of the budget, and less after each miss.
_AIM = 0.96
# The first aims lower, since its measurement gets a margin.
_FIRST_AIM = 0.88
# Another round is worth its time only if it may save this share of the speed-up.
_WORTHWHILE = 0.01
# With fewer held-out samples, the figure is no more than a hint.
_FEW = 16
_HARDLY_SMALLER = 0.9
_FIGURES = {
    metrics.ERROR: "an error",
    metrics.COSINE: "a cosine distance",
    metrics.KL: "a KL divergence",
    metrics.TOP1: "a top-1 disagreement",
}


@dataclass
class _Trial:
    choice: Choice
    measurement: Measurement


class BudgetSearch:
    def __init__(
        self,
        strategy: Strategy,
        evaluator: Evaluator,
        budget: float,
        progress: Callable[[str, float], None],
    ) -> None:
        self._strategy, self._evaluator, self._budget = strategy, evaluator, budget
        self._progress, self._trials = progress, list[_Trial]()
        self._unscored = iter(evaluator.samples.calibration)
        self._selection: GreedyOrder | None = None
        self._best: tuple[_Trial, Source] | None = None
        # The harm is a square. Of the metrics, only these two grow as squares too.
        self._power = 1.0 if evaluator.metric in (metrics.COSINE, metrics.KL) else 0.5

    def run(self) -> tuple[Source, Quantization]:
        """The narrowest model that was measured within the budget, and its record."""
        if self._strategy.scores_first or not self._passes(self._try(frozenset())):
            self._score()
            self._strategy.apply_remedies()
            self._selection = GreedyOrder(self._strategy)
            while (choice := self._next_choice()) is not None:
                if not self._passes(self._try(choice)) and not self._has_passed:
                    self._score()
                    self._selection = GreedyOrder(self._strategy)
        assert self._best is not None
        trial, source = self._best
        record = self._record(trial, source)
        if not record.meets_budget:
            raise BudgetError(record.verdict, record)
        self._progress("timing", 0.95)
        record.times = self._evaluator.time(source)
        record.verdict = " ".join([record.verdict, *self._evaluator.warnings])
        return source, record

    def _passes(self, trial: _Trial) -> bool:
        return trial.measurement.bound <= self._budget

    @property
    def _has_passed(self) -> bool:
        return any(map(self._passes, self._trials))

    def _try(self, choice: Choice) -> _Trial:
        strategy, count = self._strategy, len(self._trials)
        share = format_share(strategy.narrow_share(choice))
        self._progress(f"measuring, with {share} in {strategy.precision}", 0.9 - 0.7 * 0.6**count)
        source = strategy.build(choice)
        self._trials.append(trial := _Trial(choice, self._evaluator.measure(source)))
        if self._best is None or self._rank(trial) < self._rank(self._best[0]):
            self._best = trial, source
        return trial

    def _rank(self, trial: _Trial) -> tuple[bool, float]:
        """The cheapest trial that passes comes first, or else the most accurate."""
        if self._passes(trial):
            return False, self._strategy.harm_and_cost(trial.choice)[1]
        return True, trial.measurement.value

    def _score(self) -> None:
        def batches() -> Iterator[SampleBatch]:
            seen = 0
            for batch in self._unscored:
                self._progress("scoring every tensor", 0.9 - 0.65 * 0.6 ** len(self._trials))
                yield batch
                if (seen := seen + len(batch.ids)) >= self._strategy.scored_samples:
                    break

        self._strategy.score(batches())

    def _harm(self, trial: _Trial) -> float:
        return self._strategy.harm_and_cost(trial.choice)[0]

    def _next_choice(self) -> Choice | None:
        assert self._selection is not None
        left = _MOST_EVALUATIONS - len(self._trials)
        if left <= 0:
            return None
        # The last try is the most accurate model, which shows what budget can be met.
        target = 0.0 if left == 1 and not self._has_passed else self._target()
        tried = {trial.choice for trial in self._trials}
        choice = self._selection.for_harm(target)
        while choice in tried and not self._has_passed and target:
            target = target / 2 if target > 1e-30 else 0.0
            choice = self._selection.for_harm(target)
        if self._best is not None and self._has_passed:
            costs = (self._strategy.harm_and_cost(x)[1] for x in (self._best[0].choice, choice))
            if next(costs) - next(costs) < _WORTHWHILE:
                return None
        return None if choice in tried else choice

    def _target(self) -> float:
        """The harm at which the measurements so far put the budget."""
        points = [(self._harm(trial), trial.measurement.bound) for trial in self._trials]
        points = [(harm, value) for harm, value in points if 0 < harm < math.inf]
        above = min((p for p in points if self._budget < p[1]), default=None)
        below = max((p for p in points if p[1] <= self._budget), default=None)
        misses = sum(not self._passes(trial) for trial in self._trials if trial.choice)
        goal = self._budget * _AIM ** (1 if below else 1 + misses)
        if not self._trials:
            return float((_FIRST_AIM * self._budget) ** (1 / self._power))
        if above and below and below[0] < above[0]:
            if not below[1] or above[1] == math.inf:
                return math.sqrt(below[0] * above[0])
            share = math.log(max(goal, below[1]) / below[1]) / math.log(above[1] / below[1])
            return float(below[0] * (above[0] / below[0]) ** min(share, 0.8))
        harm, value = below or above or (1.0, 1.0)
        if not 0 < value < math.inf:
            return harm * (4 if below else 0.25)
        return float(harm * (goal / value) ** (1 / self._power))

    def _record(self, trial: _Trial, source: Source) -> Quantization:
        strategy, samples, choice = self._strategy, self._evaluator.samples, trial.choice
        shares = self._selection.shares(choice) if self._selection else {}
        record = Quantization(
            model=strategy.original.name,
            precision=strategy.precision,
            metric=metrics.name_of(self._evaluator.metric),
            max_error=self._budget,
            error=trial.measurement.value,
            meets_budget=trial.measurement.value <= self._budget,
            scores=trial.measurement.scores,
            narrow_share=strategy.narrow_share(choice),
            narrow_products=len(strategy.narrow_products(choice)),
            products=strategy.product_count,
            wide=strategy.wide_nodes(choice, shares),
            curve=self._curve(trial),
            calibration_samples=samples.calibrated_count or samples.calibration_count,
            held_out_samples=samples.held_out_count,
            device=samples.model.runtime.place,
            sizes=(stored_bytes(strategy.original.standard), stored_bytes(source.standard)),
            evaluations=len(self._trials),
            remedies=strategy.remedies,
            notes=[*strategy.notes, *samples.notes],
        )
        record.verdict = self._verdict(record, trial)
        return record

    def _verdict(self, record: Quantization, trial: _Trial) -> str:
        def shown(value: float) -> str:
            return format_value(value, record.metric)

        what = _FIGURES.get(record.metric, f"a {record.metric}")
        figure = f"{what} of {shown(record.error)} in {record.scores[0].name}"
        share = f"{format_share(record.narrow_share)} of the MACs in {record.precision}"
        if not record.meets_budget:
            instead = selections.advice(self._evaluator.judged, record.scores[0].name)
            return (
                f"No {record.precision} model was found within {shown(self._budget)}. The best has "
                f"{figure}, with {share}. {instead or ''}"
            ).rstrip()
        text = f"Within the budget of {shown(self._budget)}: {figure}, with {share}."
        count = record.held_out_samples
        if not self._passes(trial):
            text += " But it is so near the budget that other samples may exceed it."
        elif count < _FEW or (record.metric == metrics.TOP1 and count * self._budget < 3):
            text += f" But only {count} samples were held out, so the figure is rough."
        if record.sizes[1] > _HARDLY_SMALLER * record.sizes[0]:
            text += " It is hardly smaller than the original."
        return " ".join([text, *self._strategy.caveats])

    def _curve(self, chosen: _Trial) -> list[CurvePoint]:
        strategy = self._strategy

        def point(choice: Choice, error: float, measured: bool) -> CurvePoint:
            wide = strategy.product_count - len(strategy.narrow_products(choice))
            return CurvePoint(wide, strategy.narrow_share(choice), error, measured)

        found = [point(trial.choice, trial.measurement.value, True) for trial in self._trials]
        if self._selection is not None and 0 < (harm := self._harm(chosen)) < math.inf:
            self._selection.for_harm(harm / 16)
            factor = chosen.measurement.value / harm**self._power
            estimates = (
                point(stage.choice, factor * stage.harm**self._power, False)
                for stage in self._selection.stages
            )
            # Of the stages with the same products, the last has the least error.
            found += [
                list(run)[-1] for _, run in itertools.groupby(estimates, lambda x: x.wide_products)
            ]
        return sorted(found, key=lambda x: (-x.narrow_share, -x.error))
