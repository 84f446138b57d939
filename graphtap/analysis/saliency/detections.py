"""Turns a detector's detections into targets, one image at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.targets import Target, class_numbers
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.detections import CONFIDENT, Detections, DetectorLayout, find_layout
from graphtap.graph.facts import Array
from graphtap.graph.scores import holds_probabilities
from graphtap.inputs.class_names import class_names

# How many detections are explained, unless one is asked for.
_FEW = 3


def may_detect(source: Source) -> bool:
    """Whether the outputs could be boxes and scores. A classifier is spared a run to find out."""
    outputs = [source.values[topology.name_of(value)] for value in source.model.graph.outputs]
    if len(outputs) > 1:
        return True
    rank, has_batch = facts.rank_of(outputs[0]), source.axes.batch(outputs[0]) is not None
    return not holds_probabilities(outputs[0]) and rank in (None, 2 + has_batch)


@dataclass
class DetectedImage:
    """One image's outputs, and the detections in them. The explainer has that image alone."""

    explainer: Explainer
    outputs: Mapping[str, Array]
    layout: DetectorLayout
    found: Detections

    @classmethod
    def of(cls, batch: Explainer, index: int) -> DetectedImage | None:
        """An image of a batch. None if the outputs are not known as boxes and scores."""
        explainer = batch.of_sample(index, batch.target)
        outputs, names = explainer.outputs(), class_names(explainer.source)
        tables = [x for x in outputs.values() if isinstance(x, np.ndarray) and x.ndim > 1]
        if tables and not any(x.size for x in tables):
            raise InputError(f"{explainer.source.name} finds nothing in this image.")
        # Axes of size 1, such as that of the samples, are ignored.
        layout = find_layout(outputs, len(names) or None)
        if layout is None or outputs[layout.scores.output].dtype.kind != "f":
            return None
        # One row of four numbers is more likely a second head, unless suppression has left it.
        if layout.classes is None and len(layout.boxes.read(outputs)) < 2:
            return None
        explainer = batch.of_sample(index, Target(layout.scores.output))
        height, width = explainer.spatial_sizes[-2:]
        return cls(explainer, outputs, layout, layout.detections(outputs, (height, width)))

    def targets(self, number: int | None, only: Any) -> Iterator[Target]:
        """The detection of that number, or the first few. `only` must pass `is_class`."""
        found, names = self.found, dict(enumerate(class_names(self.explainer.source)))
        places = np.arange(len(found.scores))
        if only is not None:
            by_name = class_numbers(self.explainer.source)
            kind = by_name[only.casefold()] if isinstance(only, str) else only
            places = places[found.classes == kind]
        which = "" if only is None else f" of the class {only!r}"
        if len(places) <= (number or 0):
            raise InputError(
                f"this image has {len(places)} detections{which}, so there is no number "
                f"{number or 0}. They are counted from 0."
            )
        confident = max(int(np.sum(found.scores[places] >= CONFIDENT)), 1)
        for index in range(min(confident, _FEW)) if number is None else [number]:
            yield self._target(index, int(places[index]), names)

    def _target(self, number: int, place: int, names: dict[int, str]) -> Target:
        layout, found = self.layout, self.found
        name, kind, row = layout.scores.output, int(found.classes[place]), found.rows[place]
        weights = {name: np.zeros(self.outputs[name].shape)}
        layout.scores.read(weights)[row, 0 if layout.classes else kind] = 1
        if layout.objectness is not None:
            layout.objectness.read(weights)[row, 0] = 1
        score = float(found.scores[place])
        doubt = f"Warning: detection {number} scores only {score:.2g}, so it is likely no object."
        return Target(
            name,
            classes=[kind],
            notes=[layout.about, *([doubt] if score < CONFIDENT else [])],
            fixed=weights[name].astype(self.outputs[name].dtype),
            label=f"detection {number}, {names.get(kind) or f'class {kind}'} at {score:.0%}",
            box=found.boxes[place],
        )


def is_class(source: Source, target: Any) -> bool:
    """Whether a target is a class, or none, and not a tensor or an expression."""
    if isinstance(target, str):
        return target.casefold() in class_numbers(source)
    return target is None or isinstance(target, int | np.integer)
