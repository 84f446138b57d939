"""Reads `.params` files of every version, with NumPy alone."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import ModelError, byte_size
from graphtap.formats.files import head
from graphtap.formats.mxnet.attributes import DTYPES
from graphtap.graph.facts import Array
from graphtap.support.memory import check_fits

MAGIC = struct.pack("<Q", 0x112)
V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = 0, 1, 2
_MOST_AXES = 32
# Once dense, the sparse arrays of a file may take this much, or 1,000 times the file's size.
_MOST_DENSE_BYTES = 2**31


def read_params(path: Path) -> dict[str, Array]:
    head(path, ModelError)
    check_fits(path.stat().st_size, f"reading {path}")
    return parse_params(path.read_bytes(), str(path))


def parse_params(content: bytes, name: str) -> dict[str, Array]:
    """The arrays by name, without `arg:` and `aux:`. Dense ones are views of `content`."""
    if not content.startswith(MAGIC):
        raise ModelError(f"{name} is not an MXNet .params file: it starts with other bytes.")
    reader = _ParamsParser(content, name)
    reader.take(16, "the header")
    arrays = [reader.array() for _ in range(reader.count("arrays", 4))]
    names = [reader.text() for _ in range(reader.count("names", 8))]
    if len(names) != len(arrays):
        raise ModelError(
            f"{name} has {len(arrays)} arrays and {len(names)} names. Weights need a name each."
        )
    pairs = zip(names, arrays, strict=True)
    return {plain_name(key): array for key, array in pairs if array is not None}


def plain_name(key: str) -> str:
    return key[4:] if key.startswith(("arg:", "aux:")) else key


class _ParamsParser:
    """Reads a `.params` file, and checks each size against what is left of it."""

    def __init__(self, content: bytes, name: str) -> None:
        self._rest, self._name = memoryview(content), name
        self._dense_bytes_left = max(_MOST_DENSE_BYTES, 1000 * len(content))

    def _corrupt(self, why: str) -> ModelError:
        return ModelError(
            f"{self._name} is truncated or corrupt: {why}. Download or save it again."
        )

    def take(self, size: int, what: str) -> memoryview:
        if size > len(self._rest):
            raise self._corrupt(
                f"{what} needs {byte_size(min(size, 10**30))}, and "
                f"{byte_size(len(self._rest))} is left"
            )
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), "a header"))

    def count(self, what: str, least_size: int) -> int:
        (count,) = self._unpack("Q")
        if count * least_size > len(self._rest):
            raise self._corrupt(f"it declares {count:,} {what}, more than it can hold")
        return count

    def text(self) -> str:
        return str(self.take(self._unpack("Q")[0], "a name"), "utf-8", "replace")

    def _sizes(self, rank: int, code: str) -> tuple[int, ...]:
        if not 0 <= rank <= _MOST_AXES:
            raise self._corrupt(f"an array declares {rank} axes")
        shape = self._unpack(code * rank)
        # NumPy refuses a huge shape even if another axis is empty.
        if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 2**59:
            raise self._corrupt(f"an array declares the shape {list(shape)}")
        return shape

    def _shape(self) -> tuple[int, ...]:
        return self._sizes(self._unpack("i")[0], "q")

    def _dtype(self) -> np.dtype[Any]:
        (code,) = self._unpack("i")
        if not 0 <= code < len(DTYPES):
            raise self._corrupt(f"an array has the unknown type {code}")
        return DTYPES[code].numpy()

    def _data(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        content = self.take(math.prod(shape) * dtype.itemsize, f"an array of shape {list(shape)}")
        array: Array = np.require(np.frombuffer(content, dtype).reshape(shape), requirements="A")
        return array

    def array(self) -> Array | None:
        """The next array, or None for one that was saved before it had a shape."""
        (magic,) = self._unpack("I")
        storage = self._unpack("i")[0] if magic in (V2, V3) else _DENSE
        if storage not in (_DENSE, _ROW_SPARSE, _CSR, -1):
            raise self._corrupt(f"an array has the unknown storage {storage}")
        stored = self._shape() if storage > _DENSE else ()
        # The oldest arrays have no magic number, and start with their rank.
        rank = self._unpack("i")[0] if magic in (V1, V2, V3) else magic
        if rank == (-1 if magic == V3 else 0):
            return None
        shape = self._sizes(rank, "q" if magic in (V1, V2, V3) else "I")
        self.take(8, "a header")
        dtype = self._dtype()
        if storage <= _DENSE:
            return self._data(shape, dtype)
        # A row-sparse array has one array of indices, and a CSR array two.
        layouts = [(self._dtype(), self._shape()) for _ in range(storage)]
        values = self._data(stored, dtype)
        indices = [self._data(size, kind) for kind, size in layouts]
        if not all(index.ndim == 1 and index.dtype.kind == "i" for index in indices):
            raise self._corrupt("the indices of a sparse array are not vectors of integers")
        size = math.prod(shape) * dtype.itemsize
        self._dense_bytes_left -= size
        if self._dense_bytes_left < 0:
            raise self._corrupt(f"a sparse array declares {byte_size(size)}, out of all proportion")
        check_fits(size, f"a sparse array in {self._name}")
        dense = np.zeros(shape, dtype)
        if values.size:
            fill = self._fill_rows if storage == _ROW_SPARSE else self._fill_csr
            fill(dense, values, *indices)
        return dense

    def _fill_rows(self, dense: Array, values: Array, *indices: Array) -> None:
        (rows,) = indices
        fits = dense.ndim and values.shape == (len(rows), *dense.shape[1:])
        if not fits or rows.min() < 0 or rows.max() >= len(dense):
            raise self._corrupt("the rows of a sparse array do not fit its shape")
        dense[rows] = values

    def _fill_csr(self, dense: Array, values: Array, *indices: Array) -> None:
        starts, columns = (index.astype(np.int64) for index in indices)
        if not (
            dense.ndim == 2
            and values.shape == columns.shape
            and len(starts) == len(dense) + 1
            and (starts[0], starts[-1]) == (0, len(values))
            and (starts[:-1] <= starts[1:]).all()
            and 0 <= columns.min() <= columns.max() < dense.shape[1]
        ):
            raise self._corrupt("the indices of a CSR array do not fit its shape")
        dense[np.repeat(np.arange(len(dense)), np.diff(starts)), columns] = values
