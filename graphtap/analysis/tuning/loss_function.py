"""The loss of a batch and its gradient, as functions of some of a model's weights.

The weights are fed with each call, so nothing is compiled again when they change.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.tuning.frozen_activations import FrozenActivations
from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.task import Task, runnable_parts
from graphtap.datasets.samples import Samples
from graphtap.errors import GradientError, InputError, listing
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind, class_axis, holds_probabilities, label_axis
from graphtap.inputs import masks, sample_axis
from graphtap.plan import IGNORED_LABEL
from graphtap.runs import metrics
from graphtap.tap import Tap

Arrays = dict[str, Array]
_SCALES = np.geomspace(1 / 8, 64, 37)


@dataclass
class BatchLoss:
    """The scores, losses and gradients of one batch.

    `losses` has each sample's sum over its labels, and `count` is the number of labels in the
    batch, or the sum of their class weights.
    """

    scores: Any
    losses: Array
    count: float
    # The gradient of the summed loss.
    sums: Arrays
    # Each sample's accuracy, or its term of R². Only `evaluate` gives them.
    sample_metrics: Array

    @property
    def loss(self) -> float:
        return float(self.losses.sum(dtype=np.float64) / (self.count or 1))

    @property
    def grads(self) -> Arrays:
        """The gradient of the mean loss. An optimiser saves this copy by scaling `sums` itself."""
        return {name: total / (self.count or 1) for name, total in self.sums.items()}


class LossFunction:
    """The loss, and its gradient, as functions of the weights `names`.

    `smoothing` is PyTorch's `label_smoothing`, in `gradient` alone.
    """

    def __init__(
        self,
        adapted: AdaptedModel,
        task: Task,
        names: Sequence[str],
        frozen: FrozenActivations,
        smoothing: float = 0,
    ) -> None:
        self._smoothing = smoothing
        self._adapted, self._task, self._frozen = adapted, task, frozen
        source = self._source = adapted.source
        self._boundary = frozen.boundaries.get(frozenset(names), [])
        held = {weight.name: weight for weight in source.outline.parameters.values()}
        self._held = {name: held[name] for name in names}
        self._value = source.values[adapted.scores]
        self._size = sample_axis.fixed_batch_size(source)
        self._sample_axis = label_axis(source.axes, self._value)
        self._objective = task.objective(adapted.scores)
        self.notes: dict[str, None] = {}

    def start(self, damped: bool = False) -> Arrays:
        """A copy of the first weights. Updates are too small for a type narrower than float32.

        A new head is `damped` only if other layers train too.
        """
        adapted = self._adapted
        fresh = adapted.fresh | (adapted.damped if damped and not self._is_head else {})
        return {
            name: np.array(
                fresh.get(name, weight.numpy()),
                np.float64 if weight.tensor.dtype == facts.DataType.DOUBLE else np.float32,
                order="C",
            )
            for name, weight in self._held.items()
        }

    @property
    def _is_head(self) -> bool:
        return self._held.keys() <= self._adapted.fresh.keys()

    def body(self) -> Arrays:
        """The first weights without those of a new head, unless there are no others."""
        fresh = () if self._is_head else self._adapted.fresh
        return {name: weight for name, weight in self.start().items() if name not in fresh}

    def head_rates(self, lr: float) -> dict[str, float]:
        """The learning rate for each weight of a new head, when the others have `lr`.

        It has the features' changes to follow, so it may go faster than they do.
        """
        rate = min(10 * lr, self._adapted.head_rate)
        return {} if self._is_head else dict.fromkeys(self._adapted.fresh, rate)

    def _compile(self, **options: Any) -> Tap:
        shapes = {
            n: facts.shape_of(self._source.values[n]) or () for n in (*self._held, *self._boundary)
        }
        patch = {
            name: np.broadcast_to(np.float32(0), [d if isinstance(d, int) else 2 for d in shape])
            for name, shape in shapes.items()
        }
        return self._adapted.model.tap(
            [self._adapted.scores], patch=patch, outputs=False, **options
        )

    @functools.cached_property
    def _forward(self) -> Tap:
        return self._compile()

    @functools.cached_property
    def _backward(self) -> Tap:
        paths = [weight.path for weight in self._held.values()]
        objective = self._objective or {self._adapted.scores: np.float32(0)}
        return self._compile(grad=objective, grad_parameters=paths)

    def release(self) -> None:
        """Free the sessions. The next call compiles them again."""
        for name in ("_forward", "_backward"):
            vars(self).pop(name, None)

    def _runs(self, samples: Samples) -> Iterator[tuple[Samples, int]]:
        """Each run, and how many of its samples are not there only to fill a fixed batch."""
        for part in runnable_parts(samples):
            size = self._size or len(part)
            whole = size == len(part) or None in part.axes.values()
            for rows, real in sample_axis.padded_runs(len(part), size):
                yield part if whole else part.take(rows.tolist()), real

    def _call(
        self, tap: Tap, run: Samples, weights: Arrays, labels: Any = None, grad: Any = None
    ) -> Any:
        with np.errstate(over="ignore"):
            typed = {
                n: w.astype(self._held[n].tensor.dtype.numpy(), copy=False)
                for n, w in weights.items()
            }
        patch = typed | self._frozen(run, self._boundary)
        return tap.runner.run(run.inputs, labels, grad=grad, patch=patch, samples_first=True)

    def _labels(self, run: Samples) -> Array:
        """A run's labels, in the shape that the loss needs."""
        if not self._task.masks:
            return self._shaped(np.asarray(run.labels))
        assert self._objective is not None
        return masks.resized_to_output(self._source, self._objective, run.labels, run.inputs)

    def _shaped(self, labels: Array) -> Array:
        """`labels` with the scores' axes of size 1, which a tap without inputs cannot add."""
        shape = list(facts.shape_of(self._value) or ())
        others = {label_axis(self._source.axes, self._value)}
        if shape and self._task.classes is not None and not self._task.soft:
            others.add(self._axis % len(shape))
        sizes = [size for axis, size in enumerate(shape) if axis not in others]
        rest = [size for size in sizes if isinstance(size, int)]
        same = [size for size in rest if size != 1] == [n for n in labels.shape[1:] if n != 1]
        return (
            labels.reshape(len(labels), *rest)
            if same and shape and len(rest) == len(sizes)
            else labels
        )

    @functools.cached_property
    def _axis(self) -> int:
        if facts.rank_of(self._value) is None:
            return -1
        return class_axis(self._source.standard.graph, self._value, None, self._source.axes)

    def _count(self, labels: Array) -> float:
        """The number of labels, or the sum of their classes' weights."""
        task = self._task
        if task.class_weights is None or task.multi or task.soft:
            return int((labels != IGNORED_LABEL).sum()) if task.dense else len(labels)
        return float(task.class_weights[labels[labels != IGNORED_LABEL]].sum())

    def _weights_for(self, width: int) -> Any:
        """The weight of each of a model's classes, of which the data may have only the first."""
        own = self._task.class_weights
        return 1.0 if own is None else np.pad(own, (0, width - len(own)), constant_values=1)

    def _weighted_targets(self, labels: Array) -> Array:
        """Labels in the shape of the scores, with each class's weight in the place of a 1."""
        shape, task = facts.shape_of(self._value) or (), self._task
        axis = self._axis % len(shape) if shape else labels.ndim
        width = shape[axis] if shape else None
        width = width if isinstance(width, int) else task.outputs
        axis += axis < self._sample_axis
        table = (
            np.moveaxis(labels, axis, -1) if task.soft else labels[..., None] == np.arange(width)
        )
        table = (
            table * (1 - self._smoothing) + self._smoothing / width if self._smoothing else table
        )
        return np.asarray(np.moveaxis(table * self._weights_for(width), -1, axis), np.float32)

    def _backward_pass(self, run: Samples, weights: Arrays) -> tuple[Any, Array]:
        """The result with the gradient of the summed loss, and each sample's loss."""
        labels, name = self._labels(run), self._adapted.scores
        if self._task.multi:
            scores = self._call(self._forward, run, weights).values[name]
            by_sample = self._by_sample(scores, len(run))
            logits, targets = self.predictions(by_sample), labels.reshape(len(run), -1)
            losses = self._losses_and_metrics(logits, labels)[0]
            positives = self._weights_for(logits.shape[1]) * targets
            slope = (
                metrics.sigmoid(logits) * (1 - targets + positives) - positives
            ) / logits.shape[1]
            layout = np.moveaxis(scores, self._sample_axis, 0).shape
            cotangent = np.moveaxis(slope.reshape(layout), 0, self._sample_axis).astype(
                scores.dtype
            )
            return self._call(self._backward, run, weights, grad={name: cotangent}), losses
        if self._task.class_weights is not None or self._smoothing:
            labels = self._weighted_targets(labels)
        result = self._call(self._backward, run, weights, labels)
        return result, result.loss if len(run) > 1 else result.loss.sum(keepdims=True)

    def gradient(self, samples: Samples, weights: Arrays) -> BatchLoss:
        """The losses of a batch, and the gradient of their mean."""
        scores, losses, count, grads = [], [], 0.0, Arrays()
        for run, real in self._runs(samples):
            result, own_losses = self._backward_pass(run, weights)
            if lost := [w.path for name, w in self._held.items() if name not in result.grads]:
                raise GradientError(f"{listing(lost, 3)} has no gradient. {' '.join(result.notes)}")
            found = {
                name: result.grads[name].astype(w.dtype, copy=False) for name, w in weights.items()
            }
            if real < len(run):
                extra = self._backward_pass(run.take([real - 1] * len(run)), weights)[0].grads
                found = {
                    n: sample_axis.sum_without_padding(g, extra[n].astype(g.dtype), len(run), real)
                    for n, g in found.items()
                }
            grads = {name: grads[name] + g for name, g in found.items()} if grads else found
            scores.append(self._by_sample(result.values[self._adapted.scores], len(run))[:real])
            losses.append(own_losses[:real])
            count += self._count(self._labels(run)[:real])
            self.notes.update(dict.fromkeys(result.notes))
        return BatchLoss(_joined(scores), np.concatenate(losses), count, grads, np.empty(0))

    def best_scale(self, batches: Iterable[Samples], weights: Arrays) -> float:
        """The factor on the logits that gives these batches the least loss.

        As in Platt scaling, one more sample has every class alike. Without it the factor would be
        endless where all samples are right.
        """
        totals, alike, count = np.zeros(len(_SCALES)), np.zeros(len(_SCALES)), 0
        for samples in batches:
            logits, is_multi = (
                self.predictions(self.evaluate(samples, weights).scores),
                self._task.multi,
            )
            count += len(samples)
            for place, scale in enumerate(_SCALES):
                scaled = scale * logits if is_multi else metrics.log_softmax(scale * logits)
                totals[place] += self._losses_and_metrics(scaled, samples.labels)[0].sum()
                each = np.logaddexp(scaled / 2, -scaled / 2) if is_multi else -scaled
                alike[place] += len(samples) * each.mean()
        return float(_SCALES[(totals + alike / max(count, 1)).argmin()])

    def _by_sample(self, scores: Array, count: int) -> Array:
        scores = np.moveaxis(np.atleast_1d(scores), self._sample_axis, 0)
        return scores if len(scores) == count else scores.reshape(count, -1, *scores.shape[1:])

    def evaluate(self, samples: Samples, weights: Arrays) -> BatchLoss:
        """The losses and metrics of a batch, without gradients."""
        scores, losses, sample_metrics, count = [], [], [], 0.0
        for run, real in self._runs(samples):
            found = self._call(self._forward, run, weights).values[self._adapted.scores]
            labels = self._labels(run)[:real]
            scores.append(self._by_sample(found, len(run))[:real])
            with np.errstate(all="ignore"):
                loss, sample_metric = self._losses_and_metrics(self.predictions(scores[-1]), labels)
            losses.append(loss)
            sample_metrics.append(sample_metric)
            count += self._count(labels)
        return BatchLoss(
            _joined(scores), np.concatenate(losses), count, {}, np.concatenate(sample_metrics)
        )

    def predictions(self, scores: Array) -> Array:
        """Log-probabilities as samples × positions × classes, or else samples × outputs."""
        wide = scores.astype(np.float64)
        if self._task.classes is None:
            return wide.reshape(len(wide), -1)
        rank = facts.rank_of(self._value) or wide.ndim
        axis = self._axis % rank
        wide = np.moveaxis(wide, axis + (axis < self._sample_axis) + wide.ndim - rank, -1)
        wide = wide.reshape(len(wide), -1, wide.shape[-1])
        if holds_probabilities(self._value):
            # A float32 probability that has underflowed must not make the loss infinite.
            return metrics.log_probabilities(np.maximum(wide, 1e-45), ScoreKind.PROBABILITIES)
        return metrics.log_softmax(wide)

    def _losses_and_metrics(self, predictions: Array, labels: Array) -> tuple[Array, Array]:
        """Each sample's loss, and its accuracy or term of R²."""
        task, each = self._task, labels[0].size
        per_output = task.classes is None or task.soft
        if (predictions[0].size if per_output else predictions.shape[1]) != each:
            raise InputError(
                f"a sample has {each} labels, which do not fit {self._adapted.scores!r}. Give a "
                "label for each of its positions, or name another output with `--scores`."
            )
        labels = labels.reshape(len(labels), -1)
        if task.is_regression:
            losses = metrics.squared_error(predictions, labels)
            return losses, task.sample_metrics(predictions, labels)
        weights = self._weights_for(predictions.shape[-1])
        if task.multi:
            losses = metrics.binary_cross_entropy(predictions, labels, weights)
            return losses, task.sample_metrics(predictions, labels)
        if task.soft:
            losses = metrics.soft_cross_entropy(predictions[:, 0], labels * weights)
            return losses, task.sample_metrics(predictions[:, 0], labels)
        losses = metrics.cross_entropy(predictions * weights, labels)
        return losses, metrics.accuracy(predictions.argmax(-1), labels)


def _joined(parts: Sequence[Array]) -> Any:
    return (
        parts[0]
        if len(parts) == 1
        else sample_axis.stacked([row for part in parts for row in part])
    )
