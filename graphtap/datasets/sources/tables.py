"""CSV, TSV and JSON Lines files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from graphtap.datasets.sources.folders import is_sample_file
from graphtap.errors import InputError, listing, nearest
from graphtap.formats.text_file import read_text

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".txt")
_DELIMITERS = ",;\t|"
# How far down a header may be.
_TITLE_LINES = 30
# The line that a row starts on, and its cells.
_Row: TypeAlias = tuple[int, list[str]]


def column_key(name: str) -> str:
    """A column's name without case and punctuation: `File Name` and `file_name` are one column."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass
class TextTable:
    """A table as columns by `column_key`. Without a header, they are called 1, 2 and so on."""

    path: Path
    columns: dict[str, list[Any]]
    # The line that each row starts on.
    lines: list[int]
    named: bool = True
    notes: list[str] = field(default_factory=list)
    repeated: Collection[str] = ()
    # Each column's name as the file spells it.
    titles: dict[str, str] = field(default_factory=dict)
    # What `lines` counts.
    unit: str = "line"

    def find(self, keys: Collection[str]) -> str | None:
        key = next((key for key in keys if key in self.columns), None)
        if key in self.repeated:
            raise InputError(f"{self.path} has two columns called {key!r}. Rename one.")
        return key

    def column(self, name: str) -> list[Any]:
        if (key := self.find([column_key(name)])) is None:
            raise InputError(f"{self.path} has no column {name!r}. {nearest(name, self.columns)}")
        return self.columns[key]

    def unused(self, used: Collection[str | None]) -> list[str]:
        """The names of the columns that hold something, apart from those in `used`."""
        keys = {column_key(name) for name in used if name}
        return [
            self.titles.get(key, key)
            for key, cells in self.columns.items()
            if key not in keys and any(cell is not None and not _is_blank(cell) for cell in cells)
        ]

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"


def _is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell


def read_table(path: Path, known: Collection[str]) -> TextTable:
    """Read a table, whose header is the first line with one of the `known` column keys."""
    text, notes = _table_text(path)
    start = text.lstrip()[:1]
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        table = _records(path, _json_array(path, text) if start == "[" else _json_lines(path, text))
    else:
        table = _delimited(path, text, known)
    if not table.lines:
        raise InputError(f"{path} has no rows.")
    table.notes += notes
    return table


def read_lines(path: Path) -> TextTable:
    """Read a file as one column, with a row for each line that is not blank."""
    text, notes = _table_text(path)
    rows = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    return TextTable(path, {"1": list(rows.values())}, list(rows), False, notes)


def _table_text(path: Path) -> tuple[str, list[str]]:
    text, notes = read_text(path)
    # DOS programs end a file with Ctrl-Z, and a crash can leave NULs.
    text = text.rstrip("\x1a\0")
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        # It was copied from a page of Markdown, with its fence.
        text = text[text.index("\n") : text.rindex("```")]
    return text, notes


def _json_lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder, end, line = json.JSONDecoder(), 0, 1
    filler = re.compile(r"[\s\ufeff]*")
    while (match := filler.match(text, end)) and (start := match.end()) < len(text):
        line += text.count("\n", end, start)
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{path}, line {line} is not JSON: {cause}") from cause
        yield line, record
        line += text.count("\n", start, end)


