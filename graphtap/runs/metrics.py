"""What a model's first output says about each sample, and how that compares with its label."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.graph import facts, scores
from graphtap.graph.facts import Array
from graphtap.graph.shapes.shape_rules import operators
from graphtap.inputs import masks
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError
from graphtap.runs.batch import Batch, RunInfo

# How many labels tell what kind they are.
_LOOKED_AT = 4096
_PASSING = operators("Identity Cast Reshape Flatten Squeeze Unsqueeze Transpose Resize Upsample")


@dataclass
class Verdict:
    """Of one sample. For a mask or a sequence, `prediction` has a class at each position."""

    prediction: Any = None
    label: Any = None
    confidence: float | None = None
    loss: float | None = None
    iou: float | None = None
    # How many the model has, if it is known.
    classes: int | None = None


class Scorer:
    def __init__(self, info: RunInfo) -> None:
        self._info = info
        self.notes: dict[str, None] = {}
        self.names = info.data.classes
        source = info.source
        outputs = source.standard.graph.outputs if source else ()
        self._output = outputs[0] if outputs else None
        self._form = self._form_of_output()
        self._measures: bool | None = None
        self._own_loss = isinstance(info.objective, CrossEntropy | MeanSquaredError)

    def _form_of_output(self) -> str:
        """`logits`, `probabilities` that sum to 1, or `sigmoids`, which need not."""
        if self._output is None:
            return "logits"
        if scores.holds_probabilities(self._output):
            return "probabilities"
        node = self._output.producer()
        while node is not None and node.op_type in _PASSING and node.inputs[0] is not None:
            node = node.inputs[0].producer()
        return "sigmoids" if node and node.op_type in ("Sigmoid", "HardSigmoid") else "logits"

    def __call__(self, batch: Batch) -> list[Verdict]:
        outputs = self.outputs(batch)
        labels = [None] * len(outputs) if batch.labels is None else batch.labels
        if self._measures is None:
            self._measures = self._are_measurements(batch, np.asarray(outputs[0]))
        with np.errstate(all="ignore"):
            samples = zip(outputs, labels, self._real_tokens(batch, outputs), strict=True)
            found = [self.verdict(*_unpadded(*sample)) for sample in samples]
        own = batch.objective_loss
        if batch.labels is not None and own is not None and len(own) == len(found):
            for verdict, loss in zip(found, own, strict=True):
                verdict.loss = float(loss)
        return found

    @property
    def needs_for_losses(self) -> set[str]:
        if self._own_loss:
            return set()
        return {"labels", "predictions", *(["inputs"] if self.mask else [])}

    def losses(self, batch: Batch) -> Array | None:
        """Each sample's, or NaN where its label gives none. None if no label does."""
        if batch.labels is None or batch.by_sample("outputs", batch.first_output) is None:
            return None
        found = np.array([verdict.loss for verdict in self(batch)], np.float32)
        return None if np.isnan(found).all() else found

    @property
    def mask(self) -> str | None:
        """The input that tells padding, if the output has an entry for each token."""
        source, value = self._info.source, self._output
        if source is None or value is None or source.axes.mask is None:
            return None
        axes = source.axes
        by_token = axes.tokens(value) == [1] and axes.is_masked(value, 1)
        return source.axes.mask.name if by_token and (facts.rank_of(value) or 0) > 2 else None

    def _real_tokens(self, batch: Batch, outputs: Any) -> Any:
        mask = (batch.inputs or {}).get(self.mask or "")
        return [None] * len(outputs) if mask is None else mask

    @staticmethod
    def outputs(batch: Batch) -> Any:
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

    def _are_measurements(self, batch: Batch, output: Array) -> bool:
        """Whether the task is a regression. It is settled once, so all rows mean the same."""
        objective = self._info.objective
        if self._own_loss:
            return isinstance(objective, MeanSquaredError)
        if self._form != "logits" or output.dtype.kind in "OUSiub":
            return False
        if batch.labels is None:
            return output.size == 1
        known = self._info.data.label_source.values
        if known is None or isinstance(known, list):
            known = batch.labels[0][None] if isinstance(batch.labels, list) else batch.labels
        rows = np.asarray(known[: max(_LOOKED_AT // max(np.size(known[0]), 1), 1)])
        if not _alike(rows[0], output):
            return False
        return not (np.isin(rows, (0, 1, IGNORED_LABEL)).all() or _sum_to_one(rows))

    def verdict(self, output: Any, label: Any = None, is_mask: bool = False) -> Verdict:
        if isinstance(output, dict):
            best = max(output, key=output.__getitem__)
            return Verdict(best, label, float(output[best]))
        output = np.asarray(output)
        label = None if label is None else np.asarray(label)
        if output.dtype.kind in "OUSiub":
            return self._compared(Verdict(output.squeeze(), label))
        output = output.astype(np.float32 if output.itemsize < 8 else float)
        if self._measures:
            fits = label is not None and label.size == output.size
            error = np.mean(np.square(output.ravel() - np.ravel(label))) if fits else None
            return Verdict(output.squeeze(), label, loss=error and float(error))
        axis = self._class_axis(output, label, is_mask)
        by_class = output[None] if axis is None else np.moveaxis(output, axis, 0)
        if label is not None and axis is not None and len(by_class) > 1 and _alike(label, output):
            label = np.moveaxis(label.reshape(output.shape), axis, 0)
            return self._against_shares(by_class, label)
        logs = self._logs(by_class)
        found = Verdict(logs.argmax(0).squeeze(), label, _confidence(logs), classes=len(logs))
        return self._compared(found, logs)

    def _class_axis(self, output: Array, label: Array | None, is_mask: bool) -> int | None:
        """Within one sample. None if each number is the score of one position."""
        masked = is_mask or (label is not None and label.squeeze().ndim == 2)
        if output.ndim == 0 or (output.ndim == 2 and masked and not self._is_one_hot(label)):
            return None
        source, value = self._info.source, self._output
        if sum(size > 1 for size in output.shape) < 2 and (label is None or label.size == 1):
            return int(np.argmax(output.shape))
        if source is None or value is None or facts.rank_of(value) != output.ndim + 1:
            return 0 if output.ndim > 2 else output.ndim - 1
        objective = self._info.objective
        given = getattr(objective, "class_axis", None)
        given = given if getattr(objective, "tensor", None) == value.name else None
        axis = scores.class_axis(source.standard.graph, value, given, source.axes)
        axis %= output.ndim + 1
        return axis - (axis > (source.axes.batch(value) or 0))

    @staticmethod
    def _is_one_hot(label: Array | None) -> bool:
        return label is not None and label.dtype.kind == "f" and _sum_to_one(label)

    def _logs(self, by_class: Array) -> Array:
        """Log-probabilities. A single score is that of class 1, against class 0."""
        if self._form == "logits":
            if len(by_class) == 1:
                by_class = np.concatenate([np.zeros_like(by_class), by_class])
            shifted = by_class - by_class.max(0)
            return np.asarray(shifted - np.log(np.exp(shifted).sum(0)))
        shares = np.concatenate([1 - by_class, by_class]) if len(by_class) == 1 else by_class
        return np.asarray(np.log(shares))

    def _against_shares(self, by_class: Array, label: Array) -> Verdict:
        """Labels with a number for each class: probabilities, or any number of ones."""
        logs = self._logs(by_class)
        found = Verdict(logs.argmax(0).squeeze(), None, _confidence(logs), classes=len(logs))
        if self._form == "sigmoids" or not np.allclose(label.sum(0), 1, atol=1e-2):
            self.notes["A sample can have several classes, so its label is left blank."] = None
            return found
        found.label = label.argmax(0).squeeze()
        found = self._compared(found)
        found.loss = -float(np.sum(label * logs, where=label != 0))
        return found

    def _compared(self, found: Verdict, logs: Array | None = None) -> Verdict:
        if found.label is None or found.prediction.dtype.kind in "OUS":
            return found
        found.label = label = found.label.squeeze()
        if label.dtype.kind in "OUS":
            self.notes["Labels are names without numbers, so some metrics are left blank."] = None
            return found
        known, classes = label[label != IGNORED_LABEL], found.classes
        if classes and self.names and len(self.names) != classes:
            why = f"The data has {len(self.names)} classes, and the model {classes}"
        elif not ((known >= 0) & (known < (classes or np.inf)) & (known % 1 == 0)).all():
            why = "Some labels are not among the model's classes"
        elif label.ndim != found.prediction.ndim or (
            label.ndim != 2 and label.shape != found.prediction.shape
        ):
            why = "The labels do not have the shape of the predictions"
        else:
            if known.size:
                _score(found, label.astype(np.int64), logs)
            return found
        self.notes[f"{why}, so some metrics are left blank."] = None
        return found


def _score(found: Verdict, label: Array, logs: Array | None) -> None:
    shape = found.prediction.shape
    if label.ndim:
        fitted = found.prediction
        fitted = masks.resized(fitted, label.shape) if label.ndim == 2 else fitted
        found.iou = iou(fitted, label, binary=found.classes == 2)
    if logs is not None and np.allclose(np.exp(logs).sum(0), 1, atol=1e-2):
        small = masks.resized(label, shape) if label.ndim == 2 else label
        picked = np.take_along_axis(logs.reshape(-1, *shape), np.maximum(small, 0)[None], 0)[0]
        found.loss = 0.0 - float(np.sum(picked, where=small != IGNORED_LABEL, dtype=float))


def iou(predicted: Array, label: Array, binary: bool) -> float:
    """The mean over the classes that either has. With two, the background does not count."""
    known = label != IGNORED_LABEL
    predicted, label = predicted[known], label[known]
    classes = [c for c in np.union1d(predicted, label) if c or not binary]
    pairs = ((predicted == c, label == c) for c in classes)
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs] or [1.0]))


def _unpadded(output: Any, label: Any, mask: Array | None) -> tuple[Any, Any]:
    """A sample's metrics must not depend on the longest text of its batch."""
    if mask is None or not mask.any():
        return output, label
    by_token = np.shape(label)[:1] == mask.shape
    return output[mask != 0], label[mask != 0] if by_token else label


def _alike(label: Array, output: Array) -> bool:
    """Whether there is a label for each number of the output. Sizes alone can coincide."""
    return label.dtype.kind not in "OUS" and label.squeeze().shape == output.squeeze().shape


def _confidence(logs: Array) -> float:
    return float(np.exp(logs.max(0)).mean())


def _sum_to_one(rows: Array) -> bool:
    axes = (a for a in range(1, rows.ndim) if rows.shape[a] > 1)
    return bool((rows >= 0).all()) and any(np.allclose(rows.sum(a), 1, atol=1e-2) for a in axes)
