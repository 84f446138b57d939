"""How much memory is left, and a place on disk for what would not fit in it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import GraphtapError, InputError, byte_size

# Less than this is not worth the system calls.
_TRIVIAL = 64 * 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available() -> int:
    """The bytes that this process can still use, under its container's and its own limits."""
    import psutil

    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            room.append(int(Path(path).read_text()) - used.rss)
    if hasattr(psutil, "RLIMIT_AS"):
        limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            room.append(limit - used.vms)
    return max(min(room), 0)


def check_fits(size: int, what: str, hint: str = "") -> None:
    if size > _TRIVIAL and size > (room := available()):
        raise InputError(
            f"{what} needs about {byte_size(min(size, 10**30))} of memory, and "
            f"{byte_size(room)} is available. {hint}".strip()
        )


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Pause the garbage collector, which would walk a growing graph again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep the optimiser's copies of weights."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def as_bytes(size: Any) -> int:
    """A number of bytes, or text such as `500MB` or `1.5GiB`."""
    text = f"{size:.0f}" if isinstance(size, Real) else str(size)
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    if match is None or float(match[1]) * unit < 1:
        raise InputError(f"{size!r:.80} is not an amount of memory, such as 500MB or 2GB.")
    return int(float(match[1]) * unit)


@dataclass(eq=False)
class _Slot:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _SpillMap(mmap.mmap):
    pass


class SpillFile:
    """A temporary file for arrays: `put` writes them, and `get` returns them memory-mapped.

    The file has no name, and goes when the last of those arrays does.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._mapped: _SpillMap | None = None
        # An array that stands in two places is kept once, and comes back as one.
        self._slots: dict[int, tuple[weakref.ref[Any], _Slot]] = {}
        self._arrays: dict[_Slot, Any] = {}

    def put(self, item: Any) -> Any:
        """Write the large arrays in a value, and return the value with a slot in place of each."""
        if isinstance(item, Mapping | list):
            return _each(self.put, item)
        if not isinstance(item, np.ndarray) or item.dtype.hasobject or item.nbytes < mmap.PAGESIZE:
            return item
        known = self._slots.get(id(item))
        if known is None or known[0]() is not item:
            try:
                self._file.write(bytes(-self._file.tell() % 64))
                known = weakref.ref(item), _Slot(self._file.tell(), item.shape, item.dtype)
                self._file.write(item.reshape(-1).view(np.uint8).data)
                self._file.flush()
            except OSError as cause:
                raise GraphtapError(
                    f"cannot keep tensors in {tempfile.gettempdir()}: {cause.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from cause
            self._slots[id(item)] = known
        return known[1]

    def get(self, item: Any) -> Any:
        """Map what `put` returned back to arrays. Call it after the last `put`."""
        if isinstance(item, Mapping | list):
            return _each(self.get, item)
        if not isinstance(item, _Slot):
            return item
        if self._mapped is None:
            with self._file:
                self._mapped = _SpillMap(self._file.fileno(), 0)
        if item not in self._arrays:
            self._arrays[item] = np.ndarray(item.shape, item.dtype, self._mapped, item.offset)
        return self._arrays[item]


def _each(function: Callable[[Any], Any], items: Mapping[Any, Any] | list[Any]) -> Any:
    if isinstance(items, list):
        return [function(item) for item in items]
    return {key: function(item) for key, item in items.items()}


def release(array: Any) -> None:
    """Drop the pages of an array that is mapped from a spill file, once it has been read."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, _SpillMap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
