"""The options of a tap, as the user gave them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphtap.graph.layers.selection import Patterns


@dataclass(frozen=True)
class TapOptions:
    """The arguments of `Model.tap`, which documents them. They refer to no particular graph."""

    select: Any = None
    grad: Any = None
    grad_parameters: Patterns | None = None
    reduce: Any = None
    channel_axis: int | None = None
    patch: Mapping[Any, Any] | None = None
    outputs: bool = True
    # The bytes that one pass may return.
    max_memory: int | None = None
    per_sample: bool = False
    # Arrays for placeholders that are the same in every call, as over a data set.
    placeholders: Mapping[str, Any] | None = None
