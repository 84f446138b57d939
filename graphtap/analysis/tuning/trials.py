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
from graphtap.analysis.tuning.heads import Fitted
from graphtap.analysis.tuning.learning import Arrays, Frozen, Learner
from graphtap.analysis.tuning.optimisers import AdamW
from graphtap.analysis.tuning.results import Candidate
from graphtap.analysis.tuning.task import Task
from graphtap.analysis.tuning.transfer import log_softmax
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array

# Learning rates, as shares of the size of a block's weights. Each is tried if the last one lost.
_RATES = (0.12, 0.03, 0.008, 0.002)
_FIRST_STEPS = 8
# How far each later round trains, and how many blocks at most go into it.
_ROUNDS = ((16, 16), (32, 6), (64, 3))
_HELD_OUT, _MOST_HELD_OUT = 1 / 3, 256
_TEMPERATURES = np.geomspace(1 / 16, 4, 13)
# A long run has no averaging to calm it, and takes this share of a trial's rate.
_CALMER = 0.3
# Each block's sessions hold the weights after it. Past this, they are built anew for each round.
_MOST_SESSION_BYTES = 2**29


class _OutOfTime(Exception):
    pass


@dataclass
class _Verdict:
    """For each held-out sample: the `skill` that ranks, and the accuracy or R² that is shown."""

    skill: Array
    merits: Array
    steps: int = 0
    lr: float | None = None

    @property
    def score(self) -> float:
        return float(self.skill.mean())


class _Trial:
    def __init__(self, learner: Learner, lr: float, batches: Iterator[Samples]) -> None:
        self.learner, self.lr, self.batches, self.steps = learner, lr, batches, 0
        self.weights, self.average = learner.start(), learner.start()
        self._optimiser = AdamW(lr)
        self._optimiser.caps = learner.caps

    def step(self) -> None:
        self.steps += 1
        # Adam's first steps move every weight by the whole rate, which can kill units for good.
        self._optimiser.lr = self.lr * min(self.steps / 3, 1)
        grads = self.learner.gradient(next(self.batches), self.weights).grads
        with np.errstate(all="ignore"):
            self._optimiser.step(self.weights, grads)
            for name, average in self.average.items():
                average += (self.weights[name] - average) * min(8 / (self.steps + 4), 1)


def split(task: Task, rows: Array, seed: int) -> tuple[Array, Array]:
    share = min(_HELD_OUT, _MOST_HELD_OUT / len(rows))
    return task.split(rows, share, np.random.default_rng(seed))


