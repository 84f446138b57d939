"""Tables of labels that are kept apart from their samples, and matched to them by id or path."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from graphtap.datasets.sources import columns, folders, listings, tables
from graphtap.datasets.sources.labels import Labels
from graphtap.datasets.sources.listings import IDS, LABELS, MASKS, PATHS, TEXTS
from graphtap.datasets.sources.tables import TextTable
from graphtap.errors import InputError, listing


@dataclass
class SampleNames:
    """The names by which a table can refer to samples. Each has an entry for every sample."""

    # None for an iterable.
    count: int | None
    ids: Sequence[Any] | None = None
    files: Sequence[str] | None = None
    texts: Sequence[str] | None = None


class RowFinder:
    """Finds the row of a table for a sample's id or path."""

    def __init__(self, table: TextTable, key: str) -> None:
        self._table, self._cells = table, table.columns[key]
        self._exact = self._index([str(cell).strip()] for cell in self._cells)

    @staticmethod
    def _index(spellings: Iterator[Sequence[Any]]) -> dict[Any, list[int]]:
        rows: dict[Any, list[int]] = {}
        for row, own in enumerate(spellings):
            for spelling in own:
                rows.setdefault(spelling, []).append(row)
        return rows

    @functools.cached_property
    def _by_path(self) -> dict[Any, list[int]]:
        return self._index([_parts(cell)] for cell in self._cells)

    @functools.cached_property
    def _by_number(self) -> dict[Any, list[int]]:
        return self._index([_number(cell)] for cell in self._cells)

    @functools.cached_property
    def _by_end(self) -> dict[Any, list[int]]:
        return self._index(list(dict.fromkeys(_ends(cell))) for cell in self._cells)

    def __call__(self, name: Any, is_file: bool = False) -> int:
        """The row that spells the name exactly, or else has the longest end of its path.

        The suffix may be left out, and a spreadsheet may have made 7 or 7.0 of 007.
        """
        rows = None if is_file else self._exact.get(str(name).strip())
        if not rows:
            ends = _ends(os.path.abspath(name) if is_file else name)
            rows = next((self._by_path[end] for end in ends if end in self._by_path), None)
        if not rows and (number := _number(Path(name).stem if is_file else name)) is not None:
            rows = self._by_number.get(number)
        if not rows and not is_file:
            rows = self._by_end.get(_parts(name))
        if not rows:
            raise InputError(f"{self._table.path} has no row for {name}.")
        if len(rows) > 1:
            cell = self._cells[rows[1]]
            raise InputError(f"{self._table.where(rows[1])} names {cell!r} a second time.")
        return rows[0]


def _parts(path: Any) -> tuple[str, ...]:
    return PurePosixPath(folders.folded(str(path).strip()).replace("\\", "/")).parts


def _ends(path: Any) -> Iterator[tuple[str, ...]]:
    """The ends of a path from the longest, each also without the suffix of an image."""
    text = str(path).strip()
    whole = _parts(text)
    bare = _parts(os.path.splitext(text)[0]) if folders.is_sample_file(text) else whole
    return (parts[start:] for start in range(len(whole)) for parts in (whole, bare))


def _number(cell: Any) -> int | None:
    match = re.fullmatch(r"'?([0-9]{1,18})([.,]0+)?", str(cell).strip())
    return None if match is None else int(match[1])


