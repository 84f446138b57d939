"""A labelled data set as a task: what its labels mean, and its samples in any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.datasets import model_fit, prefetch
from graphtap.datasets.dataset import dataset
from graphtap.datasets.reader import BatchReader
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.graph.topology import name_of
from graphtap.inputs.class_names import class_names, described_classes
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.runs import metrics
from graphtap.support.memory import check_fits

# A callback that is given a description of the current work, and the share of it that is done.
Progress = Callable[[str, float], object]
LOSSES = ("cross-entropy", "mse")
_MOST_CLASSES = 100_000


class Task:
    """The labelled samples of a data set, for classification or regression.

    `labels` has a row for each sample, but for masks, which are read with their images.

    `classes` is None for regression. `dense` labels have a class for each pixel or token, and
    `soft` ones are probabilities. `numbered` classes came as numbers, not as names. `rows` are the
    samples that have a label.
    """

    def __init__(
        self,
        source: Source,
        data: Any,
        loss: str | None,
        skip_bad: bool,
        progress: Progress | None,
        head: str = "new",
    ) -> None:
        self.report = progress or (lambda text, share: None)
        self.loss_given = loss is not None
        if loss is not None and loss not in LOSSES:
            raise InputError(f"there is no loss {loss!r:.60}. There are: {listing(LOSSES)}.")
        data = model_fit.with_saved_preprocessing(dataset(data), source)
        known = described_classes(source)
        # A few of a configuration's thousand classes are a new task, unless the head is to stay.
        if head == "keep" or len(data.classes) == len(class_names(source)):
            known = class_names(source)
        missing = model_fit.missing_classes(data, known) if known else []
        if head == "keep":
            model_fit.check_classes(data, source)
        if head != "new" and known and not missing and model_fit.label_names(data, known):
            data = model_fit.renumbered(data, known, source.name)
        # Classes that the model's head is known not to be for.
        self.new_classes = missing if described_classes(source) else []
        self.data = data
        self.reader = BatchReader(
            data, source, list(map(name_of, source.model.graph.inputs)), skip_bad
        )
        self._notes: dict[str, None] = {}
        self.skipped: dict[Any, str] = {}
        self._held = None if data.count is not None else self._read_iterable()
        self.masks = isinstance(data.label_source.values, list)
        self.classes: int | None = None
        self.dense = self.soft = self.numbered = False
        if self.masks:
            self._read_masks()
        else:
            self._read_labels(self._given_labels(), loss)
        if self.classes is not None and len(self.present) < 2:
            only = int(self.present[0])
            name = repr(data.classes[only]) if data.classes else only
            raise InputError(
                f"every sample has the class {name}, so there is nothing to tell apart. Give "
                "samples of two classes or more."
            )

    @property
    def notes(self) -> list[str]:
        lost = [f"Left out as unreadable: {listing(self.skipped, 3)}."] if self.skipped else []
        return [*self.reader.notes, *self._notes, *lost]

    def note(self, text: str) -> None:
        self._notes[text] = None

    @property
    def outputs(self) -> int:
        return self.classes or int(self.labels[0].size)

    @functools.cached_property
    def variance(self) -> Array:
        """The variance of each regression target."""
        spread = self.targets(self.rows).var(0)
        return np.asarray(np.where(spread > 0, spread, spread.mean()))

    def sample_metrics(self, predictions: Array, targets: Array) -> Array:
        """A number for each sample, whose mean is the accuracy or R²."""
        if self.classes is None:
            return metrics.r_squared(predictions, targets, self.variance)
        return metrics.accuracy(predictions.argmax(1), targets.argmax(1))

    def standard_error(self, sample_metrics: Array) -> float:
        """The standard error of the mean metric. An accuracy uses add-one smoothing."""
        return metrics.standard_error(
            sample_metrics if self.classes is None else np.append(sample_metrics, [0, 1])
        )

    def objective(self, scores: str) -> CrossEntropy | MeanSquaredError:
        """The loss of this task on the tensor `scores`."""
        return MeanSquaredError(scores) if self.classes is None else CrossEntropy(scores)

    @property
    def metric(self) -> str:
        return "R²" if self.classes is None else "accuracy"

    @property
    def is_deterministic(self) -> bool:
        """Whether a sample is the same each time. A preprocessing function may be random."""
        return self._held is not None or not self.data.preparation.function

    def _read_iterable(self) -> list[Samples]:
        held = []
        for samples in self.reader.batches():
            held.append(samples)
            size = sum(getattr(array, "nbytes", 0) for array in samples.inputs.values())
            check_fits(16 * size, "keeping the iterable's batches", "Give files or arrays.")
        if not held:
            raise InputError("the data set has no samples. A generator can be read only once.")
        self.note("The iterable was read once, and its batches are kept as they came.")
        return held

    def _given_labels(self) -> Array:
        parts = [self.data.labels] if self._held is None else [s.labels for s in self._held]
        if any(part is None for part in parts):
            raise InputError(
                "the data has no labels. Put each class's images in a folder of its own, add a "
                "column or an array called `label`, or give `--labels` (`gt.dataset(..., "
                "labels=...)` in Python)."
            )
        arrays = [np.asarray(part) for part in parts]
        if arrays[0].dtype.kind not in "biuf":
            raise InputError(f"labels of the type {arrays[0].dtype} are not numbers.")
        if all(array.ndim == 2 and array.dtype.kind == "i" for array in arrays):
            # The labels of tokens are as long as their batch.
            width = max(array.shape[1] for array in arrays)
            pads = [((0, 0), (0, width - array.shape[1])) for array in arrays]
            arrays = [
                np.pad(a, p, constant_values=IGNORED_LABEL)
                for a, p in zip(arrays, pads, strict=True)
            ]
        if len({array.shape[1:] for array in arrays}) > 1:
            raise InputError("the labels of the batches differ in shape. Give them one shape.")
        return np.concatenate(arrays)

    def _read_masks(self) -> None:
        present, rows = set[int](), list[int]()
        for samples in self._readable(self.reader.batches()):
            rows += samples.rows.tolist()
            present.update(n for mask in samples.labels for n in np.unique(mask).tolist())
        self.dense, self.rows, self.labels = True, np.array(rows), np.zeros(len(self.data))
        self._count_classes(np.array(sorted(present), np.int64))

    def _read_labels(self, labels: Array, loss: str | None) -> None:
        labels = labels.astype(np.int64) if labels.dtype.kind != "f" else labels
        flat = labels.reshape(len(labels), -1)
        missing = (
            (flat == IGNORED_LABEL).all(1) if labels.dtype.kind == "i" else np.isnan(flat).any(1)
        )
        self.rows, known = np.flatnonzero(~missing), flat[~missing]
        if not known.size:
            raise InputError("no sample has a label. Fill in the labels, or name others.")
        if np.isinf(known).any():
            raise InputError("a label is infinite. Mend it, or leave it empty.")
        if missing.any():
            self.note(f"The {missing.sum():,} samples without a label are left out.")
        whole = metrics.are_class_numbers(known)
        distributions = labels.ndim == 2 and metrics.are_distributions(known)
        loss = loss or self._likely_loss(known, distributions)
        if loss == "mse":
            if self.data.classes:
                raise InputError("the labels are names, so they have no mean squared error.")
            if (known == known[0]).all():
                raise InputError("every sample has the same label, so there is nothing to learn.")
            self.labels = labels.astype(np.float32)
        elif distributions and not whole:
            self.labels, self.soft = labels.astype(np.float32), True
            self.classes, self.present = flat.shape[1], np.flatnonzero(known.any(0))
        elif whole:
            numbers = (
                flat.argmax(1)
                if distributions
                else labels.reshape(-1)
                if flat.shape[1] == 1
                else labels
            )
            self.labels, self.dense = np.nan_to_num(numbers).astype(np.int64), numbers.ndim > 1
            self._count_classes(
                np.unique(self.labels[self.rows]), flat.shape[1] if distributions else 0
            )
        else:
            raise InputError(
                "cross-entropy needs class numbers from 0, or rows of probabilities, and the "
                "labels are neither. For measurements, use `--loss mse`."
            )

    def _likely_loss(self, known: Array, distributions: bool) -> str:
        """The loss that suits the labels `known`, which may be `distributions`."""
        if distributions or self.data.classes or not metrics.are_regression_targets(known):
            return "cross-entropy"
        if known.shape[1] == 1 and metrics.are_class_numbers(known):
            self.note(
                f"The labels are whole numbers with {len(np.unique(known)):,} different values, so "
                "they are taken as measurements. `--loss cross-entropy` takes them as classes."
            )
        return "mse"

    def _count_classes(self, values: Array, least: int = 0) -> None:
        self.present = values[values != IGNORED_LABEL]
        if not self.present.size:
            raise InputError("no sample has a label. Fill in the labels, or name others.")
        self.classes = max(int(self.present.max()) + 1, len(self.data.classes), least)
        self.numbered = not self.data.classes and not least
        if self.classes > _MOST_CLASSES:
            raise InputError(
                f"the label {self.classes - 1} is too large for a class. Number the classes from "
                "0, or for measurements use `--loss mse`."
            )

    def as_regression(self) -> None:
        """Take whole-number labels as regression targets, for a model with one output."""
        self.classes, self.dense, self.labels = None, False, self.labels.astype(np.float32)

    def targets(self, rows: Array, classes: int | None = None) -> Array:
        """Labels as samples × outputs. Without `classes`, only present classes get a column."""
        labels = self.labels[rows]
        if self.classes is None or self.soft:
            table = labels.reshape(len(rows), -1).astype(np.float64)
            return table[:, table.any(0)] if self.soft and classes is None else table
        columns = np.unique(labels) if classes is None else np.arange(classes)
        return np.asarray(labels[:, None] == columns, np.float64)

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
        return np.setdiff1d(rows, held), np.sort(held)

    def stratified_order(self, rows: Array, rng: np.random.Generator) -> Array:
        """`rows`, shuffled so that every stretch of them has each class in proportion."""
        rows = rng.permutation(rows)
        strata, positions = self._strata(rows), np.zeros(len(rows))
        for stratum in np.unique(strata):
            count = int((strata == stratum).sum())
            positions[strata == stratum] = (np.arange(count) + rng.random()) / count
        return rows[np.argsort(positions, kind="stable")]

    def _strata(self, rows: Array) -> Array:
        if self.classes is None or self.dense:
            return np.zeros(len(rows))
        return np.asarray(self.labels[rows].argmax(1) if self.soft else self.labels[rows])

    def groups(self, rows: Array) -> list[Array]:
        """`rows` in batches. An iterable's batches stay as they came."""
        if self._held is not None:
            kept = (samples.rows[np.isin(samples.rows, rows)] for samples in self._held)
            return [group for group in kept if group.size]
        size = self.reader.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def read(self, groups: Sequence[Array]) -> Iterator[Samples]:
        """A batch for each group that has a readable sample. Decoding runs ahead."""
        if self._held is not None:
            starts = [samples.rows[0] for samples in self._held]
            whole = (self._held[np.searchsorted(starts, g[0], "right") - 1] for g in groups)
            found: Iterable[Samples] = (
                samples.take(np.flatnonzero(np.isin(samples.rows, group)).tolist())
                for samples, group in zip(whole, groups, strict=True)
            )
        else:
            chunks = (chunk for group in groups for chunk in self.reader.chunks(group))
            plain = (
                self.data.preparation.kind == "arrays" and self.data.preparation.preprocess is None
            )
            # Threads would draw a function's random numbers in another order on every run.
            ahead = map if plain or self.data.preparation.function else prefetch.in_threads
            found = ahead(self.reader.prepare, chunks)
        for samples in self._readable(found):
            if self.dense and not self.masks:
                yield replace(samples, labels=np.asarray(samples.labels, np.int64))
            else:
                yield samples if self.masks else replace(samples, labels=self.labels[samples.rows])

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


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} is a whole number from {least} up, not {value!r:.60}.")
    return int(value)


def number(value: Any, name: str, below: float = np.inf, zero: bool = False) -> float:
    real = isinstance(value, int | float | np.integer | np.floating)
    if not real or not (0 < value < below or (zero and value == 0)):
        limit = f" and below {below:g}" if below < np.inf else ""
        raise InputError(
            f"{name} is a number {'from' if zero else 'above'} 0{limit}, not {value!r:.60}."
        )
    return float(value)
