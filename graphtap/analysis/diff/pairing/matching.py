"""Pairs the tensors of two sides greedily, the surest first, so that each pair supports the next.

A possible pair gets a score. Its values add one point for each digit that agrees, so they decide
wherever the sides still agree. After a wrong step the values say nothing, and the score comes from
shared weights, names, operators and the neighbours that are already paired.
"""

from __future__ import annotations

import heapq
import math
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from graphtap.analysis.diff.pairing.distances import SAME, Distances
from graphtap.analysis.diff.pairing.indexed_sides import IndexedSides
from graphtap.analysis.diff.pairing.layout_choice import LAYOUT_UNSURE
from graphtap.analysis.diff.pairing.neighbourhood import MAX_EDGES
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.graph import operators

# The points that each kind of evidence adds to a score.
_WEIGHTS, _NAME, _KIND, _PARENTS, _CHILDREN = 1.0, 0.5, 0.25, 0.6, 0.65
_MIN_SCORE = 0.55
# Values this close are paired whatever the graphs say.
_CLOSE = 1e-3
# Agreement in more digits than this is not chance.
_MIN_DIGITS = 0.4
# A wrong attribute of these changes the size of their result.
_RESIZING = operators.WINDOWED | operators.RESIZES | {"Pad"}
# A recording's name for a layer's input. A port may pad the tensor before the layer gets it.
_INPUT = re.compile(r"/.+/input(_\d+)?")
# Of more possible partners than this from one source, only the first few free ones are scored.
_MANY_OPTIONS, _FEW_OPTIONS = 64, 8
# After so many new scores, a group gets the next only when no other pair is left to accept.
_MAX_RESCORES = 32


