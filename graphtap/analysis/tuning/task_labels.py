"""What the labels of a task mean, and the loss and metric that follow from that."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphtap.analysis.tuning.task_data import BINARY, training_data
from graphtap.datasets.dataset import dataset
from graphtap.datasets.samples import Samples
from graphtap.datasets.sources import multi_labels
from graphtap.errors import InputError, listing
from graphtap.formats.description import MULTI_LABEL
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.runs import metrics

LOSSES = ("cross-entropy", BINARY, "mse")
_MOST_CLASSES = 100_000


class TaskLabels(ABC):
    """The labels of a data set, for classification or regression. `Task` adds the samples.

    `labels` has a row for each sample, but for masks, which are read with their images. `rows` are
    the samples that have a label.

    `classes` is None for regression, and for `multi` labels, which have a column for each class.
    `dense` labels have a class for each pixel or token, and `soft` ones are probabilities.
    `numbered` classes came as numbers, not as names. `new_classes` are those that the model's head
    is known not to be for.
    """

    def __init__(self, source: Source, data: Any, loss: str | None, head: str) -> None:
        if loss is not None and loss not in LOSSES:
            raise InputError(f"there is no loss {loss!r:.60}. There are: {listing(LOSSES)}.")
        self._source, self.loss_given = source, loss is not None
        self._notes: dict[str, None] = {}
        self.data, self.new_classes = training_data(dataset(data), source, loss, head)
        self.masks = isinstance(self.data.label_source.values, list)
        self.classes: int | None = None
        self.rows: Array
        self.labels: Array
        # Makes labels as they are given into labels as the loss takes them.
        self._convert: Callable[[Array], Array] = _as_floats
        self.dense = self.soft = self.numbered = self.multi = False
        if loss is None and (listed := multi_labels.names_with_parts(self.data.label_source)):
            self.note(
                f"A label such as {listed[0]!r} counts as one class. If it is a list of classes, "
                f"give `--loss {BINARY}`."
            )

    def note(self, text: str) -> None:
        self._notes[text] = None

    @abstractmethod
    def _has_tokens(self, count: int) -> bool:
        """Whether the model gives a result for each position, of samples that have `count`."""

    @property
    def is_regression(self) -> bool:
        return self.classes is None and not self.multi

    @property
    def outputs(self) -> int:
        return self.classes or int(self.labels[0].size)

    @property
    def metric(self) -> str:
        return "R²" if self.is_regression else "accuracy"

    @functools.cached_property
    def variance(self) -> Array:
        """The variance of each regression target."""
        spread = self.targets(self.rows).var(0)
        return np.asarray(np.where(spread > 0, spread, spread.mean()))

    @property
    def chance_loss(self) -> float:
        """The loss of a model that guesses."""
        return float(self.variance.mean() if self.is_regression else np.log(self.classes or 2))

    def objective(self, scores: str) -> CrossEntropy | MeanSquaredError | None:
        """The loss of this task on the tensor `scores`. Binary cross-entropy has no graph."""
        if self.multi:
            return None
        return MeanSquaredError(scores) if self.classes is None else CrossEntropy(scores)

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

    def targets(self, rows: Array, classes: int | None = None) -> Array:
        """Labels as samples × outputs. Without `classes`, only present classes get a column."""
        labels = self.labels[rows]
        if self.classes is None or self.soft:
            table = labels.reshape(len(rows), -1).astype(np.float64)
            return table[:, table.any(0)] if not self.is_regression and classes is None else table
        columns = np.unique(labels) if classes is None else np.arange(classes)
        return np.asarray(labels[:, None] == columns, np.float64)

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

    def as_regression(self) -> None:
        """Take whole-number labels as regression targets, for a model with one output."""
        self.classes, self.dense, self.labels = None, False, _as_floats(self.labels)
        self._convert = _as_floats

    def _read_masks(self, batches: Iterable[Samples], total: int, loss: str | None) -> None:
        if loss == BINARY:
            raise InputError("masks are trained with cross-entropy. Leave out `--loss`.")
        self.dense, self.labels = True, np.zeros(total)
        self.pixel_counts: dict[int, int] = {}
        rows, present = list[int](), set[int]()
        for samples in batches:
            rows += samples.rows.tolist()
            for mask in samples.labels:
                for number, count in zip(*np.unique(mask, return_counts=True), strict=True):
                    present.add(int(number))
                    self.pixel_counts[int(number)] = self.pixel_counts.get(int(number), 0) + int(
                        count
                    )
        self.rows = np.array(rows, np.int64)
        self._count_classes(np.array(sorted(present), np.int64))

    def _read_labels(self, labels: Array, loss: str | None) -> None:
        labels = labels.astype(np.int64) if labels.dtype.kind != "f" else labels
        flat, missing = labels.reshape(len(labels), -1), are_missing(labels)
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


def are_missing(labels: Array) -> Array:
    flat = labels.reshape(len(labels), -1)
    is_float = labels.dtype.kind == "f"
    return np.asarray(np.isnan(flat).any(1) if is_float else (flat == IGNORED_LABEL).all(1))


def _as_floats(labels: Array) -> Array:
    return labels.astype(np.float32)


def _as_class_numbers(labels: Array, one_hot: bool) -> Array:
    flat = labels.reshape(len(labels), -1)
    numbers = flat.argmax(1) if one_hot else flat[:, 0] if flat.shape[1] == 1 else labels
    return np.asarray(np.nan_to_num(numbers), np.int64)
