"""The options of a tap, as the user gave them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphtap.graph.layers.selection import Patterns


@dataclass(frozen=True)
class TapOptions:
    """The arguments of `Model.tap`, which documents them. They refer to no particular graph."""

    select: Patterns | None = None
    grad: Any = None
    grad_parameters: Patterns | None = None
    reduce: str | None = None
    channel_axis: int | None = None
    patch: Mapping[str, Any] | None = None
    outputs: bool = True
    # The bytes that one pass may return.
    max_memory: int | None = None
