"""One batch in one safetensors file."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphtap.datasets.fingerprints import digest
from graphtap.datasets.samples import Chunk, Samples
from graphtap.errors import InputError, listing, root_cause
from graphtap.formats import array_file
from graphtap.formats.encoding import Encoder, decode, encoded_length, keys_of
from graphtap.formats.result_file import GRAD
from graphtap.inputs.sample_axis import stacked
from graphtap.runs.batch import Batch, Key

FOLDER = "shards"
CONSTANTS = f"{FOLDER}/constants.safetensors"
_PREFIXES = {"values": "", "grads": GRAD}
# What a shard holds beside the tensors.
LABELS, LOSS = ("samples", "labels"), ("samples", "loss")
# The type and shape of an array, or None for anything else.
Form: TypeAlias = tuple[Any, tuple[int, ...]] | None


def name_of(index: int) -> str:
    return f"{index:08d}.safetensors"


def numbers_in(folder: Path) -> list[int]:
    try:
        names = os.listdir(folder / FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        names = []
    except OSError as cause:
        raise InputError(f"{folder / FOLDER} cannot be read: {cause.strerror}.") from cause
    return sorted(
        int(n[:-12]) for n in names if re.fullmatch(r"([0-9]{8}|[1-9][0-9]{8,})\.safetensors", n)
    )


def extent(folder: Path) -> tuple[int, int]:
    """How many batches are stored, and in how many bytes."""
    files = (path for path in (folder / FOLDER).iterdir() if path.suffix == ".safetensors")
    return len(numbers_in(folder)), sum(path.stat().st_size for path in files)


@dataclass(frozen=True)
class Entry:
    """A tensor as it is stored. `by` is `sample`, `batch`, or `once` for a constant."""

    by: str
    value: Any = None


def entries(batch: Batch, constants: Mapping[Key, str], dtype: str | None) -> dict[Key, Entry]:
    found = {}
    for section in _PREFIXES:
        for name, value in getattr(batch, section).items():
            key = (section, name)
            if (rows := batch.by_sample(*key)) is not None:
                rows = stacked(rows) if isinstance(rows, list) else rows
                found[key] = Entry("sample", narrowed(rows, dtype))
            elif key in constants and constants[key] == digest(value):
                found[key] = Entry("once")
            else:
                found[key] = Entry("batch", narrowed(value, dtype))
    for key, value in ((LABELS, batch.labels), (LOSS, batch.loss)):
        if value is not None:
            found[key] = Entry("sample" if len(value) == len(batch.ids) else "batch", value)
    return found


def storage_type(given: Any) -> str | None:
    """The name of the type that floating-point tensors are narrowed to."""
    with contextlib.suppress(TypeError):
        if given is None or np.dtype(given).name in ("float16", "float32"):
            return None if given is None else np.dtype(given).name
    raise InputError(f"a store's dtype is float16 or float32, not {given!r}.")


def narrowed(value: Any, dtype: str | None) -> Any:
    """`value` in a narrower floating-point type, unless it is out of that type's range."""
    if dtype is not None and isinstance(value, list):
        return [narrowed(item, dtype) for item in value]
    if dtype is None or not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    limits = np.finfo(dtype)
    peak = float(np.abs(value).max(initial=0, where=np.isfinite(value)))
    fits = peak == 0 or float(limits.tiny) <= peak <= float(limits.max)
    return value.astype(dtype) if fits and limits.bits < value.itemsize * 8 else value


def encoded(found: Mapping[Key, Entry]) -> tuple[dict[str, Any], list[Any]]:
    """The arrays of a file, and the records of its header."""
    encoder, records = Encoder(npz=False), []
    for (section, name), entry in found.items():
        key = encoder.key(_PREFIXES.get(section, "") + name)
        records.append([section, name, entry.by, encoder.encode(entry.value, key)])
    return encoder.arrays, records


def write(path: Path, found: Mapping[Key, Entry], **header: Any) -> None:
    arrays, records = encoded(found)
    array_file.write(arrays, path, {**header, "tensors": records})


