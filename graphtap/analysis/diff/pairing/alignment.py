"""Pairs the tensors of two sides, surest first, so that each pair vouches for its neighbours.

The evidence for a pair is a sum. Values count one point for each digit that agrees, so they
overrule all else wherever the sides still agree. Behind a wrong step they say nothing, and
weights, names, operators and the neighbours that are already paired carry the alignment on.
"""

from __future__ import annotations

import functools
import heapq
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import networkx as nx
import numpy as np

from graphtap.analysis.diff.activations.base import Mark, Side
from graphtap.analysis.diff.pairing.distances import SAME, Likeness, Link
from graphtap.analysis.diff.pairing.layout_choice import TELLING, laid_out
from graphtap.graph.facts import Array
from graphtap.graph.shapes.shape_rules import operators

_WEIGHTS, _NAME, _KIND, _PARENTS, _CHILDREN = 1.0, 0.5, 0.25, 0.6, 0.65
_ENOUGH = 0.55
# Values this close are paired whatever the graphs say.
_CLOSE = 1e-3
# Agreement to this many digits is no chance.
_RESEMBLING = 0.4
# A wrong attribute of these changes the size of their result.
_RESIZING = operators("Conv ConvTranspose MaxPool AveragePool Resize Upsample Pad")
# What a recording calls the input of a layer, which a port may pad before it gets there.
_INPUT = re.compile(r"/.+/input(_\d+)?")
_PRODUCTS = operators("Conv ConvTranspose MatMul")
_ACTIVATIONS = operators("Relu LeakyRelu PRelu Elu Selu Gelu Clip Sigmoid Tanh Softplus Mish")
_ACTIVATIONS |= operators("Swish HardSwish HardSigmoid")


class _Reach:
    """The families near each family of a side, and how many steps away they are."""

    def __init__(self, side: Side, steps: int) -> None:
        self._side = side
        # A copy is no step of its own.
        flow: nx.DiGraph[str] = nx.DiGraph()
        flow.add_nodes_from(f for f in side.flow if f not in side.copies)
        flow.add_edges_from((side.original(u), v) for u, v in side.flow.edges if v in flow)
        self.flow, self._steps = flow, steps
        self.index = {family: i for i, family in enumerate(flow)}
        self.below = functools.cache(functools.partial(self._around, flow))
        self.above = functools.cache(functools.partial(self._around, flow.reverse()))

    def _around(self, flow: nx.DiGraph[str], family: str) -> dict[str, int]:
        found = nx.single_source_shortest_path_length(flow, family, self._steps)
        return {other: steps for other, steps in found.items() if steps}

    @functools.cached_property
    def first(self) -> dict[str, int]:
        """The families near the start, which a recording may have no input to mark."""
        roots = [f for f in self.flow if not self.flow.pred[f]] if self._side.ordered else []
        found: dict[str, int] = {}
        for root in roots:
            found |= self.below(root) if root in self._side.inputs else {root: 1}
        return found

    @functools.cached_property
    def last(self) -> dict[str, int]:
        ends = [f for f in self.flow if not self.flow.succ[f] and f not in self._side.inputs]
        return dict.fromkeys(ends if self._side.ordered else (), 1)

    @functools.cached_property
    def follows(self) -> Array:
        """Whether the family of each row is computed from that of each column."""
        found = np.zeros((len(self.index),) * 2, bool)
        for family, row in self.index.items():
            for parent in map(self.index.__getitem__, self.flow.pred[family]):
                found[row] |= found[parent]
                found[row, parent] = self._side.ordered
        return found


