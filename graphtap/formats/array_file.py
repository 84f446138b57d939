"""`.npy`, `.npz` and `.safetensors` files of plain arrays. Pickles are never read or written."""

from __future__ import annotations

import contextlib
import json
import lzma
import math
import operator
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import ml_dtypes
import numpy as np

from graphtap.errors import InputError, byte_size
from graphtap.formats.files import atomic, head
from graphtap.graph.facts import Array
from graphtap.graph.names import Namer
from graphtap.support.memory import check_fits, release

# What is written. A `.npy` is read too.
SUFFIXES = (".npz", ".safetensors")
READ_SUFFIXES = (".npy", *SUFFIXES)
# Below this many bytes, an array is not worth leaving in its file.
SMALL = 2**24
_NPY = b"\x93NUMPY"
# The safetensors library opens no longer header. Earlier releases wrote and read longer ones.
LONGEST_WRITTEN_TABLE, _LONGEST_TABLE = 100_000_000, 2**28
_SAFETENSORS_TYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_HEADER_KEY = "graphtap"
# The metadata entry that names the tensor which holds a header too long for the metadata.
_HEADER_TENSOR_KEY = "graphtap_tensor"
# Where an archive's header goes if it is too long for the archive's comment.
_HEADER_MEMBER = "graphtap.json"
_LONGEST_COMMENT = 65535
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    struct.error,
    EOFError,
    OSError,
    SyntaxError,
    TokenError,
    RuntimeError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write {path}: its name must end in .npz or .safetensors.")


def write(
    arrays: Mapping[str, Array], path: Path, header: Any = None, *, sync: bool = True
) -> None:
    """Write arrays of NumPy's own number types, atomically, with a header of JSON data."""
    check_suffix(path)
    text = "" if header is None else json.dumps(header, separators=(",", ":"))
    with atomic(path, sync=sync) as partial:
        if path.suffix.lower() == ".npz":
            _write_npz(arrays, partial, text)
        else:
            _write_safetensors(arrays, partial, text)


def _write_npz(arrays: Mapping[str, Array], path: Path, header: str) -> None:
    # numpy.savez takes the names as keyword arguments, and so breaks on `file`.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            release(array)
        if len(header) <= _LONGEST_COMMENT:
            archive.comment = header.encode()
        else:
            archive.writestr(_HEADER_MEMBER, header)


def _write_safetensors(arrays: Mapping[str, Array], path: Path, header: str) -> None:
    # The library takes all arrays at once, so those on disk would all come into memory.
    names, table = _safetensors_table(arrays, {_HEADER_KEY: header} if header else {})
    if header and len(table) > LONGEST_WRITTEN_TABLE:
        key = Namer(arrays)(_HEADER_MEMBER)
        arrays = {**arrays, key: np.frombuffer(header.encode(), np.uint8)}
        names, table = _safetensors_table(arrays, {_HEADER_TENSOR_KEY: key})
    if len(table) > LONGEST_WRITTEN_TABLE:
        raise InputError(
            f"the names and shapes of {len(arrays):,} arrays take {byte_size(len(table))}, and a "
            f"safetensors file has room for {byte_size(LONGEST_WRITTEN_TABLE)}. Select fewer "
            "tensors, use a smaller batch, or write a .npz file."
        )
    with path.open("wb") as file:
        file.write(len(table).to_bytes(8, "little") + table)
        for array in map(arrays.__getitem__, names):
            dense = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            file.write(dense.reshape(-1).view(np.uint8).data)
            release(array)


