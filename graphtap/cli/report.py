"""`graphtap report`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from graphtap.cli import data_options, options, output, paths
from graphtap.errors import GradientError, GraphtapError, InputError, byte_size, listing

if TYPE_CHECKING:
    from graphtap.analysis.report.contents import ReportContents
    from graphtap.datasets.dataset import Dataset
    from graphtap.model import Model

_SAMPLES = 32


@click.command()
@click.argument("path", metavar="MODEL")
@options.output("The .html file to write.", required=True)
@options.feeding
@click.option("--text", metavar="TEXT", help="A text, instead of --input.")
@data_options.reading
@click.option(
    "--samples",
    type=click.IntRange(1),
    metavar="N",
    help=f"How many samples of --data to run, evenly spread ({_SAMPLES}).",
)
@options.differentiating
@options.loading
def command(
    path: str,
    out: Path,
    feeding: options.InputOptions,
    text: str | None,
    reading: data_options.DataOptions,
    samples: int | None,
    differentiating: options.ObjectiveOptions,
    loading: options.LoadOptions,
) -> None:
    """Write one page on a model and what happens inside it."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page, so {out} must end in .html.")
    if (reading.data is not None) + (text is not None) + bool(feeding.inputs) > 1:
        raise InputError("give one of `--input`, `--text` and `--data`.")
    if samples is not None and reading.data is None:
        raise InputError("`--samples` counts those of a data set. Give one with `--data`.")
    from graphtap.analysis import examples
    from graphtap.analysis.report.contents import ReportContents
    from graphtap.inputs.sizes import chosen_sizes
    from graphtap.render import html, report

    model = loading.load(path, feeding)
    data = None
    if reading.data is not None:
        # Every tensor of a batch is held at once.
        one_by_one = replace(reading, batch_size=reading.batch_size or 1)
        data = one_by_one.open(model, feeding, differentiating.labels)
    paths.check([out], [model.source], data)
    chosen_sizes(model.source, feeding.dims)
    contents = ReportContents(model, differentiating.objective())
    tokens: list[str] = []
    if data is not None:
        notes = _run_data(contents, model, data, reading, samples or _SAMPLES)
    elif text is not None or examples.are_texts(feeding.inputs):
        given = [*map(Path, feeding.inputs)] if text is None else [text]
        example = examples.from_texts(model.source, given, reading.tokenizer)
        contents.run(example.inputs, differentiating.read_labels())
        about = listing(feeding.inputs) if text is None else f"{text!r:.300}"
        notes, tokens = [f"Input: {about}", *example.notes], example.tokens
    else:
        notes = _run_inputs(contents, model, feeding, differentiating)
    found = report.Report(contents, feeding.dims)
    html.write(out, found.page(notes, tokens))
    output.show_notes(map(report.headline, found.alerts), "yellow")
    wrote = f"Wrote {out} ({byte_size(out.stat().st_size)})."
    output.show_notes(dict.fromkeys([*notes, *contents.notes, wrote]))


def _run_inputs(
    contents: ReportContents,
    model: Model,
    feeding: options.InputOptions,
    asked: options.ObjectiveOptions,
) -> list[str]:
    labels = asked.read_labels()
    pictures = any(not name.endswith((".npy", ".npz", ".safetensors")) for name in feeding.inputs)
    recipe = feeding.recipe(model) if pictures else None
    try:
        given, _ = feeding.run(model, list(model.inputs), lambda x: contents.run(x, labels, recipe))
    except GraphtapError as error:
        if (
            feeding.inputs
            or asked.objective()
            or labels is not None
            or isinstance(error, GradientError)
        ):
            raise
        return ["The model was not run, so the page has no values.", *str(error).splitlines()[:1]]
    return given.notes


def _run_data(
    contents: ReportContents,
    model: Model,
    data: Dataset,
    reading: data_options.DataOptions,
    most: int,
) -> list[str]:
    import numpy as np

    from graphtap.datasets.reader import BatchReader

    reader = BatchReader(data, model.source, list(model.inputs), reading.skip_bad)
    rows = np.linspace(0, len(data) - 1, min(most, len(data))).round().astype(int)
    for batch in reader.batches(rows):
        for part in [batch.take([i]) for i in range(len(batch))] if batch.apart else [batch]:
            wanted = part.labels if contents.has_labels else None
            contents.run(part.inputs, wanted, reader.prepare.recipe, samples_first=True)
    if not contents.samples:
        raise InputError(f"none of the {len(rows)} samples that were tried could be read.")
    share = f"{contents.samples:,} of the {len(data):,} samples"
    return [f"The figures are over {share} in {reading.data}.", *reader.notes]
