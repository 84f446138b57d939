"""The share of the error in the outputs that each culprit is the cause of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import Run
from graphtap.analysis.diff.local_errors.replay import Lesson
from graphtap.analysis.diff.pairing.distances import Link
from graphtap.errors import GraphtapError
from graphtap.graph.facts import Array

# Without a gradient, each culprit costs a run.
_MOST_RUNS = 48


def effects(
    lesson: Lesson, tensors: Sequence[str], ends: Sequence[Link]
) -> tuple[list[float], str]:
    """Shares that sum to 1, or zeros if the outputs agree, and the method that gave them."""
    errors = [
        measure.error(lesson.target(end.tensor), lesson.pupil.values[end.tensor]) for end in ends
    ]
    if ends and not any(errors):
        return [0.0] * len(tensors), "gradient"
    if len(tensors) < 2:
        return [1.0] * len(tensors), "gradient"
    local = [lesson.error(name) for name in tensors]
    if math.inf not in local and math.inf not in errors:
        for method, weigh in (("gradient", _by_gradient), ("rerun", _by_reruns)):
            sizes = weigh(lesson, tensors, ends)
            if 0 < sum(sizes) < math.inf:
                return _shares(sizes), method
    return _shares([min(error, 1e3) for error in local]), "local error"


def _shares(sizes: Sequence[float]) -> list[float]:
    return [size / sum(sizes) for size in sizes]


def _gap(lesson: Lesson, tensor: str, value: Any) -> Array:
    return measure.difference(lesson.target(tensor), value)


def _by_gradient(lesson: Lesson, tensors: Sequence[str], ends: Sequence[Link]) -> list[float]:
    """To first order the output error is the sum of the local errors, each times its Jacobian.

    One backward pass from that error projects every term on the whole.
    """
    pupil, teacher = lesson.pupil, lesson.teacher
    misses = {}
    for end in ends:
        if measure.is_float(own := pupil.values[end.tensor]) and own.size:
            gap = _gap(lesson, end.tensor, own)
            # Outputs count alike, whatever their scales. The gradient must fit float16 too.
            misses[end.tensor] = gap / (measure.norm(lesson.target(end.tensor)) or 1) ** 2
    peak = max((float(np.abs(gap).max()) for gap in misses.values()), default=0.0)
    if not 0 < peak < math.inf:
        return []
    misses = {name: gap / peak for name, gap in misses.items()}
    gaps = {name: _gap(lesson, name, lesson.values[name]) for name in tensors}
    # The teacher is the side that is not quantised, as a rule. But it has one gradient for a
    # tensor, where the pupil may round that tensor for only some of its readers.
    forks = any(pupil.flow.out_degree(pupil.copies[n]) > 1 for n in tensors if n in pupil.copies)
    for side in (pupil, teacher) if forks else (teacher, pupil):
        if isinstance(side, Run):
            try:
                return _weighted(lesson, side, misses, gaps)
            except GraphtapError:
                continue
    return []


def _weighted(
    lesson: Lesson, side: Run, misses: dict[str, Array], gaps: dict[str, Array]
) -> list[float]:
    def there(name: str, array: Array) -> tuple[str, Array]:
        link = lesson.links[name]
        return (name, array) if side is lesson.pupil else (link.partner, link.send(array, side))

    cotangents = dict(there(*item) for item in misses.items())
    errors = [there(*item) for item in gaps.items()]
    tap = side.subject.model.tap([name for name, _ in errors], grad=cotangents, outputs=False)
    grads = tap({name: side.feeds[name] for name in tap.inputs if name in side.feeds}).grads
    if any(name not in grads for name, _ in errors):
        return []
    return [abs(float(np.vdot(measure.wide(grads[name]), gap))) for name, gap in errors]


def _by_reruns(lesson: Lesson, tensors: Sequence[str], ends: Sequence[Link]) -> list[float]:
    """Put each local error into a run that has no other, and see how far the outputs move."""
    teacher = lesson.teacher
    if (
        not isinstance(teacher, Run)
        or not teacher.replayable
        or len(tensors) > _MOST_RUNS
        or not ends
    ):
        return []
    sizes = []
    for name in tensors:
        link = lesson.links[name]
        own = link.send(lesson.values[name], teacher)
        try:
            moved = teacher.replay([end.partner for end in ends], {link.partner: own})
        except GraphtapError:
            return []
        moved[link.partner] = own
        gaps = (measure.error(teacher.values[end.partner], moved[end.partner]) for end in ends)
        sizes.append(sum(gap**2 for gap in gaps))
    return sizes
