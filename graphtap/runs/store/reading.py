"""A stored run, read lazily."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.result_file import GRAD
from graphtap.graph.facts import Array
from graphtap.graph.layers.selection import Index, Patterns, as_patterns
from graphtap.inputs.sample_axis import stacked
from graphtap.results import Tensors
from graphtap.runs.batch import Key
from graphtap.runs.store import frames, manifest, shards
from graphtap.runs.store.shards import Form, ShardFile
from graphtap.support.display import Shown
from graphtap.support.memory import check_fits

_BLOCK = 2**26


@dataclass
class _Seen:
    """How the shards store one tensor, and in which types and shapes."""

    ways: set[str] = field(default_factory=set)
    forms: set[Form] = field(default_factory=set)
    shards: int = 0


class _Shards:
    """An index of a store's shards, made from their headers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.every = shards.numbers_in(folder)
        # A batch whose samples were all skipped holds nothing.
        self.numbers: list[int] = []
        self.seen: dict[Key, _Seen] = {}
        self.skipped: list[tuple[Any, str]] = []
        self.notes: dict[str, None] = {}
        self._last: tuple[int, ShardFile] | None = None
        counts = [0]
        for number in self.every:
            file = self._open(number)
            self.skipped += map(tuple, file.header["skipped"])
            self.notes.update(dict.fromkeys(file.header["notes"]))
            if file.header["ids"]:
                self.numbers.append(number)
                counts.append(len(file.header["ids"]))
                self._note(file)
        self.starts = np.cumsum(counts)

    def _note(self, file: ShardFile) -> None:
        for key, (by, _) in file.records.items():
            seen = self.seen.setdefault(key, _Seen())
            seen.ways.add(by)
            seen.shards += 1
            if by != "once":
                seen.forms |= file.forms(key)

    def _open(self, number: int) -> ShardFile:
        return shards.open_batch(self._folder, number)

    def __getitem__(self, place: int) -> ShardFile:
        if (last := self._last) is None or last[0] != place:
            last = self._last = place, self._open(self.numbers[place])
        return last[1]

    def listed(self, what: str) -> list[Any]:
        return [item for place in range(len(self.numbers)) for item in self[place].header[what]]

    def constant(self, key: Key) -> Any:
        return ShardFile(self._folder / shards.CONSTANTS).whole(key)


