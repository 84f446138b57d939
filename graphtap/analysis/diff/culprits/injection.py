"""Runs A with the local errors of some of B's steps added to its tensors.

That shows what those errors do to the scores without the others, and without linearising.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.judge import Judge
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.scoring.scorer import ScoredBatch
from graphtap.errors import ModelError
from graphtap.graph.facts import Array


def local_difference(replay: Replay, tensor: str) -> Array:
    """What a step adds to the reference's value, in the candidate's layout."""
    return measure.difference(replay.expected(tensor), replay.values[tensor])


class Injection:
    """A, compiled once to take the errors of any of the steps that end at `tensors`.

    It raises a `ModelError` if A cannot be run so.
    """

    def __init__(
        self, replay: Replay, tensors: Iterable[str], judge: Judge, batch: ScoredBatch
    ) -> None:
        reference, names = replay.reference, list(tensors)
        arrays = [(replay.expected(name), replay.values[name]) for name in names]
        if not isinstance(reference, ModelRun) or not reference.replayable:
            raise ModelError("the reference cannot be run again.")
        if not all(_can_add(*both) for both in arrays):
            raise ModelError("an error changes a tensor's shape, or is not one of numbers.")
        self._replay, self._reference, self._judge, self._batch = replay, reference, judge, batch
        partners = dict.fromkeys(replay.pairs[name].partner for name in names)
        self._inner = [name for name in partners if name not in reference.inputs]
        self._run = reference.compile_part(judge.reads(0), (), self._inner, by="Add")

    def __call__(self, tensors: Iterable[str]) -> ScoredBatch:
        """The batch in which only these steps are wrong."""
        replay, reference = self._replay, self._reference
        added: dict[str, Any] = dict.fromkeys(self._inner, np.zeros((), np.float32))
        with np.errstate(all="ignore"):
            for name in tensors:
                pair = replay.pairs[name]
                error = pair.to_partner_layout(local_difference(replay, name), reference)
                added[pair.partner] = added.get(pair.partner, 0) + error
            inputs = {n: reference.values[n] + added.pop(n) for n in reference.inputs if n in added}
        moved = self._run(
            inputs, {n: reference.encoded(n, np.asarray(x)) for n, x in added.items()}
        )
        own = self._batch.reference
        return replace(self._batch, other={**own, **self._judge.renamed(0, moved, own)})


def _can_add(expected: Any, actual: Any) -> bool:
    both = expected, actual
    numbers = all(isinstance(x, np.ndarray) and x.dtype.kind not in "OUSb" for x in both)
    return numbers and expected.shape == actual.shape
