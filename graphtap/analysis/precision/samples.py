"""Splits a data set into batches to calibrate on, and batches that are held out to measure on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.reader import BatchReader
from graphtap.datasets.samples import Samples
from graphtap.engines import Runtime
from graphtap.errors import InputError, listing
from graphtap.graph.shapes.footprint import sizes_of
from graphtap.inputs import feeds
from graphtap.inputs.sample_axis import fixed_batch_size, padded_runs
from graphtap.inputs.synthetic import dry_run
from graphtap.model import Model, load
from graphtap.support.spool import Spool
from graphtap.tap import Tap

FEWEST_SAMPLES = 6
# More samples than this hardly move a range or a measured error.
_MOST_SAMPLES = 384
_LARGEST_BATCH = 8
# The bytes of all tensors of a batch. Scoring holds them, and their gradients.
_BATCH_MEMORY = 400 * 10**6
# Every third batch is held out, and a standard error needs several.
_EVERY, _FEWEST_BATCHES = 3, 12


def feeds_for(tap: Tap, batch: SampleBatch) -> dict[str, Any]:
    assert batch.inputs is not None
    return {name: batch.inputs[name] for name in tap.inputs}


class SampleSplit(contextlib.ExitStack):
    """The decoded batches, on disk. `model` is the model as it is for their shapes."""

    def __init__(self, model: Model, data: Dataset, skip_bad: bool) -> None:
        super().__init__()
        self.model, self.notes = model, list[str]()
        self.calibration, self.held_out = (self.enter_context(Spool[SampleBatch]()) for _ in "ab")
        self.calibration_count = self.held_out_count = 0
        # The size of each dynamic dimension, for the first sample alone.
        self.sizes: dict[str, int] = {}
        # That sample as a batch, for timing.
        self.smallest: SampleBatch
        # How many of the calibration samples the ranges were taken from.
        self.calibrated_count = 0
        try:
            self._read(data, skip_bad)
        except BaseException:
            self.close()
            raise

    def _read(self, data: Dataset, skip_bad: bool) -> None:
        source, count = self.model.source, data.count
        chunked = replace(data, batch_size=data.batch_size or fixed_batch_size(source))
        if (chunked.batch_size or 1) == 1 and data.batch_size is None:
            chunked = replace(data, batch_size=_LARGEST_BATCH)
        reader = BatchReader(chunked, source, list(self.model.inputs), skip_bad)
        # Data is often sorted by class.
        rows = (
            None if count is None else np.random.default_rng(0).permutation(count)[:_MOST_SAMPLES]
        )
        with contextlib.closing(reader.batches(rows)) as batches:
            for index, part in enumerate(self._parts(batches, data)):
                is_held_out = index % _EVERY == 0
                (self.held_out if is_held_out else self.calibration).append(part)
                self.held_out_count += len(part.ids) * is_held_out
                self.calibration_count += len(part.ids) * (not is_held_out)
                if self.count >= _MOST_SAMPLES:
                    self.notes.append(f"{self.count} samples are enough, so no more were read.")
                    break
        self.notes += reader.notes
        if self.count < FEWEST_SAMPLES:
            raise InputError(
                f"the data has too few samples: {self.count}. Calibrating and measuring take at "
                f"least {FEWEST_SAMPLES}, and about 100 give a figure to rely on."
            )

    @property
    def reference_runtime(self) -> Runtime:
        """Where the float32 model runs. Only CUDA is known to be as right as the CPU."""
        runtime = self.model.runtime
        return runtime if runtime.device_type == "cuda" else runtime.on_cpu()

    @property
    def count(self) -> int:
        return self.calibration_count + self.held_out_count

    def _parts(self, batches: Iterator[Samples], data: Dataset) -> Iterator[SampleBatch]:
        most, skipped = 0, list[object]()
        for samples in batches:
            skipped += [name for name, _ in samples.skipped]
            most = most or self._fit_model(samples, data)
            places = iter(range(len(samples)))
            while chosen := list(itertools.islice(places, self._size(samples, data, most))):
                yield self._padded(samples, chosen)
        if skipped:
            self.notes.append(f"Skipped as unreadable: {listing(skipped)}.")

    def _fit_model(self, samples: Samples, data: Dataset) -> int:
        """Fit the model to the first sample, and return how many samples a batch may have."""
        inputs = samples.take([0]).inputs
        self.model = load(self.model, inputs)
        source = self.model.source
        self.sizes = sizes_of(source.standard.graph, inputs)
        self.smallest = self._padded(samples, [0])
        fitting = _BATCH_MEMORY // max(dry_run(source, self.sizes).memory(), 1)
        return fixed_batch_size(source) or data.batch_size or min(max(fitting, 1), _LARGEST_BATCH)

    def _size(self, samples: Samples, data: Dataset, most: int) -> int:
        """The samples of the next batch. An iterable's first batches are small, as it may end."""
        known = self.count if data.count is None else data.count
        return 1 if samples.apart else max(min(most, known // _FEWEST_BATCHES), 1)

    def _padded(self, samples: Samples, places: list[int]) -> SampleBatch:
        source = self.model.source
        size = (samples.axes and fixed_batch_size(source)) or len(places)
        [(rows, real)] = padded_runs(len(places), size)
        part = samples.take([places[row] for row in rows])
        arrays = feeds.fit_inputs(source, part.inputs, list(self.model.inputs)).arrays
        return SampleBatch(arrays, part.ids[:real], BatchPadding(size, real))
