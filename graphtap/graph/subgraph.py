"""Part of a graph: the nodes and tensors behind or after some tensors, and a part as a model."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator

import onnx_ir as ir

from graphtap.graph import facts, operators, topology
from graphtap.graph.copying import Copier
from graphtap.graph.topology import name_of

# `excerpt` puts these before a tensor's name, for the input that replaces it and the one that
# scales it.
GIVEN, FACTOR = "graphtap/given:", "graphtap/factor:"


def nodes_behind(
    wanted: Iterable[ir.Value], given: Collection[ir.Value] = (), *, contents_only: bool = False
) -> set[ir.Node]:
    """The nodes that must run to compute `wanted` from `given`, without those nested in them.

    A tensor that is both wanted and given is computed. With `contents_only`, the search stops at
    nodes that only read a shape, and leaves them out.
    """
    found: set[ir.Node] = set()
    pending = list(wanted)
    while pending:
        node = pending.pop().producer()
        if node is None or node in found:
            continue
        if not (contents_only and node.op_type in operators.SHAPE_READERS):
            found.add(node)
            pending += [value for value in topology.reads(node) if value not in given]
    return found


def nodes_added(values: Iterable[ir.Value]) -> Iterator[tuple[set[ir.Node], bool]]:
    """For each tensor, its `nodes_behind`, and whether it follows from the tensor before.

    If it follows, only the nodes that it adds are given, so a chain takes linear time.
    """
    known: set[ir.Value] = set()
    last = None
    for value in values:
        nodes = set() if value in known else nodes_behind([value], known)
        follows = value is last or any(last in topology.reads(node) for node in nodes)
        if not follows:
            nodes, known = nodes_behind([value]), set()
        known.update(output for node in nodes for output in node.outputs)
        last = value
        yield nodes, follows


def in_order_behind(wanted: Iterable[ir.Value], given: Container[ir.Value] = ()) -> list[ir.Node]:
    """The nodes of `nodes_behind`, each after those that it reads. No other node is visited."""
    found: dict[ir.Node, None] = {}
    pending = [(node, False) for value in wanted if (node := value.producer())][::-1]
    while pending:
        node, ready = pending.pop()
        if ready:
            found[node] = None
        elif node not in found:
            reads = (value for value in reversed(topology.reads(node)) if value not in given)
            pending += [(node, True), *((n, False) for value in reads if (n := value.producer()))]
    return list(found)


def made_from(values: Iterable[ir.Value], given: Collection[ir.Value] = ()) -> set[ir.Value]:
    """`values`, and the tensors whose contents reach them. The search ends at `given` tensors."""
    found = set(values)
    nodes = nodes_behind(found.difference(given), given, contents_only=True)
    return found.union(*map(topology.reads, nodes))


def reached_by(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and the tensors of `graph` that their contents reach."""
    found = set(values)
    for node in topology.all_nodes(graph):
        inner = (value for body in topology.subgraphs(node) for value in body.outputs)
        read = (*topology.inputs_of(node), *inner)
        if node.op_type not in operators.SHAPE_READERS and not found.isdisjoint(read):
            found.update(node.outputs)
    return found


def excerpt(
    model: ir.Model,
    wanted: Collection[ir.Value],
    given: Collection[ir.Value],
    scaled: Collection[ir.Value] = (),
    by: str = "Mul",
) -> ir.Model:
    """A model that computes `wanted`, in which the consumers of `given` read new inputs instead.

    A tensor that is both wanted and given is still computed, from the given tensors before it. So
    one run tests many steps, each on inputs that did not come from the step before. Each tensor in
    `scaled` is multiplied by a further input, or meets it in the operator `by`. Weights are shared
    with `model`.
    """
    graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports), name="excerpt")
    copier, stand_ins, results = Copier(lambda name: name), {}, {}

    def new_input(prefix: str, like: ir.Value) -> ir.Value:
        value = ir.Value(name=prefix + name_of(like), type=like.type, shape=None)
        value.meta.update({**like.meta, "shape": None, "data": None})
        graph.inputs.append(value)
        return value

    def bring(value: ir.Value) -> None:
        if value in given:
            if value not in stand_ins:
                stand_ins[value] = new_input(GIVEN, value)
            copier.values[value] = stand_ins[value]
        elif value not in copier.values:
            copy = ir.Value(name=value.name, shape=value.shape, const_value=value.const_value)
            facts.copy_facts(value, copy)
            graph.register_initializer(copy)
            copier.values[value] = copy

    for node in in_order_behind(wanted, given):
        for value in topology.reads(node):
            bring(value)
        copy = copier.node(node)
        graph.append(copy)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old in scaled:
                new.name = f"graphtap/unscaled:{old.name}"
                product = ir.Node("", by, [new, new_input(FACTOR, old)], name=new.name)
                new = copier.values[old] = product.outputs[0]
                new.name = old.name
                facts.copy_facts(old, new)
                graph.append(product)
            results[old] = new
    for weight in (value for value in wanted if value.is_initializer()):
        bring(weight)
        results[weight] = copier[weight] or weight
    graph.outputs.extend(results[value] for value in wanted)
    return ir.Model(graph, ir_version=model.ir_version)
