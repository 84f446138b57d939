"""Turns a detector's detections into targets, one image at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.saliency.detection_score import DetectionScore
from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.targets import Target, class_numbers
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.detections import CONFIDENT, Detections, DetectorLayout, find_layout
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind, holds_probabilities, score_kind
from graphtap.inputs.class_names import class_names
from graphtap.inputs.decoders import decoder_of
from graphtap.inputs.examples import Example
from graphtap.model import Model

# How many detections are explained, unless one is asked for.
_FEW = 3
# After these, a feature map's rows and columns are still those of an image.
_KEEP_PLACES = (
    operators.PASS_THROUGH
    | operators.SLICES
    | operators.UNARY
    | operators.ACTIVATIONS
    | operators.SOFTMAXES
    | operators.ARITHMETIC
)


def detected(model: Model, example: Example, must: bool) -> list[DetectedImage]:
    """The detections in each image. It is empty for a model that is no detector."""
    source, found = model.source, list[DetectedImage | None]()
    scores = [name for name, info in model.outputs.items() if str(info.dtype).startswith("float")]
    has_image = any(np.ndim(x) > 2 for x in example.inputs.values()) and not decoder_of(source)
    if scores and has_image and (must or _may_detect(source)):
        _check_scores_survive(source, scores[0])
        whole = Explainer(model, example, Target(scores[0]))
        for index in range(whole.count * (whole.colour_axis is not None)):
            found.append(DetectedImage.of(whole, index, found[0] if found else None))
            if found[0] is None:
                break
    if must and not (found and all(found)):
        shapes = listing(f"{name} {list(info.shape or ())}" for name, info in model.outputs.items())
        raise InputError(
            f"the outputs of {source.name} are not known as boxes and scores: {shapes}."
        )
    return list(filter(None, found)) if all(found) else []


def _suppresses(source: Source) -> bool:
    if _suppresses not in source.memo:
        nodes = topology.all_nodes(source.standard.graph)
        source.memo[_suppresses] = any(node.op_type == "NonMaxSuppression" for node in nodes)
    return bool(source.memo[_suppresses])


def _check_scores_survive(source: Source, name: str) -> None:
    """Refuse an output whose probabilities were quantised on the scale of its boxes' pixels."""
    last = source.values[name].producer()
    if last is None or last.op_type != "DequantizeLinear":
        return
    step, node = facts.constant_of(topology.inputs_of(last)[1]), last
    while node.op_type in operators.PASS_THROUGH and (
        before := topology.inputs_of(node)[0].producer()
    ):
        node = before
    joins = operators.float_equivalent(node.op_type) == "Concat"
    if not joins or step is None or step.max() < CONFIDENT:
        return
    if any(score_kind(part) is ScoreKind.SIGMOIDS for part in topology.inputs_of(node)):
        raise InputError(
            f"{name!r} is quantised in steps of {step.max():.2g}, which suit its boxes and erase "
            "its scores. Quantise the model again, and leave the nodes that join them in float."
        )


def _may_detect(source: Source) -> bool:
    """Whether the outputs could be boxes and scores. A classifier is spared a run to find out."""
    outputs = [source.values[topology.name_of(value)] for value in source.model.graph.outputs]
    if all(map(_is_feature_map, outputs)):
        return False
    if len(outputs) > 1 or _suppresses(source):
        return True
    rank, has_batch = facts.rank_of(outputs[0]), source.axes.batch(outputs[0]) is not None
    return not holds_probabilities(outputs[0]) and rank in (None, 2 + has_batch)


def _is_feature_map(value: ir.Value) -> bool:
    """Whether an output has an image's rows and columns. A mask's numbers could pass for boxes."""

    def long_axes(x: ir.Value) -> list[Any]:
        return [dim for dim in facts.shape_of(x) or () if dim != 1]

    while (node := value.producer()) is not None and node.op_type in _KEEP_PLACES:
        before = max(topology.inputs_of(node), key=lambda x: len(long_axes(x)))
        if node.op_type in ("Reshape", "Flatten") and long_axes(before) != long_axes(value):
            return False
        value = before
    is_spatial = node is not None and node.op_type in operators.SPATIAL | operators.RESIZES
    return is_spatial and facts.rank_of(value) == 4


