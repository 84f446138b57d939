"""Both sides on one batch, with the pairs that are known before any alignment."""

from __future__ import annotations

from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.pairing import io_pairs, name_map
from graphtap.analysis.diff.pairing.alignment import Aligner
from graphtap.analysis.diff.pairing.distances import Distances
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair


class PairedSides:
    """`fixed` holds the pairs that alignment may not change, and `ends` those of the outputs.

    The candidate is B, unless only A can be run again, and `for_replay` asks for such a side.
    """

    def __init__(
        self, a: Activations, b: Activations, names: name_map.NameMap, for_replay: bool = True
    ) -> None:
        self.a, self.b, self.names = a, b, names
        runs = [side for side in (b, a) if isinstance(side, ModelRun) and for_replay]
        # If both sides ran on another engine, the replay uses the ONNX form of B.
        self.candidate: Activations = next(iter([x for x in runs if x.replayable] or runs), b)
        self.reversed = self.candidate is a
        self.reference = b if self.reversed else a
        self.distances = distances = Distances(
            self.reference, self.candidate, self.candidate.values
        )
        prescribed = [x[::-1] if self.reversed else x for x in name_map.resolve(names, a, b)]
        mapped = {tensor: distances.between(tensor, partner) for partner, tensor in prescribed}
        self.ends = io_pairs.output_pairs(distances, mapped)
        self.fixed = [*io_pairs.input_pairs(distances), *self.ends, *mapped.values()]

    def aligned(self) -> dict[str, TensorPair]:
        """All pairs, as far as they can be found without running anything."""
        aligner = Aligner(self.reference, self.candidate)
        return aligner.align(self.distances, self.fixed, self.candidate.ignored)

    def names_of(self, pair: TensorPair) -> tuple[str, str]:
        """A's tensor of a pair, and B's."""
        return (pair.tensor, pair.partner) if self.reversed else (pair.partner, pair.tensor)
