"""`gt.finetune`: checks the arguments, chooses the weights and rates, and starts the trainer."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.tuning import head_replacement, schedules
from graphtap.analysis.tuning.arguments import number, whole_number
from graphtap.analysis.tuning.candidates import BYTES_PER_WEIGHT, TrainableWeights, is_trained_whole
from graphtap.analysis.tuning.describing import described
from graphtap.analysis.tuning.frozen_activations import FrozenActivations
from graphtap.analysis.tuning.learning_rates import relative_rates
from graphtap.analysis.tuning.loss_function import LossFunction
from graphtap.analysis.tuning.optimisers import OPTIMISERS, AdamW
from graphtap.analysis.tuning.ranking import by_trials, deadline_of, open_task
from graphtap.analysis.tuning.results import Candidate, Training, Tuned
from graphtap.analysis.tuning.task import Progress, Task, TaskOptions
from graphtap.analysis.tuning.trainer import Trainer
from graphtap.errors import InputError, listing
from graphtap.formats import saving
from graphtap.graph.layers.parameters import Parameter
from graphtap.graph.layers.selection import Patterns
from graphtap.runs.batch import Callbacks
from graphtap.runs.outputs import check_outputs
from graphtap.support import memory

_LABEL_SMOOTHING, _SGD_RATE = 0.1, 0.01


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

    With `auto`, a model of a million weights or more is trained whole. For a smaller one, or with a
    `budget` in seconds, an `lr` or SGD, trials choose the blocks. Each new best epoch is written to
    `out`. `lr` may be a dict by pattern, in which later patterns win. `validation` is the share of
    samples to hold out, or a data set. `loss` is cross-entropy, binary-cross-entropy or mse, and
    `class_weights` is `balanced`, a list, or a dict by class. `augment` names some of flip,
    vertical-flip and crop. `head` is auto, new or keep, and `scores` the tensor that the loss
    reads. By default, the fewer samples there are, the more `epochs`.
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
    is_auto = isinstance(train, str) and train == "auto"
    is_whole = (
        is_auto and (lr, kind, budget) == (None, AdamW, None) and is_trained_whole(opened.source)
    )
    if is_auto and by_pattern:
        train = list(by_pattern)
    elif is_auto and not is_whole:
        (best, *_), decided = by_trials(opened, task, rows, None, head, scores, deadline, seed)
        task.note(_trials_note(best, decided))
        train, rate = best.layer, rate or (best.lr if kind is AdamW else None)
    adapted = head_replacement.adapt(opened, task, rows, head, scores, seed, is_whole)
    adapted = replace(adapted, model=described(adapted, task, opened.source))
    weights = TrainableWeights(adapted.source, adapted.scores)
    chosen = _chosen(weights, None if is_whole else train, adapted.fresh, task)
    names = [weight.name for weight in chosen.values()]
    smooths = is_whole and adapted.can_calibrate and not task.multi and task.class_weights is None
    frozen, smoothing = (
        FrozenActivations(adapted, task, [names]),
        _LABEL_SMOOTHING if smooths else 0,
    )
    loss_function = LossFunction(adapted, task, names, frozen, smoothing)
    if is_whole:
        schedule = schedules.decaying(epochs, len(task.groups(task.rows)), bool(held_out.size))
    else:
        schedule = schedules.constant(epochs, len(task.groups(rows)), lr is None)
    optimiser = kind(rate or _SGD_RATE, **settings)
    if isinstance(optimiser, AdamW):
        if rate is None:
            steps = schedule.epochs * len(task.groups(rows))
            optimiser.lr, optimiser.rates = relative_rates(loss_function.body(), steps)
            optimiser.normalises = lr is None
        optimiser.rates = {**optimiser.rates, **loss_function.head_rates(optimiser.lr)}
    rates = _rates_by_path(by_pattern, weights, set(chosen))
    optimiser.rates = {**optimiser.rates, **{chosen[path].name: x for path, x in rates.items()}}
    record = Training(tuple(chosen), optimiser.lr, task.metric, adapted.model.classes, rates=rates)
    target = None if out is None else Path(out)
    trainer = Trainer(adapted, task, loss_function, optimiser, user_callbacks, record, target)
    return trainer.train(rows, held_out if is_share else task.validation_rows, schedule, seed)


def _trials_note(best: Candidate, decided: bool) -> str:
    if best.score is None:
        return f"Warning: no trial ended within the budget, so {best.layer} is trained untried."
    return f"Trials chose to train {best.layer}{'' if decided else ', by no clear margin'}."


def _chosen(
    weights: TrainableWeights, train: Patterns | None, head: Collection[str], task: Task
) -> dict[str, Parameter]:
    """The weights that `train` matches, or else all but embeddings, and those of a new `head`."""
    paths = set(weights.without_embeddings() if train is None else weights.find(train))
    if train is None:
        task.note(
            f"Every layer is trained{'' if paths == set(weights.all) else ' but the embeddings'}. "
            "`graphtap rank --purpose finetune` compares single blocks."
        )
    for note in weights.notes:
        task.note(note)
    chosen = {path: w for path, w in weights.all.items() if path in paths or w.name in head}
    size = BYTES_PER_WEIGHT * sum(weight.tensor.size for weight in chosen.values())
    memory.check_fits(size, f"training {len(chosen)} weights", "Train fewer layers.")
    return chosen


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
