"""Writes CSV that a spreadsheet reads as it was meant."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# A spreadsheet would run a formula, drop leading zeros, round a long number, or see a date.
_MISREAD = re.compile(r"\s*[-+=@'\t\r].*|0\d+|\d{16,}|[\d.]+[eE]\d+|\d+([-/:]\d+)+", re.DOTALL)


def encoded(rows: Iterable[Sequence[Any]], header: Sequence[str] | None) -> bytes:
    """Rows as UTF-8. With a `header`, they are the start of a file."""
    text = io.StringIO()
    if header is not None:
        # Without the mark, Excel takes the file for Windows-1252.
        text.write("\ufeff")
        rows = [header, *rows]
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    if value is None or isinstance(value, int | np.integer):
        return "" if value is None else str(value)
    text = str(value)
    return f"'{text}" if _MISREAD.fullmatch(text) else text
