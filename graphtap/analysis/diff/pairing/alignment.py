"""Aligns two sides: matches their groups, and then picks the tensors and layout of each pair."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.pairing.distances import SAME, Distances
from graphtap.analysis.diff.pairing.indexed_sides import IndexedSides
from graphtap.analysis.diff.pairing.layout_choice import pair_with_layout
from graphtap.analysis.diff.pairing.layouts import positions
from graphtap.analysis.diff.pairing.matching import Matching
from graphtap.analysis.diff.pairing.neighbourhood import MAX_EDGES
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair


class Aligner(IndexedSides):
    """Aligns two sides, as often as a replay gives new values."""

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
        matching = Matching(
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
        if self.reference.has_graph and self.candidate.has_graph:
            # Where a residual branch gives only zeros, all later layers repeat one value. Were
            # they to share its partner at once, no pair between them would be in order.
            matching.grow(share=False)
        matching.grow()
        if matching.move_no_op_pairs(pairs):
            matching.grow()
        for group in self.cand.index:
            if group not in pairs and (partner := matching.partners.get(group)) is not None:
                pair = pair_with_layout(distances, group, partner, pairs, self.cand.above(group))
                pair = self._as_quantised(distances, pair)
                pairs.setdefault(pair.tensor, pair)
        for copy in self.candidate.copies:
            if copy not in pairs and copy not in banned and (found := matching.for_copy(copy)):
                pairs.setdefault(found.tensor, found)
        return {name: pairs[name] for name in self.candidate.values if name in pairs}

    def _as_quantised(self, distances: Distances, pair: TensorPair) -> TensorPair:
        """The pair, with a quantised copy of its partner if that fits an integer operator better.

        Such an operator rounds and clips its result, as the reference does only in that copy.
        """
        candidate, reference = self.candidate, self.reference
        if pair.tensor not in self.grids:
            return pair
        group, grid = candidate.group[pair.tensor], self.grids[pair.tensor]
        for copy in self.copies_of[reference.original(pair.partner)][:MAX_EDGES]:
            value = reference.values[copy]
            few = np.take(value, positions(value.size))
            if measure.error(few, grid.decode(grid.encode(few))) < SAME:
                if value.shape == reference.values[pair.partner].shape:
                    return replace(pair, partner=copy)
                return distances.best_pair(group, copy)
        return pair
