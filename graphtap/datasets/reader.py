"""The batches that one model gets from a data set."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Generator, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.datasets import model_fit, prefetch
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.fingerprints import digest
from graphtap.datasets.preprocessing import Preprocessor
from graphtap.datasets.samples import Chunk, Samples
from graphtap.datasets.sources import arrays, streams
from graphtap.datasets.sources.arrays import Arrays, as_plain, check_count
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.image_files import eight_bit
from graphtap.inputs.sample_axis import fixed_batch_size, input_axis

BATCH_SIZE = 32


class BatchReader:
    """Reads a data set in batches, for the `needed` inputs of one model."""

    def __init__(
        self, data: Dataset, source: Source, needed: Sequence[str], skip_bad: bool = False
    ) -> None:
        data = model_fit.with_saved_preprocessing(data, source)
        self.prepare = Preprocessor(data.preparation, source, needed, skip_bad)
        needed = [name for name in needed if name not in data.preparation.constants]
        self.data, self._source, self._needed = data, source, needed
        # With a model's own batch size, no run is wasted on filling.
        fixed = fixed_batch_size(source) or 1
        self.batch_size = data.batch_size or (fixed if fixed > 1 else BATCH_SIZE)
        # The samples that an iterable has given so far.
        self.streamed = 0
        self._notes: list[str] = []
        self._shared: dict[str, Any] = {}
        if isinstance(data.contents, Arrays) and data.preparation.function:
            self._arrays = {
                n: a for n, a in data.contents.named.items() if n not in data.contents.aside
            }
        elif isinstance(data.contents, Arrays):
            self._arrays, self._shared = data.contents.for_model(source, needed)

    @property
    def notes(self) -> list[str]:
        """Notes on the data. They are complete only after the first batch."""
        return [*self.data.notes, *self._notes, *self.prepare.notes]

    @property
    def batch_count(self) -> int | None:
        if self.data.count is not None:
            return -(-self.data.count // self.batch_size)
        try:
            return len(self.data.contents) if isinstance(self.data.contents, Sized) else None
        except TypeError:
            # A DataLoader has a length only if its data set has.
            return None

    def batches(self, rows: Sequence[int] | Array | None = None) -> Generator[Samples, None, None]:
        """Every batch, or those of the samples `rows`, in that order. Decoding runs ahead."""
        chunks = self.chunks(rows)
        ahead = map if self.data.count is None else prefetch.in_threads
        yield from (samples for samples in ahead(self.prepare, chunks) if len(samples))

    def chunks(self, rows: Sequence[int] | Array | None = None) -> Iterator[Chunk]:
        """The same batches, not yet decoded."""
        if self.data.count is None:
            if rows is not None:
                raise InputError("an iterable can be read only in order. Give files or arrays.")
            return self._streamed()
        if rows is None:
            return map(self.chunk, range(self.batch_count or 0))
        chosen, size = np.asarray(rows, np.int64), self.batch_size
        starts = enumerate(range(0, len(chosen), size))
        return (self._chunk(index, chosen[start : start + size]) for index, start in starts)

    def chunk(self, index: int) -> Chunk:
        start = index * self.batch_size
        return self._chunk(index, np.arange(start, min(start + self.batch_size, len(self.data))))

    def fingerprint(self) -> str | None:
        """A hash of all samples, labels and ids. Files count by name here, and by content in
        chunks.
        """
        data, labels = self.data, self.data.label_source.values
        if data.count is None:
            return None
        if isinstance(data.contents, Arrays):
            items: Any = {n: arrays.blocks(a) for n, a in (self._arrays | self._shared).items()}
        elif data.preparation.kind == "images":
            items = (np.asarray(eight_bit(image)) for image in data.contents.items)
        elif data.preparation.kind == "encoded":
            cells = data.contents.items
            items = (np.asarray(eight_bit(x)) if hasattr(x, "getbands") else x for x in cells)
        else:
            items = data.contents.items
        known = labels if labels is None or isinstance(labels, list) else arrays.blocks(labels)
        return digest(items, known, data.classes, data.count, data.given_ids)

    def _chunk(self, index: int, rows: Array) -> Chunk:
        data, ids = self.data, self.data.ids
        chunk = Chunk(index, rows, [ids[row] for row in rows], None, shared=self._shared)
        if isinstance(data.contents, Arrays):
            chunk.items = {name: arrays.take(array, rows) for name, array in self._arrays.items()}
        else:
            chunk.items = [data.contents.items[row] for row in rows]
        if data.preparation.kind == "files":
            # A worker may run in another folder.
            chunk.files = chunk.items = [os.path.abspath(path) for path in chunk.items]
        if isinstance(labels := data.label_source.values, list):
            chunk.labels = [os.path.abspath(labels[row]) for row in rows]
            chunk.files = [*chunk.files, *chunk.labels]
        elif labels is not None:
            chunk.labels = arrays.take(labels, rows)
        return chunk

    def _streamed(self) -> Iterator[Chunk]:
        start = 0
        for index, item in enumerate(self.data.contents):
            given, labels, ids = streams.unpack(item, self._source, self._needed)
            given = (
                self.data.preparation.function(given) if self.data.preparation.function else given
            )
            chunk, count = self._inputs(index, given)
            chunk.rows = np.arange(start, start + count)
            if self.data.given_ids is not None:
                ids = self.data.given_ids[start : start + count]
            chunk.ids = as_plain(chunk.rows if ids is None else ids)
            check_count(len(chunk.ids), count, f"ids in batch {index}")
            if self.data.label_source.values is not None:
                labels = self._given_labels(chunk, has_ids=ids is not None)
            if labels is not None:
                labels = np.array(feeds.as_array(labels, "`labels`"), ndmin=1)
                chunk.labels = model_fit.numbered_batch(labels, self._source)
                check_count(len(chunk.labels), count, f"labels in batch {index}")
            self.streamed = start = start + count
            yield chunk

    def _given_labels(self, chunk: Chunk, has_ids: bool) -> Any:
        """The labels that `labels=` gives for a batch of an iterable: by id, or else in order."""
        values, row_of = self.data.label_source.values, self.data.label_source.row_of
        if row_of is not None and (has_ids or self._labels_name_rows):
            return [values[row_of(sample_id)] for sample_id in chunk.ids]
        if row_of is not None:
            self._notes = [
                "Warning: the batches have no ids, so the table's labels were taken in order."
            ]
        return values[chunk.rows[0] : chunk.rows[-1] + 1] if len(chunk.rows) else values[:0]

    @functools.cached_property
    def _labels_name_rows(self) -> bool:
        """Whether the ids in the table of labels are the samples' numbers."""
        values, row_of = self.data.label_source.values, self.data.label_source.row_of
        with contextlib.suppress(InputError):
            return row_of is not None and all(row_of(n) >= 0 for n in range(len(values)))
        return False

    def _inputs(self, index: int, given: Any) -> tuple[Chunk, int]:
        """One item's inputs, and the number of its samples."""
        chunk, source = Chunk(index, np.arange(0), [], {}), self._source
        if streams.is_texts(given):
            return replace(chunk, items=list(given)), len(given)
        for name, value in feeds.by_name(source, given, self._needed).items():
            # A copy, since a generator may fill the same array again.
            array = np.array(feeds.as_array(value, f"input {name!r} of batch {index}"))
            if array.ndim + 1 == facts.rank_of(source.values[name]):
                array = np.expand_dims(array, input_axis(source, name))
            shared = arrays.is_shared(source, name, array.shape)
            (chunk.shared if shared else chunk.items)[name] = array
        counts = {a.shape[input_axis(source, n) % a.ndim] for n, a in chunk.items.items()}
        if len(counts) > 1:
            raise InputError(f"the inputs of batch {index} have {listing(counts)} samples.")
        return chunk, next(iter(counts), 1)
