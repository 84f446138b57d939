"""Folds a run of equal blocks in a summary into one, whose figures are their sums."""

from __future__ import annotations

import itertools
import string
from collections.abc import Hashable, Sequence
from dataclasses import replace

from graphtap.analysis.structure.summary_records import LayerSummary
from graphtap.analysis.structure.tree import stem

_FEWEST = 3


def folded(layers: Sequence[LayerSummary]) -> list[LayerSummary]:
    """The layers, each before those inside it, with `h.0` to `h.11` as one called `h.0-11`."""
    if not layers:
        return []
    starts = [i for i, layer in enumerate(layers) if layer.depth == layers[0].depth]
    families = [layers[a:b] for a, b in itertools.pairwise([*starts, len(layers)])]
    found: list[LayerSummary] = []
    for _, equal in itertools.groupby(families, _form):
        run = list(equal)
        are_blocks = len(run) >= _FEWEST and len(run[0]) > 1 and run[0][0].parameter_count
        for first, *inside in [_summed(run)] if are_blocks else run:
            found += [first, *folded(inside)]
    return found


def _form(family: Sequence[LayerSummary]) -> Hashable:
    """What equal layers share. An exporter may fuse a sum into the norms of all but the first."""
    path = family[0].path
    sizes = [(x.path.removeprefix(path), x.parameter_count, x.macs) for x in family]
    shapes = {output.shape for output in family[0].outputs if not output.is_cache}
    return stem(path), family[0].type, frozenset(shapes), tuple(sizes)


def _summed(run: Sequence[Sequence[LayerSummary]]) -> list[LayerSummary]:
    first, last = run[0][0].path, run[-1][0].path
    path = f"{first}-{last.removeprefix(first.rstrip(string.digits))}"
    found = [
        replace(
            same[-1],
            path=path + same[-1].path.removeprefix(last),
            parameter_count=sum(layer.parameter_count for layer in same),
            macs=sum(layer.macs for layer in same),
            macs_exact=all(layer.macs_exact for layer in same),
            activation_bytes=sum(layer.activation_bytes for layer in same),
            activation_bytes_exact=all(layer.activation_bytes_exact for layer in same),
            seconds=None if same[0].seconds is None else sum(x.seconds or 0 for x in same),
        )
        for same in zip(*run, strict=True)
    ]
    return [replace(found[0], type=f"{len(run)} × {found[0].type}".strip()), *found[1:]]
