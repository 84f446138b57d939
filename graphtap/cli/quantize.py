"""`graphtap quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from graphtap.cli import data_options, judging_options, options, output, paths
from graphtap.errors import BudgetError, InputError

OVER_BUDGET_STATUS = 1


@click.command(cls=output.CommandWithVerdict)
@click.argument("path", metavar="MODEL")
@click.option(
    "--to", type=click.Choice(["int8", "float16"]), default="int8", help="By default, int8."
)
@click.option(
    "--max-error",
    type=float,
    default=0.02,
    metavar="ERROR",
    help="The budget, by the metric. By default, 0.02: a relative error of 2%.",
)
@click.option("--dynamic", is_flag=True, help="Quantise activations to int8 at run time.")
@judging_options.judging
@click.option(
    "--output",
    "-o",
    "outs",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="The model as .onnx, or a page as .html. Give it twice for both.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the curve and every node.")
@data_options.reading
@options.feeding_with_chat
@options.loading
def command(
    path: str,
    to: str,
    max_error: float,
    dynamic: bool,
    judging: judging_options.JudgingOptions,
    outs: Sequence[Path],
    as_json: bool,
    reading: data_options.DataOptions,
    feeding: options.InputOptions,
    loading: options.LoadOptions,
) -> None:
    """Write the int8 or float16 model that meets an error budget.

    The exit status is 0 if it is met, 1 if it cannot be, and 2 for an error.
    """
    from graphtap.analysis.precision import quantize
    from graphtap.formats.onnx import writing
    from graphtap.render import html, quantization, training

    pages = [out for out in outs if out.suffix.lower() in (".html", ".htm")]
    if odd := [out for out in outs if out not in pages and out.suffix.lower() != ".onnx"]:
        raise InputError(f"cannot write {odd[0]}: its name must end in .onnx or .html.")
    model = loading.load(path)
    data = reading.open(model, feeding)
    files = [[out] if out in pages else writing.files(model.source.standard, out) for out in outs]
    paths.check([file for own in files for file in own], [model.source], data)
    try:
        with training.Status() as status:
            small = quantize(
                model,
                data,
                to=to,
                max_error=max_error,
                on=list(judging.on) or None,
                metric=judging.metric,
                dynamic=dynamic,
                skip_bad=reading.skip_bad,
                progress=status.show,
            )
        record = small.quantization
    except BudgetError as error:
        record, outs = error.quantization, ()
    for out in outs:
        html.write(out, quantization.page(record)) if out in pages else small.save(out)
    if as_json:
        output.show_json(quantization.record(record))
    else:
        verdict, *rest = quantization.lines(record, output.width())
        click.secho(verdict, fg="green" if record.meets_budget else "red", bold=True)
        click.echo("\n".join(rest))
        hint = " Give `-o small.onnx` to keep it." if record.meets_budget else ""
        output.show_notes([f"Wrote {out}." for out in outs] or [f"Nothing was written.{hint}"])
    if not record.meets_budget:
        raise click.exceptions.Exit(OVER_BUDGET_STATUS)
