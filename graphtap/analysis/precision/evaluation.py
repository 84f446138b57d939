"""Scores and times a model on the held-out batches, as a default session runs it."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.diff.result import Score
from graphtap.analysis.diff.scoring.judged import JudgedTensors
from graphtap.analysis.diff.scoring.metrics import Metric
from graphtap.analysis.diff.scoring.scorer import OutputScorer, ScoredBatch
from graphtap.analysis.precision.samples import SampleSplit, feeds_for
from graphtap.engines import Runtime
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.inputs.caches import cache_outputs
from graphtap.model import Model
from graphtap.runs.metrics import standard_error
from graphtap.support.notes import NoteKind, of_kind
from graphtap.support.spool import Spool
from graphtap.tap import Tap

# Other samples give a somewhat other error. The margin is two standard errors, within these shares.
_LEAST_MARGIN, _MOST_MARGIN = 0.05, 0.4
# The seconds to spend on timing, and those beyond which one round must do.
_TIMING_SECONDS, _SLOW = 0.5, 10
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25


@dataclass
class Measurement:
    """A model's scores, worst first, and the worst value that other samples are likely to give."""

    scores: list[Score]
    bound: float

    @property
    def value(self) -> float:
        return self.scores[0].value


class Evaluator(contextlib.ExitStack):
    """Holds the original's results on the held-out batches.

    `reference_scorer` has seen those on both sides, so it knows the parts and their scales.
    """

    def __init__(self, samples: SampleSplit, on: Any, metric: Metric) -> None:
        super().__init__()
        self.samples, self.metric, model = samples, metric, samples.model
        caches = cache_outputs(model.source)
        outputs = [name for name in model.outputs if name not in caches] or list(model.outputs)
        self.judged = JudgedTensors(model.source, outputs, on)
        self._reference = self._tap(model.source, samples.reference_runtime)
        self._expected = self.enter_context(Spool[dict[str, Any]]())
        self.reference_scorer = OutputScorer(self.judged, metric)
        # Of the model that was timed last, such as that a default session cannot open it.
        self.warnings: list[str] = []

    def __enter__(self) -> Evaluator:
        for batch in self.samples.held_out:
            own = self.reference_batch(batch)
            self._expected.append(dict(own.reference))
            self.reference_scorer.add(own)
        tallies = self.reference_scorer.tallies.values()
        if unknown := [tally.name for tally in tallies if tally.undefined > tally.compared]:
            raise InputError(f"the original gives NaN or infinity in {unknown[0]} on this data.")
        if not any(tally.compared and not tally.is_zero for tally in tallies):
            raise InputError(
                "the original's outputs are empty or all zeros on this data, so no error can be "
                "measured. Give samples in which it finds something."
            )
        return self

    def _tap(self, source: Source, runtime: Runtime) -> Tap:
        model = Model(source, runtime)
        inner = [name for name in self.judged.reads if name not in model.outputs]
        return model.tap([name for name in inner if name not in model.inputs])

    def _values(self, tap: Tap, batch: SampleBatch) -> dict[str, Any]:
        result = tap(feeds_for(tap, batch))
        every = {**(batch.inputs or {}), **result.values, **result.outputs}
        return {name: every[name] for name in self.judged.reads}

    def reference_batch(self, batch: SampleBatch) -> ScoredBatch:
        """A batch with the original's values on both sides."""
        values = self._values(self._reference, batch)
        return ScoredBatch(values, values, batch.inputs or {}, batch.padding)

    def measure(self, source: Source) -> Measurement:
        runtime = replace(self.samples.model.runtime, fuses_quantised=True, rounds_halves=True)
        tap, scorer = self._tap(source, runtime), OutputScorer(self.judged, self.metric)
        values = [
            scorer.add(
                ScoredBatch(own, self._values(tap, batch), batch.inputs or {}, batch.padding)
            )
            for batch, own in zip(self.samples.held_out, self._expected, strict=True)
        ]
        worst = scorer.value
        spread = 2 * standard_error(np.array(values)) if np.isfinite(values).all() else 0.0
        margin = min(max(spread, _LEAST_MARGIN * abs(worst)), _MOST_MARGIN * abs(worst))
        return Measurement(scorer.scores, worst + margin)

    def time(self, source: Source) -> tuple[float, float]:
        """The seconds for the smallest batch, of the original and of `source` in turn.

        Each is the fastest of several runs, since other work on the machine only ever adds time.
        """
        runtime = replace(self.samples.model.runtime, fuses_quantised=True)
        model = self.samples.model
        is_plain = self.samples.reference_runtime == model.runtime and not self.judged.is_chosen
        taps = [self._reference if is_plain else model.tap([]), Model(source, runtime).tap([])]
        batch = self.samples.smallest

        def seconds(tap: Tap) -> float:
            feeds, start = feeds_for(tap, batch), time.perf_counter()
            self.warnings = of_kind(tap(feeds).notes, NoteKind.WARNING)
            return time.perf_counter() - start

        first = list(map(seconds, taps))
        times, end = [first], time.perf_counter() + _TIMING_SECONDS
        while sum(first) < _SLOW and len(times) <= _MOST_ROUNDS:
            times.append(list(map(seconds, taps)))
            if len(times) > _FEWEST_ROUNDS and time.perf_counter() > end:
                break
        original, own = map(min, zip(*times, strict=True))
        return original, own
