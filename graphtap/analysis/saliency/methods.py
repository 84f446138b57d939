"""Grad-CAM, LayerCAM, input gradients and integrated gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.analysis.saliency.explainer import Explainer
from graphtap.errors import GradientError, InputError, listing
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.decoders import decoder_of
from graphtap.results import Result


@dataclass
class Attribution:
    """What a saliency method gives. `Explanation` describes the fields."""

    layer: str
    score: Array
    attribution: Array
    map: Array
    baseline_score: Array | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def error(self) -> Array | None:
        """The completeness error: the attribution's sum, less the rise from the baseline."""
        if self.baseline_score is None:
            return None
        total = self.attribution.reshape(len(self.score), -1).sum(1, dtype=np.float64)
        error: Array = total - (self.score - self.baseline_score)
        return error


def _gradient(explainer: Explainer, result: Result, tensor: str) -> Array:
    grad = result.grads.get(tensor)
    if not isinstance(grad, np.ndarray):
        raise InputError(f"{tensor!r} is not a floating-point tensor that the run went through.")
    return grad.astype(np.result_type(grad.dtype, np.float32))


def class_activations(method: str, value: Any, grad: Any) -> Any:
    """The sum of the weighted channels, cut off at zero. It takes arrays or expressions.

    Grad-CAM weighs a whole channel by its mean gradient, so every object of a class lights up.
    LayerCAM weighs each element by its own gradient, where that is positive.
    """
    places = tuple(range(2, grad.ndim))
    weights = grad.mean(axis=places, keepdims=True) if method == "gradcam" else np.maximum(grad, 0)
    return np.maximum((weights * value).sum(axis=1), 0)


def cam(explainer: Explainer, method: str, layers: Sequence[str]) -> Attribution:
    """The sum of the layers' class activation maps. The attribution is on the finest grid."""
    result, maps, reached = explainer.gradients(layers), [], []
    for layer in layers:
        value, grad = result.values[layer], _gradient(explainer, result, layer)
        channel = explainer.channel_axis(layer, value)
        value, grad = (explainer.by_sample(layer, array) for array in (value, grad))
        if value.ndim < 3:
            raise InputError(
                f"{layer!r} has shape {list(value.shape)}, so it has no places for Grad-CAM to "
                "tell apart. Choose a layer before the pooling."
            )
        value, grad = (
            _on_grid(explainer, layer, np.moveaxis(a, channel, 1)) for a in (value, grad)
        )
        maps.append(class_activations(method, value.astype(grad.dtype), grad))
        reached += [layer] if grad.any() else []
    if not reached:
        raise GradientError(
            f"the map is empty, since the score's gradient at {listing(map(repr, layers), 3)} is "
            "zero. Choose a layer on the way to this score, and in a transformer, one before the "
            "last attention. A probability of exactly 0 or 1 has no gradient either."
        )
    finest, sizes = max(maps, key=np.size).shape[1:], explainer.spatial_sizes[-maps[0].ndim + 1 :]
    own, heat = (np.sum([_upsampled(x, to) for x in maps], 0) for to in (finest, sizes))
    found = Attribution(", ".join(reached), explainer.score(result), own, heat)
    why = f"nothing at {found.layer!r} speaks for"
    if not own.any():
        raise GradientError(f"the map is empty: {why} the score. `--method integrated` has signs.")
    if not own.reshape(explainer.count, -1).any(1).all():
        found.notes.append(f"Warning: a map is empty: {why} its class.")
    return found


def _on_grid(explainer: Explainer, layer: str, x: Array) -> Array:
    """Samples × channels × positions, with the tokens of an image back in their grid."""
    if explainer.colour_axis is None or x.ndim != 3:
        return x
    grid = explainer.grid(layer, x.shape[2])
    return x[:, :, -grid[0] * grid[1] :].reshape(*x.shape[:2], *grid)


def _upsampled(maps: Array, sizes: tuple[int, ...]) -> Array:
    """Linear interpolation of the last axes, between the centres of cells."""
    for axis, size in enumerate(sizes, -len(sizes)):
        count = maps.shape[axis]
        at = np.clip((np.arange(size) + 0.5) * count / size - 0.5, 0, count - 1)
        low = at.astype(int)
        share = (at - low).astype(maps.dtype).reshape(-1, *[1] * (-axis - 1))
        maps = maps.take(low, axis) * (1 - share) + maps.take(np.ceil(at).astype(int), axis) * share
    return maps


