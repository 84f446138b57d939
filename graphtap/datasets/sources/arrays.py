"""Arrays with one sample in each row, and which of a model's inputs they are for."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats import array_file, result_file
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs import feeds

LABEL_KEYS = ("labels", "label", "targets", "target")
ID_KEYS = ("ids", "id", "paths", "path")
_BLOCK = 2**22


def from_file(path: Path) -> dict[str, Any]:
    """The arrays of a `.npy`, `.npz` or `.safetensors` file by name. Large ones stay on disk."""
    found, header = array_file.open_arrays(path)
    if header is not None:
        # A saved result may hold encoded values, such as strings and lists.
        return dict(result_file.read(path).values)
    small = path.stat().st_size <= array_file.SMALL
    return {
        name: np.asarray(array) if small and array.nbytes <= array_file.SMALL else array
        for name, array in found.items()
        if not name.startswith(result_file.GRAD)
    }


def lazy(given: Any, what: str) -> Any:
    """`given` as something that gives rows. What is on disk, as with h5py, stays there."""
    on_disk = isinstance(getattr(given, "dtype", None), np.dtype) and not hasattr(given, "iloc")
    return given if on_disk and hasattr(given, "shape") else feeds.as_array(given, what)


def take(array: Any, rows: Array) -> Array:
    """A copy of some rows, so that no callback can change the data set."""
    if len(rows) and (np.diff(rows) == 1).all():
        return np.array(array[int(rows[0]) : int(rows[-1]) + 1])
    # Arrays on disk want their rows in order.
    ordered, back = np.unique(rows, return_inverse=True)
    return np.asarray(array[ordered])[back]


def blocks(array: Any) -> Iterator[Any]:
    """All of an array, a few megabytes at a time."""
    if not array.shape:
        yield np.asarray(array)
        return
    step = max(_BLOCK // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)
    for start in range(0, array.shape[0], step):
        yield np.asarray(array[start : start + step])


@dataclass
class Arrays:
    """Arrays by name, with a sample in each row. An array without a name is called ''."""

    named: dict[str, Any]
    # The names that hold labels or ids. They go to the model only if it asks for them.
    aside: set[str] = field(default_factory=set)
    # Whether these are a table's columns. A model may take some, or all as one input.
    is_table: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Arrays:
        arrays = cls({name: lazy(array, repr(name)) for name, array in given.items()})
        if not any(array.shape for array in arrays.named.values()):
            raise InputError("the data holds no array with a row for each sample.")
        # A vector may be a setting, which only the model can tell.
        lengths = {n: a.shape[0] for n, a in arrays.named.items() if len(a.shape) > 1}
        if len(set(lengths.values())) > 1:
            raise _uneven(lengths)
        return arrays

    def __len__(self) -> int:
        return int(max((a.shape for a in self.named.values()), key=lambda s: (len(s), s))[0])

    def set_aside(self, keys: Sequence[str]) -> Any:
        """Take the first of these arrays that has a row for each sample as labels or ids.

        The last array that is left is never taken.
        """
        for key in keys if len(self.named.keys() - self.aside) > 1 else ():
            if key in self.named and self.named[key].shape[:1] == (len(self),):
                self.aside.add(key)
                return self.named[key]
        return None

    def for_model(
        self, source: Source, needed: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arrays with a row for each sample, and those that all share, by input name."""
        inputs = {value.name for value in source.inputs} | source.defaults
        given: Any = {n: a for n, a in self.named.items() if n in inputs or n not in self.aside}
        given = _for_inputs(given, source) if self.is_table else given
        if len(given) == 1 and not inputs & given.keys():
            (given,) = given.values()
        try:
            named = feeds.by_name(source, given, needed)
        except InputError as error:
            hint = " If it holds the labels, name it with `--labels` (`labels=`)."
            raise InputError(f"{error}{hint if isinstance(given, dict) else ''}") from None
        shared = {n: np.asarray(a) for n, a in named.items() if is_shared(source, n, a.shape)}
        rows = {name: array for name, array in named.items() if name not in shared}
        if any(array.shape[0] != len(self) for array in rows.values()):
            raise _uneven({name: array.shape[0] for name, array in rows.items()})
        return rows, shared


def _for_inputs(columns: dict[str, Any], source: Source) -> dict[str, Any]:
    """The columns that are named as inputs, or else the one of arrays, or all numbers as one."""
    if own := {v.name: columns[v.name] for v in source.inputs if v.name in columns}:
        return {str(name): column for name, column in own.items()}
    wide = {name: column for name, column in columns.items() if len(column.shape) > 1}
    if wide or len(source.inputs) != 1:
        return wide or columns
    width = (facts.shape_of(source.inputs[0]) or (None,))[-1]
    numeric = {name: column for name, column in columns.items() if column.dtype.kind in "fiub"}
    if not numeric or (isinstance(width, int) and width != len(numeric) > 1):
        raise InputError(
            f"the table has {len(numeric)} columns of numbers: {listing(numeric, 12)}. If one "
            f"holds the labels, name it with `--labels` (`labels=`).\n{feeds.expected(source)}"
        )
    return {"": _Stacked(list(numeric.values()))} if len(numeric) > 1 else numeric


class _Stacked:
    """Columns of numbers as one array, which is read a few rows at a time."""

    def __init__(self, columns: Sequence[Any]) -> None:
        self._columns, self.shape = columns, (columns[0].shape[0], len(columns))
        self.dtype = np.result_type(*(column.dtype for column in columns))

    def __getitem__(self, rows: Any) -> Array:
        return np.stack([column[rows] for column in self._columns], 1)


def is_shared(source: Source, name: str, shape: Sequence[int]) -> bool:
    """Whether an array is a setting of the model, such as a sample rate, and holds no samples."""
    value = source.values[name]
    declared = facts.shape_of(value)
    whole = declared is not None and len(declared) == len(shape)
    return not shape or name in source.defaults or (whole and source.axes.batch(value) is None)


def _uneven(lengths: Mapping[str, int]) -> InputError:
    counts = listing(f"{name!r} has {count}" for name, count in lengths.items())
    return InputError(
        f"the arrays differ in their number of samples: {counts}. Samples go along the first axis. "
        "An input that is the same for all goes to `--input NAME=FILE` (`constants=`)."
    )


def as_plain(given: Any) -> list[Any]:
    """Items as Python's own numbers and strings, which JSON can hold."""

    def plain(item: Any) -> Any:
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, bytes | os.PathLike):
            return os.fsdecode(item)
        return item if item is None or isinstance(item, int | float | str | list) else str(item)

    if isinstance(given, str) or not hasattr(given, "__iter__") or not getattr(given, "ndim", 1):
        given = np.atleast_1d(given)
    return [plain(item) for item in given]


def check_count(count: int, wanted: int, what: str) -> None:
    if count != wanted:
        raise InputError(f"there are {wanted:,} samples, and {count:,} {what}.")
