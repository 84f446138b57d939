"""`Explanation`, the result of `gt.explain`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.saliency import export
from graphtap.analysis.saliency.method_setup import MethodSetup
from graphtap.analysis.saliency.methods import Attribution
from graphtap.errors import GradientError, InputError
from graphtap.graph.facts import Array
from graphtap.support import display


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
    _setup: MethodSetup | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The model stays behind.
        return vars(self) | {"_setup": None}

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
        elif self._setup is None:
            raise InputError("this explanation was pickled, so it no longer has its model.")
        else:
            export.save(self._setup, path, class_input)


def explanation_of(setup: MethodSetup, found: Attribution) -> Explanation:
    """A method's attribution, with what is needed to draw it."""
    explainer, method = setup.explainer, setup.method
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
        setup,
    )


def joined(parts: Sequence[Explanation]) -> Explanation:
    """The explanations of several detections as one."""
    arrays = [name for name, x in vars(parts[0]).items() if isinstance(x, np.ndarray)]
    stacked: dict[str, Any] = {n: np.concatenate([getattr(x, n) for x in parts]) for n in arrays}
    return replace(
        parts[0],
        layer=", ".join(dict.fromkeys(name for x in parts for name in x.layer.split(", "))),
        labels=tuple(label for x in parts for label in x.labels),
        notes=tuple(dict.fromkeys(note for x in parts for note in x.notes)),
        **stacked,
    )
