"""One side of a comparison: its tensors in the order of execution, and how they hang together."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import networkx as nx
import numpy as np

from graphtap.analysis.diff.measure import is_float, wide
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import ROOT, Layer, natural
from graphtap.results import Result

# A weight's size and extremes, which no transposing, flipping or cast to float16 changes.
Mark = tuple[int, float, float]

_SYNONYMS = {"dense": "linear", "normalization": "norm", "pooling": "pool", "average": "avg"}


@dataclass(frozen=True)
class Place:
    """Where a tensor is made. `kind` is the operator or the type of layer, or '' if unknown."""

    node: str
    layer: str
    kind: str = ""


@dataclass(eq=False, repr=False)
class Side:
    """Tensors that only rearrange another belong to its family, and families are what is paired.

    `flow` has a vertex for each family, named after its first member, and an edge to each family
    that is computed from it.
    """

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    places: dict[str, Place] = field(default_factory=dict)
    family: dict[str, str] = field(default_factory=dict)
    flow: nx.DiGraph[str] = field(default_factory=nx.DiGraph)
    # For each family, the very tensors that its first member is computed from.
    reads: dict[str, list[str]] = field(default_factory=dict)
    marks: dict[str, set[Mark]] = field(default_factory=dict)
    # Casts and quantise pairs: the family that each is a coarser copy of.
    copies: dict[str, str] = field(default_factory=dict)
    # Whether `flow` holds true dependencies, and not just one tensor after another.
    wired: bool = False
    ordered: bool = True
    # Whether it rounds more than its tensors' types show, as TF32 does.
    coarse: bool = False
    # Families that the user wants left unpaired.
    ignored: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, value: Any, place: Place, parents: Iterable[str] = ()) -> None:
        """Add a tensor that starts a family."""
        self.values[name], self.places[name], self.family[name] = value, place, name
        self.reads[name] = list(parents)
        self.flow.add_node(name)
        self.flow.add_edges_from((self.family[parent], name) for parent in self.reads[name])

    @functools.cached_property
    def members(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, family in self.family.items():
            found.setdefault(family, []).append(name)
        return found

    def original(self, name: str) -> str:
        """The family that `name` is a rearranged or coarser copy of."""
        family = self.family[name]
        return self.original(self.copies[family]) if family in self.copies else family

    @property
    def computed(self) -> list[str]:
        """The families that are neither inputs nor copies."""
        return [f for f in self.members if f not in self.copies and f not in self.inputs]

    def named(self, name: str) -> list[str]:
        """The tensors that the name of a tensor, a node or a layer stands for."""
        if name in self.values:
            return [name]
        ends = self.layers[name].outputs if name in self.layers else ()
        made = [tensor for tensor, place in self.places.items() if place.node == name]
        return [tensor for tensor in ends if tensor in self.values] or made

    @property
    def layers(self) -> Mapping[str, Layer]:
        return {}

    def weights(self, tensor: str) -> dict[str, Array]:
        """The weights of the layer that makes a tensor, by name."""
        return {}


def marks_of(weights: Iterable[Array]) -> set[Mark]:
    with np.errstate(all="ignore"):
        found = {
            (w.size, float(np.float16(w.min())), float(np.float16(w.max())))
            for w in weights
            if is_float(w) and w.size > 3
        }
    return {mark for mark in found if mark[1] < mark[2]}


class Recording(Side):
    """Values that were recorded elsewhere, so that nothing can be run again."""

    def __init__(self, result: Result, name: str, ordered: bool = True) -> None:
        super().__init__(name, ordered=ordered)
        context = self._context = result.context
        self.reduce = context.reduce
        self.given = {**result.values, **result.outputs}
        # The innermost layer that a tensor leaves is the one that made it.
        layers = sorted(context.layers.values(), key=lambda x: (x.path != ROOT, x.path.count(".")))
        self._layers = {tensor: layer for layer in layers for tensor in layer.outputs}
        root = context.layers.get(ROOT)
        inputs = root.inputs if root else ()
        self.outputs = list(result.outputs)
        previous: list[str] = []
        for tensor in self.given if ordered else sorted(self.given, key=natural):
            value, info = self.given[tensor], context.tensors.get(tensor)
            useful = is_float(value) and value.size and (info is None or info.kind == "data")
            if useful or tensor in self.outputs:
                self.add(tensor, value, self._place(tensor), previous)
                self.marks[tensor] = marks_of(self.weights(tensor).values())
                previous = [tensor] * ordered
        self.declared_inputs = [tensor for tensor in inputs if tensor in self.given]
        self.inputs = [tensor for tensor in inputs if tensor in self.values]

    def merge_repeats(self) -> None:
        """Put a tensor in the family of an earlier one with the same elements."""
        firsts: dict[bytes, str] = {}
        values, previous = self.values, list[str]()
        self.values, self.flow = {}, nx.DiGraph()
        vars(self).pop("members", None)
        for name, value in values.items():
            first = name
            if is_float(value) and value.size > 1 and value.min() < value.max():
                elements = np.sort(wide(value), axis=None).tobytes()
                first = firsts.setdefault(hashlib.sha256(elements).digest(), name)
            if first == name:
                self.add(name, value, self.places[name], previous)
                previous = [name] * self.ordered
            else:
                self.values[name], self.family[name] = value, first

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self._context.layers

    def _place(self, tensor: str) -> Place:
        info, layer = self._context.tensors.get(tensor), self._layers.get(tensor)
        if info is not None and info.producer is not None:
            return Place(info.producer, info.layer, _kind(info.op or ""))
        if layer is None or layer.path == ROOT:
            return Place(tensor, tensor)
        return Place(layer.path, layer.path, _kind(layer.type))

    def weights(self, tensor: str) -> dict[str, Array]:
        layer, known = self._layers.get(tensor), self._context.parameters
        paths = () if layer is None or layer.children or layer.path == ROOT else layer.parameters
        getters: Mapping[str, Any] = known.getters
        return {path: np.asarray(getters[path]()) for path in paths if path in known}


def _kind(layer_type: str) -> str:
    """One word for what frameworks call `Dense` and `Linear`, or `Conv2D` and `Conv`."""
    kind = re.sub(r"\dd$", "", layer_type.lower())
    for word, usual in _SYNONYMS.items():
        kind = kind.replace(word, usual)
    return kind
