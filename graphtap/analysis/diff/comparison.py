"""One comparison, from its batches to its verdict."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from graphtap.analysis.diff import verdict
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.opening import OpenedSide
from graphtap.analysis.diff.culprits import from_recordings
from graphtap.analysis.diff.culprits.search import CulpritSearch
from graphtap.analysis.diff.feeding.batches import ComparedBatches, SampleBatch
from graphtap.analysis.diff.feeding.comparison_runner import ComparisonRunner
from graphtap.analysis.diff.feeding.output_errors import OutputErrors
from graphtap.analysis.diff.judge import Judge
from graphtap.analysis.diff.local_errors.repair import align_and_repair
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.pairing.paired_sides import PairedSides
from graphtap.analysis.diff.repro import folder as repro_folder
from graphtap.analysis.diff.result import Advice, ComparedGeneration, Diff
from graphtap.analysis.diff.scoring import metrics
from graphtap.analysis.diff.scoring.metrics import Metric
from graphtap.analysis.diff.scoring.scorer import OutputScorer
from graphtap.errors import InputError, ModelError
from graphtap.inputs.decoder_inputs import past_length
from graphtap.inputs.decoders import decoder_of


@dataclass
class DiffOptions:
    """The options of `diff`, and the command's own: `dims`, `skip_bad` and `tokenizer`."""

    names: Any = None
    fused: bool = False
    tolerance: float | None = None
    on: Any = None
    metric: Metric = metrics.ERROR
    dims: Mapping[str, int] = field(default_factory=dict)
    skip_bad: bool = False
    repro: Any = None
    generate: int | None = None
    chat: bool = False
    tokenizer: Any = None

    def __post_init__(self) -> None:
        metrics.check(self.metric)
        limit = self.tolerance
        if limit is not None and not (isinstance(limit, Real) and 0 <= limit < math.inf):
            kind = "a relative error" if self.metric == metrics.ERROR else "a value of the metric"
            raise InputError(f"the tolerance is {kind}, such as 0.01, not {limit!r:.40}.")


class Comparison:
    """Scores every batch, finds the culprits on the worst, and weighs them on all.

    `sides` holds the activations of the worst batch.
    """

    def __init__(
        self, runner: ComparisonRunner, batches: ComparedBatches, options: DiffOptions
    ) -> None:
        self._runner, self._batches, self._options = runner, batches, options
        pending = iter(batches)
        if (first := next(pending, None)) is None:
            raise InputError("the data set has no samples that can be read.")
        self.sides: PairedSides = self._paired(first)
        self._judge = Judge(self.sides, self.sides.ends, options.on, options.metric)
        self._outputs = outputs = OutputErrors(runner, self.sides, self._judge, options.fused)
        outputs.add_sides(first, self.sides)
        for batch in pending:
            outputs.add(batch)
        assert outputs.worst is not None
        self._worst = outputs.worst
        if self._worst is not first:
            del self.sides
            self.sides = self._paired(self._worst)
        self._effects_from_all = False
        self._replay: Replay | None = None

    def _paired(self, batch: SampleBatch) -> PairedSides:
        return PairedSides(*self._runner.sides(batch.inputs), self._runner.names)

    def result(self, generated: tuple[ComparedGeneration, OutputScorer] | None = None) -> Diff:
        """`generated` tokens come with their scores, which decide unless there is an `on`."""
        sides, options, outputs = self.sides, self._options, self._outputs
        result = Diff(sides.a.name, sides.b.name, metric=metrics.name_of(options.metric))
        judged = self._judge.scorer.judged
        result.on = [item.name for item in judged.items if judged.is_chosen]
        result.caches = self._judge.caches
        if not self._search_by_replay(result):
            sides = PairedSides(sides.a, sides.b, sides.names, False) if sides.reversed else sides
            from_recordings.fill(result, sides.distances, sides.aligned(), sides.ends)
        errors = outputs.errors
        result.outputs = [
            replace(pair, total_error=errors.get((pair.reference, pair.tensor), pair.total_error))
            for pair in result.outputs
        ]
        scorer, deployed = self._judge.scorer, outputs.deployed
        if not scorer.tallies and result.pairs:
            # With no outputs to go by, the last pair stands for them.
            last = result.pairs[-1].tensor, result.pairs[-1].reference
            pair = sides.distances.between(*(last[::-1] if sides.reversed else last))
            judge = Judge(sides, [pair], None, options.metric)
            scorer, deployed = judge.scorer, None
            scorer.add(judge.batch_of(sides.a, sides.b, self._worst.padding))
        if generated is not None:
            result.generation = generated[0]
        if generated is not None and not result.on:
            result.advice = _scaled(result.advice, scorer.value, generated[1].value)
            scorer, deployed = generated[1], None
        verdict.decide(result, sides.a, sides.b, scorer, deployed, options.tolerance)
        if result.match and generated is None and all(map(_has_empty_cache, (sides.a, sides.b))):
            result.verdict += " No step read a cache: `--generate N` compares those too."
        result.notes += [*self._batches.notes, *outputs.notes(self._effects_from_all)]
        result.notes += [*self._runner.notes, *sides.a.notes, *sides.b.notes]
        return result

    def write_repro(self, folder: Path, result: Diff, unfused: OpenedSide | None) -> None:
        """Write a repro of `result`. If B was fused, it is cut from `unfused`, as B was written."""
        sides, replay = self.sides, self._replay
        if unfused is not None and replay is not None and not result.match:
            runner = ComparisonRunner(self._runner.a, unfused, self._runner.names)
            sides = PairedSides(*runner.sides(self._worst.inputs), runner.names)
            assert isinstance(sides.candidate, ModelRun)
            replay = Replay(sides.reference, sides.candidate, sides.fixed, sides.distances)
            try:
                align_and_repair(replay)
            except ModelError:
                replay = None
        repro_folder.write(folder, result, replay, not sides.reversed, unfused is not None)

    def _search_by_replay(self, result: Diff) -> bool:
        """Fill in the pairs and the culprits, if a side can be run again."""
        sides, outputs = self.sides, self._outputs
        if not isinstance(sides.candidate, ModelRun):
            return False
        replay = Replay(sides.reference, sides.candidate, sides.fixed, sides.distances)
        try:
            align_and_repair(replay)
        except ModelError as error:
            result.notes.append(
                f"The steps cannot be run alone, so there are no local errors: {error}"
            )
            return False
        self._replay = replay
        search = CulpritSearch(replay, sides, self._worst.padding, self._judge, outputs.runs == 1)
        if outputs.runs > 1 and search.has_faults:
            others = (x for i, x in enumerate(self._batches) if i != outputs.worst_index)
            try:
                for batch in others:
                    search.add(self._paired(batch), batch.padding)
                self._effects_from_all = True
            except ModelError as error:
                result.notes.append(f"The effects are from only some of the batches: {error}")
        search.fill(result, self._options.tolerance)
        return True


def _has_empty_cache(side: Activations) -> bool:
    """Whether a side is a decoder that could generate, and ran only a prompt."""
    if not isinstance(side, ModelRun) or (decoder := decoder_of(side.tapped.source)) is None:
        return False
    generates = bool(decoder.pairs and decoder.logits and decoder.takes_ids)
    return generates and not past_length(side.tapped.source, decoder, side.feeds)


def _scaled(advice: Advice | None, simulated: float, judged: float) -> Advice | None:
    """The advice, whose simulation started from one score, with its gain applied to another."""
    if advice is None or advice.expected is None:
        return advice
    is_known = 0 < simulated < math.inf
    return replace(advice, expected=advice.expected * judged / simulated if is_known else None)