def _layout(source: Source, outputs: Mapping[str, Array]) -> DetectorLayout | None:
    """The layout of one image's outputs, with what the graph shows beyond their numbers."""
    tables = {name: x for name, x in outputs.items() if not _is_feature_map(source.values[name])}
    # Axes of size 1, such as that of the samples, are ignored.
    layout = find_layout(tables, len(class_names(source)) or None)
    if layout is None or holds_probabilities(source.values[layout.boxes.output]):
        return None
    if layout.class_count == 1 and _suppresses(source):
        return replace(layout, needs_suppression=False)
    # One row of four numbers is more likely a second head, unless suppression has left it.
    return layout if layout.classes or len(layout.boxes.read(outputs)) > 1 else None


@dataclass
class DetectedImage:
    """One image's outputs, and the detections in them. The explainer has that image alone."""

    explainer: Explainer
    outputs: Mapping[str, Array]
    layout: DetectorLayout
    found: Detections
    # What to call the image, if it is one of several.
    name: str

    @classmethod
    def of(
        cls, batch: Explainer, index: int, first: DetectedImage | None = None
    ) -> DetectedImage | None:
        """An image of a batch, read as the `first` was. None if it has no boxes and scores."""
        explainer = batch.of_sample(index, batch.target)
        outputs = explainer.outputs()
        name = f"image {index}" if batch.count > 1 else ""
        tables = [x for x in outputs.values() if isinstance(x, np.ndarray) and x.ndim > 1]
        if tables and not any(x.size for x in tables):
            raise InputError(
                f"{explainer.source.name} finds nothing in {name or 'this image'}. Give `--input` "
                "an image with an object that it knows."
            )
        layout = first.layout if first else _layout(explainer.source, outputs)
        if layout is None or outputs[layout.scores.output].dtype.kind != "f":
            return None
        explainer = batch.of_sample(index, Target(layout.scores.output))
        height, width = explainer.spatial_sizes[-2:]
        return cls(explainer, outputs, layout, layout.detections(outputs, (height, width)), name)

    def targets(self, number: int | None, only: Any) -> Iterator[Target]:
        """The detection of that number, or the first few. `only` must pass `is_class`."""
        found, kind = self.found, self._class_number(only)
        places = np.flatnonzero((found.classes == kind) | (kind is None))
        which = "" if only is None else f" of the class {only!r}"
        if len(places) <= (number or 0):
            raise InputError(
                f"{self.name or 'this image'} has {len(places)} detections{which}, so there is no "
                f"number {number or 0}. They are counted from 0."
            )
        confident = max(int(np.sum(found.scores[places] >= CONFIDENT)), 1)
        for index in range(min(confident, _FEW)) if number is None else [number]:
            yield self._target(self.unseen_target(index, kind), index, int(places[index]))

    def unseen_target(self, number: int, only: Any) -> Target:
        """The detection of that number in any image, which a written model finds for itself."""
        shapes = {name: np.shape(x) for name, x in self.outputs.items() if hasattr(x, "shape")}
        score = DetectionScore(self.layout, shapes, number, self._class_number(only))
        return Target(self.layout.scores.output, notes=[self.layout.about], detection=score)

    def _class_number(self, only: Any) -> int | None:
        if only is None:
            return None
        named = isinstance(only, str)
        kind = class_numbers(self.explainer.source)[only.casefold()] if named else int(only)
        if (count := self.layout.class_count) is not None and not 0 <= kind < count:
            raise InputError(f"the classes are 0 to {count - 1}, so there is no class {kind}.")
        return kind

    def _target(self, unseen: Target, number: int, place: int) -> Target:
        layout, found = self.layout, self.found
        names = dict(enumerate(class_names(self.explainer.source)))
        name, kind, row = layout.scores.output, int(found.classes[place]), found.rows[place]
        weights = {name: np.zeros(self.outputs[name].shape)}
        layout.scores.read(weights)[row, 0 if layout.classes else kind] = 1
        if layout.objectness is not None:
            layout.objectness.read(weights)[row, 0] = 1
        score = float(found.scores[place])
        called = f"detection {number}" + (self.name and f" of {self.name}")
        doubt = f"Warning: {called} scores only {score:.2g}, so it is likely no object."
        return replace(
            unseen,
            classes=[kind],
            notes=[layout.about, *([doubt] if score < CONFIDENT else [])],
            fixed=weights[name].astype(self.outputs[name].dtype),
            label=f"{called}, {names.get(kind) or f'class {kind}'} at {score:.0%}",
            box=found.boxes[place],
        )


def is_class(source: Source, target: Any) -> bool:
    """Whether a target is a class, or none, and not a tensor or an expression."""
    if isinstance(target, str):
        return target.casefold() in class_numbers(source)
    return target is None or isinstance(target, int | np.integer)
