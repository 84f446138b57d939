"""Runs a half-precision model as a GPU would, also on a CPU, which computes it in float32."""

from __future__ import annotations

from dataclasses import replace

from graphtap.graph.rewrites.rounding import half_type
from graphtap.model import Model


def rounding_halves(model: Model) -> tuple[Model, str | None]:
    """The model, rounded after every node, and the type that it rounds to.

    If its device needs no such help, this is the model as it is, and None.
    """
    from graphtap.engines.onnxruntime.providers import providers

    dtype = half_type(model.source.standard.graph) if model.runtime.abilities.runs_onnx else None
    if dtype is None or not providers(model.runtime)[0].widens_halves:
        return model, None
    return Model(model.source, replace(model.runtime, rounds_halves=True)), dtype.name.lower()


def rounding_note(what: str, option: str) -> str:
    """Says that `what`, such as "the float16 of B", was rounded. `option` chooses its device."""
    return (
        f"A CPU would compute {what} in float32, which hides overflows. So it was rounded after "
        "every node, with sums in float32, as on CUDA. WebGPU sums in float16 and has larger "
        f"errors, so for it, give `{option} webgpu`."
    )
