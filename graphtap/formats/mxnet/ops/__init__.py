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
from graphtap.formats.mxnet.ops.registry import RULES, SymbolOp, Unsupported

__all__ = [
    "RULES",
    "SymbolOp",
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
