"""Ranks blocks by short trials: each is really trained, and judged on held-out samples.

A trial is the start of the run that `finetune` would make: the same optimiser and rate, judged
with the average of its recent weights. So what it reaches says what that run will reach.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphtap.analysis.tuning.features import is_tied
from graphtap.analysis.tuning.frozen_activations import FrozenActivations
from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.learning_rates import usual_size
from graphtap.analysis.tuning.loss_function import Arrays, LossFunction
from graphtap.analysis.tuning.optimisers import AdamW, update_average
from graphtap.analysis.tuning.results import Candidate
from graphtap.analysis.tuning.task import Task
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.runs import metrics

# Learning rates, as shares of the size of a block's weights. The search starts at `_FIRST_RATE`.
_RATES, _FIRST_RATE = (0.0005, 0.002, 0.008, 0.03, 0.12), 2
_FIRST_STEPS = 8
# A rate is borne if those steps leave it no more than this many standard errors behind.
_BEARABLE = 3
# How far each later round trains, and how many candidates at most go into it.
_ROUNDS = ((16, 16), (32, 4), (64, 2))
_HELD_OUT, _MOST_HELD_OUT = 1 / 3, 256
# Several blocks must lead a single one by this many standard errors, since they cost more.
_LEAD_OF_SEVERAL = 0.5
_RESAMPLES = 200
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

    @property
    def score(self) -> float:
        return float(self.skill.mean())


class _Trial:
    """One candidate at the rate `_RATES[level]`."""

    def __init__(
        self, loss_function: LossFunction, level: int, batches: Iterator[Samples], damped: bool
    ) -> None:
        self.loss_function, self.level, self.batches, self.steps = loss_function, level, batches, 0
        self.lr = float(f"{_RATES[level] * usual_size(loss_function.body()):.0e}")
        self.weights, self.average = loss_function.start(damped), loss_function.start(damped)
        self._optimiser = AdamW(self.lr)
        self._optimiser.rates = loss_function.head_rates(self.lr)

    def step(self) -> None:
        self.steps += 1
        batch_loss = self.loss_function.gradient(next(self.batches), self.weights)
        with np.errstate(all="ignore"):
            self._optimiser.step(self.weights, batch_loss.sums, batch_loss.count)
            update_average(self.average, self.weights, self.steps)


def split(task: Task, rows: Array, seed: int) -> tuple[Array, Array]:
    """The samples to train on, and those to judge on: the user's own, if there are any."""
    rng = np.random.default_rng(seed)
    if task.validation_rows.size:
        return rows, np.sort(task.stratified_order(task.validation_rows, rng)[:_MOST_HELD_OUT])
    return task.split(rows, min(_HELD_OUT, _MOST_HELD_OUT / len(rows)), rng)


