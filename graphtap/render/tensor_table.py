"""The table of `graphtap extract`, as text and as JSON data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from graphtap.analysis.statistics.accumulator import Stats
from graphtap.analysis.statistics.tensors import Row, gradient_trouble
from graphtap.plan import STATS
from graphtap.render.terminal import number, table


def lines(rows: Sequence[Row]) -> list[str]:
    """Every row and every column, with whole names."""
    found = columns(rows)
    return table(list(found), list(zip(*found.values(), strict=True)), left=5)


def columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The cells under each title."""
    grads = any(row.grad is not None for row in rows)
    header = ["layer", "tensor", "operator", "shape", "dtype", *STATS]
    dead = any(row.channels for row in rows)
    header += ["dead"] if dead else []
    header += ["grad mean", "grad std", "max |grad|", ""] if grads else []
    cells = [
        _cells(row) + ([_dead(row)] if dead else []) + (_grad_cells(row) if grads else [])
        for row in rows
    ]
    return {title: [row[i] for row in cells] for i, title in enumerate(header)}


def _cells(row: Row) -> list[str]:
    shape = "×".join("?" if size is None else str(size) for size in row.shape) or "scalar"
    numbers = [""] * 5
    if (s := row.value) is not None:
        # Rounding must not hide that a few are zero, or that a few are not.
        zeros = (
            "<1%" if 0 < s.zeros < 0.005 else ">99%" if 0.995 <= s.zeros < 1 else f"{s.zeros:.0%}"
        )
        numbers = [*map(number, (s.mean, s.std, s.min, s.max)), zeros]
    return [row.layer, row.tensor, row.operator, shape, row.dtype, *numbers]


def value_lines(rows: Sequence[Row]) -> list[str]:
    """A line such as `margin = 1.25` for each result that is small enough to be shown whole."""
    return [
        f"{row.tensor} = {value_text(row.array.tolist())}" for row in rows if row.array is not None
    ]


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(value_text, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def value_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(value_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str) else str(value)


def _dead(row: Row) -> str:
    return f"{len(row.dead)}/{row.channels}" if row.channels else ""


def _grad_cells(row: Row) -> list[str]:
    if row.grad is None:
        return [""] * 4
    return [*map(number, (row.grad.mean, row.grad.std, row.grad.peak)), gradient_trouble(row) or ""]


def records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """The rows as JSON data. NaN and infinity become null, and `finite` says so."""

    def numbers(stats: Stats | None) -> dict[str, Any]:
        found = dataclasses.asdict(stats) if stats else dict.fromkeys(STATS, math.nan)
        finite = {key: x if math.isfinite(x) else None for key, x in found.items()}
        return {**finite, "finite": stats is None or stats.is_finite}

    return [
        {
            "layer": row.layer,
            "tensor": row.tensor,
            "operator": row.operator,
            "shape": list(row.shape),
            "dtype": row.dtype,
            **numbers(row.value),
            **({} if row.array is None else {"value": value_json(row.array.tolist())}),
            **({"channels": row.channels, "dead_channels": list(row.dead)} if row.channels else {}),
            **(
                {"grad": {**numbers(row.grad), "trouble": gradient_trouble(row)}}
                if row.grad
                else {}
            ),
        }
        for row in rows
    ]
