"""Compares a convolution and its batch normalisation with one that has them folded together."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import Run, kind_of
from graphtap.analysis.diff.causes import weight_changes
from graphtap.analysis.diff.causes.node_settings import LARGEST_EPSILON, traits
from graphtap.graph.facts import Array

_ROUNDING = 8 * measure.SINGLE


@dataclass(frozen=True)
class Fold:
    """`traits` are those of the one convolution that does the work of both nodes."""

    conv: ir.Node
    norm: ir.Node
    traits: dict[str, Any]
    variance: Array
    epsilon: float

    def fault_of_norm(self, other: dict[str, Any]) -> str | None:
        """How the normalisation differs from what `other` has folded in, if that explains it.

        It can only scale and shift each channel. Any other change is the convolution's.
        """
        own, theirs = self.traits["weight"], other.get("weight")
        if theirs is None or theirs.shape != own.shape:
            return None
        a, b = (w.reshape(len(w), -1).astype(np.float64) for w in (theirs, own))
        squares = (a * a).sum(1)
        ratios = np.divide((a * b).sum(1), squares, out=np.ones(len(a)), where=squares > 0)
        if measure.error(a * ratios[:, None], b) > _ROUNDING:
            return None
        bias = self.traits["bias"]
        shifted = measure.error(other.get("bias", 0 * bias), bias) > _ROUNDING
        if weight_changes.equal(theirs, own):
            return "shifts its channels by other amounts than A" if shifted else None
        epsilon = float(np.median(ratios**2 * (self.variance + self.epsilon) - self.variance))
        implied = np.sqrt(np.abs(self.variance + epsilon) / (self.variance + self.epsilon))
        if -_ROUNDING < epsilon < LARGEST_EPSILON and measure.error(ratios, implied) < _ROUNDING:
            return f"epsilon is {self.epsilon:.3g}, not the {max(epsilon, 0):.1g} that A folded in"
        if shifted or np.ptp(ratios) > _ROUNDING * np.abs(ratios).max():
            ends = dict.fromkeys(f"{ratio:.6g}" for ratio in (ratios.min(), ratios.max()))
            return f"scales its channels by {' to '.join(ends)} times as much as A"
        return None


def fold(run: Run, nodes: list[ir.Node], others: list[ir.Node]) -> Fold | None:
    """Two of `nodes` as one, if the other side's step has only the convolution."""
    kinds = set(map(kind_of, others))
    if "BatchNormalization" in kinds or "Conv" not in kinds:
        return None
    for conv, norm in itertools.pairwise(nodes):
        if (conv.op_type, norm.op_type) == ("Conv", "BatchNormalization"):
            own, other = traits(run, conv), traits(run, norm)
            numbers = [other.get(name) for name in ("scale", "bias", "epsilon")]
            numbers += [other.get(f"input_{x}", other.get(x)) for x in ("mean", "var")]
            if "weight" in own and all(x is not None for x in numbers):
                scale, shift, epsilon, mean, variance = map(np.asarray, numbers)
                factor = (scale / np.sqrt(variance + epsilon)).astype(scale.dtype)
                own["weight"] = (own["weight"].T * factor).T
                own["bias"] = (own.get("bias", 0) - mean) * factor + shift
                return Fold(conv, norm, own, variance.astype(np.float64), float(epsilon))
    return None
