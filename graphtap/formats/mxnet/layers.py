"""Layer paths from the names of nodes and weights."""

from __future__ import annotations

import re

from graphtap.formats.mxnet.symbol import Node, Symbol
from graphtap.graph.layers.scopes import DEEPEST, EnclosingModule, Scope

_SEPARATOR = re.compile(r"(?<=[^_])_")
_ROLE = re.compile(r"(running|moving)_(mean|var)$|([lr]\d+_)?[ih]2[hr]_(weight|bias)$|[^_]+$")


def scopes(symbol: Symbol) -> dict[str, Scope]:
    """The scope of each node, by its name.

    Gluon starts a name with the prefixes of the blocks around it: `net0_stage1_conv0_fwd` is in
    `stage1.conv0`. In other symbols underscores mean nothing certain, so each node is a layer.
    """
    if not any(node.name.endswith("_fwd") for node in symbol.nodes):
        return {node.name: (EnclosingModule(node.name, node.op),) for node in symbol.nodes}
    parts = {node.name: _parts(node) for node in symbol.nodes}
    firsts = {tuple(path[:-1][:1]) for path in parts.values()}
    # A prefix that all nodes share is the network's own.
    root = len(firsts.pop()) if len(firsts) == 1 else 0
    return {
        name: tuple(
            EnclosingModule(".".join(path[root : end + 1])) for end in range(root, len(path))
        )
        for name, path in parts.items()
    }


def _parts(node: Node) -> list[str]:
    name = node.name.removesuffix("_fwd") or node.name
    # A node that the author left unnamed is called after its operator, underscores and all.
    own = re.search(rf"(?:^|(?<=_)){re.escape(node.op.lower())}\d+$", name)
    blocks = _SEPARATOR.split(name[: own.start()] if own else name)
    return [part for part in (*blocks, own[0] if own else "") if part][:DEEPEST] or [name]


def weight_path(name: str, reader: Node, layer: str) -> str:
    """`conv1.weight` for `conv1_weight`, whose first reader is in `layer`."""
    prefix = reader.name.removesuffix("_fwd") + "_"
    if name.startswith(prefix) and name != prefix:
        return f"{layer}.{name.removeprefix(prefix)}"
    role = _ROLE.search(name)
    parent = layer.rpartition(".")[0]
    if role and parent and name[: role.start()].endswith(parent.replace(".", "_") + "_"):
        return f"{parent}.{role[0]}"
    return f"{layer}.{name}"
