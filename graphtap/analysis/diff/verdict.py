"""Whether two sides match, and the sentence that says so."""

from __future__ import annotations

import math
from collections.abc import Iterable

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.found import Diff
from graphtap.analysis.diff.sides import Side
from graphtap.analysis.diff.steps import Stretch
from graphtap.analysis.diff.weights import percent
from graphtap.errors import listing

# With a smaller share of the smaller side paired, a culprit stands for a long stretch of nodes.
_ENOUGH = 0.3
# How far rounding alone may move the outputs, in float32 and in half precision.
_SINGLE_LIMIT, _HALF_LIMIT = 1e-3, 0.05


def list_unpaired(found: Diff, a: Side, b: Side, stretches: Iterable[Stretch]) -> None:
    """A tensor that only rearranges or casts a paired one counts as paired."""
    pairs = [*found.pairs, *found.outputs]
    for side, names, unpaired in (
        (a, [pair.reference for pair in pairs], found.unpaired_a),
        (b, [pair.tensor for pair in pairs], found.unpaired_b),
    ):
        paired = set(map(side.original, names))
        unpaired += [family for family in side.computed if family not in paired]


def give(found: Diff, a: Side, b: Side, tolerance: float | None) -> None:
    lost = _lost_outputs(found, a, b)
    error = found.output_error
    subject = "the outputs differ"
    if error is None and found.pairs:
        error, subject = found.pairs[-1].total_error, "the last pair differs"
    if error is None:
        found.verdict = "Inconclusive: no tensor of one side pairs with one of the other."
        return
    size = f"{subject} by {shown(error)}" if error else subject.replace("differs", "is equal")
    size = size.replace("differ", "are equal") if not error else size
    if error == math.inf:
        size = f"{subject} in shape, or by NaN or infinity"
    count = len(found.culprits)
    steps = f"{count} culprit{'s' * (count != 1)}"
    if lost:
        found.verdict = f"Drift: B has nothing for A's output {listing(map(repr, lost), 3)}."
    elif tolerance is not None:
        found.match = error <= tolerance
        word, side = ("Match", "within") if found.match else ("Drift", "beyond")
        found.verdict = f"{word}: {size}, {side} the tolerance of {shown(tolerance)}."
    elif count:
        found.verdict = f"Drift: {size}, with {steps}."
    elif error > _limit(a, b):
        found.verdict = f"Drift: {size}, though no single step adds more than rounding can."
    else:
        found.match = True
        found.verdict = f"Match: {size}, and no step adds more than rounding."
    paired, total = min(
        (
            (len(s.computed) - len(left), len(s.computed))
            for s, left in ((a, found.unpaired_a), (b, found.unpaired_b))
        ),
        key=lambda counts: -counts[0] / max(counts[1], 1),
    )
    if paired < _ENOUGH * total:
        found.verdict += f" Too little pairs up to tell where: {paired} of {total} tensors."
        if found.match and not found.outputs:
            found.match = False
            found.verdict = (
                f"Inconclusive: only {paired} of {total} tensors pair up, and no outputs."
            )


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
