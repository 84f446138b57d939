"""Random flips and crops of a batch of images, and of their masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.datasets.samples import Samples
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.inputs.examples import image_axis
from graphtap.inputs.sample_axis import stacked
from graphtap.plan import IGNORED_LABEL

KINDS = ("flip", "vertical-flip", "crop")
# A crop is taken from the image with this share of its size mirrored around it.
_MARGIN = 1 / 8


def kinds_in(given: str | Sequence[str] | None) -> list[str]:
    items = [given] if isinstance(given, str) else given or []
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise InputError(f"augment names some of {listing(KINDS)}, not {given!r:.60}.")
    kinds = [kind.strip() for item in items for kind in item.split(",") if kind.strip()]
    if odd := [kind for kind in kinds if kind not in KINDS]:
        raise InputError(f"there is no augmentation {odd[0]!r}. There are: {listing(KINDS)}.")
    return kinds


def augmented(
    samples: Samples, source: Source, kinds: Sequence[str], rng: np.random.Generator
) -> Samples:
    """The batch with each image changed at random. Labels for pixels move with them."""
    moves = [_draw(kinds, rng) for _ in range(len(samples))]
    inputs, found = dict(samples.inputs), False
    for name, axis in samples.axes.items():
        given = inputs[name]
        each = given if isinstance(given, list) or axis is None else np.moveaxis(given, axis, 0)
        if (colours := image_axis(source, name, np.asarray(each[0]))) is not None:
            sides = [a for a in range(3) if a != colours]
            moved = [_moved(x, sides, *move) for x, move in zip(each, moves, strict=True)]
            inputs[name], found = moved if axis is None else stacked(moved, axis), True
    if not found:
        raise InputError("flips and crops are for images, and no input is one.")
    labels = samples.labels
    if np.ndim(labels[0]) >= 2:
        pairs = zip(labels, moves, strict=True)
        labels = stacked([_moved(y, [y.ndim - 2, y.ndim - 1], *m, is_label=True) for y, m in pairs])
    return replace(samples, inputs=inputs, labels=labels, varies=True)


def _draw(kinds: Sequence[str], rng: np.random.Generator) -> tuple[list[bool], Array]:
    """Whether to flip the height and the width, and the share of each to shift by."""
    flips = [kind in kinds and rng.random() < 0.5 for kind in ("vertical-flip", "flip")]
    return flips, rng.uniform(-_MARGIN, _MARGIN, 2) * ("crop" in kinds)


def _moved(
    array: Array, sides: Sequence[int], flips: Sequence[bool], shifts: Array, is_label: bool = False
) -> Any:
    for axis, flip, shift in zip(sides, flips, shifts, strict=True):
        size = array.shape[axis]
        places = np.arange(size)[:: -1 if flip else 1] + round(shift * size)
        array = array.take(size - 1 - np.abs(size - 1 - np.abs(places)), axis)
        if is_label and array.dtype.kind == "i":
            np.moveaxis(array, axis, 0)[(places < 0) | (places >= size)] = IGNORED_LABEL
    return array