def _safetensors_table(
    arrays: Mapping[str, Array], metadata: Mapping[str, str]
) -> tuple[list[str], bytes]:
    """The arrays' names in the order of the file, and the table that starts it."""
    table: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    # With the widest types first, each array is aligned.
    names, end = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0
    for name in names:
        dtype, start, end = arrays[name].dtype, end, end + arrays[name].nbytes
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        kind = "BF16" if dtype.name == "bfloat16" else kind
        table[name] = {"dtype": kind, "shape": arrays[name].shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    return names, text + b" " * (-len(text) % 8)


def is_own_safetensors(path: Path) -> bool:
    """Whether a file starts as one that `write` made with a header, even if the rest is lost."""
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__":{"' + _HEADER_KEY.encode())


@dataclass(frozen=True)
class FileArray:
    """An array that stays in its file. Indexing reads those rows, and `numpy.asarray` all."""

    file: Path | IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: Any) -> Array:
        if not self.nbytes:
            return np.array(np.empty(self.shape, self.dtype)[rows])
        # A map that stayed open would keep every page that was ever read.
        mapped = np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)
        return np.array(mapped[rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        # Through a map, the file's pages and their copy would both count as memory in use.
        with contextlib.ExitStack() as stack:
            file: Any = self.file
            if isinstance(file, Path):
                file = stack.enter_context(file.open("rb"))
            file.seek(self.offset)
            array = np.empty(self.shape[:: -1 if self.order == "F" else 1], self.dtype)
            if self.nbytes and file.readinto(array.reshape(-1).view(np.uint8)) != self.nbytes:
                raise InputError(f"{self.file} has become shorter since it was opened.")
        return array.T if self.order == "F" else array


def read(path: Path) -> tuple[dict[str, Array], Any]:
    """The arrays of a file and its header, if any. The one array of a `.npy` has the name ''."""
    arrays, header = open_arrays(path, lazy=False)
    unread = [array for array in arrays.values() if isinstance(array, FileArray)]
    check_fits(sum(array.nbytes for array in unread), f"reading {path}")
    with _reading(path):
        return {name: np.asarray(array) for name, array in arrays.items()}, header


def open_arrays(path: Path, lazy: bool = True) -> tuple[dict[str, Array | FileArray], Any]:
    """As `read`, but the arrays stay in the file.

    An archive's members are read at once if they are small, or if `lazy` is off.
    """
    start = head(path, InputError)
    with _reading(path), path.open("rb") as file:
        size = path.stat().st_size
        if start.startswith(_NPY):
            return {"": _open_npy(file, path.absolute(), size, str(path))}, None
        if start.startswith(b"PK"):
            return _open_npz(file, path, lazy)
        if start[8:9] == b"{":
            return _open_safetensors(file, path, size)
    pickled = ", but a pickle, and pickles are never loaded" if start[0] == 0x80 else ""
    raise InputError(f"{path} is not a .npy, .npz or .safetensors file{pickled}.")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as cause:
        raise InputError(f"{path} is truncated or corrupt: {str(cause)[:200]}") from cause


def _open_npy(file: IO[bytes], holder: Path | IO[bytes], size: int, name: str) -> FileArray:
    """The array in the `size` bytes at the position of `file`, which is `holder` opened."""
    formats, start = np.lib.format, file.tell()
    old = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled objects, and pickles are never loaded. "
            "Save numbers, or text as `array.astype(str)`."
        )
    array = FileArray(holder, file.tell(), _checked(shape), dtype, "F" if fortran else "C")
    if array.offset - start + array.nbytes > size:
        raise InputError(
            f"{name} is truncated: it declares {byte_size(array.nbytes)}, and has "
            f"{byte_size(size)}."
        )
    return array


def _checked(shape: Any) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    # NumPy refuses a huge shape even if another axis is empty.
    if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) >= 2**56:
        raise ValueError(f"an array has the shape {list(sizes)}")
    return sizes


def _open_npz(file: IO[bytes], path: Path, lazy: bool) -> tuple[dict[str, Array | FileArray], Any]:
    # numpy.load confuses the names `k` and `k.npy`, and cannot read a member by rows.
    arrays: dict[str, Array | FileArray] = {}
    with zipfile.ZipFile(path) as archive:
        header = archive.comment if archive.comment.startswith(b'{"format":"graphtap') else b""
        for info in archive.infolist():
            if info.filename == _HEADER_MEMBER:
                check_fits(info.file_size * 10, f"reading {path}")
                header = archive.read(info)
            elif info.filename.endswith(".pkl"):
                raise InputError(
                    f"{path} is a PyTorch file, and pickles are never loaded. Save arrays as .npz."
                )
            elif not info.filename.endswith(".npy"):
                raise InputError(f"{path} is not an archive of arrays: it holds {info.filename!r}.")
            else:
                arrays[info.filename.removesuffix(".npy")] = _open_member(
                    archive, info, file, path, lazy
                )
    return arrays, json.loads(header) if header else None


def _open_member(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, file: IO[bytes], path: Path, lazy: bool
) -> Array | FileArray:
    name = f"{info.filename.removesuffix('.npy')!r} in {path}"
    with archive.open(info) as member:
        array = _open_npy(member, member, info.file_size, name)
        if not lazy or info.file_size <= SMALL:
            check_fits(array.nbytes, f"reading {name}")
            # Reading through the archive also verifies the member's checksum.
            member.seek(0)
            whole: Array = np.lib.format.read_array(member, allow_pickle=False)
            return whole
        if info.compress_type == zipfile.ZIP_STORED:
            # A member's own header ends in the lengths of its name and of its extra field.
            file.seek(info.header_offset + 26)
            start = file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
            return replace(array, file=path.absolute(), offset=start + array.offset)
        unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(member, unpacked)
        unpacked.flush()
        return replace(array, file=unpacked, offset=0)


def _open_safetensors(
    file: IO[bytes], path: Path, size: int
) -> tuple[dict[str, Array | FileArray], Any]:
    # The library can neither read chosen rows, nor hand float8 to NumPy.
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, _LONGEST_TABLE):
        raise ValueError(f"its header declares {byte_size(length)}")
    table = json.loads(file.read(length))
    metadata = table.pop("__metadata__", None) or {}
    header = metadata.get(_HEADER_KEY)
    arrays: dict[str, Array | FileArray] = {}
    position = 0
    for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name!r} has the type {entry['dtype']}, which NumPy lacks")
        dtype = np.dtype(_SAFETENSORS_TYPES[entry["dtype"]])
        array = FileArray(path.absolute(), 8 + length + position, _checked(entry["shape"]), dtype)
        if entry["data_offsets"] != [position, position + array.nbytes]:
            raise ValueError(f"the offsets of {name!r} do not fit its shape")
        arrays[name], position = array, position + array.nbytes
    if 8 + length + position != size:
        raise ValueError(f"it declares {8 + length + position:,} bytes, and has {size:,}")
    if _HEADER_TENSOR_KEY in metadata:
        header = np.asarray(arrays.pop(metadata[_HEADER_TENSOR_KEY])).tobytes()
    return arrays, json.loads(header) if header else None
