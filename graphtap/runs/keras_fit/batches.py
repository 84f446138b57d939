"""Turns the steps of one phase into batches, with the names that `gt.record` gives."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from graphtap.errors import listing
from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.keras import Keras, is_keras_tensor
from graphtap.graph.layers.outline import Layer
from graphtap.graph.layers.selection import Index
from graphtap.graph.names import Namer
from graphtap.results import Context, Result
from graphtap.runs.batch import Batch, RunInfo
from graphtap.runs.keras_fit import losses
from graphtap.runs.keras_fit.capture import StepCapture
from graphtap.runs.keras_fit.ids import SampleIds
from graphtap.runs.keras_fit.steps import CapturingFunction, KerasStep


class KerasBatches:
    """Makes the batches of one phase. `layers` are the selected ones, by path."""

    def __init__(
        self, model: Any, phase: str, ids: SampleIds, layers: Mapping[str, Any], info: RunInfo
    ) -> None:
        self._model, self._phase, self._ids = model, phase, ids
        self._layers, self._info, self._index = layers, info, 0
        self._output_names: list[str] | None = None

    def start_pass(self) -> None:
        self._index = 0
        self._ids.start_pass()

    def batch(self, step: KerasStep, function: CapturingFunction, epoch: int | None) -> Batch:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(step.data)
        arrays = _in_numpy((x, y, weights))
        flat = [array for array in keras.tree.flatten(arrays) if array is not None]
        inputs, capture = self._inputs(arrays[0]), function.capture
        ids = self._ids(inputs, flat, int(flat[0].shape[0]))
        outputs = self._outputs(step, capture)
        values, context = self._values(step, capture)
        labels = None if self._phase == "predict" else _labels(arrays[1], list(outputs), capture)
        result = Result(values, outputs=outputs, context=context)
        batch = Batch(result, self._index, ids, inputs, labels, phase=self._phase, epoch=epoch)
        self._index += 1
        if labels is not None and outputs and self._has_loss(function):
            packed = _packed(capture, step.captured["outputs"])
            # The loss is worked out only if a callback reads it, and then once.
            loss = functools.cache(
                functools.partial(function.losses, y, packed, weights, step.captured["masks"])
            )
            batch.compute_loss = lambda _: loss()
        batch.notes = list(self._info.notes)
        return batch

    @functools.cached_property
    def _adapter(self) -> Keras:
        """It is made after the first step, which may have built the model."""
        return Keras(self._model)

    def _has_loss(self, function: CapturingFunction) -> bool:
        if not function.losses.exists:
            self._note("The model was compiled without a loss, so batches have none.")
        elif type(self._model).compute_loss is not keras.Model.compute_loss:
            self._note("A batch has the compiled loss, without what `compute_loss` changes in it.")
        return function.losses.exists

    def _note(self, note: str) -> None:
        self._info.notes += [] if note in self._info.notes else [note]

    def _inputs(self, x: Any) -> dict[str, Any]:
        unique, declared = Namer(), list(self._adapter.declared_inputs)
        found = {unique(name): array for name, array in containers.named(x, _is_array, "input")}
        if isinstance(x, Mapping) or len(declared) != len(found):
            return found
        return dict(zip(declared, found.values(), strict=True))

    def _outputs(self, step: KerasStep, capture: StepCapture) -> dict[str, Any]:
        arrays = _in_numpy(step.captured["outputs"])
        if not arrays:
            self._note(f"The {self._phase} step does not call the model, so there are no outputs.")
            return {}
        if self._output_names is None:
            tensors = map(keras.ops.convert_to_tensor, step.captured["outputs"])
            self._output_names = self._adapter.output_names(_packed(capture, tensors))
        if self._info.scores is None and isinstance(arrays[0], np.ndarray):
            last = self._adapter.layers().get(self._output_names[0])
            self._info.scores = losses.declared_scores(self._model, last, arrays[0])
        return dict(zip(self._output_names, arrays, strict=True))

    def _values(self, step: KerasStep, capture: StepCapture) -> tuple[dict[str, Any], Context]:
        values, layers = dict[str, Any](), {}
        for path, layer in self._layers.items():
            arrays = _in_numpy(step.captured["layers"].get(path, []))
            names = [path] if len(arrays) == 1 else [f"{path}/{i}" for i in range(len(arrays))]
            values |= dict(zip(names, arrays, strict=True))
            layers[path] = Layer(path, type(layer).__name__, (), tuple(names))
        if hidden := [path for path in self._layers if path in capture.hidden]:
            self._note(
                "These layers ran inside a loop or a transformation, so they have no values: "
                f"{listing(hidden)}."
            )
        index = Index((), [{path: layer.outputs for path, layer in layers.items()}])
        return values, Context(layers, index=index)


def _packed(capture: StepCapture, outputs: Iterable[Any]) -> Any:
    """The outputs in the containers that the model returned."""
    remaining = iter(outputs)
    return containers.replaced(capture.structure, lambda x: x is ..., lambda _: next(remaining))[0]


def _is_array(item: Any) -> bool:
    return hasattr(item, "shape") and hasattr(item, "dtype")


def _in_numpy(structure: Any) -> Any:
    """Copies of the tensors, which a callback may keep or change. Sparse and ragged ones stay."""

    def convert(tensor: Any) -> Any:
        kind = type(tensor).__name__
        if "Sparse" in kind or "Ragged" in kind or kind.startswith("BC"):
            return tensor
        if not is_keras_tensor(tensor):
            return np.array(tensor)
        array = keras.ops.convert_to_numpy(tensor)
        return array if isinstance(array, np.ndarray) and array.flags.owndata else np.array(array)

    return containers.replaced(structure, _is_array, convert)


def _labels(y: Any, outputs: list[str], capture: StepCapture) -> Any:
    """An array, or for several outputs a dict of arrays by name."""
    if not isinstance(y, tuple | list):
        return y
    if len(y) == 1:
        return y[0]
    if len(y) != len(outputs):
        return y
    # Keras pairs a list of labels with a dict of outputs in the order of the sorted keys.
    leaves = keras.tree.flatten(_packed(capture, outputs))
    names = [leaf for leaf in leaves if isinstance(leaf, str)]
    paired = dict(zip(names if sorted(names) == sorted(outputs) else outputs, y, strict=True))
    return {name: paired[name] for name in outputs}
