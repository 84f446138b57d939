"""`graphtap evaluate`."""

from __future__ import annotations

from pathlib import Path

import click

from graphtap.cli import data_options, options, output, paths, task_options


@click.command()
@click.argument("path", metavar="MODEL")
@options.output("Write the predictions to a .csv file. The data then needs no labels.")
@click.option(
    "--task",
    type=click.Choice(["classification", "multi-label", "regression", "detection"]),
    metavar="TASK",
    help="classification, multi-label, regression or detection. By default, what the model and "
    "the labels show.",
)
@click.option("--scores", metavar="TENSOR", help="The predictions. By default, the fitting output.")
@click.option("--all", "show_all", is_flag=True, help="Show every class and confusion.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the tables.")
@data_options.reading
@task_options.labels
@options.preparing
@options.loading
def command(
    path: str,
    out: Path | None,
    task: str | None,
    scores: str | None,
    show_all: bool,
    as_json: bool,
    reading: data_options.DataOptions,
    labels: str | None,
    feeding: options.InputOptions,
    loading: options.LoadOptions,
) -> None:
    """Score a model on your data, and show what it gets wrong."""
    from graphtap.analysis.evaluation import evaluate
    from graphtap.render import evaluation
    from graphtap.render.progress import Progress

    model = loading.load(path)
    data = reading.open(model, feeding, labels)
    paths.check([out], [model.source], data)
    with Progress() as bar:
        found = evaluate(
            model, data, task=task, scores=scores, out=out, skip_bad=reading.skip_bad, callbacks=bar
        )
    if as_json:
        output.show_json(evaluation.record(found))
        return
    most = None if show_all else evaluation.MOST_CLASSES
    output.show_table([*evaluation.lines(found, output.width(), most), ""])
    unwritten = [] if found.samples else ["`-o FILE.csv` writes the predictions."]
    output.show_notes([*found.notes, *(unwritten if out is None else [f"Wrote {out}."])])
