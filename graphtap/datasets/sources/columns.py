"""Tables with typed columns: Parquet, Arrow, DataFrames, dicts and Hugging Face data sets.

One that has texts, paths, images or audio is a listing, as a manifest is. Any other is arrays.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.sources import arrow, folders, listings
from graphtap.datasets.sources.arrays import as_plain
from graphtap.datasets.sources.labels import Labels, from_lists
from graphtap.datasets.sources.listings import IDS, LABELS, PATHS, TEXTS, Listing
from graphtap.datasets.sources.tables import TextTable, column_key
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.plan import IGNORED_LABEL


@dataclass
class TypedTable:
    """Columns by name. `classes` has the names for the numbers of some."""

    columns: Mapping[str, Any]
    classes: Mapping[str, list[str]] = field(default_factory=dict)
    path: Path = Path("the table")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @functools.cached_property
    def firsts(self) -> dict[str, Any]:
        """Each column's first cell that is not missing."""
        return {
            name: next((cell for cell in cells if not _is_missing(cell)), None)
            for name, cells in self.columns.items()
        }

    def as_text_table(self, small: Sequence[str] = ()) -> TextTable:
        """The table as a manifest. The columns with the keys `small` are read into memory."""
        keys = {name: column_key(name) for name in self.columns}
        columns = {
            key: list(map(_plain, self.columns[name])) if key in small else self.columns[name]
            for name, key in keys.items()
        }
        repeated = {key for key in columns if list(keys.values()).count(key) > 1}
        titles, rows = {key: name for name, key in keys.items()}, list(range(len(self)))
        return TextTable(self.path, columns, rows, True, [], repeated, titles, "row")


def _is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float | np.floating) and np.isnan(cell)
    return cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType")


def _plain(cell: Any) -> Any:
    if isinstance(cell, tuple | set):
        return list(cell)
    return None if _is_missing(cell) else cell if isinstance(cell, dict) else as_plain([cell])[0]


