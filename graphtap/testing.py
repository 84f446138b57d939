"""Assertions for the test suites of those who port or quantise models."""

from __future__ import annotations

import os
from typing import Any

from graphtap.analysis.diff import Diff, diff
from graphtap.analysis.diff.scoring.metrics import ERROR, Metric
from graphtap.render.diff import lines

__all__ = ["assert_same"]


def assert_same(
    a: Any,
    b: Any,
    inputs: Any = None,
    *,
    map: Any = None,
    fused: bool = False,
    tolerance: float | None = None,
    on: Any = None,
    metric: Metric = ERROR,
    repro: str | os.PathLike[str] | None = None,
) -> Diff:
    """Raise an `AssertionError` that names the culprits, unless `gt.diff` finds a match."""
    # pytest then shows the caller's line as the one that failed.
    __tracebackhide__ = True
    found = diff(
        a, b, inputs, map=map, fused=fused, tolerance=tolerance, on=on, metric=metric, repro=repro
    )
    if not found.match:
        raise AssertionError("\n".join(lines(found)))
    return found
