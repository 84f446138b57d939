"""`graphtap cut`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from graphtap.cli import options, output, paths
from graphtap.errors import byte_size, listing


@click.command()
@click.argument("path", metavar="MODEL")
@click.option(
    "--to", multiple=True, required=True, metavar="LAYER", help="Give what leaves this layer."
)
@click.option(
    "--from",
    "start",
    multiple=True,
    metavar="LAYER",
    help="Take what leaves this layer as the input. By default, the model's inputs.",
)
@click.option(
    "--head",
    type=click.IntRange(1),
    metavar="CLASSES",
    help="Add a fresh, pooled linear layer with this many outputs.",
)
@options.output("A .onnx file, or for an MXNet model also NAME-symbol.json.", required=True)
@options.preparing
@options.loading
def command(
    path: str,
    to: Sequence[str],
    start: Sequence[str],
    head: int | None,
    out: Path,
    feeding: options.InputOptions,
    loading: options.LoadOptions,
) -> None:
    """Write a part of a model as a model of its own."""
    from graphtap.formats import saving
    from graphtap.inputs import describing, sizes
    from graphtap.inputs.feeds import signature
    from graphtap.render import words

    model = loading.load(path)
    whole = model.source
    paths.check(saving.files(whole, out, described=True), [whole])
    chosen = sizes.chosen_sizes(whole, feeding.dims)
    part = describing.cut(whole, to, start or None, head, feeding.preparation(model), chosen)
    saving.save(part, out)
    written, graph = saving.files(part, out), part.model.graph
    size = byte_size(sum(file.stat().st_size for file in written))
    kept, before = (
        words.count(sum(weight.tensor.size for weight in source.outline.parameters.values()))
        for source in (part, whole)
    )
    said = [f"Wrote {' and '.join(map(str, written))} ({size}): {kept} parameters, from {before}."]
    said += [
        f"{title}: {listing(f'{value.name} {signature(value)}' for value in values)}"
        for title, values in (("Takes", graph.inputs), ("Gives", graph.outputs))
    ]
    if held := describing.contents(part.description):
        said.append(f"It holds {listing(held)}.")
    if head is not None:
        said.append("The head is random. `graphtap finetune` trains it.")
    output.show_notes(said)