def _is_media(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return "bytes" in cell or {"array", "sampling_rate"} <= cell.keys()
    return isinstance(cell, bytes) or hasattr(cell, "getbands")


def is_table_path(path: Path) -> bool:
    if os.path.isdir(path):
        return bool(arrow.files_in(path)) and not folders.has_samples(path)
    return path.suffix.lower() in arrow.SUFFIXES


def from_path(path: Path) -> TypedTable:
    return TypedTable(*arrow.from_files(arrow.files_in(path) if path.is_dir() else [path]), path)


def from_object(source: Any) -> TypedTable | None:
    """The columns of a table in memory. None for anything else, such as a dict of arrays."""
    if isinstance(source, Mapping):
        if source and all(hasattr(part, "features") for part in source.values()):
            raise InputError(f"this holds the splits {listing(source)}. Give one of them.")
        return _from_dict(source)
    if hasattr(source, "features") and hasattr(source, "with_format"):
        if not hasattr(source, "__len__"):
            # It is streamed, and is read as any other iterable of batches.
            return None
        columns, _ = arrow.from_table(source.with_format("arrow")[:])
        inner = {name: getattr(f, "feature", f) for name, f in source.features.items()}
        return TypedTable(columns, {n: f.names for n, f in inner.items() if hasattr(f, "names")})
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        if source.columns.has_duplicates:
            raise InputError("the table has two columns of one name. Rename one.")
        return TypedTable({str(name): cells.to_numpy() for name, cells in source.items()})
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        return TypedTable(*arrow.from_table(source))
    if isinstance(source, list | tuple) and _are_records(source):
        names = dict.fromkeys(name for record in source for name in record)
        return TypedTable({str(name): [record.get(name) for record in source] for name in names})
    return None


def _from_dict(source: Mapping[Any, Any]) -> TypedTable | None:
    def is_column(cells: Any) -> bool:
        return isinstance(cells, list | tuple) or bool(getattr(cells, "shape", ()))

    if not all(isinstance(name, str) and is_column(cells) for name, cells in source.items()):
        return None
    table = TypedTable({n: c.to_numpy() if hasattr(c, "iloc") else c for n, c in source.items()})
    named = (*LABELS, "targets", *IDS, "paths", "path")
    others = [cell for name, cell in table.firsts.items() if column_key(name) not in named]
    cells = others or list(table.firsts.values())
    if not any(isinstance(cell, str | os.PathLike) or _is_media(cell) for cell in cells):
        return None
    if len({len(cells) for cells in source.values()}) > 1:
        counts = listing(f"{name!r} has {len(cells)}" for name, cells in source.items())
        raise InputError(f"the columns differ in their number of samples: {counts}.")
    return table


def _are_records(items: Sequence[Any]) -> bool:
    """Whether each dict is one sample. One that holds only arrays or lists is a batch."""
    if not items or not all(isinstance(item, Mapping) for item in items):
        return False
    return all(map(np.isscalar, items[0].values())) or any(
        isinstance(cell, str | os.PathLike)
        or _is_media(cell)
        or (column_key(str(name)) in LABELS and np.isscalar(cell))
        for name, cell in items[0].items()
    )


def contents(
    table: TypedTable, labels: str | None, ids: str | None, text: Sequence[str]
) -> Listing:
    """The samples of a table, of the kind `arrays` if it has no others.

    `labels`, `ids` and `text` name columns.
    """
    if not len(table):
        raise InputError(f"{table.path} has no rows.")
    keys = {name: column_key(name) for name in table.columns}
    wanted = [column_key(name) for name in (labels, ids) if name]
    manifest = table.as_text_table([*wanted, *([] if labels else LABELS), *IDS])
    labels = labels or manifest.find(LABELS)
    free = [n for n, key in keys.items() if key not in (*wanted, labels, *IDS)]
    media = [name for name in free if _is_media(table.firsts[name])]
    words = [name for name in free if isinstance(table.firsts[name], str | os.PathLike)]
    has_arrays = any(np.ndim(table.firsts[name]) for name in free if name not in media)
    known = any(keys[name] in TEXTS or (keys[name] in PATHS and not has_arrays) for name in words)
    if media and not text:
        column = min(media, key=lambda name: keys[name] not in PATHS)
        found = Listing("encoded", _Encoded(table.columns[column], table.path.parent))
        found.notes += listings.ignored_notes(manifest, [column, labels, ids, *IDS])
    elif text or known or (words and words == free):
        found = listings.from_table(manifest, labels, ids, text, words)
    else:
        found = Listing("arrays", [])
    if labels is not None:
        names = table.classes.get(manifest.titles.get(column_key(labels), ""))
        found.labels = _labels(manifest, labels, names)
    if ids := ids or (manifest.find(IDS) if found.kind != "files" else None):
        found.ids = listings.ids_in(manifest, ids)
    found.columns = {name: _as_array(table, name) for name in free if name not in media}
    return found


def _labels(manifest: TextTable, column: str, names: list[str] | None) -> Labels:
    cells = manifest.column(column)
    if any(isinstance(cell, dict) for cell in cells):
        raise InputError(f"{manifest.path} has objects under {column!r}, which are no labels.")
    if names is None:
        return listings.labels_in(manifest, column)
    if any(isinstance(cell, list) for cell in cells):
        if any(len(set(cell)) < len(cell) for cell in cells):
            raise InputError(f"{column!r} has a class for each word, which no tokenizer follows.")
        values = from_lists(cells).values
        hot = np.pad(values, ((0, 0), (0, len(names) - values.shape[1])))
        return Labels(hot, tuple(names), multi=True)
    # Hugging Face marks a missing label with -1.
    numbers = [IGNORED_LABEL if cell is None or cell < 0 else cell for cell in cells]
    return Labels(np.array(numbers, np.int64), tuple(names))


class _Encoded(Sequence[Any]):
    """Images or audio: each as an object, as a file's content, or as a path."""

    def __init__(self, cells: Any, folder: Path) -> None:
        self._cells, self._find = cells, folders.Finder(folder)

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Any]:
        return map(self._content, self._cells)

    def __getitem__(self, row: Any) -> Any:
        return self._content(self._cells[row])

    def _content(self, cell: Any) -> Any:
        if not isinstance(cell, Mapping) or "array" in cell:
            return cell
        path = cell.get("path")
        return cell["bytes"] or (os.path.abspath(self._find(path)) if path else None)


def _as_array(table: TypedTable, name: str) -> Any:
    cells, first = table.columns[name], table.firsts[name]
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiub":
        return cells
    if isinstance(first, int | float | np.number) and isinstance(cells, list):
        return np.array([np.nan if cell is None else cell for cell in cells])
    return _Rows(table, name)


class _Rows:
    """A column as an array that is read a few rows at a time. Tokens are padded with zeros."""

    def __init__(self, table: TypedTable, name: str) -> None:
        self._table, self._name, self._cells = table, name, table.columns[name]
        first = np.asarray(table.firsts[name])
        self.dtype = np.dtype(object) if first.dtype.kind in "OUS" else first.dtype
        if not isinstance(self._cells, arrow.ArrowColumn) and self.dtype.kind in "iub":
            # A list of Python's numbers may start with a whole one.
            whole = not any(np.asarray(cell).dtype.kind == "f" for cell in self._cells)
            self.dtype = self.dtype if whole else np.dtype(float)
        self._first, self._pads = first, first.ndim == 1 and "attention_mask" in table.columns

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        inner = (max(map(len, self._cells)),) if self._pads else self._first.shape
        return (len(self._cells), *inner)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Array:
        rows = range(len(self._cells))[index] if isinstance(index, slice) else index
        found = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        for place, row in enumerate(rows):
            cell = self._cells[int(row)]
            if _is_missing(cell) and self.dtype.kind == "f" and found.ndim == 1:
                cell = np.nan
            elif _is_missing(cell) or not (self._pads or np.shape(cell) == self.shape[1:]):
                has = "nothing" if _is_missing(cell) else f"shape {list(np.shape(cell))}"
                raise InputError(
                    f"{self._table.path}, row {row} has {has} under {self._name!r}, and the first "
                    f"has shape {list(self.shape[1:])}. Mend or remove the row."
                )
            found[(place, slice(len(cell))) if self._pads else place] = cell
        return found
