"""Compares the outputs over many batches, and picks the worst batch for the search for culprits."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.feeding.batch_runner import Batch, BatchRunner
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.reader import fixed_batch_size
from graphtap.errors import InputError, listing
from graphtap.inputs import feeds
from graphtap.model import Model
from graphtap.tap import Tap

# Every tensor of a batch is held three times over.
BATCH_SIZE = 8


@dataclass
class OutputErrors:
    """The errors of the outputs over all batches, and the batch with the largest error."""

    worst: Batch
    # The error over all batches, by the names of B's output and A's.
    errors: dict[tuple[str, str], float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def over_dataset(runner: BatchRunner, data: Dataset, skip_bad: bool = False) -> OutputErrors:
    """Compare the outputs of two models on every sample of a data set."""
    a, b = runner.a, runner.b
    if not isinstance(a, Model) or not isinstance(b, Model):
        raise InputError(
            "a recording holds one batch, so it cannot be compared over a data set. Give the "
            "inputs that it was made from."
        )
    fixed = fixed_batch_size(a.source) or fixed_batch_size(b.source)
    data = replace(data, batch_size=fixed or data.batch_size or BATCH_SIZE)
    reader = data.reader(a.source, list(a.inputs), skip_bad)
    skipped: list[Any] = []

    def batches() -> Iterator[tuple[list[Any], Batch]]:
        for samples in reader.batches():
            skipped.extend(name for name, _ in samples.skipped)
            alone = (samples.take([place]) for place in range(len(samples)))
            for part in alone if samples.apart else [samples]:
                yield from _fitted(runner, part.ids, part.inputs)

    found = _compare_outputs(runner, a, b, batches())
    found.notes = [*reader.notes, *found.notes]
    if skipped:
        found.notes.append(f"Skipped as unreadable: {listing(skipped)}.")
    return found


def over_batch(runner: BatchRunner, inputs: Batch) -> OutputErrors:
    """Compare the outputs on one batch, if a fixed batch size makes it take several runs."""
    a, b = runner.a, runner.b
    if not isinstance(a, Model) or not isinstance(b, Model):
        return OutputErrors(inputs)
    parts = list(_fitted(runner, None, inputs))
    return OutputErrors(parts[0][1]) if len(parts) == 1 else _compare_outputs(runner, a, b, parts)


def _fitted(
    runner: BatchRunner, ids: list[Any] | None, given: Batch
) -> Iterator[tuple[list[Any], Batch]]:
    """The batch in parts that a model with a fixed batch size can run, step by step."""
    for index, model in enumerate((runner.a, runner.b)):
        assert isinstance(model, Model)
        inputs, origins = runner.assignments(index, given)[0]
        source = model.source.fitted_to(inputs)
        in_b = [name for name in inputs if name in model.inputs]
        misfits = feeds.fit_inputs(source, inputs, in_b, any_batch=ids is not None).misfits
        if misfits:
            size = fixed_batch_size(source) or 1
            axes = {origins[name]: axis for name, axis in misfits.items()}
            count = min(np.shape(given[name])[axis] for name, axis in axes.items())
            for start in range(0, count, size):
                # The last part is filled up with samples from the start.
                rows = np.arange(start, start + size) % count
                part = {name: np.take(given[name], rows, axis) for name, axis in axes.items()}
                yield list(ids or range(count))[start : start + size], given | part
            return
    yield ids or [], given


def _compare_outputs(
    runner: BatchRunner, a: Model, b: Model, batches: Iterable[tuple[list[Any], Batch]]
) -> OutputErrors:
    taps = functools.cache(lambda model: model.tap([]))
    squares: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    worst: tuple[float, list[Any], Batch] | None = None
    count = parts = 0
    io = None
    for ids, given in batches:
        io = io or runner.match_io(given)
        in_a, in_b = (
            _outputs(taps(model), runner.assignments(index, given)[assignment][0])
            for index, (model, assignment) in enumerate(((a, 0), (b, io.assignment)))
        )
        errors = [0.0]
        for pair in io.ends:
            expected = pair.laid_out_like(in_a[pair.partner], in_b[pair.tensor])
            errors.append(measure.error(expected, in_b[pair.tensor]))
            weight = measure.finite_norm(expected) ** 2 if measure.is_float(expected) else len(ids)
            squares[pair.tensor, pair.partner][0] += errors[-1] ** 2 * (weight or 1e-300)
            squares[pair.tensor, pair.partner][1] += weight or 1e-300
        if worst is None or max(errors) > worst[0]:
            worst = max(errors), ids, given
        count, parts = count + len(ids), parts + 1
    if worst is None:
        raise InputError("the data set has no samples that can be read.")
    found = OutputErrors(
        worst[2], {key: math.sqrt(gap / size) for key, (gap, size) in squares.items()}
    )
    if parts > 1:
        found.notes.append(
            f"The outputs were compared on {count:,} samples, and the steps on the batch where "
            f"they differ most: {listing(worst[1], 3)}."
        )
    return found


def _outputs(tap: Tap, inputs: Batch) -> Any:
    return tap(inputs).outputs
