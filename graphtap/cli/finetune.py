"""`graphtap finetune`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from graphtap.cli import data_options, options, output, paths, task_options


def _rates(ctx: click.Context, option: click.Parameter, texts: Sequence[str]) -> Any:
    parts = [text.rpartition("=") for text in texts]
    try:
        return {pattern or None: float(rate) for pattern, _, rate in parts} or None
    except ValueError:
        raise click.BadParameter("a rate is like 1e-3, or layer4=1e-4.") from None


@click.command()
@click.argument("path", metavar="MODEL")
@click.option(
    "--train",
    multiple=True,
    metavar="PATTERN|auto",
    help="A layer, weight, wildcard or FIRST..LAST. By default, auto: all of a large model, and "
    "the best block of a small one.",
)
@options.output("A .onnx file, or for an MXNet model also NAME-symbol.json.", required=True)
@click.option(
    "--epochs",
    type=click.IntRange(1),
    metavar="N",
    help="By default, 5 or 10, and more for few samples.",
)
@click.option(
    "--lr",
    multiple=True,
    callback=_rates,
    metavar="[PATTERN=]RATE",
    help="For all weights, or for those of a pattern. By default, one that suits the weights.",
)
@click.option(
    "--optimizer", type=click.Choice(["adamw", "sgd"]), default="adamw", help="By default, adamw."
)
@click.option("--weight-decay", type=float, metavar="X", help="By default, 0.01; 0 for SGD.")
@click.option("--momentum", type=float, metavar="X", help="By default, 0.9; 0 for SGD.")
@click.option("--save-metrics", metavar="FILE", help="Write a CSV row for each sample and epoch.")
@click.option("--json", "as_json", is_flag=True, help="Print the record of training as JSON.")
@data_options.reading
@task_options.labels
@task_options.validating
@task_options.learning
@options.feeding
@options.loading
def command(
    path: str,
    train: Sequence[str],
    out: Path,
    save_metrics: str | None,
    as_json: bool,
    reading: data_options.DataOptions,
    labels: str | None,
    validating: task_options.ValidationOptions,
    learning: task_options.Learning,
    feeding: options.InputOptions,
    loading: options.LoadOptions,
    **settings: Any,
) -> None:
    """Train some of a model's weights on your data, and write the best epoch."""
    from graphtap import callbacks
    from graphtap.analysis.tuning import finetune
    from graphtap.formats import saving
    from graphtap.render import training

    model = loading.load(path)
    data = reading.open(model, feeding, labels)
    if (validation := validating.open(model, reading, feeding, labels)) is not None:
        settings["validation"] = validation
    paths.check(
        saving.files(model.source, out, described=True), [model.source], data, metrics=save_metrics
    )
    chosen = [] if save_metrics is None else [callbacks.SaveMetrics(save_metrics)]
    try:
        with training.Status() as status:
            tuned = finetune(
                model,
                data,
                train="auto" if tuple(train) in ((), ("auto",)) else train,
                out=out,
                callbacks=[*chosen, status.epochs],
                skip_bad=reading.skip_bad,
                progress=status.show,
                **learning.arguments,
                **settings,
            )
    except KeyboardInterrupt:
        output.show_notes(["Stopped before an epoch was done, so nothing was written."], err=True)
        raise click.exceptions.Exit(output.INTERRUPTED_STATUS) from None
    record = tuned.training
    if as_json:
        output.show_json(dataclasses.asdict(record))
    else:
        written = " and ".join(map(str, saving.files(tuned.source, out)))
        output.show_table(training.lines(record, written))
        output.show_notes(record.notes)
    if record.interrupted:
        output.show_notes(["Stopped early."], err=True)
        raise click.exceptions.Exit(output.INTERRUPTED_STATUS)
