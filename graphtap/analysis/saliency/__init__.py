"""Finds the parts of an input that a score comes from.

`targets` and `detections` choose the score, and `method_setup` the method and, by `score_graph`,
its layers. `explainer` runs the model for `cam` and the other `methods`, for an `explanation`.
`export` writes a model that gives its own map.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from graphtap.analysis.saliency import cam, detections, methods
from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.explanation import Explanation as Explanation
from graphtap.analysis.saliency.explanation import explanation_of, joined
from graphtap.analysis.saliency.method_setup import CAMS, MethodSetup, checked_method, set_up
from graphtap.analysis.saliency.targets import before_sigmoid
from graphtap.compiler.names import ModelNames
from graphtap.compiler.selectors import branch_of, with_selectors
from graphtap.errors import GradientError, InputError
from graphtap.formats.source import Source
from graphtap.inputs import examples
from graphtap.inputs.decoders import decoder_of
from graphtap.model import Model, load

_NOT_A_CLASS = "`detection` goes with a class as its target, and with no region."


def explain(
    model: Any,
    inputs: Any,
    *,
    target: Any = None,
    method: str | None = None,
    layer: str | None = None,
    steps: int | None = None,
    baseline: Any = None,
    preprocess: Any = None,
    chat: bool = False,
    detection: int | None = None,
    region: Any = None,
) -> Explanation:
    """The saliency of a class's score, for arrays, images or texts.

    `target` is a class's number or name, or one for each sample, or a tensor, or an expression
    whose sum is explained; by default, the top class. A decoder's classes are its next tokens.
    Of a detector's detections, by falling score, the first few are explained, or the number
    `detection`. A segmenter's `region` is a pixel (x, y) or a box (x1, y1, x2, y2).

    `method` is `gradcam`, the default for images; `layercam`, the default for detectors and
    regions; `gradient`; or `integrated`, the default for the rest. `layer` is for the first two;
    `steps` and `baseline` are for the last. `preprocess` is `imagenet`, `unit`, `raw` or a
    tokenizer. `chat` applies the model's chat template.
    """
    method = checked_method(method, layer, steps, baseline)
    if detection is not None and not (hasattr(detection, "__index__") and detection >= 0):
        raise InputError(f"a detection is a whole number from 0, not {detection!r:.60}.")
    arrays = inputs if hasattr(inputs, "shape") or isinstance(inputs, dict) else None
    loaded = load(model, arrays)
    example = examples.example(loaded.source, inputs, preprocess, chat)
    loaded = load(loaded, example.inputs)
    images = detections.detected(loaded, example, detection is not None) if region is None else []
    if images and detections.is_class(loaded.source, target):
        targets = [(x.explainer, own) for x in images for own in x.targets(detection, target)]
        setups = (set_up(explainer.aim(own), method, layer, True) for explainer, own in targets)
        return _explained(setups, steps, baseline)
    if detection is not None:
        raise InputError(_NOT_A_CLASS)
    explainer = _explainer(loaded, example, target, layer)
    if region is not None:
        if detections.is_class(loaded.source, target):
            explainer = Explainer(
                explainer.model, example, before_sigmoid(explainer.source, explainer.target)
            )
        explainer.set_region(region)
    setup = set_up(explainer, method, layer, bool(images) or region is not None)
    return _explained([setup], steps, baseline)


def self_explaining(
    model: Model,
    example: examples.Example,
    target: Any,
    method: str | None,
    layer: str | None,
    detection: int | None,
) -> MethodSetup:
    """The setup for a model that gives its own map. The inputs may be synthetic."""
    loaded = load(model, example.inputs)
    images = detections.detected(loaded, example, detection is not None)
    if images and detections.is_class(loaded.source, target):
        explainer = images[0].explainer.aim(images[0].unseen_target(detection or 0, target))
    elif detection is not None:
        raise InputError(_NOT_A_CLASS)
    else:
        explainer = _explainer(loaded, example, target, layer)
    return set_up(explainer, checked_method(method, layer, None, None), layer, bool(images))


def _explained(setups: Iterable[MethodSetup], steps: int | None, baseline: Any) -> Explanation:
    """The explanations as one. An empty map is a warning, and an error if all are empty."""
    parts, reasons = [], []
    for setup in setups:
        if setup.method in CAMS:
            found = cam.cam(setup)
        elif setup.method == "gradient":
            found = methods.gradient(setup.explainer)
        else:
            found = methods.integrated(setup.explainer, steps, baseline)
        if found.why_empty is not None:
            reasons.append(found.why_empty)
            found.notes.append(f"Warning: the map of {setup.target.label} is empty: {reasons[-1]}")
        parts.append(explanation_of(setup, found))
    if len(reasons) == len(parts):
        raise GradientError(f"the map is empty: {reasons[0]}")
    return parts[0] if len(parts) == 1 else joined(parts)


def _explainer(model: Model, example: examples.Example, target: Any, layer: Any) -> Explainer:
    """An explainer on the branch that a merged decoder takes, with the selectors that are named."""
    source, decoder = model.source, decoder_of(model.source)
    if decoder is not None and decoder.switch is not None:
        source = branch_of(source, bool(np.all(example.inputs.get(decoder.switch, False))))

    def on(form: Source) -> Explainer:
        ModelNames(form).selectors(layer)
        return Explainer(
            model if form is model.source else Model(form, model.runtime), example, target
        )

    return with_selectors(source, on)
