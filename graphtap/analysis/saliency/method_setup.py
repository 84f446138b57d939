"""Settles what to compute: the method, and the layers that it looks at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphtap.analysis.saliency.explainer import Explainer
from graphtap.analysis.saliency.targets import Target
from graphtap.compiler.names import ModelNames
from graphtap.errors import InputError, listing
from graphtap.graph.operators import is_quantised

CAMS = ("gradcam", "layercam")
METHODS = (*CAMS, "gradient", "integrated")


@dataclass(frozen=True)
class MethodSetup:
    """A method and its layers, for one target."""

    explainer: Explainer
    # The target as it was asked for, before a run has chosen its classes.
    target: Target
    method: str
    layers: Sequence[str]
    # Whether the layers' maps are spread over the image by a Gaussian, and not interpolated.
    smooth: bool


def set_up(
    explainer: Explainer, method: str | None, layer: str | None, is_local: bool
) -> MethodSetup:
    """The setup for the explainer's target. `is_local` says that the score belongs to one place."""
    chosen, layers, smooth = method or ("layercam" if is_local else "gradcam"), list[str](), False
    if method in CAMS or layer is not None or (not method and explainer.colour_axis is not None):
        layers, smooth = _default_layers(explainer, chosen, is_local)
        if layer is not None:
            layers = [ModelNames(explainer.model.source).tensor(layer, "Grad-CAM")]
        if not layers and method is not None:
            raise InputError(
                f"{explainer.source.name} has no feature map or attention for Grad-CAM. Name a "
                "layer with `--layer`, or use `--method integrated`."
            )
    graph = explainer.source.standard.graph
    if layers == [explainer.input] and not (method or layer) and is_quantised(graph):
        method, chosen, layers = "gradient", "gradient", []
        explainer.notes.append("The feature maps are integers, so the gradient is at the input.")
    chosen = chosen if layers or method else "integrated"
    return MethodSetup(explainer, replace(explainer.target), chosen, layers, smooth)


def _default_layers(explainer: Explainer, method: str, is_local: bool) -> tuple[list[str], bool]:
    """The tensors for a class activation map, if there are any, and whether to smooth it."""
    graph, image = explainer.layer_graph(), explainer.spatial_sizes
    if graph is None:
        return [], False
    if method == "layercam" and explainer.colour_axis is not None:
        if scales := graph.scales(image):
            is_region = explainer.target.region is not None
            coarser = graph.upsampled_into(scales, image) if is_region else []
            return list(dict.fromkeys([*scales, *coarser])), False
        if is_local and (read := graph.read_by_queries(image)):
            return read, True
    return list(filter(None, [graph.layer()])), False


def checked_method(
    method: str | None, layer: str | None, steps: int | None, baseline: Any
) -> str | None:
    """The method to use. An option that belongs to one method chooses it."""
    if method is not None and method not in METHODS:
        raise InputError(f"there is no method {method!r}. There are: {listing(METHODS)}.")
    if steps is not None and not (hasattr(steps, "__index__") and 1 <= steps <= 5000):
        raise InputError(f"steps is a whole number from 1 to 5000, not {steps!r:.60}.")
    given = [name for name, x in (("steps", steps), ("baseline", baseline)) if x is not None]
    if given and method not in (None, "integrated"):
        raise InputError(f"`{given[0]}` is for the method integrated, not for {method}.")
    method = "integrated" if given else method
    if layer is not None and method not in (None, *CAMS):
        raise InputError(f"`layer` is for the method gradcam or layercam, not for {method}.")
    return method
