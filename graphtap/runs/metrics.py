"""Losses and metrics in NumPy, and `Scorer`, which applies them to a model's first output.

Losses and metrics take arrays with the samples first, and give a number for each sample.
`graph/scores.py` says what kind of scores a tensor holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.description import REGRESSION
from graphtap.graph import facts, scores
from graphtap.graph.detections import box_iou
from graphtap.graph.facts import Array
from graphtap.graph.padding import Mask
from graphtap.graph.scores import ScoreKind
from graphtap.inputs import masks
from graphtap.inputs.class_names import described_classes
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.runs.batch import Batch, RunInfo

# How many labels are read to tell classes from regression targets.
_LABELS_READ = 4096
# Whole numbers with more different values than this, and than half the samples, are not classes.
_SURELY_CLASSES = 20
_Z_95 = 1.959964
# COCO's thresholds of IoU, and its limit on the boxes of a class in an image.
BOX_THRESHOLDS, MOST_BOXES = np.linspace(0.5, 0.95, 10), 100
_TEMPERATURES = np.geomspace(1 / 16, 4, 13)


def log_softmax(logits: Array, axis: int = -1) -> Array:
    shifted = logits - logits.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def log_probabilities(outputs: Array, kind: ScoreKind, axis: int = -1) -> Array:
    """The log-probability of each class. A single score is that of class 1, against class 0."""
    if outputs.shape[axis] == 1:
        other = np.zeros_like(outputs) if kind is ScoreKind.LOGITS else 1 - outputs
        outputs = np.concatenate([other, outputs], axis)
    return log_softmax(outputs, axis) if kind is ScoreKind.LOGITS else np.asarray(np.log(outputs))


def cross_entropy(log_p: Array, labels: Array) -> Array:
    """Each sample's loss, summed over its positions that have a label.

    `log_p` is samples × positions × classes, and `labels` is samples × positions.
    """
    known = labels != IGNORED_LABEL
    picked = np.take_along_axis(log_p, np.where(known, labels, 0)[..., None], -1)[..., 0]
    return np.asarray(0.0 - picked.sum(1, np.float64, where=known))


def soft_cross_entropy(log_p: Array, targets: Array) -> Array:
    """Each sample's loss against probabilities, which have the shape of `log_p`."""
    terms = np.where(targets != 0, log_p, 0) * targets
    return np.asarray(0.0 - terms.reshape(len(terms), -1).sum(1))


def class_divergence(log_p: Array, log_q: Array) -> Array:
    """The KL divergence of q from p in nats, with the classes on the last axis."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(log_p > -np.inf, np.exp(log_p) * (log_p - log_q), 0).sum(-1))


def squared_error(predictions: Array, targets: Array) -> Array:
    """Each sample's mean squared error. Both arrays are samples × outputs."""
    return np.asarray(np.square(predictions - targets).mean(1))


def r_squared(predictions: Array, targets: Array, variance: Array) -> Array:
    """Each sample's term of R², whose mean is R². `variance` is that of each output's targets."""
    return np.asarray(1 - (np.square(predictions - targets) / variance).mean(1))


def accuracy(predicted: Array, labels: Array) -> Array:
    """Each sample's share of labelled positions that have the right class."""
    predicted, labels = (array.reshape(len(array), -1) for array in (predicted, labels))
    known = np.maximum((labels != IGNORED_LABEL).sum(1), 1)
    return np.asarray((predicted == labels).sum(1) / known)


def iou(predicted: Array, label: Array, binary: bool) -> float:
    """The mean IoU of the classes that either mask has. With two, the background does not count."""
    known = label != IGNORED_LABEL
    predicted, label = predicted[known], label[known]
    classes = [c for c in np.union1d(predicted, label) if c or not binary]
    pairs = ((predicted == c, label == c) for c in classes)
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs] or [1.0]))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def logit(probabilities: Array) -> Array:
    """The inverse of a sigmoid. A float32 that has rounded to 0 or 1 stays finite."""
    bounded = np.clip(probabilities, 1e-38, 1 - 1e-8)
    return np.asarray(np.log(bounded) - np.log1p(-bounded))


