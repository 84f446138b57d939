"""Opening and writing files, with errors that name the cause."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphtap.errors import GraphtapError, InputError


def head(path: Path, error: type[GraphtapError]) -> bytes:
    """The first bytes of a file that exists and holds real content."""
    try:
        if path.is_dir():
            raise error(f"{path} is a folder, not a file.")
        if not path.exists():
            raise error(f"{path} {'is a broken link' if path.is_symlink() else 'does not exist'}.")
        if not path.is_file():
            raise error(f"{path} is not a regular file.")
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}.") from cause
    if not start:
        raise error(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise error(f"{path} is a Git LFS pointer, not the file itself. `git lfs pull` fetches it.")
    return start


def check_writable(path: Path, sources: Iterable[Path] = ()) -> None:
    """Fail before the work is done, if its result could not or must not be written to `path`."""
    try:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {path.parent} does not exist.")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder.")
    except OSError as cause:
        raise InputError(f"cannot write {path}: {cause.strerror}.") from cause
    if path.exists() and any(os.path.exists(s) and path.samefile(s) for s in sources):
        raise InputError(
            f"writing {path} would overwrite a file that is read. Choose another name."
        )


@contextlib.contextmanager
def atomic(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """A path to write to. The file replaces `path` once it is whole, and is removed otherwise.

    With `sync`, it is on the disk by then, and so outlasts a power cut.
    """
    check_writable(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if sync:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as cause:
        raise GraphtapError(f"cannot write {path}: {cause.strerror or cause}.") from cause
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
