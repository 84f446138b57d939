"""MLX modules. MLX has no ONNX exporter, so they can only be recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from graphtap.formats.frameworks import modes
from graphtap.formats.frameworks.adapter import Adapter, settings_of
from graphtap.formats.frameworks.interception import intercepting
from graphtap.formats.frameworks.internals import internal_attribute
from graphtap.formats.frameworks.trace import LayerInfo, Trace
from graphtap.graph.facts import Array


class Mlx(Adapter):
    framework = "MLX"

    def is_tensor(self, item: Any) -> bool:
        return isinstance(item, mx.array)

    def tensor(self, array: Array) -> Any:
        if array.dtype == ml_dtypes.bfloat16:
            return mx.array(array.astype(np.float32)).astype(mx.bfloat16)
        return mx.array(np.array(array, np.float32 if array.dtype == np.float64 else None))

    def numpy(self, tensor: Any) -> Array:
        if tensor.dtype == mx.bfloat16:
            return np.array(tensor.astype(mx.float32)).astype(ml_dtypes.bfloat16)
        return np.array(tensor)

    def parameters(self) -> dict[str, Any]:
        return dict(tree_flatten(self.model.parameters()))

    def training_layers(self) -> list[str]:
        modules = reversed(self.model.named_modules())
        return [path for path, module in modules if module.training and modes.mode_matters(module)]

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        modules = self.model.named_modules()
        layers = [(m, LayerInfo(p, type(m).__name__, settings_of(m))) for p, m in modules if p]
        with contextlib.ExitStack() as stack:
            if self.training:
                # Batch normalisation replaces its statistics.
                stack.callback(self.model.update, self.model.parameters())
            for _, module in () if self.training else modules:
                mode = internal_attribute("mlx", module, "_training")
                stack.callback(setattr, module, "_training", mode)
                # `eval` sets all children alike, so it could not restore a mix of modes.
                module._training = False  # noqa: SLF001
            if _compiles():
                # No tensor can leave a compiled function.
                stack.callback(mx.enable_compile)
                mx.disable_compile()
            # MLX lists modules last first, and a shared one is to have its first name.
            stack.enter_context(intercepting(reversed(layers), trace))
            return self.model(*args, **kwargs)


def _compiles() -> bool:
    """Whether MLX's compilation is on. It has no query, but a compiled body runs only once."""
    runs: list[None] = []

    def body(x: Any) -> Any:
        runs.append(None)
        return x + 1

    compiled = mx.compile(body)
    compiled(compiled(mx.zeros(1)))
    return len(runs) == 1
