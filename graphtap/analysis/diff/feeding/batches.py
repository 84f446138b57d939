"""The batches of a comparison, which can be read more than once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.feeding.comparison_runner import Batch, ComparisonRunner
from graphtap.analysis.diff.feeding.decoder_batches import for_both
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.reader import BatchReader
from graphtap.errors import InputError, listing
from graphtap.inputs import feeds
from graphtap.inputs.sample_axis import fixed_batch_size, padded_runs
from graphtap.model import Model, load
from graphtap.support.spool import Spool

# Every tensor of a batch is held several times over.
BATCH_SIZE = 8


@dataclass
class SampleBatch:
    """The samples of one run. `inputs` is None where a recording has them, or no side runs."""

    inputs: Batch | None
    ids: list[Any] = field(default_factory=list)
    padding: BatchPadding = field(default_factory=BatchPadding)


class ComparedBatches(contextlib.ExitStack):
    """One batch or a data set, split and padded to the fixed batch of a model that has one."""

    def __init__(
        self, runner: ComparisonRunner, given: Batch | Dataset | None, skip_bad: bool = False
    ) -> None:
        super().__init__()
        self._runner, self._given = runner, given
        self._skipped: dict[Any, None] = {}
        self._reader: BatchReader | None = None
        self._spool: Spool[SampleBatch] | None = None
        a, b = runner.a, runner.b
        if not isinstance(given, Dataset):
            return
        if not isinstance(a, Model) or not isinstance(b, Model):
            raise InputError(
                "a recording holds one batch, so it cannot be compared over a data set. Give the "
                "inputs that it was made from."
            )
        fixed = fixed_batch_size(a.source) or fixed_batch_size(b.source)
        data = replace(given, batch_size=fixed or given.batch_size or BATCH_SIZE)
        self._reader = BatchReader(data, a.source, list(a.inputs), skip_bad)

    @property
    def notes(self) -> list[str]:
        skipped = [f"Skipped as unreadable: {listing(self._skipped)}."] if self._skipped else []
        return [*(self._reader.notes if self._reader else ()), *skipped]

    def __iter__(self) -> Iterator[SampleBatch]:
        if self._reader is None:
            assert not isinstance(self._given, Dataset)
            yield from self._fitted(None, self._given)
        elif self._reader.data.count is not None:
            yield from self._read(self._reader)
        elif self._spool is None:
            # A generator gives its batches once, and a DataLoader may give others the next time.
            self._spool = self.enter_context(Spool[SampleBatch]())
            for batch in self._read(self._reader):
                self._spool.append(batch)
                yield batch
        else:
            yield from self._spool

    def _read(self, reader: BatchReader) -> Iterator[SampleBatch]:
        for samples in reader.batches():
            self._skipped |= dict.fromkeys(name for name, _ in samples.skipped)
            alone = (samples.take([place]) for place in range(len(samples)))
            for part in alone if samples.apart else [samples]:
                yield from self._fitted(part.ids, part.inputs)

    def _fitted(self, ids: list[Any] | None, given: Batch | None) -> Iterator[SampleBatch]:
        runner = self._runner
        given = given and for_both(runner.a, runner.b, given)
        models = [side for side in (runner.a, runner.b) if isinstance(side, Model)]
        for index, model in enumerate(models if given is not None and len(models) == 2 else ()):
            assert given is not None
            inputs, origins = runner.assignments(index, given)[0]
            source = load(model, inputs).source
            needed = [name for name in inputs if name in model.inputs]
            fitted = feeds.fit_inputs(source, inputs, needed, any_batch=ids is not None)
            if fitted.mismatched_batch:
                size = fixed_batch_size(source) or 1
                axes = {origins[name]: axis for name, axis in fitted.mismatched_batch.items()}
                count = min(np.shape(given[name])[axis] for name, axis in axes.items())
                for rows, real in padded_runs(count, size):
                    part = {name: np.take(given[name], rows, axis) for name, axis in axes.items()}
                    own_ids = [ids[row] if ids else int(row) for row in rows[:real]]
                    yield SampleBatch(given | part, own_ids, BatchPadding(size, real))
                return
        yield SampleBatch(given, ids or [])
