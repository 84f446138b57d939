"""The metrics that a comparison can be made by. For each, lower is better."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind
from graphtap.runs.metrics import class_divergence, log_probabilities

Metric: TypeAlias = str | Callable[[Any, Any], Any]
ERROR, COSINE, KL, TOP1 = METRICS = ("error", "cosine", "kl", "top1")
# A probability that was rounded to zero would make a divergence infinite.
_LEAST_PROBABILITY = 1e-7


def check(metric: Any) -> None:
    if not (callable(metric) or (isinstance(metric, str) and metric in METRICS)):
        raise InputError(
            f"the metric is {listing(METRICS)}, or a function of the reference's array and the "
            f"other's, not {metric!r:.40}."
        )


def name_of(metric: Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "the metric")


def call(metric: Callable[[Any, Any], Any], reference: Any, other: Any) -> float:
    """The value of a user's metric. An array of values, as one for each sample, gives its mean."""
    value = metric(reference, other)
    try:
        found = float(np.mean(np.asarray(np.nan if value is None else value, np.float64)))
    except (TypeError, ValueError):
        value = None
    if value is None:
        raise InputError(f"the metric {name_of(metric)} must return a number, lower for better.")
    return np.inf if np.isnan(found) else found


@dataclass
class Cosines:
    """The cosine distance of each row of `other` from that row of `reference`."""

    reference: Array
    other: Array

    def __post_init__(self) -> None:
        a, b = self.reference, self.other
        with np.errstate(all="ignore"):
            self.norms = [np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)) for x in (a, b)]
            cosines = np.einsum("ij,ij->i", a, b, dtype=np.float64) / np.prod(self.norms, 0)
        zeros = np.sum([norm == 0 for norm in self.norms], 0)
        self.cosines = np.where(zeros, zeros == 2, cosines)

    @property
    def distances(self) -> Array:
        return np.asarray(np.where(np.isnan(self.cosines), np.inf, 1 - self.cosines.clip(max=1)))

    @property
    def gradient(self) -> Array:
        """Of each row's distance, at `other`. A row of zeros is given the reference's length."""
        own = np.maximum(self.norms[0], 1e-300)[:, None]
        theirs = np.where(self.norms[1][:, None] > 0, self.norms[1][:, None], own)
        return np.asarray(
            (self.cosines[:, None] * self.other / theirs - self.reference / own) / theirs
        )


@dataclass
class ClassScores:
    """Both sides' scores, with a row for each prediction and a column for each class."""

    reference: Array
    other: Array
    kind: ScoreKind

    def __post_init__(self) -> None:
        # Each sigmoid, and a lone logit, is a choice between two classes.
        self._binary = self.kind is ScoreKind.SIGMOIDS or self.reference.shape[1] == 1
        self._logs = [self._log_probabilities(x) for x in (self.reference, self.other)]

    def _log_probabilities(self, x: Array) -> Array:
        x = x.astype(np.float64)[..., None] if self._binary else x.astype(np.float64)[:, None]
        if self.kind is not ScoreKind.LOGITS:
            x = x.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        with np.errstate(all="ignore"):
            return log_probabilities(x, self.kind)

    @property
    def changed(self) -> Array:
        """Whether each row's top class is another, or cannot be told."""
        single = self.reference.shape[1] == 1
        a, b = (x[:, 0] for x in self._logs) if single else (self.reference, self.other)
        unknown = np.isnan(b) | (np.isposinf(b) & ~np.isposinf(a))
        return np.asarray((a.argmax(-1) != b.argmax(-1)) | unknown.any(-1))

    @property
    def divergences(self) -> Array:
        """Each row's KL divergence of the other side from the reference, in nats."""
        found = class_divergence(*self._logs).sum(1)
        return np.asarray(np.where(np.isnan(found), np.inf, found.clip(0)))

    @property
    def gradient(self) -> Array:
        """Of each row's divergence, at `other`."""
        p, q = (np.exp(x) for x in self._logs)
        if self.kind is ScoreKind.LOGITS:
            return np.asarray((q - p)[..., 1] if self._binary else (q - p)[:, 0])
        # A probability that has become zero would have all the weight.
        ratios = (q - p) / np.maximum(p, q)
        return np.asarray(ratios[..., 1] - ratios[..., 0] if self._binary else ratios[:, 0])

    def probe(self, random: np.random.Generator) -> Array:
        """Random rows whose dot product with a small change has its divergence as mean square."""
        p, signs = (
            np.exp(self._logs[0]),
            random.choice([-(0.5**0.5), 0.5**0.5], self.reference.shape),
        )
        if self._binary:
            spread = np.sqrt(p.prod(-1))
            return np.asarray(signs * spread if self.kind is ScoreKind.LOGITS else signs / spread)
        if self.kind is not ScoreKind.LOGITS:
            return np.asarray(signs / np.sqrt(p[:, 0]))
        weighted = signs * np.sqrt(p[:, 0])
        return np.asarray(weighted - p[:, 0] * weighted.sum(1, keepdims=True))
