"""`graphtap summary`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from graphtap.cli import options, output


@click.command()
@click.argument("path", metavar="MODEL")
@click.option(
    "--depth",
    type=click.IntRange(0),
    metavar="N",
    help="Levels of layers, from the root or from those selected. By default, what fits.",
)
@click.option(
    "--select", "-s", multiple=True, metavar="PATTERN", help="A layer, op:Conv or wildcard."
)
@options.dims
@click.option("--parameters", is_flag=True, help="List the weights, with their mean and std.")
@click.option("--time", is_flag=True, help="Run the model, and measure the time of each layer.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every depth by default.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with every depth by default.")
@options.loading
def command(
    path: str,
    loading: options.LoadOptions,
    depth: int | None,
    select: Sequence[str],
    dims: dict[str, int],
    parameters: bool,
    time: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """List a model's layers, with their shapes, parameters and cost."""
    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv.")
    from graphtap.analysis.structure.summary import summary
    from graphtap.render import summary_table

    found = summary(loading.load(path), depth=depth, select=select or None, dims=dims, time=time)
    if as_json:
        output.show_json(summary_table.record(found, parameters))
    elif as_csv:
        click.echo(summary_table.as_csv(found, parameters), nl=False)
    else:
        lines = summary_table.parameter_lines if parameters else summary_table.lines
        output.show_table(lines(found, output.width()))
