"""Labels as they are written: class numbers, class names, measurements or mask files."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.data.sources.folders import folded
from graphtap.errors import InputError, listing
from graphtap.plan import IGNORED_LABEL

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n")
_TRUTH = {"false": "0", "true": "1"}


@dataclass
class Labels:
    # An array with a row for each sample, or the paths of masks.
    values: Any = None
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def from_names(names: Sequence[str]) -> Labels:
    """Classes are numbered in sorted order, as torchvision and Keras do. '' has no class."""
    classes = sorted(set(names) - {""})
    if all(name.isascii() and name.isdecimal() for name in classes):
        classes.sort(key=int)
    numbers = {name: number for number, name in enumerate(classes)}
    values = np.array([numbers.get(name, IGNORED_LABEL) for name in names], np.int64)
    notes = [f"Classes: {listing((f'{n} is {name}' for name, n in numbers.items()), 4)}."]
    if len({folded(name) for name in classes}) < len(classes):
        notes.append("Warning: some classes differ only in letter case, and are kept apart.")
    return Labels(values, tuple(classes), notes + _unlabelled(list(names).count("")))


def from_cells(cells: Sequence[Any], where: Callable[[int], str]) -> Labels:
    """`where` says where a cell stands, for errors."""
    if any(isinstance(cell, list | dict) for cell in cells):
        try:
            return Labels(np.array(cells, np.float32))
        except (ValueError, TypeError) as cause:
            raise InputError(
                f"{where(0)}: labels that are lists must hold numbers, and be of one length."
            ) from cause
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    spelled = {text: _spelled(text) for text in dict.fromkeys(texts)}
    numeric = {text for text, plain in spelled.items() if _NUMBER.fullmatch(plain)}
    words = [text for text, plain in spelled.items() if plain and text not in numeric]
    if not numeric:
        return from_names(texts)
    if words:
        # Digits among letters are names too. One odd word among numbers is a slip.
        if len(set(words)) * 2 >= len(numeric) and len(words) > 1:
            return from_names(texts)
        raise InputError(
            f"{where(texts.index(words[0]))}: the label {words[0]!r:.60} is not a number, and "
            f"others are, such as {min(numeric)}. Use numbers for all, or names for all."
        )
    commas = [text for text in numeric if "," in text]
    if commas and (all(map(_THOUSANDS.fullmatch, commas)) or any("." in t for t in numeric)):
        raise InputError(
            f"{where(texts.index(min(commas)))}: the label {min(commas)!r} can be read in two "
            "ways. Write numbers with a decimal point, and no other separator."
        )
    values = np.array([float(spelled[text].replace(",", ".") or "nan") for text in texts])
    missing = np.isnan(values)
    if (values[~missing] % 1 == 0).all() and np.abs(values[~missing]).max() < 2**53:
        values = np.where(missing, IGNORED_LABEL, values).astype(np.int64)
    return Labels(values, notes=_unlabelled(int(missing.sum())))


def _spelled(text: str) -> str:
    plain = text.lower().replace("\N{MINUS SIGN}", "-").removeprefix("'")
    return "" if plain in _MISSING else _TRUTH.get(plain, plain)


def _unlabelled(count: int) -> list[str]:
    return [f"Samples without a label: {count}."] if count else []
