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
    type=click.Choice(["gradcam", "layercam", "gradient", "integrated"]),
    help="By default, gradcam for images, layercam for detectors, and integrated for the rest.",
)
@click.option(
    "--layer", metavar="PATTERN", help="Where a CAM looks. By default, the last feature map."
)
@click.option(
    "--steps", type=int, metavar="N", help="Steps of integrated gradients: 50, or 200 if needed."
)
@click.option(
    "--baseline",
    metavar="NUMBER|FILE",
    help="Where integrated gradients start. By default, zeros or padding.",
)
@click.option(
    "--detection",
    type=click.IntRange(0),
    metavar="N",
    help="A detector's detection, from 0 by falling score. By default, the first few.",
)
@click.option(
    "--region", metavar="X,Y[,X2,Y2]", help="The pixel or box of a segmenter's scores to explain."
)
@click.option("--class-input", is_flag=True, help="Let a written model take the class as an input.")
@options.output("Write the map as .png or .html, or the model that gives its own map as .onnx.")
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
    detection: int | None,
    region: str | None,
    class_input: bool,
    out: Path | None,
) -> None:
    """Show which pixels, tokens or features a score comes from."""
    writes_model = out is not None and out.suffix.lower() == ".onnx"
    if class_input and not writes_model:
        raise InputError("`--class-input` is for a model that `-o explained.onnx` writes.")
    if writes_model and (region, steps, baseline) != (None, None, None):
        raise InputError("`--region`, `--steps` and `--baseline` cannot be written into a model.")
    if not feeding.is_given and not writes_model:
        raise InputError("give either `--input FILE` or `--text TEXT`.")
    from graphtap.analysis.saliency import explain, export, self_explaining
    from graphtap.inputs.examples import Example
    from graphtap.inputs.input_files import read_one
    from graphtap.render import saliency

    model = loading.load(path, feeding)
    source = model.source
    if out is not None:
        saliency.check_suffix(out)
        paths.check([out], [source])
    numbered = target is not None and target.isascii() and target.removeprefix("-").isdecimal()
    wanted = int(target) if target and numbered else target
    if out is not None and writes_model:
        if feeding.is_given:
            example = feeding.example(model)
        else:
            example = Example(feeding.run(model, list(model.inputs), lambda inputs: None)[0].inputs)
        setup = self_explaining(model, example, wanted, method, layer, detection)
        notes = export.save(setup, out, class_input)
        output.show_notes([*notes, f"Wrote {out}, with one more output: saliency."])
        return
    found = explain(
        model,
        feeding.example(model),
        target=wanted,
        detection=detection,
        region=region and region.split(","),
        method=method,
        layer=layer,
        steps=steps,
        baseline=None if baseline is None else read_one(baseline),
    )
    if out is not None:
        found.save(out)
    output.show_table(saliency.lines(found))
    output.show_notes(["`-o map.png` draws the map." if out is None else f"Wrote {out}."])
