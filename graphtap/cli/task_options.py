"""The options that `rank` and `finetune` share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli.options import InputOptions, group

if TYPE_CHECKING:
    from graphtap.cli.data_options import DataOptions
    from graphtap.model import Model


@dataclass
class Learning:
    """Keyword arguments of `gt.rank` and `gt.finetune`."""

    loss: str | None
    class_weights: str | None
    augment: Sequence[str]
    head: str
    scores: str | None
    budget: float | None
    seed: int

    @property
    def arguments(self) -> dict[str, Any]:
        return {**vars(self), "class_weights": _class_weights(self.class_weights)}


def _class_weights(text: str | None) -> Any:
    if text is None or text == "balanced":
        return text
    parts = [part.rpartition("=") for part in text.split(",")]
    try:
        if "=" not in text:
            return [float(weight) for *_, weight in parts]
        return {name.strip(): float(weight) for name, _, weight in parts}
    except ValueError:
        raise click.UsageError(
            f"--class-weights is like balanced, 1,5 or cat=1,dog=5, not {text!r}."
        ) from None


@dataclass
class ValidationOptions:
    """A share of the data to hold out, or a data set of its own."""

    validation: str | None
    validation_labels: str | None

    def open(
        self, model: Model, reading: DataOptions, feeding: InputOptions, labels: str | None
    ) -> Any:
        """A share, a data set, or None. A column that holds the data's `labels` holds its own."""
        if self.validation is None:
            return None
        if not os.path.exists(self.validation):
            with contextlib.suppress(ValueError):
                return float(self.validation)
        column = None if labels is None or os.path.exists(labels) else labels
        other = replace(reading, data=self.validation)
        return other.open(model, feeding, self.validation_labels or column)


validating = group(
    "validating",
    ValidationOptions,
    click.option(
        "--validation",
        metavar="SHARE|SOURCE",
        help="A data set to validate on, or for finetune the share to hold out. By default, 0.2.",
    ),
    click.option("--validation-labels", metavar="NAME|FILE", help="The labels of that data set."),
)

labels = click.option(
    "--labels",
    metavar="NAME|FILE",
    help="A column or array of the data, a file, or a folder of masks or boxes.",
)
learning = group(
    "learning",
    Learning,
    click.option(
        "--loss",
        type=click.Choice(["cross-entropy", "binary-cross-entropy", "mse"]),
        metavar="LOSS",
        help="cross-entropy for one class, binary-cross-entropy for several, or mse for "
        "measurements. By default, what the labels look like.",
    ),
    click.option(
        "--class-weights",
        metavar="balanced|NAME=W,…",
        help="How much each class counts in the loss.",
    ),
    click.option(
        "--augment", multiple=True, metavar="flip,crop", help="Any of flip, vertical-flip and crop."
    ),
    click.option(
        "--head",
        type=click.Choice(["auto", "new", "keep"]),
        default="auto",
        help="Whether to replace the last layer. By default, if the classes differ.",
    ),
    click.option(
        "--scores", metavar="TENSOR", help="What the loss reads. By default, the fitting output."
    ),
    click.option("--budget", type=float, metavar="SECONDS", help="How long ranking may take."),
    click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="By default, 0."),
)
