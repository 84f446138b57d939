"""The tally of a detector: mean average precision as COCO defines it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.evaluation.results import ClassScore, Confusion, Evaluation, Prediction
from graphtap.analysis.evaluation.tallies import MOST_WORST, check_finite, named, share
from graphtap.datasets import model_fit
from graphtap.datasets.preprocessing import decoded
from graphtap.datasets.sources.labels import Boxes
from graphtap.errors import InputError, listing
from graphtap.graph.detections import CONFIDENT, Detections, DetectorLayout, box_iou, find_layout
from graphtap.graph.facts import Array
from graphtap.inputs import examples, images
from graphtap.inputs.class_names import class_names
from graphtap.inputs.image_files import open_image
from graphtap.inputs.image_recipe import Recipe
from graphtap.runs import metrics
from graphtap.runs.batch import Batch, RunInfo


def _outputs(batch: Batch, place: int) -> dict[str, Array]:
    """One image's outputs, without the axis of samples."""
    found = {}
    for name, whole in batch.outputs.items():
        if len(batch.ids) > 1:
            rows = batch.by_sample("outputs", name)
            if rows is None:
                raise InputError(f"{name!r} has no axis of samples. Give one image in each batch.")
            found[name] = rows[place]
        elif isinstance(whole, np.ndarray):
            found[name] = whole[0] if whole.ndim > 2 and len(whole) == 1 else whole
    return found