def binary_cross_entropy(logits: Array, targets: Array, weights: Any = 1) -> Array:
    """Each sample's mean loss over its classes. `weights` scale that of each class's positives."""
    terms = weights * targets * np.logaddexp(0, -logits) + (1 - targets) * np.logaddexp(0, logits)
    return np.asarray(terms.mean(1))


def exact_match(logits: Array, targets: Array) -> Array:
    """For each sample, 1 if every one of its classes is right, and otherwise 0."""
    return np.asarray(((logits > 0) == (targets > 0.5)).all(1), np.float64)


def confusion_counts(predicted: Array, labels: Array) -> dict[tuple[int, int], int]:
    """How often each label goes with each prediction."""
    low = min(predicted.min(), labels.min())
    width = max(predicted.max(), labels.max()) - low + 1
    pairs, counts = np.unique((labels - low) * width + (predicted - low), return_counts=True)
    keys = zip((pairs // width + low).tolist(), (pairs % width + low).tolist(), strict=True)
    return dict(zip(keys, counts.tolist(), strict=True))


def accuracy_interval(right: Array, labelled: Array) -> tuple[float, float]:
    """Wilson's 95% interval, from each sample's numbers of right and of labelled positions.

    The pixels or tokens of one sample are not independent. They count as the number of independent
    ones that would have the same variance, and at least as one.
    """
    mean, count = right.sum() / labelled.sum(), float(len(right))
    if labelled.max() > 1 and count > 1:
        variance = standard_error((right - mean * labelled) / labelled.mean()) ** 2
        count = np.clip(mean * (1 - mean) / variance if variance else 0, count, labelled.sum())
    widening = _Z_95**2 / count
    half = np.sqrt(widening * (mean * (1 - mean) + widening / 4))
    low, high = ((mean + widening / 2 + side * half) / (1 + widening) for side in (-1, 1))
    return float(np.clip(low, 0, mean)), float(np.clip(high, mean, 1))


class RegressionSums:
    """R² and the mean absolute error of samples that come one at a time.

    R² is the mean over the outputs. If samples differ in size, all their numbers count as one.
    """

    def __init__(self) -> None:
        self.samples, self._absolute = 0, 0.0
        # By size of sample: their number, and each output's mean, squared deviations and errors.
        self._sums: dict[int, tuple[int, Array, Array, Array]] = {}

    def add(self, predictions: Array, targets: Array) -> None:
        zeros = np.zeros(targets.size)
        count, mean, spread, errors = self._sums.get(targets.size, (0, zeros, zeros, zeros))
        moved = mean + (targets - mean) / (count + 1)
        spread = spread + (targets - mean) * (targets - moved)
        self._sums[targets.size] = count + 1, moved, spread, errors + (predictions - targets) ** 2
        self.samples += 1
        self._absolute += float(np.abs(predictions - targets).mean())

    @property
    def mean_absolute_error(self) -> float:
        return self._absolute / self.samples

    @property
    def r_squared(self) -> float | None:
        """None if no target varies."""
        parts = [(np.full(len(mean), n), mean, *rest) for n, mean, *rest in self._sums.values()]
        counts, means, spread, errors = map(np.concatenate, zip(*parts, strict=True))
        if len(parts) > 1:
            between = counts * (means - np.average(means, weights=counts)) ** 2
            spread, errors = (spread + between).sum(keepdims=True), errors.sum(keepdims=True)
        varies = spread > 0
        return float(1 - (errors[varies] / spread[varies]).mean()) if varies.any() else None


def average_precision(scores: Array, truth: Array) -> float:
    """The mean, over the true samples, of the precision among those that score as much or more."""
    order = np.argsort(-scores, kind="stable")
    ends = np.searchsorted(-scores[order], -scores[truth], "right")
    return float((truth[order].cumsum()[ends - 1] / ends).mean())


def match_boxes(found: Array, truth: Array, crowds: Array) -> Array:
    """Thresholds × boxes of one class and image: 1 for a hit, 0 for none, -1 inside a crowd.

    `found` has the highest score first, and each takes the closest true box that is still free.
    """
    overlaps = box_iou(found, truth, crowds)
    hits, free = (
        np.zeros((len(BOX_THRESHOLDS), len(found))),
        np.tile(~crowds, (len(BOX_THRESHOLDS), 1)),
    )
    for index in np.flatnonzero((overlaps >= BOX_THRESHOLDS[0]).any(1)):
        close = overlaps[index] >= BOX_THRESHOLDS[:, None]
        hit, best = (close & free).any(1), np.where(close & free, overlaps[index], -1).argmax(1)
        free[hit, best[hit]] = False
        hits[:, index] = np.where(hit, 1, np.where((close & crowds).any(1), -1, 0))
    return hits


def box_average_precisions(scores: Array, hits: Array, count: int) -> Array:
    """COCO's average precision at each threshold, for the `hits` of a class with `count` boxes."""
    areas = []
    for row in hits[:, np.argsort(-scores, kind="stable")]:
        right = row[row >= 0].cumsum()
        best = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
        places = np.searchsorted(right / count, np.linspace(0, 1, 101))
        areas.append(np.append(best, 0)[places].mean())
    return np.array(areas)


def brier_skill(logits: Array, targets: Array, exclusive: bool = True) -> Array:
    """Each sample's Brier skill at the best temperature: 1 if sure and right, 0 for guessing.

    Unless the classes are `exclusive`, each has a sigmoid of its own.
    """
    scaled = (logits * t for t in _TEMPERATURES)
    shares = (np.exp(log_softmax(z)) if exclusive else sigmoid(z) for z in scaled)
    errors = (np.square(p - targets).sum(1) for p in shares)
    guessing = max(float(targets.var(0).sum()), 1 / len(targets))
    return np.asarray(1 - min(errors, key=np.sum) / guessing)


def mean_of_chosen(criteria: Array, values: Array, rounds: int, rng: np.random.Generator) -> float:
    """The mean value to expect of the candidate with the best criterion, on other samples.

    Both arrays are candidates × samples. The best of several noisy means is too high. So a
    candidate is chosen on each bootstrap sample, and scored on the samples that it leaves out
    (Tsamardinos et al., 2018).
    """
    count = criteria.shape[1]
    draws = rng.multinomial(count, np.full(count, 1 / count), rounds)
    chosen, left_out = (draws @ criteria.T).argmax(1), draws == 0
    # Each sample counts once, however often it was left out.
    seen = left_out.any(0)
    if not seen.any():
        return float(values[criteria.mean(1).argmax()].mean())
    return float(((values[chosen] * left_out).sum(0)[seen] / left_out.sum(0)[seen]).mean())


def standard_error(values: Array) -> float:
    """The standard error of the mean of `values`. It is 1 for a single value."""
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 1.0


def are_class_numbers(labels: Array) -> bool:
    """Whether every label is a whole number from 0, or the one that marks what is skipped."""
    return bool((((labels >= 0) & (labels % 1 == 0)) | (labels == IGNORED_LABEL)).all())


def are_distributions(labels: Array) -> bool:
    """Whether labels are one-hot or probabilities, along some axis after the samples."""
    axes = (axis for axis in range(1, labels.ndim) if labels.shape[axis] > 1)
    return bool((labels >= 0).all()) and any(_sums_to_one(labels, axis) for axis in axes)


def are_regression_targets(labels: Array) -> bool:
    """Whether samples × labels that are no distributions look like measurements, not classes."""
    if not are_class_numbers(labels):
        return True
    if labels.shape[1] > 1:
        return labels.dtype.kind == "f"
    return len(np.unique(labels)) > max(_SURELY_CLASSES, len(labels) / 2)


def _sums_to_one(array: Array, axis: int) -> bool:
    # The tolerance admits probabilities that were rounded to two decimals.
    return np.allclose(array.sum(axis), 1, atol=1e-2)


@dataclass
class SampleMetrics:
    """One sample's prediction, label and metrics. What does not apply is None.

    For a mask or a sequence, `prediction` has a class at each position.
    """

    prediction: Any = None
    label: Any = None
    confidence: float | None = None
    loss: float | None = None
    iou: float | None = None
    # The model's number of classes, if it is known.
    classes: int | None = None


class Scorer:
    """Gives the metrics of each sample of a run's batches, from the model's first output.

    `output` names another, which the batches must then have as their `predictions`.
    """

    def __init__(
        self, info: RunInfo, output: str | None = None, is_regression: bool | None = None
    ) -> None:
        self._info = info
        self.notes: dict[str, None] = {}
        source = info.source
        self.names = info.data.classes or (described_classes(source) if source else ())
        outputs = source.standard.graph.outputs if source else ()
        outputs = [source.values[output]] if source and output else outputs
        self._output = outputs[0] if outputs else None
        self._graph_kind = scores.score_kind(outputs[0]) if outputs else ScoreKind.LOGITS
        self.is_regression = is_regression
        self._has_loss = isinstance(info.objective, CrossEntropy | MeanSquaredError)

    @property
    def _kind(self) -> ScoreKind:
        return self._info.scores.kind if self._info.scores else self._graph_kind

    def __call__(self, batch: Batch) -> list[SampleMetrics]:
        outputs, labels = self.outputs(batch), _first_labels(batch)
        labels = [None] * len(outputs) if labels is None else labels
        if self.is_regression is None:
            self.is_regression = self._detect_regression(batch, np.asarray(outputs[0]))
        with np.errstate(all="ignore"):
            samples = zip(outputs, labels, self._real_tokens(batch, outputs), strict=True)
            found = [self.of_sample(*_unpadded(*sample)) for sample in samples]
        own = batch.loss if self._info.scores else batch.objective_loss
        if batch.labels is not None and own is not None and len(own) == len(found):
            for sample_metrics, loss in zip(found, own, strict=True):
                sample_metrics.loss = float(loss)
        return found

    @property
    def needs_for_losses(self) -> set[str]:
        """The fields of a batch that `losses` reads."""
        if self._has_loss:
            return set()
        return {"labels", "predictions", *(["inputs"] if self.mask else [])}

    def losses(self, batch: Batch) -> Array | None:
        """Each sample's loss, or NaN where its label gives none. None if no label gives one."""
        if batch.labels is None or batch.by_sample("outputs", batch.first_output) is None:
            return None
        found = np.array([sample_metrics.loss for sample_metrics in self(batch)], np.float32)
        return None if np.isnan(found).all() else found

    @property
    def mask(self) -> Mask | None:
        """The input that marks padding, if the output has an entry for each token."""
        source, value = self._info.source, self._output
        if source is None or value is None or (facts.rank_of(value) or 0) <= 2:
            return None
        axes = source.axes
        # The tokens must be the first axis of a sample's output.
        first = int(not axes.batch(value))
        return (
            axes.padding.masks_of(value).get(first)
            if axes.padding.token_axes(value) == [first]
            else None
        )

    def _real_tokens(self, batch: Batch, outputs: Any) -> Any:
        mask, inputs = self.mask, batch.inputs or {}
        if mask is None or (fed := inputs.get(mask.name)) is None:
            self._note_padding(inputs)
            return [None] * len(outputs)
        if isinstance(fed, np.ndarray):
            return mask.real(fed, len(outputs[0]))
        rows = zip(fed, outputs, strict=True)
        return [mask.real(np.expand_dims(row, mask.batch_axis), len(y))[0] for row, y in rows]

    def _note_padding(self, inputs: Mapping[str, Any]) -> None:
        """Add a note if the output has tokens, and no mask tells which of them are padding."""
        source, value = self._info.source, self._output
        if source is None or value is None or (facts.rank_of(value) or 0) <= 2:
            return
        padding = source.axes.padding
        if padding.doubtful or (padding.token_axes(value) and padding.may_be_padded(inputs)):
            self.notes[
                f"No mask is known to fit {value.name!r}, so its metrics count any padding."
            ] = None

    @staticmethod
    def outputs(batch: Batch) -> Any:
        """The first output, with one entry for each sample."""
        if batch.predictions is None:
            raise InputError(
                "metrics and masks need the model's output. Leave out `--no-outputs` "
                "(`outputs=False`)."
            )
        found = batch.by_sample("outputs", batch.first_output)
        if found is None:
            raise InputError(
                f"the first output, {batch.first_output!r}, has no entry for each sample, so it "
                "gives no metrics or masks. A callback of your own can read it."
            )
        return found

    def _detect_regression(self, batch: Batch, output: Array) -> bool:
        """Whether the task is a regression. It is settled once, so all rows mean the same."""
        objective, declared, labels = self._info.objective, self._info.scores, _first_labels(batch)
        if declared and declared.is_regression is not None:
            return declared.is_regression
        if self._has_loss:
            return isinstance(objective, MeanSquaredError)
        if (source := self._info.source) is not None and source.description.task:
            return source.description.task == REGRESSION
        if self._kind is not ScoreKind.LOGITS or output.dtype.kind in "OUSiub":
            return False
        if labels is None:
            return output.size == 1
        known = self._info.data.label_source.values
        if known is None or isinstance(known, list):
            known = labels[0][None] if isinstance(labels, list) else labels
        rows = np.asarray(known[: max(_LABELS_READ // max(np.size(known[0]), 1), 1)])
        if not _has_output_shape(rows[0], output):
            return False
        return not (np.isin(rows, (0, 1, IGNORED_LABEL)).all() or are_distributions(rows))

    def of_sample(self, output: Any, label: Any = None, is_mask: bool = False) -> SampleMetrics:
        """The metrics of one sample's output."""
        if isinstance(output, dict):
            best = max(output, key=output.__getitem__)
            return SampleMetrics(best, label, float(output[best]))
        output = np.asarray(output)
        label = None if label is None else np.asarray(label)
        if output.dtype.kind in "OUSiub":
            return self._compared(SampleMetrics(output.squeeze(), label))
        output = output.astype(np.float32 if output.itemsize < 8 else float)
        if self.is_regression:
            found = SampleMetrics(output.squeeze(), label)
            if label is not None and label.size == output.size:
                found.loss = float(squared_error(output.reshape(1, -1), label.reshape(1, -1))[0])
            return found
        axis = self._class_axis(output, label, is_mask)
        by_class = output[None] if axis is None else np.moveaxis(output, axis, 0)
        if (
            label is not None
            and axis is not None
            and len(by_class) > 1
            and _has_output_shape(label, output)
        ):
            label = np.moveaxis(label.reshape(output.shape), axis, 0)
            return self._against_distribution(by_class, label)
        log_p = log_probabilities(by_class, self._kind, 0)
        found = SampleMetrics(
            log_p.argmax(0).squeeze(), label, _confidence(log_p), classes=len(log_p)
        )
        return self._compared(found, log_p)

    def _class_axis(self, output: Array, label: Array | None, is_mask: bool) -> int | None:
        """The axis of classes in one sample. None if each number is the score of one position."""
        masked = is_mask or (label is not None and label.squeeze().ndim == 2)
        if output.ndim == 0 or (output.ndim == 2 and masked and not self._is_one_hot(label)):
            return None
        source, value = self._info.source, self._output
        if sum(size > 1 for size in output.shape) < 2 and (label is None or label.size == 1):
            return int(np.argmax(output.shape))
        if self._info.scores:
            return self._info.scores.class_axis % output.ndim
        if source is None or value is None or facts.rank_of(value) != output.ndim + 1:
            return 0 if output.ndim > 2 else output.ndim - 1
        objective = self._info.objective
        given = getattr(objective, "class_axis", None)
        given = given if getattr(objective, "tensor", None) == value.name else None
        axis = scores.class_axis(source.standard.graph, value, given, source.axes)
        axis %= output.ndim + 1
        return axis - (axis > scores.label_axis(source.axes, value))

    @staticmethod
    def _is_one_hot(label: Array | None) -> bool:
        return label is not None and label.dtype.kind == "f" and are_distributions(label)

    def _against_distribution(self, by_class: Array, label: Array) -> SampleMetrics:
        """The metrics for a label that has a number for each class."""
        log_p = log_probabilities(by_class, self._kind, 0)
        found = SampleMetrics(
            log_p.argmax(0).squeeze(), None, _confidence(log_p), classes=len(log_p)
        )
        if self._kind is ScoreKind.SIGMOIDS or not _sums_to_one(label, 0):
            self.notes["A sample can have several classes, so its label is left blank."] = None
            return found
        found.label = label.argmax(0).squeeze()
        found = self._compared(found)
        found.loss = float(soft_cross_entropy(log_p[None], label[None])[0])
        return found

    def _compared(self, found: SampleMetrics, log_p: Array | None = None) -> SampleMetrics:
        """`found` with its loss and IoU, if its label fits its prediction."""
        if found.label is None or found.prediction.dtype.kind in "OUS":
            return found
        found.label = label = found.label.squeeze()
        if label.dtype.kind in "OUS":
            self.notes["Labels are names without numbers, so some metrics are left blank."] = None
            return found
        known, classes = label[label != IGNORED_LABEL], found.classes
        if classes and self.names and len(self.names) != classes:
            why = f"The data has {len(self.names)} classes, and the model {classes}"
        elif not (are_class_numbers(known) and (known < (classes or np.inf)).all()):
            why = "Some labels are not among the model's classes"
        elif label.ndim != found.prediction.ndim or (
            label.ndim != 2 and label.shape != found.prediction.shape
        ):
            why = "The labels do not have the shape of the predictions"
        else:
            if known.size:
                _add_iou_and_loss(found, label.astype(np.int64), log_p)
            return found
        self.notes[f"{why}, so some metrics are left blank."] = None
        return found


def _first_labels(batch: Batch) -> Any:
    """The labels of the first output. A Keras model with several outputs has a dict of them."""
    return batch.labels.get(batch.first_output) if isinstance(batch.labels, dict) else batch.labels


def _add_iou_and_loss(found: SampleMetrics, label: Array, log_p: Array | None) -> None:
    shape = found.prediction.shape
    if label.ndim:
        fitted = found.prediction
        fitted = masks.resized(fitted, label.shape) if label.ndim == 2 else fitted
        found.iou = iou(fitted, label, binary=found.classes == 2)
    if log_p is not None and _sums_to_one(np.exp(log_p), 0):
        small = masks.resized(label, shape) if label.ndim == 2 else label
        by_position = log_p.reshape(len(log_p), -1).T
        found.loss = float(cross_entropy(by_position[None], small.reshape(1, -1))[0])


def _unpadded(output: Any, label: Any, mask: Array | None) -> tuple[Any, Any]:
    """One sample's output and label without padding, which would depend on its batch."""
    if mask is None or not mask.any():
        return output, label
    by_token = np.shape(label)[:1] == mask.shape
    return output[mask], label[mask] if by_token else label


def _has_output_shape(label: Array, output: Array) -> bool:
    """Whether there is a label for each number of the output. Sizes alone can coincide."""
    return label.dtype.kind not in "OUS" and label.squeeze().shape == output.squeeze().shape


def _confidence(log_p: Array) -> float:
    return float(np.exp(log_p.max(0)).mean())
