"""Copies the tensor at each mark of a run. `formats/frameworks/trace.py` defines marks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from graphtap.formats.frameworks.adapter import Adapter, ModelArguments
from graphtap.formats.frameworks.tensor_names import TensorNames
from graphtap.formats.frameworks.trace import Trace
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import ROOT, Layer
from graphtap.graph.layers.selection import Index
from graphtap.results import Collection, Context, Result

# The gradient of each tensor, and the part of it that each layer sends back, by layer and tensor.
Gradients: TypeAlias = tuple[dict[str, Array], dict[tuple[str, str], Array]]


class Recorder:
    """Records one forward run. `arrays` holds the value at each mark.

    `origins` maps a mark to the previous mark of the same, unchanged tensor.
    """

    def __init__(self, adapter: Adapter, given: ModelArguments) -> None:
        self.adapter, self.given = adapter, given
        self.trace = Trace(adapter.is_tensor, self.mark, eager=True)
        # Marks of the same, unchanged tensor share an array.
        self.arrays: list[Array] = []
        self.origins: dict[int, int] = {}
        self.output_tensors: dict[str, Any] = {}
        # Gradients "before" and "after" a mark, by its number, and of a "weight", by its path.
        self.found: dict[tuple[str, Any], Array] = {}
        self.notes: list[str] = []
        self.loss: Array | None = None
        # The last mark of each tensor, by its id. The tensor is held so that its id stays its own.
        self._seen: dict[int, tuple[Any, int]] = {}

    def run(self) -> None:
        with self.adapter.translating_errors(self.given):
            self.output_tensors = self.adapter.call(self.given, self.trace)
        self._seen.clear()

    def mark(self, tensor: Any, number: int) -> Any:
        """Keep a copy of the tensor at a mark, and return what the model goes on with."""
        array = self.adapter.numpy(tensor)
        _, earlier = self._seen.get(id(tensor), (None, None))
        is_input = self.trace.marks[number].parent is None and number in self.trace.calls[0].inputs
        if earlier is not None and not is_input and same(self.arrays[earlier], array):
            self.origins[number] = earlier
            self.arrays.append(self.arrays[earlier])
        else:
            # A later layer may write to the tensor.
            self.arrays.append(np.array(array, order="C"))
        marked = self.passed_on(tensor, number)
        if number not in self.origins:
            self._seen[id(tensor)] = tensor, number
        self._seen[id(marked)] = marked, number
        return marked

    def mode_notes(self) -> list[str]:
        return self.adapter.mode_notes(self.given, self.trace)

    def passed_on(self, tensor: Any, number: int) -> Any:
        return tensor

    def naming(self) -> TensorNames:
        taken = self.adapter.parameters()
        return TensorNames(
            self.trace,
            self.origins,
            self.differs,
            self.given.names,
            list(self.output_tensors),
            taken,
        )

    def total_gradient(self, mark: int) -> Array | None:
        """The gradient of a tensor from all its consumers, given the tensor's first mark."""
        return self.found.get(("before", mark), self.found.get(("after", mark)))

    def differs(self, number: int, naming: TensorNames) -> bool:
        """Whether a mark's gradient differs from its origin's. See `TensorNames`."""
        if number not in self.origins or number in self.trace.marks[number].inputs:
            return False
        own, met = (
            self.total_gradient(number),
            self.total_gradient(naming.first_mark[self.origins[number]]),
        )
        return own is not None and (met is None or not same(own, met))

    def gradients(self, naming: TensorNames) -> Gradients:
        wholes = {naming.names[mark]: self.total_gradient(mark) for mark in sorted(naming.names)}
        grads = {name: gradient for name, gradient in wholes.items() if gradient is not None}
        sent_back = {}
        for mark, call in enumerate(self.trace.marks):
            part, name = self.found.get(("after", mark)), naming.name(mark)
            if part is not None and mark in call.inputs:
                whole = grads.get(name)
                shared = whole is not None and same(whole, part)
                sent_back[naming.path(call), name] = grads[name] if shared else part
        weights = {key: g for (kind, key), g in self.found.items() if kind == "weight"}
        return grads | weights, sent_back

    def result(self, weights: Collection | None = None) -> Result:
        """The recording so far. `weights` are those of an earlier result, to save copying them."""
        adapter, naming = self.adapter, self.naming()
        if weights is None:
            copies = {path: np.array(adapter.numpy(w)) for path, w in adapter.parameters().items()}
            getters = {path: functools.partial(copies.__getitem__, path) for path in copies}
            weights = Collection(getters, [_by_layer(copies)])
        layers = _layers(self.trace, naming, _by_layer(weights))
        values = {naming.names[mark]: self.arrays[mark] for mark in sorted(naming.names)}
        grads, sent_back = self.gradients(naming)
        index = Index((), [{path: layer.outputs for path, layer in layers.items()}])
        return Result(
            values,
            grads,
            {name: values[name] for name in layers[ROOT].outputs},
            notes=[*self.mode_notes(), *naming.notes(), *self.notes],
            loss=self.loss,
            context=Context(layers, parameters=weights, index=index, keeps_parameters=True),
            sent_back=sent_back,
        )


def same(a: Array, b: Array) -> bool:
    """Whether two arrays are equal, with NaN equal to itself."""
    return a.shape == b.shape and (np.array_equal(a, b) or a.tobytes() == b.tobytes())


def _by_layer(paths: Any) -> dict[str, list[str]]:
    """The weights below each prefix of a path."""
    found: dict[str, list[str]] = {}
    for path in paths:
        parts = path.split(".")
        for prefix in (".".join(parts[:end]) for end in range(1, len(parts))):
            found.setdefault(f"{ROOT}.{ROOT}" if prefix == ROOT else prefix, []).append(path)
    return found | {ROOT: list(paths)}


def _layers(
    trace: Trace, naming: TensorNames, weights: Mapping[str, list[str]]
) -> dict[str, Layer]:
    parents: dict[str, str | None] = {}
    for call in trace.calls:
        parents.setdefault(naming.path(call), naming.path(call.parent) if call.parent else None)
    children: dict[str | None, list[str]] = {}
    for path, parent in parents.items():
        children.setdefault(parent, []).append(path)
    return {
        path: Layer(
            path,
            layer.type,
            tuple(layer.inputs),
            tuple(layer.outputs),
            parameters=tuple(weights.get(path, ())),
            children=tuple(children.get(path, ())),
        )
        for path, layer in naming.layers().items()
    }