def _json_array(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for line, records in _json_lines(path, text):
        listed = records if isinstance(records, list) else [records]
        yield from ((line, record) for record in listed)


def _records(path: Path, records: Iterator[tuple[int, Any]]) -> TextTable:
    table = TextTable(path, {}, [])
    for line, record in records:
        record = {"text": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise InputError(f'{path}, line {line} is not an object, such as {{"path": "a.jpg"}}.')
        cells = {column_key(name): value for name, value in record.items()}
        for name in record:
            if (key := column_key(name)) not in table.columns:
                table.titles[key] = name
                table.columns[key] = [None] * len(table.lines)
        for key, column in table.columns.items():
            column.append(cells.get(key))
        table.lines.append(line)
    return table


def _rows(text: str, delimiter: str, quotes: bool = True) -> Iterator[_Row]:
    """The rows that are not blank, each with its line. Bad quoting is a `csv.Error`."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as cause:
        raise csv.Error(f"line {line}: {cause}") from cause


def _header(text: str, usual: str, known: Collection[str]) -> tuple[str, int, list[str]] | None:
    """The delimiter, the header's line and its cells. A title may hold a known word too."""
    lines = list(itertools.islice(io.StringIO(text), _TITLE_LINES))
    best, best_keys, found = (0, False), list[str](), None
    for (line, content), delimiter in itertools.product(enumerate(lines, 1), usual + _DELIMITERS):
        cells = next(csv.reader([content[:10_000].strip("\n")], delimiter=delimiter), [])
        keys = [column_key(cell) for cell in cells]
        count = len(set(keys).intersection(known))
        # A sample's label can be a known word, such as `Y`.
        if count and not any(is_sample_file(cell.strip()) for cell in cells):
            score = (count, any(keys[1:]))
            below_title = count > 1 and found and line > found[1] and keys != best_keys
            if score > best or (score == best and below_title):
                best, best_keys, found = score, keys, (delimiter, line, cells)
        # Below the header of a single column, a text such as "image, text" is no better one.
        if found and line > found[1] + 2:
            break
    return found


def _delimited(path: Path, text: str, known: Collection[str]) -> TextTable:
    usual = "," if path.suffix.lower() == ".csv" else "\t"
    if header := _header(text, usual, known):
        delimiter, top, titles = header
    else:
        lines = [line for line in text[:20_000].split("\n")[:-1] if line.strip()] or [text]
        steady = (d for d in usual + _DELIMITERS if all(d in line for line in lines))
        delimiter, top, titles = next(steady, usual), 0, []
    body = "\n" * top + "".join(text.split("\n", top)[top:])
    keys = [column_key(title) for title in titles]
    rows, notes = _unquoted_rows(path, body, delimiter, len(keys))
    keys = keys or [str(n + 1) for n in range(max((len(row) for _, row in rows), default=0))]
    rows = [(line, row) for line, row in rows if len(keys) < 2 or not _repeats(row, keys)]
    for line, row in rows:
        if any(cell.strip() for cell in row[len(keys) :]):
            raise InputError(
                f"{path}, line {line} has {len(row)} cells, and the header has {len(keys)}: "
                f"{listing(keys)}. Put quotation marks around a cell that holds {delimiter!r}."
            )
    columns = {
        key: [row[i] if i < len(row) else "" for _, row in rows]
        for i, key in enumerate(keys)
        if key
    }
    repeated = {key for key in keys if keys.count(key) > 1}
    spelled = {column_key(title): title.strip() for title in titles}
    return TextTable(path, columns, [n for n, _ in rows], bool(header), notes, repeated, spelled)


def _unquoted_rows(
    path: Path, text: str, delimiter: str, width: int
) -> tuple[list[_Row], list[str]]:
    """The rows of a table of `width` columns, and a note if its quotation marks were unclear.

    Many TSV files have no quoting. Their quotation marks never close, or close by chance in a
    later row.
    """
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as cause:
        if delimiter != "\t":
            raise InputError(f"{path}, {cause}. Check its quotation marks.") from cause
        return list(_rows(text, delimiter, quotes=False)), []
    if '"' not in text or (line := _merged_row(text, rows, delimiter, width)) is None:
        return rows, []
    if delimiter != "\t":
        return rows, [f"Warning: {path}, line {line} opens a quotation that takes in other cells."]
    note = f"The quotation marks in {path} were read as text, so line {line} is a row of its own."
    return list(_rows(text, delimiter, quotes=False)), [note]


def _merged_row(text: str, rows: list[_Row], delimiter: str, width: int) -> int | None:
    """The line of the first quotation that seems to join rows or cells by chance."""
    lines = text.split("\n")
    width = width or max((len(row) for _, row in rows), default=0)
    numeric = [
        column
        for column in range(width)
        if all(_is_number(row[column]) for _, row in rows if column < len(row))
    ]
    for line, row in rows:
        count = 1 + sum(cell.count("\n") for cell in row)
        # Only a program that quotes its cells doubles the quotation marks inside them.
        if (count == 1 and len(row) >= width) or (count > 1 and any('"' in cell for cell in row)):
            continue
        own = [raw.split(delimiter) for raw in lines[line - 1 : line - 1 + count] if raw.strip()]
        whole = [cells for cells in own if len(cells) == width]
        fits = all(_is_number(cells[column].strip('"')) for cells in whole for column in numeric)
        if len(whole) >= min(count, 2) and fits:
            return line
    return None


def _is_number(cell: str) -> bool:
    """Whether a cell could be in a column of numbers, where some may be missing."""
    return re.fullmatch(r"[-+0-9.,eE\s]*|NA|N/A|nan|NaN", cell) is not None


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line, without empty ones at its end. With bad quoting it has none."""
    try:
        cells = [cell.strip() for _, row in _rows(line.strip(), delimiter) for cell in row]
    except csv.Error:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _repeats(row: list[str], keys: list[str]) -> bool:
    """Whether a row repeats the header, as in files that were joined end to end."""
    return len(row) == len(keys) and all(
        len(cell) < 100 and column_key(cell) == key for cell, key in zip(row, keys, strict=True)
    )
