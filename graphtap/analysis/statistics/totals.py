"""The rows of `extract`'s table for a whole data set."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.statistics import tensors, unpadding
from graphtap.analysis.statistics.accumulator import Accumulator
from graphtap.analysis.statistics.tensors import Row
from graphtap.analysis.statistics.units import ChannelActivity
from graphtap.analysis.statistics.unpadding import Unpadded
from graphtap.errors import listing
from graphtap.graph import facts
from graphtap.plan import FUNCTION
from graphtap.runs.batch import Batch
from graphtap.tap import Tap


@dataclass
class _Total:
    """One tensor over the batches so far."""

    row: Row
    # A weight's gradient is the sum over all batches.
    summed_grad: Any = None
    shapes: set[tuple[int | None, ...]] = field(default_factory=set)

    def finished_row(self) -> Row:
        row, statistics = self.row, self.row.statistics
        sizes = zip(*self.shapes, strict=False)
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
        if self.summed_grad is not None:
            statistics = replace(statistics, grads=Accumulator())
            statistics.grads.add(self.summed_grad)
        if not statistics.samples:
            return replace(row, shape=shape, statistics=statistics)
        dtype = row.dtype.removeprefix("list of ")
        return replace(row, shape=(statistics.samples, *shape), dtype=dtype, statistics=statistics)


class Totals:
    """A callback that gathers each tensor's statistics, whatever the batch size."""

    def __init__(self, tap: Tap) -> None:
        self._tapped, self._plan = tensors.TapTensors(tap), tap.runner.plan
        self._source = self._tapped.source
        self._totals: dict[str, _Total] = {}
        self.loss: float | None = None
        masks = self._source.axes.padding.masks
        self.needs = ["values", "grads", "loss", *(["inputs"] if masks else [])]

    def rows(self) -> list[Row]:
        return self._tapped.finished([total.finished_row() for total in self._totals.values()])

    def notes(self) -> list[str]:
        """A note on the named results whose statistics depend on the size of a batch."""
        source, rows = self._source, {name: total.row for name, total in self._totals.items()}
        by_batch = [
            repr(name)
            for name, tensor in self._tapped.named.items()
            if name in rows and not rows[name].statistics.samples
            if source.values.get(tensor) in source.sample_dependent
        ]
        note = (
            f"Without an axis of samples, {listing(by_batch, 3)} has one value for each batch, so "
            "its statistics depend on the batch size."
        )
        return [note] if by_batch else []

    def on_batch(self, batch: Batch) -> None:
        if batch.objective_loss is not None:
            self.loss = (self.loss or 0) + float(batch.objective_loss.sum(dtype=np.float64))
        for row, whole in tensors.described(self._tapped, batch):
            name = row.tensor
            tensor, inputs = self._tapped.tensor(name), self._tapped.mask_inputs(name, batch.inputs)
            total = self._totals.setdefault(name, _Total(row))
            statistics = total.row.statistics
            if (samples := batch.by_sample("values", name)) is None:
                total.shapes.add(row.shape)
                statistics.values.add(whole)
            else:
                statistics.samples += len(samples)
                total.shapes.add(tensors.shape_of(samples)[1:])
                values = unpadding.of_batch(self._source, batch, ("values", name), tensor, inputs)
                statistics.add_values(values)
                self._add_channels(total.row, values)
            if batch.by_sample("grads", name) is not None:
                grads = unpadding.of_batch(self._source, batch, ("grads", name), tensor, inputs)
                statistics.grads.add(grads.parts)
            elif (grad := batch.grads.get(name)) is not None and row.kind == "weight":
                before = 0 if total.summed_grad is None else total.summed_grad
                total.summed_grad = grad.astype(float) + before
            else:
                statistics.grads.add(grad)

    def _add_channels(self, row: Row, values: Unpadded) -> None:
        """Record which channels are not zero. A reduced tensor has them on its second axis."""
        value = unpadding.top_level_value(self._source, self._tapped.tensor(row.tensor))
        reduction = self._tapped.reduction(row.tensor)
        if value is None or row.kind != "data" or not facts.is_float(value):
            return
        # An expression's axes need not be channels.
        if row.operator == tensors.COMPUTED:
            return
        # One position does not show that a channel is dead, and a function may give anything.
        if reduction in ("first", "last", FUNCTION):
            return
        for part in (part for part in values.parts if isinstance(part, np.ndarray)):
            # Of the `stats` reduction, the minimum and maximum say whether all was zero.
            x = np.abs(part[..., 2:4]).sum(-1) if reduction == "stats" else part
            axis = self._channel_axis(value, values, x.ndim) if x.ndim > 2 else 1
            if axis is not None and axis < x.ndim:
                row.statistics.channels = row.statistics.channels or ChannelActivity()
                row.statistics.channels.add(x, axis)

    def _channel_axis(self, value: ir.Value, values: Unpadded, ndim: int) -> int | None:
        rank, axes = facts.rank_of(value) or ndim, self._source.axes
        if ndim not in (rank, rank + 1):
            return None
        if self._plan.channel_axis is not None:
            return values.axis(self._plan.channel_axis % rank)
        usual = axes.channel_or_usual(value, rank)
        # The axes of attention scores are all tokens or heads.
        return None if usual in axes.padding.token_axes(value) else values.axis(usual)


def dead_notes(rows: list[Row]) -> list[str]:
    """A note on the tensor with the largest share of dead channels, if any has some."""
    # A tensor of one channel is mostly a mask, and its share of zeros says as much.
    hit = [row for row in rows if row.dead and row.channels != 1]
    if not hit:
        return []
    worst = max(hit, key=lambda row: len(row.dead) / (row.channels or 1))
    return [
        f"Tensors with dead channels, which were zero for every sample: {len(hit)}. "
        f"{worst.tensor!r} has the most, {len(worst.dead)} of {worst.channels}. --json lists them."
    ]
