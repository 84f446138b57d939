"""Both sides, with the indices that serve repeated alignments on new values."""

from __future__ import annotations

from collections import defaultdict

from graphtap.analysis.diff.activations.base import Activations, WeightSignature
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.pairing.neighbourhood import Neighbourhood


class IndexedSides:
    """The neighbourhoods of both sides, and the reference's groups by weight and by copy."""

    def __init__(self, reference: Activations, candidate: Activations) -> None:
        self.reference, self.candidate = reference, candidate
        # One step of a recording can be many of a graph.
        self.ref = Neighbourhood(
            reference, 12 if reference.has_graph and not candidate.has_graph else 4
        )
        self.cand = Neighbourhood(
            candidate, 12 if candidate.has_graph and not reference.has_graph else 4
        )
        self.by_signature: dict[WeightSignature, list[str]] = defaultdict(list)
        for group in self.ref.index:
            for signature in reference.signatures.get(group, ()):
                self.by_signature[signature].append(group)
        self.grids = candidate.tapped.grids if isinstance(candidate, ModelRun) else {}
        # The reference's casts and quantised copies of each group.
        self.copies_of: dict[str, list[str]] = defaultdict(list)
        for copy in reference.copies:
            self.copies_of[reference.original(copy)].append(copy)
