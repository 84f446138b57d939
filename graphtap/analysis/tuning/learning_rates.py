"""Automatic learning rates for AdamW, which moves each weight by about its rate in a step."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphtap.analysis.tuning.optimisers import Rate
from graphtap.graph.facts import Array

# A step moves a matrix of `_WIDTH` inputs by this share of its size, among `_MATRICES` or more.
_SHARE, _WIDTH, _MATRICES = 0.005, 256, 16
_NARROWEST = 64
# Longer runs do better at lower rates than a run of this many steps.
_STEPS = 400


def typical_size(array: Array) -> float:
    """The root mean square of an array."""
    return float(np.sqrt(np.square(array, dtype=np.float64).mean()))


def matrices_in(weights: Mapping[str, Array]) -> dict[str, Array]:
    """The matrices and kernels, or all weights if there are none."""
    return {n: w for n, w in weights.items() if w.squeeze().ndim > 1} or dict(weights)


def usual_size(weights: Mapping[str, Array]) -> float:
    """The typical size of the matrices' entries."""
    return float(np.median([typical_size(w) for w in matrices_in(weights).values()])) or 0.05


def relative_rates(weights: Mapping[str, Array], steps: int) -> tuple[float, dict[str, Rate]]:
    """A rate for each matrix in proportion to its size, and their median for the other weights.

    The moves of a layer's inputs add up, and so do those of several layers, so wider and more
    layers get less.
    """
    matrices = matrices_in(weights)
    share = _SHARE * max(_MATRICES / len(matrices), 1) ** 0.5 * min(_STEPS / steps, 1) ** 0.25
    shares = {
        name: share * (_WIDTH / max(_inputs(weight), _NARROWEST)) ** 0.5
        for name, weight in matrices.items()
    }
    rates = {name: shares[name] * _sizes(w) for name, w in matrices.items() if w.any()}
    median = np.median([np.mean(rate) for rate in rates.values()] or [0.05 * share])
    return float(f"{median:.0e}"), rates


def _is_kernel(weight: Array) -> bool:
    return weight.ndim > 2 and len(weight) > 1


def _inputs(weight: Array) -> float:
    """About how many inputs each output has. A matrix may be stored either way round."""
    if not _is_kernel(weight):
        return float(np.sqrt(weight.size))
    # With few channels, as in a first layer, the pixels are the inputs.
    return float(weight.shape[1] if weight.shape[1] > 4 else weight[0].size)


def _sizes(weight: Array) -> Rate:
    """The size of a matrix, or of each filter of a kernel.

    Exporters fold each batch normalisation into its convolution, after which one filter can be a
    thousand times the size of another.
    """
    size = typical_size(weight)
    if not _is_kernel(weight):
        return size
    filters = np.sqrt(np.square(weight).mean(tuple(range(1, weight.ndim)), keepdims=True))
    return np.asarray(np.maximum(filters, 0.01 * size), weight.dtype)
