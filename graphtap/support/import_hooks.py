"""Runs the import of another package inside a context, whoever imports it."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

_CONTEXTS: dict[str, Callable[[], AbstractContextManager[None]]] = {}


def around_import(package: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Install an import hook. It changes nothing until someone imports `package`."""
    _CONTEXTS[package] = context
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CONTEXTS else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        with _CONTEXTS[self.name]():
            super().exec_module(module)
