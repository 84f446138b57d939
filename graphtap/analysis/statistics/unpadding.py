"""Takes the padding out of a tensor, so that its statistics do not depend on the batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.errors import listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs.sample_axis import SampleLayout, traced_layout
from graphtap.runs.batch import Batch, Key

_Inputs = Mapping[str, Any] | None


@dataclass(frozen=True)
class Unpadded:
    """The real positions of one tensor in one batch, in `parts`.

    The parts have the tensor's own axes, or the samples first if there is a `layout`.
    """

    parts: list[Any]
    layout: SampleLayout | None = None
    # NaN at padding can still reach real positions, so it is counted.
    padding_nans: int = 0
    # Whether padding had to stay, because no mask fits or the samples cannot be told apart.
    keeps_padding: bool = False

    def axis(self, own: int) -> int | None:
        """Where the parts have an axis of the tensor. None for that of the samples."""
        return own if self.layout is None else self.layout.axis_after_split(own)


def kept_padding_notes(source: Source, names: Collection[str]) -> list[str]:
    """Notes on the padding that statistics count. `names` are the tensors that kept theirs."""
    notes = []
    if names:
        notes.append(
            "Padding is counted in tensors that no mask fits, or whose samples cannot be told "
            f"apart: {listing(names, 3)}."
        )
    if doubtful := source.axes.padding.doubtful:
        notes.append(
            f"The graph does not show whether or how {listing(doubtful, 3)} marks padding, so any "
            "such padding is counted."
        )
    return notes


def top_level_value(source: Source, name: str) -> ir.Value | None:
    """A tensor of the graph. None inside a branch or loop, where a result has other axes."""
    value = source.values.get(name)
    return value if value is not None and value.graph is source.standard.graph else None


def of_run(source: Source, name: str, array: Any, inputs: _Inputs) -> Unpadded:
    """The value or gradient `array` that one run on `inputs` gave, without padding."""
    if not isinstance(array, np.ndarray):
        return Unpadded([array])
    masks, keeps = _masks(source, name, inputs, dict(enumerate(array.shape)))
    if not masks:
        return Unpadded([array], keeps_padding=keeps)
    if all((real == real[0]).all() for real in masks.values()):
        # Every sample has the same padding, so it does not matter where the samples are.
        return _without_padding(Unpadded([array], keeps_padding=keeps), masks)
    layout, count = traced_layout(source, name, array), len(next(iter(masks.values())))
    if layout is None or (samples := layout.split(array, count)) is None:
        # A tensor that all samples share, such as position embeddings, has no padding of its own.
        has_samples = source.axes.merged_batch(source.values[name]) is not None
        return Unpadded([array], keeps_padding=has_samples)
    return _without_padding(Unpadded(np.split(samples, count), layout, keeps_padding=keeps), masks)


def of_batch(source: Source, batch: Batch, key: Key, name: str, inputs: _Inputs) -> Unpadded:
    """A tensor of a data set's batch, which has an entry for each sample, without padding.

    The batch holds it under `key`, and `name` is its name in the graph.
    """
    samples = batch.by_sample(*key)
    if isinstance(samples, list):
        parts = [x[None] if isinstance(x, np.ndarray) else x for x in samples]
    else:
        parts = [samples]
    ndim = next((part.ndim for part in parts if isinstance(part, np.ndarray)), 0)
    whole = Unpadded(parts, _layout(source, batch, key, name, ndim))
    if not isinstance(samples, np.ndarray):
        return whole
    places = {own: whole.axis(own) for own in range(ndim)}
    sizes = {own: samples.shape[a] for own, a in places.items() if a is not None and a < ndim}
    masks, keeps = _masks(source, name, inputs, sizes)
    if not masks or any(len(real) != len(samples) for real in masks.values()):
        return replace(whole, keeps_padding=keeps or bool(masks))
    parts = np.split(samples, len(samples))
    return _without_padding(replace(whole, parts=parts, keeps_padding=keeps), masks)


def _layout(source: Source, batch: Batch, key: Key, name: str, ndim: int) -> SampleLayout:
    """The layout that `Batch.by_sample` has undone, for parts with `ndim` axes."""
    measured = batch.layouts.get(key) or SampleLayout()
    if (value := top_level_value(source, name)) is None:
        return measured
    if ndim - 1 == facts.rank_of(value):
        # The samples were merged with something else, which has stayed in its place.
        return replace(measured, merged=measured.merged or "outer")
    # Samples that ran alone were joined on the first axis, so `measured` may not be the graph's.
    axis = source.axes.batch(value)
    return measured if axis is None else SampleLayout(axis)


def _masks(
    source: Source, name: str, inputs: _Inputs, sizes: Mapping[int, int]
) -> tuple[dict[int, Array], bool]:
    """The real tokens of each axis that has padding, and whether another axis may have some too."""
    if not inputs or (value := top_level_value(source, name)) is None:
        return {}, False
    padding = source.axes.padding
    arrays = {key: array for key, array in inputs.items() if isinstance(array, np.ndarray)}
    masks = padding.real_tokens(value, arrays, sizes)
    keeps = any(axis not in masks for axis in padding.token_axes(value))
    keeps = keeps and not padding.is_shared(value) and padding.may_be_padded(arrays)
    return {axis: real for axis, real in masks.items() if not real.all()}, keeps


def _without_padding(tensor: Unpadded, masks: Mapping[int, Array]) -> Unpadded:
    """Each part, without what its row of each mask marks as padding."""
    parts = tensor.parts
    for own, mask in masks.items():
        axis = tensor.axis(own)
        if axis is not None and parts[0].shape[axis : axis + 1] == mask.shape[1:]:
            parts = [part.compress(real, axis) for part, real in zip(parts, mask, strict=False)]
        else:
            tensor = replace(tensor, keeps_padding=True)
    nans = _nans(tensor.parts)
    return replace(tensor, parts=parts, padding_nans=nans and nans - _nans(parts))


def _nans(parts: list[Array]) -> int:
    return sum(int(np.isnan(part).sum()) for part in parts if part.dtype.kind == "f")
