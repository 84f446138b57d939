"""Applies the losses and metrics to a model's output, batch by batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.description import REGRESSION
from graphtap.graph import facts, scores
from graphtap.graph.facts import Array
from graphtap.graph.padding import Mask
from graphtap.graph.scores import ScoreKind
from graphtap.inputs import masks
from graphtap.inputs.class_names import described_classes
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.runs.batch import Batch, RunInfo
from graphtap.runs.metrics import (
    are_class_numbers,
    are_distributions,
    cross_entropy,
    iou,
    log_probabilities,
    soft_cross_entropy,
    squared_error,
    sums_to_one,
)

# How many labels are read to tell classes from regression targets.
_LABELS_READ = 4096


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
        if self._kind is ScoreKind.SIGMOIDS or not sums_to_one(label, 0):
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
    if log_p is not None and sums_to_one(np.exp(log_p), 0):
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
