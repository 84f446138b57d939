"""Starts a store, or finds out what is left to do in one."""

from __future__ import annotations

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock

from graphtap.datasets.samples import Chunk
from graphtap.errors import GraphtapError, InputError, listing
from graphtap.runs.batch import Key, Shard
from graphtap.runs.store import manifest, shards
from graphtap.runs.store.manifest import Manifest
from graphtap.runs.store.shards import Entry, ShardFile

# Locks, and shards that wait for their callbacks. Nothing in it outlives a finished run.
_WORK = ".pending"
_OTHER = "Choose another folder, or pass `--overwrite` (`overwrite=True`) to replace it."


class Store:
    """A store that one job is writing."""

    def __init__(self, folder: Path, own: Manifest, shard: Shard) -> None:
        self.folder, self.manifest = folder, own
        self.stored = set(shards.numbers_in(folder))
        self._job = folder / _WORK / f"{shard.number % shard.count}-of-{shard.count}"
        # A worker may still be writing for a client that was killed, and perhaps for another plan.
        self._pending = self._job / uuid.uuid4().hex
        self.writer = shards.Writer(self._pending, own.dtype)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock this job's share of the store, and clean up its unfinished shards afterwards."""
        with writing_to(self.folder):
            lock = filelock.FileLock(self._job.with_suffix(".lock"), blocking=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"another process is writing {self.folder}. Wait for it, or give each its "
                    "own `--shard`."
                ) from None
        try:
            with writing_to(self.folder):
                shutil.rmtree(self._job, ignore_errors=True)
                self._pending.mkdir(parents=True, exist_ok=True)
                (self.folder / shards.FOLDER).mkdir(exist_ok=True)
            self.stored = set(shards.numbers_in(self.folder))
            yield
        finally:
            shutil.rmtree(self._job, ignore_errors=True)
            lock.release()
            if len(shards.numbers_in(self.folder)) == self.manifest.batches:
                shutil.rmtree(self.folder / _WORK, ignore_errors=True)

    def _path(self, index: int) -> Path:
        return self.folder / shards.FOLDER / shards.name_of(index)

    def header(self, index: int) -> dict[str, object] | None:
        """The header of a stored batch. One that has been damaged no longer counts as stored."""
        try:
            header: dict[str, object] = ShardFile(self._path(index)).header
        except InputError:
            self.stored.discard(index)
            return None
        return header

    def holds(self, chunk: Chunk) -> bool:
        """Whether a batch is stored. It is an error if it was made from other samples."""
        if self.manifest.batches is not None and chunk.index >= self.manifest.batches:
            raise self._other_data(f"it has {self.manifest.batches} batches, and this has more")
        if chunk.index not in self.stored or (header := self.header(chunk.index)) is None:
            return False
        untouched = chunk.files and header["stamp"] == chunk.stamp()
        if not untouched and header["fingerprint"] != chunk.fingerprint():
            why = "files have changed" if chunk.files else "an iterable must not shuffle or augment"
            raise self._other_data(f"batch {chunk.index} differs ({listing(chunk.ids, 3)}): {why}")
        return True

    def ended(self, batches: int, samples: int) -> None:
        """Record where an iterable ended."""
        known = self.manifest.batches or max(self.stored, default=-1) + 1
        if batches < known:
            raise self._other_data(f"it has {known} batches, and this ended after {batches}")
        if self.manifest.batches is None:
            self.manifest.batches, self.manifest.samples = batches, samples
            self.manifest.write(self.folder)

    def _other_data(self, why: str) -> InputError:
        return InputError(f"{self.folder} holds a run of another data set: {why}. {_OTHER}")

    def commit(self, index: int) -> None:
        with writing_to(self.folder):
            (self._pending / shards.name_of(index)).replace(self._path(index))


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise GraphtapError(f"cannot write {folder}: {cause.strerror or cause}.") from cause


def existing(folder: Path, wanted: Manifest) -> Manifest | None:
    """The manifest of the same run, if the folder has one. Another run is an error."""
    if not (folder / manifest.NAME).exists():
        return None
    found = manifest.read(folder)
    if differences := found.differences(wanted):
        raise InputError(f"{folder} holds a run with another {' and '.join(differences)}. {_OTHER}")
    return found


def create(
    folder: Path,
    wanted: Manifest,
    explore: Callable[[], Mapping[Key, Entry]],
    overwrite: bool,
) -> Manifest:
    """Start a store, or join one that another job has just started.

    `explore` completes `wanted`, and returns the constant tensors.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write a store to {folder}: it is a file.")
    # What fails on the first samples must fail before anything is deleted.
    constants = explore()
    with writing_to(folder):
        (folder / _WORK).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / _WORK / "manifest.lock"):
            if overwrite:
                _clear(folder)
            elif (found := existing(folder, wanted)) is not None:
                return found
            elif shards.numbers_in(folder):
                raise InputError(f"{folder} holds shards, but no {manifest.NAME}. {_OTHER}")
            if constants:
                (folder / shards.FOLDER).mkdir(exist_ok=True)
                shards.write(folder / shards.CONSTANTS, constants)
            wanted.write(folder)
    return wanted


def _clear(folder: Path) -> None:
    """Remove a store's own files, the manifest last, so that no shard outlives it."""
    if (folder / manifest.NAME).exists():
        manifest.check_ours(folder)
    for path in (folder / _WORK).glob("*-of-*.lock"):
        try:
            with filelock.FileLock(path, blocking=False):
                pass
        except filelock.Timeout:
            raise InputError(f"another process is writing {folder}. Wait for it.") from None
    for index in shards.numbers_in(folder):
        (folder / shards.FOLDER / shards.name_of(index)).unlink()
    for name in (shards.CONSTANTS, manifest.NAME):
        (folder / name).unlink(missing_ok=True)
