"""Compares a convolution and its batch normalisation with a convolution that has it folded in."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.causes import weight_changes
from graphtap.analysis.diff.causes.node_settings import LARGEST_EPSILON, settings_of_node
from graphtap.graph.facts import Array

_ROUNDING = 8 * measure.FLOAT32_EPS


@dataclass(frozen=True)
class FoldedConv:
    """A convolution and its batch normalisation, with the `settings` of the two folded into one."""

    conv: ir.Node
    norm: ir.Node
    settings: dict[str, Any]
    variance: Array
    epsilon: float

    def norm_difference(self, other: dict[str, Any]) -> str | None:
        """How the normalisation differs from the one folded into the settings `other`, if it does.

        A normalisation can only scale and shift channels. Any other change is the convolution's.
        """
        folded, other_weight = self.settings["weight"], other.get("weight")
        if other_weight is None or other_weight.shape != folded.shape:
            return None
        a, b = (w.reshape(len(w), -1).astype(np.float64) for w in (other_weight, folded))
        squares = (a * a).sum(1)
        ratios = np.divide((a * b).sum(1), squares, out=np.ones(len(a)), where=squares > 0)
        if measure.error(a * ratios[:, None], b) > _ROUNDING:
            return None
        bias = self.settings["bias"]
        shifted = measure.error(other.get("bias", 0 * bias), bias) > _ROUNDING
        if weight_changes.equal(other_weight, folded):
            return "shifts its channels by other amounts than A" if shifted else None
        epsilon = float(np.median(ratios**2 * (self.variance + self.epsilon) - self.variance))
        implied = np.sqrt(np.abs(self.variance + epsilon) / (self.variance + self.epsilon))
        if -_ROUNDING < epsilon < LARGEST_EPSILON and measure.error(ratios, implied) < _ROUNDING:
            return f"epsilon is {self.epsilon:.3g}, not the {max(epsilon, 0):.1g} that A folded in"
        if shifted or np.ptp(ratios) > _ROUNDING * np.abs(ratios).max():
            ends = dict.fromkeys(f"{ratio:.6g}" for ratio in (ratios.min(), ratios.max()))
            return f"scales its channels by {' to '.join(ends)} times as much as A"
        return None


def fold(run: ModelRun, nodes: list[ir.Node], others: list[ir.Node]) -> FoldedConv | None:
    """Fold a convolution and a batch normalisation in `nodes`, if `others` has only the former."""
    kinds = set(map(kind_of, others))
    if "BatchNormalization" in kinds or "Conv" not in kinds:
        return None
    for conv, norm in itertools.pairwise(nodes):
        if (conv.op_type, norm.op_type) == ("Conv", "BatchNormalization"):
            folded, other = settings_of_node(run, conv), settings_of_node(run, norm)
            numbers = [other.get(name) for name in ("scale", "bias", "epsilon")]
            numbers += [other.get(f"input_{x}", other.get(x)) for x in ("mean", "var")]
            if "weight" in folded and all(x is not None for x in numbers):
                scale, shift, epsilon, mean, variance = map(np.asarray, numbers)
                factor = (scale / np.sqrt(variance + epsilon)).astype(scale.dtype)
                folded["weight"] = (folded["weight"].T * factor).T
                folded["bias"] = (folded.get("bias", 0) - mean) * factor + shift
                return FoldedConv(conv, norm, folded, variance.astype(np.float64), float(epsilon))
    return None
