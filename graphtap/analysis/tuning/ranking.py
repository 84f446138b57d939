"""`gt.rank`: checks the arguments, and hands over to the chosen method."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphtap.analysis.tuning import features, gradients, head_replacement, trials
from graphtap.analysis.tuning.candidates import TrainableWeights
from graphtap.analysis.tuning.results import Candidate, Ranking
from graphtap.analysis.tuning.task import Progress, Task, number, whole_number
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
    head: str = "auto",
    scores: str | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Ranking:
    """Rank layers, the best first: to take `features` from, or to `finetune`.

    `candidates` are layer paths or patterns. Features are scored `by` logme, zlogme, hscore or
    probe, and blocks by trials, rgn, snr or fisher. `budget` is in seconds. The others are as in
    `finetune`.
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
    opened, task = open_task(
        model, data, loss, skip_bad, progress, head if purpose == "finetune" else "new"
    )
    count = len(task.rows)
    if purpose == "features":
        items, count = features.rank_features(opened, task, candidates, by, deadline, seed)
    elif by == "trials":
        items = by_trials(opened, task, task.rows, candidates, head, scores, deadline, seed)
    else:
        adapted = head_replacement.adapt(opened, task, task.rows, head, scores, seed)
        blocks, _ = _blocks(adapted, candidates)
        items, count = gradients.rank_by_gradients(adapted, task, blocks, by, deadline, seed)
    return Ranking(tuple(items), purpose, by, task.metric, count, task.outputs, tuple(task.notes))


def deadline_of(budget: float | None) -> float:
    return np.inf if budget is None else time.monotonic() + number(budget, "budget")


def open_task(
    model: Any, data: Any, loss: str | None, skip_bad: bool, progress: Progress | None, head: str
) -> tuple[Model, Task]:
    """The model, loaded for the shape of the samples, and the task of the data."""
    opened = load(model)
    task = Task(opened.source, data, loss, skip_bad, progress, head)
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
) -> list[Candidate]:
    """The blocks, best first, by short training runs on the samples `rows`."""
    parts = trials.split(task, rows, seed)
    adapted = head_replacement.adapt(model, task, parts[0], head, scores, seed)
    blocks, sizes = _blocks(adapted, candidates)
    search = trials.TrialSearch(adapted, task, blocks, parts, deadline, seed)
    search.run()
    task.note(
        f"The trials trained on {len(parts[0]):,} samples, and were judged on {len(parts[1]):,}."
    )
    return search.candidates(sizes)


def _blocks(
    adapted: head_replacement.AdaptedModel, candidates: Patterns | None
) -> tuple[Mapping[str, list[str]], dict[str, int]]:
    """The tensor names of each block's weights, in forward order, and their total size."""
    weights = TrainableWeights(adapted.source, adapted.scores)
    order = list(weights.all)
    blocks = sorted(weights.blocks(candidates).items(), key=lambda item: order.index(item[1][0]))
    return (
        {block: [weights.all[path].name for path in paths] for block, paths in blocks},
        {block: sum(weights.all[path].tensor.size for path in paths) for block, paths in blocks},
    )
