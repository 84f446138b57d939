"""`graphtap diff`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli import data_options, judging_options, options, output, paths, step_run
from graphtap.errors import InputError

if TYPE_CHECKING:
    from graphtap.analysis.diff import Diff
    from graphtap.analysis.diff.activations.opening import OpenedSide

DRIFT_STATUS = 1


@dataclass
class _LoadingOfB:
    """The options for loading B, where they differ from A's."""

    device_b: str | None
    provider_b: str | None
    provider_options_b: dict[str, str]
    engine_b: str | None
    weights_b: str | None
    epoch_b: int | None

    def loading(self, first: options.LoadOptions) -> options.LoadOptions:
        given = {key.removesuffix("_b"): x for key, x in vars(self).items() if x is not None}
        # A's options are for A's provider.
        if not self.provider_options_b and not (self.device_b or self.provider_b):
            del given["provider_options"]
        return replace(first, **given)


_loading_of_b = options.group(
    "of_b",
    _LoadingOfB,
    click.option("--device-b", metavar="DEVICE", help="Where B runs, if not where A does."),
    click.option("--provider-b", metavar="NAME", help="B's execution provider."),
    click.option(
        "--provider-option-b",
        "provider_options_b",
        multiple=True,
        callback=options.key_values,
        metavar="KEY=VALUE",
        help="An option of B's provider.",
    ),
    click.option("--engine-b", type=click.Choice(options.ENGINES), help="B's engine."),
    click.option("--weights-b", metavar="FILE", help="B's .params file."),
    click.option("--epoch-b", type=click.IntRange(0), metavar="N", help="B's epoch."),
)


@click.command(cls=output.CommandWithVerdict)
@click.argument("a")
@click.argument("b")
@options.prompting
@step_run.generate
@data_options.reading
@click.option("--map", "names", metavar="FILE", help="B's name for names of A, as JSON or by line.")
@click.option("--fused", is_flag=True, help="Take B as ONNX Runtime fuses it.")
@click.option(
    "--tolerance",
    type=float,
    metavar="ERROR",
    help="Let the scores alone decide: up to this is a match. By default, a relative error.",
)
@judging_options.judging
@click.option(
    "--repro",
    metavar="FOLDER",
    help="Write the smallest piece of both models that still fails, with its data.",
)
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="Culprits to show.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every pair.")
@options.output("Write an HTML page.")
@options.node_data
@options.loading
@_loading_of_b
def command(
    a: str,
    b: str,
    feeding: options.InputOptions,
    generate: int | None,
    reading: data_options.DataOptions,
    loading: options.LoadOptions,
    of_b: _LoadingOfB,
    names: str | None,
    fused: bool,
    tolerance: float | None,
    judging: judging_options.JudgingOptions,
    repro: str | None,
    top: int,
    as_json: bool,
    out: Path | None,
    node_data: Path | None,
) -> None:
    """Name the node where B, a port or a quantised form of A, goes wrong.

    Each is a model, or an .npz or .safetensors file of activations. The exit status is 0 for a
    match, 1 for drift and 2 for an error. With --generate, decoder B follows A's tokens.
    """
    from graphtap.analysis.diff import DiffOptions, compare
    from graphtap.model import Model
    from graphtap.render import diff
    from graphtap.render.node_data import check

    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {out}: its name must end in .html. --json prints JSON.")
    sides = _open(a, "A", loading, feeding, b), _open(b, "B", of_b.loading(loading), feeding, a)
    inputs, notes = _inputs(sides, feeding, reading, generate is not None)
    sources = [side.source for side in sides if isinstance(side, Model)]
    paths.check([out], sources, None if reading.data is None else inputs)
    if node_data is not None:
        if fused:
            raise InputError("node data names the nodes of B's file, which `--fused` replaces.")
        check(node_data, sources[-1] if sources else None)
    on, metric = list(judging.on) or None, judging.metric
    asked = DiffOptions(names, fused, tolerance, on, metric, feeding.dims, reading.skip_bad, repro)
    if generate is not None:
        asked = replace(asked, generate=generate, chat=feeding.chat, tokenizer=feeding.tokenizer)
    result = compare(*sides, inputs, asked)
    result.notes += notes
    written = _write(result, sides, fused, out, node_data) if out or node_data else []
    if as_json:
        output.show_json(diff.record(result))
    else:
        verdict, *rest = diff.lines(result, output.width(), top)
        click.secho(verdict, fg="green" if result.match else "red", bold=True)
        click.echo("\n".join(rest))
        output.show_notes([f"Wrote {path}." for path in written])
    if not result.match:
        raise click.exceptions.Exit(DRIFT_STATUS)


def _write(
    result: Diff,
    sides: tuple[OpenedSide, OpenedSide],
    fused: bool,
    out: Path | None,
    folder: Path | None,
) -> list[Path]:
    from graphtap.analysis.diff.activations.opening import fused_model
    from graphtap.analysis.diff.layer_errors import LayerErrors
    from graphtap.model import Model
    from graphtap.render import diff_page, html, node_data

    shown = sides[0], fused_model(sides[1]) if fused else sides[1]
    errors = LayerErrors(result, *(s.source if isinstance(s, Model) else None for s in shown))
    if out is not None:
        html.write(out, diff_page.page(result, errors))
    files = node_data.write(folder, errors.source, errors.measures()) if folder else []
    return [out, *files] if out else files


def _open(
    path: str, letter: str, loading: options.LoadOptions, feeding: options.InputOptions, other: str
) -> OpenedSide:
    from graphtap.analysis.diff.activations import opening

    if opening.is_recording(path):
        return opening.open_side(path, letter)
    if path.lower().endswith(".onnx") and not other.lower().endswith(".onnx"):
        # These are meant for the other side.
        loading = replace(loading, engine="onnxruntime", weights=None, epoch=None, shapes={})
    try:
        return loading.load(path, feeding)
    except InputError:
        # The inputs may be under the other side's names.
        return loading.load(path)


def _inputs(
    sides: tuple[OpenedSide, OpenedSide],
    feeding: options.InputOptions,
    reading: data_options.DataOptions,
    generates: bool,
) -> tuple[Any, list[str]]:
    from graphtap.model import Model

    models = [side for side in sides if isinstance(side, Model)]
    if not (feeding.is_given or feeding.chat) and reading.data is None:
        return None, []
    if not models:
        raise InputError("two recordings are compared as they are, so they take no inputs.")
    if reading.data is not None:
        return reading.open(models[0], feeding), []
    if generates:
        return step_run.prompts_by_name(models[0], feeding)
    failures = []
    for model in models:
        try:
            given, _ = feeding.run(model, list(model.inputs), lambda inputs: None)
            return given.inputs, given.notes
        except InputError as error:
            failures.append(error)
    raise failures[0]
