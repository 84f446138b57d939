"""The summary of a tree of weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from graphtap.analysis.statistics.accumulator import Stats, stats
from graphtap.analysis.structure.summary_records import (
    LayerSummary,
    ParameterSummary,
    Summary,
    TensorSummary,
)
from graphtap.analysis.structure.weight_tree import TreeWeight, weights_of
from graphtap.errors import listing
from graphtap.graph.layers.selection import Index, Patterns


def summarise_weights(tree: Any, depth: int | None, select: Patterns | None) -> Summary:
    """A summary whose layers are the branches of a tree of weights."""
    found, notes = weights_of(tree)
    weights, firsts = {}, dict[Any, str]()
    for path, weight in found.items():
        size, read = math.prod(weight.shape), functools.partial(_tree_stats, weight)
        weights[path] = ParameterSummary(
            path, path, weight.dtype, weight.shape, size, weight.bytes, read
        )
        firsts.setdefault(weight.identity, path)

    def counted(paths: Iterable[str]) -> list[ParameterSummary]:
        return [weights[path] for path in {firsts[found[path].identity] for path in paths}]

    def row(path: str, level: int, below: list[str]) -> LayerSummary:
        own = weights.get(path) if below == [path] else None
        shapes = (TensorSummary(path, own.dtype, own.shape),) if own else ()
        count = sum(weight.count for weight in counted(below))
        return LayerSummary(
            path, level, own.dtype if own else "", {}, shapes, count, 0, True, 0, True
        )

    branches = _branches(found)
    chosen = _chosen(branches, depth, select)
    rows = [row(branch.path, branch.depth, branch.weights) for branch in chosen]
    held = {path for branch in chosen for path in branch.weights}
    if tied := [path for path in weights if path != firsts[found[path].identity]]:
        notes.append(f"The total counts tied weights once: {listing(tied, 3)}.")
    return Summary(
        "weights",
        {},
        (),
        (),
        {row.path: row for row in rows if not row.outputs},
        {path: weight for path, weight in weights.items() if path in held or select is None},
        sum(weight.count for weight in counted(weights)),
        sum(weight.bytes for weight in counted(weights)),
        sum(weight.count for weight in counted(p for p in weights if found[p].is_statistic)),
        0,
        True,
        0,
        True,
        tuple(notes),
        depth is not None or select is not None,
        _rows=tuple(rows),
    )


def _tree_stats(weight: TreeWeight) -> Stats | None:
    return stats(weight.numpy())


@dataclass
class _Branch:
    """A prefix of some weights' paths, or a whole path, with those weights."""

    path: str
    depth: int
    weights: list[str]


def _branches(weights: Mapping[str, TreeWeight]) -> list[_Branch]:
    """Every branch and weight, each before those inside it."""
    found: dict[tuple[str, ...], _Branch] = {}
    places: dict[tuple[str, ...], tuple[int, ...]] = {(): ()}
    for path, weight in weights.items():
        for depth in range(1, len(weight.keys) + 1):
            keys = weight.keys[:depth]
            own = path if keys == weight.keys else ".".join(keys)
            found.setdefault(keys, _Branch(own, depth, [])).weights.append(path)
            places.setdefault(keys, (*places[keys[:-1]], len(places)))
    return [found[keys] for keys in sorted(found, key=places.__getitem__)]


def _chosen(every: list[_Branch], depth: int | None, select: Patterns | None) -> list[_Branch]:
    """The branches that `select` matches, or all, with `depth` levels of what is inside them."""
    matched = (
        set() if select is None else set(Index([b.path for b in every], what="weight").find(select))
    )
    found, top = [], 0 if select is None else None
    for branch in every:
        if branch.path in matched:
            top = branch.depth if top is None or depth is not None else min(top, branch.depth)
        elif top is not None and branch.depth <= top:
            top = None
        if top is not None and (depth is None or branch.depth - top <= depth):
            found.append(branch)
    return found
