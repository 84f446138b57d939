"""Recognises a detector's outputs, and reads its detections from them.

Exports differ in whether boxes and scores are joined, on which axis, in the form of a box, and in
whether non-maximum suppression has been done. The graph seldom says, so `find_layout` judges by
the shapes and numbers of one image's outputs, and `DetectorLayout.about` says what it found.

The decoding also takes expressions, as samples × rows × columns, for a model that explains itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.graph.facts import Array

# Detections are kept as COCO's evaluation expects them: many, and down to low scores.
LEAST_SCORE, MOST_DETECTIONS, SUPPRESSION_IOU = 0.001, 300, 0.7
# A detection with this score is taken for an object.
CONFIDENT = 0.25
_MOST_CANDIDATES = 3000


@dataclass(frozen=True)
class Detections:
    """One image's detections, by falling score.

    `boxes` are x1, y1, x2, y2 in the pixels of the model's input. `rows` are their anchors or
    queries in the outputs.
    """

    boxes: Array
    scores: Array
    classes: Array
    rows: Array


def box_iou(a: Array, b: Array, crowds: Array | None = None) -> Array:
    """The IoU of each box of `a` with each of `b`. For `crowds` in `b`, it is a share of `a`."""
    a, b = a[..., None, :4], b[..., None, :, :4]
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(0).prod(-1)
    own, other = ((x[..., 2:] - x[..., :2]).clip(0).prod(-1) for x in (a, b))
    union = own + other - shared if crowds is None else np.where(crowds, own, own + other - shared)
    iou: Array = shared / np.maximum(union, 1e-12)
    return iou


@dataclass(frozen=True)
class Columns:
    """Some columns of an output that has a row for each box, or if `turned`, a column for each."""

    output: str
    start: int = 0
    stop: int | None = None
    turned: bool = False

    def read(self, outputs: Mapping[str, Any]) -> Array:
        table: Array = outputs[self.output]
        if isinstance(table, np.ndarray):
            table = np.asarray(table, np.float64).reshape(table_shape(table.shape))
        return (table.swapaxes(-1, -2) if self.turned else table)[..., self.start : self.stop]


@dataclass(frozen=True)
class DetectorLayout:
    """Where a detector's outputs have their boxes, scores and classes, and what those mean."""

    boxes: Columns
    scores: Columns
    # The class of each box, if the model has chosen. Otherwise each class has a column of `scores`.
    classes: Columns | None = None
    objectness: Columns | None = None
    # `xyxy`, `yxyx` or `cxcywh`, and whether in shares of the image's size.
    form: str = "xyxy"
    relative: bool = False
    # `softmax` or `sigmoid`, if `scores` are logits.
    activation: str = ""
    # The column of `scores` that stands for no object.
    background: int | None = None
    needs_suppression: bool = False
    # The number of columns of `scores`, if each is a class.
    class_count: int | None = None

    @property
    def about(self) -> str:
        unit = "shares of the image" if self.relative else "pixels"
        scores = f"the {self.activation} of " if self.activation else ""
        weighted = ", times its objectness" if self.objectness else ""
        suppressed = f" Overlaps above an IoU of {SUPPRESSION_IOU} are suppressed."
        suppressed = suppressed if self.needs_suppression else ""
        return (
            f"Boxes are read from {self.boxes.output!r} as {self.form} in {unit}, and scores as "
            f"{scores}{self.scores.output!r}{weighted}.{suppressed}"
        )

    def probabilities(self, outputs: Mapping[str, Array]) -> Array:
        """Boxes × classes, or one column if the model has chosen the classes."""
        scores = _activated(self.scores.read(outputs), self.activation)
        return scores * self.objectness.read(outputs) if self.objectness else scores

    def candidates(self, outputs: Mapping[str, Array]) -> Array:
        """The probabilities, with zeros for the background and for all but a softmax's winner."""
        table = self.probabilities(outputs)
        columns = np.arange(self.class_count or table.shape[-1])
        if self.background is not None:
            table = np.where(columns == self.background, 0, table)
        if self.activation == "softmax":
            table = np.where(table.argmax(-1)[..., None] == columns, table, 0)
        return table

    def corners(self, outputs: Mapping[str, Array], size: tuple[int, int]) -> Array:
        """Every box as x1, y1, x2, y2, in an input of this height and width."""
        boxes = self.boxes.read(outputs)
        if self.form == "cxcywh":
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)
        elif self.form == "yxyx":
            boxes = boxes[..., [1, 0, 3, 2]]
        return boxes * np.tile(size[::-1], 2).astype(boxes.dtype) if self.relative else boxes

    def detections(self, outputs: Mapping[str, Array], size: tuple[int, int]) -> Detections:
        """The detections in one image's outputs, which have no axis of samples."""
        boxes, table = self.corners(outputs, size), self.candidates(outputs)
        rows, columns = np.nonzero(table >= LEAST_SCORE)
        order = np.argsort(-table[rows, columns], kind="stable")[:_MOST_CANDIDATES]
        rows, columns = rows[order], columns[order]
        classes = self.classes.read(outputs)[rows, 0].astype(np.int64) if self.classes else columns
        kept = _unsuppressed(boxes[rows], classes) if self.needs_suppression else slice(None)
        rows, columns, classes = (x[kept][:MOST_DETECTIONS] for x in (rows, columns, classes))
        return Detections(boxes[rows], table[rows, columns], classes, rows)


