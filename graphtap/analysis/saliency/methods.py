"""Input gradients and integrated gradients, and what every method returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.analysis.saliency.explainer import Explainer
from graphtap.errors import InputError
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.decoders import decoder_of
from graphtap.results import Result

# Unless the steps are given, the second number is tried where the first leaves too large an error.
_STEPS = (50, 200)
_FIRST_TOKEN_KEPT = (
    "The baseline keeps the first token, which therefore scores 0. Without it, the attributions "
    "did not add up to the score's rise."
)
_LARGEST_ERROR = 0.05


@dataclass
class Attribution:
    """What a saliency method gives. `Explanation` describes the fields."""

    layer: str
    score: Array
    attribution: Array
    map: Array
    baseline_score: Array | None = None
    notes: list[str] = field(default_factory=list)
    # The reason, if no sample has a class activation map.
    why_empty: str | None = None

    @property
    def error(self) -> Array | None:
        """The completeness error: the attribution's sum, less the rise from the baseline."""
        if self.baseline_score is None:
            return None
        total = self.attribution.reshape(len(self.score), -1).sum(1, dtype=np.float64)
        error: Array = total - (self.score - self.baseline_score)
        return error


def gradient_at(explainer: Explainer, result: Result, tensor: str) -> Array:
    grad = result.grads.get(tensor)
    if not isinstance(grad, np.ndarray):
        raise InputError(f"{tensor!r} is not a floating-point tensor that the run went through.")
    return grad.astype(np.result_type(grad.dtype, np.float32))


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
    grad, score = gradient_at(explainer, result, explainer.start), explainer.score(result)
    own = explainer.by_sample(explainer.start, grad)
    heat = np.sqrt(np.square(own, dtype=np.float64).sum(_channels(explainer, grad))).astype(
        own.dtype
    )
    found = Attribution(explainer.start, score, own, heat)
    if not grad.any():
        found.notes.append("Warning: the gradient is zero everywhere, so the map is empty.")
    return found


def integrated(explainer: Explainer, steps: int | None, baseline: Any) -> Attribution:
    """Integrated gradients, with more steps if the completeness error asks for them."""
    counts = [steps] if steps else list(_STEPS)
    tries = [(count, baseline) for count in counts]
    if baseline is None and (kept := _first_token_kept(explainer)) is not None:
        tries[1:] = [(count, kept) for count in counts]
    for count, origin in tries:
        found = _along_line(explainer, count, origin)
        found.notes += [] if origin is baseline else [_FIRST_TOKEN_KEPT]
        if _is_complete(found):
            return found
    found.notes.append(
        f"Warning: after {count} steps, the completeness error is above "
        f"{_LARGEST_ERROR:.0%} of the score's rise. More `--steps` make it smaller."
    )
    return found


def _is_complete(found: Attribution) -> bool:
    """Whether integrated gradients sum to the score's rise, within the allowed error."""
    assert found.error is not None and found.baseline_score is not None
    allowed = _LARGEST_ERROR * np.abs(found.score - found.baseline_score) + 1e-5 * abs(found.score)
    return not (np.abs(found.error) > allowed).any()


def _along_line(explainer: Explainer, steps: int, baseline: Any) -> Attribution:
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
        mean += weight / 2 * gradient_at(explainer, run((point + 1) / 2), start)
    own = explainer.by_sample(start, mean * way).astype(np.result_type(end.dtype, np.float32))
    return Attribution(
        start, score, own, own.sum(_channels(explainer, end)), explainer.score(run(0))
    )


def _first_token_kept(explainer: Explainer) -> Array | None:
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
