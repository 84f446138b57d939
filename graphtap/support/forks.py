"""Locks and native objects in a forked child, which has none of its parent's other threads."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_threaded: weakref.WeakSet[Any] = weakref.WeakSet()


class ForkSafeLock:
    """A lock that is free in a forked child, whichever thread of the parent held it."""

    def __init__(self) -> None:
        self.reset()
        _locks.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        if self._lock.locked():
            self._lock.release()


def never_free_in_children(owner: Any) -> None:
    """Keep an object alive in forked children, where its destructor would wait for its threads."""
    _threaded.add(owner)


def _after_fork() -> None:
    for lock in _locks:
        lock.reset()
    for owner in _threaded:
        # A reference from a module would be dropped when the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
