"""Puts a symbol together as JSON, for MXNet to load."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from graphtap.formats.mxnet.symbol import Node

# A node's number, one of its outputs, and a version.
Entry: TypeAlias = tuple[int, int, int]


class SymbolWriter:
    def __init__(self) -> None:
        self._nodes: list[dict[str, Any]] = []

    def add(self, op: str, name: str, *inputs: Entry, **attrs: object) -> Entry:
        """Add a node, and give its first output."""
        texts = {key: str(value) for key, value in attrs.items()}
        self._nodes.append({"op": op, "name": name, "attrs": texts, "inputs": inputs})
        return len(self._nodes) - 1, 0, 0

    def variable(self, name: str) -> Entry:
        return self.add("null", name)

    def is_variable(self, entry: Entry) -> bool:
        return bool(self._nodes[entry[0]]["op"] == "null")

    def copy(self, node: Node, inputs: Sequence[Entry]) -> list[Entry]:
        """Add a node as it is, and give all its outputs."""
        index, _, _ = self.add(node.op, node.name, *inputs)
        self._nodes[index]["attrs"] = node.texts
        if node.subgraphs is not None:
            self._nodes[index]["subgraphs"] = node.subgraphs
        return [(index, slot, 0) for slot in range(len(node.outputs))]

    def json(self, heads: Sequence[Entry]) -> str:
        variables = [index for index, node in enumerate(self._nodes) if node["op"] == "null"]
        document = {"nodes": self._nodes, "arg_nodes": variables, "heads": heads}
        return json.dumps(
            document | {"attrs": {"mxnet_version": ["int", 10901]}}, ensure_ascii=False
        )
