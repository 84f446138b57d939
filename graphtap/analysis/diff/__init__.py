"""Compares two models, or recordings of them, and names the steps where they part."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from graphtap.analysis.diff import verdict
from graphtap.analysis.diff.activations.base import Recording, Side
from graphtap.analysis.diff.activations.model_run import Run
from graphtap.analysis.diff.culprits import from_recordings
from graphtap.analysis.diff.culprits.from_replay import Blame
from graphtap.analysis.diff.feeding import batch_runner, output_errors
from graphtap.analysis.diff.local_errors.replay import Lesson
from graphtap.analysis.diff.pairing import io_pairs, name_map
from graphtap.analysis.diff.pairing.alignment import Aligner
from graphtap.analysis.diff.pairing.distances import Likeness, Link
from graphtap.analysis.diff.result import Culprit, Diff, Pair
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.errors import InputError, ModelError

__all__ = ["Culprit", "Diff", "Pair", "diff"]


def diff(
    a: Any,
    b: Any,
    inputs: Any = None,
    *,
    map: Any = None,
    fused: bool = False,
    tolerance: float | None = None,
) -> Diff:
    """Compare `b` with the reference `a`.

    Each is a model or anything that `load` takes, or a recording: a `Result`, a dict of arrays, or
    an `.npz` or `.safetensors` file. `inputs` is one batch or a data set; by default it is what a
    recording holds, or made up. `map` prescribes pairs, as B's name for each name of A. `fused`
    takes B as ONNX Runtime rewrites it. With a `tolerance`, the outputs alone decide on a match.
    """
    return compare(a, b, inputs, map, fused, tolerance)


def compare(
    a: Any,
    b: Any,
    inputs: Any,
    names: Any,
    fused: bool,
    tolerance: float | None,
    dims: Mapping[str, int] | None = None,
    skip_bad: bool = False,
) -> Diff:
    """`diff`, with two options of the command: sizes of made-up inputs, and `--skip-bad`."""
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"the tolerance is a relative error, such as 0.01, not {tolerance!r:.40}.")
    names = name_map.read(names)
    data = dataset(inputs) if _is_data(inputs) else None
    example = inputs if data is None else None
    a, b = batch_runner.open_side(a, "A", example), batch_runner.open_side(b, "B", example)
    stage = batch_runner.Stage(a, batch_runner.fused(b) if fused else b, names)
    recorded = [isinstance(side, Recording) for side in (a, b)]
    survey = None
    if data is not None:
        survey = output_errors.of_dataset(stage, data, skip_bad)
    elif not all(recorded) and inputs is not None:
        survey = output_errors.of_batch(stage, batch_runner.named(a, b, inputs))
    elif not any(recorded):
        survey = output_errors.of_batch(stage, stage.made_up(dims or {}))
    sides = stage.sides(survey.worst if survey else None)
    found = Diff(sides[0].name, sides[1].name)
    _examine(found, *sides, name_map.resolve(names, *sides))
    if survey is not None:
        found.outputs = [
            replace(
                pair, total_error=survey.errors.get((pair.tensor, pair.reference), pair.total_error)
            )
            for pair in found.outputs
        ]
    verdict.give(found, *sides, tolerance)
    notes = [*(survey.notes if survey else ()), *stage.notes, *sides[0].notes, *sides[1].notes]
    found.notes = list(dict.fromkeys(found.notes + notes))
    return found


def _is_data(inputs: Any) -> bool:
    """Arrays are one batch. Files, texts and iterables of batches are a data set."""
    if isinstance(inputs, list | tuple):
        return bool(inputs) and all(isinstance(item, str | os.PathLike) for item in inputs)
    single = hasattr(inputs, "shape") or hasattr(inputs, "keys")
    return isinstance(inputs, Dataset | os.PathLike | Iterable) and not single


def _examine(found: Diff, a: Side, b: Side, prescribed: list[tuple[str, str]]) -> None:
    runs = [side for side in (b, a) if isinstance(side, Run)]
    # Where both run on another engine, B's lowering stands in for it.
    for pupil in [run for run in runs if run.replayable][:1] or runs[:1]:
        teacher = a if pupil is b else b
        pairs = prescribed if pupil is b else [pair[::-1] for pair in prescribed]
        likeness = Likeness(teacher, pupil, pupil.values)
        fixed, ends = _fixed(likeness, pairs)
        lesson = Lesson(teacher, pupil, fixed, likeness)
        try:
            lesson.settle()
        except ModelError as error:
            found.notes.append(
                f"The steps cannot be run alone, so there are no local errors: {error}"
            )
            break
        Blame(lesson, a, b).fill(found, ends)
        return
    likeness = Likeness(a, b, b.values)
    fixed, ends = _fixed(likeness, prescribed)
    from_recordings.fill(found, likeness, Aligner(a, b).align(likeness, fixed, b.ignored), ends)


def _fixed(likeness: Likeness, pairs: list[tuple[str, str]]) -> tuple[list[Link], list[Link]]:
    """The links that alignment may not change, and those of them that are between outputs."""
    mapped = {tensor: likeness.between(tensor, partner) for partner, tensor in pairs}
    ends = io_pairs.output_links(likeness, mapped)
    return [*io_pairs.input_links(likeness), *ends, *mapped.values()], ends