class TrialSearch:
    """Trains each block for a few steps, and the better ones for longer.

    `blocks` has the tensor names of each candidate's weights, in forward order. `onward` gives the
    name and the weights of everything from a block on, if such candidates are wanted.
    """

    def __init__(
        self,
        adapted: AdaptedModel,
        task: Task,
        blocks: Mapping[str, Sequence[str]],
        rows: tuple[Array, Array],
        deadline: float,
        seed: int,
        onward: Callable[[str], tuple[str, Sequence[str]]] | None = None,
    ) -> None:
        self._adapted, self._task, self._deadline, self._seed = adapted, task, deadline, seed
        self._singles, self._onward = list(blocks), onward
        self._weights = {name: list(own) for name, own in blocks.items()}
        self._frozen = FrozenActivations(adapted, task, map(self._with_head, blocks))
        self._loss_functions = {name: self._loss_function(name) for name in blocks}
        # Each candidate's trial at the rate that it bears, and the results that this has had.
        self._tried: dict[str, _Trial] = {}
        self._results: dict[str, list[_TrialScore]] = {}
        self._compared = self._cut_short = False
        size = sum(weight.tensor.nbytes for weight in adapted.source.outline.parameters.values())
        self._releases_sessions = size * len(blocks) > _MOST_SESSION_BYTES
        self._train, held_out = rows
        self._held_out = list(task.read(task.groups(held_out)))
        if not self._held_out:
            raise InputError(f"no sample can be read. {next(iter(task.skipped.values()))}")
        last = self._loss_functions[self._singles[-1]]
        self._start = self._evaluate(last, last.start())
        if not np.isfinite(self._start.score):
            raise InputError(
                "the model gives NaN or infinity before any training. Check the samples, and the "
                "preprocessing."
            )

    def _with_head(self, name: str) -> list[str]:
        return list(dict.fromkeys([*self._weights[name], *self._adapted.fresh]))

    def _loss_function(self, name: str) -> LossFunction:
        return LossFunction(self._adapted, self._task, self._with_head(name), self._frozen)

    def _best(self, name: str) -> _TrialScore:
        """A candidate's best result. Training keeps the start if it finds nothing better."""
        return max([self._start, *self._results[name]], key=lambda result: result.score)

    def _latest(self, name: str) -> _TrialScore:
        return self._results[name][-1]

    def _by_score(self, names: Sequence[str], result: Callable[[str], _TrialScore]) -> list[str]:
        """The best first. Of equals, the one with fewer blocks, and then the later one."""
        singles = [result(name) for name in names if name in self._singles]

        def key(name: str) -> tuple[float, int]:
            own = result(name)
            if name in self._singles:
                return -own.score, -self._singles.index(name)
            rival = max(singles, key=lambda other: other.score, default=own)
            error = np.nan_to_num(metrics.standard_error(own.skill - rival.skill))
            return -own.score + _LEAD_OF_SEVERAL * error, 1

        with np.errstate(invalid="ignore"):
            return sorted(names, key=key)

    def run(self) -> None:
        try:
            self._rounds()
        except _OutOfTime:
            self._cut_short = True
            reached = max((trial.steps for trial in self._tried.values()), default=0)
            untried = [name for name in self._singles if name not in self._results]
            self._task.note(
                f"The time budget ran out, so the trials are short: {reached} steps at most."
                + (f" Not tried: {listing(untried)}." if untried else "")
            )

    def _rounds(self) -> None:
        # The cheap late blocks go first, so that a short budget tries the most.
        self._find_rates(dict.fromkeys(reversed(self._singles), _FIRST_RATE))
        alive = list(self._singles)
        for steps, most in _ROUNDS:
            if steps > _ROUNDS[0][0]:
                # Blocks that learn slowly have had enough steps by now to be compared.
                alive = self._by_score(alive, self._latest)[:most]
                top = self._latest(alive[0]).skill
                alive[2:] = [n for n in alive[2:] if is_tied(self._latest(n).skill, top, 3)]
            elif len(alive) > most:
                alive = self._by_score(alive, self._latest)[:most]
            self._advance_all(alive, steps)
            if steps == _ROUNDS[0][0]:
                alive += self._try_onward(self._by_score(alive, self._latest), steps)
            else:
                self._compared = True
            for name in self._tried.keys() - alive:
                self._loss_functions[name].release()

    def _advance_all(self, names: Sequence[str], steps: int) -> None:
        results = {}
        for done, name in enumerate(names):
            self._task.report(f"training {name} for {steps} steps", done / len(names))
            results[name] = self._advance(self._tried[name], steps)
        # A round that the budget cuts short would favour those who went first.
        for name, result in results.items():
            self._results[name].append(result)

    def _try_onward(self, ranked: Sequence[str], steps: int) -> list[str]:
        """Try everything from the best block on, and give the name of that candidate."""
        if self._onward is None:
            return []
        # The last block has nothing after it, nor has the one before a new head.
        for first in ranked:
            name, weights = self._onward(first)
            if set(weights) - set(self._with_head(first)):
                break
        else:
            return []
        self._weights[name] = list(weights)
        self._frozen.add_like(self._with_head(name), self._with_head(first))
        self._loss_functions[name] = self._loss_function(name)
        # The moves of several blocks add up.
        self._find_rates({name: max(self._tried[first].level - 1, 0)})
        self._advance_all([name], steps)
        return [name]

    def _find_rates(self, firsts: Mapping[str, int]) -> None:
        """Give each candidate the highest rate that it bears. All get one before any gets two.

        The rate that is best after a few steps is too low for a whole run: a higher one first
        loses some of what the model knew, and then learns more.
        """
        trials: dict[str, dict[int, tuple[_Trial, _TrialScore]]] = {name: {} for name in firsts}
        pending = dict(firsts)
        while pending:
            for done, (name, level) in enumerate(list(pending.items())):
                self._task.report(f"finding a rate for {name}", done / len(firsts))
                trial, own = (
                    _Trial(
                        self._loss_functions[name],
                        level,
                        self._batches(),
                        self._adapted.can_calibrate,
                    ),
                    trials[name],
                )
                own[level] = trial, self._advance(trial, _FIRST_STEPS)
                best = max([self._start, *(r for _, r in own.values())], key=lambda r: r.score)
                # Where a rate has clearly helped already, a higher one has to keep up with it.
                errors = _BEARABLE if is_tied(self._start.skill, best.skill, 2) else 1
                borne = [n for n, (_, r) in own.items() if is_tied(r.skill, best.skill, errors)]
                self._tried[name], result = own[max(borne, default=min(own))]
                self._results[name] = [result]
                following = max(borne) + 1 if borne else min(own) - 1
                if following in own or not 0 <= following < len(_RATES):
                    del pending[name], trials[name]
                else:
                    pending[name] = following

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
            yield from (self._task.augmented(s, rng) for s in itertools.chain([first], batches))

    def _advance(self, trial: _Trial, steps: int) -> _TrialScore:
        while trial.steps < steps:
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            trial.step()
        result = self._evaluate(trial.loss_function, trial.average)
        if self._releases_sessions:
            trial.loss_function.release()
        return result

    def _evaluate(self, loss_function: LossFunction, weights: Arrays) -> _TrialScore:
        task, sample_metrics, logits = self._task, [], []
        plain = task.is_regression or task.dense
        for samples in self._held_out:
            batch_loss = loss_function.evaluate(samples, weights)
            sample_metrics.append(
                np.where(np.isfinite(batch_loss.losses), batch_loss.sample_metrics, -np.inf)
            )
            if not plain:
                logits.append(
                    loss_function.predictions(batch_loss.scores).reshape(len(samples), -1)
                )
        shown = np.concatenate(sample_metrics)
        if plain or not np.isfinite(shown).all():
            return _TrialScore(shown, shown)
        rows, z = np.concatenate([s.rows for s in self._held_out]), np.concatenate(logits)
        # Accuracy on a hundred samples is too coarse to rank by, and the loss mostly tells which
        # trial is overconfident.
        skill = metrics.brier_skill(z, task.targets(rows, z.shape[1]), exclusive=not task.multi)
        return _TrialScore(skill, shown)

    def _expected(self, names: Sequence[str]) -> float:
        """What the best result of these candidates would reach on other samples."""
        results = [self._start, *(r for name in names for r in self._results[name])]
        results = [result for result in results if np.isfinite(result.score)]
        skills, shown = np.array([[r.skill, r.sample_metrics] for r in results]).swapaxes(0, 1)
        return metrics.mean_of_chosen(skills, shown, _RESAMPLES, np.random.default_rng(self._seed))

    def candidates(self) -> tuple[list[Candidate], bool]:
        """The candidates, best first and untried last, and whether the trials could tell."""
        ranked, task = self._by_score(list(self._results), self._best), self._task
        held = {w.name: w.tensor.size for w in self._adapted.source.outline.parameters.values()}
        items = []
        for name in (*ranked, *(n for n in reversed(self._singles) if n not in self._results)):
            position, size = (
                list(self._weights).index(name),
                sum(map(held.__getitem__, self._weights[name])),
            )
            if name not in self._results:
                items.append(Candidate(name, None, position, parameters=size, steps=0))
                continue
            best, trial = self._best(name), self._tried[name]
            items.append(
                Candidate(
                    name,
                    best.score,
                    position,
                    self._expected(ranked if name == ranked[0] else [name]),
                    task.standard_error(best.sample_metrics),
                    is_tied(best.skill, self._best(ranked[0]).skill, 2),
                    parameters=size,
                    lr=trial.lr,
                    steps=trial.steps,
                )
            )
        helps = bool(ranked) and not is_tied(self._start.skill, self._best(ranked[0]).skill, 2)
        if ranked and not helps:
            task.note("No trial did clearly better than the model as it is, with any new head.")
        # Candidates that tie still agree if they all hold one block.
        tied = [set(self._weights[item.layer]) for item in items if item.tied]
        agree = len(tied) == 1 or (bool(tied) and bool(set.intersection(*tied)))
        return items, helps and agree and (self._compared or not self._cut_short)
