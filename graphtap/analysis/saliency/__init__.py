"""Finds the parts of an input that a score comes from.

`targets` chooses the score, `score_graph` the tensors to take gradients at, and `explainer` runs
the model for the `methods`. `detections` makes a target of each detection, and `export` writes a
model that gives its own map.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.saliency import detections, methods
from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.export import NO_DETECTIONS, SaliencyMethod
from graphtap.analysis.saliency.targets import Target, before_sigmoid
from graphtap.compiler.names import ModelNames
from graphtap.compiler.selectors import branch_of, with_selectors
from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.inputs import examples
from graphtap.inputs.decoders import decoder_of
from graphtap.model import Model, load
from graphtap.support import display

METHODS = ("gradcam", "layercam", "gradient", "integrated")
_CAMS = METHODS[:2]
# Unless the steps are given, the second number is tried where the first leaves too large an error.
_STEPS = (50, 200)
_FIRST_TOKEN_KEPT = (
    "The baseline keeps the first token, which therefore scores 0. Without it, the attributions "
    "did not add up to the score's rise."
)
_LARGEST_ERROR = 0.05


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(display.Shown):
    """What `gt.explain` gives. Each array has the samples on its first axis.

    `attribution` is what the method gives, at the tensor `layer`. `map` has one number for each
    pixel, token or feature of the input. `score` is the explained part of the tensor `output`, and
    `target` its class, unless an index chose it. For integrated gradients, `completeness_error` is
    the sum of the attribution less the score's rise from `baseline_score`. For a detector, the
    first axis has the detections.
    """

    method: str
    layer: str
    output: str
    target: Array | None
    labels: tuple[str, ...]
    score: Array
    attribution: Array
    map: Array
    baseline_score: Array | None
    completeness_error: Array | None
    # Each sample's tokens, without padding; `map` starts with their numbers.
    tokens: list[list[str]] | None
    # Samples × height × width × RGB, as the model saw them.
    images: Array | None
    notes: tuple[str, ...]
    _files: tuple[Path, ...] = field(default=())
    # Each detection's box, or the region, as x1, y1, x2, y2 in the pixels of `images`.
    box: Array | None = None
    _export: SaliencyMethod | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The model stays behind.
        return vars(self) | {"_export": None}

    def __repr__(self) -> str:
        return str(self)

    @property
    def source_files(self) -> tuple[Path, ...]:
        """The files of the model and the inputs, which `save` refuses to overwrite."""
        return self._files

    def save(self, path: str | os.PathLike[str], *, class_input: bool = False) -> None:
        """Write the map over the input, as a `.png` picture or an `.html` page.

        An `.onnx` file is the model with one more output, `saliency`. With `class_input`, its input
        `saliency_class` gives each sample's class.
        """
        if Path(path).suffix.lower() != ".onnx":
            display.save_explanation(self, Path(path))
        elif self._export is None:
            raise InputError("this explanation was pickled, so it no longer has its model.")
        else:
            self._export.save(path, class_input)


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
    method = _method(method, layer, steps, baseline)
    if detection is not None and not (hasattr(detection, "__index__") and detection >= 0):
        raise InputError(f"a detection is a whole number from 0, not {detection!r:.60}.")
    arrays = inputs if hasattr(inputs, "shape") or isinstance(inputs, dict) else None
    loaded = load(model, arrays)
    example = examples.example(loaded.source, inputs, preprocess, chat)
    loaded = load(loaded, example.inputs)
    images = _detected(loaded, example, detection is not None) if region is None else []
    if images and detections.is_class(loaded.source, target):
        parts = []
        for image in images:
            for own in image.targets(detection, target):
                image.explainer.aim(own)
                plan = _plan(image.explainer, method, layer, True)
                parts.append(_explained(plan, steps, baseline))
        return _joined(parts)
    if detection is not None:
        raise InputError("`detection` goes with a class as its target, and with no region.")
    explainer = _explainer(loaded, example, target, layer)
    if region is not None:
        if detections.is_class(loaded.source, target):
            explainer = Explainer(
                explainer.model, example, before_sigmoid(explainer.source, explainer.target)
            )
        explainer.set_region(region)
    return _explained(
        _plan(explainer, method, layer, bool(images) or region is not None), steps, baseline
    )


def self_explaining(
    model: Model, inputs: dict[str, Any], target: Any, method: str | None, layer: str | None
) -> SaliencyMethod:
    """What writes a model with its own map. The inputs may be synthetic."""
    loaded, example = load(model, inputs), examples.Example(inputs)
    is_detector = bool(_detected(loaded, example, False))
    if is_detector and detections.is_class(loaded.source, target):
        raise InputError(NO_DETECTIONS)
    explainer = _explainer(loaded, example, target, layer)
    return _plan(explainer, _method(method, layer, None, None), layer, is_detector)


def _detected(
    model: Model, example: examples.Example, must: bool
) -> list[detections.DetectedImage]:
    """The detections in each image. It is empty for a model that is no detector."""
    source, found = model.source, list[detections.DetectedImage | None]()
    scores = [name for name, info in model.outputs.items() if str(info.dtype).startswith("float")]
    has_image = any(np.ndim(x) > 2 for x in example.inputs.values()) and not decoder_of(source)
    if scores and has_image and (must or detections.may_detect(source)):
        whole = Explainer(model, example, Target(scores[0]))
        for index in range(whole.count * (whole.colour_axis is not None)):
            found.append(detections.DetectedImage.of(whole, index))
            if found[0] is None:
                break
    if must and not (found and all(found)):
        shapes = listing(f"{name} {list(info.shape or ())}" for name, info in model.outputs.items())
        raise InputError(
            f"the outputs of {source.name} are not known as boxes and scores: {shapes}."
        )
    return list(filter(None, found)) if all(found) else []


def _plan(
    explainer: Explainer, method: str | None, layer: str | None, is_local: bool
) -> SaliencyMethod:
    """The method and its layers. `is_local` says that the score belongs to one place."""
    chosen, layers = method or ("layercam" if is_local else "gradcam"), []
    if (
        method in _CAMS
        or layer is not None
        or (method is None and explainer.colour_axis is not None)
    ):
        layers = explainer.layers(layer, chosen == "layercam")
        if not layers and method is not None:
            raise InputError(
                f"{explainer.source.name} has no feature map or attention for Grad-CAM. Name a "
                "layer with `--layer`, or use `--method integrated`."
            )
    chosen = chosen if layers or method else "integrated"
    return SaliencyMethod(explainer, chosen, layers, explainer.target.classes)


def _integrated(explainer: Explainer, steps: int | None, baseline: Any) -> methods.Attribution:
    counts = [steps] if steps else list(_STEPS)
    tries = [(count, baseline) for count in counts]
    if baseline is None and (kept := methods.first_token_kept(explainer)) is not None:
        tries[1:] = [(count, kept) for count in counts]
    for count, origin in tries:
        found = methods.integrated(explainer, count, origin)
        found.notes += [] if origin is baseline else [_FIRST_TOKEN_KEPT]
        if _is_complete(found):
            return found
    found.notes.append(
        f"Warning: after {count} steps, the completeness error is above "
        f"{_LARGEST_ERROR:.0%} of the score's rise. More `--steps` make it smaller."
    )
    return found


def _joined(parts: Sequence[Explanation]) -> Explanation:
    """The explanations of several detections as one."""
    arrays = [name for name, x in vars(parts[0]).items() if isinstance(x, np.ndarray)]
    joined: dict[str, Any] = {n: np.concatenate([getattr(x, n) for x in parts]) for n in arrays}
    return replace(
        parts[0],
        layer=", ".join(dict.fromkeys(name for x in parts for name in x.layer.split(", "))),
        labels=tuple(label for x in parts for label in x.labels),
        notes=tuple(dict.fromkeys(note for x in parts for note in x.notes)),
        **joined,
    )


def _explained(plan: SaliencyMethod, steps: int | None, baseline: Any) -> Explanation:
    explainer, method = plan.explainer, plan.method
    if method in _CAMS:
        found = methods.cam(explainer, method, plan.layers)
    elif method == "gradient":
        found = methods.gradient(explainer)
    else:
        found = _integrated(explainer, steps, baseline)
    if not np.isfinite(found.attribution).all():
        raise GradientError(
            "the scores or their gradients hold NaN or infinity. `graphtap extract` with "
            f"`--grad {shlex.quote(explainer.target.tensor)}` shows where that starts."
        )
    tokens, heat = explainer.tokens(found.map)
    classes, box = explainer.target.classes, explainer.target.box
    return Explanation(
        method,
        found.layer,
        explainer.target.tensor,
        None if classes is None else np.array(classes),
        tuple(explainer.labels()),
        found.score,
        found.attribution,
        heat,
        found.baseline_score,
        found.error,
        tokens,
        explainer.images(),
        tuple(dict.fromkeys([*explainer.notes, *explainer.target.notes, *found.notes])),
        (*explainer.source.files, *explainer.example.files),
        None if box is None else np.tile(box, (explainer.count, 1)),
        plan,
    )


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


def _method(method: str | None, layer: str | None, steps: int | None, baseline: Any) -> str | None:
    """The method to use. An option that belongs to one method chooses it."""
    if method is not None and method not in METHODS:
        raise InputError(f"there is no method {method!r}. There are: {listing(METHODS)}.")
    if steps is not None and not (hasattr(steps, "__index__") and 1 <= steps <= 5000):
        raise InputError(f"steps is a whole number from 1 to 5000, not {steps!r:.60}.")
    given = [name for name, x in (("steps", steps), ("baseline", baseline)) if x is not None]
    if given and method not in (None, "integrated"):
        raise InputError(f"`{given[0]}` is for the method integrated, not for {method}.")
    method = "integrated" if given else method
    if layer is not None and method not in (None, *_CAMS):
        raise InputError(f"`layer` is for the method gradcam or layercam, not for {method}.")
    return method


def _is_complete(found: methods.Attribution) -> bool:
    """Whether integrated gradients sum to the score's rise, within the allowed error."""
    assert found.error is not None and found.baseline_score is not None
    allowed = _LARGEST_ERROR * np.abs(found.score - found.baseline_score) + 1e-5 * abs(found.score)
    return not (np.abs(found.error) > allowed).any()
