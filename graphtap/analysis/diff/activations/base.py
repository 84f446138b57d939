"""The tensors of one side in the order of execution, and the dependencies between them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np

from graphtap.analysis.diff.measure import is_float
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import Layer

# A weight's size, minimum and maximum. They survive a transpose, a flip and a cast to float16.
WeightSignature = tuple[int, float, float]


@dataclass(frozen=True)
class Producer:
    """The node and layer that make a tensor. `kind` is the operator or layer type, or ''."""

    node: str
    layer: str
    kind: str = ""


@dataclass(eq=False, repr=False)
class Activations:
    """The tensors of one side of a comparison, by name.

    A tensor and its reshaped or transposed forms make one *group*, named after its first member.
    Groups are what is paired, since two exporters rarely rearrange a tensor in the same way.
    `dataflow` has a vertex for each group, and an edge to each group that is computed from it.
    """

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    producers: dict[str, Producer] = field(default_factory=dict)
    # The group of each tensor.
    group: dict[str, str] = field(default_factory=dict)
    dataflow: nx.DiGraph[str] = field(default_factory=nx.DiGraph)
    # For each group, the tensors (not the groups) that its first member is computed from.
    reads: dict[str, list[str]] = field(default_factory=dict)
    # The signatures of the weights that go into each group.
    signatures: dict[str, set[WeightSignature]] = field(default_factory=dict)
    # For the result of a cast, or of quantising and dequantising, the group that it is a copy of.
    copies: dict[str, str] = field(default_factory=dict)
    # Whether `dataflow` holds true dependencies. A recording only chains its tensors in order.
    has_graph: bool = False
    # Whether the order of execution is known.
    ordered: bool = True
    # TF32 rounds more than the tensors' types show.
    uses_tf32: bool = False
    # Groups that the user wants left unpaired.
    ignored: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, value: Any, producer: Producer, parents: Iterable[str] = ()) -> None:
        """Add a tensor as the first member of a new group."""
        self.values[name], self.producers[name], self.group[name] = value, producer, name
        self.reads[name] = list(parents)
        self.dataflow.add_node(name)
        self.dataflow.add_edges_from((self.group[parent], name) for parent in self.reads[name])

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        """The tensors of each group."""
        found: dict[str, list[str]] = {}
        for name, group in self.group.items():
            found.setdefault(group, []).append(name)
        return found

    def original(self, name: str) -> str:
        """The group of a tensor or, for a cast or quantised copy, the group that it copies."""
        group = self.group[name]
        return self._originals[group] if group in self.copies else group

    @functools.cached_property
    def _originals(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for copy, source in self.copies.items():
            found[copy] = found.get(source, source)
        return found

    @property
    def computed(self) -> list[str]:
        """The groups that are neither inputs nor copies."""
        inputs = set(self.inputs)
        return [g for g in self.members if g not in self.copies and g not in inputs]

    def named(self, name: str) -> list[str]:
        """The tensors that the name of a tensor, a node or a layer stands for."""
        if name in self.values:
            return [name]
        ends = self.layers[name].outputs if name in self.layers else ()
        made = [tensor for tensor, producer in self.producers.items() if producer.node == name]
        return [tensor for tensor in ends if tensor in self.values] or made

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {}

    def weights(self, tensor: str) -> dict[str, Array]:
        """The weights of the layer that makes a tensor, by name."""
        return {}


def weight_signatures(weights: Iterable[Array]) -> set[WeightSignature]:
    """The signatures of those float weights that are varied enough to identify a layer."""
    with np.errstate(all="ignore"):
        found = {
            (w.size, float(np.float16(w.min())), float(np.float16(w.max())))
            for w in weights
            if is_float(w) and w.size > 3
        }
    return {signature for signature in found if signature[1] < signature[2]}
