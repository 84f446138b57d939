"""The options that say what `diff` and `quantize` judge, and by which metric."""

from __future__ import annotations

from dataclasses import dataclass

import click

from graphtap.cli import options

METRICS = ("error", "cosine", "kl", "top1")


@dataclass
class JudgingOptions:
    on: tuple[str, ...]
    metric: str


judging = options.group(
    "judging",
    JudgingOptions,
    click.option(
        "--on",
        multiple=True,
        metavar="EXPRESSION",
        help="Judge this, such as 'output0[:, 4:]', and not each part of each output. Repeatable.",
    ),
    click.option(
        "--metric",
        type=click.Choice(METRICS),
        default=METRICS[0],
        help="The relative error, 1 - cosine, KL divergence, or the share of changed top classes.",
    ),
)
