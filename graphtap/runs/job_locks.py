"""Locks that keep two jobs from writing the same batches at the same time."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from graphtap.errors import InputError
from graphtap.formats.files import writing_to
from graphtap.runs.batch import Shard

JOB_NAME = r"([0-9]+)-of-([1-9][0-9]*)"


def job_name(shard: Shard) -> str:
    return f"{shard.number % shard.count}-of-{shard.count}"


@contextlib.contextmanager
def held(output: Path, shard: Shard, folder: Path, prefix: str = "") -> Iterator[None]:
    """Lock a job's share of `output`, with a file in `folder` whose name starts with `prefix`.

    It is an error if a running job has any of the same batches, as 0/2 has with 0/1 and 0/3.
    """
    own = folder / f"{prefix}{job_name(shard)}.lock"
    with contextlib.ExitStack() as stack:
        with writing_to(output):
            stack.enter_context(locked(own, output))
            for name in set(os.listdir(folder)) - {own.name}:
                match = re.fullmatch(rf"{re.escape(prefix)}{JOB_NAME}\.lock", name)
                if match and _overlap(shard, Shard(int(match[1]), int(match[2]))):
                    with locked(folder / name, output):
                        pass
        yield


def _overlap(a: Shard, b: Shard) -> bool:
    return (a.number - b.number) % math.gcd(a.count, b.count) == 0


@contextlib.contextmanager
def locked(path: Path, output: Path) -> Iterator[None]:
    """Hold one job's lock file, and remove it afterwards. It is an error if it is taken."""
    import filelock

    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another process is writing {output}, with some of the same batches. Wait for it, or "
            "give each its own `--shard` of one number of jobs."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        lock.release()
