"""A labelled data set as a task: what its labels mean, and its samples in any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.analysis.tuning import augmenting
from graphtap.analysis.tuning.sample_source import SampleSource, joined_labels
from graphtap.analysis.tuning.task_data import BINARY, training_data, validation_data
from graphtap.datasets import model_fit
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.datasets.reader import BatchReader
from graphtap.datasets.samples import Samples
from graphtap.datasets.sources import multi_labels
from graphtap.errors import InputError, listing
from graphtap.formats.description import MULTI_LABEL
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.runs import metrics

# A callback that is given a description of the current work, and the share of it that is done.
Progress = Callable[[str, float], object]
LOSSES = ("cross-entropy", BINARY, "mse")
_MOST_CLASSES = 100_000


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


class Task:
    """The labelled samples of a data set, for classification or regression.

    `labels` has a row for each sample, but for masks, which are read with their images.

    `classes` is None for regression, and for `multi` labels, which have a column for each class.
    `dense` labels have a class for each pixel or token, and `soft` ones are probabilities.
    `numbered` classes came as numbers, not as names. `rows` are the samples that have a label.
    The rows of the user's own validation set come after the data's, and are `validation_rows`.
    `new_classes` are those that the model's head is known not to be for.
    """

    def __init__(self, source: Source, data: Any, options: TaskOptions) -> None:
        loss, self._source = options.loss, source
        self.report = options.progress or (lambda text, share: None)
        self.loss_given = loss is not None
        if loss is not None and loss not in LOSSES:
            raise InputError(f"there is no loss {loss!r:.60}. There are: {listing(LOSSES)}.")
        self._augmentations = augmenting.kinds_in(options.augment)
        self._notes: dict[str, None] = {}
        self.skipped: dict[Any, str] = {}
        self.data, self.new_classes = training_data(dataset(data), source, loss, options.head)
        self._sources = [SampleSource(self.data, source, options.skip_bad)]
        if options.validation is not None:
            other = validation_data(dataset(options.validation), self.data, source)
            self._sources.append(SampleSource(other, source, options.skip_bad))
        self._count = len(self._sources[0])
        self.masks = isinstance(self.data.label_source.values, list)
        self.classes: int | None = None
        self.rows: Array
        self.dense = self.soft = self.numbered = self.multi = False
        if self.masks:
            self._read_masks(loss)
        else:
            self._read_labels(joined_labels([own.labels() for own in self._sources]), loss)
        self.rows, self.validation_rows = np.split(self.rows, [(self.rows < self._count).sum()])
        self._check_classes(options.validation is not None)
        self.class_weights = self._weights_of(options.class_weights)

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

    def note(self, text: str) -> None:
        self._notes[text] = None

    @property
    def is_regression(self) -> bool:
        return self.classes is None and not self.multi

    @property
    def outputs(self) -> int:
        return self.classes or int(self.labels[0].size)

    @functools.cached_property
    def variance(self) -> Array:
        """The variance of each regression target."""
        spread = self.targets(self.rows).var(0)
        return np.asarray(np.where(spread > 0, spread, spread.mean()))

    @property
    def chance_loss(self) -> float:
        """The loss of a model that guesses."""
        return float(self.variance.mean() if self.is_regression else np.log(self.classes or 2))

    def sample_metrics(self, predictions: Array, targets: Array) -> Array:
        """A number for each sample, whose mean is the accuracy or R². Classes come as logits."""
        if self.is_regression:
            return metrics.r_squared(predictions, targets, self.variance)
        if self.multi:
            return metrics.exact_match(predictions, targets)
        return metrics.accuracy(predictions.argmax(1), targets.argmax(1))

    def standard_error(self, sample_metrics: Array) -> float:
        """The standard error of the mean metric. An accuracy uses add-one smoothing."""
        return metrics.standard_error(
            sample_metrics if self.is_regression else np.append(sample_metrics, [0, 1])
        )

    def objective(self, scores: str) -> CrossEntropy | MeanSquaredError | None:
        """The loss of this task on the tensor `scores`. Binary cross-entropy has no graph."""
        if self.multi:
            return None
        return MeanSquaredError(scores) if self.classes is None else CrossEntropy(scores)

    @property
    def metric(self) -> str:
        return "R²" if self.is_regression else "accuracy"

    @property
    def is_deterministic(self) -> bool:
        """Whether a sample is the same each time. A preprocessing function may be random."""
        return all(s.kept is not None or not s.data.preparation.function for s in self._sources)

    def _read_masks(self, loss: str | None) -> None:
        if loss == BINARY:
            raise InputError("masks are trained with cross-entropy. Leave out `--loss`.")
        self.dense, self.labels = True, np.zeros(sum(map(len, self._sources)))
        self._counts: dict[int, int] = {}
        rows, present = list[int](), set[int]()
        for samples in self.read(self.groups(np.arange(len(self.labels)))):
            rows += samples.rows.tolist()
            for mask in samples.labels:
                for number, count in zip(*np.unique(mask, return_counts=True), strict=True):
                    present.add(int(number))
                    self._counts[int(number)] = self._counts.get(int(number), 0) + int(count)
        self.rows = np.array(rows, np.int64)
        self._count_classes(np.array(sorted(present), np.int64))

    def _read_labels(self, labels: Array, loss: str | None) -> None:
        labels = labels.astype(np.int64) if labels.dtype.kind != "f" else labels
        flat, missing = labels.reshape(len(labels), -1), _are_missing(labels)
        self.rows, known = np.flatnonzero(~missing), flat[~missing]
        if not known.size:
            raise InputError("no sample has a label. Fill in the labels, or name others.")
        if np.isinf(known).any():
            raise InputError("a label is infinite. Mend it, or leave it empty.")
        if missing.any():
            self.note(f"The {missing.sum():,} samples without a label are left out.")
        whole = metrics.are_class_numbers(known)
        distributions = labels.ndim == 2 and metrics.are_distributions(known)
        loss = loss or self._likely_loss(labels[~missing], distributions)
        # Makes labels as they are given into labels as the loss takes them.
        self._convert: Callable[[Array], Array] = _as_floats
        if loss == "mse":
            if self.data.classes:
                raise InputError("the labels are names, so they have no mean squared error.")
            if (known == known[0]).all():
                raise InputError("every sample has the same label, so there is nothing to learn.")
        elif loss == BINARY:
            self.multi = True
            if flat.shape[1] == 1 and whole and (self.data.classes or known.max() > 1):
                columns = np.arange(max(int(known.max()) + 1, len(self.data.classes)))
                self._convert = lambda given: _as_floats(given.reshape(-1, 1) == columns)
            elif known.min() < 0 or known.max() > 1:
                raise InputError(f"{BINARY} needs labels from 0 to 1, or lists of classes.")
        elif distributions and not whole:
            self.soft, self.classes, self.present = (
                True,
                flat.shape[1],
                np.flatnonzero(known.any(0)),
            )
        elif whole:
            self._convert = functools.partial(_as_class_numbers, one_hot=distributions)
            numbers = self._convert(labels[~missing])
            self.dense = numbers.ndim > 1
            self._count_classes(np.unique(numbers), flat.shape[1] if distributions else 0)
        else:
            raise InputError(
                "cross-entropy needs class numbers from 0, or rows of probabilities, and the "
                "labels are neither. For measurements, use `--loss mse`."
            )
        self.labels = self._convert(labels)

    def _likely_loss(self, labels: Array, distributions: bool) -> str:
        """The loss that suits `labels`, which may be `distributions`."""
        known = labels.reshape(len(labels), -1)
        named = bool(self.data.classes) and not self.new_classes
        if self.data.label_source.multi or (named and self._source.description.task == MULTI_LABEL):
            return BINARY
        if multi_labels.are_multi_hot(labels) and not self._has_tokens(labels.shape[1]):
            self.note(f"The labels are rows of zeros and ones, so the loss is {BINARY}.")
            return BINARY
        if distributions or self.data.classes or not metrics.are_regression_targets(known):
            return "cross-entropy"
        if known.shape[1] == 1 and metrics.are_class_numbers(known):
            self.note(
                f"The labels are whole numbers with {len(np.unique(known)):,} different values, so "
                "they are taken as measurements. `--loss cross-entropy` takes them as classes."
            )
        return "mse"

    def _has_tokens(self, count: int) -> bool:
        """Whether the model gives a result for each position, of samples that have `count`."""
        outputs = self._source.standard.graph.outputs
        if not any((facts.rank_of(value) or 3) > 2 for value in outputs):
            return False
        own = self._sources[0]
        batches = own.kept or own.read([self.rows[:1]])
        return any(count in np.shape(x)[1:] for samples in batches for x in samples.inputs.values())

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
        self.classes, self.dense, self.labels = None, False, _as_floats(self.labels)
        self._convert = _as_floats

    def _weights_of(self, given: Any) -> Array | None:
        """A weight for each class, from `balanced`, a list, or a dict by name or number."""
        if given is None:
            return None
        if self.is_regression:
            raise InputError("class weights are for classes, and these labels are measurements.")
        count, names = self.outputs, self.data.classes
        if isinstance(given, str) and given == "balanced":
            return self._balanced_weights()
        if isinstance(given, Mapping):
            known = model_fit.numbers_of([str(key) for key in given], names)
            known = {str(n): n for n in range(count)} | known
            if odd := [key for key in given if str(key) not in known]:
                raise model_fit.lacking("the data", odd, names or range(count))
            given = {known[str(key)]: weight for key, weight in given.items()}
            given = [given.get(n, 1) for n in range(count)]
        if isinstance(given, str) or not hasattr(given, "__len__") or len(given) != count:
            raise InputError(
                f"class_weights is `balanced`, a dict by class, or a list of {count}, not "
                f"{given!r:.60}."
            )
        weights = given.tolist() if hasattr(given, "tolist") else given
        return np.array([number(weight, "a class's weight") for weight in weights])

    def _balanced_weights(self) -> Array:
        """Weights that give each class the same total, or its positives that of its negatives."""
        if self.multi or self.soft:
            counts = self.targets(self.rows, self.outputs).sum(0)
        elif self.masks:
            counts = np.array([self._counts.get(n, 0) for n in range(self.outputs)])
        else:
            labels = self.labels[self.rows]
            counts = np.bincount(labels[labels != IGNORED_LABEL], minlength=self.outputs)
        others = len(self.rows) - counts if self.multi else counts[counts > 0].mean()
        return np.asarray(
            np.where((counts > 0) & (others > 0), others / np.maximum(counts, 1e-9), 1)
        )

    def targets(self, rows: Array, classes: int | None = None) -> Array:
        """Labels as samples × outputs. Without `classes`, only present classes get a column."""
        labels = self.labels[rows]
        if self.classes is None or self.soft:
            table = labels.reshape(len(rows), -1).astype(np.float64)
            return table[:, table.any(0)] if not self.is_regression and classes is None else table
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
        return np.setdiff1d(rows, [*held, *self._sources[0].repeats_of(held)]), np.sort(held)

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
            known = np.flatnonzero(~_are_missing(np.asarray(samples.labels))).tolist()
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


def _are_missing(labels: Array) -> Array:
    flat = labels.reshape(len(labels), -1)
    is_float = labels.dtype.kind == "f"
    return np.asarray(np.isnan(flat).any(1) if is_float else (flat == IGNORED_LABEL).all(1))


def _as_floats(labels: Array) -> Array:
    return labels.astype(np.float32)


def _as_class_numbers(labels: Array, one_hot: bool) -> Array:
    flat = labels.reshape(len(labels), -1)
    numbers = flat.argmax(1) if one_hot else flat[:, 0] if flat.shape[1] == 1 else labels
    return np.asarray(np.nan_to_num(numbers), np.int64)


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
