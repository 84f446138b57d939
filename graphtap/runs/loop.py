"""Runs a tap over a data set: with callbacks, into a store, here or on a cluster."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphtap.datasets import fingerprints, prefetch
from graphtap.datasets.dataset import dataset
from graphtap.datasets.model_fit import with_model_classes
from graphtap.datasets.reader import BatchReader
from graphtap.datasets.samples import Chunk
from graphtap.errors import InputError
from graphtap.formats.files import check_writable, real_path
from graphtap.formats.source import Source
from graphtap.graph import operators, topology
from graphtap.plan import CrossEntropy
from graphtap.runs import cluster, job_locks
from graphtap.runs.batch import Callbacks, Key, RunInfo, Shard, tensors_of
from graphtap.runs.batch_runner import BatchRunner
from graphtap.runs.outputs import check_outputs
from graphtap.runs.runner import Runner
from graphtap.runs.sample_probe import TensorLayouts
from graphtap.runs.scorer import Scorer
from graphtap.runs.store import shards, writing
from graphtap.runs.store.describing import manifest_of
from graphtap.runs.store.manifest import Manifest
from graphtap.runs.store.reading import Run
from graphtap.runs.store.shards import Entry
from graphtap.runs.store.writing import Store
from graphtap.runs.worker import FinishedBatch, Worker
from graphtap.support.notes import NoteKind, of_kind, without_kind

# What a sample's id and row take in a shard's header, and what each tensor does, about.
_HEADER_BYTES = 120


@dataclass
class Options:
    """The arguments of `Tap.run`, which documents them."""

    out: Any = None
    callbacks: Any = ()
    scheduler: Any = None
    workers: int | None = None
    shard: Any = None
    dtype: Any = None
    skip_bad: bool = False
    overwrite: bool = False


def run(runner: Runner, data: Any, options: Options) -> Run | None:
    job = _Job(runner, data, options)
    job.run()
    return None if job.folder is None else Run(job.folder)


def parse_shard(given: Any) -> Shard:
    if given is None:
        return Shard()
    text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise InputError(f"a shard is like 3/16, which is job 3 of 16, not {given!r}.")
    return Shard(int(match[1]), int(match[2]))


class _Job:
    """One call of `Tap.run`."""

    def __init__(self, runner: Runner, data: Any, options: Options) -> None:
        self._runner, self._options = runner, options
        self._callbacks = Callbacks(options.callbacks)
        self._shard, self._dtype = parse_shard(options.shard), shards.storage_type(options.dtype)
        if options.overwrite and self._shard.count > 1:
            raise InputError(
                "one job of several cannot overwrite their store. Remove the folder first."
            )
        if options.out is None and (options.dtype is not None or options.overwrite):
            raise InputError(
                "`dtype` and `overwrite` are for a store. Name one with `-o` (`out=`)."
            )
        cluster.check(options.scheduler, options.workers)
        self.folder = None if options.out is None else Path(options.out).absolute()
        scored = isinstance(runner.plan.objective, CrossEntropy)
        self._data = data = with_model_classes(dataset(data), runner.source, scored)
        files, pictures = self._callbacks.files, self._callbacks.picture_folders
        check_outputs(files, [runner.source], data, pictures=pictures, store=self.folder)
        self._reader = BatchReader(data, runner.source, runner.inputs, options.skip_bad)
        self._batch_runner = BatchRunner(
            runner, TensorLayouts(), isinstance(data.label_source.values, list)
        )
        self._info = RunInfo(
            data,
            self.folder,
            shard=self._shard,
            source=runner.source,
            objective=runner.plan.objective,
            picture=self._reader.prepare.picture,
        )
        self._scorer = Scorer(self._info)
        self._store: Store | None = None
        # An iterable can be read only once.
        self._rest = self._reader.chunks()
        first = next(self._rest, None)
        if first is None:
            raise InputError("the data set has no samples. A generator can be read only once.")
        self._first = first

    def run(self) -> None:
        if self.folder is None:
            self._explore()
        else:
            self._store = self._open_store(self.folder)
        info = self._info
        with contextlib.ExitStack() as held:
            if self._store is not None:
                held.enter_context(self._store.held())
            for path in self._callbacks.files:
                # Jobs can share a callback's file without sharing a store.
                check_writable(path)
                file = real_path(path)
                prefix = f".{fingerprints.digest(file.name)}."
                held.enter_context(job_locks.held(path, self._shard, file.parent, prefix))
            chunks = self._left() if self._data.count else self._left_of_iterable()
            info.stored = frozenset(self._store.stored if self._store else ())
            if (count := self._reader.batch_count) is not None:
                info.batches, info.total_batches = len(self._shard.of(count)), count
            info.stopped = self._callbacks.send("on_start", info)
            with contextlib.closing(self._work(chunks)) as work:
                while not info.stopped and (done := next(work, None)) is not None:
                    self._finish(done)
                    # Or it would stay in memory while the next is computed.
                    del done
        self._callbacks.send("on_end", info)

    def _finish(self, done: FinishedBatch) -> None:
        info = self._info
        info.skipped += done.skipped
        info.notes += [note for note in done.notes if note not in info.notes]
        if done.batch is not None:
            count = len(done.batch.ids)
            done.batch.notes = list(dict.fromkeys([*info.notes, *done.batch.notes]))
            done.batch.compute_loss = self._scorer.losses
            info.stopped = self._callbacks.send("on_batch", done.batch)
            info.samples_done += count
        if self._store is not None:
            self._store.commit(done.index)
        info.batches_done += 1

    def _work(self, chunks: Iterable[Chunk]) -> Generator[FinishedBatch, None, None]:
        options = self._options
        writer = self._store.writer if self._store else None
        worker = Worker(self._reader.prepare, self._batch_runner, writer)
        if options.scheduler is not None or options.workers:
            needs = self._callbacks.needs
            if "loss" in needs:
                needs |= self._scorer.needs_for_losses
            yield from cluster.run(worker, chunks, needs, options.scheduler, options.workers)
            return
        if self._data.count is None:
            # An iterable may not be safe in another thread, and a DataLoader reads ahead itself.
            ready = (worker.read(chunk) for chunk in chunks)
        else:
            ready = prefetch.in_threads(worker.read, chunks)
        with contextlib.closing(ready):
            # The first batch may compile a variant of the plan, so it has the tap to itself.
            alone = 1 if _overlaps(self._runner) else None
            yield from itertools.starmap(worker.run, itertools.islice(ready, alone))
            yield from prefetch.in_pairs(lambda read: worker.run(*read), ready)

    def _left(self) -> Iterator[Chunk]:
        """This job's batches that are not stored. The others are checked before any work."""
        store, reader = self._store, self._reader
        own = self._shard.of(reader.batch_count or 0)
        if store is not None:
            for index in sorted(store.stored.intersection(own)):
                # The manifest vouches for arrays and texts, but knows files only by name.
                store.holds(reader.chunk(index)) if self._first.files else store.header(index)
        return (reader.chunk(index) for index in own if not (store and index in store.stored))

    def _left_of_iterable(self) -> Iterator[Chunk]:
        store, last = self._store, self._first
        for last in itertools.chain([self._first], self._rest):
            if not (store and store.holds(last)) and last.index in self._shard:
                yield last
        if store is not None:
            store.ended(last.index + 1, self._reader.streamed)

    def _explore(self) -> Mapping[Key, Entry]:
        """Find the tensors' layouts on the first readable samples, and return the constants."""
        reader, info = self._reader, self._info
        chunks = reader.chunks() if self._data.count else [self._first]
        samples = next(filter(len, map(reader.prepare, chunks)), None)
        if samples is None:
            why = reader.prepare(self._first).skipped[:1] or [("", "The first batch is empty.")]
            raise InputError(f"no sample can be read. {why[0][1]}")
        batch = self._batch_runner.explore(samples)
        constants = self._batch_runner.finder.known.constants
        notes = without_kind(batch.notes, NoteKind.ONE_BATCH)
        alone = reader.batch_size == 1 and self._data.count
        info.notes = [
            *of_kind(notes, NoteKind.WARNING),
            *reader.notes,
            *without_kind(notes, NoteKind.WARNING),
            *([] if alone else _batch_wide_notes(self._runner.source)),
        ]
        kept = {
            key: Entry("batch", shards.narrowed(value, self._dtype))
            for key, value in tensors_of(batch)
            if key in constants and key[0] != "outputs"
        }
        if self.folder is not None and (batches := reader.batch_count) is not None:
            found = shards.entries(batch, constants, self._dtype)
            count = self._data.count or batches * len(samples)
            each = _size({key: entry for key, entry in found.items() if entry.by == "sample"})
            info.expected_bytes = int(
                _size(kept)
                + count * (each / len(batch.ids) + len(repr(samples.ids[0])) + 8)
                + batches * (_size(found) - each + _HEADER_BYTES * (len(found) + 2))
            )
        return kept

    def _open_store(self, folder: Path) -> Store:
        wanted = self._manifest()

        def explore() -> Mapping[Key, Entry]:
            constants = self._explore()
            wanted.layouts, wanted.notes = self._batch_runner.finder.known, list(self._info.notes)
            wanted.expected_bytes = self._info.expected_bytes
            return constants

        overwrite = self._options.overwrite
        found = None if overwrite else writing.existing(folder, wanted)
        found = found or writing.create(folder, wanted, explore, overwrite)
        store = Store(folder, found, self._shard)
        if found is not wanted and store.lacks_constants():
            writing.write_constants(folder, self._explore())
        on_model = without_kind(self._runner.source.notes, NoteKind.ASSUMED_SHAPE)
        if new := [note for note in on_model if note not in found.notes]:
            # An earlier release started this store, and may have read the model otherwise.
            found.notes += [*new, f"The batches stored earlier may differ by this: {new[0]}"]
            found.write(folder)
        if not wanted.aliases.items() <= found.aliases.items():
            # Other patterns can make the same plan, and an earlier release stored none.
            found.aliases |= wanted.aliases
            found.write(folder)
        self._batch_runner.finder.known = found.layouts
        self._info.notes, self._info.expected_bytes = list(found.notes), found.expected_bytes
        return store

    def _manifest(self) -> Manifest:
        reader, count = self._reader, self._data.count
        of_data = {
            "samples": reader.fingerprint() or self._first.fingerprint(),
            "preprocessing": reader.prepare.fingerprint(self._first),
        }
        return replace(
            manifest_of(self._runner, of_data, self._dtype),
            batch_size=reader.batch_size if count else None,
            samples=count,
            batches=reader.batch_count if count else None,
            classes=list(self._data.classes),
        )


def _overlaps(runner: Runner) -> bool:
    """Whether two batches run at once, so that a GPU computes one while the other is copied."""
    runtime, in_passes = runner.runtime, runner.options.max_memory is not None
    return runtime.gpu is not None and runtime.abilities.runs_concurrently and not in_passes


def _batch_wide_notes(source: Source) -> list[str]:
    nodes = topology.all_nodes(source.standard.graph)
    if not any(node.op_type in operators.BATCH_WIDE for node in nodes):
        return []
    return [
        "This model quantises dynamically, so a sample's numbers depend on the rest of its "
        "batch. With a batch size of 1 they do not."
    ]


def _size(found: Mapping[Key, Entry]) -> int:
    return sum(array.nbytes for array in shards.encoded(found)[0].values())
