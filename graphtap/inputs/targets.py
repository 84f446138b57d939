"""Checks the labels, cotangents and patches of a call against the tensors that they are for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array, DataType
from graphtap.graph.scores import class_axis, label_axis
from graphtap.graph.shapes.solver import symbol_name
from graphtap.inputs.feeds import BatchSplit, Inputs, as_array, cast, fits, run_shape
from graphtap.inputs.sample_axis import split_layout
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError, Objective, ZeroChannels

_Shape = list[int | None] | None


def shape_over_samples(source: Source, name: str, inputs: Inputs) -> _Shape:
    """The shape of a tensor over all the samples that were given."""
    value = source.values[name]
    shape = run_shape(value, inputs)
    if shape and inputs.split and (layout := split_layout(source, value, inputs.split.size)):
        size = shape[layout.axis]
        shape[layout.axis] = size and size // inputs.split.size * inputs.split.samples
    return shape


def count_samples(
    source: Source, inputs: Inputs, arrays: Iterable[tuple[str, Any]], any_batch: bool
) -> None:
    """Record in `inputs` the number of samples, if none of its own arrays showed it.

    A patch can replace all that an input feeds, which leaves that input unread. `arrays` are such
    inputs and then the patches, by tensor name; the first with an axis of samples decides.
    """
    read = (source.values[name] for name in inputs.arrays)
    if any(source.axes.batch(value) is not None for value in read):
        return
    for name, given in arrays:
        value = source.values[name]
        axis, shape = source.axes.batch(value), facts.shape_of(value) or ()
        if axis is None or given is None or value not in source.sample_dependent:
            continue
        sizes = as_array(given, repr(name)).shape
        if len(sizes) != len(shape) or (sizes[axis] == 1 and not value.is_graph_input()):
            continue
        if isinstance(size := shape[axis], int):
            if sizes[axis] not in (size, 0) and (any_batch or size == 1):
                inputs.split = BatchSplit(sizes[axis], size)
        elif (symbol := symbol_name(size)) is not None:
            inputs.sizes.setdefault(symbol, sizes[axis])
        return


def label_sample_axis(source: Source, objective: Objective | None, labels: Array) -> int:
    """The axis of samples in labels that are laid out like the objective's tensor."""
    assert isinstance(objective, CrossEntropy | MeanSquaredError)
    value = source.values[objective.tensor or ""]
    axis, rank = label_axis(source.axes, value), facts.rank_of(value) or 0
    if axis and isinstance(objective, CrossEntropy) and labels.ndim < rank:
        # Class numbers lack the axis of classes.
        classes = class_axis(source.standard.graph, value, objective.class_axis, source.axes)
        axis -= classes % rank < axis
    return min(axis, max(labels.ndim - 1, 0))


def in_tensor_layout(source: Source, objective: Objective | None, labels: Any) -> Any:
    """A data set's labels, which have the samples first, laid out like the objective's tensor."""
    if labels is None or not isinstance(objective, CrossEntropy | MeanSquaredError):
        return labels
    array = as_array(labels, "`labels`")
    axis = label_sample_axis(source, objective, array)
    return np.moveaxis(array, 0, axis) if axis else array


def _text(shape: _Shape) -> str:
    return str(shape).replace("None", "?")


def _without_ones(array: Array, shape: _Shape, what: str) -> Array:
    """`array` in `shape`, from which it may differ by axes of size 1 alone."""
    if shape is None or fits(array.shape, shape):
        return array
    sizes = [size for size in array.shape if size != 1]
    if None in shape and array.ndim == len(shape) + 1 and 1 in array.shape[1:]:
        return _without_ones(array.squeeze(array.shape.index(1, 1)), shape, what)
    if sizes != [size for size in shape if size != 1]:
        raise InputError(f"the labels have shape {list(array.shape)}, but {what} {_text(shape)}.")
    return array.reshape([size or 0 for size in shape])


def fit_labels(
    source: Source, objective: Objective | None, given: Any, inputs: Inputs
) -> tuple[Array | None, bool]:
    """The labels, and whether they are probabilities."""
    if not isinstance(objective, CrossEntropy | MeanSquaredError):
        if given is not None:
            raise InputError(
                "labels were given, but nothing uses them. Ask for a loss, with "
                "`grad=gt.CrossEntropy()` or `--loss cross-entropy`."
            )
        return None, False
    if given is None:
        raise InputError("the loss needs labels. Pass `labels=` or `--labels`.")
    name = objective.tensor or ""
    value, shape = source.values[name], shape_over_samples(source, name, inputs)
    wide = DataType.DOUBLE if value.dtype == DataType.DOUBLE else DataType.FLOAT
    labels = as_array(given, "`labels`")
    if isinstance(objective, MeanSquaredError):
        return _without_ones(cast(labels, wide, "`labels`"), shape, f"{name!r} has"), False
    axis = class_axis(source.standard.graph, value, objective.class_axis, source.axes)
    classes = None if shape is None else shape[axis]
    full = shape is not None and fits(labels.shape, shape) and labels.shape[axis] > 1
    fractional = labels.dtype.kind == "f" and bool((labels != np.round(labels)).any())
    if full or (shape is None and fractional):
        return cast(labels, wide, "`labels`"), True
    if labels.dtype.kind == "f" and not fractional:
        labels = labels.astype(np.int64)
    if shape is not None:
        del shape[axis]
    labels = _without_ones(
        labels, shape, f"class numbers for {name!r} (classes on axis {axis}) need"
    )
    labels = cast(labels, DataType.INT64, "`labels`")
    wrong = labels[(labels != IGNORED_LABEL) & ((labels < 0) | (labels >= (classes or np.inf)))]
    if wrong.size:
        span = f"0 to {classes - 1}" if classes else "from 0"
        raise InputError(
            f"the label {wrong[0]} is not a class of {name!r}, which has the classes {span}. "
            f"Use {IGNORED_LABEL} for what should be skipped."
        )
    return labels, False


def fit_like(source: Source, name: str, given: Any, inputs: Inputs, what: str) -> Array:
    """An array that broadcasts to the tensor `name`."""
    dtype, shape = source.values[name].dtype, shape_over_samples(source, name, inputs)
    assert dtype is not None
    array = cast(given, dtype, f"the {what} of {name!r}")
    if shape is not None:
        pairs = zip(reversed(array.shape), reversed(shape), strict=False)
        if array.ndim > len(shape) or any(a != 1 and b not in (None, a) for a, b in pairs):
            raise InputError(
                f"the {what} of {name!r} has shape {list(array.shape)}, but the tensor has "
                f"{_text(shape)}."
            )
    return array


def fit_patch(
    source: Source, name: str, given: Any, inputs: Inputs, channel_axis: int | None
) -> Array:
    if not isinstance(given, ZeroChannels):
        return fit_like(source, name, given, inputs, "patch")
    channels = cast(given.channels, DataType.INT64, f"the list of channels of {name!r}").reshape(-1)
    shape = shape_over_samples(source, name, inputs) or [None]
    usual = source.axes.channel_or_usual(source.values[name], len(shape))
    count = shape[(usual if channel_axis is None else channel_axis) % len(shape)]
    wrong = [c for c in channels.tolist() if count is not None and not -count <= c < count]
    if wrong:
        raise InputError(f"{name!r} has {count} channels, so there is no channel {wrong[0]}.")
    return channels
