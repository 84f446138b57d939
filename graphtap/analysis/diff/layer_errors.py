"""A comparison's errors, placed on a graph of one of its sides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from graphtap.analysis.diff.result import Diff, Pair
from graphtap.analysis.structure.boxes import Box, boxes_of
from graphtap.analysis.structure.compute import usual_sizes
from graphtap.analysis.structure.measures import FINITE, ORIGIN, SPOILED, Measure
from graphtap.analysis.structure.tree import UNNAMED, Tree
from graphtap.formats.source import Source
from graphtap.graph.layers.outline import ROOT
from graphtap.graph.topology import name_of

# A scale of errors reaches at least this far, so float32's rounding stays pale.
_GRAVE = 1e-2


class LayerErrors:
    """The graph is B's, or A's if only A is a model. Between recordings it is a chain of pairs."""

    def __init__(self, found: Diff, a: Source | None, b: Source | None) -> None:
        self._found, self.source, self.side = found, b or a, "A" if a and not b else "B"
        if self.source is None:
            self.root = _chain(found.pairs)
        else:
            self.root = boxes_of(Tree(self.source), usual_sizes(self.source))
        leaves = [box for box in self.root.leaves() if box.kind != "output"]
        self._by_tensor = {name: box for box in leaves for name in box.tensors}
        self._by_node = {name_of(box.node): box for box in leaves if box.node is not None}

    def box_of(self, pair: Pair, node: str | None = None) -> Box | None:
        """The box that gives a pair's tensor, or that of a `node` in its step."""
        if self.side == "A":
            return self._by_tensor.get(pair.reference)
        own = self._by_tensor.get(pair.tensor) or self._by_node.get(pair.node)
        return self._by_node.get(node or "", own)

    def measures(self) -> list[Measure]:
        found = self._found
        totals = self._largest((self.box_of(p), p.total_error) for p in found.pairs)
        ends = {p.tensor if self.side == "B" else p.reference: p for p in found.outputs}
        outputs = (box for box in self.root.leaves() if box.kind == "output" and box.path in ends)
        totals |= {box: ends[box.path].total_error for box in outputs}
        # A step's error shows at the node that is blamed for it.
        blamed = {culprit.pair: culprit.node for culprit in found.culprits}
        steps = self._largest((self.box_of(p, blamed.get(p)), p.local_error) for p in found.pairs)
        faults = {box: SPOILED if x == math.inf else FINITE for box, x in totals.items()}
        first = next((p for p in found.pairs if p.total_error == math.inf), None)
        if first is not None and (origin := self.box_of(first, blamed.get(first))):
            faults[origin] = ORIGIN
        inside = "A folded layer has the largest inside it."
        local = f"What a step adds when both sides get the same values. {inside}"
        return [
            Measure(
                "local-error",
                "Local error",
                local if steps else "no values",
                steps,
                "error",
                _GRAVE,
            ),
            Measure(
                "total-error",
                "Total error",
                f"How far the two runs are apart at a node's output. {inside}",
                totals,
                "error",
                _GRAVE,
            ),
            Measure(
                "nan",
                "NaN or infinity",
                "Where the error is infinite: only one side is finite, or the shapes differ.",
                faults,
                "fault",
            ),
        ]

    @staticmethod
    def _largest(errors: Iterable[tuple[Box | None, float | None]]) -> dict[Box, float]:
        found: dict[Box, float] = {}
        for box, error in errors:
            if box is not None and error is not None:
                found[box] = max(error, found.get(box, 0))
        return found


def _chain(pairs: Sequence[Pair]) -> Box:
    """The pairs in their order, inside the layers that their paths name."""
    root = Box("layer", ROOT, UNNAMED, "other")
    layers, last = {"": root}, list[Box]()
    for pair in pairs:
        parent, parts = root, pair.layer.split(".") if pair.layer != ROOT else []
        for path in itertools.accumulate(parts[:-1], "{}.{}".format):
            if path not in layers:
                layers[path] = Box("layer", path, UNNAMED, "other")
                parent.inside.append(layers[path])
            parent = layers[path]
        last = [Box("node", pair.tensor, UNNAMED, "other", sources=last, tensors=[pair.tensor])]
        parent.inside += last
    return root
