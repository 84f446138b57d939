"""Shares NumPy's work on many arrays among the cores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# NumPy releases the GIL only while it computes, so small arrays would keep the threads waiting.
_LEAST_MEAN_BYTES, _MOST_THREADS = 2**17, 8


def map_in_threads(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    total_bytes: int,
    threads: int | None = None,
) -> list[_Result]:
    """`function` of each item, in threads if the arrays that it reads are large enough for that."""
    items, threads = list(items), threads or min(os.cpu_count() or 1, _MOST_THREADS)
    if min(threads, len(items)) < 2 or total_bytes < _LEAST_MEAN_BYTES * len(items):
        return list(map(function, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
