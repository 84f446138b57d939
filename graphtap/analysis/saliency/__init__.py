"""Finds the parts of an input that a score comes from.

`targets` chooses the score, `score_graph` the tensors to take gradients at, and `explainer` runs
the model for the three `methods`.
"""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.saliency import methods
from graphtap.analysis.saliency.explainer import Explainer
from graphtap.compiler.names import ModelNames
from graphtap.compiler.selectors import branch_of, with_selectors
from graphtap.errors import GradientError, InputError, listing
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.inputs import examples
from graphtap.inputs.decoders import decoder_of
from graphtap.model import Model, load
from graphtap.support import display

METHODS = ("gradcam", "gradient", "integrated")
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
    the sum of the attribution less the score's rise from `baseline_score`.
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

    def __repr__(self) -> str:
        return str(self)

    @property
    def source_files(self) -> tuple[Path, ...]:
        """The files of the model and the inputs, which `save` refuses to overwrite."""
        return self._files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the map over the input, as a `.png` picture or an `.html` page."""
        display.save_explanation(self, Path(path))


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
) -> Explanation:
    """The saliency of a class's score, for arrays, images or texts.

    `target` is a class's number or name, or one for each sample, or a tensor, or an expression
    whose sum is explained; by default, the top class. A decoder's classes are its next tokens.
    `method` is `gradcam`, the default for images, `gradient`, or `integrated`, the default for the
    rest. `layer` is for Grad-CAM; `steps` and `baseline` are for integrated gradients. `preprocess`
    is `imagenet`, `unit`, `raw` or a tokenizer. `chat` applies the model's chat template.
    """
    method = _method(method, layer, steps, baseline)
    arrays = inputs if hasattr(inputs, "shape") or isinstance(inputs, dict) else None
    loaded = load(model, arrays)
    example = examples.example(loaded.source, inputs, preprocess, chat)
    explainer = _explainer(load(loaded, example.inputs), example, target, layer)
    if method == "gradcam" or (method is None and explainer.colour_axis is not None):
        layer = explainer.layer(layer)
        if layer is None and method is not None:
            raise InputError(
                f"{loaded.source.name} has no feature map or attention for Grad-CAM. Name a "
                "layer with `--layer`, or use `--method integrated`."
            )
    if layer is not None:
        method, found = "gradcam", methods.gradcam(explainer, layer)
    elif method == "gradient":
        found = methods.gradient(explainer)
    else:
        method = "integrated"
        counts = [steps] if steps else list(_STEPS)
        tries = [(count, baseline) for count in counts]
        if baseline is None and (kept := methods.first_token_kept(explainer)) is not None:
            tries[1:] = [(count, kept) for count in counts]
        for count, origin in tries:
            found = methods.integrated(explainer, count, origin)
            found.notes += [] if origin is baseline else [_FIRST_TOKEN_KEPT]
            if _is_complete(found):
                break
        else:
            found.notes.append(
                f"Warning: after {count} steps, the completeness error is above "
                f"{_LARGEST_ERROR:.0%} of the score's rise. More `--steps` make it smaller."
            )
    if not np.isfinite(found.attribution).all():
        raise GradientError(
            "the scores or their gradients hold NaN or infinity. `graphtap extract` with "
            f"`--grad {shlex.quote(explainer.target.tensor)}` shows where that starts."
        )
    tokens, heat = explainer.tokens(found.map)
    classes = explainer.target.classes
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
        (*loaded.source.files, *example.files),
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
    options = [("layer", layer), ("steps", steps), ("baseline", baseline)]
    for name in (name for name, given in options if given is not None):
        own = "gradcam" if name == "layer" else "integrated"
        if method not in (None, own):
            raise InputError(f"`{name}` is for the method {own}, not for {method}.")
        method = own
    return method


def _is_complete(found: methods.Attribution) -> bool:
    """Whether integrated gradients sum to the score's rise, within the allowed error."""
    assert found.error is not None and found.baseline_score is not None
    allowed = _LARGEST_ERROR * np.abs(found.score - found.baseline_score) + 1e-5 * abs(found.score)
    return not (np.abs(found.error) > allowed).any()
