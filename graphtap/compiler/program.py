"""The interface of a compiled plan: what a run is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from graphtap.graph.facts import Array
from graphtap.plan import Edge


@dataclass
class Feeds:
    """What one run is given. Arrays have the types of the tensors that they stand for."""

    inputs: dict[str, Any]
    patches: dict[str, Array] = field(default_factory=dict)
    cotangents: dict[str, Array] = field(default_factory=dict)
    labels: Array | None = None
    keep_on_device: bool = False
    # Outputs that only feed the next run. An engine may leave them on its device.
    kept_outputs: Collection[str] = ()
    # The sizes of the model's named dimensions, where they are known.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # Takes a tensor's name, and its value or gradient. An engine may call it on any unreduced
    # result, from any thread, and give what it returns in the array's place.
    summarise: Callable[[str, Array], Any] | None = None


@dataclass
class Fetched:
    """What one run gives, by the plan's names and in its order. What never ran is left out."""

    outputs: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    grads: dict[str, Any] = field(default_factory=dict)
    weight_grads: dict[str, Any] = field(default_factory=dict)
    edges: dict[Edge, Any] = field(default_factory=dict)
    # One number for each sample, where the objective is a loss.
    loss: Array | None = None
    notes: list[str] = field(default_factory=list)


class Program(Protocol):
    """A plan, compiled."""

    @property
    def inputs(self) -> Sequence[str]:
        """The model's inputs that the plan needs."""

    @property
    def notes(self) -> Sequence[str]:
        """What users should know in order to read the results."""

    def __call__(self, feeds: Feeds) -> Fetched: ...

    def save(self, path: Path) -> None:
        """Write the rewritten graph."""
