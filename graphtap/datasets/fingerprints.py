"""Fingerprints: short texts that differ whenever what they stand for does."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import topology

_BLOCK = 2**22


def digest(*parts: Any) -> str:
    """Of arrays, bytes, plain values, and any nesting of those. An iterator is read lazily."""
    state = hashlib.sha256()
    for piece in _pieces(parts):
        state.update(piece)
    return state.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype}{value.shape}".encode()
        if value.dtype.kind == "O":
            yield from _pieces(value.tolist())
        else:
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, Iterable) and not isinstance(value, str):
        yield b"["
        for item in value:
            yield from _pieces(item)
        yield b"]"
    else:
        yield f"{value!a},".encode()


def settings(record: Any, *ignored: str) -> Any:
    """The fields of a dataclass that are set, so that a field added later changes no digest."""
    if isinstance(record, tuple):
        return [settings(item) for item in record]
    if not dataclasses.is_dataclass(record):
        return record
    fields = (field for field in dataclasses.fields(record) if field.name not in ignored)
    own = {f.name: settings(x) for f in fields if (x := getattr(record, f.name)) != f.default}
    return type(record).__name__, own


def contents(path: str | os.PathLike[str], start: int = 0, size: int = 2**63) -> Iterator[bytes]:
    """A file's bytes in blocks. One that cannot be read has none; its reader will say why."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(start)
                while block := file.read(min(size, _BLOCK)):
                    size -= len(block)
                    yield block


def of_graph(graph: ir.Graph) -> str:
    """Of the nodes and the weights, wherever the model came from."""
    return digest(_graph(graph))


def _graph(graph: ir.Graph) -> Iterator[Any]:
    yield dict(graph.opset_imports)
    for inner in topology.all_graphs(graph):
        yield [value.name for value in (*inner.inputs, *inner.outputs)]
        for name, value in inner.initializers.items():
            yield name, _tensor(value.const_value)
        for node in inner:
            yield node.domain, node.op_type, [v and v.name for v in (*node.inputs, *node.outputs)]
            yield {name: _attribute(attr) for name, attr in node.attributes.items()}


def _attribute(attr: ir.Attr) -> Any:
    if attr.type == ir.AttributeType.TENSOR:
        return _tensor(attr.value)
    return None if attr.type.name.startswith("GRAPH") else repr(attr.value)


def _tensor(tensor: ir.TensorProtocol | None) -> Iterator[Any]:
    if tensor is None:
        return
    yield tensor.dtype.name, str(tensor.shape)
    if isinstance(tensor, ir.ExternalTensor):
        # Mapping the file would count all of it against the process's memory.
        yield from contents(tensor.path, tensor.offset or 0, tensor.nbytes)
    elif tensor.dtype == ir.DataType.STRING:
        yield tensor.numpy()
    else:
        yield bytes(tensor.tobytes())
