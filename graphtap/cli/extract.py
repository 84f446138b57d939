"""`graphtap extract`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli import data_options, data_run, options, output, paths
from graphtap.errors import InputError, byte_size
from graphtap.plan import REDUCTIONS, ZeroChannels

if TYPE_CHECKING:
    from graphtap.analysis.statistics.tensors import Row
    from graphtap.model import Model

_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("path", metavar="MODEL")
@options.feeding
@click.option(
    "--select",
    "-s",
    multiple=True,
    metavar="PATTERN",
    help="A tensor, layer, node, op:Conv or wildcard. By default, all.",
)
@click.option(
    "--reduce", type=click.Choice(REDUCTIONS), help="Pool each tensor to samples × channels."
)
@click.option(
    "--channel-axis", type=int, metavar="N", help="The axis of channels. By default, inferred."
)
@click.option("--no-outputs", is_flag=True, help="Stop at the last selected tensor.")
@click.option(
    "--max-memory", metavar="2GB", help="Take several passes if the tensors exceed this size."
)
@click.option(
    "--patch",
    "patches",
    multiple=True,
    metavar="NAME=FILE",
    help="Replace a tensor. NAME=zero:3,7 zeroes channels.",
)
@options.differentiating
@click.option(
    "--grad-parameters", multiple=True, metavar="PATTERN", help="Give these weights' gradients."
)
@click.option("--all", "show_all", is_flag=True, help="Show constants and shape arithmetic too.")
@options.output(
    "Write a .npz or .safetensors file. With --data, a folder that resumes.", metavar="PATH"
)
@click.option("--save-graph", type=_FILE, metavar="FILE", help="Write the rewritten graph as ONNX.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of the table.")
@data_options.reading
@data_run.running
@options.loading
def command(
    path: str,
    feeding: options.InputOptions,
    differentiating: options.ObjectiveOptions,
    reading: data_options.DataOptions,
    running: data_run.RunOptions,
    loading: options.LoadOptions,
    select: Sequence[str],
    reduce: str | None,
    channel_axis: int | None,
    no_outputs: bool,
    max_memory: str | None,
    patches: Sequence[str],
    grad_parameters: Sequence[str],
    show_all: bool,
    out: Path | None,
    save_graph: Path | None,
    as_json: bool,
) -> None:
    """Run a model once or over a data set, and show or save the tensors inside it."""
    from concurrent.futures import ThreadPoolExecutor

    from graphtap.analysis.statistics import tensors
    from graphtap.formats import array_file
    from graphtap.formats.onnx import writing

    running.check(reading, out)
    file = out if reading.data is None else None
    if file is not None:
        array_file.check_suffix(file)
    model = loading.load(path, feeding)
    data = None if reading.data is None else reading.open(model, feeding, differentiating.labels)
    graph_files = [] if save_graph is None else writing.files(model.source.standard, save_graph)
    paths.check(
        [file, *graph_files],
        [model.source],
        data,
        metrics=running.save_metrics,
        masks=running.save_masks,
        store=None if data is None else out,
    )
    tap = model.tap(
        select or None,
        grad=differentiating.objective(),
        grad_parameters=grad_parameters or None,
        reduce=reduce,
        channel_axis=channel_axis,
        patch=_read_patches(model, patches),
        outputs=not no_outputs,
        max_memory=max_memory,
    )
    loss: float | None
    if data is None:
        labels = differentiating.read_labels()
        given, result = feeding.run(model, tap.inputs, lambda inputs: tap(inputs, labels=labels))
        notes = [*given.notes, *result.notes]
        loss = None if result.loss is None else float(result.loss.sum())
        with ThreadPoolExecutor(1) as pool:
            # Both release the GIL for most of their time.
            counting = pool.submit(tensors.rows, model, result, given.inputs)
            if file is not None:
                result.selection().save(file)
        rows = counting.result()
        if file is not None:
            count = len(result.values) + len(result.grads)
            notes.append(f"Wrote {count} tensors to {file} ({byte_size(file.stat().st_size)}).")
        facts: dict[str, Any] = {}
    else:
        done = running.run(model, tap, data, out, reading.skip_bad)
        notes, rows, loss, facts = done.notes, done.rows, done.loss, done.facts
    if save_graph is not None:
        tap.save(save_graph)
        notes.append(f"Wrote the rewritten graph to {save_graph}.")
    if file is out:
        _report(model, rows, loss, notes, None if show_all else select, facts if as_json else None)
    elif as_json:
        output.show_json({"model": model.source.name, **facts, "notes": notes})
    else:
        output.show_notes(notes)


def _read_patches(model: Model, arguments: Sequence[str]) -> dict[str, Any]:
    from graphtap.inputs.input_files import read_one, split_argument

    patches = {}
    for argument in arguments:
        name, text = split_argument(argument, list(model.tensors))
        if name is None:
            raise InputError(f"say which tensor to patch, as in `--patch NAME={text}`.")
        zero = text.startswith("zero:")
        patches[name] = ZeroChannels(read_one(text[5:])) if zero else read_one(text, name)
    return patches


def _report(
    model: Model,
    every: list[Row],
    loss: float | None,
    notes: list[str],
    named: Sequence[str] | None,
    json: dict[str, Any] | None,
) -> None:
    """Print the table of tensors, or if `json` is given, JSON with those further entries.

    Constants and shape arithmetic show only if they are `named`, or if that is None.
    """
    from graphtap.analysis.statistics import tensors
    from graphtap.render import tensor_table

    rows = every if named is None else tensors.unfolded(every, {*named, *model.outputs})
    warnings, folded = tensors.warnings(every), len(every) - len(rows)
    if json is not None:
        fault = tensors.first_fault(every)
        output.show_json(
            {
                "model": model.source.name,
                **json,
                "tensors": tensor_table.records(rows),
                "folded": folded,
                "first_non_finite": fault and fault.tensor,
                "notes": notes + warnings,
            }
        )
        return
    output.show_table(tensor_table.lines(rows, output.width()))
    count = f"{len(rows)} tensor{'' if len(rows) == 1 else 's'}."
    more = f" --all shows {folded} more: constants and shape arithmetic." if folded else ""
    summed = [] if loss is None else [f"Loss: {loss:.6g}, summed over samples."]
    output.show_notes(["", count + more, *summed, *notes])
    output.show_notes(warnings, "yellow")
