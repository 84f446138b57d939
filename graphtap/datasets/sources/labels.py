"""Labels as they are written: class numbers, class names, measurements or mask files."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.datasets.sources.folders import folded
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.plan import IGNORED_LABEL

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# Class numbers that no single number can be mistaken for.
_NUMBER_LIST = re.compile(r"[0-9]+((, |[;|] ?)[0-9]+)+|[0-9]+(,[0-9]{1,2}){2,}")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "\\n")
_TRUTH = {"false": "0", "true": "1"}


@dataclass
class Boxes:
    """The labels of detection. Each sample has rows of x1, y1, x2, y2, class and is-a-crowd."""

    rows: list[Array]
    # Whether the corners are shares of the image's size, and not pixels.
    relative: bool = False
    # COCO's name and id for each class number.
    names: tuple[str, ...] = ()
    ids: tuple[int, ...] = ()


@dataclass
class Labels:
    """A data set's labels, with the name of each class number if they came as names."""

    # An array with a row for each sample, or the paths of masks.
    values: Any = None
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    # For an iterable, whose ids come with its batches: gives the row of `values` for an id.
    row_of: Callable[[Any], int] | None = None
    # Whether `values` has a column for each class, and a sample any number of classes.
    multi: bool = False
    # Cells such as `1,5` that were read as decimals. A multi-label task reads them as lists.
    cells: Sequence[str] = ()
    boxes: Boxes | None = None


def from_names(names: Sequence[str]) -> Labels:
    """Labels from class names, numbered in sorted order, or by value if all are numbers.

    An empty name means no label.
    """
    classes = sorted(set(names) - {""})
    if all(name.isascii() and name.isdecimal() for name in classes):
        classes.sort(key=int)
    numbers = {name: number for number, name in enumerate(classes)}
    values = np.array([numbers.get(name, IGNORED_LABEL) for name in names], np.int64)
    notes = [f"Classes: {listing((f'{n} is {name}' for name, n in numbers.items()), 4)}."]
    if all(name == str(number) for name, number in numbers.items()):
        notes.clear()
    if len({folded(name) for name in classes}) < len(classes):
        notes.append("Warning: some classes differ only in letter case, and are kept apart.")
    return Labels(values, tuple(classes), notes + _unlabelled(list(names).count("")))


def from_lists(lists: Sequence[Sequence[Any]]) -> Labels:
    """Multi-hot labels from each sample's class names or numbers."""
    names = [str(name).strip() for own in lists for name in own]
    rows = [row for row, own in enumerate(lists) for _ in own]
    if all(name.isascii() and name.isdecimal() and len(name) < 6 for name in names):
        found = Labels(np.array(names, np.int64))
    else:
        found = _from_typed(names)
    values = np.zeros((len(lists), found.values.max(initial=0) + 1), np.float32)
    named = found.values != IGNORED_LABEL
    values[np.array(rows, np.int64)[named], found.values[named]] = 1
    if empty := sum(not own for own in lists):
        found.notes.append(f"Samples with none of the classes: {empty}.")
    return Labels(values, found.classes, found.notes, multi=True)


def _are_sets(cells: Sequence[Any]) -> bool:
    """Whether cells list each sample's classes. Numbers that fill a table, or repeat, do not."""
    if not all(isinstance(cell, list) for cell in cells):
        return False
    kinds = {type(item) for cell in cells for item in cell}
    ragged = kinds == {int} and len(set(map(len, cells))) > 1
    return (kinds == {str} or ragged) and all(len(set(cell)) == len(cell) for cell in cells)


def _from_typed(names: Sequence[str]) -> Labels:
    """Labels from names that people typed. `Cat` and `cat.` are one class; `A` and `a` are two.

    A class takes its commonest spelling, or of two as common the plainer one.
    """

    def key(name: str) -> str:
        plain = unicodedata.normalize("NFKC", name)
        return plain.casefold().removesuffix(".") if len(plain.rstrip(".")) > 1 else plain

    counts = Counter(names)
    ranked = sorted(counts, key=lambda n: (counts[n], n.isascii(), -len(n), n))
    usual = {key(name): name for name in ranked}
    chosen = {name: usual[key(name)] for name in counts}
    found = from_names([chosen[name] for name in names])
    if merged := [f"{name!r} as {to!r}" for name, to in chosen.items() if name != to]:
        found.notes.append(f"Other spellings of a class were read: {listing(merged, 3)}.")
    return found


def from_cells(cells: Sequence[Any], where: Callable[[int], str], typed: bool = False) -> Labels:
    """Labels from a table's cells: numbers, names or lists.

    `where` describes a row, for errors. With `typed`, two spellings of a name are one class.
    """
    if _are_sets(cells):
        return from_lists(cells)
    if any(isinstance(cell, list | dict) for cell in cells):
        try:
            return Labels(np.array(cells, np.float32))
        except (ValueError, TypeError) as cause:
            raise InputError(
                f"{where(0)}: labels that are lists must hold numbers, and be of one length."
            ) from cause
    texts = ["" if cell is None else str(cell).rstrip("\0").strip() for cell in cells]
    if any(map(_NUMBER_LIST.fullmatch, set(texts))):
        return from_lists([re.findall(r"[^\s,;|]+", text) for text in texts])
    spelled = {text: _spelled(text) for text in dict.fromkeys(texts)}
    numeric = {text for text, plain in spelled.items() if _NUMBER.fullmatch(plain)}
    words = [text for text, plain in spelled.items() if plain and text not in numeric]
    # Digits among letters are names too. One odd word among numbers is a slip.
    if not numeric or (len(words) * 2 >= len(numeric) and len(words) > 1):
        return _from_typed(texts) if typed else from_names(texts)
    if words:
        raise InputError(
            f"{where(texts.index(words[0]))}: the label {words[0]!r:.60} is not a number, and "
            f"others are, such as {min(numeric)}. Use numbers for all, or names for all."
        )
    if unclear := min(_unclear(numeric), default=None):
        raise InputError(
            f"{where(texts.index(unclear))}: the label {unclear!r} can be read in two ways. "
            "Write numbers with a decimal point, no separator of thousands and no needless zeros."
        )
    values = np.array([float(spelled[text].replace(",", ".") or "nan") for text in texts])
    missing = np.isnan(values)
    if (values[~missing] % 1 == 0).all() and np.abs(values[~missing]).max() < 2**53:
        values = np.where(missing, IGNORED_LABEL, values).astype(np.int64)
    listed = texts if any("," in text for text in numeric) else ()
    return Labels(values, notes=_unlabelled(int(missing.sum())), cells=listed)


def _unclear(numbers: set[str]) -> list[str]:
    """The numbers whose comma or point may separate thousands."""
    commas, points = ([text for text in numbers if mark in text] for mark in ",.")
    if commas:
        return commas if points or all(map(_THOUSANDS.fullmatch, commas)) else []
    # Whatever writes 1.2 as `1.200` writes 3 as `3.000`.
    mixed = len(points) < len(numbers) and all(map(_THOUSANDS.fullmatch, points))
    return [text for text in points if mixed and text.endswith("0")]


def _spelled(text: str) -> str:
    plain = unicodedata.normalize("NFKC", text).lower()
    plain = plain.replace("\N{MINUS SIGN}", "-").removeprefix("'")
    return "" if plain in _MISSING else _TRUTH.get(plain, plain)


def _unlabelled(count: int) -> list[str]:
    return [f"Samples without a label: {count}."] if count else []
