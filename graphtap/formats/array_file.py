"""`.npy`, `.npz` and `.safetensors` files of plain arrays. Pickles are never read or written."""

from __future__ import annotations

import contextlib
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from graphtap.errors import InputError, byte_size
from graphtap.formats.files import atomic, head
from graphtap.graph.facts import Array
from graphtap.support.memory import check_fits, release

SUFFIXES = (".npz", ".safetensors")
_HEADER_KEY = "graphtap"
# Where an archive's header goes if it is too long for the archive's comment.
_HEADER_MEMBER = "graphtap.json"
_LONGEST_COMMENT = 65535
_DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    OSError,
    SyntaxError,
    TokenError,
    RuntimeError,
    OverflowError,
    zipfile.BadZipFile,
    zlib.error,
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
    table: dict[str, Any] = {"__metadata__": {_HEADER_KEY: header}} if header else {}
    # With the widest types first, each array is aligned.
    names, end = sorted(arrays, key=lambda name: -arrays[name].itemsize), 0
    for name in names:
        dtype, start, end = arrays[name].dtype, end, end + arrays[name].nbytes
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        kind = "BF16" if dtype.name == "bfloat16" else kind
        table[name] = {"dtype": kind, "shape": arrays[name].shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in map(arrays.__getitem__, names):
            dense = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            file.write(dense.reshape(-1).view(np.uint8).data)
            release(array)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as cause:
        raise InputError(f"{path} is truncated or corrupt: {str(cause)[:200]}") from cause


def read(path: Path) -> tuple[dict[str, Array], Any]:
    """The arrays of a file and its header, if any. The one array of a `.npy` has the name ''."""
    start = head(path, InputError)
    with _reading(path):
        if start.startswith(b"\x93NUMPY"):
            with path.open("rb") as file:
                return {"": _read_npy(file, path.stat().st_size, str(path))}, None
        if start.startswith(b"PK"):
            return _read_npz(path)
        if start[8:9] == b"{":
            return _read_safetensors(path)
    pickled = ", but a pickle, and pickles are never loaded" if start[0] == 0x80 else ""
    raise InputError(f"{path} is not a .npy, .npz or .safetensors file{pickled}.")


def _read_npy(file: IO[bytes], size: int, name: str) -> Array:
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled objects, and pickles are never loaded. "
            "Save numbers, or text as `array.astype(str)`."
        )
    declared = math.prod(shape) * dtype.itemsize
    if declared > size:
        raise InputError(
            f"{name} is truncated: it declares {byte_size(declared)}, and has {byte_size(size)}."
        )
    check_fits(declared, f"reading {name}")
    file.seek(0)
    array: Array = formats.read_array(file, allow_pickle=False)
    return array


def _read_npz(path: Path) -> tuple[dict[str, Array], Any]:
    # numpy.load confuses the names `k` and `k.npy`.
    arrays = {}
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
                name = info.filename.removesuffix(".npy")
                with archive.open(info) as member:
                    arrays[name] = _read_npy(member, info.file_size, f"{name!r} in {path}")
    return arrays, json.loads(header) if header else None


def _read_safetensors(path: Path) -> tuple[dict[str, Array], Any]:
    import ml_dtypes
    import safetensors

    check_fits(path.stat().st_size, f"reading {path}")
    # safetensors cannot hand these types to NumPy.
    narrow = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = (file.metadata() or {}).get(_HEADER_KEY)
            names = file.offset_keys()
            odd = {name for name in names if file.get_slice(name).get_dtype() in narrow}
            raw = dict(safetensors.deserialize(path.read_bytes())) if odd else {}  # type: ignore[no-untyped-call]
            arrays = {
                name: np.frombuffer(raw[name]["data"], narrow[raw[name]["dtype"]]).reshape(
                    raw[name]["shape"]
                )
                if name in odd
                else file.get_tensor(name)
                for name in names
            }
    except (safetensors.SafetensorError, AttributeError) as cause:
        raise ValueError(cause) from cause
    return arrays, json.loads(header) if header else None
