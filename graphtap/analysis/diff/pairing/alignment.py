"""Pairs the tensors of two sides greedily, the surest first, so that each pair supports the next.

A possible pair gets a score. Its values add one point for each digit that agrees, so they decide
wherever the sides still agree. After a wrong step the values say nothing, and the score comes from
shared weights, names, operators and the neighbours that are already paired.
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

from graphtap.analysis.diff.activations.base import Activations, WeightSignature
from graphtap.analysis.diff.pairing.distances import SAME, Distances
from graphtap.analysis.diff.pairing.layout_choice import LAYOUT_UNSURE, pair_with_layout
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.graph import operators
from graphtap.graph.facts import Array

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


class _Neighbourhood:
    """The groups up to `steps` edges before (`above`) and after (`below`) each group of a side."""

    def __init__(self, side: Activations, steps: int) -> None:
        self._side = side
        # Casts and quantised copies do not count as steps.
        graph: nx.DiGraph[str] = nx.DiGraph()
        graph.add_nodes_from(g for g in side.dataflow if g not in side.copies)
        graph.add_edges_from((side.original(u), v) for u, v in side.dataflow.edges if v in graph)
        self.dataflow, self._steps = graph, steps
        self.index = {group: i for i, group in enumerate(graph)}
        self.below = functools.cache(functools.partial(self._around, graph))
        self.above = functools.cache(functools.partial(self._around, graph.reverse()))

    def _around(self, graph: nx.DiGraph[str], group: str) -> dict[str, int]:
        found = nx.single_source_shortest_path_length(graph, group, self._steps)
        return {other: steps for other, steps in found.items() if steps}

    @functools.cached_property
    def first(self) -> dict[str, int]:
        """The groups near the start, with their depths. A recording may lack its inputs."""
        roots = (
            [g for g in self.dataflow if not self.dataflow.pred[g]] if self._side.ordered else []
        )
        found: dict[str, int] = {}
        for root in roots:
            found |= self.below(root) if root in self._side.inputs else {root: 1}
        return found

    @functools.cached_property
    def last(self) -> dict[str, int]:
        """The groups that nothing reads, each with a depth of 1."""
        ends = [
            g for g in self.dataflow if not self.dataflow.succ[g] and g not in self._side.inputs
        ]
        return dict.fromkeys(ends if self._side.ordered else (), 1)

    @functools.cached_property
    def depends_on(self) -> Array:
        """A matrix that tells whether the group of a row is computed from that of a column."""
        found = np.zeros((len(self.index),) * 2, bool)
        for group, row in self.index.items():
            for parent in map(self.index.__getitem__, self.dataflow.pred[group]):
                found[row] |= found[parent]
                found[row, parent] = self._side.ordered
        return found


class Aligner:
    """Aligns two sides. It keeps the indices that serve repeated alignments on new values."""

    def __init__(self, reference: Activations, candidate: Activations) -> None:
        self.reference, self.candidate = reference, candidate
        # One step of a recording can be many of a graph.
        self.ref = _Neighbourhood(
            reference, 12 if reference.has_graph and not candidate.has_graph else 4
        )
        self.cand = _Neighbourhood(
            candidate, 12 if candidate.has_graph and not reference.has_graph else 4
        )
        self.by_signature: dict[WeightSignature, list[str]] = defaultdict(list)
        for group in self.ref.dataflow:
            for signature in reference.signatures.get(group, ()):
                self.by_signature[signature].append(group)

    def align(
        self,
        distances: Distances,
        pinned: Iterable[TensorPair],
        banned: Collection[str],
        fed: Iterable[str] = (),
    ) -> dict[str, TensorPair]:
        """The `pinned` pairs and one pair for each other group that finds a partner, by tensor.

        Groups in `banned` stay unpaired. `fed` are the tensors whose consumers got the reference's
        values in the run that `distances` was measured on.
        """
        matching = _Matching(
            self, distances, banned, {self.candidate.original(name) for name in fed}
        )
        pairs = {pair.tensor: pair for pair in pinned}
        for pair in pairs.values():
            if (
                pair.tensor in self.cand.index
                or self.candidate.group[pair.tensor] in self.cand.index
            ):
                matching.accept(
                    self.candidate.group[pair.tensor], self.reference.original(pair.partner)
                )
        matching.grow()
        if matching.move_no_op_pairs(pairs):
            matching.grow()
        for group in self.cand.dataflow:
            if group not in pairs and (partner := matching.partners.get(group)) is not None:
                pair = pair_with_layout(distances, group, partner, pairs, self.cand.above(group))
                pairs.setdefault(pair.tensor, pair)
        for copy in self.candidate.copies:
            if copy not in pairs and copy not in banned and (found := matching.for_copy(copy)):
                pairs.setdefault(found.tensor, found)
        return {name: pairs[name] for name in self.candidate.values if name in pairs}


class _Matching:
    """One alignment in progress. `partners` maps the candidate's groups to the reference's."""

    def __init__(
        self, aligner: Aligner, distances: Distances, banned: Collection[str], fed: set[str]
    ) -> None:
        self.reference, self.candidate = aligner.reference, aligner.candidate
        self.cand, self.ref, self.by_signature = aligner.cand, aligner.ref, aligner.by_signature
        self.distances, self.banned, self.fed = distances, banned, fed
        self.distance = functools.cache(distances.distance)
        self.partners: dict[str, str] = {}
        self.claimed: set[str] = set()
        self._cells: tuple[list[int], list[int]] = ([], [])

    def accept(self, group: str, partner: str) -> None:
        self.partners[group] = partner
        self.claimed.add(partner)
        self._cells[0].append(self.cand.index[group])
        self._cells[1].append(self.ref.index[partner])

    def grow(self) -> None:
        """Accept the pair with the best score, score its neighbours again, and repeat."""
        queue: list[tuple[float, int, str]] = []
        queued: dict[str, float] = {}

        def offer(group: str) -> None:
            if group not in self.partners and group not in self.banned:
                score = self._best(group)[0]
                if score >= _MIN_SCORE and score != queued.get(group):
                    queued[group] = score
                    heapq.heappush(queue, (-score, self.cand.index[group], group))

        for group in self.cand.dataflow:
            offer(group)
        while queue:
            promised, _, group = heapq.heappop(queue)
            if group in self.partners or queued.pop(group, None) is None:
                continue
            score, partner = self._best(group)
            if score < -promised:
                offer(group)
                continue
            self.accept(group, partner)
            for near in (*self.cand.above(group), *self.cand.below(group)):
                # A pair that its values alone make sure needs no new score.
                if queued.get(near, 0) < 3:
                    offer(near)

    def move_no_op_pairs(self, pinned: Collection[str]) -> bool:
        """Pair no-op steps with the reference's next step of their kind. Returns whether any moved.

        A step that changes nothing, such as adding zeros, gets the same partner as the step before
        it. It is moved on unless the new partner already has a sure pair.
        """
        moved = False
        for group in list(self.partners):
            partner, kind = self.partners.get(group), self.candidate.producers[group].kind
            before = [self.partners.get(near) for near in self.cand.dataflow.pred[group]]
            if partner is None or not kind or partner not in before or group in pinned:
                continue
            for near in self.ref.dataflow.succ[partner]:
                rivals = [other for other, taken in self.partners.items() if taken == near]
                if (
                    self.reference.producers[near].kind == kind
                    and near not in self.reference.ignored
                    and self.distance(group, near) < math.inf
                    and all(self._is_guess(x, near) and x not in pinned for x in rivals)
                ):
                    for rival in rivals:
                        del self.partners[rival]
                    self.accept(group, near)
                    moved = True
                    break
        return moved

    def _is_guess(self, group: str, partner: str) -> bool:
        """Whether neither the operators nor the values support a pair."""
        other_kind = self.candidate.producers[group].kind != self.reference.producers[partner].kind
        return other_kind and self.distance(group, partner) > LAYOUT_UNSURE

    def _best(self, group: str) -> tuple[float, str]:
        """The best score and partner for a group, or a score of 0 if none is good enough."""
        above, below = self._nearest_paired(group, up=True), self._nearest_paired(group, up=False)
        options = [self.reference.original(name) for name in self.distances.nearest(group)]
        if not any(self._is_sure(group, partner) for partner in options[:2]):
            options += self._same_named(group)
            options += [
                g
                for signature in self.candidate.signatures.get(group, ())
                for g in self.by_signature[signature]
            ]
            options += [g for near in above for g in self.ref.below(self.partners[near])]
            options += [g for near in below for g in self.ref.above(self.partners[near])]
            options += self.ref.first if group in self.cand.first else ()
            options += self.ref.last if group in self.cand.last else ()
        scored = [
            (self._score(group, partner, above, below), partner)
            for partner in dict.fromkeys(options)
            if partner not in self.reference.ignored
            and (partner not in self.claimed or self.distance(group, partner) <= 1.5 * SAME)
        ]
        for score, partner in sorted(scored, key=lambda item: -item[0]):
            if score < _MIN_SCORE:
                break
            if self._needs_no_order(group, partner, above) or self._in_order(group, partner):
                return score, partner
        return 0.0, ""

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
        names = (name for name in self.candidate.members[group] if name in self.reference.values)
        return [self.reference.original(name) for name in names]

    def _nearest_paired(self, group: str, up: bool) -> dict[str, int]:
        """The first paired groups on each path from `group`, with their distances in steps."""
        graph = self.cand.dataflow.pred if up else self.cand.dataflow.succ
        reach = self.cand.above(group) if up else self.cand.below(group)
        found, pending, seen = {}, [group], {group}
        while pending:
            for near in graph[pending.pop()]:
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
        return self._digits(group, distance) + structure - 0.5 * (partner in self.claimed)

    def _is_product_for_activation(self, group: str, partner: str) -> bool:
        """Whether the pair would join a matrix product or convolution to a lone activation.

        The two are at the same depth if one side leaves the activation out.
        """
        cand, ref = self.candidate.producers[group].kind, self.reference.producers[partner].kind
        if cand in operators.PRODUCTS and ref in operators.ACTIVATIONS:
            return self.claimed.issuperset(self.ref.dataflow.pred[partner])
        alone = all(near in self.partners for near in self.cand.dataflow.pred[group])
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
        cand, ref = self.cand.depends_on, self.ref.depends_on
        rows, columns = self._cells
        crossed = (cand[i, rows] & ref[columns, j]) | (cand[rows, i] & ref[j, columns])
        return not crossed.any()

    def for_copy(self, copy: str) -> TensorPair | None:
        """The pair for a cast or quantised copy of a tensor, if that tensor is paired.

        The copy shares the tensor's partner, unless it clips as the reference's next activation
        does.
        """
        options = [self.reference.original(name) for name in self.distances.nearest(copy)]
        source = self.partners.get(self.candidate.original(copy))
        if source is None:
            return None
        options = [source, *(g for g in options if g in self.ref.dataflow.succ[source])]
        options = [g for g in options if g == source or g not in self.claimed]
        partner = min(options, key=lambda g: self.distance(copy, g) * (1 if g == source else 1.05))
        # The reference may make the same copy, as when one quantised model runs on two devices.
        same = [g for g in self.reference.copies if self.reference.original(g) == partner]
        partner = min([*same, partner], key=lambda g: self.distance(copy, g))
        return (
            self.distances.best_pair(copy, partner)
            if self.distance(copy, partner) < math.inf
            else None
        )
