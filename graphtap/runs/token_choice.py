"""Chooses the next token from its logits: the likeliest, or a sample."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.graph.facts import Array


@dataclass(frozen=True)
class Sampling:
    """The arguments of `Tap.generate` for sampling. Without any, the choice is greedy."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        allowed: dict[str, tuple[Any, int, float, str]] = {
            "temperature": (Real, 0, math.inf, "a number from 0"),
            "top_k": (Integral, 1, math.inf, "a whole number from 1"),
            "top_p": (Real, 0, math.nextafter(1, 2), "a number from 0 to 1"),
            "seed": (Integral, 0, math.inf, "a whole number from 0"),
        }
        for name, (kind, least, bound, words) in allowed.items():
            given = getattr(self, name)
            if given is not None and not (isinstance(given, kind) and least <= given < bound):
                raise InputError(f"{name} is {words}, not {given!r:.60}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self == Sampling()


class TokenChooser:
    """Chooses for each prompt. Its random numbers do not depend on the rest of the batch."""

    def __init__(self, sampling: Sampling, prompts: Sequence[Array]) -> None:
        self._sampling, self._is_greedy = sampling, sampling.is_greedy
        self._generators = []
        # Equal prompts are several samples of one, and must not draw the same.
        seen = Counter[bytes]()
        for prompt in () if self._is_greedy else prompts:
            entropy = [sampling.seed or 0, seen[prompt.tobytes()], len(prompt), *prompt.tolist()]
            self._generators.append(np.random.default_rng(entropy))
            seen[prompt.tobytes()] += 1

    def __call__(self, logits: Array) -> Array:
        """A token for each row of samples × vocabulary."""
        if self._is_greedy:
            best: Array = logits.argmax(1)
            return best
        return np.array(list(map(self._drawn, logits, self._generators)))

    def _drawn(self, logits: Array, generator: np.random.Generator) -> int:
        sampling = self._sampling
        order = np.argsort(-logits, kind="stable")[: sampling.top_k]
        scores = logits[order].astype(np.float64)
        if not np.isfinite(scores[0]):
            return int(order[0])
        totals = np.nancumsum(np.exp((scores - scores[0]) / (sampling.temperature or 1)))
        if sampling.top_p is not None:
            # The fewest tokens whose probabilities reach it.
            totals = totals[: np.searchsorted(totals, sampling.top_p * totals[-1]) + 1]
        return int(order[np.searchsorted(totals, generator.random() * totals[-1])])
