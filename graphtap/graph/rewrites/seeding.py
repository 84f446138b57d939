"""Makes a graph's random operators draw the same numbers in every session."""

from __future__ import annotations

import zlib

import onnx_ir as ir

from graphtap.graph.schemas import schema_of
from graphtap.graph.topology import all_nodes, name_of


def seed_random_nodes(graph: ir.Graph, seed: int) -> None:
    """Give each random node a seed, in place. A node that has one keeps it."""
    for node in all_nodes(graph):
        schema = schema_of(node.op_type, node.domain, graph.opset_imports.get(node.domain, 1))
        if schema is None or "seed" not in schema.attributes or "seed" in node.attributes:
            continue
        # Most seeds are float32, which holds 24 bits.
        own = (seed + zlib.crc32(name_of(node).encode(errors="replace"))) % 2**24
        make = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes["seed"] = make("seed", own)
