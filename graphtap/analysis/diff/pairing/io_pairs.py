"""Pairs the inputs and outputs of two sides, whose names and layouts may differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.distances import RELATED, Distances
from graphtap.analysis.diff.pairing.layouts import layouts
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair


def input_pairs(distances: Distances) -> list[TensorPair]:
    """A pair for each input of the candidate that holds the same as an input of the reference."""
    reference, candidate, found = distances.reference, distances.candidate, []
    for name in candidate.inputs:
        options = [distances.between(name, other) for other in reference.inputs]
        for pair in sorted(options, key=lambda pair: pair.partner != name):
            if measure.error(pair.partner_value(reference), candidate.values[name]) < 0.01:
                found.append(pair)
                break
    return found


def output_pairs(distances: Distances, taken: Mapping[str, TensorPair]) -> list[TensorPair]:
    """The pairs of outputs: those in `taken`, then by name, by value, and at last by order."""
    reference, candidate = distances.reference, distances.candidate
    found = {name: taken[name] for name in candidate.outputs if name in taken}
    # A recording from elsewhere does not say which of its tensors are outputs.
    ends = reference.outputs if reference.ordered else list(reference.values)

    def add(name: str, other: str) -> None:
        if name not in found and all(pair.partner != other for pair in found.values()):
            found[name] = _as_declared(distances, distances.between(name, other))

    for name in candidate.outputs:
        if name in ends:
            add(name, name)
    options = list(itertools.product(candidate.outputs, reference.outputs))
    options = [(name, other) for name, other in options if name not in found]
    gaps = {
        (name, other): measure.error(
            distances.between(name, other).partner_value(reference), candidate.values[name]
        )
        for name, other in options
    }
    for name, other in sorted(
        options, key=lambda option: (gaps[option] == math.inf, min(gaps[option], RELATED))
    ):
        if gaps[name, other] < math.inf or len(candidate.outputs) == len(reference.outputs):
            add(name, other)
    if not reference.outputs and not reference.ordered:
        for name in candidate.outputs:
            shape = np.shape(candidate.values[name])
            fitting = [other for other, x in reference.values.items() if np.shape(x) == shape]
            rivals = [g for g in candidate.computed if np.shape(candidate.values[g]) == shape]
            if len(fitting) == len(rivals) == 1:
                add(name, fitting[0])
    return list(found.values())


def _as_declared(distances: Distances, pair: TensorPair) -> TensorPair:
    """The pair without its transpose, if the outputs have the same shape.

    A transposed output of the same shape is a fault, unless the inputs are transposed alike.
    """
    cand, ref = distances.values[pair.tensor], distances.reference.values[pair.partner]
    if pair.layout is None or cand.shape != ref.shape or not pair.layout.reorders:
        return pair
    if any(x.layout and x.layout.axes == pair.layout.axes for x in input_pairs(distances)):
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
