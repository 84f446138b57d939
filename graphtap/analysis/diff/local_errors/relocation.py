"""Finds the place in the candidate of a recorded tensor whose values a wrong step has spoiled.

A recording has no graph to follow. But a recorded tensor belongs where, if it is fed in, the
candidate reproduces the tensors that were recorded after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.pairing.distances import Distances
from graphtap.analysis.diff.pairing.layouts import layouts
from graphtap.analysis.diff.pairing.neighbourhood import reachable
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.errors import ModelError

# How many of the candidate's tensors are tried, and how many later ones each trial computes.
_MAX_TARGETS, _AHEAD = 24, 80
_EXACT = 1e-3
# Each gap costs a walk over the graph.
_MAX_GAPS = 120


def relocate(replay: Replay, tried: set[str]) -> TensorPair | None:
    """A new pair for one recorded tensor, if any is found.

    The tensors tried are added to `tried`.
    """
    reference, candidate = replay.reference, replay.candidate
    partners = {name: reference.group[pair.partner] for name, pair in replay.pairs.items()}
    # Of two tensors with one partner, the later may be a step that wrongly does nothing.
    agreeing = {partners[n]: n for n in reversed(partners) if replay.error(n) < noise.MAX_NOISE}
    ends = {candidate.group[name] for name in candidate.outputs}
    ends_paired = ends <= {candidate.group[name] for name in partners}
    if ends_paired and len(agreeing) == len(set(partners.values())):
        return None
    unexplained = [
        name
        for name in reference.computed
        if name not in agreeing and name not in reference.ignored
    ]
    gaps = itertools.islice(_gaps(replay, unexplained, agreeing, tried), _MAX_GAPS)
    for options, before, after in gaps:
        if not replay.has_trials:
            break
        flow, group = candidate.dataflow, candidate.group
        done = reachable(flow.pred, (group[name] for name in before))
        done |= reachable(flow.succ, (near for name in after for near in flow.succ[group[name]]))
        sizes = {np.size(reference.values[name]) for name in options}
        targets = [
            g for g in candidate.computed if g not in done and np.size(replay.values[g]) in sizes
        ]
        best: tuple[int, TensorPair] | None = None
        for tensor in targets[:_MAX_TARGETS]:
            for count, pair in _trial_pairs(replay, tensor, options, unexplained):
                best = (count, pair) if count > (best[0] if best else 0) else best
            if best is not None:
                tried.add(best[1].partner)
                return best[1]
    return None


def _gaps(
    replay: Replay, unexplained: list[str], agreeing: dict[str, str], tried: set[str]
) -> Iterator[tuple[list[str], list[str], list[str]]]:
    """Recorded tensors that need a pair, with the candidate's tensors that lie before and after."""
    if not replay.reference.ordered:
        pinned = [name for name, pair in replay.pairs.items() if pair.partner in tried]
        yield [name for name in unexplained if name not in tried], [*agreeing.values(), *pinned], []
        return
    before, computed, open_ = list[str](), replay.reference.computed, set(unexplained)
    for index, (name, following) in enumerate(itertools.pairwise(computed)):
        if name in agreeing:
            before.append(agreeing[name])
        elif name not in tried and name in open_ and following in open_:
            tried.add(name)
            rest = computed[index:]
            exact = (agreeing[n] for n in rest if n in agreeing)
            yield [name], before, [n for n in exact if replay.error(n) < _EXACT][:_AHEAD]


def _trial_pairs(
    replay: Replay, tensor: str, options: list[str], unexplained: list[str]
) -> Iterator[tuple[int, TensorPair]]:
    """Each pair of `tensor` with one of `options`, and how many `unexplained` it reproduces."""
    reference, candidate, cand = replay.reference, replay.candidate, replay.values[tensor]
    later = reachable(candidate.dataflow.succ, [tensor])
    after = [group for group in candidate.computed if group in later and group != tensor][:_AHEAD]
    if not after or not replay.spend_trial():
        return
    # A guessed pair for one of `options` would spoil what follows it, so that is computed again.
    wanted = set(options)
    guessed = (n for n in replay.fed if reference.group[replay.pairs[n].partner] in wanted)
    later |= reachable(candidate.dataflow.succ, map(candidate.group.__getitem__, guessed))
    given = replay.known_outside(later, [n for n in replay.fed if candidate.group[n] in later])
    try:
        run = candidate.compile_part(after, [*given, tensor])
        same_size = [name for name in options if np.size(reference.values[name]) == cand.size]
        for partner in same_size[:32]:
            others = [name for name in unexplained if name != partner]
            for layout in layouts(reference.values[partner].shape, cand.shape)[:3]:
                pair = TensorPair(tensor, partner, layout)
                values = run(given | {tensor: replay.reference_value(pair)})
                yield Distances(reference, candidate, values).matched(others), pair
    except ModelError:
        return
