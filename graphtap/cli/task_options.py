"""The options that `rank` and `finetune` share."""

from __future__ import annotations

from dataclasses import dataclass

import click

from graphtap.cli.options import group


@dataclass
class Learning:
    """Keyword arguments of `gt.rank` and `gt.finetune`."""

    loss: str | None
    head: str
    scores: str | None
    budget: float | None
    seed: int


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
        type=click.Choice(["cross-entropy", "mse"]),
        help="For classes, or for measurements. By default, what the labels look like.",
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
