"""Writes symbols and weights in the forms that MXNet loads."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from graphtap.formats.mxnet.attributes import DTYPES
from graphtap.formats.mxnet.catalogue import BATCH_NORMS, OUTPUT_LAYERS
from graphtap.formats.mxnet.params import MAGIC, V2, V3
from graphtap.formats.mxnet.symbol import Node, Symbol
from graphtap.graph.facts import Array

# A node's number, one of its outputs, and a version.
Entry: TypeAlias = tuple[int, int, int]


class SymbolWriter:
    """Builds a symbol's JSON, node by node."""

    def __init__(self) -> None:
        self._nodes: list[dict[str, Any]] = []

    def add(self, op: str, name: str, *inputs: Entry, **attrs: object) -> Entry:
        """Add a node, and give its first output."""
        texts = {key: str(value) for key, value in attrs.items()}
        self._nodes.append({"op": op, "name": name, "attrs": texts, "inputs": inputs})
        return len(self._nodes) - 1, 0, 0

    def variable(self, name: str, texts: Mapping[str, str] | None = None) -> Entry:
        entry = self.add("null", name)
        self._nodes[-1]["attrs"] = dict(texts or {})
        return entry

    def is_variable(self, entry: Entry) -> bool:
        return bool(self._nodes[entry[0]]["op"] == "null")

    def copy(self, node: Node, inputs: Sequence[Entry]) -> list[Entry]:
        """Add a node as it is, and give all its outputs."""
        index, _, _ = self.add(node.op, node.name, *inputs)
        self._nodes[index]["attrs"] = node.texts
        if node.subgraphs is not None:
            self._nodes[index]["subgraphs"] = node.subgraphs
        return [(index, slot, 0) for slot in range(len(node.outputs))]

    def json(self, heads: Sequence[Entry], numpy_shapes: bool = False) -> str:
        variables = [index for index, node in enumerate(self._nodes) if node["op"] == "null"]
        settings = {"mxnet_version": ["int", 10901]}
        settings |= {"is_np_shape": ["int", 1]} if numpy_shapes else {}
        document = {"nodes": self._nodes, "arg_nodes": variables, "heads": heads, "attrs": settings}
        return json.dumps(document, ensure_ascii=False)


def symbol_json(symbol: Symbol) -> str:
    """The content of a `-symbol.json` file."""
    writer = SymbolWriter()
    entries = {name: writer.variable(name, a.texts) for name, a in symbol.variables.items()}
    for node in symbol.nodes:
        inputs = list(node.inputs)
        if node.op in OUTPUT_LAYERS and len(inputs) == 1:
            inputs.append(node.label or f"{node.name}_label")
            if inputs[1] not in entries:
                entries[inputs[1]] = writer.variable(inputs[1])
        made = writer.copy(node, [entries[name] for name in inputs])
        entries.update(zip(node.outputs, made, strict=True))
    return writer.json([entries[name] for name in symbol.heads], symbol.numpy_shapes)


def params_chunks(symbol: Symbol, weights: Mapping[str, Array]) -> Iterator[bytes]:
    """The content of a `.params` file with those of `weights` that the symbol reads."""
    states = {name for node in symbol.nodes if node.op in BATCH_NORMS for name in node.inputs[3:]}
    states |= {n.inputs[-1] for n in symbol.nodes if n.op == "IdentityAttachKLSparseReg"}
    names = [name for name in symbol.variables if name in weights]
    codes = {dtype.numpy(): code for code, dtype in enumerate(DTYPES)}
    yield MAGIC + struct.pack("<QQ", 0, len(names))
    for name in names:
        array = weights[name]
        # Only NumPy's semantics have scalars.
        shape = array.shape if symbol.numpy_shapes else array.shape or (1,)
        yield struct.pack("<Iii", V3 if symbol.numpy_shapes else V2, 0, len(shape))
        yield struct.pack(f"<{len(shape)}q3i", *shape, 1, 0, codes[array.dtype])
        yield array.tobytes()
    yield struct.pack("<Q", len(names))
    for name in names:
        key = f"{'aux' if name in states else 'arg'}:{name}".encode()
        yield struct.pack("<Q", len(key)) + key
