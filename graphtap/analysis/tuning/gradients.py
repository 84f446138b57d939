"""Ranks blocks by what one pass of gradients says, without training."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import numpy as np

from graphtap.analysis.tuning.frozen_activations import FrozenActivations
from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.loss_function import LossFunction
from graphtap.analysis.tuning.results import Candidate
from graphtap.analysis.tuning.task import Task
from graphtap.errors import InputError
from graphtap.graph.facts import Array

METHODS = ("rgn", "snr", "fisher")


def rank_by_gradients(
    adapted: AdaptedModel,
    task: Task,
    blocks: Mapping[str, Sequence[str]],
    by: str,
    deadline: float,
    seed: int,
) -> tuple[list[Candidate], int]:
    """The candidates, best first, and the number of samples behind them."""
    names = list(dict.fromkeys([*(n for own in blocks.values() for n in own), *adapted.fresh]))
    loss_function = LossFunction(adapted, task, names, FrozenActivations(adapted, task, []))
    weights, count = loss_function.start(), 0
    sums = {name: np.zeros(weight.shape) for name, weight in weights.items()}
    squares = {name: np.zeros(weight.shape) for name, weight in weights.items() if by != "rgn"}
    groups = task.groups(task.stratified_order(task.rows, np.random.default_rng(seed)))
    # A weight's gradient is a sum over its batch, so a sample's own takes a run to itself.
    groups = groups if by == "rgn" else [row[None] for group in groups for row in group]
    for samples in task.read(groups):
        for name, grad in loss_function.gradient(samples, weights).grads.items():
            sums[name] += len(samples) * grad
            if name in squares:
                squares[name] += np.square(grad, dtype=np.float64)
        count += len(samples)
        task.report(f"gradients of {count:,}/{len(task.rows):,} samples", count / len(task.rows))
        if time.monotonic() > deadline and 1 < count < len(task.rows):
            task.note(f"The time budget ran out after {count:,} of {len(task.rows):,} samples.")
            break

    def flat(arrays: Mapping[str, Array], block: str) -> Array:
        return np.concatenate([arrays[name].ravel() for name in blocks[block]], dtype=np.float64)

    def score(block: str) -> float:
        mean = flat(sums, block) / max(count, 1)
        if by == "rgn":
            return float(np.linalg.norm(mean) / (np.linalg.norm(flat(weights, block)) or 1))
        square = flat(squares, block) / max(count, 1)
        if by == "fisher":
            return float(square.sum())
        return float(np.mean(mean**2 / np.maximum(square - mean**2, 1e-12 * square + 1e-300)))

    items = [
        Candidate(block, score(block), position, parameters=sum(weights[n].size for n in own))
        for position, (block, own) in enumerate(blocks.items())
    ]
    if not count or not all(np.isfinite(item.score or 0) for item in items):
        raise InputError("no finite gradient was found. Check the samples, and the preprocessing.")
    task.note("One pass of gradients often picks the wrong block. Trials, the default, test them.")
    return sorted(items, key=lambda item: -(item.score or 0)), count
