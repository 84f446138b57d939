"""How far a data-set run has come, on standard error."""

from __future__ import annotations

import datetime
import shutil
import time
from typing import Self

from rich import progress
from rich.console import Console

from graphtap.errors import byte_size
from graphtap.render.terminal import safe
from graphtap.render.words import several
from graphtap.runs.batch import Batch, RunInfo

# Between the lines of a log, where there is no terminal to redraw.
_QUIET_SECONDS = 30


class Progress:
    """A callback: a bar in a terminal, and a line now and then in a job's log."""

    needs = ()

    def __init__(self) -> None:
        self.info: RunInfo | None = None
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._started = self._logged = time.monotonic()
        self._earlier = self._samples = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def on_start(self, info: RunInfo) -> None:
        self.info, self._earlier = info, sum(batch in info.shard for batch in info.stored)
        for line in _opening(info, self._earlier):
            self._console.print(safe(line), soft_wrap=True)
        self._task = self._bar.add_task("starting", total=info.batches, completed=self._earlier)
        self._started = self._logged = time.monotonic()
        if self._console.is_interactive:
            self._bar.start()

    def on_batch(self, batch: Batch) -> None:
        assert self.info is not None
        self._samples += len(batch.ids)
        done, seconds = self.info.batches_done + 1, max(self.seconds, 1e-9)
        text = f"{self._samples / seconds:,.1f} samples/s"
        if (total := self.info.batches) is not None:
            left = datetime.timedelta(seconds=int(seconds / done * (total - self._earlier - done)))
            text = f"{self._earlier + done:,}/{total:,} batches, {text}, {left} left"
        self._bar.update(self._task, completed=self._earlier + done, description=text)
        if not self._console.is_interactive and time.monotonic() - self._logged >= _QUIET_SECONDS:
            self._logged = time.monotonic()
            self._console.print(text, soft_wrap=True)


def _opening(info: RunInfo, earlier: int) -> list[str]:
    if info.out is None or info.expected_bytes is None:
        return []
    size, free = info.expected_bytes, shutil.disk_usage(info.out).free
    lines = [f"{several(len(info.data), 'sample')} will take about {byte_size(size)} on disk."]
    if earlier:
        lines.append(f"Resuming: {earlier:,} of {info.batches:,} batches are stored already.")
    if size * (1 - len(info.stored) / (info.total_batches or 1)) > free:
        lines.append(
            f"Warning: only {byte_size(free)} is free. `--select`, `--reduce` and `--dtype "
            "float16` make a store smaller."
        )
    return lines
