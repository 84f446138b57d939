"""The samples of one data set in any order, and those of an iterable anew for each epoch."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.datasets import prefetch
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.fingerprints import digest
from graphtap.datasets.reader import BatchReader
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.graph.topology import name_of
from graphtap.plan import IGNORED_LABEL
from graphtap.support.memory import check_fits


class SampleSource:
    """Reads samples by row. An iterable gives them only in order, so its first pass is kept."""

    def __init__(self, data: Dataset, source: Source, skip_bad: bool) -> None:
        self._source, self._inputs = source, list(map(name_of, source.model.graph.inputs))
        self.data, self.reader = data, BatchReader(data, source, self._inputs, skip_bad)
        self.kept: list[Samples] | None = None
        # For a DataLoader, the index in its data set of each kept sample.
        self._indices: list[Hashable] = []
        if data.count is None:
            self.kept = []
            for samples, indices in self._pass():
                self.kept.append(samples)
                self._indices += indices
                size = sum(getattr(array, "nbytes", 0) for array in samples.inputs.values())
                check_fits(16 * size, "keeping the iterable's batches", "Give files or arrays.")
            if not self.kept:
                raise InputError("the data set has no samples. A generator can be read only once.")

    def __len__(self) -> int:
        return len(self.data) if self.kept is None else sum(map(len, self.kept))

    def labels(self) -> Array:
        """Every label, as it was given."""
        parts = [self.data.labels] if self.kept is None else [s.labels for s in self.kept]
        if any(part is None for part in parts):
            raise InputError(
                "the data has no labels. Put each class's images in a folder of its own, add a "
                "column or an array called `label`, or give `--labels` (`gt.dataset(..., "
                "labels=...)` in Python)."
            )
        return joined_labels([np.asarray(part) for part in parts])

    def groups(self, rows: Array) -> list[Array]:
        """`rows` in batches. An iterable's batches stay as they came."""
        if self.kept is not None:
            kept = (samples.rows[np.isin(samples.rows, rows)] for samples in self.kept)
            return [group for group in kept if group.size]
        size = self.reader.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def read(self, groups: Sequence[Array]) -> Iterable[Samples]:
        """A batch for each group. Decoding runs ahead."""
        if self.kept is not None:
            starts = [samples.rows[0] for samples in self.kept]
            whole = (self.kept[np.searchsorted(starts, g[0], "right") - 1] for g in groups)
            return (
                samples.take(np.flatnonzero(np.isin(samples.rows, group)).tolist())
                for samples, group in zip(whole, groups, strict=True)
            )
        chunks = (chunk for group in groups for chunk in self.reader.chunks(group))
        settings = self.data.preparation
        plain = settings.kind == "arrays" and settings.preprocess is None
        # Threads would draw a function's random numbers in another order on every run.
        ahead = map if plain or settings.function else prefetch.in_threads
        return ahead(self.reader.prepare, chunks)

    @property
    def can_repeat(self) -> bool:
        """Whether the data is an iterable that can be read again, as a generator cannot."""
        return self.kept is not None and not isinstance(self.data.contents, Iterator)

    def anew(self, held_out: Array) -> Iterable[Samples] | None:
        """One more pass over the iterable, without the samples `held_out`.

        They are known by their index in a DataLoader's data set, by their ids, by their contents,
        or by their place if the labels come in the same order. None if they cannot be known.
        """
        assert self.kept is not None
        if not held_out.size:
            return (samples for samples, _ in self._pass())
        if self._indices:
            left_out = {self._indices[row] for row in held_out}
            return (_without(s, [i in left_out for i in own]) for s, own in self._pass())
        batches = [samples for samples, _ in self._pass()]
        for keys_of in (_given_ids, _contents):
            old = [key for samples in self.kept for key in keys_of(samples)]
            new = [keys_of(samples) for samples in batches]
            if old and set(old).issuperset(key for own in new for key in own):
                left_out = {old[row] for row in held_out}
                pairs = zip(batches, new, strict=True)
                return [_without(s, [key in left_out for key in own]) for s, own in pairs]
        if digest(s.labels for s in batches) == digest(s.labels for s in self.kept):
            return [_without(s, np.isin(s.rows, held_out).tolist()) for s in batches]
        return None

    def repeats_of(self, rows: Array) -> Array:
        """The kept samples that are one of `rows` again, as a weighted sampler draws them."""
        own = {self._indices[row] for row in rows} if self._indices else set()
        return np.flatnonzero([index in own for index in self._indices])

    def _pass(self) -> Iterator[tuple[Samples, list[Hashable]]]:
        """The batches of an iterable, each with its samples' indices if a DataLoader tells them."""
        loader, order = _with_known_order(self.data.contents)
        reader = BatchReader(replace(self.data, contents=loader), self._source, self._inputs)
        reader.prepare = self.reader.prepare
        for samples in reader.batches():
            indices = order[samples.index] if order else []
            if order and len(indices) != len(samples):
                raise InputError(
                    "the DataLoader's collate_fn changes the number of samples, so none can be "
                    "held out by index. Give its batches as a list."
                )
            yield samples, indices
        self.reader = reader


def _with_known_order(given: Any) -> tuple[Any, list[list[Hashable]]]:
    """A DataLoader that gives one epoch of another, and the indices in each of its batches."""
    torch = sys.modules.get("torch.utils.data")
    if torch is None or type(given) is not torch.DataLoader:
        return given, []
    if given.batch_sampler is None or isinstance(given.dataset, torch.IterableDataset):
        return given, []
    order = [[getattr(i, "item", lambda i=i: i)() for i in own] for own in given.batch_sampler]
    names = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "generator")
    settings = {name: getattr(given, name) for name in names}
    return torch.DataLoader(given.dataset, batch_sampler=order, **settings), order


def _without(samples: Samples, left_out: Sequence[bool]) -> Samples:
    return samples.take([place for place, out in enumerate(left_out) if not out])


def _given_ids(samples: Samples) -> list[Hashable]:
    return [] if samples.ids == samples.rows.tolist() else list(map(str, samples.ids))


def _contents(samples: Samples) -> list[Hashable]:
    return [digest(samples.take([place]).inputs) for place in range(len(samples))]


def joined_labels(arrays: Sequence[Array]) -> Array:
    if arrays[0].dtype.kind not in "biuf":
        raise InputError(f"labels of the type {arrays[0].dtype} are not numbers.")
    if all(array.ndim == 2 and array.dtype.kind == "i" for array in arrays):
        # The labels of tokens are as long as their batch.
        width = max(array.shape[1] for array in arrays)
        pads = [((0, 0), (0, width - array.shape[1])) for array in arrays]
        arrays = [
            np.pad(a, p, constant_values=IGNORED_LABEL) for a, p in zip(arrays, pads, strict=True)
        ]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise InputError("the labels of the batches differ in shape. Give them one shape.")
    return np.concatenate(arrays)