class Column:
    """One tensor over a whole data set. Indexing reads only the rows that are asked for.

    `by` is `sample`, or `batch` for a tensor that has no axis of samples. Several rows come as an
    array, or as a list if their shapes differ. `shape` has None for the sizes that do.
    """

    def __init__(self, files: _Shards, key: Key) -> None:
        self._files, self._key = files, key
        seen = files.seen[key]
        self.by = "sample" if seen.ways == {"sample"} else "batch"
        self._starts = files.starts if self.by == "sample" else np.arange(len(files.starts))
        forms = set(seen.forms)
        if "once" in seen.ways:
            once = files.constant(key)
            forms.add((once.dtype, once.shape) if isinstance(once, np.ndarray) else None)
        shapes = [form[1] for form in forms if form]
        plain = len(shapes) == len(forms) and seen.shards == len(files.numbers)
        plain = plain and len(set(map(len, shapes))) == 1 and seen.ways != {"sample", "batch"}
        sizes = [set(axis) for axis in zip(*shapes, strict=True)] if plain else [set()]
        self.shape = (len(self), *(axis.pop() if len(axis) == 1 else None for axis in sizes))
        types = {form[0] for form in forms if form}
        self.dtype = np.result_type(*types) if types else np.dtype(object)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        shape = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{shape}], by {self.by}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __iter__(self) -> Iterator[Any]:
        for start, stop in itertools.pairwise(self._starts):
            yield from self._read(np.arange(start, stop))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        whole = self[:]
        if isinstance(whole, list):
            raise InputError(
                f"the rows of {self._key[1]!r} differ in shape, so they make no one array. Index "
                "it, loop over it, or extract it with `reduce`."
            )
        return np.asarray(whole, dtype)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is ... and len(rest) < self.ndim and _is_basic(rest):
            first, rest = slice(None), [..., *rest]
        if first is ... or first is None or (isinstance(first, tuple) and not first):
            return np.asarray(self)[index]
        rows = self._rows(first)
        if not rows.ndim:
            (row,) = self._read(rows[None])
            return row[tuple(rest)] if rest else row
        if rest and _is_basic(rest) and len(rows) and None not in self.shape:
            # One channel of every sample fits in memory where the samples do not.
            each = math.prod(size or 1 for size in self.shape[1:]) * self.dtype.itemsize
            step = max(_BLOCK // each, 1)
            blocks = np.split(rows, range(step, len(rows), step))
            return np.concatenate([self._read(block)[:, *rest].copy() for block in blocks])
        found = self._read(rows)
        if not rest:
            return found
        if isinstance(found, list):
            return [row[tuple(rest)] for row in found]
        # As in NumPy, a list of rows pairs up with lists on other axes.
        return found[(slice(None) if isinstance(first, slice) else np.arange(len(rows)), *rest)]

    def _rows(self, index: Any) -> Array:
        count = len(self)
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        rows = np.asarray(index)
        if rows.dtype == bool and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise _BadIndex(f"rows are chosen by numbers, a slice or a mask, not {index!r:.60}.")
        rows = rows.astype(np.int64)
        if (wrong := rows[(rows < -count) | (rows >= count)]).size:
            raise _BadIndex(f"{self._key[1]!r} has {count:,} rows, so there is no row {wrong[0]}.")
        return np.where(rows < 0, rows + count, rows)

    def _read(self, rows: Array) -> Any:
        sizes = [size for size in self.shape[1:] if size is not None]
        found: Any = [None] * len(rows)
        if len(sizes) == self.ndim - 1:
            size = len(rows) * math.prod(sizes) * self.dtype.itemsize
            check_fits(size, f"reading {self._key[1]!r}", "Read fewer rows at a time.")
            found = np.empty((len(rows), *sizes), self.dtype)
        order = np.argsort(rows, kind="stable")
        places = np.searchsorted(self._starts, rows[order], "right") - 1
        groups = np.split(order, np.flatnonzero(np.diff(places)) + 1)
        for place, group in zip(np.unique(places), groups, strict=False):
            part = self._part(place, (rows[group] - self._starts[place]).tolist())
            if isinstance(found, list):
                for target, row in zip(group, part, strict=True):
                    found[target] = row
            else:
                found[group] = part
        return stacked(found) if isinstance(found, list) else found

    def _part(self, place: int, rows: list[int]) -> Any:
        file, key = self._files[place], self._key
        if self.by == "sample" or key not in file.records:
            return file.rows(key, rows)
        once = file.records[key][0] == "once"
        return [self._files.constant(key) if once else file.whole(key)] * len(rows)


def _is_basic(index: list[Any]) -> bool:
    return all(item is ... or isinstance(item, int | np.integer | slice) for item in index)


class _BadIndex(InputError, IndexError):
    pass


class _Section(Mapping[str, Any]):
    def __init__(self, files: _Shards, section: str, order: list[str]) -> None:
        self._files, self._section = files, section
        present = [name for own, name in files.seen if own == section]
        self._names = dict.fromkeys(n for n in (*order, *present) if (section, n) in files.seen)

    def __getitem__(self, name: str) -> Any:
        key = (self._section, name)
        seen = self._files.seen[key]
        if seen.ways == {"once"} and seen.shards == len(self._files.numbers):
            return self._files.constant(key)
        return Column(self._files, key)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Run(Shown):
    """A store. `values` and `grads` hold a `Column` for each tensor, or an array for a constant.

    `ids`, `labels`, `loss` and `rows` line up with the samples of those columns.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder.absolute()
        self._manifest = manifest.read(folder)
        self.classes = tuple(self._manifest.classes)

    def __len__(self) -> int:
        return int(self._files.starts[-1])

    def __repr__(self) -> str:
        counts = f"{len(self):,} samples, {len(self.values)} values, {len(self.grads)} gradients"
        return f"Run({str(self.path)!r}, {counts}{'' if self.complete else ', unfinished'})"

    @functools.cached_property
    def _files(self) -> _Shards:
        return _Shards(self.path)

    @property
    def complete(self) -> bool:
        """Whether every batch is stored."""
        return len(self._files.every) == self._manifest.batches

    @functools.cached_property
    def values(self) -> Tensors:
        return self._section("values")

    @functools.cached_property
    def grads(self) -> Tensors:
        return self._section("grads")

    def _section(self, name: str) -> Tensors:
        section = _Section(self._files, name, self._manifest.tensors.get(name, []))
        return Tensors(section, Index((), [self._manifest.layers]), self._manifest.aliases)

    @functools.cached_property
    def ids(self) -> list[Any]:
        return self._files.listed("ids")

    @functools.cached_property
    def rows(self) -> Array:
        """Where each sample stands in the data set, which shows any that are missing here."""
        return np.array(self._files.listed("rows"), np.int64)

    @functools.cached_property
    def labels(self) -> Any:
        """An array, or None. Masks are a `Column`, since they may not fit in memory."""
        return self._small(shards.LABELS)

    @functools.cached_property
    def loss(self) -> Any:
        return self._small(shards.LOSS)

    def to_pandas(self, select: Patterns | None = None) -> Any:
        """A DataFrame with each sample's `id`, `label`, `loss` and pooled tensors.

        A tensor has a column for each of its numbers, as `NAME.0`, and a gradient `grad:NAME.0`.
        `select` names the tensors to give, by default all that have an axis of samples.
        """
        tensors = {**self.values, **{GRAD + name: column for name, column in self.grads.items()}}
        if select is not None:
            tensors = {name: self.values[name] for name in as_patterns(select)}
        own = {n: x for n, x in tensors.items() if isinstance(x, Column) and x.by == "sample"}
        return frames.frame_of(self.ids, self.labels, self.classes, self.loss, own)

    def _small(self, key: Key) -> Any:
        if key not in self._files.seen:
            return None
        column = Column(self._files, key)
        return column[:] if column.ndim <= 2 and None not in column.shape else column

    @property
    def skipped(self) -> list[tuple[Any, str]]:
        """The id of each unreadable sample, and the reason."""
        return self._files.skipped

    @property
    def notes(self) -> list[str]:
        found = [*self._manifest.notes, *self._files.notes]
        seen = self._files.seen.items()
        if apart := dict.fromkeys(name for (_, name), tensor in seen if "batch" in tensor.ways):
            found.append(f"With no axis of samples, these are kept by batch: {listing(apart)}.")
        if not self.complete:
            total = self._manifest.batches
            share = f"{len(self._files.every):,}{'' if total is None else f' of {total:,}'}"
            found.append(f"The run is unfinished: {share} batches are stored.")
        return found
