"""The errors that a user can cause."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class GraphtapError(Exception):
    """Something is wrong with a model, an input or a request. The message says what to do."""


class ModelError(GraphtapError):
    """A model cannot be read or run."""


class InputError(GraphtapError):
    """Inputs, labels or options do not fit the model."""


class DeviceError(GraphtapError):
    """The device or provider that was asked for cannot be used."""


class GradientError(GraphtapError):
    """A gradient cannot be computed."""


class BudgetError(GraphtapError):
    """No model meets the error budget. `quantization` is the record of the most accurate one."""

    def __init__(self, message: str, quantization: Any = None) -> None:
        super().__init__(message)
        self.quantization = quantization


class NotFoundError(GraphtapError, KeyError):
    """A name or pattern matches nothing."""

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return str(self.args[0])


def root_cause(error: BaseException) -> str:
    """The start of the innermost message, for libraries that wrap an error at every level."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error)[:300]


def listing(names: Iterable[object], most: int = 6) -> str:
    """Names as text, such as `a, b, c and 4 more`."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the names closest to a mistyped one."""
    candidates = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name.replace("*", "")[:200], candidates, n=4, cutoff=0.3)
    if close:
        return f"Nearest: {', '.join(close)}."
    return f"There are: {listing(candidates)}." if candidates else "There are none."


def byte_size(count: float) -> str:
    """A number of bytes as text, such as `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"
