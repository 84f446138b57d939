"""`graphtap explain`."""

from __future__ import annotations

from pathlib import Path

import click

from graphtap.cli import options, output, paths
from graphtap.errors import InputError


@click.command()
@click.argument("path", metavar="MODEL")
@options.prompting
@click.option(
    "--target",
    metavar="CLASS",
    help="A class's number or name, a tensor, or an expression such as 'logits[:, -1, 42]'. "
    "By default, the top class, or a language model's next token.",
)
@click.option(
    "--method",
    type=click.Choice(["gradcam", "gradient", "integrated"]),
    help="By default, gradcam for images, and integrated for the rest.",
)
@click.option(
    "--layer", metavar="PATTERN", help="Where Grad-CAM looks. By default, the last feature map."
)
@click.option(
    "--steps", type=int, metavar="N", help="Steps of integrated gradients: 50, or 200 if needed."
)
@click.option(
    "--baseline",
    metavar="NUMBER|FILE",
    help="Where integrated gradients start. By default, zeros or padding.",
)
@options.output("Write the map over the input, as .png or .html.")
@options.loading
def command(
    path: str,
    feeding: options.InputOptions,
    loading: options.LoadOptions,
    target: str | None,
    method: str | None,
    layer: str | None,
    steps: int | None,
    baseline: str | None,
    out: Path | None,
) -> None:
    """Show which pixels, tokens or features a score comes from."""
    if not feeding.is_given:
        raise InputError("give either `--input FILE` or `--text TEXT`.")
    from graphtap.analysis.saliency import explain
    from graphtap.inputs.input_files import read_one
    from graphtap.render import saliency

    model = loading.load(path, feeding)
    source, example = model.source, feeding.example(model)
    if out is not None:
        saliency.check_suffix(out)
        paths.check([out], [source])
    numbered = target is not None and target.isascii() and target.removeprefix("-").isdecimal()
    found = explain(
        model,
        example,
        target=int(target) if target and numbered else target,
        method=method,
        layer=layer,
        steps=steps,
        baseline=None if baseline is None else read_one(baseline),
    )
    if out is not None:
        found.save(out)
    output.show_table(saliency.lines(found))
    output.show_notes(["`-o map.png` draws the map." if out is None else f"Wrote {out}."])
