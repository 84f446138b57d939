"""The reverse walk."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.registry import RULES, Op
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder, Tensor, origin_of
from graphtap.graph.copying import expand_call
from graphtap.graph.infer import Inference, schema_of
from graphtap.graph.protos import write_type

# The terms of each value's gradient, with the author's node that sent each one back.
Terms = dict[ir.Value, list[tuple[str, Tensor]]]


def total(terms: Iterable[tuple[str, Tensor]]) -> Tensor | None:
    tensors = [tensor for _, tensor in terms]
    return functools.reduce(Tensor.__add__, tensors) if tensors else None


class Walk:
    """Appends the gradients of `wanted` to the builder's graph."""

    def __init__(self, b: Builder, wanted: Iterable[ir.Value]) -> None:
        self.b = b
        # The values that depend on a wanted one. No other needs a gradient.
        self.active = set(wanted)
        self.grads: dict[ir.Value, Tensor] = {}
        self.missing: list[ir.Node] = []

    def run(self, nodes: Sequence[ir.Node], seeds: Iterable[tuple[ir.Value, Tensor]]) -> Terms:
        for node in nodes:
            if not self.active.isdisjoint(topology.reads(node)):
                self.active.update(filter(facts.is_float, node.outputs))
        terms: Terms = defaultdict(list)
        for value, seed in seeds:
            terms[value].append(("", seed))
        for node in reversed(nodes):
            with self.b.naming(f"grad/{node.name}"):
                grads = [total(terms.get(value, ())) for value in node.outputs]
                self.grads.update(
                    (v, g) for v, g in zip(node.outputs, grads, strict=True) if g is not None
                )
                if any(g is not None for g in grads) and not self.active.isdisjoint(
                    topology.reads(node)
                ):
                    for value, grad in self._step(node, grads):
                        terms[value].append((origin_of(node), grad))
        return terms

    def _step(self, node: ir.Node, grads: list[Tensor | None]) -> list[tuple[ir.Value, Tensor]]:
        rule = RULES.get((node.domain, node.op_type))
        if rule is None:
            return self._through_body(node, grads)
        b = self.b
        inputs = [None if value is None else b[value] for value in node.inputs]
        outputs = [b[value] if value.name else None for value in node.outputs]
        wanted = [value in self.active for value in node.inputs]
        found = rule.function(Op(b, node, inputs, outputs, wanted), *grads)
        results = [found] if found is None or isinstance(found, Tensor) else found
        sent = []
        for x, grad, needed in zip(inputs, results, wanted, strict=False):
            if x is not None and grad is not None and needed:
                grad = unbroadcast(grad, x) if rule.broadcasts else grad
                sent.append((x.value, b.shaped_like(grad, x)))
        return sent

    def _through_body(
        self, node: ir.Node, grads: list[Tensor | None]
    ) -> list[tuple[ir.Value, Tensor]]:
        """Compute an operator again as the function that defines it, and differentiate that."""
        function = _definition(node, self.b.root.opset_imports.get(node.domain, 1))
        if function is None:
            self.missing.append(node)
            return [(v, self.b[v]) for v in topology.inputs_of(node) if v in self.active]
        nodes, results = expand_call(
            node, function, lambda name: self.b.name(f"{node.name}/{name}")
        )
        inference = Inference(self.b.root.opset_imports)
        for inner in nodes:
            self.b.append(inner)
            inference.node(inner)
        seeds = [
            (v, g) for v, g in zip(results, grads, strict=False) if v is not None and g is not None
        ]
        terms = self.run(nodes, seeds)
        sums = {value: total(terms.get(value, ())) for value in topology.inputs_of(node)}
        return [(value, grad) for value, grad in sums.items() if grad is not None]


def _definition(node: ir.Node, opset: int) -> ir.Function | None:
    schema: Any = schema_of(node.op_type, node.domain, opset)
    if schema is None:
        return None
    fixed = [v for v in schema.function_opset_versions if v <= opset]
    varying = [v for v in schema.context_dependent_function_opset_versions if v <= opset]
    if varying:
        types = [onnx.TypeProto() if v is None else write_type(v, {}) for v in node.inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            max(varying),
            ir.serde.serialize_node(node).SerializeToString(),
            [proto.SerializeToString() for proto in types],
        )
    elif fixed:
        content = schema.get_function_with_opset_version(max(fixed))
    else:
        return None
    if not content:
        return None
    function = ir.serde.deserialize_function(onnx.FunctionProto.FromString(content))
    for name, attr in schema.attributes.items():
        if attr.default_value.name:
            function.attributes[name] = ir.serde.deserialize_attribute(attr.default_value)
    return function
