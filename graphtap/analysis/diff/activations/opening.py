"""Opens what the user gave for a side, as a model or as a recording."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphtap.analysis.diff.activations.recording import Recording
from graphtap.analysis.true_precision import rounding_halves, rounding_note
from graphtap.errors import InputError, listing
from graphtap.formats import array_file, frameworks
from graphtap.inputs import feeds
from graphtap.model import Model, load
from graphtap.results import Result, open_file
from graphtap.runs.store import manifest
from graphtap.runs.store.reading import Run
from graphtap.support.notes import NoteKind, of_kind

OpenedSide = Model | Recording


def is_recording(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return Path(given).suffix.lower() in (".npy", *array_file.SUFFIXES)
    # An MLX module is a dict of its weights.
    return isinstance(given, Result | Mapping) and not frameworks.recognises(given)


def open_side(given: Any, letter: str, example: Any = None) -> OpenedSide:
    """Open side A or B, as `letter` says. `example` is inputs to export or shape a model with."""
    if isinstance(given, Model | Recording):
        return given
    is_path = isinstance(given, str | os.PathLike)
    if isinstance(given, Run) or (is_path and Path(given, manifest.NAME).is_file()):
        raise InputError(
            f"side {letter} is the store of a data set, and only single runs can be compared. "
            "Give the two models with `--data`, or files that `extract -o FILE.npz` wrote."
        )
    if not is_recording(given):
        try:
            return load(given, example)
        except InputError:
            # The example may be under the other side's names.
            if example is None:
                raise
            return load(given)
    name, ordered = f"recording {letter}", True
    if isinstance(given, Mapping):
        given = Result({str(k): feeds.as_array(x, f"{k!r} of {name}") for k, x in given.items()})
    elif not isinstance(given, Result):
        name, path, given = str(given), Path(given), open_file(Path(given))
        # The format sorts its tensors, and only graphtap's header keeps their order.
        ordered = path.suffix.lower() != ".safetensors" or bool(given.context.layers)
    side = Recording(given, name, ordered)
    if not side.values:
        raise InputError(f"{name} holds no floating-point tensors to compare.")
    return side


def mode_notes(side: OpenedSide) -> list[str]:
    """What a side says of a training mode that was turned off or left on."""
    return of_kind(side.source.notes, NoteKind.MODE) if isinstance(side, Model) else side.mode_notes


def in_true_precision(a: OpenedSide, b: OpenedSide) -> tuple[list[OpenedSide], list[str]]:
    """Both sides, rounded after every half-precision node even on a CPU; and a note on that."""
    sides, types = [a, b], dict[str, str]()
    for index, side in enumerate(sides):
        if isinstance(side, Model):
            sides[index], dtype = rounding_halves(side)
            types |= {"AB"[index]: dtype} if dtype else {}
    which = f"the {listing(dict.fromkeys(types.values()))} of {' and '.join(types)}"
    return sides, [rounding_note(which, "--device-b")] if types else []


def fused_model(model: OpenedSide) -> Model:
    """The model as ONNX Runtime's optimiser rewrites it."""
    from graphtap.engines.onnxruntime import fusion

    if not isinstance(model, Model) or not model.runtime.abilities.runs_onnx:
        raise InputError("only a model that runs on ONNX Runtime has a fused form, and B is none.")
    return Model(fusion.fused(model.source, model.runtime), model.runtime)
