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
# glibc maps each block of over 32 MiB anew.
LARGEST_REUSED = 31 * 2**20
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available() -> int:
    """The bytes that this process can still use, under its cgroups' and its own limits."""
    import psutil

    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available + psutil.swap_memory().free]
    room += [limit - max(taken, used.rss) for limit, taken in _cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            room.append(limit - used.vms)
    return max(min(room), 0)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The memory limit and use of this process's cgroup and of each above it, in v1 and v2.

    Slurm and systemd set the limit on a group above the process's own. The use is that of all
    the group's processes, without the file cache, which the system frees when it must.
    """
    groups: dict[str, str] = {}
    for line in _system_file(_OWN_CGROUPS).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    versions = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
    for controller, limit_file, counter in versions:
        own = Path(groups.get(controller, ""))
        for folder in (_CGROUPS / controller / group for group in (own, *own.parents)):
            if (limit := _system_file(folder / limit_file).strip()).isdecimal():
                use = re.search(rf"(?m)^{counter} ([0-9]+)", _system_file(folder / "memory.stat"))
                yield int(limit), int(use[1]) if use else 0


def _system_file(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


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


def reuse_large_blocks() -> None:
    """Have glibc reuse freed blocks of up to `LARGEST_REUSED` bytes.

    Until it has seen one so large, it returns each to the system, and every page faults again.
    """
    np.empty(LARGEST_REUSED, np.uint8)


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