class Aligner:
    """What stays the same while two sides are aligned again and again."""

    def __init__(self, teacher: Side, pupil: Side) -> None:
        self.teacher, self.pupil = teacher, pupil
        # One step of a recording can be many of a graph.
        self.theirs = _Reach(teacher, 12 if teacher.wired and not pupil.wired else 4)
        self.own = _Reach(pupil, 12 if pupil.wired and not teacher.wired else 4)
        self.by_mark: dict[Mark, list[str]] = defaultdict(list)
        for family in self.theirs.flow:
            for mark in teacher.marks.get(family, ()):
                self.by_mark[mark].append(family)

    def align(
        self,
        likeness: Likeness,
        pinned: Iterable[Link],
        banned: Collection[str],
        fed: Iterable[str] = (),
    ) -> dict[str, Link]:
        """One link for each family that has a partner, and the `pinned` ones, by tensor.

        `fed` are the tensors whose readers got the teacher's values, in the run of `likeness`.
        """
        matching = _Matching(self, likeness, banned, {self.pupil.original(name) for name in fed})
        links = {link.tensor: link for link in pinned}
        for link in links.values():
            if link.tensor in self.own.index or self.pupil.family[link.tensor] in self.own.index:
                matching.accept(self.pupil.family[link.tensor], self.teacher.original(link.partner))
        matching.grow()
        if matching.wake_idle(links):
            matching.grow()
        for family in self.own.flow:
            if family not in links and (partner := matching.partners.get(family)) is not None:
                link = laid_out(likeness, family, partner, links, self.own.above(family))
                links.setdefault(link.tensor, link)
        for copy in self.pupil.copies:
            if copy not in links and copy not in banned and (link_ := matching.for_copy(copy)):
                links.setdefault(link_.tensor, link_)
        return {name: links[name] for name in self.pupil.values if name in links}


