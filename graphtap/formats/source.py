"""A model as every format hands it over."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphtap.formats.description import KEY, Description, parse
from graphtap.graph.layers.outline import Outline
from graphtap.graph.operators import is_random
from graphtap.graph.shapes.axes import Axes
from graphtap.graph.shapes.inference import Oracle, infer
from graphtap.graph.subgraph import reached_by
from graphtap.graph.topology import all_graphs, all_nodes, values_by_name


@dataclass
class Source:
    """A loaded model, in the one form that every format produces.

    Both graphs are sorted, have unique names, and have their types and shapes inferred.
    """

    name: str
    # The author's graph. Its nodes and values are all that users see.
    model: ir.Model
    # The same in ONNX operators, with each of the author's tensors under the same name. For an
    # ONNX file it is `model` itself, unless a training mode had to be turned off.
    standard: ir.Model
    # The model's file first, then its weights'. Nothing that graphtap writes may replace them.
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Initializers that the model lets a caller replace, as if they were inputs.
    defaults: frozenset[str] = frozenset()
    # A size that is known to work, for dynamic dimensions by name.
    sizes: dict[str, int] = field(default_factory=dict)
    # What an engine of the model's own framework needs.
    native: Any = None
    # Set by a format that stores no input shapes. It reads the model again for inputs that do not
    # fit this reading. Inputs of one shape always get the same object. Call `fitted_to`.
    reread: Callable[[Any], Source | None] = lambda inputs: None
    # Reads the same model again, in another process. It can be pickled, and `replace` drops it.
    origin: Callable[[], Source] | None = field(default=None, init=False)
    # Raises if a pruned copy of `standard` still needs something that the format could not supply.
    verify: Callable[[ir.Graph], None] = lambda graph: None
    # Gives the output types of the operators that only the runtime knows.
    oracle: Oracle | None = field(default=None, kw_only=True)
    # The inputs of `standard` that a tap's expressions added.
    placeholders: tuple[str, ...] = field(default=(), kw_only=True)
    # Further tensors of `standard` that users can name, by group, such as `hidden_states`.
    selectors: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)
    # The loaded model, if this is one of its forms with `selectors`.
    loaded: Source | None = field(default=None, kw_only=True)
    # The value of the flag, if this is one branch of a merged decoder.
    branch: bool | None = field(default=None, kw_only=True)
    # What other modules have worked out about the model, each under a key of its own.
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def fitted_to(self, inputs: Any) -> Source:
        """The model as it is for these inputs. `gt.load(model, inputs)` and every run apply it."""
        return self.reread(inputs) or self

    def with_expressions(self, standard: ir.Model, placeholders: Sequence[str]) -> Source:
        """The same model, with a `standard` graph that has further tensors and inputs."""
        extended = replace(self, standard=standard, placeholders=tuple(placeholders))
        extended.outline = self.outline
        return extended

    @property
    def inputs(self) -> list[ir.Value]:
        """The inputs that a call can give: the author's, and then a tap's placeholders."""
        return [*self.model.graph.inputs, *(self.values[name] for name in self.placeholders)]

    def with_graph(self, model: ir.Model) -> Source:
        """A source for an edited clone or a part of `standard`, with its shapes inferred anew."""
        infer(model.graph, self.oracle)
        return Source(
            self.name,
            model,
            model,
            self.files,
            self.notes,
            self.defaults.intersection(model.graph.initializers),
            self.sizes,
            verify=self.verify,
            oracle=self.oracle,
        )

    @functools.cached_property
    def description(self) -> Description:
        """The classes and preprocessing that a tuned or cut model was saved with."""
        text = self.standard.metadata_props.get(KEY)
        return Description() if text is None else parse(text, self.name)

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.model.graph)

    @functools.cached_property
    def axes(self) -> Axes:
        """The roles of axes, for the values of `standard`."""
        return Axes(self.standard.graph)

    @functools.cached_property
    def sample_dependent(self) -> set[ir.Value]:
        """The values of `standard` that can differ from sample to sample, or in their number."""
        graph = self.standard.graph
        starts = [
            value
            for inner in all_graphs(graph)
            for value in inner.inputs
            if value.name not in self.placeholders or self.axes.batch(value) is not None
        ]
        for node in all_nodes(graph):
            # A constant that is repeated for each sample, as a class token is, has their number.
            repeats = node.op_type in ("Expand", "Tile", "ConstantOfShape")
            if is_random(node) or (repeats and self.axes.batch(node.outputs[0]) is not None):
                starts += node.outputs
        return reached_by(graph, starts)

    @functools.cached_property
    def values(self) -> dict[str, ir.Value]:
        """The values of `standard`, by name."""
        return values_by_name(self.standard.graph)