def read_labels(path: Path, samples: SampleNames) -> Labels:
    """Labels from a table. If it names the samples, it may be in any order."""
    known = {*PATHS, *LABELS, *MASKS, *IDS}
    is_typed = columns.is_table_path(path)
    table = (
        columns.from_path(path).as_text_table([*known])
        if is_typed
        else tables.read_table(path, known)
    )
    keys = list(table.columns)
    unnamed = [key for key in keys if key not in (*PATHS, *IDS)]
    # A lone column of paths lists masks, but ids are never labels.
    unnamed = unnamed or [key for key in keys if key not in IDS]
    name = table.find(listings.label_keys(table)) or (
        unnamed[-1] if unnamed and len(keys) <= 2 else None
    )
    if name is None:
        raise InputError(f"{path} needs a column called `label`. It has: {listing(keys)}.")
    key, rows = matching_rows(table, name, samples)
    if rows is not None:
        cells, lines = ([own[row] for row in rows] for own in (table.columns[name], table.lines))
        labels = listings.labels_in(replace(table, columns={name: cells}, lines=lines), name)
    else:
        labels = listings.labels_in(table, name)
        if key is not None and samples.count is None:
            labels.row_of = RowFinder(table, key)
    labels.notes += [*table.notes, *listings.ignored_notes(table, [name, key])]
    return labels


def matching_rows(
    table: TextTable, labels: str, samples: SampleNames
) -> tuple[str | None, list[int] | None]:
    """The column that names the samples, and each sample's row if that can be told yet."""
    others = [key for key in table.columns if key != labels]
    paths, ids = (table.find([key for key in keys if key in others]) for keys in (PATHS, IDS))
    paths = paths or next((k for k in others if listings.are_files(table.columns[k])), None)
    own_ids, files = (samples.ids, False), (samples.files, True)
    pairs = [(paths, *files), (ids, *own_ids), (ids, *files), (paths, *own_ids)]
    failures = []
    for key, names, are_files in pairs:
        if key is not None and names is not None:
            try:
                return key, _rows(table, key, names, are_files)
            except InputError as error:
                failures.append(error)
    if failures:
        raise failures[0]
    # These columns name the samples only if they have a row for every one.
    guesses = [(key, samples.ids, False) for key in others]
    guesses += [(key, samples.files, True) for key in others]
    guesses += [(key, samples.texts, False) for key in others if key in TEXTS]
    guesses += [(ids, range(samples.count), False)] if ids and samples.count else []
    for key, names, are_files in guesses:
        with contextlib.suppress(InputError):
            if names is not None:
                return key, _rows(table, key, names, are_files)
    if (key := ids or paths) and samples.count is not None:
        table.notes.append(
            f"Warning: the samples have no ids to match with {table.titles.get(key, key)!r} in "
            f"{table.path}, so its labels were taken in order. `ids=` gives them ids."
        )
    return key, None


def _rows(table: TextTable, key: str, names: Sequence[Any], are_files: bool) -> list[int]:
    find = RowFinder(table, key)
    rows = [find(name, are_files) for name in names]
    first: dict[int, Any] = {}
    for row, name in zip(rows, names, strict=True):
        if first.setdefault(row, name) != name:
            table.notes.append(f"Warning: {first[row]} and {name} share a row of {table.path}.")
            break
    return rows


def masks_in(folder: Path, names: Sequence[Any], are_files: bool) -> Labels:
    """The mask of each sample: the one in `folder` with its name, but for the suffix."""
    masks, _ = folders.list_folder(folder)
    stems = [os.path.splitext(mask)[0] for mask in masks]
    table = TextTable(folder, {"": stems}, list(range(1, len(masks) + 1)))
    rows = _rows(table, "", names, are_files)
    return Labels([str(folder / masks[row]) for row in rows], notes=table.notes)


def read_ids(path: Path) -> tuple[list[Any], list[str]]:
    """The ids in a table, or on the lines of a text file, and notes on reading them."""
    if path.suffix.lower() == ".txt" and not listings.has_header(path, (*IDS, *PATHS)):
        table = tables.read_lines(path)
    else:
        table = tables.read_table(path, {*IDS, *PATHS})
    keys = list(table.columns)
    if (key := table.find((*IDS, *PATHS)) or (keys[0] if len(keys) == 1 else None)) is None:
        raise InputError(f"{path} needs a column called `id`. It has: {listing(keys)}.")
    return listings.ids_in(table, key), [*table.notes, *listings.ignored_notes(table, [key])]
