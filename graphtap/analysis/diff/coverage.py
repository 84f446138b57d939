"""What has not paired up, and whether that leaves enough to judge by."""

from __future__ import annotations

from collections.abc import Iterable

import networkx as nx
import numpy as np

from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.distances import RELATED
from graphtap.analysis.diff.result import Diff
from graphtap.errors import listing

# Below this share of the smaller side in pairs, steps are too long to blame a single node.
_MIN_PAIRED_SHARE, _FEW_TENSORS = 0.3, 4


def set_unpaired(result: Diff, a: Activations, b: Activations) -> None:
    pairs = [*result.pairs, *result.outputs]
    result.unpaired_a = _unpaired(a, (pair.reference for pair in pairs))
    result.unpaired_b = _unpaired(b, (pair.tensor for pair in pairs))


def qualify(result: Diff, a: Activations, b: Activations) -> None:
    """Withdraw a match that rests on too few pairs, or say in the verdict that they are few."""
    is_guess = result.match and not result.outputs and not result.on
    if is_guess and (left := _unmatched_tail(result, a, b)):
        result.match = False
        result.verdict = (
            f"Inconclusive: what pairs up agrees, but nothing in A agrees with {listing(left, 2)}. "
            "`--map` can say what belongs together."
        )
    paired, total = _coverage(result, a, b)
    if total > _FEW_TENSORS and paired < _MIN_PAIRED_SHARE * total:
        if is_guess and result.match:
            result.match, result.verdict = False, "Inconclusive: no outputs could be compared."
        result.verdict += f" Too little pairs up to judge the steps: {paired} of {total} tensors."


def lost_outputs(result: Diff, a: Activations, b: Activations) -> list[str]:
    """A's outputs that B lacks. Only models count, since a recording may hold just some."""
    if not (a.has_graph and b.has_graph):
        return []
    paired = {a.group[pair.reference] for pair in (*result.outputs, *result.pairs)} | a.ignored
    return [name for name in a.outputs if a.group[name] not in paired]


def _unpaired(side: Activations, paired: Iterable[str]) -> list[str]:
    """The tensors without a partner. A rearranged or cast copy of a paired tensor has one."""
    groups = set(map(side.original, paired))
    return [group for group in side.computed if group not in groups]


def _unmatched_tail(result: Diff, a: Activations, b: Activations) -> list[str]:
    """B's unpaired tensors after the last pair that have the size of such a tensor of A."""

    def beyond(side: Activations, unpaired: list[str], paired: list[str]) -> list[str]:
        starts = {x for name in paired for x in side.dataflow.predecessors(side.group[name])}
        layers = nx.bfs_layers(side.dataflow.reverse(copy=False), list(starts))
        before = {group for layer in layers for group in layer}
        return [name for name in unpaired if name not in before and name not in side.ignored]

    in_a = beyond(a, result.unpaired_a, [pair.reference for pair in result.pairs])
    sizes = {np.size(a.values[name]) for name in in_a}
    in_b = beyond(b, result.unpaired_b, [pair.tensor for pair in result.pairs])
    return [name for name in in_b if np.size(b.values[name]) in sizes]


def _coverage(result: Diff, a: Activations, b: Activations) -> tuple[int, int]:
    """The number of pairs whose values are related, and the largest possible number."""
    confirmed = [pair for pair in result.pairs if (pair.local_error or 0) < RELATED]
    return len({b.original(pair.tensor) for pair in confirmed}), min(
        len(a.computed), len(b.computed)
    )
