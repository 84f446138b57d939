"""`gt.evaluate`: how well a model predicts the labels of a data set.

One run hands each batch to a tally, which keeps a row for each sample and the counts that its
metrics need. The formulas are those of `runs/metrics.py`.

- `tallies`: classes (of samples, pixels or tokens), several classes at once, and measurements.
- `detection`: boxes.
- `results`: what `evaluate` returns.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.evaluation import tallies
from graphtap.analysis.evaluation.detection import DetectionTally
from graphtap.analysis.evaluation.results import Evaluation
from graphtap.datasets import model_fit
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.datasets.sources import multi_labels
from graphtap.errors import InputError, listing
from graphtap.formats import description, editing
from graphtap.formats.files import check_writable
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.scores import ScoreKind, holds_probabilities, score_kind
from graphtap.graph.topology import name_of
from graphtap.inputs.class_names import class_names
from graphtap.model import Model, load
from graphtap.runs.batch import Batch, RunInfo
from graphtap.runs.outputs import check_outputs

DETECTION = "detection"
TASKS = (description.CLASSIFICATION, description.MULTI_LABEL, description.REGRESSION, DETECTION)


def evaluate(
    model: Any,
    data: Any,
    *,
    task: str | None = None,
    scores: str | None = None,
    out: str | os.PathLike[str] | None = None,
    skip_bad: bool = False,
    callbacks: Any = (),
) -> Evaluation:
    """Score a model on a data set. Without labels, it only gives the predictions.

    `task` is classification, multi-label, regression or detection; by default, what the model and
    the labels show. `scores` is the tensor that holds the predictions. `out` is a CSV file for
    them.
    """
    if task is not None and task not in TASKS:
        raise InputError(f"task is one of {listing(TASKS)}, not {task!r:.60}.")
    opened, given = load(model), dataset(data)
    if out is not None:
        if Path(out).suffix.lower() != ".csv":
            raise InputError(f"predictions are written as .csv, not as {Path(out).name}.")
        check_writable(Path(out))
        check_outputs([Path(out)], [opened.source], given)
    task = task or _evident_task(opened.source, given)
    if task == description.MULTI_LABEL:
        given = model_fit.as_multi_label(given)
    if task != description.REGRESSION:
        given = model_fit.with_model_classes(given, opened.source, scored=True)
    if task == DETECTION or (task is None and _may_detect(opened.source, given)):
        # Many detectors give each image its own number of boxes, with no axis of samples.
        given = replace(given, batch_size=1)
    if scores is not None and scores not in opened.outputs:
        opened = Model(editing.cut(opened.source, scores), opened.runtime)
        scores = next(iter(opened.outputs))
    collector = _Collector(task, scores or _score_output(opened.source))
    others = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    opened.tap([]).run(given, callbacks=[*others, collector], skip_bad=skip_bad)
    found = collector.result()
    if out is not None:
        found.save(out)
    return found


def _evident_task(source: Source, data: Dataset) -> str | None:
    """The task, if the labels or the model's description settle it before any run."""
    labels = data.label_source
    if labels.boxes is not None:
        return DETECTION
    if source.description.task and source.description.scores in source.values:
        return source.description.task
    own = labels.classes and not model_fit.missing_classes(data, class_names(source))
    if labels.multi or (not own and multi_labels.are_lists(labels)):
        return description.MULTI_LABEL
    return None


def _may_detect(source: Source, data: Dataset) -> bool:
    """Whether a model for images has outputs that are tables, and there are no labels to go by."""
    outputs = [source.values[name_of(value)] for value in source.model.graph.outputs]
    # Probabilities for each pixel or token are a table too.
    if all(score_kind(value) is not ScoreKind.LOGITS for value in outputs):
        return False
    ranks = [facts.rank_of(value) for value in outputs]
    has_boxes = 3 in ranks or any(
        (facts.shape_of(v) or ())[-1:] in ((4,), (5,), (6,), (7,)) and source.axes.batch(v) is None
        for v in outputs
    )
    takes_images = any(facts.rank_of(value) in (3, 4) for value in source.inputs)
    return (
        takes_images and has_boxes and data.count is not None and data.label_source.values is None
    )


def _score_output(source: Source) -> str:
    """The output that the model was tuned on, or else the first that looks like scores."""
    names = [name_of(value) for value in source.model.graph.outputs]
    if source.description.scores in names:
        return source.description.scores
    # A classifier of scikit-learn gives its own labels first, which need not count from 0.
    if not facts.is_float(source.values[names[0]]):
        return names[0]
    likely = (n for n in names if "logit" in n.lower() or holds_probabilities(source.values[n]))
    return next(likely, names[0])


class _Collector:
    """The callback that chooses a tally on the first batch, and feeds it."""

    def __init__(self, task: str | None, output: str) -> None:
        self._task, self._output = task, output
        self._tally: tallies.MetricTally | None = None

    def on_start(self, info: RunInfo) -> None:
        self._info = info

    def on_batch(self, batch: Batch) -> None:
        batch.first_output, batch.predictions = self._output, batch.outputs[self._output]
        self._tally = self._tally or self._kind(batch)(self._info, self._output, self._task)
        self._tally.add(batch)

    def _kind(self, batch: Batch) -> Callable[[RunInfo, str, str | None], tallies.MetricTally]:
        info, task = self._info, self._task
        assert info.source is not None
        guessed = task is None and _may_detect(info.source, info.data)
        if task == DETECTION or (guessed and DetectionTally.recognises(batch)):
            return DetectionTally
        if task is None and batch.labels is not None and not isinstance(batch.labels, list):
            every = info.data.labels
            labels = np.asarray(batch.labels) if every is None else every
            shape: Sequence[int] = np.shape(batch.outputs[self._output])
            if labels.shape[1:] == shape[1:] and multi_labels.are_multi_hot(labels):
                return tallies.MultiLabelTally
        return (
            tallies.MultiLabelTally if task == description.MULTI_LABEL else tallies.SingleLabelTally
        )

    def result(self) -> Evaluation:
        if self._tally is None:
            raise InputError("no sample was scored.")
        found, info = self._tally.result(), self._info
        lost = [f"Left out as unreadable: {listing((n for n, _ in info.skipped), 3)}."]
        notes = (*found.notes, *info.notes, *(lost if info.skipped else []))
        return replace(found, notes=tuple(dict.fromkeys(notes)))
