"""The rows of `extract`'s table for one run, and the warnings below it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphtap.analysis.statistics import unpadding
from graphtap.analysis.statistics.accumulator import Stats
from graphtap.analysis.statistics.checks import CHECKS, TensorStatistics
from graphtap.errors import listing
from graphtap.formats.source import Source
from graphtap.graph import attention
from graphtap.graph.facts import Array
from graphtap.graph.kinds import kinds
from graphtap.graph.layers.selection import wildcard
from graphtap.inputs.caches import cache_tensors
from graphtap.results import Result
from graphtap.tap import Tap

# The operator of a tensor that an expression computes.
COMPUTED = "expression"
# A named result with at most this many elements is shown whole.
MOST_SHOWN = 8
_VALUE_CHECKS = ("NaN", "infinity")
_GRADIENT_CHECKS = [name for name, check in CHECKS.items() if check.backward]


@dataclass(frozen=True)
class Row:
    """One tensor in `extract`'s table.

    `shape` is that of the array, or the length of a list followed by what its items share.
    """

    layer: str
    tensor: str
    operator: str
    shape: tuple[int | None, ...]
    dtype: str
    kind: str
    statistics: TensorStatistics = field(default_factory=TensorStatistics)
    # An attention's mask is multiplied by the lowest float, so its gradient means nothing.
    is_mask: bool = False
    # Whether all that is not finite in it is the -inf with which an attention mask hides scores.
    is_masked: bool = False
    # Notes on padding that the statistics of this table count. Every row has the same ones.
    padding_notes: tuple[str, ...] = ()
    # The value of a small result that has a name of its own.
    array: Array | None = field(default=None, compare=False)

    @property
    def value(self) -> Stats | None:
        return self.statistics.values.stats

    @property
    def grad(self) -> Stats | None:
        return self.statistics.grads.stats

    @property
    def channels(self) -> int | None:
        """The number of channels, if their activity was gathered, as over a data set."""
        return None if self.statistics.channels is None else self.statistics.channels.count

    @property
    def dead(self) -> tuple[int, ...]:
        """The channels that were zero for every sample."""
        return () if self.statistics.channels is None else self.statistics.channels.dead

    @property
    def place(self) -> str:
        """The operator and its layer, in words."""
        return f"{self.operator} in {self.layer}" if self.layer else self.operator

    def failed(self, checks: Iterable[str]) -> str | None:
        """The first of these keys of `CHECKS` that the tensor fails."""
        return next((name for name in checks if CHECKS[name].find(self.statistics)), None)


@dataclass(frozen=True)
class _Summary:
    """What a row needs of an array that was not kept."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    statistics: TensorStatistics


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
    if isinstance(value, np.ndarray | _Summary):
        return "string" if value.dtype == object else value.dtype.name
    return "map" if isinstance(value, dict) else "none"


