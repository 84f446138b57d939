"""An evaluation, as lines for a terminal and as JSON."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from graphtap.analysis.evaluation.results import Evaluation, Prediction
from graphtap.errors import listing
from graphtap.render import terminal
from graphtap.render.words import several

MOST_CLASSES, _MOST_EXAMPLES = 12, 5
_COLUMNS = {"precision": "precision", "recall": "recall", "IoU": "iou", "AP": "average_precision"}
_UNITS = {"segmentation": "pixels", "token classification": "tokens", "detection": "boxes"}


def answer(found: Evaluation) -> str:
    if not found.samples:
        made = several(len(found.predictions), "prediction")
        return f"No labels, so nothing is scored. The model made {made}."
    samples, area = several(found.samples, "sample"), found.mean_average_precision
    if found.task == "detection":
        if area is None:
            return f"The {samples} have no boxes, so there is no mean average precision."
        at_half = f"{found.average_precision_50:.1%} at an IoU of 0.5"
        return f"Mean average precision {area:.1%} ({at_half}) on {samples}."
    if found.accuracy is None or found.interval is None:
        r2 = "is undefined for labels that are all equal" if found.r2 is None else f"{found.r2:.3f}"
        return f"R² {r2}, and mean absolute error {found.mean_absolute_error:.4g}, on {samples}."
    low, high = found.interval
    accuracy = f"{found.accuracy:.1%} (95% interval {low:.1%} to {high:.1%})"
    if found.iou is not None:
        return f"IoU {found.iou:.1%}, and pixel accuracy {accuracy}, on {samples}."
    if area is not None:
        return (
            f"Mean average precision {area:.1%}, and all classes right in {accuracy} of {samples}."
        )
    return f"Accuracy {accuracy} on {'the tokens of ' if found.task in _UNITS else ''}{samples}."


def _value(value: Any) -> str:
    if isinstance(value, list):
        return listing(map(_value, value), 4) or "none"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _samples(rows: tuple[Prediction, ...], title: str, loss: str, width: int | None) -> list[str]:
    titles = {
        "label": "label",
        "prediction": "prediction",
        "confidence": "confidence",
        "loss": loss,
    }
    used = [name for name in titles if any(getattr(row, name) is not None for row in rows)]
    cells = [[str(row.id), *(_value(getattr(row, name)) for name in used)] for row in rows]
    header = [title, *(titles[name] for name in used)]
    return terminal.table(header, cells, left=3, flexible=[0], width=width)


def lines(
    found: Evaluation, width: int | None = None, most: int | None = MOST_CLASSES
) -> list[str]:
    """The answer and its tables. Of more than `most` classes, those with the least recall."""
    said, classes = [answer(found)], list(found.classes)
    examples = None if most is None else _MOST_EXAMPLES
    if most is not None and len(classes) > most:
        classes = sorted(classes, key=lambda c: 2 if c.recall is None else c.recall)[:most]
    if classes:
        used = {
            t: n for t, n in _COLUMNS.items() if any(getattr(c, n) is not None for c in classes)
        }
        shares = ([getattr(item, name) for name in used.values()] for item in classes)
        rows = [
            [item.name, f"{item.support:,}", *("" if x is None else f"{x:.1%}" for x in own)]
            for item, own in zip(classes, shares, strict=True)
        ]
        header = ["class", _UNITS.get(found.task, "samples"), *used]
        said += ["", *terminal.table(header, rows, left=1, flexible=[0], width=width)]
    if rest := len(found.classes) - len(classes):
        said.append(f"Those have the least recall. `--all` shows {rest:,} more.")
    if found.confusions:
        rows = [[c.label, c.prediction, f"{c.count:,}"] for c in found.confusions[:examples]]
        header = ["commonest confusions", "taken for", "times"]
        said += ["", *terminal.table(header, rows, left=2, flexible=[0, 1], width=width)]
    if found.worst:
        loss = "missed or false" if found.task == "detection" else "loss"
        said += ["", *_samples(found.worst[:examples], "worst samples", loss, width)]
    elif not found.samples and found.predictions:
        said += ["", *_samples(found.predictions[:_MOST_EXAMPLES], "first samples", "loss", width)]
    return said


def record(found: Evaluation) -> dict[str, Any]:
    """Everything but the predictions. JSON has no infinity, so that is null."""

    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in pairs}

    plain = dataclasses.asdict(dataclasses.replace(found, predictions=()), dict_factory=finite)
    del plain["predictions"]
    return plain
