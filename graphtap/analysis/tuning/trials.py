"""Ranks blocks by short trials: each is really trained, and judged on held-out samples.

A trial stands in for a far longer run. It takes steps that are large beside the block's weights,
and is judged with the average of its recent weights, which takes their noise out again.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphtap.analysis.tuning.features import is_tied
from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.loss_function import Arrays, FrozenActivations, LossFunction
from graphtap.analysis.tuning.optimisers import AdamW
from graphtap.analysis.tuning.results import Candidate
from graphtap.analysis.tuning.task import Task
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.runs.metrics import brier_skill

# Learning rates, as shares of the size of a block's weights, in the order they are tried.
_RATES = (0.12, 0.03, 0.008, 0.002)
_FIRST_STEPS = 8
# How far each later round trains, and how many blocks at most go into it.
_ROUNDS = ((16, 16), (32, 6), (64, 3))
_HELD_OUT, _MOST_HELD_OUT = 1 / 3, 256
# A long run does not average its weights, so it takes only this share of a trial's rate.
_LONG_RUN_SHARE = 0.3
# Each block's sessions hold the weights after it. Past this, they are built anew for each round.
_MOST_SESSION_BYTES = 2**29


class _OutOfTime(Exception):
    pass


@dataclass
class _TrialScore:
    """A trial's result on each held-out sample.

    `skill` ranks the trials. `sample_metrics` is the accuracy or R² that is shown.
    """

    skill: Array
    sample_metrics: Array
    steps: int = 0
    lr: float | None = None

    @property
    def score(self) -> float:
        return float(self.skill.mean())


class _Trial:
    def __init__(self, loss_function: LossFunction, lr: float, batches: Iterator[Samples]) -> None:
        self.loss_function, self.lr, self.batches, self.steps = loss_function, lr, batches, 0
        self.weights, self.average = loss_function.start(), loss_function.start()
        self._optimiser = AdamW(lr)
        self._optimiser.caps = loss_function.caps

    def step(self) -> None:
        self.steps += 1
        # Adam's first steps move every weight by the whole rate, which can kill units for good.
        self._optimiser.lr = self.lr * min(self.steps / 3, 1)
        grads = self.loss_function.gradient(next(self.batches), self.weights).grads
        with np.errstate(all="ignore"):
            self._optimiser.step(self.weights, grads)
            for name, average in self.average.items():
                average += (self.weights[name] - average) * min(8 / (self.steps + 4), 1)


def split(task: Task, rows: Array, seed: int) -> tuple[Array, Array]:
    share = min(_HELD_OUT, _MOST_HELD_OUT / len(rows))
    return task.split(rows, share, np.random.default_rng(seed))


class TrialSearch:
    """Trains each block for a few steps, and the better ones for longer.

    `blocks` has the tensor names of each candidate's weights.
    """

    def __init__(
        self,
        adapted: AdaptedModel,
        task: Task,
        blocks: Mapping[str, Sequence[str]],
        rows: tuple[Array, Array],
        deadline: float,
        seed: int,
    ) -> None:
        self._task, self._deadline, self._seed = task, deadline, seed
        groups = {n: list(dict.fromkeys([*own, *adapted.fresh])) for n, own in blocks.items()}
        frozen = FrozenActivations(adapted, task, groups.values())
        self._loss_functions = {
            n: LossFunction(adapted, task, group, frozen) for n, group in groups.items()
        }
        self._tried: dict[str, _Trial] = {}
        size = sum(weight.tensor.nbytes for weight in adapted.source.outline.parameters.values())
        self._releases_sessions = size * len(blocks) > _MOST_SESSION_BYTES
        self._train, held_out = rows
        self._held_out = list(task.read(task.groups(held_out)))
        if not self._held_out:
            raise InputError(f"no sample can be read. {next(iter(task.skipped.values()))}")
        last = self._loss_functions[list(blocks)[-1]]
        start = self._evaluate(last, last.start())
        if not np.isfinite(start.score):
            raise InputError(
                "the model gives NaN or infinity before any training. Check the samples, and the "
                "preprocessing."
            )
        self._start, self._best = start, dict.fromkeys(blocks, start)

    def run(self) -> None:
        with contextlib.suppress(_OutOfTime):
            self._rounds()
            return
        reached = max((trial.steps for trial in self._tried.values()), default=0)
        untried = [name for name in self._best if name not in self._tried]
        self._task.note(
            f"The time budget ran out, so the trials are short: {reached} steps at most."
            + (f" Not tried, and scored as they are: {listing(untried)}." if untried else "")
        )

    def _rounds(self) -> None:
        self._find_rates()
        alive = list(self._tried)
        for steps, most in _ROUNDS:
            alive = sorted(alive, key=lambda name: -self._best[name].score)[:most]
            if steps > _ROUNDS[1][0]:
                # Blocks that learn slowly have had enough steps by now to be compared.
                top = self._best[alive[0]].skill
                alive = [
                    n for i, n in enumerate(alive) if i < 2 or is_tied(self._best[n].skill, top, 3)
                ]
            trial_scores = {}
            for done, name in enumerate(alive):
                self._task.report(f"training {name} for {steps} steps", done / len(alive))
                trial_scores[name] = self._advance(self._tried[name], steps)
            # A round that the budget cuts short would favour those who went first.
            for name, trial_score in trial_scores.items():
                self._keep(name, trial_score)

    def _find_rates(self) -> None:
        # Every block gets one rate before any gets two, and the cheap late blocks go first, so
        # that a short budget tries the most.
        searching, firsts = list(reversed(self._loss_functions)), dict[str, _TrialScore]()
        for rate in _RATES:
            for name in list(searching):
                self._task.report(
                    f"finding a rate for {name}", len(firsts) / len(self._loss_functions)
                )
                loss_function = self._loss_functions[name]
                trial = _Trial(loss_function, rate * loss_function.scale[0], self._batches())
                trial_score = self._advance(trial, _FIRST_STEPS)
                self._keep(name, trial_score)
                # While a rate does harm, a smaller one is tried, whatever the last did.
                if name not in firsts or trial_score.score > firsts[name].score:
                    firsts[name], self._tried[name] = trial_score, trial
                elif is_tied(firsts[name].skill, self._start.skill, 2):
                    searching.remove(name)

    def _keep(self, name: str, trial_score: _TrialScore) -> None:
        if trial_score.score > self._best[name].score:
            self._best[name] = trial_score

    def _batches(self) -> Iterator[Samples]:
        """Endless training batches. Every trial gets the same, so only the blocks differ."""
        rng = np.random.default_rng(self._seed)
        while True:
            groups = self._task.groups(self._task.stratified_order(self._train, rng))
            # A few leftover samples would give a step as large as a whole batch's.
            groups = [g for g in groups if 2 * len(g) >= max(map(len, groups[:2]))]
            batches = itertools.chain.from_iterable(self._task.read([g]) for g in groups)
            first = next(batches, None)
            if first is None:
                raise InputError("no sample to train on can be read. Check the data.")
            yield from itertools.chain([first], batches)

    def _advance(self, trial: _Trial, steps: int) -> _TrialScore:
        while trial.steps < steps:
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            trial.step()
        trial_score = self._evaluate(trial.loss_function, trial.average)
        trial_score.steps, trial_score.lr = steps, trial.lr
        if self._releases_sessions:
            trial.loss_function.release()
        return trial_score

    def _evaluate(self, loss_function: LossFunction, weights: Arrays) -> _TrialScore:
        task, sample_metrics, logits = self._task, [], []
        plain = task.classes is None or task.dense
        for samples in self._held_out:
            batch_loss = loss_function.evaluate(samples, weights)
            sample_metrics.append(
                np.where(np.isfinite(batch_loss.losses), batch_loss.sample_metrics, -np.inf)
            )
            logits += [] if plain else [loss_function.predictions(batch_loss.scores)[:, 0]]
        shown = np.concatenate(sample_metrics)
        if plain or not np.isfinite(shown).all():
            return _TrialScore(shown, shown)
        rows, z = np.concatenate([s.rows for s in self._held_out]), np.concatenate(logits)
        # Accuracy on a hundred samples is too coarse to rank by, and the loss mostly tells which
        # trial is overconfident.
        return _TrialScore(brier_skill(z, task.targets(rows, z.shape[1])), shown)

    def candidates(self, sizes: Mapping[str, int]) -> list[Candidate]:
        """The blocks, best first. Of equals, the later one is first, being cheaper to train."""
        top = max(self._best.values(), key=lambda trial_score: trial_score.score)
        items = [
            Candidate(
                name,
                trial_score.score,
                position,
                float(trial_score.sample_metrics.mean()),
                self._task.standard_error(trial_score.sample_metrics),
                is_tied(trial_score.skill, top.skill, 2) if name in self._tried else None,
                parameters=sizes[name],
                lr=None
                if trial_score.lr is None
                else float(f"{trial_score.lr * _LONG_RUN_SHARE:.0e}"),
                steps=self._tried[name].steps if name in self._tried else 0,
            )
            for position, (name, trial_score) in enumerate(self._best.items())
        ]
        if top is self._start and self._tried:
            self._task.note("No trial did better than the model as it is.")
        return sorted(items, key=lambda item: (-item.score, -item.position))