class TapTensors:
    """The tensor and the reduction behind each name in a tap's results."""

    def __init__(self, tap: Tap) -> None:
        plan = tap.runner.plan
        # It has the tap's expressions too.
        self.source = tap.runner.source
        self.named = dict(plan.names)
        self._reductions = {shown: plan.reduction_of(t) for t, shown in tap.runner.names.values}

    def tensor(self, name: str) -> str:
        return self.named.get(name, name)

    def reduction(self, name: str) -> str | None:
        return self._reductions.get(name)

    def mask_inputs(self, name: str, inputs: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """The inputs that mark a tensor's padding. None if a reduction has taken it out already."""
        return None if self.reduction(name) else inputs

    def finished(self, every: list[Row], unpadded: bool = True) -> list[Row]:
        """The rows with `is_mask` set, and with `padding_notes` if padding was to be left out."""
        if unpadded and not (self._reductions and all(self._reductions.values())):
            every = with_padding_notes(self.source, every)
        return with_masks(self.source, every)


def rows(tap: Tap, result: Result, inputs: Mapping[str, Any] | None = None) -> list[Row]:
    """A row for each value of a tap's result, and each weight with a gradient, in forward order.

    With the run's `inputs`, which hold its masks, padding is left out.
    """
    tapped, found = TapTensors(tap), []
    for row, value in described(tapped, result):
        name, source = row.tensor, tapped.source
        tensor, masks = tapped.tensor(name), tapped.mask_inputs(name, inputs)
        grads = _statistics(source, tensor, result.grads.get(name), masks).values
        row = replace(
            row, statistics=replace(_statistics(source, tensor, value, masks), grads=grads)
        )
        is_small = isinstance(value, np.ndarray) and 0 < value.size <= MOST_SHOWN
        found.append(replace(row, array=value) if is_small and name in tapped.named else row)
    return tapped.finished(found, unpadded=bool(inputs))


def _statistics(
    source: Source, tensor: str, value: Any, inputs: Mapping[str, Any] | None
) -> TensorStatistics:
    if isinstance(value, _Summary):
        return value.statistics
    statistics = TensorStatistics()
    statistics.add_values(unpadding.of_run(source, tensor, value, inputs))
    return statistics


def run_for_rows(tap: Tap, inputs: Mapping[str, Any], labels: Any = None) -> Result:
    """A result that serves only for `rows`, since its large arrays may have been freed.

    They are if the model's runtime `summarises`.
    """

    def summarise(tensor: str, array: Array) -> Any:
        if not isinstance(array, np.ndarray) or array.size <= MOST_SHOWN:
            return array
        return _Summary(array.shape, array.dtype, _statistics(source, tensor, array, inputs))

    source = tap.runner.source
    # Threads would each work this out.
    source.axes.padding  # noqa: B018
    return tap.runner.run(inputs, labels, summarise=summarise)


def with_padding_notes(source: Source, every: list[Row]) -> list[Row]:
    """The rows with `padding_notes` set."""
    kept = [row.tensor for row in every if row.statistics.keeps_padding and row.kind == "data"]
    notes = tuple(unpadding.kept_padding_notes(source, kept))
    return [replace(row, padding_notes=notes) for row in every] if notes else every


def with_masks(source: Source, every: list[Row]) -> list[Row]:
    """The rows with `is_mask` and `is_masked` set, if that could spare a warning."""
    if not any(gradient_trouble(row) or _only_minus_infinity(row) for row in every):
        return every
    kind = kinds(source.standard.graph)
    scored = attention.masked(attention.attended_values(source.standard.graph, kind), kind)
    return [
        replace(
            row,
            is_mask=not scored.get(row.tensor, True),
            is_masked=row.tensor in scored and _only_minus_infinity(row),
        )
        for row in every
    ]


def _only_minus_infinity(row: Row) -> bool:
    return row.value is not None and row.value.min == -np.inf and row.value.max < np.inf


def described(tapped: TapTensors, result: Result) -> list[tuple[Row, Any]]:
    """The rows of a result with empty statistics, each with its value."""
    outline = tapped.source.outline
    with_grads = set(map(tapped.tensor, result.grads))
    weights = {p.name: p for p in outline.parameters.values() if p.name in with_grads}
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
        tensor = tapped.tensor(name)
        value = result.values[name] if name in result.values else weights[name].numpy()
        if tensor not in outline.values:
            groups = (g for g, own in tapped.source.selectors.items() if tensor in own)
            layer, operator, kind = "", next(groups, COMPUTED), "data"
        else:
            own = outline.values[tensor][0]
            info = outline.describe(own)
            if tensor in weights:
                layer, operator, kind = weights[tensor].layer or info.layer, "weight", "weight"
            else:
                layer, kind = info.layer, info.kind
                operator = info.op or ("input" if own.is_graph_input() else "weight")
        found.append((Row(layer, name, operator, shape_of(value), _dtype(value), kind), value))
    return found


def unfolded(every: list[Row], keep: Collection[str]) -> list[Row]:
    """The rows without constants and shape arithmetic, unless in `keep` or if no others exist."""
    return [row for row in every if row.kind in ("data", "weight") or row.tensor in keep] or every


def unnamed_caches(source: Source, every: list[Row], patterns: Collection[str]) -> set[str]:
    """The caches among the rows, unless no others exist, or a pattern asks for them by name."""
    caches = cache_tensors(source)
    tests = [wildcard(pattern) for pattern in patterns if pattern.strip("*")]
    found = {row.tensor for row in every if row.tensor in caches}
    found = {name for name in found if not any(test(name) for test in tests)}
    return found if len(found) < len(every) else set()


def first_fault(every: list[Row]) -> Row | None:
    """The first tensor with a NaN or an infinity. Attention masks and constants come last."""
    faulty = [row for row in every if row.failed(_VALUE_CHECKS)]
    return min(faulty, key=lambda row: (row.kind != "data", row.is_masked), default=None)


def only_masks_are_infinite(every: list[Row]) -> bool:
    return (row := first_fault(every)) is not None and row.is_masked


def gradient_trouble(row: Row) -> str | None:
    """The name of the gradient check that a row fails, if there is one."""
    if row.is_mask or row.kind not in ("data", "weight"):
        return None
    return row.failed(_GRADIENT_CHECKS)


def warnings(every: list[Row]) -> list[str]:
    """Sentences that say where NaN, infinity and bad gradients start, and where padding counts."""
    found = list(every[0].padding_notes) if every else []
    if (row := first_fault(every)) is not None and row.is_masked:
        found.append(
            "Every infinity is a -inf in attention scores, or in their mask or bias, which is "
            f"usual. The first is in {row.tensor!r} ({row.place})."
        )
    elif row is not None:
        found.append(
            f"The first tensor with a NaN or infinity is {row.tensor!r} ({row.place}): "
            f"it holds {row.failed(_VALUE_CHECKS)}."
        )
        # An infinity is often just an attention mask.
        nan = next((other for other in every if other.failed(["NaN"])), row)
        if nan is not row:
            found.append(f"The first NaN is in {nan.tensor!r} ({nan.place}).")
    for trouble in _GRADIENT_CHECKS:
        hit = [row for row in reversed(every) if gradient_trouble(row) == trouble]
        if hit:
            where = listing((repr(row.tensor) for row in hit), 3)
            found.append(f"The gradient is {trouble} at {where}, going back from the objective.")
    return found
