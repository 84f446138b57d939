"""Each tensor's statistics over a whole data set."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.statistics import tensors
from graphtap.analysis.statistics.tensors import Moments, Row
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.model import Model
from graphtap.plan import Plan
from graphtap.runs.batch import Batch


@dataclass
class _Tensor:
    row: Row
    value: Moments = field(default_factory=Moments)
    grad: Moments = field(default_factory=Moments)
    # A weight's gradient is the sum over all batches.
    summed: Any = None
    samples: int = 0
    shapes: set[tuple[int | None, ...]] = field(default_factory=set)
    # Whether each channel has been anything but zero, by the number of channels that were seen.
    alive: dict[int, Array] = field(default_factory=dict)

    def total(self) -> Row:
        sizes = zip(*self.shapes, strict=False)
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in sizes)
        row = replace(
            self.row,
            shape=(self.samples, *shape) if self.samples else shape,
            dtype=self.row.dtype.removeprefix("list of ") if self.samples else self.row.dtype,
            value=self.value.stats(),
            grad=self.grad.stats() or tensors.stats(self.summed),
        )
        if len(self.alive) != 1:
            return row
        (alive,) = self.alive.values()
        return replace(row, channels=len(alive), dead=tuple(np.flatnonzero(~alive).tolist()))


class Totals:
    """A callback. It leaves padding out, so its numbers do not depend on the batch size."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self._model, self._source, self._plan = model, model.source, plan
        self._tensors: dict[str, _Tensor] = {}
        self.loss: float | None = None
        self.needs = ["values", "grads", "loss", *["inputs"] * (self._source.axes.mask is not None)]

    def rows(self) -> list[Row]:
        return tensors.with_masks(self._model, [t.total() for t in self._tensors.values()])

    def on_batch(self, batch: Batch) -> None:
        if batch.objective_loss is not None:
            self.loss = (self.loss or 0) + float(batch.objective_loss.sum(dtype=np.float64))
        for row, whole in tensors.described(self._model, batch):
            name = row.tensor
            tensor = self._tensors.setdefault(name, _Tensor(row))
            samples = batch.by_sample("values", name)
            if samples is None:
                tensor.shapes.add(row.shape)
                tensor.value.add(whole)
            else:
                tensor.samples += len(samples)
                tensor.shapes.add(tensors.shape_of(samples)[1:])
                for part in self._unpadded(batch, name, samples):
                    tensor.value.add(part)
                    self._note_alive(tensor, part)
            if (samples := batch.by_sample("grads", name)) is not None:
                tensor.grad.add(self._unpadded(batch, name, samples))
            elif (grad := batch.grads.get(name)) is not None and row.kind == "weight":
                tensor.summed = grad.astype(float) + (0 if tensor.summed is None else tensor.summed)
            else:
                tensor.grad.add(grad)

    def _unpadded(self, batch: Batch, name: str, samples: Any) -> list[Any]:
        """The samples in parts, each with an axis of samples in front."""
        if isinstance(samples, list):
            parts = [x[None] if isinstance(x, np.ndarray) else x for x in samples]
        else:
            parts = [samples]
        axes, value = self._source.axes, self._value(name)
        if axes.mask is None or value is None or self._plan.reduce or not batch.inputs:
            return parts
        mask = batch.inputs.get(axes.mask.name or "")
        if not isinstance(mask, np.ndarray) or isinstance(samples, list) or mask.all():
            return parts
        masked = [axis for axis in axes.tokens(value) if axes.is_masked(value, axis)]
        moved = (self._moved(value, axis, samples) for axis in masked)
        tokens = [axis for axis in moved if axis and samples.shape[axis] == mask.shape[1]]
        if not tokens or len(mask) != len(samples):
            return parts
        parts = np.split(samples, len(samples))
        for axis in tokens:
            parts = [x.compress(real != 0, axis) for x, real in zip(parts, mask, strict=True)]
        return parts

    def _value(self, name: str) -> ir.Value | None:
        """None inside a branch or loop, where the graph's axes are not those of the result."""
        value = self._source.values.get(name)
        return value if value is not None and value.graph is self._source.standard.graph else None

    def _moved(self, value: ir.Value, axis: int, samples: Array) -> int | None:
        """Where an axis of the graph is, once the samples are in front."""
        rank = facts.rank_of(value) or samples.ndim
        if rank != samples.ndim:
            # The samples were merged with something else, which has stayed in its place.
            return axis + 1 if rank + 1 == samples.ndim else None
        axes = self._source.axes
        batch = axes.merged_batch(value) or 0 if (own := axes.batch(value)) is None else own
        return None if axis == batch else axis + (axis < batch)

    def _note_alive(self, tensor: _Tensor, part: Any) -> None:
        plan, value = self._plan, self._value(tensor.row.tensor)
        if value is None or not isinstance(part, np.ndarray) or plan.reduce == "first":
            return
        if plan.reduce == "stats":
            part = np.abs(part[..., 2]) + np.abs(part[..., 3])
        if tensor.row.kind != "data" or not facts.is_float(value) or part.ndim < 2:
            return
        axis: int | None = 1
        if part.ndim > 2:
            rank = facts.rank_of(value) or part.ndim
            usual = self._source.axes.channel_or_usual(value, rank)
            chosen = usual if plan.channel_axis is None else plan.channel_axis % rank
            axis = self._moved(value, chosen, part)
            # The axes of attention scores are all tokens or heads.
            if chosen in self._source.axes.tokens(value) and plan.channel_axis is None:
                return
        if axis is not None:
            alive = (part != 0).any(tuple(a for a in range(part.ndim) if a != axis))
            tensor.alive[len(alive)] = alive | tensor.alive.get(len(alive), False)


def dead_notes(rows: list[Row]) -> list[str]:
    """The tensor with the largest share of dead channels."""
    # A tensor of one channel is mostly a mask, and its share of zeros says as much.
    hit = [row for row in rows if row.dead and row.channels != 1]
    if not hit:
        return []
    worst = max(hit, key=lambda row: len(row.dead) / (row.channels or 1))
    return [
        f"Tensors with dead channels, which were zero for every sample: {len(hit)}. "
        f"{worst.tensor!r} has the most, {len(worst.dead)} of {worst.channels}. --json lists them."
    ]
