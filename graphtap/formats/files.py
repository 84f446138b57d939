"""Opening and writing files, with errors that name the cause."""

from __future__ import annotations

import contextlib
import os
import stat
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


def real_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path with its links followed. The file need not exist."""
    return Path(os.path.realpath(path))


def _inode(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def check_distinct(outputs: Iterable[Path], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Raise if an output is another output or an input, by any spelling, link or hard link."""
    seen: dict[object, Path] = {}
    for path in outputs:
        identity = _inode(path) or os.path.normcase(real_path(path))
        if identity in seen:
            both = f"both name {path}" if seen[identity] == path else f"{seen[identity]} is {path}"
            raise InputError(f"two outputs need two files, and {both}. Choose another name.")
        seen[identity] = path
    # A data set may have millions of files, and an output that is new can be none of them.
    for source in inputs if any(isinstance(identity, tuple) for identity in seen) else ():
        if (output := seen.get(_inode(source))) is not None:
            raise InputError(
                f"writing {output} would overwrite a file that is read. Choose another name."
            )


def check_writable(path: Path, sources: Iterable[Path] = ()) -> None:
    """Fail before the work is done, if its result could not or must not be written to `path`."""
    with writing_to(path):
        target = real_path(path) if path.is_symlink() else path
        if not target.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {target.parent} does not exist.")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder.")
        # Renaming would replace a device, a pipe or a loop of links.
        if target.is_symlink() or (path.exists() and not path.is_file()):
            raise InputError(f"cannot write {path}: it is not a regular file.")
    check_distinct([path], sources)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn the system's errors into one that names `path`."""
    try:
        yield
    except OSError as cause:
        raise InputError(f"cannot write {path}: {cause.strerror or cause}.") from cause


def rename(old: Path, new: Path) -> None:
    """Rename a file, and sync its new folder so that a power cut does not undo it."""
    old.replace(new)
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(new.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def atomic(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """A path to write to. The file replaces `path` once it is whole, and is removed otherwise.

    It keeps the mode and owner of the file that it replaces, and a link stays a link. With
    `sync`, its content is on the disk by then, and so outlasts a power cut.
    """
    check_writable(path)
    target = real_path(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing_to(path):
            old = target.stat() if target.exists() else None
            if old is not None:
                # The old file may be private.
                partial.touch(0o600)
            yield partial
            with partial.open("r+b") as file:
                if old is not None:
                    _copy_permissions(old, partial)
                if sync:
                    os.fsync(file.fileno())
            rename(partial, target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    # Only root can give a file away, and some file systems have neither owners nor modes.
    for owner in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, *owner)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
