"""Arithmetic on sizes that may be known only at run time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType

Size: TypeAlias = int | Tensor

# How many elements a rule unfolds at a time. It keeps the work in the cache and memory bounded.
CHUNK = 2**20


def settled(size: Size) -> Size:
    """The size as an int if it is the same on every run, else as it is."""
    known = size.constant if isinstance(size, Tensor) else None
    return size if known is None else int(known.item())


def fixed(sizes: Iterable[Size]) -> list[int] | None:
    """The sizes, if all of them are the same on every run."""
    items = [settled(size) for size in sizes]
    known = [item for item in items if isinstance(item, int)]
    return known if len(known) == len(items) else None


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def at_least(size: Size, floor: int) -> Size:
    return max(size, floor) if isinstance(size, int) else size.op("Max", floor)


def half(size: Size) -> Size:
    """Half a size, rounded towards zero, as the runtime halves a padding that may be negative."""
    return int(size / 2) if isinstance(size, int) else size // 2


def scalar(b: Builder, size: Size, dtype: DataType = DataType.INT64) -> Tensor:
    return b.const(size, dtype) if isinstance(size, int) else size.cast(dtype)


def either(test: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """An If with one result, or just the chosen branch if `test` is known before the run."""
    if (known := test.constant) is not None:
        return then() if known.item() else otherwise()
    return test.b.branch(test, lambda: [then()], lambda: [otherwise()])[0]


def in_chunks(
    b: Builder,
    count: Size,
    step: Size,
    initial: Sequence[Tensor],
    body: Callable[..., Sequence[Tensor]],
) -> Sequence[Tensor]:
    """Fold `body(start, end, *carried)` over `range(0, count, step)`. `end` may pass `count`."""
    trips = settled((count + step - 1) // step)
    if fixed([trips]) == [1]:
        return body(0, count, *initial)
    return b.loop(trips, initial, lambda i, *carried: body(i * step, (i + 1) * step, *carried))
