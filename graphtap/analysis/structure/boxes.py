"""A model as nested boxes: its layers, their nodes, and the arrows between the nodes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import onnx_ir as ir

from graphtap.analysis.structure.compute import Sizes
from graphtap.analysis.structure.operations import Settings
from graphtap.analysis.structure.tree import Module, Tree, stem
from graphtap.graph import topology
from graphtap.graph.kinds import Kind
from graphtap.graph.names import public_name

T = TypeVar("T")
_MOST_ENDS, _MOST_LISTS = 4, 2


@dataclass(eq=False, repr=False)
class Box:
    """A layer, a node, an input or output, or a group that is not in the model's own names.

    Only a box with nothing `inside` has `sources`. A layer of one node is such a box.
    """

    kind: Literal["layer", "node", "group", "input", "output"]
    # It is unique among the boxes of its kind.
    path: str
    # The layer's type, the node's operator, or what the group does.
    title: str
    family: str
    settings: Settings = field(default_factory=dict)
    inside: list[Box] = field(default_factory=list)
    sources: list[Box] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    # The shape of a node's first tensor, or of a layer's last, which follows its caches.
    shape: Sizes | None = None
    module: Module | None = None
    node: ir.Node | None = None
    # Its first node's place in forward order.
    place: int = 0

    def walk(self) -> Iterator[Box]:
        yield self
        for box in self.inside:
            yield from box.walk()

    def leaves(self) -> list[Box]:
        return [box for box in self.walk() if not box.inside]

    @property
    def is_end(self) -> bool:
        return self.family in ("input", "output")


def boxes_of(tree: Tree, sizes: Mapping[str, int]) -> Box:
    """The box of the whole model. What a box holds is in forward order."""
    graph, kinds = tree.source.model.graph, tree.source.outline.kinds
    places = {node: at for at, node in enumerate(tree.root.work)}
    made: dict[ir.Value, Box] = {}

    def holding(box: Box, values: Sequence[ir.Value]) -> Box:
        box.tensors = list(map(public_name, values))
        if values:
            box.shape = tree.shape(values[-1 if box.inside else 0], sizes)
        return box

    def with_node(box: Box, node: ir.Node) -> Box:
        box.node, box.place = node, places[node]
        made.update(dict.fromkeys(node.outputs, box))
        return holding(box, topology.outputs_of(node))

    def of_node(node: ir.Node) -> Box:
        family, settings = tree.operations.family(node), tree.operations.settings([node])
        return with_node(Box("node", topology.name_of(node), node.op_type, family, settings), node)

    def of_module(module: Module) -> Box:
        box = Box("layer", module.path, module.type, module.family, module.settings, module=module)
        if module.depth and not module.children and len(module.own) == 1:
            return with_node(box, module.own[0])
        parts, place = list(map(of_node, module.own)), 0
        # A layer of shape arithmetic alone has nothing to show.
        for child in (m for m in module.children if m.work or m.layer.parameters):
            parts.append(of_module(child))
            place = parts[-1].place = places[child.work[0]] if child.work else place
        box.inside = sorted(parts, key=lambda part: part.place)
        results = [tree.source.outline.values[name][0] for name in module.layer.outputs]
        if module.depth and not box.inside:
            made.update(dict.fromkeys(results, box))
        return holding(box, results)

    root = of_module(tree.root)
    inputs = {v: holding(Box("input", public_name(v), "Input", "input"), [v]) for v in graph.inputs}
    made |= inputs
    owners = topology.owners(graph)

    def behind(value: ir.Value | None) -> list[Box]:
        if value in made:
            return [made[value]]
        if value is None or kinds[value] is not Kind.DATA:
            return []
        # What enters a loop's body comes from before the loop.
        body = topology.graph_of(value)
        if body not in owners or not value.is_graph_input():
            return []
        given, place = owners[body].inputs, list(body.inputs).index(value)
        return behind(given[place]) if place < len(given) else []

    for box in root.leaves():
        if box.node is not None:
            results = [value for body in topology.subgraphs(box.node) for value in body.outputs]
            read = itertools.chain(*map(behind, [*box.node.inputs, *results]))
            box.sources = list(dict.fromkeys(read))
    outputs = [
        holding(Box("output", public_name(v), "Output", "output", sources=behind(v)), [v])
        for v in dict.fromkeys(graph.outputs)
    ]
    root.inside = [*_by_stem(list(inputs.values())), *root.inside, *_by_stem(outputs)]
    return root


def numbered_together(ends: Mapping[str, T]) -> dict[str, list[T]]:
    """Inputs or outputs by name, with numbered ones, like a cache for each layer, in one list."""
    stems = {name: stem(name) if len(ends) > _MOST_ENDS else name for name in ends}
    if sum(count > 1 for count in Counter(stems.values()).values()) > _MOST_LISTS:
        stems = {name: "".join(text.partition("*")[:2]) for name, text in stems.items()}
    groups: dict[str, list[T]] = {}
    for name, end in ends.items():
        groups.setdefault(stems[name], []).append(end)
    return groups


def _by_stem(ends: list[Box]) -> list[Box]:
    groups = numbered_together({box.path: box for box in ends})
    return [
        Box("group", name, f"{len(same)} {same[0].kind}s", same[0].family, inside=same)
        if same[1:]
        else same[0]
        for name, same in groups.items()
    ]


def calls(module: Module) -> list[list[ir.Node]]:
    """A layer's nodes, in one list for each place where it is called, as a shared ReLU is."""
    if module.children:
        return [module.work]
    found: list[list[ir.Node]] = []
    for node in module.work:
        before = set(node.predecessors())
        joined = [call for call in found if not before.isdisjoint(call)]
        found = [call for call in found if call not in joined] + [[*itertools.chain(*joined), node]]
    return found if len({tuple(n.op_type for n in call) for call in found}) == 1 else [module.work]
