"""Whether two sides match, and the sentence that says so."""

from __future__ import annotations

import math
from collections.abc import Iterable

import networkx as nx
import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.analysis.diff.pairing.distances import RELATED
from graphtap.analysis.diff.result import Diff
from graphtap.errors import listing

# With a smaller share of the smaller side paired, a culprit stands for a long stretch of nodes.
_ENOUGH, _FEW = 0.3, 4
# How far rounding alone may move the outputs, in float32 and in half precision.
_SINGLE_LIMIT, _HALF_LIMIT = 1e-3, 0.05


def give(found: Diff, a: Side, b: Side, tolerance: float | None) -> None:
    pairs = [*found.pairs, *found.outputs]
    found.unpaired_a = _unpaired(a, (pair.reference for pair in pairs))
    found.unpaired_b = _unpaired(b, (pair.tensor for pair in pairs))
    error, subject = found.output_error, "the outputs differ"
    if error is None and found.pairs:
        error, subject = found.pairs[-1].total_error, "the last tensors differ"
    if error is None:
        found.verdict = "Inconclusive: no tensor of one side pairs with one of the other."
        return
    size = f"{subject} by {shown(error)}" if error else subject.replace("differ", "are equal")
    if error == math.inf:
        size = f"{subject} in shape, or by NaN or infinity"
    if lost := _lost_outputs(found, a, b):
        found.verdict = f"Drift: B has nothing for A's output {listing(map(repr, lost), 3)}."
    elif tolerance is not None:
        found.match = error <= tolerance
        word, side = ("Match", "within") if found.match else ("Drift", "beyond")
        found.verdict = f"{word}: {size}, {side} the tolerance of {shown(tolerance)}."
    elif count := len(found.culprits):
        found.verdict = f"Drift: {size}, with {count:,} culprit{'s' * (count != 1)}."
    elif error > _limit(a, b):
        found.verdict = f"Drift: {size}, though no single step adds more than rounding can."
    else:
        found.match = True
        found.verdict = f"Match: {size}, and no step adds more than rounding."
    if found.match and not found.outputs and (left := _left_over(found, a, b)):
        found.match = False
        found.verdict = (
            f"Inconclusive: what pairs up agrees, but nothing in A agrees with {listing(left, 2)}. "
            "`--map` can say what belongs together."
        )
    paired, total = _coverage(found, a, b)
    if total > _FEW and paired < _ENOUGH * total:
        if found.match and not found.outputs:
            found.match, found.verdict = False, "Inconclusive: no outputs could be compared."
        found.verdict += f" Too little pairs up to judge the steps: {paired} of {total} tensors."


def _unpaired(side: Side, paired: Iterable[str]) -> list[str]:
    """A tensor that only rearranges or casts a paired one counts as paired."""
    families = set(map(side.original, paired))
    return [family for family in side.computed if family not in families]


def _left_over(found: Diff, a: Side, b: Side) -> list[str]:
    """B's tensors beyond the last pair that A has one of the same size for, beyond it too."""

    def beyond(side: Side, unpaired: list[str], paired: list[str]) -> list[str]:
        before = {f for name in paired for f in nx.ancestors(side.flow, side.family[name])}
        return [name for name in unpaired if name not in before and name not in side.ignored]

    theirs = beyond(a, found.unpaired_a, [pair.reference for pair in found.pairs])
    sizes = {np.size(a.values[name]) for name in theirs}
    own = beyond(b, found.unpaired_b, [pair.tensor for pair in found.pairs])
    return [name for name in own if np.size(b.values[name]) in sizes]


def _coverage(found: Diff, a: Side, b: Side) -> tuple[int, int]:
    """The pairs that the values bear out, and how many there could be at most."""
    sound = [pair for pair in found.pairs if (pair.local_error or 0) < RELATED]
    return len({b.original(pair.tensor) for pair in sound}), min(len(a.computed), len(b.computed))


def shown(error: float) -> str:
    return percent(error) if 1e-3 <= error < 100 else f"{error:.1e}" if error else "0"


def _lost_outputs(found: Diff, a: Side, b: Side) -> list[str]:
    """A recording may hold only some of the outputs, but a port must give them all."""
    if not (a.wired and b.wired):
        return []
    paired = {a.family[pair.reference] for pair in (*found.outputs, *found.pairs)}
    return [name for name in a.outputs if a.family[name] not in paired | a.ignored]


def _limit(a: Side, b: Side) -> float:
    types = {x.dtype for side in (a, b) for x in side.values.values() if measure.is_float(x)}
    coarse = any(measure.spacing(dtype) > measure.SINGLE for dtype in types)
    return _HALF_LIMIT if coarse or a.coarse or b.coarse else _SINGLE_LIMIT
