"""Losses and metrics in NumPy.

They take arrays with the samples first, and give a number for each sample.
`graph/scores.py` says what kind of scores a tensor holds.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.graph.detections import box_iou
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind
from graphtap.plan import IGNORED_LABEL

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
    return bool((labels >= 0).all()) and any(sums_to_one(labels, axis) for axis in axes)


def are_regression_targets(labels: Array) -> bool:
    """Whether samples × labels that are no distributions look like measurements, not classes."""
    if not are_class_numbers(labels):
        return True
    if labels.shape[1] > 1:
        return labels.dtype.kind == "f"
    return len(np.unique(labels)) > max(_SURELY_CLASSES, len(labels) / 2)


def sums_to_one(array: Array, axis: int) -> bool:
    # The tolerance admits probabilities that were rounded to two decimals.
    return np.allclose(array.sum(axis), 1, atol=1e-2)
