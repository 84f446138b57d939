"""`graphtap rank`."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from graphtap.cli import data_options, options, output, paths, task_options

if TYPE_CHECKING:
    from graphtap.analysis.tuning.results import Ranking


@click.command()
@click.argument("path", metavar="MODEL")
@click.option(
    "--purpose",
    type=click.Choice(["features", "finetune"]),
    default="features",
    help="Where to take features from (the default), or which block to unfreeze.",
)
@click.option(
    "--by",
    type=click.Choice(["zlogme", "logme", "hscore", "probe", "trials", "rgn", "snr", "fisher"]),
    metavar="METHOD",
    help="For features: zlogme (the default), logme, hscore or probe. "
    "For finetune: trials (the default), rgn, snr or fisher.",
)
@click.option(
    "--candidate",
    "--candidates",
    "-c",
    "candidates",
    multiple=True,
    metavar="PATTERN",
    help="A layer or wildcard to rank. By default, the model's blocks.",
)
@click.option("--all", "show_all", is_flag=True, help="Show every candidate.")
@options.output("Write a .html page with charts, or a .json file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@data_options.reading
@task_options.labels
@task_options.validating
@task_options.learning
@options.feeding
@options.loading
def command(
    path: str,
    purpose: str,
    by: str | None,
    candidates: Sequence[str],
    show_all: bool,
    out: Path | None,
    as_json: bool,
    reading: data_options.DataOptions,
    labels: str | None,
    validating: task_options.ValidationOptions,
    learning: task_options.Learning,
    feeding: options.InputOptions,
    loading: options.LoadOptions,
) -> None:
    """Find the layer with the best features for your data, or the block to fine-tune."""
    if out is not None and out.suffix.lower() not in (".html", ".json"):
        raise click.UsageError(f"a ranking is written as .html or .json, not as {out.name}.")
    from graphtap.analysis.tuning import rank
    from graphtap.render import html, ranking
    from graphtap.render.training import Status

    model = loading.load(path)
    data = reading.open(model, feeding, labels)
    validation = validating.open(model, reading, feeding, labels)
    if isinstance(validation, float):
        raise click.UsageError("trials hold out their own share. Give --validation a data set.")
    paths.check([out], [model.source], data)
    with Status() as status:
        found = rank(
            model,
            data,
            purpose=purpose,
            candidates=candidates or None,
            by=by,
            skip_bad=reading.skip_bad,
            progress=status.show,
            validation=validation,
            **learning.arguments,
        )
    following = _next_command(found, path, mxnet=model.source.native is not None)
    record = ranking.record(found, following)
    if out is not None:
        is_page = out.suffix.lower() == ".html"
        html.write(
            out, ranking.page(found, path, following) if is_page else json.dumps(record, indent=1)
        )
    if as_json:
        output.show_json(record)
        return
    first, *rest = ranking.lines(found, output.width(), None if show_all else ranking.MOST_ROWS)
    output.show_table([first, *rest, ""])
    wrote = [] if out is None else [f"Wrote {out}."]
    output.show_notes([*found.notes, *wrote, "Next:", following])


def _next_command(ranking: Ranking, path: str, mxnet: bool) -> str:
    best, groups = ranking[0], list[type]([options.LoadOptions, options.InputOptions])
    if ranking.purpose == "features":
        words, ending = ["cut", path, "--to", best.layer], "features"
    else:
        # With no block tried, `finetune` has to run the trials itself.
        train = "auto" if best.score is None else best.layer
        words, ending = ["finetune", path, "--train", train], "tuned"
        words += [] if best.lr is None else ["--lr", f"{best.lr:g}"]
        groups += [data_options.DataOptions, task_options.Learning]
        groups.append(task_options.ValidationOptions)
    names = {field.name for group in groups for field in dataclasses.fields(group)} - {"budget"}
    stem = Path(path).stem.removesuffix("-symbol")
    out = f"{stem}-{ending}{'-symbol.json' if mxnet else '.onnx'}"
    given = _given(names | ({"labels"} if ending == "tuned" else set()))
    return shlex.join(["graphtap", *words, *given, "-o", out])


def _given(names: set[str]) -> list[str]:
    """Some of this command's options, as they would be typed again."""
    context, words = click.get_current_context(), []
    for option in context.command.params:
        name, flag = option.name or "", option.opts[0]
        if name not in names or context.get_parameter_source(name) is ParameterSource.DEFAULT:
            continue
        value = context.params[name]
        if isinstance(value, dict):
            sizes = {
                k: "x".join(map(str, v)) if isinstance(v, tuple) else v for k, v in value.items()
            }
            value = tuple(f"{key}={size}" for key, size in sizes.items())
        elif isinstance(value, list):
            value = ",".join(map(str, value))
        for item in value if isinstance(value, tuple) else [value]:
            words += [flag] if item is True else [flag, str(item)]
    return words