class _Matching:
    def __init__(
        self, aligner: Aligner, likeness: Likeness, banned: Collection[str], fed: set[str]
    ) -> None:
        self.teacher, self.pupil = aligner.teacher, aligner.pupil
        self.own, self.theirs, self.by_mark = aligner.own, aligner.theirs, aligner.by_mark
        self.likeness, self.banned, self.fed = likeness, banned, fed
        self.distance = functools.cache(likeness.distance)
        self.partners: dict[str, str] = {}
        self.claimed: set[str] = set()
        self._cells: tuple[list[int], list[int]] = ([], [])

    def accept(self, family: str, partner: str) -> None:
        self.partners[family] = partner
        self.claimed.add(partner)
        self._cells[0].append(self.own.index[family])
        self._cells[1].append(self.theirs.index[partner])

    def grow(self) -> None:
        queue: list[tuple[float, int, str]] = []
        queued: dict[str, float] = {}

        def offer(family: str) -> None:
            if family not in self.partners and family not in self.banned:
                score = self._best(family)[0]
                if score >= _ENOUGH and score != queued.get(family):
                    queued[family] = score
                    heapq.heappush(queue, (-score, self.own.index[family], family))

        for family in self.own.flow:
            offer(family)
        while queue:
            promised, _, family = heapq.heappop(queue)
            if family in self.partners or queued.pop(family, None) is None:
                continue
            score, partner = self._best(family)
            if score < -promised:
                offer(family)
                continue
            self.accept(family, partner)
            for near in (*self.own.above(family), *self.own.below(family)):
                # What its values alone make sure of needs no news of its neighbours.
                if queued.get(near, 0) < 3:
                    offer(near)

    def wake_idle(self, pinned: Collection[str]) -> bool:
        """A step that does nothing, such as adding zeros, looks like the one before it. It belongs
        with a step of its kind that comes next on the other side, unless that has a partner."""
        moved = False
        for family in list(self.partners):
            partner, kind = self.partners.get(family), self.pupil.places[family].kind
            before = [self.partners.get(near) for near in self.own.flow.pred[family]]
            if partner is None or not kind or partner not in before or family in pinned:
                continue
            for near in self.theirs.flow.succ[partner]:
                rivals = [other for other, taken in self.partners.items() if taken == near]
                if (
                    self.teacher.places[near].kind == kind
                    and near not in self.teacher.ignored
                    and self.distance(family, near) < math.inf
                    and all(self._is_guess(x, near) and x not in pinned for x in rivals)
                ):
                    for rival in rivals:
                        del self.partners[rival]
                    self.accept(family, near)
                    moved = True
                    break
        return moved

    def _is_guess(self, family: str, partner: str) -> bool:
        other_kind = self.pupil.places[family].kind != self.teacher.places[partner].kind
        return other_kind and self.distance(family, partner) > TELLING

    def _best(self, family: str) -> tuple[float, str]:
        above, below = self._nearest_paired(family, up=True), self._nearest_paired(family, up=False)
        options = [self.teacher.original(name) for name in self.likeness.nearest(family)]
        if not any(self._is_sure(family, partner) for partner in options[:2]):
            options += self._namesakes(family)
            options += [f for mark in self.pupil.marks.get(family, ()) for f in self.by_mark[mark]]
            options += [f for near in above for f in self.theirs.below(self.partners[near])]
            options += [f for near in below for f in self.theirs.above(self.partners[near])]
            options += self.theirs.first if family in self.own.first else ()
            options += self.theirs.last if family in self.own.last else ()
        scored = [
            (self._score(family, partner, above, below), partner)
            for partner in dict.fromkeys(options)
            if partner not in self.teacher.ignored
            and (partner not in self.claimed or self.distance(family, partner) <= 1.5 * SAME)
        ]
        for score, partner in sorted(scored, key=lambda item: -item[0]):
            if score < _ENOUGH:
                break
            if self._needs_no_order(family, partner, above) or self._in_order(family, partner):
                return score, partner
        return 0.0, ""

    def _needs_no_order(self, family: str, partner: str, above: Mapping[str, int]) -> bool:
        distance = self.distance(family, partner)
        if self.pupil.wired and self.teacher.wired:
            return distance < _CLOSE
        # A recording puts parallel branches in an order that the other side need not keep.
        next_in_line = self._agreement(above, self.theirs.above(partner)) == 1
        return next_in_line or self._digits(family, distance) > _RESEMBLING

    def _is_sure(self, family: str, partner: str) -> bool:
        """Whether the values agree so well that no partner with other values could do better."""
        free = partner not in self.claimed and partner not in self.teacher.ignored
        return free and self._digits(family, self.distance(family, partner)) > 5

    def _namesakes(self, family: str) -> list[str]:
        names = (name for name in self.pupil.members[family] if name in self.teacher.values)
        return [self.teacher.original(name) for name in names]

    def _nearest_paired(self, family: str, up: bool) -> dict[str, int]:
        """The first paired families on each path from `family`, with their distances in steps."""
        flow = self.own.flow.pred if up else self.own.flow.succ
        reach = self.own.above(family) if up else self.own.below(family)
        found, pending, seen = {}, [family], {family}
        while pending:
            for near in flow[pending.pop()]:
                if near in reach and near not in seen:
                    seen.add(near)
                    if near in self.partners:
                        found[near] = reach[near]
                    else:
                        pending.append(near)
        return found

    def _score(
        self, family: str, partner: str, above: Mapping[str, int], below: Mapping[str, int]
    ) -> float:
        distance = self.distance(family, partner)
        kinds = self.pupil.places[family].kind, self.teacher.places[partner].kind
        comparable = all(kinds) and self.pupil.wired == self.teacher.wired
        same_kind = float(kinds[0] == kinds[1]) if comparable else 0.6
        shared = self.pupil.marks.get(family, set()) & self.teacher.marks.get(partner, set())
        weights = max((1 / math.sqrt(len(self.by_mark[mark])) for mark in shared), default=0.0)
        named = partner in self._namesakes(family)
        parents = self._agreement(above, self.theirs.above(partner))
        children = self._agreement(below, self.theirs.below(partner), best=True)
        if not (self.pupil.wired and self.teacher.wired):
            if not above and family in self.own.first and partner in self.theirs.first:
                parents = self._vote(self.own.first[family], self.theirs.first[partner])
            children = max(children, family in self.own.last and partner in self.theirs.last)
        structure = _WEIGHTS * weights + _NAME * named + _KIND * same_kind
        structure += _PARENTS * parents + _CHILDREN * children
        if distance == math.inf:
            named = named and (comparable or not _INPUT.fullmatch(family))
            resized = kinds[0] == kinds[1] and (kinds[0] in _RESIZING or weights or named)
            resized = resized or (named and not comparable)
            return structure - 0.2 if resized and parents == 1 else 0.0
        if distance > TELLING and self._is_product_for_activation(family, partner):
            return 0.0
        vouched = named or family in self.fed or (same_kind == 1 and parents == 1)
        if not vouched and self._heals(distance, below):
            return 0.0
        return self._digits(family, distance) + structure - 0.5 * (partner in self.claimed)

    def _is_product_for_activation(self, family: str, partner: str) -> bool:
        """Whether one is a product, and the other an activation that is a whole step by itself.

        They are at the same depth if one side leaves the activation out.
        """
        own, theirs = self.pupil.places[family].kind, self.teacher.places[partner].kind
        if own in _PRODUCTS and theirs in _ACTIVATIONS:
            return self.claimed.issuperset(self.theirs.flow.pred[partner])
        alone = all(near in self.partners for near in self.own.flow.pred[family])
        return alone and own in _ACTIVATIONS and theirs in _PRODUCTS

    def _digits(self, family: str, distance: float) -> float:
        digits = max(-math.log10(distance), 0.0)
        if family in self.likeness.flat:
            return min(digits, 0.2)
        # Among many tensors of a few elements, some are close by chance.
        size = np.size(self.likeness.values[family])
        return max(digits - 2 / size, 0.0)

    def _agreement(
        self, own: Mapping[str, int], theirs: Mapping[str, int], best: bool = False
    ) -> float:
        """1 if the paired neighbours are next to the partner too, and less the further off."""
        votes = [
            self._vote(steps, theirs[self.partners[near]]) if self.partners[near] in theirs else 0.0
            for near, steps in own.items()
        ]
        return max(votes, default=0.0) if best else sum(votes) / max(len(votes), 1)

    def _vote(self, own_steps: int, their_steps: int) -> float:
        slack = 0.4 if self.pupil.wired == self.teacher.wired else 0.03
        return 1 / (1 + slack * (own_steps + their_steps - 2))

    def _heals(self, distance: float, below: Iterable[str]) -> bool:
        """Whether what follows agrees so much better that the sides just take different ways."""
        after = [self.distance(near, self.partners[near]) for near in below]
        return bool(after) and distance > _CLOSE and max(after) < 0.05 * distance

    def _in_order(self, family: str, partner: str) -> bool:
        """Whether no pair comes before this one on one side, and after it on the other."""
        i, j = self.own.index[family], self.theirs.index[partner]
        own, theirs = self.own.follows, self.theirs.follows
        rows, columns = self._cells
        crossed = (own[i, rows] & theirs[columns, j]) | (own[rows, i] & theirs[j, columns])
        return not crossed.any()

    def for_copy(self, copy: str) -> Link | None:
        """A cast or a quantise pair stands for the tensor that it copies, unless it clips it as
        the activation after that tensor does."""
        options = [self.teacher.original(name) for name in self.likeness.nearest(copy)]
        source = self.partners.get(self.pupil.original(copy))
        if source is None:
            return None
        options = [source, *(f for f in options if f in self.theirs.flow.succ[source])]
        options = [f for f in options if f == source or f not in self.claimed]
        partner = min(options, key=lambda f: self.distance(copy, f) * (1 if f == source else 1.05))
        # The teacher may make the same copy, as when one quantised model runs on two devices.
        same = [f for f in self.teacher.copies if self.teacher.original(f) == partner]
        partner = min([*same, partner], key=lambda f: self.distance(copy, f))
        return (
            self.likeness.link(copy, partner) if self.distance(copy, partner) < math.inf else None
        )
