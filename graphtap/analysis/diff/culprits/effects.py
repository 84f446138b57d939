"""Estimates each culprit's share of the error in the outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.errors import GraphtapError
from graphtap.graph.facts import Array

# Without a gradient, each culprit costs a run.
_MAX_RERUNS = 48


def effects(
    replay: Replay, tensors: Sequence[str], ends: Sequence[TensorPair], padding: BatchPadding
) -> tuple[list[float], str]:
    """The share of each step that ends at one of `tensors`, and the name of the method used.

    The shares sum to 1, or are all zero if the outputs, which `ends` pairs, agree.
    """
    errors = [
        measure.error(replay.expected(end.tensor), replay.candidate.values[end.tensor])
        for end in ends
    ]
    if ends and not any(errors):
        return [0.0] * len(tensors), "gradient"
    if len(tensors) < 2:
        return [1.0] * len(tensors), "gradient"
    local = [replay.error(name) for name in tensors]
    if math.inf not in local and math.inf not in errors:
        for method, weigh in (("gradient", _by_gradient), ("rerun", _by_reruns)):
            sizes = weigh(replay, tensors, ends, padding)
            if 0 < sum(sizes) < math.inf:
                return _shares(sizes), method
    return _shares([min(error, 1e3) for error in local]), "local error"


def _shares(sizes: Sequence[float]) -> list[float]:
    return [size / sum(sizes) for size in sizes]


def _gap(replay: Replay, tensor: str, value: Any) -> Array:
    return measure.difference(replay.expected(tensor), value)


def _by_gradient(
    replay: Replay, tensors: Sequence[str], ends: Sequence[TensorPair], padding: BatchPadding
) -> list[float]:
    """The size of each step's effect to first order, or an empty list if there is no gradient.

    The output error is about the sum of the local errors, each times its Jacobian. One backward
    pass from the output error projects every term on that sum.
    """
    candidate, reference = replay.candidate, replay.reference
    output_errors = {}
    for end in ends:
        if measure.is_float(cand := candidate.values[end.tensor]) and cand.size:
            source = candidate.tapped.source
            gap = padding.zeroed(source, end.tensor, _gap(replay, end.tensor, cand))
            expected = padding.removed(source, end.tensor, replay.expected(end.tensor))
            # Outputs count alike, whatever their scales. The gradient must fit float16 too.
            output_errors[end.tensor] = gap / (measure.norm(expected) or 1) ** 2
    peak = max((float(np.abs(gap).max()) for gap in output_errors.values()), default=0.0)
    if not 0 < peak < math.inf:
        return []
    output_errors = {name: gap / peak for name, gap in output_errors.items()}
    gaps = {name: _gap(replay, name, replay.values[name]) for name in tensors}
    # The reference is usually not quantised, so its gradient is preferred. But it has one gradient
    # for a tensor that the candidate may round for only some consumers.
    forks = any(
        candidate.dataflow.out_degree(candidate.copies[n]) > 1
        for n in tensors
        if n in candidate.copies
    )
    for side in (candidate, reference) if forks else (reference, candidate):
        if isinstance(side, ModelRun):
            try:
                return _projected_errors(replay, side, output_errors, gaps)
            except GraphtapError:
                continue
    return []


def _projected_errors(
    replay: Replay, side: ModelRun, output_errors: dict[str, Array], gaps: dict[str, Array]
) -> list[float]:
    """The dot product of each local error with the gradient of the output error on `side`."""

    def on_side(name: str, array: Array) -> tuple[str, Array]:
        pair = replay.pairs[name]
        return (
            (name, array)
            if side is replay.candidate
            else (pair.partner, pair.to_partner_layout(array, side))
        )

    cotangents = dict(on_side(*item) for item in output_errors.items())
    errors = [on_side(*item) for item in gaps.items()]
    tap = side.tapped.model.tap([name for name, _ in errors], grad=cotangents, outputs=False)
    grads = tap({name: side.feeds[name] for name in tap.inputs if name in side.feeds}).grads
    if any(name not in grads for name, _ in errors):
        return []
    return [abs(float(np.vdot(measure.wide(grads[name]), gap))) for name, gap in errors]


def _by_reruns(
    replay: Replay, tensors: Sequence[str], ends: Sequence[TensorPair], padding: BatchPadding
) -> list[float]:
    """The size of each step's effect, from a run of the reference with only that step's error."""
    reference = replay.reference
    if (
        not isinstance(reference, ModelRun)
        or not reference.replayable
        or len(tensors) > _MAX_RERUNS
        or not ends
    ):
        return []
    sizes = []
    for name in tensors:
        pair = replay.pairs[name]
        cand = pair.to_partner_layout(replay.values[name], reference)
        try:
            moved = reference.run_part([end.partner for end in ends], {pair.partner: cand})
        except GraphtapError:
            return []
        moved[pair.partner] = cand
        size, source = 0.0, reference.tapped.source
        for output in (end.partner for end in ends):
            before = padding.removed(source, output, reference.values[output])
            size += measure.error(before, padding.removed(source, output, moved[output])) ** 2
        sizes.append(size)
    return sizes
