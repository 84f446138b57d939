"""A side that consists of recorded tensors, with no graph."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np

from graphtap.analysis.diff.activations.base import Activations, Producer, weight_signatures
from graphtap.analysis.diff.measure import error, is_float, wide
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import ROOT, Layer, natural
from graphtap.results import Result
from graphtap.support.notes import NoteKind, of_kind

_OFTEN = 8
_SYNONYMS = {"dense": "linear", "normalization": "norm", "pooling": "pool", "average": "avg"}


class Recording(Activations):
    """Tensors that were recorded elsewhere, so that no part can be run again."""

    def __init__(self, result: Result, name: str, ordered: bool = True) -> None:
        super().__init__(name, ordered=ordered)
        context = self._context = result.context
        self.reduce = context.reduce
        self.mode_notes = of_kind(result.notes, NoteKind.MODE)
        self.given = {**result.values, **result.outputs}
        # The innermost layer that a tensor leaves is the one that made it.
        layers = sorted(context.layers.values(), key=lambda x: (x.path != ROOT, x.path.count(".")))
        self._layers = {tensor: layer for layer in layers for tensor in layer.outputs}
        for output in result.outputs:
            # A model's output may repeat its last layer's under another name.
            last = next((x for x in reversed(list(result.values)) if x != output), None)
            own = self._layers.get(output)
            unplaced = own is None or own.path == ROOT
            if (
                unplaced
                and last in self._layers
                and not error(self.given[last], self.given[output])
            ):
                self._layers[output] = self._layers[last]
        root = context.layers.get(ROOT)
        inputs = root.inputs if root else ()
        self.outputs = list(result.outputs)
        previous: list[str] = []
        for tensor in self.given if ordered else sorted(self.given, key=natural):
            value, info = self.given[tensor], context.tensors.get(tensor)
            useful = is_float(value) and value.size and (info is None or info.kind == "data")
            if useful or tensor in self.outputs:
                self.add(tensor, value, self._place(tensor), previous)
                self.signatures[tensor] = weight_signatures(self.weights(tensor).values())
                previous = [tensor] if ordered else []
        self.declared_inputs = [tensor for tensor in inputs if tensor in self.given]
        self.inputs = [tensor for tensor in inputs if tensor in self.values]

    def merge_repeats(self) -> None:
        """Move each tensor into the group of an earlier one with the same elements, if any."""
        values, previous = self.values, list[str]()
        digests = {name: digest for name, value in values.items() if (digest := _digest(value))}
        # If most tensors recur often, identical layers computed them, and their order matters.
        if sum(n for n in Counter(digests.values()).values() if n > _OFTEN) > len(values) / 2:
            return
        firsts: dict[bytes, str] = {}
        self.values, self.dataflow = {}, nx.DiGraph()
        vars(self).pop("members", None)
        for name, value in values.items():
            first = firsts.setdefault(digests[name], name) if name in digests else name
            if first == name:
                self.add(name, value, self.producers[name], previous)
                previous = [name] if self.ordered else []
            else:
                self.values[name], self.group[name] = value, first

    @property
    def layers(self) -> Mapping[str, Layer]:
        return self._context.layers

    def _place(self, tensor: str) -> Producer:
        info, layer = self._context.tensors.get(tensor), self._layers.get(tensor)
        if info is not None and info.producer is not None:
            return Producer(info.producer, info.layer, _layer_kind(info.op or ""))
        if layer is None or layer.path == ROOT:
            return Producer(tensor, tensor)
        return Producer(layer.path, layer.path, _layer_kind(layer.type))

    def weights(self, tensor: str) -> dict[str, Array]:
        layer, known = self._layers.get(tensor), self._context.parameters
        paths = () if layer is None or layer.children or layer.path == ROOT else layer.parameters
        getters: Mapping[str, Any] = known.getters
        return {path: np.asarray(getters[path]()) for path in paths if path in known}


def _digest(value: Any) -> bytes | None:
    """A hash of a tensor's elements in any order, unless they are all equal."""
    if not (is_float(value) and value.size > 1 and value.min() < value.max()):
        return None
    return hashlib.sha256(np.sort(wide(value), axis=None).tobytes()).digest()


def _layer_kind(layer_type: str) -> str:
    """One word for what frameworks call `Dense` and `Linear`, or `Conv2D` and `Conv`."""
    kind = re.sub(r"\dd$", "", layer_type.lower())
    for word, usual in _SYNONYMS.items():
        kind = kind.replace(word, usual)
    return kind
