"""Lets `import mxnet` succeed on a NumPy and a Python that are newer than it."""

from __future__ import annotations

import contextlib
import re
import sys
import types
import warnings
from collections.abc import Iterator

# What MXNet 1.9 reads from NumPy as it is imported, and later versions of NumPy lack.
_INFINITY = float("inf")
_REMOVED = {"bool": bool, "PZERO": 0.0, "NZERO": -0.0, "PINF": _INFINITY, "NINF": -_INFINITY}
_RENAMED = {
    "NAN": "nan",
    "NaN": "nan",
    "Inf": "inf",
    "alltrue": "all",
    "sometrue": "any",
    "product": "prod",
    "round_": "round",
    "trapz": "trapezoid",
}
_WITHOUT_SUCCESSOR = ("in1d", "mirr", "msort", "npv", "pmt", "ppmt", "pv", "rate")


def _gone(*arguments: object, **options: object) -> None:
    raise NotImplementedError("this version of NumPy no longer has the function.")


@contextlib.contextmanager
def as_mxnet_expects() -> Iterator[None]:
    """Give NumPy the names that MXNet expects, for the length of the context."""
    import numpy as np

    old: dict[str, object] = {**_REMOVED, **dict.fromkeys(_WITHOUT_SUCCESSOR, _gone)}
    old |= {name: vars(np).get(successor) for name, successor in _RENAMED.items()}
    lacking = {name: value for name, value in old.items() if name not in vars(np)}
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
    """A stand-in for distutils, with which MXNet compares NumPy's version.

    Python 3.12 dropped it. The stand-in serves on 3.11 too, so that every version takes the path
    that is tested.
    """
    if "distutils" in sys.modules:
        yield
        return
    package, version = types.ModuleType("distutils"), types.ModuleType("distutils.version")
    for name in ("LooseVersion", "StrictVersion"):
        vars(version)[name] = lambda text: tuple(map(int, re.findall(r"\d+", text)))
    stand_ins = {module.__name__: module for module in (package, version)}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del sys.modules[name]
