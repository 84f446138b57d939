"""Keeps onnx-ir from importing SymPy until it computes with a size, which graphtap never asks for.

SymPy takes longer to import than all else that a command needs.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

# onnx-ir puts these in a table as it is imported, and later only calls them.
_TABLED = ("Max", "Min", "Mod", "floor", "sqrt")


class _LateSympy(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        _withdraw()
        return getattr(importlib.import_module("sympy"), name)


def _withdraw() -> None:
    if isinstance(stand_in := sys.modules.get("sympy"), _LateSympy):
        del sys.modules["sympy"]
        for name in _TABLED:
            del vars(stand_in)[name]


@contextlib.contextmanager
def with_late_sympy() -> Iterator[None]:
    """In the context, `import sympy` gives a module that imports the real one at its first use."""
    if "sympy" not in sys.modules:
        stand_in = sys.modules["sympy"] = _LateSympy("sympy")
        for name in _TABLED:
            setattr(stand_in, name, lambda *x, name=name: getattr(stand_in, name)(*x))
    try:
        yield
    finally:
        _withdraw()
