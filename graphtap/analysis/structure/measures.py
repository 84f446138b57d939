"""A figure for each node of a model, by which a graph of it is coloured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from graphtap.analysis.structure.boxes import Box

# The values of a measure whose unit is `fault`.
FINITE, IN_GRADIENT, SPOILED, ORIGIN = range(4)


@dataclass(frozen=True)
class Measure:
    """`name` is for links and files. Without `values`, `about` says how to get them."""

    name: str
    title: str
    about: str
    values: Mapping[Box, float] = field(default_factory=dict)
    unit: Literal["number", "count", "bytes", "seconds", "error", "fault"] = "number"
    # The least top of a colour scale, so that mere rounding does not look grave.
    least: float = 0

    @property
    def adds(self) -> bool:
        """Whether a layer has the sum of its nodes' values, and not the largest."""
        return self.unit in ("count", "bytes", "seconds")


def by_tensor(root: Box, value_of: Callable[[str], float | None]) -> dict[Box, float]:
    """For each node, input and output, the largest value that one of its tensors has."""
    found = {box: largest(map(value_of, box.tensors)) for box in root.leaves()}
    return {box: value for box, value in found.items() if value is not None}


def largest(values: Iterable[float | None]) -> float | None:
    """NaN counts as larger than any number."""
    known = (value for value in values if value is not None)
    return max(known, key=lambda value: (math.isnan(value), value), default=None)
