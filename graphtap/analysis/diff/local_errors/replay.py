"""Local errors: what each step of one side, the pupil, makes of the values of the other.

One run gives them all. Every paired tensor is computed, but what reads it gets the teacher's value.
That run also tests the alignment: behind a wrong step the values agree again, so that they pair
what structure could only guess, while a wrong pair spoils the step after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import networkx as nx
import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.activations.model_run import Run
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.relocation import bridge
from graphtap.analysis.diff.local_errors.steps import Step, steps
from graphtap.analysis.diff.pairing.alignment import Aligner
from graphtap.analysis.diff.pairing.distances import Likeness, Link
from graphtap.analysis.diff.pairing.layouts import layouts, positions
from graphtap.errors import ModelError
from graphtap.graph import topology
from graphtap.graph.topology import name_of

_ROUNDS, _REPAIRS, _TRIALS = 12, 8, 120
# How many steps apart two differences may be and still be tried as one that cancels.
_HORIZON = 10
# A guess can end a few steps early, as before the bias that belongs to a layer.
_AHEAD = 2


class Lesson:
    """After `settle`, `values` holds what the pupil computes when it is fed through `links`."""

    def __init__(self, teacher: Side, pupil: Run, fixed: Iterable[Link], first: Likeness) -> None:
        self.teacher, self.pupil, self.likeness = teacher, pupil, first
        self.links: dict[str, Link] = {}
        self.values = dict(pupil.values)
        self.fed: dict[str, Any] = {}
        self.steps: dict[str, Step] = {}
        self._aligner = Aligner(teacher, pupil)
        self._fixed = {link.tensor: link for link in fixed}
        self._pinned: dict[str, Link] = {}
        self._banned = set(pupil.ignored)
        self._errors: dict[str, float] = {}
        self._tried: set[tuple[Link, tuple[Link | None, ...]]] = set()
        self._bridged: set[str] = set()
        self._trials = _TRIALS

    def settle(self) -> None:
        self._align()
        for _ in range(_REPAIRS):
            if not (self._bridge() or self._repair()):
                break
            self._align()

    def error(self, tensor: str) -> float:
        if tensor not in self._errors:
            self._errors[tensor] = measure.error(self.target(tensor), self.values[tensor])
        return self._errors[tensor]

    def target(self, tensor: str) -> Any:
        return self.links[tensor].bring(self.teacher)

    def suspects(self) -> list[Step]:
        """The steps whose error is more than a well-conditioned step's rounding."""
        steps = self.steps.items()
        return [
            step
            for name, step in steps
            if self.error(name) and self.error(name) > noise.bound(step)
        ]

    def _align(self) -> None:
        seen: list[dict[str, Link]] = []
        while len(seen) < _ROUNDS:
            pinned = (self._pinned | self._fixed).values()
            links = self._aligner.align(self.likeness, pinned, self._banned, self.fed)
            if links in seen:
                break
            try:
                self._feed(links)
            except ModelError:
                # A graph with fixed sizes cannot go on from a tensor of another size.
                resized = {name for name in links if self._resizes(links[name])} - self._banned
                if not resized:
                    raise
                self._banned |= resized
                continue
            seen.append(links)
        self.steps = steps(self.teacher, self.pupil, self.links)

    def _resizes(self, link: Link) -> bool:
        own, theirs = self.values[link.tensor], self.teacher.values[link.partner]
        return measure.is_float(own) and measure.is_float(theirs) and own.size != theirs.size

    def food(self, link: Link) -> Any:
        """The teacher's value, with the pupil's own stand-in for minus infinity."""
        value, own = link.bring(self.teacher), self.values[link.tensor]
        if value.shape == own.shape and (low := measure.masked(value)) is not None:
            mine = measure.masked(own)
            return value if mine is None else np.where(low & mine, own, value)
        return value

    def _feeds(self, link: Link) -> bool:
        """Whether what reads a tensor is to get its partner's value."""
        floats = self.values[link.tensor], self.teacher.values[link.partner]
        is_end = link.tensor in self._fixed and link.tensor in self.pupil.outputs
        if link.tensor in self.pupil.inputs or (is_end and self._resizes(link)):
            return False
        return all(map(measure.is_float, floats))

    def _feed(self, links: Mapping[str, Link]) -> None:
        """Run again only what reads something new."""
        fed = {
            name: self.fed[name] if link == self.links.get(name) else self.food(link)
            for name, link in links.items()
            if (name in self.fed if link == self.links.get(name) else self._feeds(link))
        }
        before = self.values | self.fed
        changed = {name for name in fed if not _same(fed[name], before[name])}
        changed |= self.fed.keys() - fed.keys()
        resized = any(np.shape(before[n]) != np.shape(fed.get(n, self.values[n])) for n in changed)
        stale = self._downstream(changed, fed, resized)
        if stale:
            known = {name: value for name, value in self.values.items() if name not in stale}
            self.values = self.values | self.pupil.replay(stale, known | fed)
            self.likeness = Likeness(self.teacher, self.pupil, self.values)
        kept = (n for n in self._errors if n not in stale and links.get(n) == self.links[n])
        self._errors = {name: self._errors[name] for name in kept}
        self.links, self.fed = dict(links), fed

    def _downstream(
        self, changed: set[str], fed: Mapping[str, Any], resized: bool
    ) -> dict[str, None]:
        stale, changed = {}, set(changed)
        for node in self.pupil.subject.nodes:
            if node.op_type in ("Shape", "Size") and not resized:
                continue
            if not changed.isdisjoint(map(name_of, topology.reads(node))):
                names = list(map(name_of, topology.outputs_of(node)))
                stale.update(dict.fromkeys(name for name in names if name in self.values))
                changed.update(name for name in names if name not in fed)
        return stale

    def _repair(self) -> bool:
        """Try other pairings around each suspect, and keep those that clear it."""
        suspects = {step.link.tensor: step for step in self.suspects()}
        loose = [n for n, step in suspects.items() if n not in self._fixed and not step.quantises]
        touched: set[str] = set()
        for name, step in suspects.items():
            earlier = self._before(name, loose)
            case = step.link, tuple(map(self.links.get, (*step.pupil.sources, *earlier)))
            if case in self._tried or not touched.isdisjoint([name, *earlier[:1]]):
                continue
            self._tried.add(case)
            try:
                touched |= (
                    self._release(step, earlier)
                    or self._reseat(step, earlier)
                    or self._advance(step)
                )
            except ModelError:
                continue
        return bool(touched)

    def _bridge(self) -> bool:
        link = None if self.teacher.wired else bridge(self, self._bridged)
        if link is not None:
            self._pinned[link.tensor] = link
        return link is not None

    def _before(self, tensor: str, among: Iterable[str]) -> list[str]:
        """Those of some tensors that `tensor` is computed from, the nearest first."""
        pupil = self.pupil
        near = nx.single_source_shortest_path_length(
            pupil.flow.reverse(copy=False), pupil.family[tensor], _HORIZON
        )
        found = [n for n in among if n != tensor and pupil.family[n] in near]
        return sorted(found, key=lambda name: near[pupil.family[name]])[:6]

    def trial(self) -> bool:
        """Whether the budget allows one more experiment."""
        self._trials -= 1
        return self._trials >= 0

    def _release(self, step: Step, earlier: list[str]) -> set[str]:
        """Unpair tensors before a step, if it does better on the pupil's own values for them.

        The sides then take different ways to one result, as when a scale is moved into a weight.
        """
        name, pupil = step.link.tensor, self.pupil
        above = nx.ancestors(pupil.flow, pupil.family[name]) | {pupil.family[name]}
        between: set[str] = set()
        for start in map(pupil.family.__getitem__, earlier):
            between |= above & (nx.descendants(pupil.flow, start) | {start})
            if not self.trial():
                break
            freed = [n for n in self.links if pupil.family[n] in between and n != name]
            found = pupil.replay([name, *freed], self.known_outside(between, freed))
            left = measure.error(self.target(name), found[name])
            if left < 0.2 * self.error(name):
                limit = 3 * max(left, noise.bound(step))
                wrong = {n for n in freed if measure.error(self.target(n), found[n]) > limit}
                wrong -= self._fixed.keys()
                self._banned |= {pupil.family[n] for n in wrong}
                self._pinned = {n: link for n, link in self._pinned.items() if n not in wrong}
                return wrong and {name, *wrong}
        return set()

    def known_outside(self, families: set[str], freed: Iterable[str]) -> dict[str, Any]:
        family = self.pupil.family
        known = {name: x for name, x in self.values.items() if family[name] not in families}
        return known | {name: self.fed[name] for name in self.fed.keys() - set(freed)}

    def _reseat(self, step: Step, earlier: list[str]) -> set[str]:
        """Pair a tensor just before a step with whichever of the teacher's makes the step right."""
        if step.quantises:
            return set()
        name, pupil, stretch = step.link.tensor, self.pupil, step.pupil
        inside = [n for n in stretch.made if pupil.family[n] == n != pupil.family[name]]
        for tensor in [*(n for n in earlier if n in stretch.sources), *reversed(inside)]:
            options = list(itertools.islice(self._partners(step, tensor), 16))
            if not options or tensor in self._banned or not self.trial():
                continue
            given = {n: x for n, x in self.values.items() if n not in stretch.made} | self.fed
            replay = pupil.compile([name], [*given, tensor])
            for link in options:
                left = measure.error(
                    self.target(name), replay(given | {tensor: self.food(link)})[name]
                )
                if left < max(noise.bound(step), 0.01 * min(self.error(name), 1)):
                    self._pinned[tensor] = link
                    return {name, tensor}
        return set()

    def _advance(self, step: Step) -> set[str]:
        """Move a pair on to a tensor just after it, if that is the one which agrees."""
        name, pupil, theirs = step.link.tensor, self.pupil, self.teacher.values[step.link.partner]
        family, paired = pupil.family[name], {pupil.family[other] for other in self.links}
        if step.quantises or name in self._fixed or not measure.is_float(theirs):
            return set()
        near = nx.single_source_shortest_path_length(pupil.flow, family, _AHEAD)
        options = [f for f in near if f not in paired and np.size(self.values[f]) == theirs.size]
        options = [f for f in options if f not in self._banned]
        if not options or not self.trial():
            return set()
        found = pupil.replay(options, self.known_outside(set(near), [name]))
        for tensor in options:
            for layout in layouts(theirs.shape, found[tensor].shape)[:4]:
                if measure.error(layout.apply(theirs), found[tensor]) < 0.01 * min(
                    self.error(name), 0.1
                ):
                    self._pinned.pop(name, None)
                    self._pinned[tensor] = Link(tensor, step.link.partner, layout)
                    self._banned.add(family)
                    return {name, tensor}
        return set()

    def _partners(self, step: Step, tensor: str) -> Iterator[Link]:
        teacher, theirs = self.teacher, step.teacher
        own = self.values[tensor]
        names = [*reversed(theirs.made), *theirs.sources]
        if not isinstance(teacher, Run):
            names = list(self._aligner.theirs.above(teacher.family[theirs.tensor]))
        for partner in names:
            value = teacher.values[partner]
            if not measure.is_float(value) or not measure.is_float(own):
                continue
            if teacher.family[partner] == partner != teacher.family[theirs.tensor]:
                for layout in layouts(value.shape, own.shape)[:4]:
                    if (link := Link(tensor, partner, layout)) != self.links.get(tensor):
                        yield link


def _same(a: Any, b: Any) -> bool:
    if a is b or np.shape(a) != np.shape(b):
        return a is b
    few = positions(np.size(a))[:16]
    return measure.error(np.take(a, few), np.take(b, few)) == 0 == measure.error(a, b)
