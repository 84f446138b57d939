"""A labelled data set as a task: its splits, and its samples in any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.analysis.tuning import augmenting
from graphtap.analysis.tuning.class_weights import class_weights
from graphtap.analysis.tuning.sample_source import SampleSource, joined_labels
from graphtap.analysis.tuning.task_data import validation_data
from graphtap.analysis.tuning.task_labels import TaskLabels, are_missing
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.datasets.reader import BatchReader
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array

# A callback that is given a description of the current work, and the share of it that is done.
Progress = Callable[[str, float], object]


@dataclass(frozen=True)
class TaskOptions:
    """The arguments of `rank` and `finetune` that shape a task. `validation` is a data set."""

    loss: str | None = None
    head: str = "new"
    validation: Any = None
    class_weights: Any = None
    augment: Any = None
    skip_bad: bool = False
    progress: Progress | None = None


class Task(TaskLabels):
    """The labelled samples of a data set.

    The rows of the user's own validation set come after the data's, and are `validation_rows`.
    """

    def __init__(self, source: Source, data: Any, options: TaskOptions) -> None:
        self._augmentations = augmenting.kinds_in(options.augment)
        super().__init__(source, data, options.loss, options.head)
        self.report = options.progress or (lambda text, share: None)
        self.skipped: dict[Any, str] = {}
        self._sources = [SampleSource(self.data, source, options.skip_bad)]
        if options.validation is not None:
            other = validation_data(dataset(options.validation), self.data, source)
            self._sources.append(SampleSource(other, source, options.skip_bad))
        self._count = len(self._sources[0])
        if self.masks:
            total = sum(map(len, self._sources))
            self._read_masks(self.read(self.groups(np.arange(total))), total, options.loss)
        else:
            self._read_labels(joined_labels([own.labels() for own in self._sources]), options.loss)
        self.rows, self.validation_rows = np.split(self.rows, [(self.rows < self._count).sum()])
        self._check_classes(options.validation is not None)
        self.class_weights = class_weights(options.class_weights, self)

    def _check_classes(self, has_validation: bool) -> None:
        if not self.rows.size or (has_validation and not self.validation_rows.size):
            raise InputError("no sample has a label. Fill in the labels, or name others.")
        if self.classes is not None and len(self.present) < 2:
            only = int(self.present[0])
            name = repr(self.data.classes[only]) if self.data.classes else only
            raise InputError(
                f"every sample has the class {name}, so there is nothing to tell apart. Give "
                "samples of two classes or more."
            )

    @property
    def reader(self) -> BatchReader:
        return self._sources[0].reader

    @property
    def data_sets(self) -> list[Dataset]:
        return [own.data for own in self._sources]

    @property
    def notes(self) -> list[str]:
        lost = [f"Left out as unreadable: {listing(self.skipped, 3)}."] if self.skipped else []
        return [*self.reader.notes, *self._notes, *lost]

    @property
    def is_deterministic(self) -> bool:
        """Whether a sample is the same each time. A preprocessing function may be random."""
        return all(s.kept is not None or not s.data.preparation.function for s in self._sources)

    def _has_tokens(self, count: int) -> bool:
        outputs = self._source.standard.graph.outputs
        if not any((facts.rank_of(value) or 3) > 2 for value in outputs):
            return False
        own = self._sources[0]
        batches = own.kept or own.read([self.rows[:1]])
        return any(count in np.shape(x)[1:] for samples in batches for x in samples.inputs.values())

    def split(self, rows: Array, share: float, rng: np.random.Generator) -> tuple[Array, Array]:
        """Samples to train on, and `share` of them held out. Each class keeps one to train on."""
        if not share:
            return rows, rows[:0]
        order = self.stratified_order(rows, rng)
        firsts = np.unique(self._strata(order), return_index=True)[1]
        free = np.delete(order, firsts)
        held = free[::-1][: max(round(len(rows) * share), 1)]
        if not held.size:
            raise InputError(
                f"{len(rows)} samples are too few to hold any out. Give at least two of each class."
            )
        return np.setdiff1d(rows, [*held, *self._sources[0].repeats_of(held)]), np.sort(held)

    def groups(self, rows: Array) -> list[Array]:
        """`rows` in batches. None mixes the data and the validation set."""
        found = self._sources[0].groups(rows[rows < self._count])
        for own in self._sources[1:]:
            found += [g + self._count for g in own.groups(rows[rows >= self._count] - self._count)]
        return found

    def read(self, groups: Sequence[Array]) -> Iterator[Samples]:
        """A batch for each group that has a readable sample."""
        for is_later, own in enumerate(self._sources):
            start = is_later * self._count
            chosen = [group - start for group in groups if (group[0] >= self._count) == is_later]
            for samples in self._readable(own.read(chosen)):
                rows, labels = samples.rows + start, samples.labels
                if not self.masks:
                    labels = np.asarray(labels, np.int64) if self.dense else self.labels[rows]
                yield replace(samples, rows=rows, labels=labels)

    def epoch(
        self, groups: Sequence[Array], held_out: Array, is_first: bool, rng: np.random.Generator
    ) -> Iterator[Samples]:
        """One epoch's augmented training batches. After the first, an iterable is read anew."""
        own, batches = self._sources[0], self.read(groups)
        if own.kept is not None and not own.can_repeat:
            self.note("A generator can be read only once, so every epoch has the same batches.")
        elif own.kept is not None and not is_first:
            if (fresh := own.anew(held_out[held_out < self._count])) is not None:
                batches = self._labelled(fresh)
            else:
                self.note(
                    "Warning: the iterable shuffles and changes its samples, and gives no ids, so "
                    "the held-out ones cannot be told in a later pass. Every epoch has the batches "
                    "of the first. Give ids, or a validation set of your own."
                )
        return (self.augmented(samples, rng) for samples in batches)

    def _labelled(self, batches: Iterable[Samples]) -> Iterator[Samples]:
        for samples in self._readable(batches):
            known = np.flatnonzero(~are_missing(np.asarray(samples.labels))).tolist()
            if known:
                part = samples if len(known) == len(samples) else samples.take(known)
                yield replace(part, labels=self._convert(np.asarray(part.labels)), varies=True)

    def augmented(self, samples: Samples, rng: np.random.Generator) -> Samples:
        kinds = self._augmentations
        return augmenting.augmented(samples, self._source, kinds, rng) if kinds else samples

    @functools.cached_property
    def first_run(self) -> Samples:
        """The first readable samples that can share a run."""
        for samples in self.read([self.rows[:1]]):
            return runnable_parts(samples)[0]
        for samples in self.read(self.groups(self.rows)):
            return runnable_parts(samples)[0]
        raise InputError(f"no sample can be read. {next(iter(self.skipped.values()))}")

    def _readable(self, batches: Iterable[Samples]) -> Iterator[Samples]:
        for samples in batches:
            self.skipped.update(samples.skipped)
            if len(samples):
                yield samples


def runnable_parts(samples: Samples) -> list[Samples]:
    """The parts of a batch that can share a run."""
    return [samples.take([i]) for i in range(len(samples))] if samples.apart else [samples]
