"""Chooses the layout change of a pair whose values are too far apart to show it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.pairing.distances import RELATED, Distances
from graphtap.analysis.diff.pairing.layouts import LayoutChange, layouts, positions, transposition
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.graph import operators
from graphtap.graph.facts import Array

# Further apart than this, a wrong layout can fit best by chance.
LAYOUT_UNSURE = 0.1
# A nearly uniform feature map fits this well with its rows and columns swapped.
_SMOOTH = 1e-3
_CHANNELS_FIRST = (operators.WINDOWED | operators.CHANNEL_NORMS).difference(operators.FORMS)
_DEPTH = 3


def pair_with_layout(
    distances: Distances,
    group: str,
    partner: str,
    earlier: Mapping[str, TensorPair],
    above: Iterable[str],
) -> TensorPair:
    """The pair for two groups. If the values leave its layout open, earlier pairs decide.

    `earlier` holds the pairs so far, and `above` the groups that this one is computed from.
    """
    pair, distance = distances.best_pair(group, partner), distances.distance(group, partner)
    cand, ref = distances.values[group], distances.reference.values[partner]
    sure = distance < (_SMOOTH if pair.layout and pair.layout.reorders else LAYOUT_UNSURE)
    if sure or not (measure.is_float(cand) and measure.is_float(ref) and cand.size):
        return pair
    kinds = {distances.candidate.producers[group].kind, distances.reference.producers[partner].kind}
    # ONNX fixes the layout of some operators, and a matrix product does not keep its operands'.
    fixed = kinds <= _CHANNELS_FIRST
    unchanged = transposition(ref.shape, tuple(range(ref.ndim)))
    plain = [unchanged] if fixed or kinds == {"MatMul"} else []
    before = (earlier[near].layout for near in above if near in earlier)
    for layout in itertools.chain(
        plain, _operand_layouts(distances, group, partner, earlier), before
    ):
        if layout is not None and len(layout.axes) == ref.ndim == cand.ndim:
            usual = transposition(ref.shape, layout.axes)
            if usual.shape == cand.shape or not layouts(ref.shape, cand.shape):
                if distance < RELATED and not fixed and pair.layout is not None:
                    arrays = distances.reference.values[pair.partner], distances.values[pair.tensor]
                    if _sampled_error(pair.layout, *arrays) < 0.5 * _sampled_error(
                        usual, ref, cand
                    ):
                        return pair
                return TensorPair(group, partner, usual)
    return pair


def _operand_layouts(
    distances: Distances, group: str, partner: str, earlier: Mapping[str, TensorPair]
) -> Iterator[LayoutChange]:
    """The layout changes between the operands of two groups, as they are in a replay."""
    reference, candidate = distances.reference, distances.candidate
    paired = {
        candidate.group[name]: reference.group[pair.partner] for name, pair in earlier.items()
    }
    others = list(_operands(reference, partner, set(paired.values())))
    for name in _operands(candidate, group, paired):
        cand = earlier[name].partner_value(reference) if name in earlier else distances.values[name]
        for other in (x for x in others if reference.group[x] == paired[candidate.group[name]]):
            ref = reference.values[other]
            if measure.is_float(cand) and measure.is_float(ref):
                gaps = {
                    layout: _sampled_error(layout, ref, cand)
                    for layout in layouts(ref.shape, cand.shape)
                }
                good = min(1.5 * min(gaps.values(), default=0), RELATED / 2)
                yield from (layout for layout, gap in gaps.items() if gap <= good)


def _operands(
    side: Activations, group: str, paired: Collection[str], depth: int = _DEPTH
) -> Iterator[str]:
    """The nearest tensors in `paired` groups that a group is computed from."""
    for name in side.reads[group] if depth else ():
        if side.group[name] in paired:
            yield name
        else:
            yield from _operands(side, side.group[name], paired, depth - 1)


def _sampled_error(layout: LayoutChange, ref: Array, cand: Array) -> float:
    at = positions(cand.size)
    return measure.error(np.take(ref, layout.sources(at)), np.take(cand, at))
