"""Pairs the inputs and outputs of two sides, whose names and layouts may differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.distances import RELATED, Distances
from graphtap.analysis.diff.pairing.layouts import Shape, layouts
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair

_FEW_OUTPUTS = 32


def input_pairs(distances: Distances) -> list[TensorPair]:
    """A pair for each input of the candidate that holds the same as an input of the reference."""
    reference, candidate, found = distances.reference, distances.candidate, []
    inputs = set(reference.inputs)
    for name in candidate.inputs:
        others = itertools.chain([name] if name in inputs else [], reference.inputs)
        for pair in (distances.between(name, other) for other in others):
            expected, actual = pair.partner_value(reference), candidate.values[name]
            if measure.error(_as_stored(expected, actual), actual) < 0.01:
                found.append(pair)
                break
    return found


def _as_stored(value: Any, like: Any) -> Any:
    """A value in the floating-point type of `like`, in which it may be infinite."""
    with np.errstate(over="ignore"):
        return (
            value.astype(like.dtype)
            if measure.is_float(value) and measure.is_float(like)
            else value
        )


def output_pairs(distances: Distances, taken: Mapping[str, TensorPair]) -> list[TensorPair]:
    """The pairs of outputs: those in `taken`, then by name, by value, and at last by order."""
    reference, candidate = distances.reference, distances.candidate
    found = {name: taken[name] for name in candidate.outputs if name in taken}
    # A recording from elsewhere does not say which of its tensors are outputs.
    last = reference.outputs or list(reference.values)[-len(candidate.outputs) :]
    ends = set(last if reference.ordered else reference.values)
    claimed = {pair.partner for pair in found.values()}
    transposes = {x.layout.axes for x in input_pairs(distances) if x.layout}

    def add(name: str, other: str) -> None:
        if name not in found and other not in claimed:
            found[name] = _as_declared(distances, distances.between(name, other), transposes)
            claimed.add(other)

    def rank(option: tuple[str, str]) -> tuple[bool, float]:
        expected = distances.between(*option).partner_value(reference)
        actual = candidate.values[option[0]]
        gap = measure.error(expected, actual)
        # An output that has overflowed still fits by its shape.
        fits = measure.is_float(actual) and np.shape(expected) == actual.shape
        return gap == math.inf and not fits, min(gap, RELATED)

    for name in candidate.outputs:
        if name in ends:
            add(name, name)
    for likely_only in (True, False):
        names = [name for name in candidate.outputs if name not in found]
        others = [other for other in reference.outputs if other not in claimed]
        ranks = {x: rank(x) for x in _output_options(distances, names, others, likely_only)}
        for option in sorted(ranks, key=ranks.__getitem__):
            if not ranks[option][0] or len(candidate.outputs) == len(reference.outputs):
                add(*option)
    if not reference.outputs and not reference.ordered:
        for name in candidate.outputs:
            shape = np.shape(candidate.values[name])
            fitting = [other for other, x in reference.values.items() if np.shape(x) == shape]
            rivals = [g for g in candidate.computed if np.shape(candidate.values[g]) == shape]
            if len(fitting) == len(rivals) == 1:
                add(name, fitting[0])
    return list(found.values())


def _output_options(
    distances: Distances, names: list[str], others: list[str], likely_only: bool
) -> Iterable[tuple[str, str]]:
    """Possible pairs of outputs: all, or if they are many, those close in value or in order."""
    if min(len(names), len(others)) <= _FEW_OUTPUTS:
        return itertools.product(names, others)
    if not likely_only:
        return zip(names, others, strict=False)
    by_group = {distances.reference.group[other]: other for other in others}
    near = ((name, distances.nearest(distances.candidate.group[name])) for name in names)
    return [(name, by_group[g]) for name, groups in near for g in groups if g in by_group]


def _as_declared(distances: Distances, pair: TensorPair, transposes: set[Shape]) -> TensorPair:
    """The pair without its transpose, if the outputs have the same shape.

    A transposed output of the same shape is a fault, unless it is among the `transposes` of inputs.
    """
    cand, ref = distances.values[pair.tensor], distances.reference.values[pair.partner]
    if pair.layout is None or cand.shape != ref.shape or not pair.layout.reorders:
        return pair
    if pair.layout.axes in transposes:
        return pair
    has_graph = distances.reference.has_graph and distances.candidate.has_graph
    return (
        TensorPair(pair.tensor, pair.partner, layouts(cand.shape, cand.shape)[0])
        if has_graph
        else pair
    )


def agreement(reference: Activations, candidate: Activations) -> float:
    """The number of the candidate's tensors with a close partner, each weighted by closeness."""
    distances = Distances(reference, candidate, candidate.values)
    nearest = {group: distances.nearest(group)[:1] for group in candidate.computed}
    return sum(
        1 - distances.distance(group, found[0]) / RELATED
        for group, found in nearest.items()
        if found and group not in distances.flat
    )
