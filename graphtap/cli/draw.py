"""`graphtap draw`."""

from __future__ import annotations

from pathlib import Path

import click

from graphtap.cli import options, output, paths


@click.command()
@click.argument("path", metavar="MODEL")
@options.output("The .svg file to write.", required=True)
@click.option(
    "--style",
    type=click.Choice(["auto", "perspective", "blocks"]),
    default="auto",
    help="By default, perspective for convolutional networks, and blocks for the rest.",
)
@click.option(
    "--depth",
    type=click.IntRange(1),
    metavar="N",
    help="Levels of layers to draw as blocks. By default, what fits a page.",
)
@options.dims
@options.loading
def command(
    path: str,
    loading: options.LoadOptions,
    out: Path,
    style: str,
    depth: int | None,
    dims: dict[str, int],
) -> None:
    """Draw a model's architecture."""
    from graphtap.render.documents import Drawing, draw

    Drawing.check_suffix(out)
    model = loading.load(path)
    paths.check([out], [model.source])
    drawing = draw(model, style=style, depth=depth, dims=dims)
    drawing.save(out)
    output.show_notes([*drawing.notes, f"Wrote {out}."])
