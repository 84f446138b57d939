"""Fingerprints: hashes that tell whether a store was made from the same model, plan and data.

Stores hold them, so a change to what is hashed would keep an unfinished store from resuming.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap import plan
from graphtap.graph import topology
from graphtap.inputs.image_recipe import Recipe, Resizing

_BLOCK = 2**22
# The name under which each record is hashed, then those of its fields in order, with `-` for a
# field that does not affect a store. They are part of the format, and stay when code is renamed.
_STORED_NAMES: dict[type, str] = {
    # Outputs and edges are not stored, and a seed may be drawn anew for each run.
    plan.Plan: "Plan values - objective grads weight_grads - reduce channel_axis patches "
    "soft_labels trust_names - names reductions per_sample",
    plan.CrossEntropy: "CrossEntropy tensor class_axis",
    plan.MeanSquaredError: "MeanSquaredError tensor",
    plan.TopClass: "TopClass tensor class_axis",
    plan.Sum: "Sum tensor index",
    plan.Cotangents: "Cotangents tensors",
    plan.Patch: "Patch tensor mode",
    Recipe: "Recipe - scale mean std bgr size crop shorter longer stretch resample resizing "
    "- - - -",
    Resizing: "Resizing rule size shorter longer multiple crop padding pad_size pad_multiple",
}


def digest(*parts: Any) -> str:
    """A hash of arrays, bytes, plain values, and nests of those. Iterators are read lazily."""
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


def record_fields(record: Any) -> Any:
    """A record as plain data to hash: its stored name, and the fields that are set.

    So a field that is added later changes no fingerprint while it is unused.
    """
    if isinstance(record, tuple):
        return [record_fields(item) for item in record]
    if not dataclasses.is_dataclass(record):
        return record
    kind, *names = _STORED_NAMES[type(record)].split()
    return kind, {
        name: record_fields(value)
        for name, field in zip(names, dataclasses.fields(record), strict=True)
        if name != "-" and (value := getattr(record, field.name)) != field.default
    }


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
    """A hash of a graph's nodes and weights, wherever the model came from."""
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