class Race:
    """`blocks` has the tensor names of each candidate's weights."""

    def __init__(
        self,
        fitted: Fitted,
        task: Task,
        blocks: Mapping[str, Sequence[str]],
        rows: tuple[Array, Array],
        deadline: float,
        seed: int,
    ) -> None:
        self._task, self._deadline, self._seed = task, deadline, seed
        groups = {n: list(dict.fromkeys([*own, *fitted.fresh])) for n, own in blocks.items()}
        frozen = Frozen(fitted, task, groups.values())
        self._learners = {n: Learner(fitted, task, group, frozen) for n, group in groups.items()}
        self._tried: dict[str, _Trial] = {}
        size = sum(weight.tensor.nbytes for weight in fitted.source.outline.parameters.values())
        self._crowded = size * len(blocks) > _MOST_SESSION_BYTES
        self._train, held_out = rows
        self._held_out = list(task.read(task.groups(held_out)))
        if not self._held_out:
            raise InputError(f"no sample can be read. {next(iter(task.skipped.values()))}")
        last = self._learners[list(blocks)[-1]]
        start = self._judge(last, last.start())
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
            + f" Not tried, and scored as they are: {listing(untried)}." * bool(untried)
        )

    def _rounds(self) -> None:
        self._find_rates()
        alive = list(self._tried)
        for steps, most in _ROUNDS:
            alive = sorted(alive, key=lambda name: -self._best[name].score)[:most]
            if steps > _ROUNDS[1][0]:
                # Only now have slow starters had their chance.
                top = self._best[alive[0]].skill
                alive = [
                    n for i, n in enumerate(alive) if i < 2 or is_tied(self._best[n].skill, top, 3)
                ]
            verdicts = {}
            for done, name in enumerate(alive):
                self._task.report(f"training {name} for {steps} steps", done / len(alive))
                verdicts[name] = self._advance(self._tried[name], steps)
            # A round that the budget cuts short would favour those who went first.
            for name, verdict in verdicts.items():
                self._keep(name, verdict)

    def _find_rates(self) -> None:
        # Every block gets one rate before any gets two, and the cheap late blocks go first, so
        # that a short budget tries the most.
        searching, firsts = list(reversed(self._learners)), dict[str, _Verdict]()
        for rate in _RATES:
            for name in list(searching):
                self._task.report(f"finding a rate for {name}", len(firsts) / len(self._learners))
                learner = self._learners[name]
                trial = _Trial(learner, rate * learner.scale[0], self._batches())
                verdict = self._advance(trial, _FIRST_STEPS)
                self._keep(name, verdict)
                # While a rate does harm, a smaller one is tried, whatever the last did.
                if name not in firsts or verdict.score > firsts[name].score:
                    firsts[name], self._tried[name] = verdict, trial
                elif is_tied(firsts[name].skill, self._start.skill, 2):
                    searching.remove(name)

    def _keep(self, name: str, verdict: _Verdict) -> None:
        if verdict.score > self._best[name].score:
            self._best[name] = verdict

    def _batches(self) -> Iterator[Samples]:
        """The same for every trial, so that their differences are the blocks'."""
        rng = np.random.default_rng(self._seed)
        while True:
            groups = self._task.groups(self._task.spread(self._train, rng))
            # A few leftover samples would give a step as large as a whole batch's.
            groups = [g for g in groups if 2 * len(g) >= max(map(len, groups[:2]))]
            batches = itertools.chain.from_iterable(self._task.read([g]) for g in groups)
            first = next(batches, None)
            if first is None:
                raise InputError("no sample to train on can be read. Check the data.")
            yield from itertools.chain([first], batches)

    def _advance(self, trial: _Trial, steps: int) -> _Verdict:
        while trial.steps < steps:
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            trial.step()
        verdict = self._judge(trial.learner, trial.average)
        verdict.steps, verdict.lr = steps, trial.lr
        if self._crowded:
            trial.learner.release()
        return verdict

    def _judge(self, learner: Learner, weights: Arrays) -> _Verdict:
        task, merits, logits = self._task, [], []
        plain = task.classes is None or task.dense
        for samples in self._held_out:
            outcome = learner.evaluate(samples, weights)
            merits.append(np.where(np.isfinite(outcome.losses), outcome.merits, -np.inf))
            logits += [] if plain else [learner.logits(outcome.scores)[:, 0]]
        shown = np.concatenate(merits)
        if plain or not np.isfinite(shown).all():
            return _Verdict(shown, shown)
        rows, z = np.concatenate([s.rows for s in self._held_out]), np.concatenate(logits)
        return _Verdict(brier_skill(z, task.targets(rows, z.shape[1])), shown)

    def candidates(self, sizes: Mapping[str, int]) -> list[Candidate]:
        """Best first. Of equals, the later block comes first, since it is cheaper to train."""
        top = max(self._best.values(), key=lambda verdict: verdict.score)
        items = [
            Candidate(
                name,
                verdict.score,
                position,
                float(verdict.merits.mean()),
                self._task.error(verdict.merits),
                is_tied(verdict.skill, top.skill, 2) if name in self._tried else None,
                parameters=sizes[name],
                lr=None if verdict.lr is None else float(f"{verdict.lr * _CALMER:.0e}"),
                steps=self._tried[name].steps if name in self._tried else 0,
            )
            for position, (name, verdict) in enumerate(self._best.items())
        ]
        if top is self._start and self._tried:
            self._task.note("No trial did better than the model as it is.")
        return sorted(items, key=lambda item: (-item.score, -item.position))


def brier_skill(logits: Array, targets: Array) -> Array:
    """1 for a sure and right answer, and on average 0 for guessing, at the best temperature.

    Accuracy on a hundred samples is too coarse to rank by, and the loss mostly tells which trial
    is overconfident.
    """
    errors = (np.square(np.exp(log_softmax(logits * t)) - targets).sum(1) for t in _TEMPERATURES)
    guessing = max(float(targets.var(0).sum()), 1 / len(targets))
    return np.asarray(1 - min(errors, key=np.sum) / guessing)
