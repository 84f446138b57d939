"""One step of the walk: through an operator's rule, or through operators that define it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from graphtap.autodiff.algebra import conform, is_quantised_integer
from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.definitions import definition_of, write_out
from graphtap.autodiff.function_rules import ports
from graphtap.autodiff.helpers.second_order import lacks_second_order
from graphtap.autodiff.registry import RULES, STAND_INS, Op, Rule
from graphtap.errors import GradientError, GraphtapError, listing
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.facts import DataType

Grads = Sequence[Tensor | None]
# Gradients on their way back, each with the value that it belongs to.
Sent = list[tuple[ir.Value, Tensor]]


class Walker(Protocol):
    """What a step needs of `walk.Walk`. A step that adds forward nodes walks those in turn."""

    b: Builder
    originals: dict[ir.Value, ir.Value]
    withheld: list[tuple[ir.Node, ir.Value]]

    def original(self, value: ir.Value) -> ir.Value: ...

    def run(
        self,
        nodes: Sequence[ir.Node],
        sources: Iterable[ir.Value],
        seeds: Sent,
        inputs: Iterable[ir.Value] = (),
    ) -> dict[ir.Value, Tensor]: ...


def title(node: ir.Node) -> str:
    """The operator, with its domain if it is not the standard one."""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def check_rules(b: Builder, nodes: Iterable[ir.Node]) -> None:
    """Raise one error for all the nodes that cannot be differentiated."""
    missing: dict[str, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if operator := lacks_second_order(node):
            raise GradientError(
                f"the gradient of {operator} cannot be differentiated again. Take the second "
                "derivative at a tensor that comes after it."
            )
        key = node.domain, node.op_type
        known = key in RULES or key in STAND_INS or key in (("", "If"), ("", "Loop"))
        if not known and definition_of(b, node) is None:
            missing[title(node)].append(node)
    if not missing:
        return
    each = [f"{op} (at {listing(map(origin_of, found), 2)})" for op, found in missing.items()]
    first = next(iter(missing.values()))[0]
    domain = f", domain={first.domain!r}" if first.domain else ""
    raise GradientError(
        f"there is no gradient rule for {', '.join(each)}. Select only tensors that come after "
        f"{'them' if len(each) > 1 else 'it'}, or add a rule with "
        f"`@gt.rule({first.op_type!r}{domain})`."
    )


def op_of(b: Builder, node: ir.Node, live: Container[ir.Value]) -> Op:
    inputs, outputs = ([None if v is None else b[v] for v in side] for side in ports(node))
    return Op(b, node, inputs, outputs, [x is not None and x.value in live for x in inputs])


def _in_floats(op: Op) -> Op:
    """The node with its quantised integers cast to float, as for a MaxPool on uint8."""
    pairs = zip(op.inputs, op.wanted, strict=True)
    codes = {x.dtype for x, wanted in pairs if x is not None and wanted and is_quantised_integer(x)}
    inputs, outputs = (
        [x.cast(DataType.FLOAT) if x is not None and x.value.dtype in codes else x for x in side]
        for side in (op.inputs, op.outputs)
    )
    return Op(op.b, op.node, inputs, outputs, op.wanted)


def by_rule(walk: Walker, node: ir.Node, grads: Grads, live: set[ir.Value]) -> Sent:
    """Apply the operator's rule, and give each result the shape and type of its input."""
    rule, given = RULES[node.domain, node.op_type], op_of(walk.b, node, live)
    op = _in_floats(given)
    sent = []
    try:
        results = _as_list(rule.function(op, *grads), len(op.inputs), rule.built_in)
        for own, x, grad, wanted in zip(given.inputs, op.inputs, results, op.wanted, strict=True):
            if own is None or x is None or not wanted:
                continue
            if grad is None:
                walk.withheld.append((node, walk.original(own.value)))
            else:
                sent.append((own.value, conform(_fitted(grad, x, rule), x)))
    except GraphtapError:
        raise
    except Exception as cause:
        raise GradientError(
            f"the gradient rule for {title(node)} failed at node {origin_of(node)!r}: {cause}"
        ) from cause
    return sent


def _as_list(found: object, count: int, trusted: bool) -> list[Tensor | None]:
    """A rule's result, with one entry for each input.

    A `trusted` rule may also answer for optional inputs that the node leaves out.
    """
    results: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    for result in results:
        if result is not None and not isinstance(result, Tensor):
            raise TypeError(
                f"it returned {type(result).__name__}, not a tensor. Build each gradient from the "
                "tensors that the rule is given, or return None."
            )
    if not trusted and any(result is not None for result in results[count:]):
        raise ValueError(f"it returned {len(results)} gradients for {count} inputs.")
    return [*results, *[None] * count][:count]


def _fitted(grad: Tensor, x: Tensor, rule: Rule) -> Tensor:
    """`grad`, summed over broadcast axes. The result of a user's rule is checked as well."""
    if rule.broadcasts:
        grad = unbroadcast(grad, x)
    if rule.built_in or not facts.is_tensor(x.value):
        return grad
    if grad.value.type is not None and not facts.is_tensor(grad.value):
        raise TypeError(f"the gradient of the tensor {x.value.name!r} is not a tensor.")
    if grad.dims is not None and x.dims is not None:
        pairs = zip(grad.dims, x.dims, strict=False)
        if grad.rank != x.rank or any(type(a) is type(b) is int and a != b for a, b in pairs):
            raise ValueError(
                f"the gradient of {x.value.name!r} has shape {list(grad.dims)}, and the tensor has "
                f"{list(x.dims)}. If the operator broadcasts, pass `broadcasts=True`."
            )
    if grad.dims is not None and grad.dims == x.dims:
        return grad
    # The run fails here if the shapes differ, where a later sum would broadcast in silence.
    return grad.expand(x.shape).reshape(grad.shape).reshape(x.shape)


def by_definition(walk: Walker, node: ir.Node, grads: Grads, live: set[ir.Value]) -> Sent:
    """Compute an operator again from simpler ones, and differentiate those."""
    b, last = walk.b, walk.b.graph[-1]
    stand_in = STAND_INS.get((node.domain, node.op_type))
    results = write_out(b, node) if stand_in is None else stand_in(op_of(b, node, live))
    nodes = []
    for made in reversed(b.graph):
        if made is last:
            break
        nodes.append(made)
    seeds = []
    outputs = [results] if isinstance(results, Tensor) else results or []
    for index, (y, grad) in enumerate(itertools.zip_longest(outputs, grads)):
        if grad is None:
            continue
        if y is None:
            raise GradientError(
                f"{title(node)} node {origin_of(node)!r} has no gradient through its output "
                f"{index}. Add a rule with `@gt.rule`."
            )
        seeds.append((y.value, conform(grad, y)))
    sources = [value for value in topology.inputs_of(node) if value in live]
    return list(walk.run(nodes[::-1], sources, seeds).items())
