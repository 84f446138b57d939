"""Plain text for a terminal. Names come from models, so they never act as markup or escapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich.cells import cell_len

GAP = 2
_NARROWEST = 14


def safe(text: str) -> str:
    """`text` with control characters, which a terminal would obey, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def safe_lines(text: str) -> str:
    return "\n".join(map(safe, text.split("\n")))


def number(x: float | None) -> str:
    """A number with three decimals where those say enough, else three digits and an exponent."""
    if x is None:
        return ""
    if not math.isfinite(x):
        return str(x)
    if x == int(x) and abs(x) < 1e7:
        return str(int(x))
    if 0.01 <= abs(x) < 1e5:
        return f"{x:.3f}" if abs(x) < 100 else f"{x:.1f}"
    return f"{x:.2e}"


def shorten(text: str, width: int) -> str:
    """`text` cut to `width` cells. It keeps the end, where a model's names differ."""
    if cell_len(text) <= width:
        return text
    tail = text[1 - width :]
    while cell_len(tail) >= width:
        tail = tail[1:]
    return f"…{tail}"


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    left: int,
    flexible: Sequence[int] = (),
    width: int | None = None,
) -> list[str]:
    """The header's line, then one for each row. The first `left` columns are aligned left.

    With a `width`, the `flexible` columns are shortened to fit it.
    """
    cells = [list(map(safe, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if width is not None and flexible:
        room = width - GAP * (len(widths) - 1) - sum(widths) + sum(widths[i] for i in flexible)
        for done, i in enumerate(sorted(flexible, key=widths.__getitem__)):
            widths[i] = min(widths[i], max(room // (len(flexible) - done), _NARROWEST))
            room -= widths[i]

    def pad(i: int, cell: str) -> str:
        cell = shorten(cell, widths[i]) if width is not None else cell
        # One endless name must not widen every line of a file.
        spaces = " " * (min(widths[i], 120) - cell_len(cell))
        return cell + spaces if i < left else spaces + cell

    return [(" " * GAP).join(pad(*item) for item in enumerate(row)).rstrip() for row in cells]
