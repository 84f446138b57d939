"""Lists of files or texts, with their labels: from a folder, a manifest or a Python list."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphtap.datasets.sources import folders, tables
from graphtap.datasets.sources.labels import Labels, from_cells, from_names
from graphtap.datasets.sources.tables import TextTable
from graphtap.errors import InputError, listing
from graphtap.inputs.audio import is_audio_file

PATHS = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "image", "img"),
    *("imagefile", "imagename", "paths", "files", "images", "audio", "audiopath", "wav"),
)
TEXTS = ("text", "sentence", "texts", "content", "document", "review", "prompt", "caption")
PAIRS = (
    *(("text1", "text2"), ("texta", "textb"), ("sentence1", "sentence2")),
    *(("sentencea", "sentenceb"), ("question1", "question2"), ("premise", "hypothesis")),
)
LABELS = ("label", "labels", "class", "classid", "classname", "target", "category", "y")
MASKS = ("mask", "maskpath", "maskfile", "masks", "segmentation", "annotation")
IDS = ("id", "ids", "imageid", "sampleid", "uid")
_TOTALS = ("total", "totals", "grandtotal", "sum")


@dataclass
class Listing:
    """Samples that are listed one by one: files, texts or images."""

    # `files`, `texts`, `images`, or `encoded` for images and audio in a table's cells.
    kind: str
    items: Sequence[Any]
    labels: Labels = field(default_factory=Labels)
    ids: Sequence[Any] | None = None
    notes: list[str] = field(default_factory=list)
    # A manifest's ids. A table of labels may use them, even where paths are the samples' ids.
    table_ids: Sequence[Any] | None = None
    # A typed table's columns as arrays, for a model that has inputs of their names.
    columns: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.items)


def from_folder(folder: Path) -> Listing:
    names, others = folders.list_folder(folder)
    found = Listing("files", [str(folder / name) for name in names])
    classes = [name.partition(os.sep)[0] if os.sep in name else "" for name in names]
    if any(classes):
        found.labels = from_names(classes)
    if others:
        kind = "audio" if is_audio_file(names[0]) else "images"
        found.notes.append(f"Not {kind}, so left out of {folder}: {listing(others, 3)}.")
    return found


def from_list(items: Sequence[Any]) -> Listing:
    if all(hasattr(item, "getbands") for item in items):
        return Listing("images", list(items))
    if are_files(items):
        return Listing("files", [os.fspath(item) for item in items])
    return Listing("texts", [str(item) for item in items])


def are_files(cells: Sequence[Any]) -> bool:
    """Whether most cells name files. One broken name must not turn all the rest into text."""
    files = sum(
        isinstance(cell, os.PathLike) or folders.is_sample_file(str(cell).strip()) for cell in cells
    )
    return files * 2 > len(cells)


def from_manifest(
    path: Path, labels: str | None, ids: str | None, text: Sequence[str] = ()
) -> Listing:
    """The samples that a file lists. `labels`, `ids` and `text` name columns."""
    texts = {*TEXTS, *itertools.chain(*PAIRS), *map(tables.column_key, text)}
    if path.suffix.lower() == ".txt" and not has_header(path, (*PATHS, *texts)):
        table = tables.read_lines(path)
        if not table.lines:
            raise InputError(f"{path} has no rows.")
    else:
        extra = [tables.column_key(name) for name in (labels, ids) if name]
        table = tables.read_table(path, {*PATHS, *texts, *LABELS, *MASKS, *extra})
    return from_table(table, labels, ids, text)


def from_table(
    table: TextTable,
    labels: str | None,
    ids: str | None,
    text: Sequence[str],
    words: Sequence[str] = (),
) -> Listing:
    """The samples that a table lists. `words` are its columns of strings, if it has types."""
    path = table.path
    if not text and not table.find((*TEXTS, *PATHS)):
        text = next((pair for pair in PAIRS if set(pair) <= table.columns.keys()), ())
    kind, key = ("texts", tables.column_key(text[0])) if text else _sample_column(table, words)
    find = folders.Finder(path.parent)
    cells = _filled(table, key, blank=kind == "texts")
    items = [find(os.fspath(cell).strip()) for cell in cells] if kind == "files" else cells
    found = Listing(kind, items, notes=table.notes)
    if len(text) == 2:
        found.items = list(zip(cells, _filled(table, text[1], blank=True), strict=True))
        found.notes.append(f"Each sample is the pair of {text[0]!r} and {text[1]!r}.")
    found.notes += _doubtful_rows(table, [key, *text[1:]]) if kind == "texts" else []
    second_of_two = ("2",) if len(table.columns) == 2 else ()
    usual = label_keys(table) if table.named else second_of_two
    if labels := labels or table.find([other for other in usual if other != key]):
        found.labels = labels_in(table, labels)
    if ids := ids or (table.find(IDS) if kind == "texts" else None):
        found.ids = ids_in(table, ids)
    if other := next((name for name in (*IDS, *PATHS) if name in table.columns), None):
        found.table_ids = None if other == key else ids_in(table, other)
    if not labels and table.unused([key, *text, ids, *IDS]):
        found.labels.notes.append("No labels were read. `--labels` names their column.")
    found.notes += ignored_notes(table, [key, *text, labels, ids])
    return found


def _doubtful_rows(table: TextTable, texts: Sequence[str]) -> list[str]:
    """Warnings of rows that are read as samples, and may be a spreadsheet's units or total."""
    rows, notes = list(zip(*map(table.column, texts), strict=True)), []
    pairs = zip(table.lines, rows, strict=True)
    if empty := [line for line, cells in pairs if not all(str(cell).strip() for cell in cells)]:
        notes.append(
            f"Warning: these {table.unit}s of {table.path} have an empty text: {listing(empty)}."
        )
    if rows and len(table.columns) > 1 and tables.column_key(str(rows[-1][0])) in _TOTALS:
        notes.append(f"Warning: {table.where(-1)} looks like a total, and is read as a sample.")
    return notes


