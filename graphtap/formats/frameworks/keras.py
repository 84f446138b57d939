"""Keras 3 models, on any back end."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.adapter import (
    Adapter,
    ModelArguments,
    lone_dict,
    settings_of,
    synthetic_inputs,
)
from graphtap.formats.frameworks.exporters import SEQUENCE, DynamicAxes, Exporter, exporter_for
from graphtap.formats.frameworks.interception import intercepting
from graphtap.formats.frameworks.internals import internal, internal_attribute
from graphtap.formats.frameworks.jax_runs import jax_outputs, jax_reachability
from graphtap.formats.frameworks.layer_state import restoring
from graphtap.formats.frameworks.trace import LayerInfo, Trace, require_write_counts
from graphtap.graph.facts import Array
from graphtap.graph.names import Namer

# The example's size for a dynamic axis. Most strides and windows divide it.
_DYNAMIC_SIZE = 64
_EXTRAS = {"jax": "keras", "torch": "torch", "tensorflow": "keras-tensorflow"}
get_mask = internal("keras.src.backend.common.masking.get_keras_mask")
set_mask = internal("keras.src.backend.common.masking.set_keras_mask")


def is_keras_tensor(item: Any) -> bool:
    return bool(keras.ops.is_tensor(item)) and not isinstance(item, np.ndarray)


class Keras(Adapter):
    framework = "Keras"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.name, self._backend = model.name, keras.config.backend()
        if self._backend == "torch":
            require_write_counts()
        # A functional or sequential model has symbolic inputs.
        self.declared_inputs = _declared_inputs(model)

    def is_tensor(self, item: Any) -> bool:
        return is_keras_tensor(item)

    def tensor(self, array: Array) -> Any:
        wide = array.dtype == np.float64 and self.model.input_dtype != "float64"
        return keras.ops.convert_to_tensor(np.array(array, np.float32 if wide else None))

    def numpy(self, tensor: Any) -> Array:
        return np.asarray(keras.ops.convert_to_numpy(tensor))

    def layers(self) -> dict[str, Any]:
        """Each layer once, by its path: the names of the layers around it and its own."""
        seen, unique = {id(self.model)}, Namer()

        def walk(parent: Any, prefix: str) -> Iterator[tuple[str, Any]]:
            # Only a model has public `layers`. A plain layer's children are private.
            children = internal_attribute("keras", parent, "_flatten_layers")
            inner = children(include_self=False, recursive=False)
            fresh = [layer for layer in inner if id(layer) not in seen]
            seen.update(map(id, fresh))
            for layer in fresh:
                path = unique(prefix + layer.name)
                yield path, layer
                yield from walk(layer, f"{path}.")

        return dict(walk(self.model, ""))

    def called_layers(self) -> dict[str, Any]:
        """The layers whose calls can be watched."""
        layers = self.layers()
        # A recurrent layer calls its cell in a loop, or not at all where it has a fused kernel.
        loops = tuple(f"{p}." for p, layer in layers.items() if isinstance(layer, keras.layers.RNN))
        return {
            path: layer
            for path, layer in layers.items()
            if not (path.startswith(loops) or isinstance(layer, keras.layers.InputLayer))
        }

    def _variables(self) -> dict[str, Any]:
        owners = {"": self.model, **self.layers()}
        # A layer lists its children's weights too, so the deepest layer that lists one owns it.
        paths = sorted(owners, key=lambda path: (bool(path), path.count(".")))
        owner = {id(weight): path for path in paths for weight in owners[path].weights}
        unique = Namer(owners)
        return {unique(f"{owner[id(w)]}.{w.name}".lstrip(".")): w for w in self.model.weights}

    def parameters(self) -> dict[str, Any]:
        return {path: keras.ops.convert_to_tensor(w) for path, w in self._variables().items()}

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.model.call)

    def mode_arguments(self, given: Iterable[str]) -> dict[str, Any]:
        takes = "training" in self.signature().parameters and "training" not in given
        return {"training": self.training} if takes else {}

    def training_layers(self) -> list[str]:
        """A Keras layer has no mode of its own: it trains only if its call says so."""

        def trains(layer: Any) -> bool:
            if isinstance(layer, keras.layers.BatchNormalization):
                return bool(layer.trainable)
            rates = (getattr(layer, name, 0) for name in ("rate", "dropout", "stddev"))
            return any(isinstance(rate, float) and rate for rate in rates)

        return [path for path, layer in self.layers().items() if self.training and trains(layer)]

    def arguments(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> ModelArguments:
        if self.declared_inputs:
            return self._for_declared(inputs, keywords)
        given = super().arguments(inputs, keywords)
        if not all(layer.built for layer in (self.model, *self.layers().values())):
            # Layers and weights exist only after the first call.
            with self.translating_errors(given):
                self.model(*given.args, **given.kwargs)
        return given

    def _for_declared(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> ModelArguments:
        names, rest = list(self.declared_inputs), dict(keywords)
        if (by_name := lone_dict(inputs)) is not None:
            inputs, rest = (), {**by_name, **rest}
        flat = [*keras.tree.flatten(inputs), *(rest.pop(name) for name in names if name in rest)]
        if len(flat) != len(names):
            raise InputError(f"{self.name} takes {listing(names)}. Give one array for each.")
        tensors = [
            keras.ops.cast(self.native(item), spec.dtype)
            for item, spec in zip(flat, self.declared_inputs.values(), strict=True)
        ]
        return ModelArguments((tensors,), self.native(rest), names + self._tensor_names(rest))

    def _tensor_names(self, keywords: Mapping[str, Any]) -> list[str]:
        return [name for name, _ in containers.named(self.native(keywords), self.is_tensor, "")]

    def example(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        if not self.declared_inputs:
            return super().example(shapes)
        declared = {
            name: (
                [size or (_DYNAMIC_SIZE if axis else 1) for axis, size in enumerate(x.shape)],
                x.dtype,
            )
            for name, x in self.declared_inputs.items()
        }
        return synthetic_inputs(declared, shapes)

    def dynamic_axes(self, arrays: Sequence[Array]) -> DynamicAxes:
        if not self.declared_inputs:
            return super().dynamic_axes(arrays)
        dynamic = [_dynamic_axes(spec.shape) for spec in self.declared_inputs.values()]
        # Axes of one name are held to one size.
        sizes: dict[str, int] = {}
        for index, (axes, array) in enumerate(zip(dynamic, arrays, strict=False)):
            for axis, name in axes.items():
                if sizes.setdefault(name, array.shape[axis]) != array.shape[axis]:
                    axes[axis] = f"{name}_{index}"
        return dynamic + [{} for _ in arrays[len(dynamic) :]]

    def output_names(self, outputs: Any) -> list[str]:
        usual = super().output_names(outputs)
        if not self.declared_inputs or isinstance(outputs, Mapping):
            return usual
        paths = {id(layer): path for path, layer in self.layers().items()}
        makers = [paths.get(id(_producer(y))) for y in self.model.outputs]
        unique = Namer()
        return [unique(path or name) for path, name in zip(makers, usual, strict=True)]

    def outputs(self, given: ModelArguments) -> Mapping[str, Any]:
        return jax_outputs(self, given) if self._backend == "jax" else super().outputs(given)

    def unchanged(self) -> contextlib.AbstractContextManager[Any]:
        return restoring([self.model, *self.layers().values()])

    def exporter(self) -> Exporter:
        if self._backend in _EXTRAS:
            return exporter_for(self._backend, _EXTRAS[self._backend])
        self.framework = f"Keras on {self._backend}"
        return super().exporter()

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        variables = self._variables()
        watched = [(layer, _info(path, layer)) for path, layer in self.called_layers().items()]
        if self.declared_inputs and not isinstance(self.model, keras.Sequential):
            args = (keras.tree.pack_sequence_as(self.model.input, args[0]),)
        elif self.declared_inputs:
            args = (args[0][0] if len(args[0]) == 1 else args[0],)
        if self.training or "training" in self.signature().parameters:
            kwargs = {"training": self.training, **kwargs}
        trace.carry = _carry_mask
        mapping = [(variables[path], tensor) for path, tensor in state.items()]
        # The scope also keeps a stateful layer's updates away from the model.
        with (
            self._reachability(trace),
            keras.StatelessScope(mapping),
            intercepting(watched, trace),
        ):
            return self.model(*args, **kwargs)

    def _reachability(self, trace: Trace) -> contextlib.AbstractContextManager[Any]:
        if self._backend == "jax":
            return jax_reachability(trace)
        if self._backend == "tensorflow":
            import tensorflow as tf

            graph = tf.compat.v1.get_default_graph()
            trace.reachable = lambda: tf.compat.v1.get_default_graph() is graph
        return contextlib.nullcontext()


def _producer(tensor: Any) -> Any:
    """The layer that made a symbolic tensor. Keras has no public way to ask."""
    return internal_attribute("keras", tensor, "_keras_history").operation


def _declared_inputs(model: Any) -> dict[str, Any]:
    inputs = getattr(model, "inputs", None) or []
    keyed = getattr(model, "input", None) if inputs else None
    keys = {id(x): key for key, x in keyed.items()} if isinstance(keyed, Mapping) else {}
    unique = Namer()
    return {unique(keys.get(id(x)) or _producer(x).name): x for x in inputs}


def _dynamic_axes(shape: Sequence[int | None]) -> dict[int, str]:
    first = 2 if keras.config.image_data_format() == "channels_first" else 1
    usual = {first: "height", first + 1: "width"} if len(shape) == 4 else {}
    usual = {1: SEQUENCE} if len(shape) < 4 else usual
    return {a: usual.get(a, f"axis{a}") for a, size in enumerate(shape) if a and size is None}


def _info(path: str, layer: Any) -> LayerInfo:
    settings, scale = settings_of(layer), getattr(layer, "gamma", None)
    if len(getattr(scale, "shape", ())) == 1:
        settings = {"features": int(scale.shape[0]), **settings}  # type: ignore[union-attr]
    return LayerInfo(path, type(layer).__name__, settings)


def _carry_mask(old: Any, new: Any) -> None:
    if (mask := get_mask(old)) is not None:
        set_mask(new, mask)
