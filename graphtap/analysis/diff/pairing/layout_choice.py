"""Chooses the layout of a pair whose values are too far apart to show it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.pairing.distances import RELATED, Likeness, Link
from graphtap.analysis.diff.pairing.layouts import Layout, layouts, positions, transposition
from graphtap.graph.facts import Array
from graphtap.graph.shapes.shape_rules import operators

# Further apart than this, a wrong layout can fit best by chance.
TELLING = 0.1
# A map that is nearly the same everywhere fits this well with its rows and columns swapped.
_SMOOTH = 1e-3
_CHANNELS_FIRST = operators("Conv ConvTranspose MaxPool AveragePool")
_CHANNELS_FIRST |= operators("BatchNormalization InstanceNormalization GroupNormalization")
_DEPTH = 3


def laid_out(
    likeness: Likeness, family: str, partner: str, earlier: Mapping[str, Link], above: Iterable[str]
) -> Link:
    """A link between two families. In doubt, it is laid out like what they are computed from."""
    link, distance = likeness.link(family, partner), likeness.distance(family, partner)
    own, theirs = likeness.values[family], likeness.teacher.values[partner]
    sure = distance < (_SMOOTH if link.layout and link.layout.reorders else TELLING)
    if sure or not (measure.is_float(own) and measure.is_float(theirs) and own.size):
        return link
    kinds = {likeness.pupil.places[family].kind, likeness.teacher.places[partner].kind}
    # The standard fixes the layout of some operators, and a product has none of its operands'.
    fixed = kinds <= _CHANNELS_FIRST
    plain = [transposition(theirs.shape, tuple(range(theirs.ndim)))] * (
        fixed or kinds == {"MatMul"}
    )
    before = (earlier[near].layout for near in above if near in earlier)
    for layout in itertools.chain(plain, _of_operands(likeness, family, partner, earlier), before):
        if layout is not None and len(layout.axes) == theirs.ndim == own.ndim:
            usual = transposition(theirs.shape, layout.axes)
            if usual.shape == own.shape or not layouts(theirs.shape, own.shape):
                if distance < RELATED and not fixed and link.layout is not None:
                    arrays = likeness.teacher.values[link.partner], likeness.values[link.tensor]
                    if _gap(link.layout, *arrays) < 0.5 * _gap(usual, theirs, own):
                        return link
                return Link(family, partner, usual)
    return link


def _of_operands(
    likeness: Likeness, family: str, partner: str, earlier: Mapping[str, Link]
) -> Iterator[Layout]:
    """The layouts between the tensors that both sides read, once the pupil is fed."""
    teacher, pupil = likeness.teacher, likeness.pupil
    paired = {pupil.family[name]: teacher.family[link.partner] for name, link in earlier.items()}
    others = list(_operands(teacher, partner, set(paired.values())))
    for name in _operands(pupil, family, paired):
        own = earlier[name].bring(teacher) if name in earlier else likeness.values[name]
        for other in (x for x in others if teacher.family[x] == paired[pupil.family[name]]):
            theirs = teacher.values[other]
            if measure.is_float(own) and measure.is_float(theirs):
                gaps = {way: _gap(way, theirs, own) for way in layouts(theirs.shape, own.shape)}
                good = min(1.5 * min(gaps.values(), default=0), RELATED / 2)
                yield from (way for way, gap in gaps.items() if gap <= good)


def _operands(
    side: Side, family: str, paired: Collection[str], depth: int = _DEPTH
) -> Iterator[str]:
    for name in side.reads[family] if depth else ():
        if side.family[name] in paired:
            yield name
        else:
            yield from _operands(side, side.family[name], paired, depth - 1)


def _gap(layout: Layout, theirs: Array, own: Array) -> float:
    at = positions(own.size)
    return measure.error(np.take(theirs, layout.sources(at)), np.take(own, at))
