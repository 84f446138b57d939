"""What `evaluate` gives back."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphtap.formats import csv_file
from graphtap.formats.files import atomic
from graphtap.support.display import Shown


@dataclass(frozen=True)
class ClassScore:
    """One class's metrics. `support` counts its samples, pixels, tokens or boxes.

    `precision` is None for a class that was never predicted, and `recall` for one with no support.
    """

    name: str
    support: int
    precision: float | None
    recall: float | None
    iou: float | None = None
    average_precision: float | None = None


@dataclass(frozen=True)
class Confusion:
    label: str
    prediction: str
    count: int


@dataclass(frozen=True)
class Prediction:
    """One sample's prediction, or for a detector one of its boxes. What does not apply is None.

    A class is given by name where it has one. Several classes or numbers are a list.
    """

    id: Any
    label: Any = None
    prediction: Any = None
    confidence: float | None = None
    loss: float | None = None
    iou: float | None = None
    # x1, y1, x2, y2, in the pixels of the image as it was given.
    box: tuple[float, ...] | None = None


@dataclass(frozen=True, repr=False)
class Evaluation(Shown):
    """A model's metrics on a data set. What does not apply to its `task` is None or empty.

    `samples` counts those with a label. `interval` is the 95% interval of `accuracy`. `confusions`
    has the commonest first, and `worst` the samples with the highest loss.
    """

    task: str
    samples: int
    predictions: tuple[Prediction, ...]
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    r2: float | None = None
    mean_absolute_error: float | None = None
    iou: float | None = None
    mean_average_precision: float | None = None
    average_precision_50: float | None = None
    loss: float | None = None
    classes: tuple[ClassScore, ...] = ()
    confusions: tuple[Confusion, ...] = ()
    worst: tuple[Prediction, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Evaluation({self.task}, {self.samples:,} labelled samples)"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the predictions as CSV, without the columns that do not apply."""
        rows = self.predictions
        optional = ("label", "prediction", "confidence", "loss", "iou")
        used = (
            n for n in optional if n == "prediction" or any(getattr(r, n) is not None for r in rows)
        )
        names = ["id", *used]
        corners = ["x1", "y1", "x2", "y2"] if self.task == "detection" else []
        separator = "," if self.task == "multi-label" else " "

        def cell(value: Any) -> str:
            if not isinstance(value, list):
                return csv_file.cell(value)
            texts = [item if isinstance(item, str) else csv_file.cell(item) for item in value]
            return csv_file.cell(separator.join(texts))

        cells = ([cell(x) for x in (*(getattr(r, n) for n in names), *(r.box or ()))] for r in rows)
        with atomic(Path(path)) as partial:
            partial.write_bytes(csv_file.encoded(cells, [*names, *corners]))
