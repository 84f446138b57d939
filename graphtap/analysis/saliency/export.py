"""Writes a model with one more output, its own saliency map, in standard operators."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.methods import class_activations
from graphtap.compiler.expressions.expression import grad, placeholder
from graphtap.errors import InputError

OUTPUT, CLASS_INPUT = "saliency", "saliency_class"
NO_DETECTIONS = (
    "a detection or a region cannot be written into a model. Give a score as `--target`, such as "
    "'output0[:, 4:].max(axis=(1, 2))' for each image's best."
)


@dataclass
class SaliencyMethod:
    """A method and its layers, for a target. `classes` are those that the user gave, if any."""

    explainer: Explainer
    method: str
    layers: Sequence[str]
    classes: Sequence[int] | None

    def save(self, path: str | os.PathLike[str], class_input: bool) -> None:
        explainer, target = self.explainer, self.explainer.target
        if self.method == "integrated" or explainer.colour_axis is None:
            raise InputError(
                "only an image model's Grad-CAM, LayerCAM or gradient can be written into it."
            )
        if target.box is not None:
            raise InputError(NO_DETECTIONS)
        source, score = explainer.source, self._score(class_input)
        if any(source.axes.batch(source.values[x]) != 0 for x in (explainer.input, *self.layers)):
            raise InputError("a map can be written only where the samples are on the first axis.")
        shape, colours = explainer.model[explainer.input].shape or (), explainer.colour_axis + 1
        if self.method == "gradient":
            start = explainer.model[explainer.start]
            heat = np.sqrt((grad(score, start) ** 2).sum(axis=colours))
        else:
            sizes = tuple(size for axis, size in enumerate(shape) if axis not in (0, colours))
            first, *rest = (self._cam(score, name).resize(sizes) for name in self.layers)
            heat = sum(rest, first)
        if OUTPUT in source.values:
            raise InputError(f"{source.name} already has a tensor called {OUTPUT!r}.")
        # The model's own outputs keep their places, for callers that take them by number.
        own = {name: name for name in explainer.model.outputs}
        explainer.model.tap(own | {OUTPUT: heat}).save(path)

    def _score(self, class_input: bool) -> Any:
        target = self.explainer.target
        if target.index is not None:
            if class_input:
                raise InputError("the target is no class, so there can be no input for one.")
            whole = target.expression is not None
            return target.expression if whole else self.explainer.model[target.tensor][target.index]
        scores: Any = self.explainer.model[target.tensor]
        if scores.ndim > 2:
            scores = np.moveaxis(scores, target.axis or 1, 1)
            scores = scores.sum(axis=tuple(range(2, scores.ndim)))
        if scores.ndim < 2:
            return scores
        if class_input:
            chosen: Any = placeholder(CLASS_INPUT, (None,), "int64")
        elif self.classes is not None and len(set(self.classes)) == 1:
            return scores[:, self.classes[0]]
        elif self.classes is not None:
            raise InputError("a written model explains one class, or takes them as an input.")
        else:
            chosen = scores.argmax(axis=1)
        return np.take_along_axis(scores, chosen[:, None], 1)

    def _cam(self, score: Any, layer: str) -> Any:
        explainer = self.explainer
        value: Any = explainer.model[layer]
        channel = explainer.source.axes.channel_or_usual(explainer.source.values[layer], value.ndim)
        both: list[Any] = [value, grad(score, value)]
        both = [np.moveaxis(x, channel, 1) for x in both]
        if value.ndim == 3:
            rows, columns = explainer.grid(layer, both[0].shape[2])
            both = [
                x[:, :, -rows * columns :].reshape(x.shape[0], x.shape[1], rows, columns)
                for x in both
            ]
        return class_activations(self.method, *both)