def _unsuppressed(boxes: Array, classes: Array) -> Array:
    """The places of the boxes that no earlier one of their class overlaps too much."""
    left, kept = np.arange(len(boxes)), list[int]()
    while left.size and len(kept) < MOST_DETECTIONS:
        first, left = left[0], left[1:]
        kept.append(first)
        overlaps = box_iou(boxes[first, None], boxes[left])[0] > SUPPRESSION_IOU
        left = left[~(overlaps & (classes[left] == classes[first]))]
    return np.array(kept, np.int64)


def _activated(scores: Array, activation: str) -> Array:
    if activation == "softmax":
        grown = np.exp(scores - scores.max(-1, keepdims=True))
        scores = grown / grown.sum(-1, keepdims=True)
    elif activation:
        scores = 1 / (1 + np.exp(-scores.clip(-80)))
    return scores


def table_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The two axes of one image's output. A vector is one column."""
    return _long_shape(shape) if len(shape) > 1 else (math.prod(shape), 1)


def _long_shape(given: tuple[int, ...]) -> tuple[int, ...]:
    """A shape without axes of size 1, as far as two axes remain."""
    shape = list(given)
    while len(shape) > 2 and 1 in shape:
        shape.remove(1)
    return tuple(shape)


def _are_shares(array: Array) -> bool:
    return bool(((array >= 0) & (array <= 1)).all())


def _are_whole(array: Array) -> bool:
    return bool((array % 1 == 0).all())


def find_layout(outputs: Mapping[str, Array], classes: int | None = None) -> DetectorLayout | None:
    """The layout of one image's outputs, without their axis of samples. None if it has none.

    `classes` is the number of classes, if that is known. An image in which a model with its own
    suppression finds nothing shows no layout.
    """
    numeric = {
        name: array.reshape(_long_shape(array.shape))
        for name, array in outputs.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and array.size
    }
    tables = {name: array for name, array in numeric.items() if array.ndim == 2}
    layouts = (
        *(_apart(name, numeric) for name in sorted(tables, key=lambda n: "box" not in n.lower())),
        *(_joined(name, array, classes) for name, array in tables.items()),
    )
    layout = next(filter(None, layouts), None)
    if layout is None:
        return None
    boxes = layout.boxes.read(outputs)
    ordered = (boxes[:, 2:] >= boxes[:, :2]).all(1).mean() > 0.98
    # transformers and TensorFlow's detection API are known by their names.
    ordered &= not (layout.boxes.output == "pred_boxes" and layout.activation)
    corners = "yxyx" if layout.boxes.output.startswith("detection_boxes") else "xyxy"
    relative = bool(np.quantile(np.abs(boxes), 0.95) <= 2)
    layout = replace(layout, form=corners if ordered else "cxcywh", relative=relative)
    if layout.classes is not None:
        return layout
    # DETR and its kin give logits for a set of queries, and are trained to need no suppression.
    queries = bool(layout.activation) and relative and layout.form == "cxcywh"
    count = layout.scores.read(outputs).shape[1]
    return replace(layout, needs_suppression=not queries, class_count=count)


