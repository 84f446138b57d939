"""The reverse walk: visits the nodes last to first, and sums the gradients that each sends back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphtap.autodiff import algebra, control_flow, shortcuts, steps
from graphtap.autodiff.dependencies import GradientPath
from graphtap.autodiff.function_rules import ports, sender
from graphtap.autodiff.registry import RULES
from graphtap.graph import topology
from graphtap.graph.builder import Builder, Tensor, origin_of


class Term(NamedTuple):
    """A part of the gradient of `value`, and the author's node that sent it back."""

    value: ir.Value
    grad: Tensor
    sender: str = ""


class Gradient(NamedTuple):
    """The gradient of a value, its parts, and the graph in which they are computed."""

    total: Tensor
    terms: list[Term]
    graph: ir.Graph


class Walk:
    """Appends gradients to the builder's graph, and keeps them in `gradients`."""

    def __init__(self, b: Builder, asked: Mapping[ir.Value, Sequence[frozenset[str]]]) -> None:
        self.b = b
        # The values whose gradients are read, with each group of nodes whose part is read too.
        self.asked = asked
        # By the value of the forward graph, even where a copy of it was walked.
        self.gradients: dict[ir.Value, Gradient] = {}
        self.originals: dict[ir.Value, ir.Value] = {}
        # The inputs for which a rule gave no gradient.
        self.withheld: list[tuple[ir.Node, ir.Value]] = []

    def run(
        self,
        nodes: Sequence[ir.Node],
        sources: Iterable[ir.Value],
        seeds: Sequence[tuple[ir.Value, Tensor] | Term],
        inputs: Iterable[ir.Value] = (),
    ) -> dict[ir.Value, Tensor]:
        """Send `seeds` back towards `sources`, and return what arrives outside `nodes`.

        `inputs` are the values that nothing but `nodes` reads, so their gradients are complete.
        """
        path = GradientPath(nodes, sources, (seed[0] for seed in seeds))
        steps.check_rules(self.b, path.nodes)
        terms: dict[ir.Value | None, list[Term]] = defaultdict(list)
        for seed in seeds:
            if seed[0] in path.values:
                terms[seed[0]].append(Term(*seed))
        for node in reversed(nodes):
            with self.b.naming(f"grad/{node.name}"):
                grads = [self._sum(terms.pop(value, [])) for value in ports(node)[1]]
                if node in path.nodes and any(grad is not None for grad in grads):
                    for term in self._send_back(node, grads, path):
                        terms[term.value].append(term)
        own = set(inputs)
        sums = ((parts[0].value, self._sum(parts, v in own)) for v, parts in terms.items())
        return {value: grad for value, grad in sums if grad is not None}

    def _send_back(self, node: ir.Node, grads: steps.Grads, path: GradientPath) -> list[Term]:
        shortcut = shortcuts.ending_in(node)
        if shortcut is None or grads[0] is None or not self._can_use(shortcut, path):
            sent = self._step(node, grads, path.values)
            return [Term(value, grad, sender(node, value)) for value, grad in sent]
        return [
            Term(x, algebra.conform(grad, self.b[x]), _consumers(shortcut, x)[0])
            for x, grad in zip(shortcut.inputs, shortcut.backward(grads[0]), strict=True)
            if grad is not None and x in path.values
        ]

    def _can_use(self, shortcut: shortcuts.Shortcut, path: GradientPath) -> bool:
        """Whether a shortcut gives every requested gradient that its nodes' own rules would."""
        splits = (
            len({name in group for name in _consumers(shortcut, x)}) > 1
            for x in shortcut.inputs
            for group in self.asked.get(self.original(x), ())
        )
        return (
            all(node in path.nodes and RULES["", node.op_type].built_in for node in shortcut.nodes)
            and not any(self.original(node.outputs[0]) in self.asked for node in shortcut.nodes[1:])
            and path.values.isdisjoint(shortcut.constants)
            and not any(splits)
        )

    def _step(self, node: ir.Node, grads: steps.Grads, live: set[ir.Value]) -> steps.Sent:
        key = node.domain, node.op_type
        if key == ("", "If"):
            return control_flow.through_branches(self, node, grads, live)
        if key == ("", "Loop"):
            return control_flow.through_loop(self, node, grads, live)
        return (steps.by_rule if key in RULES else steps.by_definition)(self, node, grads, live)

    def _sum(self, terms: list[Term], complete: bool = True) -> Tensor | None:
        """The sum of the terms. It is recorded as the gradient if no more can arrive."""
        grad = algebra.total(term.grad for term in terms)
        if grad is not None and complete:
            self.gradients[self.original(terms[0].value)] = Gradient(grad, terms, self.b.graph)
        return grad

    def gradient_of(self, value: ir.Value, readers: frozenset[str] | None = None) -> ir.Value:
        """The gradient of `value`, or the part that `readers` send, or zeros if none arrives."""
        b, found = self.b, self.gradients.get(value)
        if found is not None:
            with b.inside(found.graph):
                parts = (term.grad for term in found.terms if term.sender in (readers or ()))
                grad = found.total if readers is None else algebra.total(parts)
                if grad is not None:
                    local = grad.value.graph is found.graph
                    return grad.value if local else b.node("Identity", 1, grad).outputs[0]
        with b.inside(topology.graph_of(value)):
            return algebra.zeros_like(b[value]).value

    def original(self, value: ir.Value) -> ir.Value:
        """The value of the forward graph that `value` is a copy of, or `value` itself."""
        return self.originals.get(value, value)


def _consumers(shortcut: shortcuts.Shortcut, x: ir.Value) -> list[str]:
    return [origin_of(node) for node in shortcut.nodes[::-1] if x in node.inputs]
