"""The hooks that report the calls of a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graphtap.formats.frameworks.internals import internal

_in_transform = internal("torch._C._are_functorch_transforms_active")


class Hook:
    """Passes its arguments on to `target`. In a copy of the model, or a pickle, it does nothing."""

    def __init__(self, target: Callable[..., None] | None = None) -> None:
        self._target = target

    def __call__(self, *arguments: Any) -> None:
        # The tensors of an export, a trace or `vmap` mean nothing outside it.
        if self._target is None or torch.compiler.is_exporting():
            return
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._target)(*arguments)
        elif not (torch.jit.is_tracing() or _in_transform()):
            self._target(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def attach(module: Any, before: Callable[..., None], after: Callable[..., None]) -> list[Any]:
    """Report the start and the end of each call, even of one that fails. Returns the handles."""
    return [
        module.register_forward_pre_hook(Hook(before), with_kwargs=True),
        module.register_forward_hook(Hook(after), always_call=True),
    ]
