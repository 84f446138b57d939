"""Starts a store, or finds out what is left to do in one."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from graphtap.datasets.samples import Chunk
from graphtap.errors import InputError, listing
from graphtap.formats import array_file
from graphtap.formats.files import real_path, rename, writing_to
from graphtap.runs import job_locks
from graphtap.runs.batch import Key, Shard
from graphtap.runs.store import manifest, shards
from graphtap.runs.store.manifest import Manifest
from graphtap.runs.store.shards import Entry, ShardFile

# Locks, and shards that wait for their callbacks. None of them outlives a finished run.
WORK = ".pending"
_MANIFEST_LOCK = "manifest.lock"
_OTHER = "Choose another folder, or pass `--overwrite` (`overwrite=True`) to replace it."


class Store:
    """A store that one job is writing."""

    def __init__(self, folder: Path, own: Manifest, shard: Shard) -> None:
        self.folder, self.manifest, self._shard = folder, own, shard
        self.stored = set(shards.numbers_in(folder))
        self._job = folder / WORK / job_locks.job_name(shard)
        # A worker may still be writing for a client that was killed, and perhaps for another plan.
        self._pending = self._job / uuid.uuid4().hex
        self.writer = shards.Writer(self._pending, own.dtype)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock this job's share of the store, and clean up its unfinished shards afterwards."""
        work = self.folder / WORK
        with writing_to(self.folder):
            work.mkdir(exist_ok=True)
        try:
            with job_locks.held(self.folder, self._shard, work):
                try:
                    with writing_to(self.folder):
                        _remove_pending(self._job)
                        self._pending.mkdir(parents=True, exist_ok=True)
                        (self.folder / shards.FOLDER).mkdir(exist_ok=True)
                    self.stored = set(shards.numbers_in(self.folder))
                    yield
                finally:
                    _remove_pending(self._job)
        finally:
            if len(shards.numbers_in(self.folder)) == self.manifest.batches:
                _remove_work(self.folder)

    def lacks_constants(self) -> bool:
        """Whether the file of constant tensors is needed, and missing or damaged."""
        wanted = {key for key in self.manifest.layouts.constants if key[0] != "outputs"}
        try:
            return bool(
                wanted and wanted - ShardFile(self.folder / shards.CONSTANTS).records.keys()
            )
        except InputError:
            return True

    def _path(self, index: int) -> Path:
        return self.folder / shards.FOLDER / shards.name_of(index)

    def header(self, index: int) -> dict[str, object] | None:
        """The header of a stored batch. One that has been damaged no longer counts as stored."""
        try:
            header: dict[str, object] = shards.open_batch(self.folder, index).header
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
            rename(self._pending / shards.name_of(index), self._path(index))


def _remove_pending(job: Path) -> None:
    """Remove the folders that a job's calls made for unfinished shards, and nothing else."""
    with contextlib.suppress(OSError):
        for name in os.listdir(job):
            if re.fullmatch("[0-9a-f]{32}", name):
                shutil.rmtree(job / name, ignore_errors=True)
        job.rmdir()


def _remove_work(folder: Path) -> None:
    """Remove what killed jobs left in a finished store. A running job cleans up for itself."""
    work = folder / WORK
    with contextlib.suppress(OSError, InputError):
        for name in {name.removesuffix(".lock") for name in os.listdir(work)}:
            if re.fullmatch(job_locks.JOB_NAME, name):
                with job_locks.locked(work / f"{name}.lock", folder):
                    _remove_pending(work / name)
        (work / _MANIFEST_LOCK).unlink(missing_ok=True)
        work.rmdir()


def write_constants(folder: Path, constants: Mapping[Key, Entry]) -> None:
    with writing_to(folder):
        (folder / shards.FOLDER).mkdir(exist_ok=True)
    shards.write(folder / shards.CONSTANTS, constants)


def own_files(folder: Path) -> list[Path]:
    """The files in a folder that have the names of a store's, the manifest last."""
    names = [f"{shards.FOLDER}/{shards.name_of(index)}" for index in shards.numbers_in(folder)]
    paths = (folder / name for name in (*names, shards.CONSTANTS, manifest.NAME))
    return list(filter(os.path.lexists, paths))


def existing(folder: Path, wanted: Manifest) -> Manifest | None:
    """The manifest of the same run, if the folder has one. Another run is an error."""
    if not os.path.exists(folder / manifest.NAME):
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
    import filelock

    # What fails on the first samples must fail before anything is deleted.
    constants = explore()
    with writing_to(folder):
        _check_ours(folder)
        (real_path(folder) / WORK).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / WORK / _MANIFEST_LOCK):
            if overwrite:
                with job_locks.held(folder, Shard(), folder / WORK):
                    # The manifest goes last, so that no shard outlives it.
                    for path in own_files(folder):
                        path.unlink()
            elif (found := existing(folder, wanted)) is not None:
                return found
            elif shards.numbers_in(folder):
                raise InputError(f"{folder} holds shards, but no {manifest.NAME}. {_OTHER}")
            if constants:
                write_constants(folder, constants)
            wanted.write(folder)
    return wanted


def _check_ours(folder: Path) -> None:
    """Raise if a file has the name of one of a store's, and graphtap did not write it."""
    if manifest.is_ours(folder):
        return
    for path in own_files(folder):
        if path.name == manifest.NAME:
            # Another job may have written it just now.
            ours = manifest.is_blank(folder) or manifest.is_ours(folder)
        else:
            ours = not path.stat().st_size or array_file.is_own_safetensors(path)
        if not ours:
            raise InputError(
                f"{path} is not graphtap's, so {folder} is not a store. Choose another folder."
            )
