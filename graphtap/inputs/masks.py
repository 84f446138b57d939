"""Mask files, as class numbers for each pixel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.graph.scores import class_axis
from graphtap.graph.topology import name_of
from graphtap.inputs import feeds
from graphtap.inputs.image_files import opened
from graphtap.inputs.input_files import read_one
from graphtap.plan import IGNORED_LABEL, CrossEntropy, MeanSquaredError

if TYPE_CHECKING:
    from PIL import Image

_WHITE = 255
_LOOKED_AT = 32


def _pixels(path: str) -> Array:
    if path.lower().endswith(".npy"):
        return np.asarray(read_one(path)).squeeze()
    with opened(Path(path)) as (image, kind):
        pixels = np.asarray(image)
        palette = image.getpalette() if image.mode == "P" else None
    if pixels.ndim == 3:
        colours = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any() and kind != "JPEG":
            raise InputError(f"the mask {path} is in colour. Save class numbers, as a grey PNG.")
        pixels = pixels[..., 0]
    if kind == "JPEG":
        # Compression blurs the edges, so only black and white can be told apart.
        return np.where(pixels > 127, _WHITE, 0)
    if pixels.dtype == bool or (palette and palette[3 * _WHITE :] != [_WHITE] * 3):
        # Only a grey 255 can mean the foreground.
        return np.where(pixels == _WHITE, IGNORED_LABEL, pixels.astype(np.int64))
    return pixels


def are_binary(paths: Sequence[str]) -> bool:
    """Whether masks are black and white. If not, 255 marks pixels to skip, as in Pascal VOC."""
    seen: set[int] = set()
    for path in paths[:: -(-len(paths) // _LOOKED_AT)]:
        with contextlib.suppress(InputError):
            seen.update(np.unique(_pixels(path)).tolist())
    return _WHITE in seen and seen <= {0, _WHITE}


def read_mask(
    path: str, binary: bool, fit: Callable[[Image.Image], Image.Image] | None = None
) -> Array:
    """A mask file as class numbers. `fit` resizes and crops it as its image was."""
    from PIL import Image

    pixels = _pixels(path).astype(np.int32)
    if pixels.ndim != 2:
        raise InputError(f"the mask {path} has shape {list(pixels.shape)}, not height × width.")
    if binary and not np.isin(pixels, (0, _WHITE)).all():
        raise InputError(f"the mask {path} has greys, and the other masks are black and white.")
    pixels[pixels == _WHITE] = 1 if binary else IGNORED_LABEL
    return np.asarray(fit(Image.fromarray(pixels)) if fit else pixels, np.int64)


def resized(masks: Array, size: Sequence[int]) -> Array:
    """The last two axes at another size, by the nearest pixel."""
    for axis, wanted in zip((-2, -1), size, strict=True):
        if masks.shape[axis] != wanted:
            places = (np.arange(wanted) + 0.5) * masks.shape[axis] / wanted
            masks = masks.take(places.astype(int), axis)
    return masks


def resized_to_output(
    source: Source,
    objective: CrossEntropy | MeanSquaredError,
    labels: Array,
    inputs: Mapping[str, Any],
) -> Array:
    """Label masks at the size that the objective's tensor has for these inputs.

    Many models predict masks that are smaller than their images.
    """
    source = source.fitted_to(inputs)
    given = [name for name in map(name_of, source.standard.graph.inputs) if name in inputs]
    value = source.values[objective.tensor or ""]
    shape = feeds.run_shape(value, feeds.fit_inputs(source, inputs, given, any_batch=True)) or []
    other_axes = {0}
    if len(shape) == 4:
        chosen = objective.class_axis if isinstance(objective, CrossEntropy) else None
        other_axes.add(class_axis(source.standard.graph, value, chosen, source.axes) % 4)
    size = [n for axis, n in enumerate(shape) if n and axis not in other_axes]
    return resized(labels, size) if len(size) == 2 else np.asarray(labels)
