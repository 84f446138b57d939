"""Lets `import mxnet` succeed on a NumPy and a Python that are newer than it."""

from __future__ import annotations

import contextlib
import re
import sys
import types
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

# What MXNet 1.9 reads from NumPy as it is imported, and later versions of NumPy lack.
_INFINITY = float("inf")
_REMOVED = {"bool": bool, "PZERO": 0.0, "NZERO": -0.0, "PINF": _INFINITY, "NINF": -_INFINITY}


def make_mxnet_importable() -> None:
    """Nothing is imported or changed until someone imports `mxnet`."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "mxnet" else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        with as_mxnet_expects():
            super().exec_module(module)


@contextlib.contextmanager
def as_mxnet_expects() -> Iterator[None]:
    """NumPy has its old names meanwhile, and is then left as it was found."""
    import numpy as np

    lacking = {name: value for name, value in _REMOVED.items() if name not in vars(np)}
    vars(np).update(lacking)
    try:
        with _distutils(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for name in lacking:
            del vars(np)[name]


@contextlib.contextmanager
def _distutils() -> Iterator[None]:
    """Python 3.12 dropped distutils, with which MXNet compares NumPy's version."""
    if sys.version_info < (3, 12) or "distutils" in sys.modules:
        yield
        return
    package, version = types.ModuleType("distutils"), types.ModuleType("distutils.version")
    vars(version)["LooseVersion"] = lambda text: tuple(map(int, re.findall(r"\d+", text)))
    stand_ins = {module.__name__: module for module in (package, version)}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]