@dataclass(frozen=True)
class Writer:
    """Writes shards into the folder where they wait for their callbacks. It can go to a worker."""

    folder: Path
    dtype: str | None

    @staticmethod
    def identity(chunk: Chunk) -> dict[str, Any]:
        """A chunk's fingerprints, taken before it is read so a change meanwhile shows later."""
        return {"stamp": chunk.stamp(), "fingerprint": chunk.fingerprint()}

    def write(
        self,
        samples: Samples,
        batch: Batch | None,
        identity: Mapping[str, Any],
        constants: Mapping[Key, str],
    ) -> list[str]:
        """Write a shard, and return notes on it. `batch` is None if every sample was skipped."""
        found = {} if batch is None else entries(batch, constants, self.dtype)
        wide = [
            name
            for (section, name), entry in found.items()
            if self.dtype and section in _PREFIXES and _is_wider(entry.value, self.dtype)
        ]
        note = f"Out of the range of {self.dtype}, so kept wider: {listing(wide)}."
        notes = [note] if wide else []
        write(
            self.folder / name_of(samples.index),
            found,
            batch=samples.index,
            rows=samples.rows.tolist(),
            ids=samples.ids,
            skipped=samples.skipped,
            notes=notes,
            **identity,
        )
        return notes


def _is_wider(value: Any, dtype: str) -> bool:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return is_float and value.itemsize > np.dtype(dtype).itemsize


class ShardFile(Mapping[str, Any]):
    """The header of a shard, and its arrays by key, each read when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _reading(path):
            self.arrays, self.header = array_file.open_arrays(path)
            self.records = {(s, name): (by, how) for s, name, by, how in self.header["tensors"]}
            for (section, name), (by, _) in self.records.items():
                known = section in (*_PREFIXES, LABELS[0]) and by in ("sample", "batch", "once")
                if not known or not isinstance(name, str):
                    raise ValueError(f"the record of {name!r} is unknown")
            used = {key for _, record in self.records.values() for key in keys_of(record)}
            if used != self.arrays.keys():
                raise ValueError("its header and its arrays do not agree")

    def __getitem__(self, key: str) -> Any:
        return np.asarray(self.arrays[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def whole(self, key: Key) -> Any:
        with _reading(self._path):
            return decode(self.records[key][1], self)

    def rows(self, key: Key, rows: list[int]) -> Any:
        """Some samples of a tensor. They are None where its branch did not run."""
        if key not in self.records:
            return [None] * len(rows)
        with _reading(self._path):
            match self.records[key][1]:
                case str(plain):
                    return self.arrays[plain][rows]
                case {"list": items}:
                    return [decode(items[row], self) for row in rows]
            whole = decode(self.records[key][1], self)
            return whole[rows] if isinstance(whole, np.ndarray) else [whole[row] for row in rows]

    def forms(self, key: Key) -> set[Form]:
        """The types and shapes of a tensor's rows. Plain arrays are not read for it."""
        by, record = self.records[key]
        if by != "sample":
            return {self._form(record)}
        if isinstance(record, dict) and "list" in record:
            return set(map(self._form, record["list"]))
        form = self._form(record)
        return {form and (form[0], form[1][1:])}

    def _form(self, record: Any) -> Form:
        if record is None or (isinstance(record, dict) and "key" not in record):
            return None
        with _reading(self._path):
            array = self.arrays[record] if isinstance(record, str) else decode(record, self)
        return array.dtype, array.shape


def open_batch(folder: Path, index: int) -> ShardFile:
    """The shard of a batch. It is an error if its header does not describe that batch."""
    path = folder / FOLDER / name_of(index)
    file = ShardFile(path)
    with _reading(path):
        header = file.header
        lists = {"ids": object, "rows": int, "skipped": list, "notes": str}
        for field, kind in lists.items():
            items = header[field]
            if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
                raise TypeError(f"its {field} have the wrong type")
        count = len(header["ids"])
        if header["batch"] != index or not {"stamp", "fingerprint"} <= header.keys():
            raise ValueError(f"it does not identify batch {index}")
        if len(header["rows"]) != count or not all(0 <= row < 2**63 for row in header["rows"]):
            raise ValueError("its rows do not fit its ids")
        if any(len(pair) != 2 for pair in header["skipped"]):
            raise ValueError("a skipped sample has no reason")
        for (_, name), (by, record) in file.records.items():
            if by == "sample" and encoded_length(record, file.arrays) != count:
                raise ValueError(f"{name!r} has not one row for each id")
    return file


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, ValueError, LookupError, TypeError, AttributeError) as cause:
        raise InputError(
            f"{path} is missing or damaged ({root_cause(cause):.100}). The call that made the "
            "store makes a missing shard again."
        ) from cause
