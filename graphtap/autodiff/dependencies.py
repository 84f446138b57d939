"""Which values influence which, and so where a gradient flows and where it stops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphtap.autodiff.function_rules import ports
from graphtap.autodiff.registry import RULES
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import STOPS_GRADIENT
from graphtap.graph.facts import DataType, attribute
from graphtap.graph.layers import metadata


class Dependency(NamedTuple):
    """`node` makes `target` depend on the contents of `source`."""

    source: ir.Value
    target: ir.Value
    node: ir.Node
    # Whether a gradient passes back along it.
    differentiable: bool


class GradientPath:
    """The values and nodes, nested ones too, through which `sinks` send a gradient to `sources`."""

    def __init__(
        self, nodes: Sequence[ir.Node], sources: Iterable[ir.Value], sinks: Iterable[ir.Value]
    ) -> None:
        self.deps = _dependencies(nodes)
        differentiable = [dep for dep in self.deps if dep.differentiable]
        active = downstream(differentiable, sources)
        differentiable = [dep for dep in differentiable if dep.source in active]
        self.values = upstream(differentiable, active.intersection(sinks))
        self.nodes = dict.fromkeys(dep.node for dep in differentiable if dep.target in self.values)


def downstream(deps: Iterable[Dependency], values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and all that depends on them."""
    return _reach(((dep.source, dep.target) for dep in deps), values)


def upstream(deps: Iterable[Dependency], values: Iterable[ir.Value]) -> set[ir.Value]:
    """`values`, and all that they depend on."""
    return _reach(((dep.target, dep.source) for dep in deps), values)


def _reach(steps: Iterable[tuple[ir.Value, ir.Value]], start: Iterable[ir.Value]) -> set[ir.Value]:
    onward = defaultdict(list)
    for here, there in steps:
        onward[here].append(there)
    found = set(start)
    pending = list(found)
    while pending:
        new = set(onward.pop(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def _dependencies(nodes: Sequence[ir.Node]) -> list[Dependency]:
    every = [
        each
        for node in nodes
        for each in (*(n for g in topology.subgraphs(node) for n in topology.all_nodes(g)), node)
    ]
    # A call that has a rule comes after its body, and so takes its outputs over.
    maker = {value: node for node in every for value in ports(node)[1]}
    found = (dep for node in every for dep in _of_node(node))
    return [dep for dep in found if maker.get(dep.target, dep.node) is dep.node]


def _of_node(node: ir.Node) -> Iterator[Dependency]:
    if node.domain == "" and node.op_type in ("If", "Loop"):
        controls, passed = _branches(node) if node.op_type == "If" else _loop(node)
        yield from (Dependency(x, y, node, False) for x in controls if x for y in node.outputs)
        yield from (Dependency(x, y, node, True) for x, y in passed if x is not None)
        return
    inputs, outputs = ports(node)
    captured = [x for inner in topology.subgraphs(node) for x in topology.captures(inner)]
    skipped = operators.UNREAD_INPUT.get(node.op_type) if node.domain == "" else None
    # Comparisons, ArgMax and the like need no entry there: their types have no gradient.
    stepwise = operators.is_stepwise(node) and (node.domain, node.op_type) not in RULES
    stops = stepwise or node.meta.get(STOPS_GRADIENT) or metadata.STOP in node.metadata_props
    for index, x in enumerate([*inputs, *captured]):
        if x is not None and index != skipped:
            for y in outputs:
                if y is not None and _depends(node, index, y):
                    yield Dependency(x, y, node, not stops and _has_gradient(x, y, node))


def _depends(node: ir.Node, index: int, y: ir.Value) -> bool:
    """Whether output `y` depends on an input. A fused embedding counts tokens from its mask."""
    if node.op_type in operators.FUSED_EMBEDDINGS and y in node.outputs[1:2]:
        return index == 7
    return True


_Passed = tuple[Collection[ir.Value | None], list[tuple[ir.Value | None, ir.Value]]]


def _branches(node: ir.Node) -> _Passed:
    branches = [attribute(node, "then_branch"), attribute(node, "else_branch")]
    condition = facts.constant_of(topology.inputs_of(node)[0])
    possible = branches if condition is None else [branches[not condition.all()]]
    pairs = [pair for g in possible for pair in zip(g.outputs, node.outputs, strict=False)]
    return node.inputs, pairs


def _loop(node: ir.Node) -> _Passed:
    body = attribute(node, "body")
    pairs = list(zip(body.outputs[1:], node.outputs, strict=False))
    carried = zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs, strict=False)
    for first, before, after, last in carried:
        pairs += [(first, before), (after, before), (first, last)]
    return [*node.inputs[:2], body.outputs[0]], pairs


def _has_gradient(x: ir.Value, y: ir.Value, node: ir.Node) -> bool:
    """Whether a gradient passes from `y` to `x`: between floats, or quantised integers."""
    if y.dtype is None or y.dtype.is_floating_point():
        return True
    if not y.dtype.is_integer() or y.dtype == DataType.INT64:
        return False
    if operators.is_quantised_op(node.op_type):
        return y is node.outputs[0]
    return x.dtype is not None and x.dtype.is_integer()
