"""Checks of the numbers that `rank` and `finetune` are given."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphtap.errors import InputError


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} is a whole number from {least} up, not {value!r:.60}.")
    return int(value)


def number(value: Any, name: str, below: float = np.inf, zero: bool = False) -> float:
    real = isinstance(value, int | float | np.integer | np.floating)
    if not real or not (0 < value < below or (zero and value == 0)):
        limit = f" and below {below:g}" if below < np.inf else ""
        raise InputError(
            f"{name} is a number {'from' if zero else 'above'} 0{limit}, not {value!r:.60}."
        )
    return float(value)
