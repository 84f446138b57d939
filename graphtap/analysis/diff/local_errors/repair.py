"""Corrects the pairs around steps that look wrong, since a wrong pair looks like a wrong step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.relocation import relocate
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.local_errors.steps import PairedStep
from graphtap.analysis.diff.pairing.layouts import layouts
from graphtap.analysis.diff.pairing.neighbourhood import reachable, within
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.errors import ModelError

_MAX_REPAIRS = 8
# How many steps apart two differences may be and still be tried as one that cancels.
_HORIZON = 10
# A guessed pair can lie a few steps early, as before the bias that belongs to a layer.
_AHEAD = 2
# A suspect step's pair and the pairs before it. Repairs are tried once for each such state.
_Attempt = tuple[TensorPair, tuple[TensorPair | None, ...]]


def align_and_repair(replay: Replay) -> None:
    """Pair the tensors of a replay, and correct the pairs until no repair helps."""
    attempts, tried = set[_Attempt](), set[str]()
    replay.align()
    for _ in range(_MAX_REPAIRS):
        pair = None if replay.reference.has_graph else relocate(replay, tried)
        if pair is not None:
            replay.pinned[pair.tensor] = pair
        elif not _repair_suspects(replay, attempts):
            break
        replay.align()


def _repair_suspects(replay: Replay, attempts: set[_Attempt]) -> bool:
    """Try other pairs around each suspect step, and return whether any cleared it.

    Each repair returns the tensors that it touched, or an empty set if it did not help.
    """
    suspects = {step.pair.tensor: step for step in replay.suspects()}
    # An overflow is a finding, however well the steps after it do without it.
    suspects = {name: step for name, step in suspects.items() if not _overflows(replay, name)}
    loose: dict[str, list[str]] = {}
    for name, step in suspects.items():
        if name not in replay.fixed and not step.quantises:
            loose.setdefault(replay.candidate.group[name], []).append(name)
    paired = {replay.candidate.group[name] for name in replay.pairs}
    touched: set[str] = set()
    for name, step in suspects.items():
        if not replay.has_trials:
            break
        earlier = _upstream(replay, name, loose)
        attempt = step.pair, tuple(map(replay.pairs.get, (*step.candidate.sources, *earlier)))
        if attempt in attempts or not touched.isdisjoint([name, *earlier[:1]]):
            continue
        attempts.add(attempt)
        try:
            touched |= (
                _unpair_before(replay, step, earlier)
                or _change_source_partner(replay, step, earlier)
                or _move_pair_later(replay, step, paired)
            )
        except ModelError:
            continue
    return bool(touched)


def _overflows(replay: Replay, tensor: str) -> bool:
    """Whether a pair of one shape differs by NaN or infinity."""
    same_shape = np.shape(replay.expected(tensor)) == np.shape(replay.values[tensor])
    return same_shape and replay.error(tensor) == math.inf


def _upstream(replay: Replay, tensor: str, among: Mapping[str, list[str]]) -> list[str]:
    """The tensors that `tensor` is computed from, nearest first, of those in `among` by group."""
    group = replay.candidate.group[tensor]
    near = (group, *within(replay.candidate.dataflow.pred, group, _HORIZON)) if among else ()
    return [name for other in near for name in among.get(other, ()) if name != tensor][:6]


def _unpair_before(replay: Replay, step: PairedStep, earlier: list[str]) -> set[str]:
    """Unpair tensors before a step, if it does better on the candidate's own values for them.

    The sides then reach one result by different routes, as when a scale is moved into a weight.
    """
    name, candidate = step.pair.tensor, replay.candidate
    above = reachable(candidate.dataflow.pred, [candidate.group[name]] if earlier else [])
    between: set[str] = set()
    for start in map(candidate.group.__getitem__, earlier):
        between |= above & reachable(candidate.dataflow.succ, [start])
        if not replay.spend_trial():
            break
        unpaired = [n for n in replay.pairs if candidate.group[n] in between and n != name]
        found = candidate.run_part([name, *unpaired], replay.known_outside(between, unpaired))
        left = measure.error(replay.expected(name), found[name])
        if left < 0.2 * replay.error(name):
            limit = 3 * max(left, noise.bound(step))
            wrong = {n for n in unpaired if measure.error(replay.expected(n), found[n]) > limit}
            wrong = {n for n in wrong if n not in replay.fixed and not _overflows(replay, n)}
            replay.banned |= {candidate.group[n] for n in wrong}
            replay.pinned = {n: pair for n, pair in replay.pinned.items() if n not in wrong}
            return wrong and {name, *wrong}
    return set()


def _change_source_partner(replay: Replay, step: PairedStep, earlier: list[str]) -> set[str]:
    """Pair a tensor just before a step's end with a partner that makes the step right."""
    if step.quantises:
        return set()
    name, candidate, segment = step.pair.tensor, replay.candidate, step.candidate
    inside = [n for n in segment.made if candidate.group[n] == n != candidate.group[name]]
    for tensor in [*(n for n in earlier if n in segment.sources), *reversed(inside)]:
        options = list(itertools.islice(_partner_options(replay, step, tensor), 16))
        if not options or tensor in replay.banned or not replay.spend_trial():
            continue
        given = {n: x for n, x in replay.values.items() if n not in segment.made} | replay.fed
        run = candidate.compile_part([name], [*given, tensor])
        for pair in options:
            left = measure.error(
                replay.expected(name),
                run(given | {tensor: replay.reference_value(pair)})[name],
            )
            if left < max(noise.bound(step), 0.01 * min(replay.error(name), 1)):
                replay.pinned[tensor] = pair
                return {name, tensor}
    return set()


def _move_pair_later(replay: Replay, step: PairedStep, paired: set[str]) -> set[str]:
    """Move a pair to a slightly later tensor of the candidate, if that one agrees."""
    name, candidate = step.pair.tensor, replay.candidate
    ref, group = replay.reference.values[step.pair.partner], candidate.group[name]
    if step.quantises or name in replay.fixed or not measure.is_float(ref):
        return set()
    near = [group, *within(candidate.dataflow.succ, group, _AHEAD)]
    options = [g for g in near if g not in paired and np.size(replay.values[g]) == ref.size]
    options = [g for g in options if g not in replay.banned]
    if not options or not replay.spend_trial():
        return set()
    found = candidate.run_part(options, replay.known_outside(set(near), [name]))
    for tensor in options:
        for layout in layouts(ref.shape, found[tensor].shape)[:4]:
            left = measure.error(layout.apply(ref), found[tensor])
            if left < 0.01 * min(replay.error(name), 0.1):
                replay.pinned.pop(name, None)
                replay.pinned[tensor] = TensorPair(tensor, step.pair.partner, layout)
                replay.banned.add(group)
                return {name, tensor}
    return set()


def _partner_options(replay: Replay, step: PairedStep, tensor: str) -> Iterator[TensorPair]:
    """Other pairs for `tensor`, from the reference's part of the step."""
    reference, segment = replay.reference, step.reference
    cand = replay.values[tensor]
    names = [*reversed(segment.made), *segment.sources]
    if not isinstance(reference, ModelRun):
        names = list(replay.aligner.ref.above(reference.group[segment.tensor]))
    for partner in names:
        value = reference.values[partner]
        if not measure.is_float(value) or not measure.is_float(cand):
            continue
        if reference.group[partner] == partner != reference.group[segment.tensor]:
            for layout in layouts(value.shape, cand.shape)[:4]:
                if (pair := TensorPair(tensor, partner, layout)) != replay.pairs.get(tensor):
                    yield pair
