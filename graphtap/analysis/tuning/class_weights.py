"""How much each class counts in the loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphtap.analysis.tuning.arguments import number
from graphtap.analysis.tuning.task_labels import TaskLabels
from graphtap.datasets import model_fit
from graphtap.errors import InputError
from graphtap.graph.facts import Array
from graphtap.plan import IGNORED_LABEL


def class_weights(given: Any, task: TaskLabels) -> Array | None:
    """A weight for each class, from `balanced`, a list, or a dict by name or number."""
    if given is None:
        return None
    if task.is_regression:
        raise InputError("class weights are for classes, and these labels are measurements.")
    count, names = task.outputs, task.data.classes
    if isinstance(given, str) and given == "balanced":
        return _balanced(task)
    if isinstance(given, Mapping):
        known = model_fit.numbers_of([str(key) for key in given], names)
        known = {str(n): n for n in range(count)} | known
        if odd := [key for key in given if str(key) not in known]:
            raise model_fit.lacking("the data", odd, names or range(count))
        given = {known[str(key)]: weight for key, weight in given.items()}
        given = [given.get(n, 1) for n in range(count)]
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != count:
        raise InputError(
            f"class_weights is `balanced`, a dict by class, or a list of {count}, not "
            f"{given!r:.60}."
        )
    weights = given.tolist() if hasattr(given, "tolist") else given
    return np.array([number(weight, "a class's weight") for weight in weights])


def _balanced(task: TaskLabels) -> Array:
    """Weights that give each class the same total, or its positives that of its negatives."""
    if task.multi or task.soft:
        counts = task.targets(task.rows, task.outputs).sum(0)
    elif task.masks:
        counts = np.array([task.pixel_counts.get(n, 0) for n in range(task.outputs)])
    else:
        labels = task.labels[task.rows]
        counts = np.bincount(labels[labels != IGNORED_LABEL], minlength=task.outputs)
    others = len(task.rows) - counts if task.multi else counts[counts > 0].mean()
    return np.asarray(np.where((counts > 0) & (others > 0), others / np.maximum(counts, 1e-9), 1))
