"""Grad-CAM, input gradients and integrated gradients."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.analysis.saliency.case import Case
from graphtap.errors import InputError
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.results import Result


@dataclass
class Found:
    layer: str
    score: Array
    attribution: Array
    map: Array
    baseline_score: Array | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def error(self) -> Array | None:
        """Integrated exactly, the attribution would sum to the score's rise from the baseline."""
        if self.baseline_score is None:
            return None
        total = self.attribution.reshape(len(self.score), -1).sum(1, dtype=np.float64)
        error: Array = total - (self.score - self.baseline_score)
        return error


def _value_and_gradient(case: Case, tensor: str) -> tuple[Array, Array, Array]:
    """The score too. The first run only finds the top class, with the same compiled graph."""
    scores = case.target.tensor
    tap = case.tap(tensor, grad={scores: 0.0})
    result = case.run(tap, grad={scores: case.weights(case.run(tap))})
    return result.values[tensor], _gradient(case, result, tensor), case.score(result)


def _gradient(case: Case, result: Result, tensor: str) -> Array:
    grad = result.grads.get(tensor)
    if not isinstance(grad, np.ndarray):
        raise InputError(f"{tensor!r} is not a floating-point tensor that the run went through.")
    return grad.astype(np.result_type(grad.dtype, np.float32))


def gradcam(case: Case, layer: str) -> Found:
    """The layer's channels, each weighed by its mean gradient, summed, and cut off at zero."""
    value, grad, score = _value_and_gradient(case, layer)
    channel = case.channel_axis(layer, value)
    value, grad = (case.by_sample(layer, array) for array in (value, grad))
    if value.ndim < 3:
        raise InputError(
            f"{layer!r} has shape {list(value.shape)}, so it has no places for Grad-CAM to tell "
            "apart. Choose a layer before the pooling."
        )
    value, grad = (_laid_out(case, layer, np.moveaxis(a, channel, 1)) for a in (value, grad))
    weights = grad.mean(tuple(range(2, grad.ndim)), keepdims=True)
    cam = np.maximum((weights * value.astype(grad.dtype)).sum(1), 0)
    found = Found(layer, score, cam, _stretched(cam, _places(case)[-cam.ndim + 1 :]))
    if not grad.any():
        found.notes.append(
            f"Warning: the gradient at {layer!r} is zero, so the map is empty. In a transformer, "
            "choose a layer before the last attention."
        )
    elif not cam.reshape(case.count, -1).any(1).all():
        found.notes.append(f"Warning: a map is empty: nothing at {layer!r} speaks for its class.")
    return found


def _places(case: Case) -> tuple[int, ...]:
    """The sizes of one sample, without its channels."""
    if case.colours is not None:
        return tuple(np.delete(case.samples.shape[1:], case.colours).tolist())
    if case.is_text or case.samples.ndim < 3:
        return tuple(case.samples.shape[1:])
    channel = case.channel_axis(case.input, case.inputs[case.input])
    return tuple(np.delete(case.samples.shape, [0, channel]).tolist())


def _laid_out(case: Case, layer: str, x: Array) -> Array:
    """Samples × channels × places, with the tokens of an image back in their grid."""
    if case.colours is None or x.ndim != 3:
        return x
    grid = case.places.grid(x.shape[2], *_places(case))
    if grid is None:
        raise InputError(
            f"the {x.shape[2]} tokens of {layer!r} make no grid over the image. Choose another "
            "layer with `--layer`, or use `--method integrated`."
        )
    return x[:, :, -grid[0] * grid[1] :].reshape(*x.shape[:2], *grid)


def _stretched(maps: Array, sizes: tuple[int, ...]) -> Array:
    """Linear interpolation of the last axes, between the centres of cells."""
    for axis, size in enumerate(sizes, -len(sizes)):
        count = maps.shape[axis]
        at = np.clip((np.arange(size) + 0.5) * count / size - 0.5, 0, count - 1)
        low = at.astype(int)
        share = (at - low).astype(maps.dtype).reshape(-1, *[1] * (-axis - 1))
        maps = maps.take(low, axis) * (1 - share) + maps.take(np.ceil(at).astype(int), axis) * share
    return maps


def _channels(case: Case, array: Array) -> tuple[int, ...]:
    """The axes of an attribution that its map has no room for."""
    if case.colours is not None and case.start == case.input:
        return (case.colours + 1,)
    if case.by_sample(case.start, array).ndim < 3:
        return ()
    return (case.channel_axis(case.start, array),)


def gradient(case: Case) -> Found:
    """The map is the gradient's length at each pixel or token."""
    _, grad, score = _value_and_gradient(case, case.start)
    own = case.by_sample(case.start, grad)
    heat = np.sqrt(np.square(own, dtype=np.float64).sum(_channels(case, grad))).astype(own.dtype)
    found = Found(case.start, score, own, heat)
    if not grad.any():
        found.notes.append("Warning: the gradient is zero everywhere, so the map is empty.")
    return found


def integrated(case: Case, steps: int, baseline: Any) -> Found:
    """The gradient along the straight line from the baseline, by Gauss-Legendre quadrature."""
    start, scores = case.start, case.target.tensor
    forward = case.tap(start)
    result = case.run(forward)
    score, end = case.score(result), result.values[start]
    origin = case.run(forward, {case.input: _baseline(case, baseline)}).values[start]
    patched = start != case.input
    grad = {scores: case.weights(result)}
    tap = case.tap(start, grad=grad, patch={start: end} if patched else None)
    way = end.astype(np.float64) - origin.astype(np.float64)

    def run(share: float) -> Result:
        point = {start: (origin.astype(np.float64) + share * way).astype(end.dtype)}
        return case.run(tap, patch=point) if patched else case.run(tap, point)

    mean = np.zeros(end.shape)
    for point, weight in zip(*np.polynomial.legendre.leggauss(steps), strict=True):
        mean += weight / 2 * _gradient(case, run((point + 1) / 2), start)
    own = case.by_sample(start, mean * way).astype(np.result_type(end.dtype, np.float32))
    return Found(start, score, own, own.sum(_channels(case, end)), case.score(run(0)))


def _baseline(case: Case, given: Any) -> Array:
    """By default zeros, or for text the padding token in place of each of its own tokens."""
    x, example = case.inputs[case.input], case.example
    if given is None:
        padding = example.tokenizer.padding["pad_id"] if case.is_text and example.tokenizer else 0
        kept = np.zeros(x.shape, bool)
        if example.added is not None and example.added.shape == case.samples.shape:
            case.by_sample(case.input, kept)[:] = example.added
        return np.where(kept, x, padding).astype(x.dtype)
    dtype = case.source.values[case.input].dtype
    assert dtype is not None
    array = feeds.cast(given, dtype, "the baseline")
    try:
        return np.broadcast_to(array, x.shape).copy()
    except ValueError:
        raise InputError(
            f"the baseline has shape {list(array.shape)}, and input {case.input!r} has "
            f"{list(x.shape)}."
        ) from None
