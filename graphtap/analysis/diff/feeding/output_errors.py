"""Compares the outputs over many batches, and picks the worst batch for the search for culprits."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.feeding.comparison_runner import Batch, ComparisonRunner
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.reader import BatchReader
from graphtap.errors import InputError, listing
from graphtap.inputs import feeds
from graphtap.inputs.sample_axis import fixed_batch_size, padded_runs
from graphtap.model import Model, load

# Every tensor of a batch is held three times over.
BATCH_SIZE = 8


@dataclass
class OutputErrors:
    """The errors of the outputs over all batches, and the batch with the largest error."""

    # It is None where a recording supplies the inputs, or no side runs.
    worst: Batch | None = None
    # The padding of the worst batch.
    padding: BatchPadding = field(default_factory=BatchPadding)
    # The error over all batches, by the names of B's output and A's.
    errors: dict[tuple[str, str], float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class _Part(NamedTuple):
    """The samples of one run."""

    ids: list[Any]
    inputs: Batch
    padding: BatchPadding


def over_dataset(runner: ComparisonRunner, data: Dataset, skip_bad: bool = False) -> OutputErrors:
    """Compare the outputs of two models on every sample of a data set."""
    a, b = runner.a, runner.b
    if not isinstance(a, Model) or not isinstance(b, Model):
        raise InputError(
            "a recording holds one batch, so it cannot be compared over a data set. Give the "
            "inputs that it was made from."
        )
    fixed = fixed_batch_size(a.source) or fixed_batch_size(b.source)
    data = replace(data, batch_size=fixed or data.batch_size or BATCH_SIZE)
    reader = BatchReader(data, a.source, list(a.inputs), skip_bad)
    skipped: list[Any] = []

    def batches() -> Iterator[_Part]:
        for samples in reader.batches():
            skipped.extend(name for name, _ in samples.skipped)
            alone = (samples.take([place]) for place in range(len(samples)))
            for part in alone if samples.apart else [samples]:
                yield from _parts(runner, part.ids, part.inputs)

    found = _compare_outputs(runner, a, b, batches())
    found.notes = [*reader.notes, *found.notes]
    if skipped:
        found.notes.append(f"Skipped as unreadable: {listing(skipped)}.")
    return found


def over_batch(runner: ComparisonRunner, inputs: Batch) -> OutputErrors:
    """Compare the outputs on one batch, if a fixed batch size makes it take several runs."""
    a, b = runner.a, runner.b
    if not isinstance(a, Model) or not isinstance(b, Model):
        return OutputErrors(inputs)
    parts = list(_parts(runner, None, inputs))
    return (
        OutputErrors(parts[0].inputs) if len(parts) == 1 else _compare_outputs(runner, a, b, parts)
    )


def _parts(runner: ComparisonRunner, ids: list[Any] | None, given: Batch) -> Iterator[_Part]:
    """The batch, split and padded to the fixed batch size of a model, if either has one."""
    for index, model in enumerate((runner.a, runner.b)):
        assert isinstance(model, Model)
        inputs, origins = runner.assignments(index, given)[0]
        source = load(model, inputs).source
        needed = [name for name in inputs if name in model.inputs]
        mismatched_batch = feeds.fit_inputs(
            source, inputs, needed, any_batch=ids is not None
        ).mismatched_batch
        if mismatched_batch:
            size = fixed_batch_size(source) or 1
            axes = {origins[name]: axis for name, axis in mismatched_batch.items()}
            count = min(np.shape(given[name])[axis] for name, axis in axes.items())
            for rows, real in padded_runs(count, size):
                part = {name: np.take(given[name], rows, axis) for name, axis in axes.items()}
                own_ids = [ids[row] if ids else int(row) for row in rows[:real]]
                yield _Part(own_ids, given | part, BatchPadding(size, real))
            return
    yield _Part(ids or [], given, BatchPadding())


def _compare_outputs(
    runner: ComparisonRunner, a: Model, b: Model, parts: Iterable[_Part]
) -> OutputErrors:
    taps = functools.cache(lambda model: model.tap([]))
    # For each pair of outputs, the sums of squares of the differences and of A's values.
    squares: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    worst: tuple[float, _Part] | None = None
    kept_in: dict[str, None] = {}
    samples = runs = 0
    io = None
    for part in parts:
        io = io or runner.match_io(part.inputs)
        in_a = taps(a)(runner.assignments(0, part.inputs)[0][0]).outputs
        feeds_of_b = runner.assignments(1, part.inputs)[io.assignment][0]
        in_b, source = taps(b)(feeds_of_b).outputs, load(b, feeds_of_b).source
        errors = [0.0]
        for pair in io.ends:
            expected, actual = (
                part.padding.removed(source, pair.tensor, value)
                for value in (
                    pair.laid_out_like(in_a[pair.partner], in_b[pair.tensor]),
                    in_b[pair.tensor],
                )
            )
            errors.append(measure.error(expected, actual))
            is_float = measure.is_float(expected)
            weight = (measure.finite_norm(expected) ** 2 if is_float else len(part.ids)) or 1e-300
            squares[pair.tensor, pair.partner][0] += errors[-1] ** 2 * weight
            squares[pair.tensor, pair.partner][1] += weight
        if worst is None or max(errors) > worst[0]:
            worst = max(errors), part
        kept_in |= part.padding.kept_in
        samples, runs = samples + len(part.ids), runs + 1
    if worst is None:
        raise InputError("the data set has no samples that can be read.")
    part = worst[1]
    padding = replace(part.padding, kept_in=kept_in)
    totals = {key: math.sqrt(gap / size) for key, (gap, size) in squares.items()}
    note = (
        f"The outputs were compared on {samples:,} samples, and the steps on the batch where "
        f"they differ most: {listing(part.ids, 3)}."
    )
    return OutputErrors(part.inputs, padding, totals, [note] if runs > 1 else [])
