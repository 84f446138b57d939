"""`graphtap extract --data`: the options and the summary of a run over a data set."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from graphtap.cli import options, output
from graphtap.cli.data_options import DataOptions
from graphtap.errors import GraphtapError, InputError, byte_size, listing

if TYPE_CHECKING:
    from graphtap.analysis.statistics.tensors import Row
    from graphtap.datasets.dataset import Dataset
    from graphtap.runs.batch import RunInfo
    from graphtap.tap import Tap

_RESUMES = "What is stored is kept, and the same command resumes."


@dataclass
class RunSummary:
    """What a run over a data set reports."""

    notes: list[str]
    # For JSON.
    facts: dict[str, Any]
    # Only a run without a store has statistics.
    rows: list[Row] = field(default_factory=list)
    loss: float | None = None
    # What is printed before the table of tensors.
    lines: list[str] = field(default_factory=list)


@dataclass
class RunOptions:
    """The options of a run over a data set."""

    dtype: str | None
    overwrite: bool
    save_metrics: str | None
    save_masks: str | None
    workers: int | None
    scheduler: str | None
    shard: str | None

    def check(self, reading: DataOptions, out: Path | None) -> None:
        if reading.data is None:
            given = (vars(reading) | vars(self)).items()
            if flags := [f"--{name.replace('_', '-')}" for name, value in given if value]:
                raise InputError(f"{listing(flags)} is for a data set. Give one with `--data`.")
        elif out is not None and out.suffix.lower() in (".npz", ".npy", ".safetensors"):
            raise InputError(
                f"a data set is stored in a folder, not in one file. Try `-o {out.stem}/`."
            )

    def run(self, tap: Tap, data: Dataset, out: Path | None, skip_bad: bool) -> RunSummary:
        from graphtap import callbacks
        from graphtap.analysis.statistics import totals
        from graphtap.render.progress import Progress

        chosen: list[Any] = []
        if self.save_metrics is not None:
            chosen.append(callbacks.SaveMetrics(self.save_metrics))
        if self.save_masks is not None:
            chosen.append(callbacks.SaveMasks(self.save_masks))
        summed = totals.Totals(tap)
        with Progress() as progress:
            try:
                tap.run(
                    data,
                    out=out,
                    callbacks=[*chosen, summed, progress] if out is None else [*chosen, progress],
                    scheduler=self.scheduler,
                    workers=self.workers,
                    shard=self.shard,
                    dtype=self.dtype,
                    skip_bad=skip_bad,
                    overwrite=self.overwrite,
                )
            except KeyboardInterrupt:
                progress.close()
                output.show_notes(["Stopped." if out is None else f"Stopped. {_RESUMES}"], err=True)
                raise click.exceptions.Exit(output.INTERRUPTED_STATUS) from None
            except GraphtapError as error:
                if out is None or progress.info is None or not progress.info.batches_done:
                    raise
                raise type(error)(f"{error}\n{_RESUMES}") from error
        info = progress.info
        assert info is not None
        outcome = _outcome(info, out, progress.seconds)
        written = {"metrics": self.save_metrics, "masks": self.save_masks}
        outcome.notes += [f"Wrote {what} to {path}." for what, path in written.items() if path]
        outcome.rows, outcome.loss = summed.rows(), summed.loss
        outcome.notes += [*summed.notes(), *totals.dead_notes(outcome.rows)]
        return outcome


def _outcome(info: RunInfo, out: Path | None, seconds: float) -> RunSummary:
    from graphtap.render.words import several
    from graphtap.runs.store import shards

    count = several(info.samples_done, "sample")
    rate = f"in {seconds:.1f} s ({info.samples_done / max(seconds, 1e-9):,.1f} a second)"
    facts: dict[str, Any] = {"samples": info.samples_done, "skipped": info.skipped}
    if out is None:
        notes = [f"Read {count} {rate}."]
    else:
        stored, size = shards.extent(out)
        total = info.total_batches
        facts |= {"store": str(out), "bytes": size, "complete": stored == total}
        done = f"Stored {count} {rate}" if info.batches_done else "Nothing was left to do"
        state = "is complete" if stored == total else f"has {stored:,} of {total:,} batches"
        notes = [f"{done}. {out} {state}, at {byte_size(size)}."]
    if info.skipped:
        listed = "--json lists them" if out is None else "`gt.open(...).skipped` lists them"
        notes.append(f"Skipped {several(len(info.skipped), 'unreadable sample')}; {listed}.")
        notes += [f"  {why}" for _, why in info.skipped[:3]]
    return RunSummary([*notes, *info.notes], facts)


running = options.group(
    "running",
    RunOptions,
    click.option(
        "--dtype", type=click.Choice(["float16", "float32"]), help="Narrow what a store keeps."
    ),
    click.option("--overwrite", is_flag=True, help="Replace the store, and do not resume it."),
    click.option("--save-metrics", metavar="FILE", help="Write each sample's metrics as CSV."),
    click.option("--save-masks", metavar="FOLDER", help="Paint predicted masks over the images."),
    click.option(
        "--workers", type=click.IntRange(1), metavar="N", help="Run on a local Dask cluster."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option("--shard", metavar="3/16", help="Do one job's share of the batches."),
)
