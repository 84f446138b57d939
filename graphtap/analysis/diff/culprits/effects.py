"""Estimates how much each wrong step adds to the scores, one batch at a time."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.culprits.injection import Injection, local_difference
from graphtap.analysis.diff.judge import Judge
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.scoring.metrics import ERROR
from graphtap.analysis.diff.scoring.scorer import ScoredBatch
from graphtap.errors import GraphtapError
from graphtap.graph.facts import Array

# Without a gradient, each culprit costs a run.
_MAX_RERUNS = 48
# A larger error counts as this one, so that an infinite error leaves the others a share.
_MOST = 1e3


class Method(enum.Enum):
    """The ways to weigh the steps, the best first, each with what users should know of it."""

    GRADIENT = ""
    RERUN = "Each effect comes from a run with that error alone, since no gradient applies."
    LOCAL_ERROR = "The effects are shares of the local errors, since the outputs cannot say more."


class Effects:
    """Weighs wrong steps. The weights of all batches add up, and a sum's size is the effect.

    The first batch settles the `method`.
    """

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.method: Method | None = None

    def weights(self, replay: Replay, tensors: Sequence[str], batch: ScoredBatch) -> list[float]:
        """The weight of each step that ends at one of `tensors`."""
        scorer = self._judge.scorer
        if not tensors or (scorer.tallies and not any(x.error for x in scorer.scores)):
            return [0.0] * len(tensors)
        ways = {
            Method.GRADIENT: self._by_gradient_if_apt,
            Method.RERUN: self._by_reruns,
            Method.LOCAL_ERROR: lambda *_: [min(replay.error(name), _MOST) for name in tensors],
        }
        if self.method is not None:
            return ways[self.method](replay, tensors, batch) or [0.0] * len(tensors)
        for method in Method if scorer.tallies else [Method.LOCAL_ERROR]:
            found = ways[method](replay, tensors, batch)
            # Steps can truly have no effect only on what `on` picks out.
            if found and (any(found) or scorer.judged.is_chosen or method is Method.LOCAL_ERROR):
                self.method = method
                return found
        return [0.0] * len(tensors)

    def _by_gradient_if_apt(
        self, replay: Replay, tensors: Sequence[str], batch: ScoredBatch
    ) -> list[float]:
        can_rerun = isinstance(replay.reference, ModelRun) and replay.reference.replayable
        if callable(self._judge.scorer.metric) and can_rerun:
            return []
        return self.by_gradient(replay, tensors, batch)

    def by_gradient(
        self, replay: Replay, tensors: Sequence[str], batch: ScoredBatch
    ) -> list[float]:
        """Each step's effect to first order, or an empty list if there is no gradient.

        The change in the outputs is about the sum of the local errors, each times its Jacobian. One
        backward pass from the scores' gradient projects every term on that gradient.
        """
        candidate = replay.candidate
        if any(replay.error(name) == math.inf for name in tensors):
            return []
        if any(score.error == math.inf for score in self._judge.scorer.scores):
            return []
        # The reference is usually not quantised, so its gradient is preferred. But it has one
        # gradient for a tensor that the candidate may round for only some consumers.
        copied = (candidate.copies[name] for name in tensors if name in candidate.copies)
        forks = any(candidate.dataflow.out_degree(group) > 1 for group in copied)
        for side in (candidate, replay.reference) if forks else (replay.reference, candidate):
            if isinstance(side, ModelRun):
                try:
                    found = self._projected(replay, side, tensors, batch)
                except GraphtapError:
                    continue
                return found if all(map(math.isfinite, found)) else []
        return []

    def _projected(
        self, replay: Replay, side: ModelRun, tensors: Sequence[str], batch: ScoredBatch
    ) -> list[float]:
        """The dot product of each local error with the gradient of the scores on `side`."""
        is_candidate = side is replay.candidate
        index = int(is_candidate != self._judge.is_reversed)
        cotangents = self._judge.cotangents(batch, index, side.values)
        cotangents = {n: x for n, x in cotangents.items() if measure.is_float(side.values[n])}
        peak = max((float(np.abs(x).max()) for x in cotangents.values()), default=math.inf)
        if not 0 < peak < math.inf:
            return [] if peak else [0.0] * len(tensors)
        names = [name if is_candidate else replay.pairs[name].partner for name in tensors]
        if not all(measure.is_float(side.values[name]) for name in names):
            return []
        # The gradient must fit float16 too.
        grads = side.gradients(names, {name: x / peak for name, x in cotangents.items()})

        def error_at(tensor: str) -> Array:
            error = local_difference(replay, tensor)
            return error if is_candidate else replay.pairs[tensor].to_partner_layout(error, side)

        if not self._judge.scorer.judged.is_chosen and any(name not in grads for name in names):
            return []
        return [
            peak * float(np.vdot(measure.wide(grads[name]), error_at(tensor)))
            if name in grads
            else 0.0
            for name, tensor in zip(names, tensors, strict=True)
        ]

    def _by_reruns(self, replay: Replay, tensors: Sequence[str], batch: ScoredBatch) -> list[float]:
        """Each step's effect, from a run of the reference with only that step's error."""
        scorer, tried = self._judge.scorer, list(tensors)
        if len(tensors) > _MAX_RERUNS:
            sizes = self.by_gradient(replay, tensors, batch) if callable(scorer.metric) else []
            if not sizes:
                return []
            tried = [tensors[i] for i in np.argsort(-np.abs(sizes))[:_MAX_RERUNS]]
        try:
            inject = Injection(replay, tried, self._judge, batch)
            least = scorer.value_of(inject([])) if callable(scorer.metric) else 0.0
            values = {name: min(scorer.value_of(inject([name])) - least, _MOST) for name in tried}
        except GraphtapError:
            return []
        return [values.get(name, 0.0) ** (2 if scorer.metric == ERROR else 1) for name in tensors]
