"""Grad-CAM and LayerCAM. The formulas take arrays, or the expressions of a written model."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphtap.analysis.saliency.method_setup import MethodSetup
from graphtap.analysis.saliency.methods import Attribution, gradient_at
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array

# The width of the Gaussian that smooths a map, in cells. On DETR, 1 to 1.5 do equally well.
_SIGMA = 1.25


def class_activations(method: str, value: Any, grad: Any, are_tokens: bool) -> Any:
    """The sum of the weighted channels, cut off at zero.

    Grad-CAM weighs a whole channel by its mean gradient, so every object of a class lights up.
    LayerCAM weighs each element by its own gradient, where that is positive. A token's features
    have either sign, so there it is the product that must be positive.
    """
    if method == "layercam" and are_tokens:
        return np.maximum(grad * value, 0).sum(axis=1)
    places = tuple(range(2, grad.ndim))
    weights = grad.mean(axis=places, keepdims=True) if method == "gradcam" else np.maximum(grad, 0)
    return np.maximum((weights * value).sum(axis=1), 0)


def smoothed(maps: Any, plane: Any) -> Any:
    """Samples × rows × columns, spread by a Gaussian over the pixels of one `plane` of the image.

    A query attends to the outline of its object. Smoothing joins those cells into one blob.
    """

    def kernel(pixels: Any, cells: Any) -> Any:
        pixel, cell = (np.cumsum(np.ones_like(x, np.float32), 0) - 0.5 for x in (pixels, cells))
        distance = pixel[:, None] * ((cell[-1] + 0.5) / (pixel[-1] + 0.5)) - cell
        return np.exp(-0.5 * (distance / _SIGMA) ** 2) / (_SIGMA * math.sqrt(2 * math.pi))

    return kernel(plane[:, 0], maps[0, :, 0]) @ maps @ kernel(plane[0], maps[0, 0]).T


def cam(setup: MethodSetup) -> Attribution:
    """The sum of the layers' class activation maps. The attribution is on the finest grid."""
    explainer, layers = setup.explainer, setup.layers
    result, maps, reached = explainer.gradients(layers), [], []
    for layer in layers:
        value, grad = result.values[layer], gradient_at(explainer, result, layer)
        channel = explainer.channel_axis(layer, value)
        value, grad = (explainer.by_sample(layer, array) for array in (value, grad))
        if value.ndim < 3:
            raise InputError(
                f"{layer!r} has shape {list(value.shape)}, so it has no places for Grad-CAM to "
                "tell apart. Choose a layer before the pooling."
            )
        value, grad = (np.moveaxis(x, channel, 1) for x in (value.astype(grad.dtype), grad))
        are_tokens = value.ndim == 3 and explainer.colour_axis is not None
        if are_tokens:
            value, grad = map(explainer.patches(layer, value.shape[2]).on_grid, (value, grad))
        maps.append(class_activations(setup.method, value, grad, are_tokens))
        reached += [layer] if grad.any() else []
    if setup.target.region is not None and maps[1:]:
        # At a point, the finest map is a spike that would outshine all its context.
        peaks = (x.max(tuple(range(1, x.ndim)), keepdims=True) for x in maps)
        maps = [x / np.where(peak > 0, peak, 1) for x, peak in zip(maps, peaks, strict=True)]
    finest, sizes = max(maps, key=np.size).shape[1:], explainer.spatial_sizes[-maps[0].ndim + 1 :]
    own = np.sum([_upsampled(x, finest) for x in maps], 0)
    plane = np.broadcast_to(0, sizes)
    heat = np.sum([smoothed(x, plane) if setup.smooth else _upsampled(x, sizes) for x in maps], 0)
    found = Attribution(", ".join(reached or layers), explainer.score(result), own, heat)
    why = f"nothing at {found.layer!r} speaks for"
    if not reached:
        found.why_empty = (
            f"the score's gradient at {listing(map(repr, layers), 3)} is zero. Choose a layer on "
            "the way to this score, and in a transformer, one before the last attention. A "
            "probability of exactly 0 or 1 has no gradient either, nor has a saturated quantiser."
        )
    elif not own.any():
        found.why_empty = f"{why} the score. `--method integrated` has signs."
    elif not own.reshape(explainer.count, -1).any(1).all():
        found.notes.append(f"Warning: a map is empty: {why} its class.")
    return found


def _upsampled(maps: Array, sizes: tuple[int, ...]) -> Array:
    """Linear interpolation of the last axes, between the centres of cells."""
    for axis, size in enumerate(sizes, -len(sizes)):
        count = maps.shape[axis]
        at = np.clip((np.arange(size) + 0.5) * count / size - 0.5, 0, count - 1)
        low = at.astype(int)
        share = (at - low).astype(maps.dtype).reshape(-1, *[1] * (-axis - 1))
        maps = maps.take(low, axis) * (1 - share) + maps.take(np.ceil(at).astype(int), axis) * share
    return maps
