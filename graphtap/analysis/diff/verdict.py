"""Whether two sides match, and the sentence that says so."""

from __future__ import annotations

import math
from collections.abc import Iterable

import networkx as nx
import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.analysis.diff.pairing.distances import RELATED
from graphtap.analysis.diff.result import Diff
from graphtap.errors import listing

# Below this share of the smaller side in pairs, steps are too long to blame a single node.
_MIN_PAIRED_SHARE, _FEW_TENSORS = 0.3, 4
# How far rounding alone may move the outputs, in float32 and in half precision.
_SINGLE_LIMIT, _HALF_LIMIT = 1e-3, 0.05


def decide(result: Diff, a: Activations, b: Activations, tolerance: float | None) -> None:
    """Set the result's `match`, `verdict` and unpaired tensors."""
    pairs = [*result.pairs, *result.outputs]
    result.unpaired_a = _unpaired(a, (pair.reference for pair in pairs))
    result.unpaired_b = _unpaired(b, (pair.tensor for pair in pairs))
    error, what = result.output_error, "the outputs differ"
    if error is None and result.pairs:
        error, what = result.pairs[-1].total_error, "the last tensors differ"
    if error is None:
        result.verdict = "Inconclusive: no tensor of one side pairs with one of the other."
        return
    size = f"{what} by {format_error(error)}" if error else what.replace("differ", "are equal")
    if error == math.inf:
        size = f"{what} in shape, or by NaN or infinity"
    if lost := _lost_outputs(result, a, b):
        result.verdict = f"Drift: B has nothing for A's output {listing(map(repr, lost), 3)}."
    elif tolerance is not None:
        result.match = error <= tolerance
        word, side = ("Match", "within") if result.match else ("Drift", "beyond")
        result.verdict = f"{word}: {size}, {side} the tolerance of {format_error(tolerance)}."
    elif count := len(result.culprits):
        result.verdict = f"Drift: {size}, with {count:,} culprit{'s' * (count != 1)}."
    elif error > _rounding_limit(a, b):
        result.verdict = f"Drift: {size}, though no single step adds more than rounding can."
    else:
        result.match = True
        result.verdict = f"Match: {size}, and no step adds more than rounding."
    if result.match and not result.outputs and (left := _unmatched_tail(result, a, b)):
        result.match = False
        result.verdict = (
            f"Inconclusive: what pairs up agrees, but nothing in A agrees with {listing(left, 2)}. "
            "`--map` can say what belongs together."
        )
    paired, total = _coverage(result, a, b)
    if total > _FEW_TENSORS and paired < _MIN_PAIRED_SHARE * total:
        if result.match and not result.outputs:
            result.match, result.verdict = False, "Inconclusive: no outputs could be compared."
        result.verdict += f" Too little pairs up to judge the steps: {paired} of {total} tensors."


def _unpaired(side: Activations, paired: Iterable[str]) -> list[str]:
    """The tensors without a partner. A rearranged or cast copy of a paired tensor has one."""
    groups = set(map(side.original, paired))
    return [group for group in side.computed if group not in groups]


def _unmatched_tail(result: Diff, a: Activations, b: Activations) -> list[str]:
    """B's unpaired tensors after the last pair that have the size of such a tensor of A."""

    def beyond(side: Activations, unpaired: list[str], paired: list[str]) -> list[str]:
        before = {f for name in paired for f in nx.ancestors(side.dataflow, side.group[name])}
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


def format_error(error: float) -> str:
    """A relative error as text: a percentage, or scientific notation if it is extreme."""
    return percent(error) if 1e-3 <= error < 100 else f"{error:.1e}" if error else "0"


def _lost_outputs(result: Diff, a: Activations, b: Activations) -> list[str]:
    """A's outputs that B lacks. Only models count, since a recording may hold just some."""
    if not (a.has_graph and b.has_graph):
        return []
    paired = {a.group[pair.reference] for pair in (*result.outputs, *result.pairs)}
    return [name for name in a.outputs if a.group[name] not in paired | a.ignored]


def _rounding_limit(a: Activations, b: Activations) -> float:
    """The largest output error that rounding alone can explain."""
    types = {x.dtype for side in (a, b) for x in side.values.values() if measure.is_float(x)}
    coarse = any(measure.spacing(dtype) > measure.FLOAT32_EPS for dtype in types)
    return _HALF_LIMIT if coarse or a.uses_tf32 or b.uses_tf32 else _SINGLE_LIMIT
