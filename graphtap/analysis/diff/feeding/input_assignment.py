"""Assigns the given arrays to a model's inputs, which may have other names and layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.pairing.layouts import orders
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.topology import name_of
from graphtap.inputs import feeds

_MAX_ASSIGNMENTS = 8
# The first orders of axes are: as given, channels last, and channels first.
_USUAL_ORDERS = 3


def input_names(source: Source) -> list[str]:
    return [name_of(value) for value in source.model.graph.inputs]


def _accepted_layouts(source: Source, name: str, given: Any) -> list[Any]:
    """The array `given` in each layout that the input `name` accepts, the likeliest first."""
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


def input_assignments(
    source: Source, given: Mapping[str, Any], overrides: Mapping[str, str]
) -> list[tuple[dict[str, Any], dict[str, str]]]:
    """The possible feeds for a model, the likeliest first.

    Each comes with a map from input names to the names in `given`. `overrides` prescribes some
    entries of that map.
    """
    names = input_names(source)
    known = {name: name for name in names if name in given}
    known |= {name: other for name, other in overrides.items() if name in names and other in given}
    rest = [name for name in names if name not in known]
    spare = [other for other in given if other not in known.values()]
    accepted = {(n, o): _accepted_layouts(source, n, given[o]) for n in rest for o in spare}
    accepted |= {
        (n, o): _accepted_layouts(source, n, given[o]) or [given[o]] for n, o in known.items()
    }

    def assign(left: list[str], taken: dict[str, str]) -> Iterator[dict[str, str]]:
        if not left:
            yield taken
            return
        for other in spare:
            if other not in taken.values() and accepted[left[0], other]:
                yield from assign(left[1:], taken | {left[0]: other})

    def assignments() -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
        for origins in assign(rest, known):
            options = [accepted[item] for item in origins.items()]
            for arrays in itertools.product(*options):
                yield dict(zip(origins, arrays, strict=True)), origins

    found = list(itertools.islice(assignments(), _MAX_ASSIGNMENTS))
    if not found:
        had = listing(f"{name} {list(np.shape(x))}" for name, x in given.items()) or "none"
        raise InputError(
            f"nothing that was given fits the input {listing(map(repr, rest))}. The inputs are: "
            f"{had}. {feeds.expected(source)} Give it a value under its own name."
        )
    return found
