"""`graphtap draw`."""

from __future__ import annotations

from pathlib import Path

import click

from graphtap.cli import options, output, paths
from graphtap.errors import InputError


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
    if out.suffix.lower() != ".svg":
        raise InputError(f"a figure is written as SVG, so {out} must end in .svg.")
    from graphtap.analysis.structure.compute import usual_sizes
    from graphtap.analysis.structure.tree import Tree
    from graphtap.render import html
    from graphtap.render.picture import figure, title

    source = loading.load(path).source
    paths.check([out], [source])
    canvas = figure(Tree(source), usual_sizes(source, dims), style, depth)
    html.write(out, canvas.svg(title(source)))
    output.show_notes([*source.notes, f"Wrote {out}."])
