"""Reads the `map` option, with which a user prescribes pairs by name."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphtap.analysis.diff.activations.base import Activations
from graphtap.datasets.sources import tables
from graphtap.errors import InputError, NotFoundError, listing, nearest

NameMap = Mapping[str, str | None]
_FORM = 'A map holds a name of B for each name of A, as in {"conv1": "stem.conv"}.'


def read(given: Any) -> NameMap:
    """The map from a dict, or from a file that holds JSON or two names on each line."""
    if isinstance(given, str | os.PathLike):
        given = _from_file(Path(given))
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(key, str) and isinstance(value, str | None) for key, value in given.items()
    ):
        raise InputError(f"{given!r:.60} is not a map. {_FORM}")
    return given


class _MapTable(dict[str, str | None]):
    """A map from a table. Only the models can tell its title or header from a pair of names."""

    def __init__(self, path: Path, table: tables.TextTable) -> None:
        self.path, self.notes = path, table.notes
        lines = zip(table.lines, table.columns["1"], strict=True)
        rows = [(number, _cells(line)) for number, line in lines if not line.startswith("#")]
        self._rows = [(number, cells) for number, cells in rows if cells]
        super().__init__((cells[0], cells[1]) for _, cells in self._rows if len(cells) > 1)

    def pairs(self, a: Activations, b: Activations) -> dict[str, str | None]:
        """The rows below the title and the header, which name nothing of A or B."""

        def has_names(cells: list[str]) -> bool:
            return bool(a.named(cells[0]) or (len(cells) == 2 and b.named(cells[1])))

        top = next((i for i, (_, cells) in enumerate(self._rows) if has_names(cells)), 0)
        above = [cells for _, cells in self._rows[:top]]
        if above:
            note = f"Taken as the header of {self.path}: {listing(map(' '.join, above))}."
            self.notes = list(dict.fromkeys([*self.notes, note]))
        found: dict[str, str | None] = {}
        for number, cells in self._rows[top:]:
            if cells in above:
                continue
            where = f"line {number} of the map {self.path}"
            if len(cells) > 2 and above and len(cells) <= len(above[-1]):
                cells = cells[:2]
                note = f"Columns of {self.path} that were ignored: {listing(above[-1][2:])}."
                self.notes = list(dict.fromkeys([*self.notes, note]))
            if len(cells) != 2 or not cells[0]:
                raise InputError(f"{where} is not two names. {_FORM}")
            if found.setdefault(cells[0], cells[1]) != cells[1]:
                raise InputError(f"{where} gives {cells[0]!r} a second name of B. Keep one.")
        return found


def _cells(line: str) -> list[str]:
    """The names on a line. A name can hold a delimiter, so one that gives two names wins."""
    if not line.strip(" \t,;|"):
        return []
    # With a space beside it, a semicolon or a bar is no part of a name.
    order = "\t,;| " if re.search(r" [;|]|[;|] ", line) else "\t, ;|"
    splits = [tables.split_line(line, delimiter) for delimiter in order]
    return (
        next((cells for cells in splits if len(cells) == 2), None) or max(splits, key=len) or [line]
    )


def _from_file(path: Path) -> Any:
    if os.path.isfile(path) and not os.path.getsize(path):
        return {}
    table = tables.read_lines(path)
    text = "\n".join(table.columns["1"])
    if path.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        return _MapTable(path, table)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise InputError(f"cannot read the map {path}: {cause}. {_FORM}") from cause


def notes_on(names: NameMap) -> list[str]:
    """What was assumed in reading a map. It is complete only after `resolve`."""
    return names.notes if isinstance(names, _MapTable) else []


def resolve(names: NameMap, a: Activations, b: Activations) -> list[tuple[str, str]]:
    """The prescribed pairs of tensors, A's first. A name mapped to None is added to `ignored`."""
    found: list[tuple[str, str]] = []
    for key, value in (names.pairs(a, b) if isinstance(names, _MapTable) else names).items():
        if value is None:
            sides = [side for side in (a, b) if side.named(key)][:1] or [a]
            sides[0].ignored.update(map(sides[0].group.__getitem__, _tensors(sides[0], key, "A")))
        else:
            found += _paired(a, b, key, value)
    return found


def _paired(a: Activations, b: Activations, key: str, value: str) -> Iterator[tuple[str, str]]:
    in_a, in_b = _tensors(a, key, "A"), _tensors(b, value, "B")
    if len(in_a) != len(in_b):
        raise InputError(
            f"the map pairs {key!r}, which stands for {len(in_a)} tensors, with {value!r}, which "
            f"stands for {len(in_b)}. Name single tensors."
        )
    return zip(in_a, in_b, strict=True)


def _tensors(side: Activations, name: str, letter: str) -> list[str]:
    if found := side.named(name):
        return found
    known = [*side.values, *(producer.layer for producer in side.producers.values())]
    raise NotFoundError(
        f"the map names {name!r}, and {letter} ({side.name}) has no such floating-point tensor, "
        f"node or layer. {nearest(name, known)} {_FORM}"
    )