def has_header(path: Path, known: Collection[str]) -> bool:
    """Whether a .txt file is a table with tabs, as Excel saves "Unicode text"."""
    first = next(iter(tables.read_lines(path).columns["1"]), "")
    return not set(known).isdisjoint(map(tables.column_key, first.split("\t")))


def _sample_column(table: TextTable, words: Sequence[str]) -> tuple[str, str]:
    """What the samples are, and the column that has them."""
    paths, texts = table.find(PATHS), table.find(TEXTS)
    if paths and (not texts or are_files(table.columns[paths])):
        return "files", paths
    if texts:
        return "texts", texts
    if len(words) == 1:
        key = tables.column_key(words[0])
        return "files" if are_files(table.columns[key]) else "texts", key
    for key, cells in table.columns.items():
        if key not in (*MASKS, *LABELS) and are_files(cells):
            if not table.named and not folders.is_sample_file(cells[0].strip()):
                break
            return "files", key
    if table.path.suffix.lower() == ".txt" and not table.named:
        return "texts", "1"
    names = table.columns if table.named else [cells[0] for cells in table.columns.values()]
    raise InputError(
        f"{table.path} has no column of samples. Its header needs `path` or `text`, and has: "
        f"{listing(f'{name!r:.40}' for name in names)}. `--text-column` (`text=`) names a "
        "column of texts."
    )


def _filled(table: TextTable, key: str, blank: bool = False) -> list[str]:
    cells = table.column(key)
    for row, cell in enumerate(cells):
        if isinstance(cell, os.PathLike):
            continue
        if not isinstance(cell, str) or not (blank or cell.strip()):
            has = (
                "nothing"
                if str(cell) in ("None", "", "nan", "<NA>")
                else f"{cell!r:.40}, which is not text,"
            )
            raise InputError(f"{table.where(row)} has {has} under {key!r}. Mend or remove the row.")
    return cells


def label_keys(table: TextTable) -> tuple[str, ...]:
    """The columns that may hold labels, the likeliest first.

    A column such as `annotation` may hold remarks, and not masks.
    """
    masks = (key for key in MASKS if are_files(table.columns.get(key, ())))
    return (*masks, *LABELS, *MASKS)


def labels_in(table: TextTable, name: str) -> Labels:
    if are_files(table.column(name)):
        find = folders.Finder(table.path.parent)
        return Labels([find(cell.strip()) for cell in _filled(table, name)])
    return from_cells(table.column(name), table.where, typed=True)


def ids_in(table: TextTable, name: str) -> list[Any]:
    return [cell.strip() if isinstance(cell, str) else cell for cell in table.column(name)]


def ignored_notes(table: TextTable, used: Collection[str | None]) -> list[str]:
    unused = table.unused(used)
    return [f"Columns of {table.path} that were ignored: {listing(unused, 20)}."] if unused else []