def _apart(name: str, arrays: Mapping[str, Array]) -> DetectorLayout | None:
    """The layout in which the output `name` has the boxes, and others their scores or classes."""
    shape = arrays[name].shape
    turned = shape[0] == 4 and shape[1] not in (4, 5)
    count, width = shape[::-1] if turned else shape
    if width not in (4, 5):
        return None
    boxes, others = Columns(name, 0, 4, turned), {n: a for n, a in arrays.items() if n != name}
    vectors = [n for n, a in others.items() if a.size == count and a.ndim and count in a.shape]
    whole = [n for n in vectors if _are_whole(others[n]) and "score" not in n.lower()]
    # With one box, the number of detections is a vector too.
    whole.sort(key=lambda n: "num" in n.lower())
    shares = [n for n in vectors if n not in whole and _are_shares(others[n])]

    def vector(output: str) -> Columns:
        return Columns(output, turned=others[output].shape == (1, count))

    if whole and (width == 5 or shares):
        scores = Columns(name, 4, 5) if width == 5 else vector(shares[0])
        return DetectorLayout(boxes, scores, vector(whole[0]))
    fitting = [n for n, a in others.items() if a.ndim == 2 and count in a.shape] + shares
    if width == 5 or not fitting:
        return None
    output = min(fitting, key=lambda n: not any(w in n.lower() for w in ("logit", "score", "conf")))
    scores = Columns(output, turned=others[output].shape[0] != count)
    table = scores.read(arrays)
    activation = "" if _are_shares(table) else "softmax"
    shared = _activated(table, activation)
    # Most boxes hold no object. Where classes exclude each other, one column says so.
    ends = [end for end in (table.shape[1] - 1, 0) if np.median(shared[:, end]) > 0.5]
    exclusive = table.shape[1] > 1 and np.allclose(shared.sum(1), 1, atol=1e-2)
    if ends and exclusive and np.median(table[:, ends[0]]) > 0:
        return DetectorLayout(boxes, scores, activation=activation, background=ends[0])
    return DetectorLayout(boxes, scores, activation=activation and "sigmoid")


def _joined(name: str, array: Array, classes: int | None) -> DetectorLayout | None:
    """The layout in which one output has each box with its scores."""
    if array.shape[1] == 6 and _are_whole(array[:, 5]) and _are_shares(array[:, 4]):
        return DetectorLayout(Columns(name, 0, 4), Columns(name, 4, 5), Columns(name, 5, 6))
    if array.shape[1] == 7 and _are_whole(array[:, [0, 5]]) and _are_shares(array[:, 6]):
        # The first column is the image's number.
        return DetectorLayout(Columns(name, 1, 5), Columns(name, 6, 7), Columns(name, 5, 6))
    for turned in sorted((False, True), key=lambda turned: array.shape[not turned]):
        rows = array.T if turned else array
        if rows.shape[1] < 5 or not _are_shares(rows[:, 4:]):
            continue
        boxes = Columns(name, 0, 4, turned)
        if _has_objectness(rows, classes):
            return DetectorLayout(
                boxes, Columns(name, 5, None, turned), None, Columns(name, 4, 5, turned)
            )
        return DetectorLayout(boxes, Columns(name, 4, None, turned))
    return None


def _has_objectness(rows: Array, classes: int | None) -> bool:
    if classes is not None and rows.shape[1] - classes in (4, 5):
        return bool(rows.shape[1] - classes == 5)
    # Beside an objectness, class scores are not trained on the background, and stay high there.
    usual = np.median(rows[:, 5:].max(1, initial=0))
    return bool(usual > max(10 * np.median(rows[:, 4]), 0.05))
