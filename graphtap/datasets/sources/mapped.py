"""Arrays that stay in their files, and are read a few rows at a time."""

from __future__ import annotations

import json
import math
import shutil
import struct
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from graphtap.errors import InputError
from graphtap.formats import array_file, result_file
from graphtap.formats.files import head
from graphtap.graph.facts import Array

SUFFIXES = (".npy", *array_file.SUFFIXES)
# A smaller file is simply read, by the reader that knows every encoding.
SMALL = 2**24
_KINDS = {"F": "float", "I": "int", "U": "uint"}


@dataclass(frozen=True)
class FileArray:
    file: Path | IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def __getitem__(self, rows: Any) -> Array:
        if not math.prod(self.shape):
            return np.empty(self.shape, self.dtype)[rows]  # type: ignore[no-any-return]
        # A map that stayed open would keep every page that was ever read.
        mapped = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)
        return np.array(mapped[rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self[...]


def open_arrays(path: Path) -> dict[str, Any]:
    """The arrays of a `.npy`, `.npz` or `.safetensors` file, by name."""
    start = head(path, InputError)
    if path.stat().st_size > SMALL or start.startswith(b"PK"):
        try:
            return _mapped(path.absolute(), start)
        except (ValueError, LookupError, TypeError, OSError, EOFError, zipfile.BadZipFile):
            # The reader below can do more, and says what is wrong.
            pass
    if start.startswith(b"\x93NUMPY"):
        return array_file.read(path)[0]
    return dict(result_file.read(path).values)


def _mapped(path: Path, start: bytes) -> dict[str, Any]:
    if start.startswith(b"PK"):
        return _npz(path)
    with path.open("rb") as file:
        if start.startswith(b"\x93NUMPY"):
            return {"": _npy(file, path, path.stat().st_size)}
        return _safetensors(file, path)


def _checked(array: FileArray, end: int) -> FileArray:
    if array.dtype.hasobject or array.offset + math.prod(array.shape) * array.dtype.itemsize > end:
        raise ValueError("pickled or truncated")
    return array


def _npy(file: IO[bytes], holder: Path | IO[bytes], end: int) -> FileArray:
    formats = np.lib.format
    readers = {(1, 0): formats.read_array_header_1_0, (2, 0): formats.read_array_header_2_0}
    shape, fortran, dtype = readers[formats.read_magic(file)](file)
    return _checked(FileArray(holder, file.tell(), shape, dtype, "F" if fortran else "C"), end)


def _npz(path: Path) -> dict[str, Any]:
    arrays = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        if archive.comment or sum(info.file_size for info in archive.infolist()) <= SMALL:
            raise ValueError("not worth mapping")
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if info.compress_type == zipfile.ZIP_STORED:
                # A member's own header ends in the lengths of its name and of its extra field.
                file.seek(info.header_offset + 26)
                first = file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                arrays[name] = _npy(file, path, first + info.file_size)
            else:
                unpacked = tempfile.TemporaryFile()  # noqa: SIM115
                with archive.open(info) as member:
                    shutil.copyfileobj(member, unpacked)
                unpacked.seek(0)
                arrays[name] = _npy(unpacked, unpacked, info.file_size)
    return arrays


def safetensors_header(file: IO[bytes]) -> tuple[dict[str, Any], int]:
    """The table of a safetensors file, and where its data starts."""
    size = int.from_bytes(file.read(8), "little")
    if size > 2**28:
        raise ValueError("not a safetensors file")
    return json.loads(file.read(size)), 8 + size


def _safetensors(file: IO[bytes], path: Path) -> dict[str, Any]:
    table, start = safetensors_header(file)
    if "graphtap" in (table.pop("__metadata__", None) or {}):
        raise ValueError("encoded")
    return tensors_in(path, table, start)


def tensors_in(path: Path, table: dict[str, Any], start: int) -> dict[str, FileArray]:
    import ml_dtypes

    def dtype(code: str) -> np.dtype[Any]:
        odd: dict[str, Any] = {"BOOL": bool, "BF16": ml_dtypes.bfloat16}
        return np.dtype(odd.get(code) or _KINDS[code[0]] + code[1:])

    end = path.stat().st_size
    return {
        name: _checked(
            FileArray(path, start + t["data_offsets"][0], tuple(t["shape"]), dtype(t["dtype"])), end
        )
        for name, t in table.items()
    }
