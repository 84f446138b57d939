"""A few numbers for each tensor of a result, and what stands out among them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphtap.analysis.structure import attention
from graphtap.errors import listing
from graphtap.graph.facts import Array
from graphtap.graph.kinds import kinds
from graphtap.model import Model
from graphtap.results import Result
from graphtap.support.memory import release

# Bounds on a gradient's largest element. The objective's own is about 1.
VANISHING, EXPLODING = 1e-7, 1e5
# As float64, this many numbers stay in the processor's cache.
_CHUNK = 2**16


@dataclass(frozen=True)
class Stats:
    mean: float
    std: float
    min: float
    max: float
    zeros: float

    @property
    def peak(self) -> float:
        return max(abs(self.min), abs(self.max))

    @property
    def fault(self) -> str | None:
        return "NaN" if np.isnan(self.min) else "infinity" if np.isinf(self.peak) else None


@dataclass(frozen=True)
class Row:
    """`shape` is that of the array, or the length of a list followed by what its items share."""

    layer: str
    tensor: str
    operator: str
    shape: tuple[int | None, ...]
    dtype: str
    kind: str
    value: Stats | None = None
    grad: Stats | None = None
    # Over a data set: how many channels there are, and which of them were always zero.
    channels: int | None = None
    dead: tuple[int, ...] = ()
    # An attention's mask is multiplied by the lowest float, so its gradient means nothing.
    is_mask: bool = False


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, dict):
        yield np.array(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)
    elif value is not None:
        yield np.asarray(value)


class Moments:
    """Statistics of all the numbers that were added, in constant memory."""

    def __init__(self) -> None:
        self._count, self._zeros = 0, 0
        self._mean, self._squares, self._low, self._high = 0.0, 0.0, np.inf, -np.inf

    def add(self, value: Any) -> None:
        flat = (array.ravel("K") for array in arrays_in(value) if array.dtype.kind not in "OUS")
        with np.errstate(all="ignore"):
            for array in flat:
                for start in range(0, array.size, _CHUNK):
                    self._add(array[start : start + _CHUNK])
                release(array)

    def _add(self, chunk: Array) -> None:
        x = (np.abs(chunk) if chunk.dtype.kind == "c" else chunk).astype(np.float64)
        narrow = chunk if chunk.dtype == np.float32 else x
        low, high = np.float64(narrow.min()), np.float64(narrow.max())
        self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
        if not (low > 0 or high < 0):
            self._zeros += int(np.count_nonzero(narrow == 0))
        own, share = x.sum() / x.size, x.size / (self._count + x.size)
        # `dot` would wake the threads of BLAS, which then spin.
        raw = np.einsum("i,i", x, x)
        squares = raw - own * own * x.size
        if not squares > raw * 1e-4:
            # The spread is small beside the mean, so the subtraction lost digits.
            x -= own
            squares = np.einsum("i,i", x, x)
        self._squares += squares
        if self._count:
            self._squares += (own - self._mean) ** 2 * self._count * share
        self._mean = self._mean * (1 - share) + own * share
        self._count += x.size

    def stats(self) -> Stats | None:
        if not self._count:
            return None
        numbers = self._mean, np.sqrt(self._squares / self._count), self._low, self._high
        mean, std, low, high = map(float, numbers)
        return Stats(mean, std, low, high, self._zeros / self._count)


def stats(value: Any) -> Stats | None:
    """Over every number in an array, list or map. None if there is none."""
    moments = Moments()
    moments.add(value)
    return moments.stats()


def shape_of(value: Any) -> tuple[int | None, ...]:
    if isinstance(value, dict):
        return (len(value),)
    if not isinstance(value, list):
        return tuple(np.shape(value)) if value is not None else ()
    shapes = [shape_of(item) for item in value if item is not None]
    sizes = zip(*shapes, strict=False)
    return (len(value), *(axis[0] if len(set(axis)) == 1 else None for axis in sizes))


def _dtype(value: Any) -> str:
    if isinstance(value, list):
        first = next((item for item in value if item is not None), None)
        return "list" if first is None else f"list of {_dtype(first)}"
    if isinstance(value, np.ndarray):
        return "string" if value.dtype == object else value.dtype.name
    return "map" if isinstance(value, dict) else "none"


def rows(model: Model, result: Result) -> list[Row]:
    """One for each value and each weight with a gradient, in forward order."""
    found = [
        replace(row, value=stats(value), grad=stats(result.grads.get(row.tensor)))
        for row, value in described(model, result)
    ]
    return with_masks(model, found)


def with_masks(model: Model, every: list[Row]) -> list[Row]:
    """The rows with `is_mask` set, if that could spare a warning."""
    if not any(map(gradient_trouble, every)):
        return every
    kind = kinds(model.source.standard.graph)
    scored = attention.masked(attention.attentions(model.source, kind), kind)
    return [replace(row, is_mask=not scored.get(row.tensor, True)) for row in every]


def described(model: Model, result: Result) -> list[tuple[Row, Any]]:
    """The same rows without their statistics, each with its value."""
    outline = model.source.outline
    weights = {p.name: p for p in outline.parameters.values() if p.name in result.grads}
    # Each weight goes before the first tensor with a gradient that follows it.
    before: dict[str | None, list[str]] = {None: []}
    for name in result.grads:
        if name in result.values:
            before[name], before[None] = before[None], []
        else:
            before[None].append(name)
    names = [n for name in result.values for n in (*before.get(name, ()), name)] + before[None]
    found = []
    for name in names:
        info = outline.describe(outline.values[name][0])
        value = result.values[name] if name in result.values else weights[name].numpy()
        is_input = outline.values[name][0].is_graph_input()
        row = Row(
            (weights[name].layer or info.layer) if name in weights else info.layer,
            name,
            "weight" if name in weights else info.op or ("input" if is_input else "weight"),
            shape_of(value),
            _dtype(value),
            "weight" if name in weights else info.kind,
        )
        found.append((row, value))
    return found


def unfolded(every: list[Row], keep: Collection[str]) -> list[Row]:
    """Without constants and shape arithmetic, but for those in `keep`, or if that is all."""
    return [row for row in every if row.kind in ("data", "weight") or row.tensor in keep] or every


def first_fault(every: list[Row]) -> Row | None:
    """The first tensor with a NaN or an infinity. Constants, such as masks, come last."""
    faulty = [row for row in every if row.value is not None and row.value.fault]
    return min(faulty, key=lambda row: row.kind != "data", default=None)


def gradient_trouble(row: Row) -> str | None:
    if row.grad is None or row.is_mask or row.kind not in ("data", "weight"):
        return None
    if row.grad.fault:
        return "non-finite"
    if row.grad.peak > EXPLODING:
        return "exploding"
    return "vanishing" if 0 < row.grad.peak < VANISHING else None


def warnings(every: list[Row]) -> list[str]:
    found = []
    if (row := first_fault(every)) is not None and row.value is not None:
        found.append(
            f"The first tensor with a NaN or infinity is {row.tensor!r} ({row.operator} in "
            f"{row.layer}): it holds {row.value.fault}."
        )
        # An infinity is often just an attention mask.
        nan = next((r for r in every if r.value is not None and r.value.fault == "NaN"), row)
        if nan is not row:
            found.append(f"The first NaN is in {nan.tensor!r} ({nan.operator} in {nan.layer}).")
    for trouble in ("non-finite", "exploding", "vanishing"):
        hit = [row for row in reversed(every) if gradient_trouble(row) == trouble]
        if hit:
            where = listing((repr(row.tensor) for row in hit), 3)
            found.append(f"The gradient is {trouble} at {where}, going back from the objective.")
    return found
