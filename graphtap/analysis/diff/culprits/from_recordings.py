"""Finds the culprit between two recordings: the first layer at which the error jumps.

Nothing is replayed, so B is always the candidate and A the reference.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.causes.evidence import StepEvidence
from graphtap.analysis.diff.causes.explain import explain
from graphtap.analysis.diff.causes.symptoms import is_activation
from graphtap.analysis.diff.local_errors.noise import MAX_NOISE
from graphtap.analysis.diff.local_errors.steps import Segment
from graphtap.analysis.diff.pairing.distances import Distances
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.analysis.diff.result import Culprit, Diff, Pair
from graphtap.graph.layers.outline import natural

# Rounding errors grow from layer to layer, but not by this factor in one.
_JUMP, _BIG_JUMP = 8, 100
# In units of the last place: what one layer of another framework may add.
_ULPS, _HALF_ULPS = 16, 4
# Until an error is this many times the noise, an ill-conditioned layer can be its cause.
_CERTAIN = 10
# The most right layers, of a parallel branch, that may lie between a wrong layer and the jump.
_BRANCH = 24


def fill(
    result: Diff, distances: Distances, pairs: dict[str, TensorPair], ends: Sequence[TensorPair]
) -> None:
    """Set the result's pairs, outputs and culprit. `ends` pairs the outputs."""
    a, b = distances.reference, distances.candidate
    jumps = _compare(result, a, b, pairs)
    if jumps and (missed := _missed_pairs(distances, pairs, jumps[0])):
        pairs = {name: pair for name in b.values if (pair := missed.get(name, pairs.get(name)))}
        jumps = _compare(result, a, b, pairs)
    reported_pairs = {reported.tensor: reported for reported in result.pairs}
    result.outputs = [reported_pairs[end.tensor] for end in ends]
    if not jumps:
        return
    reported = _after_flattening(result.pairs, jumps[0], a, b)
    expected = pairs[reported.tensor].partner_value(a)
    evidence = StepEvidence(
        Segment(a, reported.reference),
        Segment(b, reported.tensor),
        expected,
        b.values[reported.tensor],
    )
    cause = "; ".join(finding.text for finding in explain(evidence))
    if reported.tensor in b.inputs:
        cause = "the recordings were made from different inputs"
    tensor = _before_reshaping(b, reported.tensor, pairs)
    producer = b.producers[tensor]
    result.culprits = [
        Culprit(producer.node, producer.layer, tensor, producer.kind, cause, 1.0, reported)
    ]
    if jumps[1:]:
        result.notes.append(f"The error jumps again at {jumps[1].layer}.")


def _after_flattening(
    reported_pairs: list[Pair], jump: Pair, a: Activations, b: Activations
) -> Pair:
    """The dense layer after a jump that only flattens in another order, or else the jump itself.

    The order would do no harm if that layer's weight were made for it.
    """
    in_a, in_b = a.values[jump.reference], b.values[jump.tensor]
    if not (measure.is_float(in_a) and measure.is_float(in_b) and in_a.ndim == in_b.ndim == 2):
        return jump
    if measure.error(np.sort(measure.wide(in_a)), np.sort(measure.wide(in_b))) > 0.01 * min(
        jump.total_error, 1
    ):
        return jump
    later = itertools.islice(reported_pairs, reported_pairs.index(jump), None)
    weighted = (x for x in itertools.islice(later, 3) if b.weights(x.tensor))
    return next((x for x in weighted if b.producers[x.tensor].kind == "linear"), jump)


def _before_reshaping(b: Activations, tensor: str, pairs: Mapping[str, TensorPair]) -> str:
    """The unpaired tensor that `tensor` only reshapes, if any, since its layer made the error."""
    for earlier in b.reads[b.group[tensor]]:
        flat = (np.ravel(b.values[name]) for name in (earlier, tensor))
        if earlier not in pairs and not measure.error(*flat):
            return _before_reshaping(b, earlier, pairs)
    return tensor


def _compare(
    result: Diff, a: Activations, b: Activations, pairs: Mapping[str, TensorPair]
) -> list[Pair]:
    """Set the result's pairs, and return those at which the error jumps."""
    reported_pairs = {}
    for name, pair in pairs.items():
        producer, error = b.producers[name], measure.error(pair.partner_value(a), b.values[name])
        reported_pairs[name] = Pair(name, pair.partner, producer.node, producer.layer, error)
    noise = {name: _noise(a.values[pair.partner], b.values[name]) for name, pair in pairs.items()}
    order = _order(a, b, reported_pairs, noise, result.notes)
    built_in = _built_in_activations([reported_pairs[name] for name in order], a, b, pairs)
    order = [name for name in order if name not in built_in]
    result.pairs = [reported_pairs[name] for name in order]
    # A float32 tensor that is computed from float16 ones is no finer than they are.
    floors = np.maximum.accumulate([noise[name] for name in order]).tolist()
    return list(_jumps(result.pairs, floors, a, b, pairs))