def _channels(explainer: Explainer, array: Array) -> tuple[int, ...]:
    """The axes of channels, which are summed to make an attribution's map."""
    if explainer.colour_axis is not None and explainer.start == explainer.input:
        return (explainer.colour_axis + 1,)
    if explainer.by_sample(explainer.start, array).ndim < 3:
        return ()
    return (explainer.channel_axis(explainer.start, array),)


def gradient(explainer: Explainer) -> Attribution:
    """The gradient at the input. Its map is the gradient's norm at each pixel or token."""
    result = explainer.gradients([explainer.start])
    grad, score = _gradient(explainer, result, explainer.start), explainer.score(result)
    own = explainer.by_sample(explainer.start, grad)
    heat = np.sqrt(np.square(own, dtype=np.float64).sum(_channels(explainer, grad))).astype(
        own.dtype
    )
    found = Attribution(explainer.start, score, own, heat)
    if not grad.any():
        found.notes.append("Warning: the gradient is zero everywhere, so the map is empty.")
    return found


def integrated(explainer: Explainer, steps: int, baseline: Any) -> Attribution:
    """The gradient along the straight line from the baseline, by Gauss-Legendre quadrature."""
    start, scores = explainer.start, explainer.target.key
    forward = explainer.tap(start)
    result = explainer.run(forward)
    score, end = explainer.score(result), result.values[start]
    origin = explainer.run(forward, {explainer.input: _baseline(explainer, baseline)}).values[start]
    patched = start != explainer.input
    grad = {scores: explainer.weights(result)}
    tap = explainer.tap(start, grad=grad, patch={start: end} if patched else None)
    way = end.astype(np.float64) - origin.astype(np.float64)

    def run(share: float) -> Result:
        point = {start: (origin.astype(np.float64) + share * way).astype(end.dtype)}
        return explainer.run(tap, patch=point) if patched else explainer.run(tap, point)

    mean = np.zeros(end.shape)
    for point, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
        mean += weight / 2 * _gradient(explainer, run((point + 1) / 2), start)
    own = explainer.by_sample(start, mean * way).astype(np.result_type(end.dtype, np.float32))
    return Attribution(
        start, score, own, own.sum(_channels(explainer, end)), explainer.score(run(0))
    )


def first_token_kept(explainer: Explainer) -> Array | None:
    """A decoder's baseline with each prompt's first token, if that differs from the default.

    Decoders make that token an attention sink, so abruptly that quadrature misses the change.
    """
    decoder = decoder_of(explainer.source)
    if decoder is None or not decoder.takes_ids or decoder.data != explainer.input:
        return None
    ids, default = explainer.inputs[explainer.input], _baseline(explainer, None)
    real = np.ones(ids.shape, bool)
    if decoder.mask is not None and decoder.mask.name in explainer.inputs:
        real = decoder.mask.real(explainer.inputs[decoder.mask.name], ids.shape[1])
    kept = np.where(real.cumsum(1) == 1, ids, default)
    return kept if (kept != default).any() and (kept != ids).any(1).all() else None


def _baseline(explainer: Explainer, given: Any) -> Array:
    """The baseline input: by default zeros, or for a text the padding token for each word."""
    x, example = explainer.inputs[explainer.input], explainer.example
    if given is None:
        padding = example.pad_id if explainer.is_text else 0
        kept = np.zeros(x.shape, bool)
        if example.added is not None and example.added.shape == explainer.samples.shape:
            explainer.by_sample(explainer.input, kept)[:] = example.added
        return np.where(kept, x, padding).astype(x.dtype)
    dtype = explainer.source.values[explainer.input].dtype
    assert dtype is not None
    array = feeds.cast(given, dtype, "the baseline")
    try:
        return np.broadcast_to(array, x.shape).copy()
    except ValueError:
        raise InputError(
            f"the baseline has shape {list(array.shape)}, and input {explainer.input!r} has "
            f"{list(x.shape)}."
        ) from None
