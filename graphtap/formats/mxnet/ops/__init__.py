"""How each MXNet operator is written in ONNX operators, by family."""

from graphtap.formats.mxnet.ops import (
    dense,
    detection,
    elementwise,
    indexing,
    normalisation,
    recurrent,
    reductions,
    resampling,
    shapes,
    windows,
)
from graphtap.formats.mxnet.ops.registry import RULES, Op, Unsupported

__all__ = [
    "RULES",
    "Op",
    "Unsupported",
    "dense",
    "detection",
    "elementwise",
    "indexing",
    "normalisation",
    "recurrent",
    "reductions",
    "resampling",
    "shapes",
    "windows",
]
