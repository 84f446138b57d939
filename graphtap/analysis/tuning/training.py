"""`gt.finetune`: checks the arguments, chooses the weights and rates, and starts the trainer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.tuning import head_replacement
from graphtap.analysis.tuning.candidates import TrainableWeights
from graphtap.analysis.tuning.describing import described
from graphtap.analysis.tuning.loss_function import FrozenActivations, LossFunction
from graphtap.analysis.tuning.optimisers import OPTIMISERS, AdamW
from graphtap.analysis.tuning.ranking import by_trials, deadline_of, open_task
from graphtap.analysis.tuning.results import Training, Tuned
from graphtap.analysis.tuning.task import Progress, TaskOptions, number, whole_number
from graphtap.analysis.tuning.trainer import Trainer
from graphtap.errors import InputError, listing
from graphtap.formats import saving
from graphtap.graph.layers.selection import Patterns
from graphtap.runs.batch import Callbacks
from graphtap.runs.outputs import check_outputs
from graphtap.support.memory import check_fits


def finetune(
    model: Any,
    data: Any,
    *,
    train: Patterns = "auto",
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    lr: float | Mapping[str, float] | None = None,
    optimizer: str = "adamw",
    weight_decay: float | None = None,
    momentum: float | None = None,
    validation: Any = 0.2,
    loss: str | None = None,
    class_weights: Any = None,
    augment: Patterns | None = None,
    head: str = "auto",
    scores: str | None = None,
    budget: float | None = None,
    seed: int = 0,
    callbacks: Any = (),
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Tuned:
    """Train the weights that `train` matches, and give the model of the best epoch.

    With `auto`, trials of at most `budget` seconds choose the blocks. Each new best epoch is
    written to `out`. `lr` may be a dict by pattern, in which later patterns win. `validation` is
    the share of samples to hold out, or a data set. `loss` is cross-entropy, binary-cross-entropy
    or mse, and `class_weights` is `balanced`, a list, or a dict by class. `augment` names some of
    flip, vertical-flip and crop. `head` is auto, new or keep, and `scores` the tensor that the loss
    reads. By default there are 10 `epochs`, and for a small data set up to 40, while they help.
    """
    if str(optimizer).lower() not in OPTIMISERS:
        raise InputError(f"optimizer is one of {listing(OPTIMISERS)}, not {optimizer!r:.60}.")
    kind, settings = OPTIMISERS[optimizer.lower()], {}
    if weight_decay is not None:
        settings["weight_decay"] = number(weight_decay, "weight_decay", zero=True)
    if momentum is not None:
        settings["momentum"] = number(momentum, "momentum", 1, zero=True)
    rate, by_pattern = _rates_in(lr)
    epochs = None if epochs is None else whole_number(epochs, "epochs", 1)
    seed, deadline = whole_number(seed, "seed", 0), deadline_of(budget)
    is_share = validation is None or isinstance(validation, int | float | np.number)
    share = number(validation, "validation", 1, zero=True) if is_share else 0
    user_callbacks, own = Callbacks(callbacks), None if is_share else validation
    options = TaskOptions(loss, head, own, class_weights, augment, skip_bad, progress)
    opened, task = open_task(model, data, options)
    written = [] if out is None else saving.files(opened.source, Path(out), described=True)
    written, pictures = written + user_callbacks.files, user_callbacks.picture_folders
    for each in task.data_sets:
        check_outputs(written, [opened.source], each, pictures=pictures)
    rows, held_out = task.split(task.rows, share, np.random.default_rng(seed))
    is_auto, is_guess = isinstance(train, str) and train == "auto", lr is None
    if is_auto and by_pattern:
        train = list(by_pattern)
    elif is_auto:
        (best, *_), decided = by_trials(opened, task, rows, None, head, scores, deadline, seed)
        task.note(
            f"Trials chose to train {best.layer}{'' if decided else ', by no clear margin'}."
            if best.score is not None
            else f"Warning: no trial ended within the budget, so {best.layer} is trained untried."
        )
        train, rate = best.layer, rate or (best.lr if kind is AdamW else None)
    adapted = head_replacement.adapt(opened, task, rows, head, scores, seed)
    adapted = replace(adapted, model=described(adapted, task, opened.source))
    weights = TrainableWeights(adapted.source, adapted.scores)
    paths = {*weights.find(train), *(p for p, w in weights.all.items() if w.name in adapted.fresh)}
    for note in weights.notes:
        task.note(note)
    chosen = {path: weight for path, weight in weights.all.items() if path in paths}
    # The weights, their average, the best ones, their gradients and Adam's two moments.
    size = 24 * sum(weight.tensor.size for weight in chosen.values())
    check_fits(size, f"training {len(chosen)} weights", "Train fewer layers.")
    names = [weight.name for weight in chosen.values()]
    loss_function = LossFunction(adapted, task, names, FrozenActivations(adapted, task, [names]))
    optimiser = kind(rate or (_usual_rate(loss_function) if kind is AdamW else 0.01), **settings)
    rates = _rates_by_path(by_pattern, weights, paths)
    optimiser.rates = loss_function.head_rates(optimiser.lr) if kind is AdamW else {}
    optimiser.rates = {**optimiser.rates, **{chosen[path].name: x for path, x in rates.items()}}
    record = Training(tuple(chosen), optimiser.lr, task.metric, adapted.model.classes, rates=rates)
    target = None if out is None else Path(out)
    trainer = Trainer(adapted, task, loss_function, optimiser, user_callbacks, record, target)
    return trainer.train(
        rows, held_out if is_share else task.validation_rows, epochs, seed, is_guess
    )


def _rates_in(lr: Any) -> tuple[float | None, dict[str, float]]:
    """The general rate, and those for patterns. The key None gives the general one."""
    given = lr if isinstance(lr, Mapping) else {} if lr is None else {None: lr}
    rates: dict[Any, float] = {pattern: number(rate, "lr") for pattern, rate in given.items()}
    return rates.pop(None, None), rates


def _rates_by_path(
    by_pattern: Mapping[str, float], weights: TrainableWeights, trained: set[str]
) -> dict[str, float]:
    rates: dict[str, float] = {}
    for pattern, rate in by_pattern.items():
        if not (matched := [path for path in weights.find(pattern) if path in trained]):
            raise InputError(f"{pattern!r} has a rate, and is not trained. Add it to `--train`.")
        rates |= dict.fromkeys(matched, rate)
    return rates


def _usual_rate(loss_function: LossFunction) -> float:
    """A learning rate for AdamW, from the size and number of the trained matrices.

    Adam moves each weight by about its rate, and the moves of several layers add up.
    """
    size, matrices = loss_function.scale
    return float(f"{0.02 * size / max(matrices / 2, 1) ** 0.5:.0e}")
