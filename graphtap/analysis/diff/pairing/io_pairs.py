"""Pairs the inputs and the outputs of two sides, which a port may rename and lay out anew."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.pairing.distances import RELATED, Likeness, Link
from graphtap.analysis.diff.pairing.layouts import layouts, orders
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.topology import name_of
from graphtap.inputs import feeds

_MOST_WAYS = 8
# As given, channels last and channels first.
_USUAL_ORDERS = 3


def input_names(source: Source) -> list[str]:
    return [name_of(value) for value in source.model.graph.inputs]


def _forms(source: Source, name: str, given: Any) -> list[Any]:
    """`given` in each layout that an input accepts, the likeliest first."""
    value = source.values[name]
    shape = facts.shape_of(value)
    if not isinstance(given, np.ndarray) or not facts.is_tensor(value):
        return [] if isinstance(given, np.ndarray) and facts.is_sequence(value) else [given]
    sizes = None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
    options = [given.transpose(axes) for axes in orders(given.ndim)]
    if sizes is not None and len(sizes) != given.ndim:
        whole = [size or -1 for size in sizes]
        fixed = math.prod(size or 1 for size in sizes)
        fits = whole.count(-1) == 1 and given.size % fixed == 0
        options = [given.reshape(whole)] if fits or given.size == math.prod(whole) else []
    found: list[Any] = []
    for index, option in enumerate(options):
        if found and index >= _USUAL_ORDERS and given.ndim > 3:
            # An image with its rows and columns swapped would hide a transposed first kernel.
            break
        # A fixed batch of 1 is run once for each sample.
        batched = sizes is not None and sizes[:1] == [1] and option.shape[:1] == given.shape[:1]
        if feeds.fits(option.shape, sizes) or (
            batched and feeds.fits(option.shape[1:], (sizes or [])[1:])
        ):
            try:
                found.append(feeds.cast(option, value.dtype or facts.DataType.FLOAT, name))
            except InputError:
                return []
    return found[:4] if measure.is_float(given) else found[:1]


def ways_to_feed(
    source: Source, given: Mapping[str, Any], overrides: Mapping[str, str]
) -> list[tuple[dict[str, Any], dict[str, str]]]:
    """Feeds for a model from arrays under other names, with the name that each came from.

    `overrides` gives that name for some inputs. The likeliest way is first.
    """
    names = input_names(source)
    known = {name: name for name in names if name in given}
    known |= {name: other for name, other in overrides.items() if name in names and other in given}
    rest = [name for name in names if name not in known]
    spare = [other for other in given if other not in known.values()]
    forms = {(n, o): _forms(source, n, given[o]) for n in rest for o in spare}
    forms |= {(n, o): _forms(source, n, given[o]) or [given[o]] for n, o in known.items()}

    def assign(left: list[str], taken: dict[str, str]) -> Iterator[dict[str, str]]:
        if not left:
            yield taken
            return
        for other in spare:
            if other not in taken.values() and forms[left[0], other]:
                yield from assign(left[1:], taken | {left[0]: other})

    def ways() -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
        for origins in assign(rest, known):
            options = [forms[item] for item in origins.items()]
            for arrays in itertools.product(*options):
                yield dict(zip(origins, arrays, strict=True)), origins

    found = list(itertools.islice(ways(), _MOST_WAYS))
    if not found:
        had = listing(f"{name} {list(np.shape(x))}" for name, x in given.items()) or "none"
        raise InputError(
            f"nothing that was given fits the input {listing(map(repr, rest))}. The inputs are: "
            f"{had}. {feeds.expected(source)} Give it a value under its own name."
        )
    return found


def input_links(likeness: Likeness) -> list[Link]:
    """Each input of the pupil with the teacher's that holds the same."""
    teacher, pupil, found = likeness.teacher, likeness.pupil, []
    for name in pupil.inputs:
        options = [likeness.between(name, other) for other in teacher.inputs]
        for link in sorted(options, key=lambda link: link.partner != name):
            if measure.error(link.bring(teacher), pupil.values[name]) < 0.01:
                found.append(link)
                break
    return found


def output_links(likeness: Likeness, taken: Mapping[str, Link]) -> list[Link]:
    """Outputs pair by name, then by their values, and then in their order."""
    teacher, pupil = likeness.teacher, likeness.pupil
    found = {name: taken[name] for name in pupil.outputs if name in taken}
    # A recording from elsewhere does not say which of its tensors are outputs.
    ends = teacher.outputs if teacher.ordered else list(teacher.values)

    def pair(name: str, other: str) -> None:
        if name not in found and all(link.partner != other for link in found.values()):
            found[name] = _as_declared(likeness, likeness.between(name, other))

    for name in pupil.outputs:
        if name in ends:
            pair(name, name)
    options = list(itertools.product(pupil.outputs, teacher.outputs))
    options = [(name, other) for name, other in options if name not in found]
    gaps = {
        (name, other): measure.error(
            likeness.between(name, other).bring(teacher), pupil.values[name]
        )
        for name, other in options
    }
    for name, other in sorted(
        options, key=lambda option: (gaps[option] == math.inf, min(gaps[option], RELATED))
    ):
        if gaps[name, other] < math.inf or len(pupil.outputs) == len(teacher.outputs):
            pair(name, other)
    if not teacher.outputs and not teacher.ordered:
        for name in pupil.outputs:
            shape = np.shape(pupil.values[name])
            fitting = [other for other, x in teacher.values.items() if np.shape(x) == shape]
            rivals = [f for f in pupil.computed if np.shape(pupil.values[f]) == shape]
            if len(fitting) == len(rivals) == 1:
                pair(name, fitting[0])
    return list(found.values())


def _as_declared(likeness: Likeness, link: Link) -> Link:
    """An output of the same shape in another order is wrong, unless the inputs are in it too."""
    own, theirs = likeness.values[link.tensor], likeness.teacher.values[link.partner]
    if link.layout is None or own.shape != theirs.shape or not link.layout.reorders:
        return link
    if any(x.layout and x.layout.axes == link.layout.axes for x in input_links(likeness)):
        return link
    wired = likeness.teacher.wired and likeness.pupil.wired
    return Link(link.tensor, link.partner, layouts(own.shape, own.shape)[0]) if wired else link


def agreement(teacher: Side, pupil: Side) -> float:
    """How many of the pupil's tensors have a close partner, each by how close."""
    likeness = Likeness(teacher, pupil, pupil.values)
    nearest = {family: likeness.nearest(family)[:1] for family in pupil.computed}
    return sum(
        1 - likeness.distance(family, found[0]) / RELATED
        for family, found in nearest.items()
        if found and family not in likeness.flat
    )
