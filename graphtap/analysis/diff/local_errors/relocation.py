"""Finds the place in the candidate of a recorded tensor whose values a wrong step has spoiled.

A recording has no graph to follow. But a recorded tensor belongs where, if it is fed in, the
candidate reproduces the tensors that were recorded after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import networkx as nx
import numpy as np

from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.pairing.distances import Distances
from graphtap.analysis.diff.pairing.layouts import layouts
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.errors import ModelError

# How many of the candidate's tensors are tried, and how many later ones each trial computes.
_MAX_TARGETS, _AHEAD = 24, 80
_EXACT = 1e-3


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
    for options, before, after in _gaps(replay, unexplained, agreeing, tried):
        done = {candidate.group[name] for name in before}
        done |= {group for start in done for group in nx.ancestors(candidate.dataflow, start)}
        later = [candidate.group[name] for name in after]
        done |= {group for start in later for group in nx.descendants(candidate.dataflow, start)}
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
    before, computed = list[str](), replay.reference.computed
    for name, following in itertools.pairwise(computed):
        if name in agreeing:
            before.append(agreeing[name])
        elif name not in tried and name in unexplained and following in unexplained:
            tried.add(name)
            rest = computed[computed.index(name) :]
            exact = (agreeing[n] for n in rest if n in agreeing)
            yield [name], before, [n for n in exact if replay.error(n) < _EXACT][:_AHEAD]


def _trial_pairs(
    replay: Replay, tensor: str, options: list[str], unexplained: list[str]
) -> Iterator[tuple[int, TensorPair]]:
    """Each pair of `tensor` with one of `options`, and how many `unexplained` it reproduces."""
    reference, candidate, cand = replay.reference, replay.candidate, replay.values[tensor]
    later = nx.descendants(candidate.dataflow, tensor)
    after = [group for group in candidate.computed if group in later][:_AHEAD]
    if not after or not replay.spend_trial():
        return
    later.add(tensor)
    # A guessed pair for one of `options` would spoil what follows it, so that is computed again.
    for name in (n for n in replay.fed if reference.group[replay.pairs[n].partner] in options):
        later |= {candidate.group[name], *nx.descendants(candidate.dataflow, candidate.group[name])}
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
