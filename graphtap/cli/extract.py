"""`graphtap extract`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli import (
    data_options,
    data_run,
    expression_options,
    extract_report,
    options,
    output,
    paths,
    step_run,
)
from graphtap.errors import InputError, byte_size

if TYPE_CHECKING:
    from graphtap.tap import Tap

_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("path", metavar="MODEL")
@options.prompting
@click.option(
    "--select",
    "-s",
    multiple=True,
    metavar="PATTERN",
    help="A tensor, layer, node, op:Conv or wildcard. By default, all.",
)
@expression_options.computing
@click.option(
    "--channel-axis", type=int, metavar="N", help="The axis of channels. By default, inferred."
)
@click.option("--no-outputs", is_flag=True, help="Stop at the last selected tensor.")
@click.option(
    "--max-memory", metavar="2GB", help="Take several passes if the tensors exceed this size."
)
@options.differentiating
@click.option(
    "--grad-parameters", multiple=True, metavar="PATTERN", help="Give these weights' gradients."
)
@click.option("--per-sample", is_flag=True, help="Give those gradients for each sample.")
@click.option(
    "--all", "show_all", is_flag=True, help="Show every row, with constants and shape arithmetic."
)
@options.output(
    "Write a .npz or .safetensors file. With --data or --generate, a folder.", metavar="PATH"
)
@click.option("--save-graph", type=_FILE, metavar="FILE", help="Write the rewritten graph as ONNX.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@step_run.stepping
@data_options.reading
@data_run.running
@options.loading
def command(
    path: str,
    feeding: options.InputOptions,
    differentiating: options.ObjectiveOptions,
    stepping: step_run.SteppingOptions,
    reading: data_options.DataOptions,
    running: data_run.RunOptions,
    loading: options.LoadOptions,
    select: Sequence[str],
    computing: expression_options.ExpressionOptions,
    channel_axis: int | None,
    no_outputs: bool,
    max_memory: str | None,
    grad_parameters: Sequence[str],
    per_sample: bool,
    show_all: bool,
    out: Path | None,
    save_graph: Path | None,
    as_json: bool,
) -> None:
    """Run a model once, over a data set or step by step, and show or save the tensors inside it."""
    from concurrent.futures import ThreadPoolExecutor

    from graphtap.analysis.statistics import tensors
    from graphtap.formats import array_file
    from graphtap.formats.onnx import writing
    from graphtap.render.words import several

    stepping.check(
        reading.data, vars(reading) | vars(running) | {"labels": differentiating.labels}, out
    )
    if not stepping.is_on:
        running.check(reading, out)
    file = out if reading.data is None and not stepping.is_on else None
    if file is not None:
        array_file.check_suffix(file)
    if per_sample and not grad_parameters:
        raise InputError("`--per-sample` is for weights. Name them with `--grad-parameters`.")
    feeding, placeholders = computing.placeholders(feeding, differentiating.grad)
    model = loading.load(path, feeding)
    has_data = reading.data is not None and not stepping.is_on
    data = reading.open(model, feeding, differentiating.labels) if has_data else None
    graph_files = [] if save_graph is None else writing.files(model.source.standard, save_graph)
    paths.check(
        [file, *graph_files],
        [model.source],
        data,
        metrics=running.save_metrics,
        masks=running.save_masks,
        store=None if file else out,
    )
    definitions = expression_options.Definitions(model, computing.compute)
    selection, objective = (
        definitions.selection(select),
        differentiating.objective(definitions.objective),
    )
    # The steps are an answer by themselves, and a table of every tensor would bury it.
    is_bare = stepping.is_on and selection is None and not (objective or out or show_all)
    is_table_only = file is None and data is None and not stepping.is_on and max_memory is None
    tap = model.with_runtime(summarises=is_table_only).tap(
        [] if is_bare else selection,
        grad=objective,
        grad_parameters=grad_parameters or None,
        reduce=computing.reduce,
        channel_axis=channel_axis,
        patch=computing.read_patches(model, definitions),
        outputs=is_bare or not no_outputs,
        max_memory=max_memory,
        per_sample=per_sample,
    )
    tap = _with_placeholders(tap, placeholders, has_data=data is not None)
    loss: float | None
    facts: dict[str, Any] = {}
    made_up: list[str] = []
    if stepping.is_on:
        done = stepping.run(model, tap, feeding, reading.data, running, out)
        notes, rows, loss, facts = done.notes, done.rows, done.loss, done.facts
        if not as_json:
            output.show_notes([*done.lines, ""] if done.lines and (rows or notes) else done.lines)
    elif data is None:
        labels = differentiating.read_labels()
        run = functools.partial(tensors.run_for_rows, tap) if is_table_only else tap
        given, result = feeding.run(model, tap.inputs, lambda inputs: run(inputs, labels=labels))
        notes = [*given.notes, *result.notes]
        made_up = [] if feeding.is_given else given.notes
        loss = None if result.loss is None else float(result.loss.sum())
        with ThreadPoolExecutor(1) as pool:
            # Both release the GIL for most of their time.
            counting = pool.submit(tensors.rows, tap, result, given.inputs)
            if file is not None:
                result.selection().save(file)
        rows = counting.result()
        if file is not None:
            count = several(len(result.values) + len(result.grads), "tensor")
            notes.append(f"Wrote {count} to {file} ({byte_size(file.stat().st_size)}).")
    else:
        done = running.run(tap, data, out, reading.skip_bad)
        notes, rows, loss, facts = done.notes, done.rows, done.loss, done.facts
    if save_graph is not None:
        tap.save(save_graph)
        notes.append(f"Wrote the rewritten graph to {save_graph}.")
    if file is out and not is_bare:
        named = None if show_all else [*select, *definitions.results]
        report = extract_report.TensorReport(model, rows, loss, notes, named)
        if as_json:
            report.show_json(facts)
        elif (width := output.width()) is None:
            report.show_whole()
        else:
            weights = [row.tensor for row in rows if row.kind == "weight"]
            keep = [*definitions.results, *(weights if _narrows(grad_parameters) else [])]
            report.show_overview(width, None if show_all or _narrows(select) else keep, made_up)
    elif as_json:
        output.show_json({"model": model.source.name, **facts, "notes": notes})
    else:
        output.show_notes(notes)


def _narrows(patterns: Sequence[str]) -> bool:
    """Whether the patterns name some things, and do not just ask for everything."""
    return any(pattern.strip("*") for pattern in patterns)


def _with_placeholders(tap: Tap, arrays: dict[str, Any], has_data: bool) -> Tap:
    """The tap with the arrays of its placeholders. A data set may hold the others."""
    from graphtap.tap import Tap

    missing = [n for n in tap.runner.source.placeholders if n in tap.inputs and n not in arrays]
    if missing and not has_data:
        raise InputError(
            f"the placeholder {missing[0]!r} has no array. Give one with `-i {missing[0]}=FILE`."
        )
    return Tap(tap.runner.with_placeholders(arrays)) if arrays else tap
