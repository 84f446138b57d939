"""Tallies of classes and measurements. Each is fed the batches of a run, and gives its metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from graphtap.analysis.evaluation.results import ClassScore, Confusion, Evaluation, Prediction
from graphtap.datasets import model_fit
from graphtap.errors import InputError, listing
from graphtap.formats.description import CLASSIFICATION, MULTI_LABEL, REGRESSION
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind, score_kind
from graphtap.inputs import masks
from graphtap.inputs.class_names import class_names
from graphtap.plan import IGNORED_LABEL
from graphtap.runs import metrics
from graphtap.runs.batch import Batch, RunInfo
from graphtap.runs.scorer import SampleMetrics, Scorer

MOST_WORST = 20
# A longer regression output is not kept as a sample's prediction.
_MOST_NUMBERS = 4096


class MetricTally(Protocol):
    def add(self, batch: Batch) -> None: ...
    def result(self) -> Evaluation: ...


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def named(number: int, names: Sequence[str]) -> Any:
    return names[number] if 0 <= number < len(names) else int(number)


def _worst(rows: Iterable[Prediction]) -> tuple[Prediction, ...]:
    return tuple(sorted(rows, key=lambda row: -(row.loss or 0))[:MOST_WORST])


def _mean_loss(rows: Iterable[Prediction]) -> float | None:
    losses = [row.loss for row in rows if row.loss is not None]
    return share(sum(losses), len(losses))


def _unlabelled(samples: int, labelled: int) -> tuple[str, ...]:
    note = f"The {samples - labelled:,} samples without a label are not scored."
    return (note,) if 0 < labelled < samples else ()


def check_finite(outputs: Any, ids: Sequence[Any]) -> None:
    for sample, output in zip(ids, outputs, strict=True):
        if getattr(output, "dtype", np.dtype(int)).kind == "f" and np.isnan(output).any():
            raise InputError(
                f"the model gives NaN for the sample {sample!r}. Check that sample, and the "
                "preprocessing."
            )


class SingleLabelTally:
    """One class for each sample, pixel or token, or else measurements."""

    def __init__(self, info: RunInfo, output: str, task: str | None) -> None:
        assert info.source is not None
        self._source, self._output, self._data = info.source, output, info.data
        self._scorer = Scorer(info, output, None if task is None else task == REGRESSION)
        # The labels are numbered here as the model's classes, before the scorer sees them.
        self._scorer.names = ()
        self._names = list(info.data.classes or class_names(info.source))
        self._numbers: Array | None = None
        self._rows: list[Prediction] = []
        self._wrong: list[Prediction] = []
        self._notes: list[str] = []
        # Each pair of label and prediction, and each sample's right and labelled positions.
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._hits: list[tuple[int, int]] = []
        self._rank, self._width = 0, 0
        self._errors = metrics.RegressionSums()

    def add(self, batch: Batch) -> None:
        outputs = self._scorer.outputs(batch)
        check_finite(outputs, batch.ids)
        if not self._rows and self._data.classes:
            self._match_names(self._scorer.of_sample(outputs[0]))
        if batch.labels is not None and not isinstance(batch.labels, list):
            batch.labels = self._as_numbers(batch.labels, outputs[0])
        for sample, found in zip(batch.ids, self._scorer(batch), strict=True):
            add = self._add_measurement if self._scorer.is_regression else self._add_classes
            self._rows.append(add(sample, found))

    def _match_names(self, first: SampleMetrics) -> None:
        """Settle which of the model's classes the data's names stand for."""
        names, count, owner = self._data.classes, first.classes, self._source.name
        own = class_names(self._source)
        if self._scorer.is_regression:
            raise InputError("the labels are names, so they have no R².")
        if np.asarray(first.prediction).dtype.kind in "OUS" or names == own:
            return
        if all(name.isascii() and name.isdecimal() for name in names):
            numbers = np.array([int(name) for name in names])
            if len(names) != count or numbers.max() < len(names):
                self._numbers, self._names = numbers, list(own)
                return
        if count not in (None, len(names)):
            if own:
                raise model_fit.lacking(owner, model_fit.missing_classes(self._data, own), own)
            raise InputError(
                f"{owner} has {count:,} classes and does not name them, and the data has "
                f"{len(names):,}: {listing(names, 4)}. Give the labels as the model's class "
                "numbers, or put a config.json with `id2label` beside it."
            )
        if own and model_fit.numbers_of(names, own):
            raise model_fit.lacking(owner, model_fit.missing_classes(self._data, own), own)
        self._notes.append(
            f"Warning: {owner} does not have these names for its classes, so they were taken in "
            "sorted order."
        )

    def _as_numbers(self, labels: Array, output: Any) -> Array:
        if labels.dtype.kind in "OU":
            if not isinstance(output, dict) and np.asarray(output).dtype.kind not in "OU":
                raise InputError(
                    f"the batches have names as labels, and {self._source.name} does not name its "
                    "classes. Give class numbers."
                )
            return np.array([self._number(name) for name in labels.ravel()])
        if self._numbers is not None:
            return np.where(labels < 0, labels, self._numbers[np.maximum(labels, 0)])
        one_hot = labels.ndim == 2 and np.shape(output) == labels.shape[1:] != (1,)
        if one_hot and not self._scorer.is_regression and np.isin(labels, (0, 1)).all():
            return np.asarray(labels.argmax(1)) if (labels.sum(1) == 1).all() else labels
        return labels

    def _number(self, name: Any) -> int:
        """The number of a class that comes as text. A new one gets the next number."""
        if str(name) not in self._names:
            self._names.append(str(name))
        return self._names.index(str(name))

    def _add_measurement(self, sample: Any, found: SampleMetrics) -> Prediction:
        predicted, label = np.asarray(found.prediction, np.float64), found.label
        if label is not None and np.size(label) != predicted.size:
            raise self._misfit(label, predicted)
        missing = label is None or not np.isfinite(label).all()
        if missing or (label.dtype.kind == "i" and (label == IGNORED_LABEL).all()):
            return Prediction(sample, None, _plain(predicted))
        self._errors.add(predicted.ravel(), np.ravel(label).astype(np.float64))
        return Prediction(sample, _plain(label), _plain(predicted), loss=found.loss)

    def _add_classes(self, sample: Any, found: SampleMetrics) -> Prediction:
        predicted = np.asarray(found.prediction)
        if predicted.dtype.kind in "OUS":
            predicted = np.array(self._number(predicted.item()))
        predicted = predicted.astype(np.int64)
        self._rank, self._width = max(self._rank, predicted.ndim), found.classes or 0
        row = Prediction(sample, None, self._shown(predicted), found.confidence)
        if found.label is None:
            return row
        label = np.asarray(found.label).squeeze()
        label = np.where(np.isnan(label), IGNORED_LABEL, label)
        known = label != IGNORED_LABEL
        if label.ndim == predicted.ndim == 2:
            predicted = masks.resized(predicted, label.shape)
        if label.shape != predicted.shape or (label % 1).any():
            raise self._misfit(label, predicted)
        label = label.astype(np.int64)
        odd = label[known & ((label < 0) | (label >= (found.classes or np.inf)))]
        if odd.size and found.classes:
            raise model_fit.lacking(
                self._source.name, np.unique(odd).tolist(), range(found.classes)
            )
        if not known.any():
            return row
        self._pairs.update(metrics.confusion_counts(predicted[known], label[known]))
        self._hits.append((int((predicted == label)[known].sum()), int(known.sum())))
        iou = found.iou if label.ndim == 2 else None
        loss = None if found.loss is None else found.loss / self._hits[-1][1]
        row = replace(row, label=self._shown(label), loss=loss, iou=iou)
        if self._hits[-1][0] < self._hits[-1][1]:
            self._wrong.append(row)
        return row

    def _misfit(self, label: Array, predicted: Array) -> InputError:
        return InputError(
            f"a label of {label.dtype}{list(label.shape)} does not fit the prediction of "
            f"{self._output!r}, which is {predicted.dtype}{list(predicted.shape)}. Name another "
            "output with `--scores`, or the task with `--task`. If the model gives features, "
            "`graphtap finetune` adds a head."
        )

    def _shown(self, classes: Array) -> Any:
        """A class, each token's class, or the classes that a mask has."""
        if not classes.ndim:
            return named(int(classes), self._names)
        listed = np.unique(classes) if classes.ndim > 1 else classes
        return [named(n, self._names) for n in listed.tolist() if n != IGNORED_LABEL]

    def result(self) -> Evaluation:
        rows, regression = tuple(self._rows), self._scorer.is_regression
        dense = "segmentation" if self._rank > 1 else "token classification"
        task = REGRESSION if regression else dense if self._rank else CLASSIFICATION
        count = self._errors.samples if regression else len(self._hits)
        notes = (*self._notes, *self._scorer.notes, *_unlabelled(len(rows), count))
        found = Evaluation(task, count, rows, loss=_mean_loss(rows), notes=notes)
        if not count:
            return found
        if regression:
            worst = _worst(row for row in rows if row.loss is not None)
            error = self._errors.mean_absolute_error
            return replace(found, r2=self._errors.r_squared, mean_absolute_error=error, worst=worst)
        right, labelled = np.array(self._hits).T
        classes = self._class_scores()
        mistakes = (item for item in self._pairs.most_common() if item[0][0] != item[0][1])
        name = {number: item.name for number, item in classes.items()}
        # As in each sample's IoU, the background of two classes does not count.
        overlaps = [
            c.iou for n, c in classes.items() if c.iou is not None and (n or self._width != 2)
        ]
        return replace(
            found,
            accuracy=float(right.sum() / labelled.sum()),
            interval=metrics.accuracy_interval(right, labelled),
            iou=share(sum(overlaps), len(overlaps)),
            classes=tuple(classes.values()),
            confusions=tuple(Confusion(name[a], name[b], count) for (a, b), count in mistakes),
            worst=_worst(self._wrong),
        )

    def _class_scores(self) -> dict[int, ClassScore]:
        support, predicted = Counter[int](), Counter[int]()
        for (label, prediction), count in self._pairs.items():
            support[label] += count
            predicted[prediction] += count
        scores = {}
        for n in sorted(support.keys() | predicted.keys()):
            right = self._pairs[n, n]
            iou = share(right, support[n] + predicted[n] - right) if self._rank > 1 else None
            shares = share(right, predicted[n]), share(right, support[n])
            scores[n] = ClassScore(str(named(n, self._names)), support[n], *shares, iou)
        return scores


