"""Finds the culprit between two recordings: the first layer at which the error jumps."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.causes.graph_differences import Case, explain
from graphtap.analysis.diff.causes.symptoms import is_activation
from graphtap.analysis.diff.local_errors.noise import MOST
from graphtap.analysis.diff.local_errors.steps import Stretch
from graphtap.analysis.diff.pairing.distances import Likeness, Link
from graphtap.analysis.diff.result import Culprit, Diff, Pair
from graphtap.graph.layers.outline import natural

# Rounding errors grow from layer to layer, but not by this factor in one.
_JUMP, _BIG_JUMP = 8, 100
# In units of the last place: what one layer of another framework may add.
_ULPS, _HALF_ULPS = 16, 4
# Until an error is this many times the noise, an ill-conditioned layer can be its cause.
_CERTAIN = 10
# So many right layers, of a parallel branch, may lie between a wrong one and the jump.
_BRANCH = 24


def fill(found: Diff, likeness: Likeness, links: dict[str, Link], ends: Sequence[Link]) -> None:
    a, b = likeness.teacher, likeness.pupil
    jumps = _compare(found, a, b, links)
    if jumps and (strays := _strays(likeness, links, jumps[0])):
        links = {name: link for name in b.values if (link := strays.get(name, links.get(name)))}
        jumps = _compare(found, a, b, links)
    pairs = {pair.tensor: pair for pair in found.pairs}
    found.outputs = [pairs[end.tensor] for end in ends]
    if not jumps:
        return
    pair = jumps[0]
    expected = links[pair.tensor].bring(a)
    case = Case(
        Stretch(a, pair.reference), Stretch(b, pair.tensor), expected, b.values[pair.tensor]
    )
    cause = "; ".join(finding.text for finding in explain(case))
    if pair.tensor in b.inputs:
        cause = "the recordings were made from different inputs"
    tensor = _before_reshaping(b, pair.tensor, links)
    place = b.places[tensor]
    found.culprits = [Culprit(place.node, place.layer, tensor, place.kind, cause, 1.0, pair)]
    if jumps[1:]:
        found.notes.append(f"The error jumps again at {jumps[1].layer}.")


def _before_reshaping(b: Side, tensor: str, links: Mapping[str, Link]) -> str:
    """A may hold a layer's result only as it is flattened, but the error is still the layer's."""
    for earlier in b.reads[b.family[tensor]]:
        flat = (np.ravel(b.values[name]) for name in (earlier, tensor))
        if earlier not in links and not measure.error(*flat):
            return _before_reshaping(b, earlier, links)
    return tensor


def _compare(found: Diff, a: Side, b: Side, links: Mapping[str, Link]) -> list[Pair]:
    """Set the pairs, and return those at which the error jumps."""
    pairs = {}
    for name, link in links.items():
        place, error = b.places[name], measure.error(link.bring(a), b.values[name])
        pairs[name] = Pair(name, link.partner, place.node, place.layer, error)
    noise = {name: _noise(a.values[link.partner], b.values[name]) for name, link in links.items()}
    order = _order(a, b, pairs, noise, found.notes)
    detours = _detours([pairs[name] for name in order], a, b, links)
    order = [name for name in order if name not in detours]
    found.pairs = [pairs[name] for name in order]
    # A float32 tensor that is computed from float16 ones is no finer than they are.
    floors = np.maximum.accumulate([noise[name] for name in order]).tolist()
    return list(_jumps(found.pairs, floors, a, b, links))


def _strays(likeness: Likeness, links: Mapping[str, Link], jump: Pair) -> dict[str, Link]:
    """Partners for B's tensors shortly before a jump that are too wrong to have found one.

    They get one only if the sides seem to record the same layers. A layer that does nothing is a
    stray too, since it has the partner of the one before it.
    """
    a, b = likeness.teacher, likeness.pupil
    if not (a.ordered and b.ordered):
        return {}
    own = _before(b, jump.tensor)
    strays = [name for name in own if name not in links and name not in b.ignored]
    following = dict(itertools.pairwise(a.values))
    for earlier, name in reversed(list(itertools.pairwise(n for n in own if n in links))):
        partner = links[name].partner
        if measure.error(b.values[earlier], b.values[name]):
            break
        if partner == links[earlier].partner and _goes_on(a, partner, following.get(partner), jump):
            strays.append(name)
    strays.sort(key=own.index)
    if not strays or len(own) - own.index(strays[0]) - len(strays) > _BRANCH:
        return {}
    taken = {a.family[links[name].partner] for name in own if name in links} | a.ignored
    left = [name for name in _before(a, jump.reference) if name not in taken]
    if _sizes(a, left) != _sizes(b, strays) and _sizes(a, a.members) != _sizes(b, b.members):
        return {}
    found, free = {}, [name for name in a.members if name not in taken]
    for name in strays:
        if fitting := [x for x in free if np.size(a.values[x]) == np.size(b.values[name])]:
            found[name] = likeness.between(name, fitting[0])
            free.remove(fitting[0])
    return found


def _goes_on(a: Side, name: str, following: str | None, jump: Pair) -> bool:
    """Whether A does something between a tensor and the jump."""
    if following is None or following == jump.reference:
        return False
    return 0 < measure.error(a.values[name], a.values[following]) < math.inf


def _before(side: Side, end: str) -> list[str]:
    return list(itertools.takewhile(side.family[end].__ne__, side.members))


def _sizes(side: Side, names: Iterable[str]) -> list[int]:
    return sorted(np.size(side.values[name]) for name in names)


def _noise(*arrays: object) -> float:
    spacings = [measure.spacing(x.dtype) for x in arrays if measure.is_float(x)]
    spacing = max([measure.SINGLE, *spacings])
    return min(spacing * (_ULPS if spacing == measure.SINGLE else _HALF_ULPS), MOST)


def _jumps(
    pairs: Sequence[Pair], floors: Sequence[float], a: Side, b: Side, links: Mapping[str, Link]
) -> Iterator[Pair]:
    level, ratio = 0.0, _JUMP
    for index, (pair, floor) in enumerate(zip(pairs, floors, strict=True)):
        error = pair.total_error
        later = max((other.total_error for other in pairs[index + 1 :]), default=math.inf)
        # If all that follows agrees again, the sides only took different ways to one result.
        healed = later < max(floor, 3 * level) and later < 0.01 * error
        if healed and pair.tensor not in b.outputs:
            continue
        if error > floor and (error > ratio * level or (ratio == _JUMP and error > 500 * floor)):
            left = 1.0
            if error < _CERTAIN * floor and measure.is_float(b.values[pair.tensor]):
                _, left = measure.gain(links[pair.tensor].bring(a), b.values[pair.tensor])
            if error >= min(_CERTAIN * floor, MOST) or left < 0.7:
                yield pair
                ratio = _BIG_JUMP
        level = max(level, error)


def _detours(pairs: Sequence[Pair], a: Side, b: Side, links: Mapping[str, Link]) -> set[str]:
    """B's tensors that differ by an activation which one side's layer has built in.

    The other side applies it later, out of sight. Had it forgotten to, the next pair would show it.
    """
    found, after = set(), math.inf
    for pair in reversed(pairs):
        own, theirs = b.values[pair.tensor], links[pair.tensor].bring(a)
        inner = pair.tensor not in b.outputs and after < 0.01 * pair.total_error < math.inf
        if inner and (is_activation(own, theirs) or is_activation(theirs, own)):
            found.add(pair.tensor)
        else:
            after = pair.total_error
    return found


def _order(
    a: Side, b: Side, pairs: Mapping[str, Pair], noise: Mapping[str, float], notes: list[str]
) -> list[str]:
    if b.ordered:
        return list(pairs)
    if a.ordered:
        position = {name: i for i, name in enumerate(a.values)}
        return sorted(pairs, key=lambda name: (position[pairs[name].reference], -len(name)))
    notes.append(
        "Neither file keeps the order of its tensors, so that was guessed from their names and "
        "errors. An .npz file keeps it."
    )
    wrong: dict[tuple[str, ...], list[bool]] = defaultdict(list)
    paths = {name: tuple(name.replace("/", ".").split(".")) for name in pairs}
    sizes: dict[tuple[str, ...], int] = defaultdict(int)
    for name, path in paths.items():
        for depth in range(1, len(path) + 1):
            wrong[path[:depth]].append(pairs[name].total_error > _CERTAIN * noise[name])
            sizes[path[:depth]] = max(sizes[path[:depth]], np.ndim(b.values[name]))

    def key(name: str) -> list[tuple[object, ...]]:
        """Modules that are right, then the one that is partly right. Each comes after its parts."""
        prefixes = (paths[name][: depth + 1] for depth in range(len(paths[name])))
        ranks = [(any(wrong[p]) + all(wrong[p]), -sizes[p], natural(p[-1])) for p in prefixes]
        return [*ranks, (3,)]

    return sorted(pairs, key=key)