class DetectionTally:
    def __init__(self, info: RunInfo, output: str, task: str | None) -> None:
        assert info.source is not None
        self._source = info.source
        self._data = model_fit.with_saved_preprocessing(info.data, info.source)
        self._truth: Boxes | None = info.data.label_source.boxes
        if self._truth is None and info.data.label_source.values is not None:
            raise InputError(
                "detection needs boxes as labels: COCO's JSON, a folder of YOLO's text files, or "
                "in Python a dict of `boxes` and `labels` for each image."
            )
        self._names = class_names(info.source)
        self._layout: DetectorLayout | None = None
        self._places = {sample: place for place, sample in enumerate(info.data.ids)}
        self._found: list[tuple[Any, Detections, Array | None]] = []
        self._notes: dict[str, None] = {}

    @staticmethod
    def recognises(batch: Batch) -> bool:
        outputs = _outputs(batch, 0)
        # A model with its own suppression may have found nothing.
        return find_layout(outputs) is not None or not all(map(np.size, outputs.values()))

    def add(self, batch: Batch) -> None:
        for place, sample in enumerate(batch.ids):
            outputs = _outputs(batch, place)
            check_finite(outputs.values(), [sample] * len(outputs))
            row = self._places.get(sample, len(self._found))
            size, seen, whole = self._geometry(batch, row)
            found = self._detections(outputs, size)
            scale = (seen[2:] - seen[:2]) / size[::-1]
            boxes = found.boxes * np.tile(scale, 2) + np.tile(seen[:2], 2)
            truth = None if self._truth is None else self._truth.rows[row].copy()
            if truth is not None and self._truth is not None and self._truth.relative:
                truth[:, :4] *= np.tile(whole, 2)
            self._found.append(
                (sample, replace(found, boxes=boxes.clip(0, np.tile(whole, 2))), truth)
            )

    def _detections(self, outputs: dict[str, Array], size: tuple[int, int]) -> Detections:
        nothing = Detections(np.zeros((0, 4)), np.zeros(0), *[np.zeros(0, np.int64)] * 2)
        if not all(map(np.size, outputs.values())):
            return nothing
        # Outputs of a fixed size are filled with zeros, which show no layout.
        if self._layout is None and not any(x.any() for x in outputs.values() if x.ndim > 1):
            return nothing
        self._layout = self._layout or find_layout(outputs, len(self._names) or None)
        if self._layout is None:
            shapes = listing(f"{name} {list(x.shape)}" for name, x in outputs.items())
            raise InputError(
                f"the outputs of {self._source.name} are not known as boxes and scores: {shapes}."
            )
        return self._layout.detections(outputs, size)

    def _geometry(self, batch: Batch, row: int) -> tuple[tuple[int, int], Array, Array]:
        """The input's height and width, the box of the image that it shows, and its size."""
        name, fed = max((batch.inputs or {}).items(), key=lambda item: np.size(item[1]))
        sample = np.asarray(fed[0] if np.ndim(fed) > 3 else fed)
        axis = examples.image_axis(self._source, name, sample)
        height, width = (side for a, side in enumerate(sample.shape) if a != axis)
        data, settings = self._data, self._data.preparation
        if settings.kind == "images":
            whole = data.contents.items[row].size
        elif settings.kind == "encoded":
            whole = decoded(data.contents.items[row], row).size
        elif settings.kind == "files" and not data.contents.items[row].lower().endswith(".npy"):
            whole = open_image(Path(data.contents.items[row])).size
        elif settings.preprocess is not None and model_fit.holds_pixels(data):
            shape = next(
                a for n, a in data.contents.named.items() if n not in data.contents.aside
            ).shape
            first = len(shape) == 4 and shape[3] not in (1, 3, 4)
            whole = (shape[3], shape[2]) if first else (shape[2], shape[1])
        else:
            return (height, width), np.array([0, 0, width, height]), np.array([width, height])
        seen: Sequence[float] = (0, 0, *whole)
        if settings.function:
            self._notes["Boxes are placed as if `preprocess` kept the whole of each image."] = None
        else:
            given = settings.preprocess
            recipe = given if isinstance(given, Recipe) else images.recipe_for(self._source, given)
            seen = images.ImageFitter(self._source, name, recipe, settings.sizes).visible_box(whole)
        return (height, width), np.array(seen, np.float64), np.array(whole)

    def _numbers(self, truth: Boxes) -> Array | None:
        """The model's class for each class of the labels, if those have names."""
        names, owner = truth.names, self._source.name
        count = self._layout.class_count if self._layout else None
        if not names:
            return None
        if self._names:
            known = model_fit.numbers_of(names, self._names)
            used = {int(n) for rows in truth.rows for n in rows[:, 4]}
            if missing := [names[n] for n in sorted(used) if names[n] not in known]:
                raise model_fit.lacking(owner, missing, self._names)
            return np.array([known.get(name, -1) for name in names])
        in_order = count == len(names) or (count is not None and max(truth.ids) >= count)
        how = "in the order of their ids" if in_order else "by their ids"
        self._notes[f"{owner} does not name its classes, so the categories were taken {how}."] = (
            None
        )
        numbers = np.arange(len(names)) if in_order else np.array(truth.ids)
        lookup = dict(zip(numbers.tolist(), names, strict=True))
        self._names = tuple(lookup.get(n, str(n)) for n in range(numbers.max() + 1))
        return numbers

    def result(self) -> Evaluation:
        if self._truth is not None and (numbers := self._numbers(self._truth)) is not None:
            for _, _, truth in self._found:
                assert truth is not None
                truth[:, 4] = numbers[truth[:, 4].astype(int)]
        rows = tuple(
            Prediction(
                sample, None, named(kind, self._names), float(score), box=tuple(box.tolist())
            )
            for sample, found, _ in self._found
            for box, score, kind in zip(found.boxes, found.scores, found.classes, strict=True)
            if score >= CONFIDENT
        )
        layout = [self._layout.about] if self._layout else ["The model found no object at all."]
        shown = f"Predictions, precision and recall count the boxes that score {CONFIDENT} or more."
        result = Evaluation("detection", 0, rows, notes=(*layout, shown, *self._notes))
        return result if self._truth is None else self._scored(result)

    def _scored(self, result: Evaluation) -> Evaluation:
        support, confusions, mistakes = Counter[int](), Counter[tuple[int, int]](), []
        matches: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
        for sample, found, truth in self._found:
            assert truth is not None
            single = truth[truth[:, 5] == 0]
            support.update(kinds := single[:, 4].astype(int).tolist())
            sure, wrong = found.scores >= CONFIDENT, len(single)
            for kind in np.unique(found.classes).tolist():
                own = np.flatnonzero(found.classes == kind)[: metrics.MOST_BOXES]
                theirs = truth[truth[:, 4] == kind]
                hits = metrics.match_boxes(found.boxes[own], theirs[:, :4], theirs[:, 5] > 0)
                matches[kind].append((found.scores[own], hits))
                wrong += int((hits[0, sure[own]] == 0).sum() - (hits[0, sure[own]] == 1).sum())
            for kind, overlaps in zip(
                kinds, box_iou(single, found.boxes[sure]) >= 0.5, strict=True
            ):
                if (covering := found.classes[sure][overlaps]).size and kind not in covering:
                    confusions[kind, int(covering[0])] += 1
            if wrong:
                labels, predicted = (
                    [named(n, self._names) for n in x] for x in (kinds, found.classes[sure])
                )
                mistakes.append(Prediction(sample, labels, predicted, loss=float(wrong)))
        count = self._layout.class_count if self._layout else None
        if count is not None and (odd := [kind for kind in support if kind >= count]):
            raise model_fit.lacking(self._source.name, odd, range(count))
        classes, areas = [], []
        for kind in sorted(support.keys() | matches.keys()):
            pairs = matches[kind] or [(np.zeros(0), np.zeros((len(metrics.BOX_THRESHOLDS), 0)))]
            scores, hits = (np.concatenate(parts, -1) for parts in zip(*pairs, strict=True))
            right, false = ((hits[0, scores >= CONFIDENT] == mark).sum() for mark in (1, 0))
            if support[kind]:
                areas.append(metrics.box_average_precisions(scores, hits, support[kind]))
            if support[kind] or false:
                shares = share(right, right + false), share(right, support[kind])
                area = float(areas[-1].mean()) if support[kind] else None
                name = str(named(kind, self._names))
                classes.append(ClassScore(name, support[kind], *shares, None, area))
        return replace(
            result,
            samples=len(self._found),
            mean_average_precision=float(np.mean(areas)) if areas else None,
            average_precision_50=float(np.mean([own[0] for own in areas])) if areas else None,
            classes=tuple(classes),
            confusions=tuple(
                Confusion(str(named(a, self._names)), str(named(b, self._names)), count)
                for (a, b), count in confusions.most_common()
            ),
            worst=tuple(sorted(mistakes, key=lambda row: -(row.loss or 0))[:MOST_WORST]),
        )