def _plain(array: Array) -> Any:
    return (
        None
        if array.size > _MOST_NUMBERS
        else array.item()
        if array.size == 1
        else array.ravel().tolist()
    )


class MultiLabelTally:
    """Any number of classes for each sample. A class is predicted from a probability of a half."""

    def __init__(self, info: RunInfo, output: str, task: str | None) -> None:
        assert info.source is not None
        self._source, self._output = info.source, output
        self._names = info.data.classes or class_names(info.source)
        self._are_logits = score_kind(info.source.values[output]) is ScoreKind.LOGITS
        self._rows: list[Prediction] = []
        self._logits: list[Array] = []
        self._labels: list[Array] = []

    def add(self, batch: Batch) -> None:
        outputs = Scorer.outputs(batch)
        check_finite(outputs, batch.ids)
        table = np.reshape(outputs, (len(batch.ids), -1)).astype(np.float64)
        logits = table if self._are_logits else metrics.logit(table)
        labels = None if batch.labels is None else self._multi_hot(batch.labels, table.shape[1])
        for place, (sample, own) in enumerate(zip(batch.ids, logits, strict=True)):
            sure = float(metrics.sigmoid(np.abs(own)).min())
            row = Prediction(sample, None, self._classes(own > 0), sure)
            if labels is not None and np.isfinite(labels[place]).all():
                loss = float(metrics.binary_cross_entropy(own[None], labels[place, None])[0])
                row = replace(row, label=self._classes(labels[place] > 0.5), loss=loss)
                self._logits.append(own)
                self._labels.append(labels[place] > 0.5)
            self._rows.append(row)

    def _multi_hot(self, given: Array, width: int) -> Array:
        labels = np.asarray(given, np.float64).reshape(len(given), -1)
        if labels.shape[1] == 1 < width and metrics.are_class_numbers(labels):
            if labels.max() >= width:
                raise model_fit.lacking(self._source.name, [int(labels.max())], range(width))
            return np.where(labels == IGNORED_LABEL, np.nan, labels == np.arange(width))
        if labels.shape[1] != width:
            raise InputError(
                f"the labels have {labels.shape[1]:,} classes, and {self._output!r} has {width:,}. "
                "Give a column for each of the model's classes."
            )
        return np.where(labels == IGNORED_LABEL, np.nan, labels)

    def _classes(self, chosen: Array) -> list[Any]:
        return [named(number, self._names) for number in np.flatnonzero(chosen).tolist()]

    def result(self) -> Evaluation:
        rows, count = tuple(self._rows), len(self._labels)
        notes = _unlabelled(len(rows), count)
        found = Evaluation(MULTI_LABEL, count, rows, loss=_mean_loss(rows), notes=notes)
        if not count:
            return found
        logits, labels = np.array(self._logits), np.array(self._labels)
        right, classes = metrics.exact_match(logits, labels), []
        for number, (own, truth) in enumerate(zip(logits.T, labels.T, strict=True)):
            hits, support = ((own > 0) & truth).sum(), int(truth.sum())
            area = metrics.average_precision(own, truth) if support else None
            shares = share(hits, (own > 0).sum()), share(hits, support)
            classes.append(
                ClassScore(str(named(number, self._names)), support, *shares, None, area)
            )
        areas = [c.average_precision for c in classes if c.average_precision is not None]
        return replace(
            found,
            accuracy=float(right.mean()),
            interval=metrics.accuracy_interval(right, np.ones(count)),
            mean_average_precision=share(sum(areas), len(areas)),
            classes=tuple(classes),
            worst=_worst(r for r in rows if r.label is not None and r.label != r.prediction),
        )
