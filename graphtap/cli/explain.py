"""`graphtap explain`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from graphtap.cli import options, output, paths
from graphtap.errors import InputError


@click.command()
@click.argument("path", metavar="MODEL")
@options.feeding
@click.option("--text", "texts", multiple=True, metavar="TEXT", help="A text, instead of --input.")
@click.option(
    "--tokenizer", metavar="FILE", help="A tokenizer.json. By default, the one beside the model."
)
@click.option(
    "--target",
    metavar="CLASS",
    help="A class's number or name, a tensor, or an expression such as 'logits[:, -1, 42]'. "
    "By default, the top class.",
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
    texts: Sequence[str],
    tokenizer: str | None,
    target: str | None,
    method: str | None,
    layer: str | None,
    steps: int | None,
    baseline: str | None,
    out: Path | None,
) -> None:
    """Show which pixels, tokens or features a score comes from."""
    if bool(texts) == bool(feeding.inputs):
        raise InputError("give either `--input FILE` or `--text TEXT`.")
    from graphtap.analysis import examples
    from graphtap.analysis.saliency import explain
    from graphtap.inputs.input_files import read_one
    from graphtap.inputs.sizes import chosen_sizes
    from graphtap.render import saliency

    model = loading.load(path, feeding)
    source = model.source
    if texts:
        example = examples.from_texts(source, texts, tokenizer)
    else:
        recipe, sizes = feeding.recipe(model), chosen_sizes(source, feeding.dims)
        example = examples.from_files(source, feeding.inputs, recipe, sizes, tokenizer)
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
