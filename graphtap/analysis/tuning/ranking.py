"""`gt.rank`: checks the arguments, and hands over to the chosen method."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphtap.analysis.tuning import features, gradients, head_replacement, trials
from graphtap.analysis.tuning.arguments import number, whole_number
from graphtap.analysis.tuning.candidates import TrainableWeights, is_trained_whole
from graphtap.analysis.tuning.results import Candidate, Ranking
from graphtap.analysis.tuning.task import Progress, Task, TaskOptions
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.graph.layers.selection import Patterns
from graphtap.model import Model, load

METHODS = {"features": features.METHODS, "finetune": ("trials", *gradients.METHODS)}


def rank(
    model: Any,
    data: Any,
    *,
    purpose: str = "features",
    candidates: Patterns | None = None,
    by: str | None = None,
    budget: float | None = None,
    loss: str | None = None,
    validation: Any = None,
    class_weights: Any = None,
    augment: Patterns | None = None,
    head: str = "auto",
    scores: str | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Ranking:
    """Rank layers, the best first: to take `features` from, or to `finetune`.

    `candidates` are layer paths or patterns. Features are scored `by` zlogme, logme, hscore or
    probe, and blocks by trials, rgn, snr or fisher. `budget` is in seconds. `validation` is a data
    set to judge the trials on. The others are as in `finetune`.
    """
    if purpose not in list(METHODS):
        raise InputError(f"purpose is one of {listing(METHODS)}, not {purpose!r:.60}.")
    by = by or METHODS[purpose][0]
    if by not in METHODS[purpose]:
        others = [f" That is for `--purpose {p}`." for p, known in METHODS.items() if by in known]
        raise InputError(
            f"the purpose {purpose!r} is scored by {listing(METHODS[purpose])}, not by {by!r:.60}."
            + "".join(others)
        )
    deadline, seed = deadline_of(budget), whole_number(seed, "seed", 0)
    if by != "trials" and (validation is not None or augment):
        raise InputError("a validation set and augmentation are for trials: `--purpose finetune`.")
    if purpose == "features" and class_weights is not None:
        raise InputError("class weights are for `--purpose finetune`.")
    own_head = head if purpose == "finetune" else "new"
    options = TaskOptions(loss, own_head, validation, class_weights, augment, skip_bad, progress)
    opened, task = open_task(model, data, options)
    count, decided = len(task.rows), False
    if purpose == "features":
        items, count = features.rank_features(opened, task, candidates, by, deadline, seed)
        decided = not any(item.tied for item in items[1:])
    elif by == "trials":
        items, decided = by_trials(
            opened, task, task.rows, candidates, head, scores, deadline, seed
        )
        if is_trained_whole(opened.source):
            task.note(
                "For a new task, `finetune --train auto` trains every layer, and often does better."
            )
    else:
        adapted = head_replacement.adapt(opened, task, task.rows, head, scores, seed)
        blocks = _blocks(TrainableWeights(adapted.source, adapted.scores), candidates)
        items, count = gradients.rank_by_gradients(adapted, task, blocks, by, deadline, seed)
    notes = tuple(task.notes)
    return Ranking(tuple(items), purpose, by, task.metric, count, task.outputs, notes, decided)


def deadline_of(budget: float | None) -> float:
    return np.inf if budget is None else time.monotonic() + number(budget, "budget")


def open_task(model: Any, data: Any, options: TaskOptions) -> tuple[Model, Task]:
    """The model, loaded for the shape of the samples, and the task of the data."""
    opened = load(model)
    task = Task(opened.source, data, options)
    return load(opened, task.first_run.inputs), task


def by_trials(
    model: Model,
    task: Task,
    rows: Array,
    candidates: Patterns | None,
    head: str,
    scores: str | None,
    deadline: float,
    seed: int,
) -> tuple[list[Candidate], bool]:
    """The blocks, best first, by short runs on the samples `rows`, and whether those could tell."""
    parts = trials.split(task, rows, seed)
    adapted = head_replacement.adapt(model, task, parts[0], head, scores, seed)
    weights = TrainableWeights(adapted.source, adapted.scores)
    blocks = _blocks(weights, candidates)

    def onward(first: str) -> tuple[str, list[str]]:
        name, paths = weights.onward(first, list(blocks)[-1])
        return name, [weights.all[path].name for path in paths]

    several = onward if candidates is None else None
    search = trials.TrialSearch(adapted, task, blocks, parts, deadline, seed, several)
    search.run()
    task.note(
        f"The trials had {len(parts[0]):,} samples to train on, and {len(parts[1]):,} to judge by."
    )
    return search.candidates()


def _blocks(weights: TrainableWeights, candidates: Patterns | None) -> Mapping[str, list[str]]:
    """The tensor names of each block's weights, in forward order."""
    order = {path: place for place, path in enumerate(weights.all)}
    blocks = sorted(weights.blocks(candidates).items(), key=lambda item: order[item[1][0]])
    return {block: [weights.all[path].name for path in paths] for block, paths in blocks}
