"""What a framework said of a model's layers and weights, kept in the metadata of its graph.

`docs/frameworks.md` gives the format. Metadata that does not fit it is ignored.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

LAYERS, SCOPE, VERSION = "graphtap.layers", "graphtap.scope", 1
# A node with this key passes no gradient back, as after `detach`.
STOP = "graphtap.stops_gradient"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


@dataclass
class DeclaredLayer:
    """A layer as its framework described it.

    `inputs` and `outputs` name the tensors of all its calls, in the order of its arguments.
    """

    type: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, int | float | str] = field(default_factory=dict)


@dataclass
class Declared:
    """The layers and weights of a model as its framework described them."""

    layers: dict[str, DeclaredLayer] = field(default_factory=dict)
    # Initializers that are the framework's parameters, and those that are not.
    weights: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)

    def store(self, graph: ir.Graph) -> None:
        graph.metadata_props[LAYERS] = json.dumps({"version": VERSION, **asdict(self)})


def declared(graph: ir.Graph) -> Declared:
    try:
        data = json.loads(graph.metadata_props[LAYERS])
        layers = {path: _layer(**layer) for path, layer in data["layers"].items()}
        found = Declared(layers, _texts(data["weights"]), _texts(data["constants"]))
        return found if data["version"] == VERSION else Declared()
    except _MALFORMED:
        return Declared()


def _layer(type: Any, inputs: Any, outputs: Any, settings: Any) -> DeclaredLayer:
    plain = {key: value for key, value in settings.items() if isinstance(value, int | float | str)}
    return DeclaredLayer(str(type), _texts(inputs), _texts(outputs), plain)


def _texts(items: Any) -> list[str]:
    return [str(item) for item in items]


def store_scope(node: ir.Node, modules: Iterable[tuple[str, str]]) -> None:
    """Record the path and type of each layer around the node, outermost first."""
    node.metadata_props[SCOPE] = json.dumps(list(modules))


def scope_of(node: ir.Node) -> list[tuple[str, str]] | None:
    try:
        return [(str(path), str(kind)) for path, kind in json.loads(node.metadata_props[SCOPE])]
    except _MALFORMED:
        return None
