"""The images or audio in a folder, and paths as other systems write them."""

from __future__ import annotations

import contextlib
import functools
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from graphtap.errors import InputError
from graphtap.inputs.audio import AUDIO_SUFFIXES, is_audio_file
from graphtap.inputs.image_files import IMAGE_SUFFIXES

_JUNK = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


def is_sample_file(name: str) -> bool:
    return name.lower().endswith((*IMAGE_SUFFIXES, ".npy", *AUDIO_SUFFIXES))


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        with os.scandir(folder) as listed:
            entries = sorted((entry.name, entry.is_dir()) for entry in listed)
    except OSError as cause:
        raise InputError(f"{folder} cannot be read: {cause.strerror}.") from cause
    for name, is_folder in entries:
        if name.startswith(".") or name.lower() in _JUNK:
            continue
        if is_folder:
            inner = _walk(os.path.join(folder, name), above | {real})
            yield from (os.path.join(name, path) for path in inner)
        else:
            yield name


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The samples under a folder and the other visible files, as sorted relative paths."""
    every = list(_walk(str(folder), frozenset()))
    for suffixes in (IMAGE_SUFFIXES, (".npy",), AUDIO_SUFFIXES):
        found = [name for name in every if name.lower().endswith(suffixes)]
        # A folder of recordings may also hold a cover or a plot.
        if found and len(found) >= sum(map(is_audio_file, every)):
            return found, [name for name in every if not name.lower().endswith(suffixes)]
    known = " ".join((*IMAGE_SUFFIXES[:-2], *AUDIO_SUFFIXES))
    raise InputError(f"{folder} holds no images or audio. These count: {known}.")


def has_samples(folder: Path) -> bool:
    return any(map(is_sample_file, _walk(str(folder), frozenset())))


def folded(name: str) -> str:
    """A file name without differences of letter case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Finds the files that a manifest in `base` names."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._names = functools.lru_cache(4096)(_names)

    def __call__(self, written: str) -> str:
        """The file's path. If there is none, where it was expected."""
        path = Path(written.replace("\\", "/"))
        # Manifests also give paths from the folder that the program runs in.
        for exact in (self._base / written, self._base / path, path):
            if os.path.exists(exact):
                return str(exact)
        beside, here = (self._in_any_case(base, path) for base in (self._base, Path()))
        return here if os.path.exists(here) and not os.path.exists(beside) else beside

    def _in_any_case(self, base: Path, path: Path) -> str:
        found = Path(path.anchor) if path.anchor else base
        for part in path.parts[bool(path.anchor) :]:
            alike = self._names(found).get(folded(part), [])
            found /= alike[0] if len(alike) == 1 else part
        return str(found)


def _names(folder: Path) -> dict[str, list[str]]:
    """A folder's entries by folded name.

    Windows and macOS ignore letter case, and macOS stores accents apart from their letters.
    """
    found: dict[str, list[str]] = {}
    # Opening the sample says what is wrong with its folder.
    with contextlib.suppress(OSError, ValueError):
        for name in os.listdir(folder):
            found.setdefault(folded(name), []).append(name)
    return found
