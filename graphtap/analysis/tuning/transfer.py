"""How well fixed features predict targets: LogME, the H-score and a linear probe.

Features are samples × width. Targets are samples × outputs, with one-hot rows for classes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphtap.graph.facts import Array
from graphtap.runs.metrics import binary_cross_entropy, log_softmax, soft_cross_entropy

# Ratios of the prior's precision to the noise's, as shares of the largest eigenvalue.
_RATIOS = np.logspace(-12, 5, 1700)
# Ridge penalties for standardised features, for each of them.
_PENALTIES = np.logspace(-4, 2, 13)


def _spectrum(features: Array) -> tuple[Array, Array]:
    """The left singular vectors and the squared singular values that are not zero."""
    f = np.asarray(features, np.float64)
    tall = len(f) > f.shape[1]
    squares, vectors = np.linalg.eigh(f.T @ f if tall else f @ f.T)
    kept = squares > max(squares[-1], 0) * 1e-14
    squares, vectors = squares[kept], vectors[:, kept]
    return (f @ vectors / np.sqrt(squares) if tall else vectors), squares


def logme(features: Array, targets: Array) -> float:
    """The log of the maximum evidence of a Bayesian linear model, for each sample and output.

    This is the score of You et al. (2021). For a given ratio of its two precisions the best noise
    is known, so the maximum is found by a search in one dimension. The paper's fixed-point
    iteration can stop at a lesser maximum, mainly with fewer samples than features.
    """
    count, (vectors, squares) = len(features), _spectrum(features)
    y = np.asarray(targets, np.float64)
    along = vectors.T @ y
    beside = np.square(y - vectors @ along).sum(0)
    stretch = 1 + squares / (_RATIOS[:, None] * squares.max(initial=1e-300))
    noise = np.maximum(((1 / stretch) @ np.square(along) + beside) / count, 1e-300)
    evidence = -np.log(2 * math.pi * math.e * noise) - np.log(stretch).sum(1, keepdims=True) / count
    return float(evidence.max(0).mean() / 2)


def zlogme(features: Array, targets: Array) -> float:
    """LogME of standardised features, so that a few large channels do not drown the others."""
    return logme(_standardised(features)[0], targets - targets.mean(0))


def hscore(features: Array, targets: Array) -> float:
    """The variance that the targets explain, over the whitened features (Bao et al., 2019).

    Unregularised, any layer that is wider than the samples are many has the full score. So the
    covariance gets a ridge of width / samples, and what chance explains is taken off, as for an
    adjusted R². Ledoit and Wolf's shrinkage would give uncorrelated features a score of zero.
    """
    (count, width), (vectors, squares) = features.shape, _spectrum(_standardised(features)[0])
    directions = _spectrum(targets - targets.mean(0))[0]
    kept = squares / (squares + width)
    explained, chance = kept @ np.square(vectors.T @ directions).sum(1), kept.sum() / (count - 1)
    return float((explained - chance * directions.shape[1]) / (1 - chance))


def _standardised(features: Array) -> tuple[Array, Array, Array]:
    """The standardised features, and the mean and standard deviation that were used."""
    f = np.asarray(features, np.float64)
    centre, spread = f.mean(0), f.std(0)
    # A channel that is nearly dead here would be blown up for the sample where it is not.
    spread = np.maximum(spread, 0.05 * np.median(spread[spread > 0]) if spread.any() else 1)
    return (f - centre) / spread, centre, spread


@dataclass
class LinearProbe:
    """A linear map, and its leave-one-out prediction for each sample."""

    weight: Array
    bias: Array
    held_out: Array


def probe(features: Array, targets: Array) -> LinearProbe:
    """Ridge regression on standardised features, with its penalty chosen by leaving one out."""
    (standard, centre, spread), y = _standardised(features), np.asarray(targets, np.float64)
    vectors, squares = _spectrum(standard)
    along, leverage = vectors.T @ (y - y.mean(0)), np.square(vectors)

    def errors(penalty: float) -> Array:
        kept = squares / (squares + penalty)
        fitted = vectors @ (kept[:, None] * along) + y.mean(0)
        free = np.maximum(1 - 1 / len(y) - leverage @ kept, 1e-12)
        return np.asarray((y - fitted) / free[:, None])

    scale = np.maximum(y.var(0), 1e-300) if not np.isin(y, (0, 1)).all() else 1
    penalty = min(_PENALTIES * len(centre), key=lambda p: (np.square(errors(p)) / scale).sum())
    weight = (standard.T @ (vectors @ (along / (squares + penalty)[:, None]))).T / spread
    return LinearProbe(weight, y.mean(0) - weight @ centre, y - errors(penalty))


def best_scale(logits: Array, targets: Array, scales: Array, exclusive: bool = True) -> float:
    """The factor that gives `logits` the least cross-entropy: binary, unless `exclusive`."""

    def loss(scale: float) -> float:
        if not exclusive:
            return float(binary_cross_entropy(logits * scale, targets).sum())
        return float(soft_cross_entropy(log_softmax(logits * scale), targets).sum())

    return float(min(scales, key=loss))
