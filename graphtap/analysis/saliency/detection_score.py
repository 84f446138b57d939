"""The score of a detection as an expression, so that a written model finds it in any image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.graph.detections import (
    LEAST_SCORE,
    SUPPRESSION_IOU,
    Columns,
    DetectorLayout,
    box_iou,
    table_shape,
)
from graphtap.model import Model


@dataclass(frozen=True)
class DetectionScore:
    """The detection `number` by falling score, among those of the class `only` or of all."""

    layout: DetectorLayout
    # The shape of each output, as one image gave it.
    shapes: Mapping[str, tuple[int, ...]]
    number: int
    only: int | None

    def has_samples(self, model: Model, image: Any) -> bool:
        """Whether the scores have an axis of samples. Suppression in the graph may drop it."""
        name = self.layout.scores.output
        return (
            len(self.shapes[name]) > 2 or (model[name].tree.dims or ())[:1] == image.tree.dims[:1]
        )

    def expression(self, model: Model, image: Any, classes: Any = None) -> Any:
        """Samples × boxes × classes, which is zero but for that detection's score, if it exists.

        `image` is the input, and `classes` has each sample's class, in place of `only`.
        """
        layout, samples = self.layout, image.shape[0] if self.has_samples(model, image) else 1
        parts = filter(None, (layout.boxes, layout.scores, layout.classes, layout.objectness))
        tables = {part.output: self._table(model, part, samples) for part in parts}
        only = self.only if classes is None else classes[:, None, None]
        chosen = self._chosen({name: x.detach() for name, x in tables.items()}, only)
        scores = layout.scores.read(tables)
        if layout.objectness is not None:
            scores = scores + layout.objectness.read(tables)
        return np.where(chosen, scores, 0)

    def _table(self, model: Model, part: Columns, samples: Any) -> Any:
        """An output as samples × the two axes of its table. The number of boxes may vary."""
        rows, columns = table_shape(self.shapes[part.output])
        sizes = (rows, -1) if part.turned else (-1, columns)
        return model[part.output].astype(np.float32).reshape(samples, *sizes)

    def _chosen(self, tables: Mapping[str, Any], only: Any) -> Any:
        """A mask of the detection's box and class. It follows `DetectorLayout.detections`."""
        layout = self.layout
        table = layout.candidates(tables)
        count = layout.class_count or 1
        columns, rows = np.arange(count), np.cumsum(np.ones_like(table[..., :1], np.int64), 1) - 1
        if only is not None:
            kinds: Any = layout.classes.read(tables) if layout.classes else columns
            table = np.where(kinds.astype(np.int64) == only, table, 0)

        def ranked(rank: int) -> tuple[Any, Any]:
            # The zeros stand in for the detections that an image lacks.
            padding = np.tile(np.zeros_like(table.sum(axis=(1, 2)))[:, None], (1, rank + 1))
            flat = np.concatenate([table.reshape(table.shape[0], -1), padding], 1)
            place = (np.argsort(-flat, 1)[:, rank] if rank else flat.argmax(1))[:, None, None]
            return place // count, place % count

        for _ in range(self.number if layout.needs_suppression else 0):
            # An IoU does not depend on the image's size.
            boxes, (row, column) = layout.corners(tables, (1, 1)), ranked(0)
            overlaps = box_iou(boxes, np.take_along_axis(boxes, row, 1)) > SUPPRESSION_IOU
            table = np.where((overlaps | (rows == row)) & (column == columns), 0, table)
        row, column = ranked(0 if layout.needs_suppression else self.number)
        return (rows == row) & (column == columns) & (table >= LEAST_SCORE)