class Matching:
    """One alignment in progress. `partners` maps the candidate's groups to the reference's."""

    def __init__(
        self, sides: IndexedSides, distances: Distances, banned: Collection[str], fed: set[str]
    ) -> None:
        self.reference, self.candidate = sides.reference, sides.candidate
        self.cand, self.ref, self.by_signature = sides.cand, sides.ref, sides.by_signature
        self.distances, self.banned, self.fed = distances, banned, fed
        self.copies_of, self._integer = sides.copies_of, sides.grids
        self.partners: dict[str, str] = {}
        # The groups that each partner was given to.
        self.claimed: dict[str, dict[str, None]] = {}
        # The index of each group's partner, or -1.
        self._partner_index = np.full(len(self.cand.index), -1)
        self._free: dict[int, deque[str]] = {}
        self._names: dict[str, list[str]] = {}

    def distance(self, group: str, partner: str) -> float:
        """The distance between two groups. An integer result is also held to quantised copies."""
        if group not in self._integer:
            return self.distances.distance(group, partner)
        options = (partner, *self.copies_of[partner][:MAX_EDGES])
        return min(self.distances.distance(group, option) for option in options)

    def accept(self, group: str, partner: str) -> None:
        if group in self.partners:
            del self.claimed[self.partners[group]][group]
        self.partners[group] = partner
        self.claimed.setdefault(partner, {})[group] = None
        self._partner_index[self.cand.index[group]] = self.ref.index[partner]

    def grow(self, share: bool = True) -> None:
        """Accept the pair with the best score, score its neighbours again, and repeat.

        With `share`, a group may get a partner that is taken, if it has the same values.
        """
        queue: list[tuple[float, int, str]] = []
        queued: dict[str, float] = {}
        rescores, waiting = Counter[str](), dict.fromkeys(self.cand.index)

        def offer(group: str) -> None:
            if group not in self.partners and group not in self.banned:
                score = self._best(group, share)[0]
                if score >= _MIN_SCORE and score != queued.get(group):
                    queued[group] = score
                    heapq.heappush(queue, (-score, self.cand.index[group], group))

        while queue or waiting:
            if not queue:
                for group in waiting:
                    offer(group)
                waiting = {}
                continue
            promised, _, group = heapq.heappop(queue)
            if group in self.partners or queued.pop(group, None) is None:
                continue
            score, partner = self._best(group, share)
            if score < -promised:
                offer(group)
                continue
            self.accept(group, partner)
            for near, steps in (*self.cand.above(group).items(), *self.cand.below(group).items()):
                # A pair that its values alone make sure needs no new score.
                if near in self.partners or queued.get(near, 0) >= 3:
                    continue
                if steps == 1 or not self.distances.is_ambiguous(near):
                    rescores[near] += 1
                    if rescores[near] <= _MAX_RESCORES:
                        offer(near)
                    else:
                        waiting[near] = None

    def move_no_op_pairs(self, pinned: Collection[str]) -> bool:
        """Pair no-op steps with the reference's next step of their kind. Returns whether any moved.

        A step that changes nothing, such as adding zeros, gets the same partner as the step before
        it. It is moved on unless the new partner already has a sure pair.
        """
        moved = False
        for group in list(self.partners):
            partner, kind = self.partners.get(group), self.candidate.producers[group].kind
            before = [self.partners.get(near) for near in self.cand.parents[group]]
            if partner is None or not kind or partner not in before or group in pinned:
                continue
            for near in self.ref.children[partner][:MAX_EDGES]:
                rivals = self.claimed.get(near, {})
                if (
                    self.reference.producers[near].kind == kind
                    and near not in self.reference.ignored
                    and self.distance(group, near) < math.inf
                    and all(self._is_guess(x, near) and x not in pinned for x in rivals)
                ):
                    for rival in rivals:
                        del self.partners[rival]
                    rivals.clear()
                    self.accept(group, near)
                    moved = True
                    break
        return moved

    def _is_guess(self, group: str, partner: str) -> bool:
        """Whether neither the operators nor the values support a pair."""
        other_kind = self.candidate.producers[group].kind != self.reference.producers[partner].kind
        return other_kind and self.distance(group, partner) > LAYOUT_UNSURE

    def _best(self, group: str, share: bool) -> tuple[float, str]:
        """The best score and partner for a group, or a score of 0 if none is good enough."""
        above, below = self._nearest_paired(group, up=True), self._nearest_paired(group, up=False)
        options = [self.reference.original(name) for name in self.distances.nearest(group)]
        equal = [x for x in options[:2] if self.distance(group, x) <= 1.5 * SAME]
        if ambiguous := self.distances.is_ambiguous(group):
            options = options[:2]
        if ambiguous or not any(self._is_sure(group, x) for x in options[:2]):
            options += self._same_named(group)
            alike = [self.by_signature[x] for x in self.candidate.signatures.get(group, ())]
            sources: list[Collection[str]] = [
                # Weights that many layers share say less than a paired neighbour does.
                *(x for x in alike if len(x) <= _FEW_OPTIONS or not (above or below)),
                *(self.ref.below(self.partners[near]) for near in above),
                *(self.ref.above(self.partners[near]) for near in below),
                self.ref.first if group in self.cand.first else (),
                self.ref.last if group in self.cand.last else (),
            ]
            options += [partner for source in sources for partner in self._limited(source)]
        options = [
            partner
            for partner in dict.fromkeys(options)
            if partner not in self.reference.ignored
            and (
                partner not in self.claimed
                or (share and self.distance(group, partner) <= 1.5 * SAME)
            )
        ]
        if equal and not share and group not in self.distances.flat:
            kind, producers = self.candidate.producers[group].kind, self.reference.producers
            options = [
                x for x in options if producers[x].kind == kind or self.distance(group, x) < _CLOSE
            ]
        scored = [(self._score(group, partner, above, below), partner) for partner in options]
        for score, partner in sorted(scored, key=lambda item: -item[0]):
            if score < _MIN_SCORE:
                break
            if self._needs_no_order(group, partner, above) or self._in_order(group, partner):
                return score, partner
        return 0.0, ""

    def _limited(self, options: Collection[str]) -> Iterable[str]:
        """The options or, if they are many, the first few that are still free."""
        # A recorded tensor has many neighbours in a graph, since those are sought further away.
        mixed = self.candidate.has_graph != self.reference.has_graph
        if len(options) <= _MANY_OPTIONS * (5 if mixed else 1):
            return options
        # `IndexedSides` keeps each collection of options, so their ids are not used again.
        if id(options) not in self._free:
            self._free[id(options)] = deque(options)
        free, found = self._free[id(options)], list[str]()
        while free and len(found) < _FEW_OPTIONS:
            if (partner := free.popleft()) not in self.claimed:
                found.append(partner)
        free.extendleft(reversed(found))
        return found

    def _needs_no_order(self, group: str, partner: str, above: Mapping[str, int]) -> bool:
        """Whether the evidence is strong enough to let a pair cross the order of others."""
        distance = self.distance(group, partner)
        if self.candidate.has_graph and self.reference.has_graph:
            return distance < _CLOSE
        # A recording puts parallel branches in an order that the other side need not keep.
        next_in_line = self._agreement(above, self.ref.above(partner)) == 1
        return next_in_line or self._digits(group, distance) > _MIN_DIGITS

    def _is_sure(self, group: str, partner: str) -> bool:
        """Whether the values agree so well that no partner with other values could do better."""
        free = partner not in self.claimed and partner not in self.reference.ignored
        return free and self._digits(group, self.distance(group, partner)) > 5

    def _same_named(self, group: str) -> list[str]:
        if group not in self._names:
            names = filter(self.reference.values.__contains__, self.candidate.members[group])
            self._names[group] = list(dict.fromkeys(map(self.reference.original, names)))
        return self._names[group]

    def _nearest_paired(self, group: str, up: bool) -> dict[str, int]:
        """The first paired groups on each path from `group`, with their distances in steps."""
        graph = self.cand.parents if up else self.cand.children
        reach = self.cand.above(group) if up else self.cand.below(group)
        found, pending, seen = {}, [group], {group}
        while pending:
            for near in graph[pending.pop()][:MAX_EDGES]:
                if near in reach and near not in seen:
                    seen.add(near)
                    if near in self.partners:
                        found[near] = reach[near]
                    else:
                        pending.append(near)
        return found

    def _score(
        self, group: str, partner: str, above: Mapping[str, int], below: Mapping[str, int]
    ) -> float:
        distance = self.distance(group, partner)
        kinds = self.candidate.producers[group].kind, self.reference.producers[partner].kind
        comparable = all(kinds) and self.candidate.has_graph == self.reference.has_graph
        same_kind = float(kinds[0] == kinds[1]) if comparable else 0.6
        shared = self.candidate.signatures.get(group, set()) & self.reference.signatures.get(
            partner, set()
        )
        weights = max(
            (1 / math.sqrt(len(self.by_signature[signature])) for signature in shared), default=0.0
        )
        named = partner in self._same_named(group)
        parents = self._agreement(above, self.ref.above(partner))
        children = self._agreement(below, self.ref.below(partner), best=True)
        if not (self.candidate.has_graph and self.reference.has_graph):
            if not above and group in self.cand.first and partner in self.ref.first:
                parents = self._vote(self.cand.first[group], self.ref.first[partner])
            children = max(children, group in self.cand.last and partner in self.ref.last)
        structure = _WEIGHTS * weights + _NAME * named + _KIND * same_kind
        structure += _PARENTS * parents + _CHILDREN * children
        if distance == math.inf:
            named = named and (comparable or not _INPUT.fullmatch(group))
            resized = kinds[0] == kinds[1] and (kinds[0] in _RESIZING or weights or named)
            resized = resized or (named and not comparable)
            return structure - 0.2 if resized and parents == 1 else 0.0
        if distance > LAYOUT_UNSURE and self._is_product_for_activation(group, partner):
            return 0.0
        supported = named or group in self.fed or (same_kind == 1 and parents == 1)
        if not supported and self._agrees_later(distance, below):
            return 0.0
        digits = self._digits(group, distance)
        if not (named or parents == 1 or children == 1) and self.distances.is_ambiguous(group):
            # Identical layers are told apart only by their names, or from the ends inwards.
            digits = min(digits, 0.3)
        return digits + structure - 0.5 * (partner in self.claimed)

    def _is_product_for_activation(self, group: str, partner: str) -> bool:
        """Whether the pair would join a matrix product or convolution to a lone activation.

        The two are at the same depth if one side leaves the activation out.
        """
        cand, ref = self.candidate.producers[group].kind, self.reference.producers[partner].kind
        if cand in operators.PRODUCTS and ref in operators.ACTIVATIONS:
            return all(near in self.claimed for near in self.ref.parents[partner])
        alone = all(near in self.partners for near in self.cand.parents[group])
        return alone and cand in operators.ACTIVATIONS and ref in operators.PRODUCTS

    def _digits(self, group: str, distance: float) -> float:
        """The number of digits in which the values agree, less those that chance explains."""
        digits = max(-math.log10(distance), 0.0)
        if group in self.distances.flat:
            return min(digits, 0.2)
        # Among many tensors of a few elements, some are close by chance.
        size = np.size(self.distances.values[group])
        return max(digits - 2 / size, 0.0)

    def _agreement(
        self, cand: Mapping[str, int], ref: Mapping[str, int], best: bool = False
    ) -> float:
        """A score: 1 if the paired neighbours are next to the partner too, less if further."""
        votes = [
            self._vote(steps, ref[self.partners[near]]) if self.partners[near] in ref else 0.0
            for near, steps in cand.items()
        ]
        return max(votes, default=0.0) if best else sum(votes) / max(len(votes), 1)

    def _vote(self, own_steps: int, their_steps: int) -> float:
        slack = 0.4 if self.candidate.has_graph == self.reference.has_graph else 0.03
        return 1 / (1 + slack * (own_steps + their_steps - 2))

    def _agrees_later(self, distance: float, below: Iterable[str]) -> bool:
        """Whether the next pairs agree far better, so that the sides just take other routes."""
        after = [self.distance(near, self.partners[near]) for near in below]
        return bool(after) and distance > _CLOSE and max(after) < 0.05 * distance

    def _in_order(self, group: str, partner: str) -> bool:
        """Whether no pair comes before this one on one side, and after it on the other."""
        i, j = self.cand.index[group], self.ref.index[partner]
        before, after = (
            self._partner_index[near] for near in (self.cand.ancestors(i), self.cand.descendants(i))
        )
        follows = self.ref.any_follows
        return not (follows(before[before >= 0], j) or follows(j, after[after >= 0]))

    def for_copy(self, copy: str) -> TensorPair | None:
        """The pair for a cast or quantised copy of a tensor, if that tensor is paired.

        The copy shares the tensor's partner, unless it clips as the reference's next activation
        does.
        """
        options = [self.reference.original(name) for name in self.distances.nearest(copy)]
        source = self.partners.get(self.candidate.original(copy))
        if source is None:
            return None
        options = [source, *(g for g in options if self.ref.below(source).get(g) == 1)]
        options = [g for g in options if g == source or g not in self.claimed]
        partner = min(options, key=lambda g: self.distance(copy, g) * (1 if g == source else 1.05))
        # The reference may make the same copy, as when one quantised model runs on two devices.
        same = self.copies_of[partner][:MAX_EDGES]
        partner = min([*same, partner], key=lambda g: self.distance(copy, g))
        return (
            self.distances.best_pair(copy, partner)
            if self.distance(copy, partner) < math.inf
            else None
        )
