"""Any value of a run as plain arrays, and a JSON record of how to put it together again."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph.facts import Array
from graphtap.graph.names import Namer
from graphtap.graph.rewrites.expose import is_native

_NARROW = {
    dtype.numpy().name: dtype
    for dtype in ir.DataType
    if dtype != ir.DataType.UNDEFINED and not is_native(dtype)
}


class Encoder:
    """Collects arrays for one file. `npz` says which of the two formats it is."""

    def __init__(self, npz: bool) -> None:
        self.arrays: dict[str, Array] = {}
        self._npz = npz
        self._unique = Namer(["__metadata__"])

    def key(self, wanted: str) -> str:
        """A free key: `wanted`, unless it is taken or the format cannot hold it."""
        if self._npz:
            wanted = wanted.replace("\0", "%00")[:10000]
        return self._unique(wanted)

    def encode(self, value: Any, key: str) -> Any:
        """Store `value` under a key from `self.key`. A plain array's record is just that key."""
        if value is None:
            return None
        if isinstance(value, dict):
            return {"map": [self._part(np.array(list(p)), f"{key}#{n}") for n, p in _halves(value)]}
        if isinstance(value, list | tuple):
            if value and all(isinstance(v, dict) and list(v) == list(value[0]) for v in value):
                table = {"keys": list(value[0]), "values": [list(row.values()) for row in value]}
                return {"maps": [self._part(np.array(p), f"{key}#{n}") for n, p in table.items()]}
            return {"list": [self._part(item, f"{key}#{i}") for i, item in enumerate(value)]}
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            return self._text(array, key)
        if array.dtype.name in _NARROW:
            self.arrays[key] = array.astype(
                "i1" if _NARROW[array.dtype.name].is_integer() else "f4"
            )
            return {"key": key, "dtype": array.dtype.name}
        if array.dtype.kind == "c" and not self._npz:
            self.arrays[key] = np.stack([array.real, array.imag], -1)
            return {"key": key, "dtype": "complex"}
        self.arrays[key] = array
        return key

    def _part(self, value: Any, wanted: str) -> Any:
        return self.encode(value, self.key(wanted))

    def _text(self, array: Array, key: str) -> Any:
        items = array.ravel().tolist()
        # NumPy's own strings drop trailing NULs.
        if self._npz and not any(item.endswith("\0") for item in items):
            self.arrays[key] = array.astype(str)
            return {"key": key, "dtype": "string"}
        self.arrays[key] = np.frombuffer(json.dumps(items).encode(), np.uint8)
        return {"key": key, "dtype": "json", "shape": list(array.shape)}


def _halves(mapping: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return [("keys", mapping.keys()), ("values", mapping.values())]


def decode(record: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of `Encoder.encode`. A record that makes no sense is a ValueError or KeyError."""
    match record:
        case None:
            return None
        case str():
            return arrays[record]
        case {"list": items}:
            return [decode(item, arrays) for item in items]
        case {"map": [keys, values]}:
            return dict(
                zip(decode(keys, arrays).tolist(), decode(values, arrays).tolist(), strict=True)
            )
        case {"maps": [keys, values]}:
            names = decode(keys, arrays).tolist()
            return [dict(zip(names, row, strict=True)) for row in decode(values, arrays).tolist()]
        case {"key": key, "dtype": "string"}:
            return arrays[key].astype(object)
        case {"key": key, "dtype": "json", "shape": shape}:
            return np.array(json.loads(arrays[key].tobytes()), object).reshape(shape)
        case {"key": key, "dtype": "complex"}:
            pairs = arrays[key]
            return pairs.view(np.result_type(pairs.dtype, np.complex64)).reshape(pairs.shape[:-1])
        case {"key": key, "dtype": dtype}:
            return arrays[key].astype(_NARROW[dtype].numpy())
    raise ValueError(f"unknown encoding {record!r:.80}")


def keys_of(record: Any) -> Iterator[str]:
    """The keys of the arrays that a record refers to. An unknown record is a ValueError."""
    match record:
        case None:
            pass
        case str(key) | {"key": key, "dtype": "json", "shape": list()}:
            yield key
        case {"key": key, "dtype": dtype} if dtype in ("string", "complex", *_NARROW):
            yield key
        case {"list": list(parts)} | {"map": [_, _] as parts} | {"maps": [_, _] as parts}:
            for part in parts:
                yield from keys_of(part)
        case _:
            raise ValueError(f"unknown encoding {record!r:.80}")


def encoded_length(record: Any, arrays: Mapping[str, Any]) -> int:
    """The length of the value that a record stands for, without reading any array."""
    match record:
        case {"list": items}:
            return len(items)
        case {"maps": [_, values]} | {"map": [_, values]}:
            return encoded_length(values, arrays)
        case {"shape": shape}:
            return int(shape[0])
    return int(arrays[record if isinstance(record, str) else record["key"]].shape[0])
