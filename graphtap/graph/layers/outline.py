"""A model's tensors, layers and weights, as plain records under the names that users know."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.kinds import Kind, kinds
from graphtap.graph.layers.metadata import Declared, declared
from graphtap.graph.layers.parameters import Parameter, parameters
from graphtap.graph.layers.scopes import EnclosingModule, Scope, scopes
from graphtap.graph.names import public_name
from graphtap.graph.protos import FOREIGN_TYPE
from graphtap.graph.shapes import dims
from graphtap.graph.topology import name_of

ROOT = "model"


@dataclass(frozen=True)
class TensorInfo:
    """An input or a node's output, as known before a run.

    `shape` holds numbers, formulas over the inputs' dynamic sizes, and None for unknown sizes; it
    is None if the rank is unknown. `producer` and `op` are None for an input. `kind` is `data`,
    `constant`, or `shape` for what depends on sizes alone. `container` is `sequence`, `optional`
    or `map` for what is not a plain tensor; `dtype` and `shape` are then its elements'.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    producer: str | None
    op: str | None
    layer: str
    kind: str
    container: str | None = None


@dataclass(frozen=True)
class Layer:
    """A module of the author's model. All but `path` and `type` are tuples of names.

    `nodes` and `parameters` include those of its children. `inputs` and `outputs` are the tensors
    of data that enter and leave it.
    """

    path: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    children: tuple[str, ...] = ()


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key that puts `layer.2` before `layer.10`."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(parts)]


class Outline:
    """A graph's tensors, layers and parameters, in forward order. Each table is made on demand."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph

    @functools.cached_property
    def kinds(self) -> dict[ir.Value, Kind]:
        return kinds(self.graph)

    @functools.cached_property
    def declared(self) -> Declared:
        return declared(self.graph)

    @functools.cached_property
    def values(self) -> dict[str, list[ir.Value]]:
        """Every value by its public name, which opposite branches of an If can share."""
        found = defaultdict(list)
        for value in topology.all_values(self.graph):
            found[public_name(value)].append(value)
        return dict(found)

    @functools.cached_property
    def scopes(self) -> dict[ir.Node, Scope]:
        found = scopes(self.graph, self.kinds)
        inside = [any(module.path == ROOT for module in scope) for scope in found.values()]
        if not any(inside):
            return found
        # A module called `model` is the root if it is the whole model, else `model.model`.
        other = () if all(inside) else (f"{ROOT}.{ROOT}",)
        return {
            node: tuple(
                EnclosingModule(path, module.type)
                for module in scope
                for path in (other if module.path == ROOT else (module.path,))
            )
            for node, scope in found.items()
        }

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        outputs = set(self.graph.outputs)
        return {
            name: self.describe(value)
            for name, (value, *_) in self.values.items()
            if not value.is_initializer() or value in outputs
        }

    def describe(self, value: ir.Value) -> TensorInfo:
        node, shape = value.producer(), facts.shape_of(value)
        scope = self.scopes[node] if node is not None else ()
        containers = {ir.SequenceType: "sequence", ir.OptionalType: "optional"}
        container = next(
            (text for t, text in containers.items() if isinstance(value.type, t)), None
        )
        return TensorInfo(
            name=public_name(value),
            dtype=None if value.dtype is None else value.dtype.numpy(),
            shape=None if shape is None else tuple(map(dims.shown, shape)),
            producer=None if node is None else node.name,
            op=None if node is None else node.op_type,
            layer=scope[-1].path if scope else ROOT,
            kind=self.kinds[value].name.lower(),
            container="map" if FOREIGN_TYPE in value.meta else container,
        )

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {p.path: p for p in parameters(self.graph, self.kinds, self.scopes)}

    @functools.cached_property
    def layers(self) -> dict[str, Layer]:
        members: dict[str, list[ir.Node]] = {ROOT: list(self.scopes)}
        children: dict[str, dict[str, None]] = defaultdict(dict)
        root = self.declared.layers.get(ROOT)
        types = {ROOT: root.type if root else _root_type(self.scopes)}
        # Constants often stand at the top of a file, and say nothing of the order of layers.
        for node in sorted(self.scopes, key=self._is_constant):
            parent = ROOT
            for module in self.scopes[node]:
                if module.path not in members:
                    children[parent][module.path] = None
                members.setdefault(module.path, []).append(node)
                types[module.path] = types.get(module.path) or module.type
                parent = module.path
        weights = defaultdict(list)
        for parameter in self.parameters.values():
            for reader in parameter.readers:
                weights[reader].append(parameter.path)
        layers = {}
        for path, nodes in members.items():
            layers[path] = Layer(
                path,
                types[path] or ("" if children[path] else self._operators(nodes)),
                *self._end_names(path, nodes),
                tuple(map(name_of, nodes)),
                tuple(dict.fromkeys(p for node in nodes for p in weights.get(name_of(node), ()))),
                tuple(children[path]),
            )
        return layers

    @functools.cached_property
    def fused(self) -> dict[str, list[str]]:
        """For each convolution that an exporter folded into a batch normalisation, that layer."""
        return {
            owner: [weight.layer]
            for weight in self.parameters.values()
            if weight.layer and "BatchNorm" in self.layers[weight.layer].type
            if (owner := weight.path.rpartition(".")[0]) and owner not in self.layers
        }

    def _end_names(
        self, path: str, nodes: list[ir.Node]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        if path == ROOT:
            return _names(self.graph.inputs), _names(self.graph.outputs)
        # A framework knows a layer's true arguments and results, unless a cut has removed some.
        stated = self.declared.layers.get(path)
        if stated and all(name in self.values for name in stated.inputs + stated.outputs):
            return tuple(stated.inputs), tuple(stated.outputs)
        inputs, outputs = self._ends(nodes)
        return _names(inputs), _names(outputs)

    def _is_constant(self, node: ir.Node) -> bool:
        return all(self.kinds[value] is Kind.CONSTANT for value in node.outputs)

    def _operators(self, nodes: Iterable[ir.Node]) -> str:
        work = [n.op_type for n in nodes if any(self.kinds[v] is Kind.DATA for v in n.outputs)]
        return "+".join(work) if len(work) <= 3 else ""

    def _ends(self, nodes: list[ir.Node]) -> tuple[list[ir.Value], list[ir.Value]]:
        """The data that enters and leaves some nodes. Their branches and bodies count as theirs."""
        bodies = {
            g for n in nodes for body in topology.subgraphs(n) for g in topology.all_graphs(body)
        }
        inside = {*nodes, *(node for body in bodies for node in body)}
        outer = [node for node in nodes if node.graph not in bodies]
        inputs = [
            value
            for node in outer
            for value in topology.reads(node)
            if value.producer() not in inside and self.kinds[value] is Kind.DATA
        ]
        made = [value for node in outer for value in topology.outputs_of(node)]
        leaving = [
            value
            for value in made
            if value.is_graph_output()
            or any(
                n not in inside and n.op_type not in operators.SHAPE_READERS
                for n in value.consumers()
            )
        ]
        leaving = leaving or [value for value in made if inside.isdisjoint(value.consumers())]
        highest = max((self.kinds[value] for value in leaving), default=Kind.DATA)
        return inputs, [value for value in leaving if self.kinds[value] is highest]


def _names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(public_name, values)))


def _root_type(scopes: Mapping[ir.Node, Scope]) -> str:
    for node in scopes:
        classes = node.metadata_props.get("pkg.torch.onnx.class_hierarchy", "")
        names = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
        if names.startswith("[''") and (match := re.match(r"\['[\w.]*?(\w+)'", classes)):
            return match[1]
    return ""
