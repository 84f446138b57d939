"""Where the steps of a generation or a stream go: a list, callbacks and a store."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from graphtap.datasets import fingerprints
from graphtap.datasets.dataset import dataset
from graphtap.datasets.samples import Samples
from graphtap.errors import InputError
from graphtap.graph.facts import Array
from graphtap.inputs.sample_axis import SampleLayout, result_layout, traced_layout
from graphtap.results import Result
from graphtap.runs.batch import Batch, Callbacks, Key, RunInfo, Shard, tensors_of
from graphtap.runs.outputs import check_outputs
from graphtap.runs.runner import Runner
from graphtap.runs.store import shards, writing
from graphtap.runs.store.describing import manifest_of
from graphtap.runs.store.reading import Run
from graphtap.runs.store.writing import Store
from graphtap.support.notes import NoteKind, warnings_first, without_kind


@dataclass
class StepOptions:
    """The arguments that `Tap.generate` and `Tap.stream` share, and document."""

    out: Any = None
    callbacks: Any = ()
    keep_steps: bool | None = None
    dtype: Any = None
    overwrite: bool = False


class StepOutputs:
    """A context that takes each step's result. To callbacks and stores, a step is a batch.

    `identity` is all that decides the steps, apart from the tap. A store of another is refused.
    """

    def __init__(self, runner: Runner, options: StepOptions, phase: str, identity: Any) -> None:
        if options.out is None and (options.dtype is not None or options.overwrite):
            raise InputError(
                "`dtype` and `overwrite` are for a store. Name one with `-o` (`out=`)."
            )
        self._runner, self._options, self._phase, self._identity = runner, options, phase, identity
        self._callbacks, self._dtype = (
            Callbacks(options.callbacks),
            shards.storage_type(options.dtype),
        )
        self._folder = None if options.out is None else Path(options.out).absolute()
        files, pictures = self._callbacks.files, self._callbacks.picture_folders
        if files or pictures:
            raise InputError("SaveMetrics and SaveMasks are for data sets, and not for steps.")
        if self._folder is not None:
            check_outputs([], [runner.source], store=self._folder)
        self._is_watched = bool(options.callbacks) or self._folder is not None
        self.keeps = options.out is None if options.keep_steps is None else options.keep_steps
        self.steps: list[Result] = []
        self.notes: list[str] = []
        self.run: Run | None = None
        self._info = RunInfo(dataset(iter(())), self._folder, source=runner.source)
        self._store: Store | None = None
        self._held = contextlib.ExitStack()

    def __enter__(self) -> StepOutputs:
        self._info.stopped = self._callbacks.send("on_start", self._info)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        info = self._info
        with self._held:
            if error is None and not info.batches_done:
                raise InputError("there are no steps to run.")
            if error is None and self._store is not None and not info.stopped:
                self._store.ended(info.batches_done, info.samples_done)
        if error is None:
            info.notes = self.notes = warnings_first(self.notes)
            self.run = None if self._folder is None else Run(self._folder)
            self._callbacks.send("on_end", info)

    def add(
        self,
        result: Result,
        inputs: Mapping[str, Any],
        count: int,
        tokens: Array | None = None,
        logits: Array | None = None,
    ) -> bool:
        """Take a step of `count` samples, and say whether to go on.

        A generation's `tokens` are the batch's labels, and their `logits` its predictions.
        """
        info = self._info
        notes = without_kind(result.notes, NoteKind.ONE_BATCH)
        self.notes += [note for note in notes if note not in self.notes]
        if self.keeps:
            self.steps.append(result)
        if self._is_watched:
            index, layouts = info.batches_done, self._layouts(result)
            ids = [f"{sample}:{index}" for sample in range(count)]
            batch = Batch(result, index, ids, inputs, tokens, phase=self._phase, layouts=layouts)
            if logits is not None:
                batch.predictions, batch.first_output = logits, ""
            if self._folder is not None:
                self._write(self._folder, batch)
            info.stopped = self._callbacks.send("on_batch", batch) or info.stopped
        info.batches_done += 1
        info.samples_done += count
        return not info.stopped

    def _layouts(self, result: Result) -> dict[Key, SampleLayout | None]:
        source, plan = self._runner.source, self._runner.plan
        named = dict(plan.names)
        return {
            (section, name): traced_layout(source, name, value)
            if section == "outputs"
            else result_layout(source, plan, named.get(name, name), value)
            for (section, name), value in tensors_of(result)
        }

    def _write(self, folder: Path, batch: Batch) -> None:
        store = self._store = self._store or self._open(folder, batch)
        identity = fingerprints.digest(dict(batch.inputs or {}))
        if batch.index in store.stored and (header := store.header(batch.index)) is not None:
            if header["fingerprint"] != identity:
                raise InputError(
                    f"{folder} holds other inputs for step {batch.index}. Choose another folder, "
                    "or pass `--overwrite` (`overwrite=True`) to replace it."
                )
            return
        rows = np.arange(len(batch.ids)) + self._info.samples_done
        samples = Samples(batch.index, rows, batch.ids, {})
        notes = store.writer.write(samples, batch, {"stamp": None, "fingerprint": identity}, {})
        self.notes += [note for note in notes if note not in self.notes]
        store.commit(batch.index)

    def _open(self, folder: Path, first: Batch) -> Store:
        """Open the store once a step has run, so that a call that fails replaces nothing."""
        identity = {"samples": fingerprints.digest(self._phase, self._identity)}
        wanted, overwrite = (
            manifest_of(self._runner, identity, self._dtype),
            self._options.overwrite,
        )
        wanted.notes, wanted.layouts.layouts = list(self.notes), dict(first.layouts)
        found = None if overwrite else writing.existing(folder, wanted)
        store = Store(folder, found or writing.create(folder, wanted, dict, overwrite), Shard())
        self._held.enter_context(store.held())
        return store
