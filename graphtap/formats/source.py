"""A model as every format hands it over."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphtap.graph.layers.outline import Outline
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.shapes.inference import Oracle
from graphtap.graph.topology import values_by_name


@dataclass
class Source:
    """Both graphs are sorted, have unique names, and have the facts of their values inferred."""

    name: str
    # The author's graph. Its nodes and values are all that users see.
    model: ir.Model
    # The same in ONNX operators, with each of the author's tensors under the same name. For an
    # ONNX file it is `model` itself.
    standard: ir.Model
    # The model's file first, then its weights'. Nothing that graphtap writes may replace them.
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Those of the notes that hold only until real inputs are given.
    guesses: list[str] = field(default_factory=list, kw_only=True)
    # Initializers that the model lets a caller replace, as if they were inputs.
    defaults: frozenset[str] = frozenset()
    # A size that is known to work, for dynamic dimensions by name.
    sizes: dict[str, int] = field(default_factory=dict)
    # What an engine of the model's own framework needs.
    native: Any = None
    # For a format that stores no input shapes: the same model read again for a call's inputs, if
    # they do not fit this reading of it. Inputs of one shape always get the same object.
    refit: Callable[[Any], Source | None] = lambda inputs: None
    # Reads the same files again, in another process. It can be pickled, and `replace` drops it.
    origin: Callable[[], Source] | None = field(default=None, init=False)
    # Raises if a pruned copy of `standard` still needs something that the format could not supply.
    verify: Callable[[ir.Graph], None] = lambda graph: None
    # Gives the output types of the operators that only the runtime knows.
    oracle: Oracle | None = field(default=None, kw_only=True)

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.model.graph)

    @functools.cached_property
    def axes(self) -> Axes:
        """The roles of axes, for the values of `standard`."""
        return Axes(self.standard.graph)

    @functools.cached_property
    def values(self) -> dict[str, ir.Value]:
        """The values of `standard`, by name."""
        return values_by_name(self.standard.graph)
