"""Runs work ahead of its use, and returns the results in order."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
_MOST_THREADS = 8


class Future(Protocol[R_co]):
    def result(self) -> R_co: ...

    def cancel(self) -> Any: ...


def ahead(
    items: Iterable[T], submit: Callable[[T], Future[R]], depth: Callable[[], int], step: int = 1
) -> Generator[R, None, None]:
    """The result of each item, in order. An error is raised at the place of its item.

    At least `depth()` more items are under way, and `step` of them are started at a time.
    """
    pending: deque[Future[R]] = deque()
    remaining, failure = iter(items), None
    try:
        while True:
            least = depth()
            wanted = least + step if len(pending) <= least else 0
            while failure is None and len(pending) < wanted:
                try:
                    pending.append(submit(next(remaining)))
                except Exception as error:
                    failure = error
            if not pending:
                break
            yield pending.popleft().result()
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure
    finally:
        for future in pending:
            future.cancel()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, with a few calls running ahead."""
    threads = min(max(cores(), 2), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "graphtap") as pool:
        # The model waits for its slowest thread, so it is cheaper to disturb all cores at once.
        yield from ahead(
            items, lambda item: pool.submit(function, item), lambda: threads - 1, threads
        )


def in_pairs(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, with two calls running at a time."""
    with ThreadPoolExecutor(2, "graphtap") as pool:
        yield from ahead(items, lambda item: pool.submit(function, item), lambda: 2)
