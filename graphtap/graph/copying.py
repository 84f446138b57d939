"""Copies of nodes, for inlining a function or computing a body again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.graph.facts import copy_facts
from graphtap.graph.topology import name_of


@dataclass
class Copier:
    """Copies nodes in order. A value that is not in `values` is read as it is, not copied.

    Copies have the facts of their originals. They belong to no graph until they are added to one.
    """

    rename: Callable[[str], str]
    values: dict[ir.Value, ir.Value | None] = field(default_factory=dict)
    # What a function's references to its attributes stand for.
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)

    def __getitem__(self, value: ir.Value | None) -> ir.Value | None:
        return None if value is None else self.values.get(value, value)

    def node(self, node: ir.Node) -> ir.Node:
        attributes = [a for a in map(self._attr, node.attributes.values()) if a is not None]
        copy = ir.Node(
            node.domain,
            node.op_type,
            [self[value] for value in node.inputs],
            attributes,
            overload=node.overload,
            outputs=[self._value(value) for value in node.outputs],
            name=self.rename(node.name or node.op_type),
            metadata_props=dict(node.metadata_props),
        )
        copy.meta.update(node.meta)
        return copy

    def _value(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name and self.rename(name_of(value)), shape=value.shape)
        copy_facts(value, copy)
        copy.const_value = value.const_value
        self.values[value] = copy
        return copy

    def _attr(self, attr: ir.Attr) -> ir.Attr | None:
        if attr.is_ref():
            given = self.attributes.get(attr.ref_attr_name or "")
            if given is None or given.value is None:
                return None
            attr = ir.Attr(attr.name, given.type, given.value)
        if attr.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attr.name, self._graph(attr.value))
        return attr

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._value(value) for value in graph.inputs]
        initializers = [self._value(value) for value in graph.initializers.values()]
        nodes = [self.node(node) for node in graph]
        outputs = [copy for value in graph.outputs if (copy := self[value]) is not None]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)


def expand_call(
    call: ir.Node, function: ir.Function, rename: Callable[[str], str]
) -> tuple[list[ir.Node], Sequence[ir.Value | None]]:
    """The nodes of `function` applied to the inputs of `call`, and their results."""
    given: list[ir.Value | None] = [*call.inputs, *[None] * len(function.inputs)]
    copier = Copier(
        rename,
        dict(zip(function.inputs, given, strict=False)),
        {**function.attributes, **call.attributes},
    )
    return [copier.node(node) for node in function], [copier[value] for value in function.outputs]
