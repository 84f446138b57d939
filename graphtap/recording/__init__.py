"""Runs a model once in its own framework, and keeps what enters and leaves each layer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphtap.errors import GradientError, InputError
from graphtap.formats import frameworks
from graphtap.formats.frameworks.adapter import Adapter
from graphtap.formats.frameworks.tensor_names import TensorNames
from graphtap.graph.layers.outline import ROOT, Layer
from graphtap.graph.layers.selection import Index, Patterns
from graphtap.recording.recorder import Recorder
from graphtap.results import Collection, Context, Result


def record(
    model: Any,
    /,
    *inputs: Any,
    grad: Any = None,
    labels: Any = None,
    grad_parameters: Patterns | None = None,
    weights: Any = None,
    training: bool | None = None,
    **keywords: Any,
) -> Result:
    """Run a PyTorch, Keras, Flax or MLX model once, and keep every layer's tensors.

    `inputs` and `keywords` are the model's own arguments, and may be NumPy arrays. `weights` is a
    Linen module's variables. For PyTorch, `grad`, `labels` and `grad_parameters` are as for a tap,
    and `grad` can also be a function from the model's output to a tensor, whose sum it takes.

    The run is for inference, and a note says where that changed the model's mode. `training=True`
    records the model as it is, and tells one that has no mode of its own to train.
    """
    adapter = frameworks.adapt(model, weights)
    grad = None if grad is False else grad
    if grad is None and (labels is not None or grad_parameters is not None):
        raise InputError(
            "`labels` and `grad_parameters` need an objective. Give `grad` too. To pass the model "
            "an argument of such a name, give its arguments as one dict."
        )
    if grad is not None and adapter.framework != "PyTorch":
        other = "" if adapter.framework == "MLX" else " Use `gt.load(model, x).tap(grad=...)`."
        raise GradientError(f"`record` gives gradients only for PyTorch models.{other}")
    if training is not None:
        adapter.training = bool(training)
        if "training" in adapter.signature().parameters:
            keywords["training"] = training
    given = adapter.arguments(inputs, keywords)
    if grad is None:
        recorder = Recorder(adapter, given)
        recorder.run()
        return _result(adapter, recorder, recorder.naming())
    from graphtap.recording.gradients import GradientRecorder

    gradient_recorder = GradientRecorder(adapter, given)
    with gradient_recorder.tracking_gradients():
        gradient_recorder.run()
        forward = _result(adapter, gradient_recorder, gradient_recorder.naming())
        gradient_recorder.backward(forward, grad, labels, grad_parameters)
    return _result(adapter, gradient_recorder, gradient_recorder.naming(), forward.parameters)


def _result(
    adapter: Adapter, recorder: Recorder, naming: TensorNames, weights: Collection | None = None
) -> Result:
    if weights is None:
        copies = {path: np.array(adapter.numpy(w)) for path, w in adapter.parameters().items()}
        getters = {path: functools.partial(copies.__getitem__, path) for path in copies}
        weights = Collection(getters, [_by_layer(copies)])
    layers = _layers(recorder, naming, _by_layer(weights))
    values = {naming.names[mark]: recorder.arrays[mark] for mark in sorted(naming.names)}
    grads, sent_back = recorder.gradients(naming)
    index = Index((), [{path: layer.outputs for path, layer in layers.items()}])
    return Result(
        values,
        grads,
        {name: values[name] for name in layers[ROOT].outputs},
        notes=[*recorder.mode_notes(), *naming.notes(), *recorder.notes],
        loss=recorder.loss,
        context=Context(layers, parameters=weights, index=index, keeps_parameters=True),
        sent_back=sent_back,
    )


def _by_layer(paths: Any) -> dict[str, list[str]]:
    """The weights below each prefix of a path."""
    found: dict[str, list[str]] = {}
    for path in paths:
        parts = path.split(".")
        for prefix in (".".join(parts[:end]) for end in range(1, len(parts))):
            found.setdefault(f"{ROOT}.{ROOT}" if prefix == ROOT else prefix, []).append(path)
    return found | {ROOT: list(paths)}


def _layers(
    recorder: Recorder, naming: TensorNames, weights: Mapping[str, list[str]]
) -> dict[str, Layer]:
    parents: dict[str, str | None] = {}
    for call in recorder.trace.calls:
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
