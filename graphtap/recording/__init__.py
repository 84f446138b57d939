"""Runs a model once in its own framework, and keeps what enters and leaves each layer."""

from __future__ import annotations

from typing import Any

from graphtap.errors import GradientError, InputError
from graphtap.formats import frameworks
from graphtap.graph.layers.selection import Patterns
from graphtap.recording.recorder import Recorder
from graphtap.results import Result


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
        return recorder.result()
    from graphtap.recording.gradients import GradientRecorder

    gradient_recorder = GradientRecorder(adapter, given)
    with gradient_recorder.tracking_gradients():
        gradient_recorder.run()
        forward = gradient_recorder.result()
        gradient_recorder.backward(forward, grad, labels, grad_parameters)
    return gradient_recorder.result(forward.parameters)
