"""`graphtap report`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from graphtap.cli import data_options, options, output, paths
from graphtap.errors import InputError, byte_size, listing

if TYPE_CHECKING:
    from graphtap.analysis.report.contents import ReportContents
    from graphtap.model import Model


@click.command()
@click.argument("path", metavar="MODEL")
@options.output("The .html file to write.", required=True)
@options.prompting
@data_options.reading
@click.option(
    "--samples",
    type=click.IntRange(1),
    metavar="N",
    help="How many samples of --data to run, evenly spread (32).",
)
@options.differentiating
@click.option("--time", is_flag=True, help="Also measure the time of each layer.")
@options.node_data
@options.loading
def command(
    path: str,
    out: Path,
    feeding: options.InputOptions,
    reading: data_options.DataOptions,
    samples: int | None,
    differentiating: options.ObjectiveOptions,
    time: bool,
    node_data: Path | None,
    loading: options.LoadOptions,
) -> None:
    """Write one page on a model and what happens inside it."""
    from graphtap.render.documents import Report

    Report.check_suffix(out)
    if reading.data is not None and feeding.is_given:
        raise InputError("give one of `--input`, `--text` and `--data`.")
    if samples is not None and reading.data is None:
        raise InputError("`--samples` counts those of a data set. Give one with `--data`.")
    from graphtap.analysis.report.contents import ReportContents
    from graphtap.analysis.report.running import run_data
    from graphtap.inputs.sizes import chosen_sizes
    from graphtap.render.node_data import check

    model = loading.load(path, feeding)
    data = None
    if reading.data is not None:
        # Every tensor of a batch is held at once.
        one_by_one = replace(reading, batch_size=reading.batch_size or 1)
        data = one_by_one.open(model, feeding, differentiating.labels)
    paths.check([out], [model.source], data)
    if node_data is not None:
        check(node_data, model.source)
    if time:
        model.runtime.require("runs_onnx", "the time of each layer")
    chosen_sizes(model.source, feeding.dims)
    contents = ReportContents(model, differentiating.objective())
    example = None
    if data is not None:
        notes = run_data(contents, model, data, samples, str(reading.data), reading.skip_bad)
    elif feeding.prompts():
        example = feeding.example(model)
        contents.run(example.inputs, differentiating.read_labels(), tokenizer=example.tokenizer)
        about = listing([*(f"{text!r:.300}" for text in feeding.texts), *feeding.inputs])
        notes = [f"Input: {about}", *example.notes]
    else:
        notes = _run_inputs(contents, model, feeding, differentiating)
    report = Report(contents, feeding.dims, notes, example, time=time)
    report.save(out)
    output.show_notes(report.warnings, "yellow")
    output.show_notes([*report.notes, f"Wrote {out} ({byte_size(out.stat().st_size)})."])
    if node_data is not None:
        output.show_notes([f"Wrote {path}." for path in report.save_node_data(node_data)])


def _run_inputs(
    contents: ReportContents,
    model: Model,
    feeding: options.InputOptions,
    asked: options.ObjectiveOptions,
) -> list[str]:
    from graphtap.analysis.report.running import run_if_possible

    labels = asked.read_labels()
    pictures = any(not name.endswith((".npy", ".npz", ".safetensors")) for name in feeding.inputs)
    recipe = feeding.recipe(model) if pictures else None

    def run() -> list[str]:
        given, _ = feeding.run(
            model,
            list(model.inputs),
            lambda x: contents.run(x, labels, recipe, tokenizer=feeding.tokenizer),
        )
        return given.notes

    return run_if_possible(run, bool(feeding.inputs or asked.objective()) or labels is not None)
