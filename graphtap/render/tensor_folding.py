"""Chooses the rows that stand for a long table of tensors.

A fold is a run of tensors in forward order, shown as its last one. Folds end at the outputs of
layers: the largest layers are opened first, and equal blocks together. Where there are no layers to
go by, they end at evenly spaced inputs of convolutions and matrix products.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.analysis.statistics.tensors import Row
from graphtap.analysis.structure.tree import stem
from graphtap.graph import operators, topology
from graphtap.graph.layers.outline import ROOT, Outline
from graphtap.graph.layers.selection import wildcard
from graphtap.graph.names import public_name

# A layer with this share of the rows tells too little as one row.
_LARGE = 0.25


@dataclass(frozen=True)
class Fold:
    """Consecutive rows. `name` is that of the last one's tensor, or of a layer with that output."""

    name: str
    rows: Sequence[Row]


def folds(rows: Sequence[Row], outline: Outline, keep: Collection[str], most: int) -> list[Fold]:
    """The rows in at most `most` folds, unless it takes more to end one at each name in `keep`."""
    table = _Table(rows, outline)
    kept = {table.places[name] for name in keep if name in table.places} | {len(rows) - 1}
    names, ends, unopened = table.layer_ends(kept, most)
    if (inside := sorted(unopened - ends)) and (spare := most - len(ends)) > 0:
        choices = ([p for p in inside if p in names], list(filter(table.feeds_product, inside)))
        ends |= table.spread(next((c for c in choices if 3 * len(c) >= spare), inside), spare)
    return [
        Fold(
            rows[last].tensor if rows[last].tensor in keep else names.get(last, rows[last].tensor),
            rows[before + 1 : last + 1],
        )
        for before, last in itertools.pairwise([-1, *sorted(ends)])
    ]


def single_rows(rows: Sequence[Row], outline: Outline, patterns: Sequence[str]) -> list[Fold]:
    """A fold for each row. One that a pattern selected as a layer's output has that name."""
    tests = [wildcard(pattern) for pattern in patterns if pattern.strip("*")]
    names = {
        layer.outputs[0]: path
        for path, layer in reversed(outline.layers.items())
        if len(layer.outputs) == 1 and layer.outputs[0] not in patterns
        if any(test(path) for test in tests)
    }
    return [Fold(names.get(row.tensor, row.tensor), [row]) for row in rows]


class _Table:
    """Rows, and what the graph says of their places."""

    def __init__(self, rows: Sequence[Row], outline: Outline) -> None:
        self._rows, self._outline = rows, outline
        self.places = {row.tensor: place for place, row in enumerate(rows)}
        self._members: dict[str, list[int]] = defaultdict(list)
        for node, scope in outline.scopes.items():
            made = self._made_by(node)
            for path in (ROOT, *(module.path for module in scope)):
                self._members[path] += made

    def layer_ends(self, kept: set[int], most: int) -> tuple[dict[int, str], set[int], set[int]]:
        """Open layers while their children fit.

        Gives the layer whose output is at each place, the places that end folds, and the places
        inside large layers that had too many children.
        """
        names: dict[int, str] = {}
        ends, pending = set(kept), [ROOT]
        while pending:
            largest = max(pending, key=lambda path: len(self._members[path]))
            alike = {path for path in pending if stem(path) == stem(largest)}
            children = [
                child for path in pending if path in alike for child in self._children(path)
            ]
            more = self._ends(children)
            if self._is_large(largest) and not (children and len(ends.union(more)) <= most):
                # The room that is left goes to these, not to the details of small layers.
                large = list(filter(self._is_large, pending))
                more = self._ends([child for path in large for child in self._children(path)])
                inside = {place for path in large for place in self._members[path]}
                return names | self._named(more), ends, inside
            pending = [path for path in pending if path not in alike]
            if len(ends.union(more)) <= most:
                ends, names = ends.union(more), names | self._named(more)
                pending += children
        return names, ends, set()

    def feeds_product(self, place: int) -> bool:
        return any(node.op_type in operators.PRODUCTS for node in self._readers(place))

    def spread(self, places: Sequence[int], count: int) -> set[int]:
        """Of each of `count` equal runs of `places`, the last that the fewest tensors bypass."""
        changes = [0] * (len(self._rows) + 1)
        for place in range(len(self._rows)):
            last = max((p for node in self._readers(place) for p in self._made_by(node)), default=0)
            if last > place:
                changes[place + 1] += 1
                changes[last] -= 1
        bypassing = list(itertools.accumulate(changes))
        bounds = sorted({len(places) * i // count for i in range(count + 1)})
        return {
            min(reversed(places[start:stop]), key=bypassing.__getitem__)
            for start, stop in itertools.pairwise(bounds)
        }

    def _is_large(self, path: str) -> bool:
        return len(self._members[path]) > _LARGE * len(self._rows)

    def _children(self, path: str) -> list[str]:
        return [child for child in self._outline.layers[path].children if self._members[child]]

    def _ends(self, paths: Sequence[str]) -> dict[int, str]:
        """The layers by the place of their last output."""
        layers, places = self._outline.layers, self.places
        found = {path: [places[n] for n in layers[path].outputs if n in places] for path in paths}
        return {max(outputs): path for path, outputs in found.items() if outputs}

    def _named(self, ends: dict[int, str]) -> dict[int, str]:
        """Without modules each node is a layer, and then its tensor's name says more."""
        return {p: path for p, path in ends.items() if path not in self._outline.layers[path].nodes}

    def _made_by(self, node: ir.Node) -> list[int]:
        names = map(public_name, topology.outputs_of(node))
        return [self.places[name] for name in names if name in self.places]

    def _readers(self, place: int) -> list[ir.Node]:
        row = self._rows[place]
        values = self._outline.values.get(row.tensor, ()) if row.kind == "data" else ()
        return [node for value in values for node in value.consumers()]
