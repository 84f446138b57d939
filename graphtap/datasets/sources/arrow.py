"""Parquet and Arrow, from files and from memory, as columns whose rows are read when asked for."""

from __future__ import annotations

import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.files import head
from graphtap.support.forks import ForkSafeLock

SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".ipc")
# A column is kept in pieces of about this size, so that one row costs little to reach.
_PIECE_BYTES, _PARQUET_ROWS = 2**18, 128


def _pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as cause:
        raise InputError(
            'Parquet and Arrow need pyarrow: `pip install "graphtap[tables]"`.'
        ) from cause
    return pyarrow


class ArrowColumn(Sequence[Any]):
    """A column's cells as Python objects, or NumPy arrays for lists of floats.

    Parquet can be read only in large groups of rows, and training wants them in any order. So a
    column that is indexed is first streamed into a temporary file, in small pieces.
    """

    def __init__(self, chunks: Callable[[], Iterator[Any]], count: int) -> None:
        self._chunks, self._count = chunks, count
        self._lock, self._last = ForkSafeLock(), (-1, list[Any]())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (cell for piece in self._pieces() for cell in _cells(piece))

    def __getitem__(self, row: Any) -> Any:
        with self._lock:
            file, offsets, starts, schema = self._copy
            place = int(np.searchsorted(starts, row, "right")) - 1
            if self._last[0] != place:
                file.seek(offsets[place])
                content = file.read(offsets[place + 1] - offsets[place])
                batch = _pyarrow().ipc.read_record_batch(_pyarrow().py_buffer(content), schema)
                self._last = place, batch.column(0)
            return _cells(self._last[1][row - starts[place] :][:1])[0]

    def _pieces(self) -> Iterator[Any]:
        for chunk in self._chunks():
            chunk = chunk.dictionary_decode() if hasattr(chunk, "dictionary_decode") else chunk
            step = max(len(chunk) * _PIECE_BYTES // max(chunk.nbytes, 1), 1)
            yield from (chunk[start : start + step] for start in range(0, len(chunk), step))

    @functools.cached_property
    def _copy(self) -> tuple[Any, list[int], list[int], Any]:
        """The temporary file, each piece's first byte and first row, and their schema."""
        # It lives as long as the column does.
        file, offsets, starts = tempfile.TemporaryFile(), [0], [0]  # noqa: SIM115
        schema = None
        for piece in self._pieces():
            batch = _pyarrow().record_batch([piece], ["column"])
            schema = schema or batch.schema
            offsets.append(offsets[-1] + file.write(batch.cast(schema).serialize()))
            starts.append(starts[-1] + len(piece))
        return file, offsets, starts, schema


def _cells(piece: Any) -> list[Any]:
    arrow = _pyarrow()
    if hasattr(piece, "to_numpy_ndarray"):
        return list(piece.to_numpy_ndarray())
    piece = getattr(piece, "storage", piece)
    values, shape = piece, [len(piece)]
    while hasattr(values.type, "value_type") and not values.null_count:
        lengths = np.unique(values.value_lengths())
        if len(lengths) != 1:
            break
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    numeric = arrow.types.is_floating(values.type) or arrow.types.is_integer(values.type)
    if numeric and not values.null_count:
        return list(values.to_numpy().reshape(shape))
    return list(piece.to_pylist())


def files_in(folder: Path) -> list[Path]:
    """The parts of a table that is kept as a folder, as Spark and `save_to_disk` write it."""
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "_", "cache-")))
    return sorted(path for path in visible if path.suffix.lower() in SUFFIXES)


def from_files(paths: Sequence[Path]) -> tuple[dict[str, ArrowColumn], dict[str, list[str]]]:
    """The columns of a table in one file or several, and the class names of those that have any."""
    schemas, counts = zip(*map(_outline, paths), strict=True)
    if odd := [p for p, s in zip(paths, schemas, strict=True) if s.names != schemas[0].names]:
        raise InputError(f"{odd[0]} has other columns than {paths[0]}. Give one of them.")
    splits = {p.name.partition("-")[0] for p in paths} & {"train", "test", "validation"}
    if len(splits) > 1:
        raise InputError(
            f"{paths[0].parent} holds the splits {listing(sorted(splits))}. Give one file."
        )

    def chunks(name: str) -> Iterator[Any]:
        return (batch.column(name) for path in paths for batch in _batches(path, [name]))

    names = _column_names(schemas[0])
    columns = {name: ArrowColumn(functools.partial(chunks, name), sum(counts)) for name in names}
    return columns, _class_names(schemas[0])


def from_table(table: Any) -> tuple[dict[str, ArrowColumn], dict[str, list[str]]]:
    """The same for a table in memory, of any library that can hand it to Arrow."""
    table = _pyarrow().table(table)
    columns = {n: ArrowColumn(table[n].iterchunks, len(table)) for n in _column_names(table.schema)}
    return columns, _class_names(table.schema)


def _column_names(schema: Any) -> list[str]:
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"the table has two columns called {twice[0]!r}. Rename one.")
    return names


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names that Hugging Face's `ClassLabel` gives a column's numbers."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        inner = {n: f[0] if isinstance(f, list) else f.get("feature", f) for n, f in features}
        return {name: list(map(str, f["names"])) for name, f in inner.items() if "names" in f}
    return {}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A reader of Parquet, or of either of Arrow's formats."""
    arrow, start = _pyarrow(), head(path, InputError)
    try:
        with arrow.OSFile(str(path)) as file:
            if start.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
                yield arrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            else:
                is_file = start.startswith(b"ARROW1")
                yield arrow.ipc.open_file(file) if is_file else arrow.ipc.open_stream(file)
    except (arrow.ArrowException, OSError) as cause:
        raise InputError(f"{path} cannot be read as Parquet or Arrow: {cause}") from cause


def _batches(path: Path, columns: list[str]) -> Iterator[Any]:
    with _opened(path) as reader:
        if hasattr(reader, "iter_batches"):
            yield from reader.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False)
        elif hasattr(reader, "get_batch"):
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from reader


def _outline(path: Path) -> tuple[Any, int]:
    with _opened(path) as reader:
        if hasattr(reader, "schema_arrow"):
            return reader.schema_arrow, reader.metadata.num_rows
        return reader.schema, sum(map(len, _batches(path, [])))