def _missed_pairs(
    distances: Distances, pairs: Mapping[str, TensorPair], jump: Pair
) -> dict[str, TensorPair]:
    """Pairs for B's tensors shortly before a jump that are too wrong to have found a partner.

    They are paired by size, and only if the sides seem to record the same layers. A layer that
    wrongly does nothing counts too, since it got the partner of the layer before it.
    """
    a, b = distances.reference, distances.candidate
    if not (a.ordered and b.ordered):
        return {}
    in_b = _before(b, jump.tensor)
    missed = [name for name in in_b if name not in pairs and name not in b.ignored]
    following = dict(itertools.pairwise(a.values))
    for earlier, name in reversed(list(itertools.pairwise(n for n in in_b if n in pairs))):
        partner = pairs[name].partner
        if measure.error(b.values[earlier], b.values[name]):
            break
        if partner == pairs[earlier].partner and _computes_before_jump(
            a, partner, following.get(partner), jump
        ):
            missed.append(name)
    missed.sort(key={name: i for i, name in enumerate(in_b)}.__getitem__)
    in_step = [np.size(a.values[x]) for x in a.members] == [np.size(b.values[x]) for x in b.members]
    if not missed or (len(in_b) - in_b.index(missed[0]) - len(missed) > _BRANCH and not in_step):
        return {}
    taken = {a.group[pairs[name].partner] for name in in_b if name in pairs} | a.ignored
    left = [name for name in _before(a, jump.reference) if name not in taken]
    if _sizes(a, left) != _sizes(b, missed) and _sizes(a, a.members) != _sizes(b, b.members):
        return {}
    found, free = {}, defaultdict[int, deque[str]](deque)
    for name in a.members:
        if name not in taken:
            free[np.size(a.values[name])].append(name)
    for name in missed:
        if fitting := free[np.size(b.values[name])]:
            found[name] = distances.between(name, fitting.popleft())
    return found


def _computes_before_jump(a: Activations, name: str, following: str | None, jump: Pair) -> bool:
    """Whether A changes the tensor `name` before it reaches the jump."""
    if following is None or following == jump.reference:
        return False
    return 0 < measure.error(a.values[name], a.values[following]) < math.inf


def _before(side: Activations, end: str) -> list[str]:
    return list(itertools.takewhile(side.group[end].__ne__, side.members))


def _sizes(side: Activations, names: Iterable[str]) -> list[int]:
    return sorted(np.size(side.values[name]) for name in names)


def _noise(*arrays: object) -> float:
    spacings = [measure.spacing(x.dtype) for x in arrays if measure.is_float(x)]
    spacing = max([measure.FLOAT32_EPS, *spacings])
    return min(spacing * (_ULPS if spacing == measure.FLOAT32_EPS else _HALF_ULPS), MAX_NOISE)


def _jumps(
    reported_pairs: Sequence[Pair],
    floors: Sequence[float],
    a: Activations,
    b: Activations,
    pairs: Mapping[str, TensorPair],
) -> Iterator[Pair]:
    """The pairs whose error is far above their noise `floors` and above all earlier errors."""
    level, ratio = 0.0, _JUMP
    # For each pair, the largest error after it.
    errors = [reported.total_error for reported in reported_pairs]
    peaks = [*reversed(list(itertools.accumulate(errors[:0:-1], max))), math.inf]
    for reported, floor, later in zip(reported_pairs, floors, peaks, strict=False):
        error = reported.total_error
        # If all that follows agrees again, the sides only took different ways to one result.
        agrees_later = later < max(floor, 3 * level) and later < 0.01 * error
        if agrees_later and reported.tensor not in b.outputs:
            continue
        if error > floor and (error > ratio * level or (ratio == _JUMP and error > 500 * floor)):
            left = 1.0
            if error < _CERTAIN * floor and measure.is_float(b.values[reported.tensor]):
                _, left = measure.gain(
                    pairs[reported.tensor].partner_value(a), b.values[reported.tensor]
                )
            if error >= min(_CERTAIN * floor, MAX_NOISE) or left < 0.7:
                yield reported
                ratio = _BIG_JUMP
        level = max(level, error)


def _built_in_activations(
    reported_pairs: Sequence[Pair], a: Activations, b: Activations, pairs: Mapping[str, TensorPair]
) -> set[str]:
    """B's tensors that differ only by an activation which one side's layer has built in.

    The other side applies it later, unrecorded. If it did not, the next pair would disagree too.
    """
    found, after = set(), math.inf
    for reported in reversed(reported_pairs):
        in_b, in_a = b.values[reported.tensor], pairs[reported.tensor].partner_value(a)
        inner = reported.tensor not in b.outputs and after < 0.01 * reported.total_error < math.inf
        if inner and (is_activation(in_b, in_a) or is_activation(in_a, in_b)):
            found.add(reported.tensor)
        else:
            after = reported.total_error
    return found


def _order(
    a: Activations,
    b: Activations,
    reported_pairs: Mapping[str, Pair],
    noise: Mapping[str, float],
    notes: list[str],
) -> list[str]:
    """The paired tensors in the order of execution, which is guessed if neither side keeps it."""
    if b.ordered:
        return list(reported_pairs)
    if a.ordered:
        position = {name: i for i, name in enumerate(a.values)}
        return sorted(
            reported_pairs, key=lambda name: (position[reported_pairs[name].reference], -len(name))
        )
    notes.append(
        "Neither file keeps the order of its tensors, so that was guessed from their names and "
        "errors. An .npz file keeps it."
    )
    wrong: dict[tuple[str, ...], set[bool]] = defaultdict(set)
    paths = {name: tuple(name.replace("/", ".").split(".")) for name in reported_pairs}
    sizes: dict[tuple[str, ...], int] = defaultdict(int)
    for name, path in paths.items():
        for depth in range(1, len(path) + 1):
            wrong[path[:depth]].add(reported_pairs[name].total_error > _CERTAIN * noise[name])
            sizes[path[:depth]] = max(sizes[path[:depth]], np.ndim(b.values[name]))

    def key(name: str) -> list[tuple[object, ...]]:
        """Sort right modules before partly right ones, and each module after its parts."""
        prefixes = (paths[name][: depth + 1] for depth in range(len(paths[name])))
        ranks = [
            ((True in wrong[p]) + (False not in wrong[p]), -sizes[p], natural(p[-1]))
            for p in prefixes
        ]
        return [*ranks, (3,)]

    return sorted(reported_pairs, key=key)
