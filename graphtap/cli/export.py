"""`graphtap export`."""

from __future__ import annotations

from pathlib import Path

import click

from graphtap.cli import options, output, paths
from graphtap.errors import byte_size


@click.command()
@click.argument("path", metavar="MODEL")
@options.output("The .onnx file to write.", required=True)
@options.loading
def command(path: str, out: Path, loading: options.LoadOptions) -> None:
    """Write a .keras file, a .pt2 file or an MXNet checkpoint as ONNX, with its layer names."""
    from graphtap.formats.onnx import writing
    from graphtap.graph.rewrites.prune import prune
    from graphtap.inputs.feeds import signature

    source = loading.load(path).source
    paths.check(writing.files(source.standard, out), [source])
    model = source.standard.clone()
    prune(model.graph)
    source.verify(model.graph)
    writing.write(model, out)
    ends = [("input", model.graph.inputs), ("output", model.graph.outputs)]
    lines = [f"  {kind:7}{v.name} {signature(v)}" for kind, values in ends for v in values]
    output.show_notes([f"Wrote {out} ({byte_size(out.stat().st_size)}).", *lines, *source.notes])
