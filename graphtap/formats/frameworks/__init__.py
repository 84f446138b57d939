"""Models straight from PyTorch, Keras, Flax and MLX. Each is imported only for its own objects."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from graphtap.errors import ModelError
from graphtap.formats.source import Source

_BASES = {("torch", "Module"), ("keras", "Layer"), ("flax", "Module"), ("mlx", "Module")}


def recognises(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix in (".keras", ".pt2")
    return any((c.__module__.partition(".")[0], c.__name__) in _BASES for c in type(source).__mro__)


def read(source: Any, example: Any, *, weights: Any, oracle: Any) -> Source:
    raise ModelError(f"cannot load a {type(source).__name__}. Export it to ONNX first.")
