"""Finds the way again in a recording, where a wrong step has left the values unrelated.

A recording has no graph to follow. But a recorded tensor belongs in the place from which the
pupil computes those that were recorded after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np

from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.pairing.distances import Likeness, Link
from graphtap.analysis.diff.pairing.layouts import layouts
from graphtap.errors import ModelError

if TYPE_CHECKING:
    from graphtap.analysis.diff.local_errors.replay import Lesson

# The places that are tried for a tensor, and how many tensors are computed from each.
_PLACES, _AHEAD = 24, 80
_EXACT = 1e-3


def bridge(lesson: Lesson, settled: set[str]) -> Link | None:
    """A link for one recorded tensor. `settled` gains those that were tried."""
    teacher, pupil = lesson.teacher, lesson.pupil
    partners = {name: teacher.family[link.partner] for name, link in lesson.links.items()}
    # Of two tensors with one partner, the later may be a step that wrongly does nothing.
    sound = {partners[n]: n for n in reversed(partners) if lesson.error(n) < noise.MOST}
    ends = {pupil.family[name] for name in pupil.outputs}
    if len(sound) == len(set(partners.values())) and ends <= {pupil.family[n] for n in partners}:
        return None
    lost = [name for name in teacher.computed if name not in sound and name not in teacher.ignored]
    for options, before, after in _gaps(lesson, lost, sound, settled):
        done = {pupil.family[name] for name in before}
        done |= {family for start in done for family in nx.ancestors(pupil.flow, start)}
        later = [pupil.family[name] for name in after]
        done |= {family for start in later for family in nx.descendants(pupil.flow, start)}
        sizes = {np.size(teacher.values[name]) for name in options}
        places = [f for f in pupil.computed if f not in done and np.size(lesson.values[f]) in sizes]
        best: tuple[int, Link] | None = None
        for tensor in places[:_PLACES]:
            for count, link in _outcomes(lesson, tensor, options, lost):
                best = (count, link) if count > (best[0] if best else 0) else best
            if best is not None:
                settled.add(best[1].partner)
                return best[1]
    return None


def _gaps(
    lesson: Lesson, lost: list[str], sound: dict[str, str], settled: set[str]
) -> Iterator[tuple[list[str], list[str], list[str]]]:
    """Recorded tensors to find a place for, with the pupil's tensors before and after it."""
    if not lesson.teacher.ordered:
        pinned = [name for name, link in lesson.links.items() if link.partner in settled]
        yield [name for name in lost if name not in settled], [*sound.values(), *pinned], []
        return
    before, computed = list[str](), lesson.teacher.computed
    for name, following in itertools.pairwise(computed):
        if name in sound:
            before.append(sound[name])
        elif name not in settled and name in lost and following in lost:
            settled.add(name)
            rest = computed[computed.index(name) :]
            exact = (sound[n] for n in rest if n in sound)
            yield [name], before, [n for n in exact if lesson.error(n) < _EXACT][:_AHEAD]


def _outcomes(
    lesson: Lesson, tensor: str, options: list[str], lost: list[str]
) -> Iterator[tuple[int, Link]]:
    """For each way to feed a tensor, how many of the `lost` tensors come out."""
    teacher, pupil, own = lesson.teacher, lesson.pupil, lesson.values[tensor]
    later = nx.descendants(pupil.flow, tensor)
    after = [family for family in pupil.computed if family in later][:_AHEAD]
    if not after or not lesson.trial():
        return
    later.add(tensor)
    # Where a tensor that is tried here has been put by a guess, it spoils what follows.
    for name in (n for n in lesson.fed if teacher.family[lesson.links[n].partner] in options):
        later |= {pupil.family[name], *nx.descendants(pupil.flow, pupil.family[name])}
    given = lesson.known_outside(later, [n for n in lesson.fed if pupil.family[n] in later])
    try:
        replay = pupil.compile(after, [*given, tensor])
        for partner in [name for name in options if np.size(teacher.values[name]) == own.size][:32]:
            others = [name for name in lost if name != partner]
            for layout in layouts(teacher.values[partner].shape, own.shape)[:3]:
                link = Link(tensor, partner, layout)
                found = Likeness(teacher, pupil, replay(given | {tensor: lesson.food(link)}))
                yield found.matched(others), link
    except ModelError:
        return
