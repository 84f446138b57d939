"""Writes a model with one more output, its own saliency map, in standard operators."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from graphtap.analysis.saliency.cam import class_activations, smoothed
from graphtap.analysis.saliency.method_setup import MethodSetup
from graphtap.analysis.saliency.targets import of_classes
from graphtap.compiler.expressions.expression import grad, placeholder
from graphtap.errors import InputError

OUTPUT, CLASS_INPUT = "saliency", "saliency_class"


def save(setup: MethodSetup, path: str | os.PathLike[str], class_input: bool) -> list[str]:
    """Write the model, and return notes on its use."""
    explainer, target = setup.explainer, setup.target
    source, model = explainer.source, explainer.model
    if setup.method == "integrated" or explainer.colour_axis is None:
        raise InputError(
            "only an image model's Grad-CAM, LayerCAM or gradient can be written into it."
        )
    if target.region is not None:
        raise InputError(
            "a region cannot be written into a model. Give its scores as `--target`, such as "
            f"'{target.tensor}[:, 1, 10:20, 30:40]'."
        )
    if OUTPUT in source.values:
        raise InputError(f"{source.name} already has a tensor called {OUTPUT!r}.")
    image, colours = _samples_first(setup, explainer.input), explainer.colour_axis + 1
    classes = placeholder(CLASS_INPUT, (None,), "int64") if class_input else None
    score, notes = _score(setup, image, classes), list(target.notes)
    if setup.method == "gradient":
        at_input = _samples_first(setup, explainer.start, score)
        heat = np.sqrt((at_input**2).sum(axis=colours))
    else:
        plane = np.moveaxis(image, colours, 1)[0, 0]
        sizes = tuple(size for axis, size in enumerate(image.shape) if axis not in (0, colours))
        maps = (_cam(setup, score, layer) for layer in setup.layers)
        first, *rest = (smoothed(x, plane) if setup.smooth else x.resize(sizes) for x in maps)
        heat = sum(rest, first)
    if target.detection and not target.detection.has_samples(model, image) and image.shape[0] != 1:
        # A batch would be ranked as one image. This makes the runtime refuse it.
        heat = heat.reshape(1, *heat.shape[1:])
        notes.append("The detections have no axis of samples, so it takes one image at a time.")
    # The model's own outputs keep their places, for callers that take them by number.
    model.tap({name: name for name in model.outputs} | {OUTPUT: heat}).save(path)
    return notes


def _score(setup: MethodSetup, image: Any, classes: Any) -> Any:
    """The expression whose sum is explained. `classes` is the input that gives them, if any."""
    model, target = setup.explainer.model, setup.target
    if target.detection is not None:
        return target.detection.expression(model, image, classes)
    if target.index is not None:
        if classes is not None:
            raise InputError("the target is no class, so there can be no input for one.")
        whole = target.expression is not None
        return target.expression if whole else model[target.tensor][target.index]
    scores = target.by_class(model[target.tensor])
    if scores.ndim < 2:
        return scores
    if classes is not None or target.classes is None:
        return of_classes(scores, classes)
    if len(set(target.classes)) > 1:
        raise InputError("a written model explains one class, or takes them as an input.")
    return scores[:, target.classes[0]]


def _samples_first(setup: MethodSetup, name: str, score: Any = None) -> Any:
    """A tensor, or the gradient of `score` at it, in at least float32."""
    source, value = setup.explainer.source, setup.explainer.model[name]
    axis = source.axes.batch(source.values[name])
    if axis is None and (value.shape or ())[:1] != (1,):
        raise InputError(f"no axis of samples is known in {name!r}, so no map can be written.")
    found: Any = value if score is None else grad(score, value)
    return np.moveaxis(found, axis or 0, 0).astype(np.result_type(value.dtype, np.float32))


def _cam(setup: MethodSetup, score: Any, layer: str) -> Any:
    explainer = setup.explainer
    axes, tensor = explainer.source.axes, explainer.source.values[layer]
    both = [_samples_first(setup, layer), _samples_first(setup, layer, score)]
    channel = axes.channel_or_usual(tensor, both[0].ndim)
    channel += channel < (axes.batch(tensor) or 0)
    value, gradient = (np.moveaxis(x, channel, 1) for x in both)
    are_tokens = value.ndim == 3
    if are_tokens:
        patches = explainer.patches(layer, explainer.size_of(value.tree.dims[2]))
        if not isinstance(value.shape[2], int):
            patches = patches.for_any_image(explainer.model)
        value, gradient = map(patches.on_grid, (value, gradient))
    return class_activations(setup.method, value, gradient, are_tokens)
