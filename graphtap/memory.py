"""How much memory is left, so that what cannot fit is refused and not killed half way."""

from __future__ import annotations

import contextlib
from pathlib import Path

from graphtap.errors import InputError, byte_size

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
