"""Copies the steps between chosen tensors into a model of their own."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.copying import Copier
from graphtap.graph.topology import name_of

# Put before a tensor's name, for the input that stands in for it and for the one that scales it.
GIVEN, FACTOR = "graphtap/given:", "graphtap/factor:"


def nodes_behind(wanted: Iterable[ir.Value], given: Collection[ir.Value]) -> set[ir.Node]:
    """The nodes that compute `wanted` from `given`. A tensor that is both is computed."""
    found: set[ir.Node] = set()
    pending = list(wanted)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += [value for value in topology.reads(node) if value not in given]
    return found


def excerpt(
    model: ir.Model,
    wanted: Collection[ir.Value],
    given: Collection[ir.Value],
    scaled: Collection[ir.Value] = (),
) -> ir.Model:
    """A model whose outputs are `wanted`, and in which what reads `given` reads new inputs.

    A tensor that is both is still computed, from the given tensors before it, so one run shows
    what each step makes of inputs that it did not get from the step before. Each of `scaled` is
    multiplied by a further input. Weights are shared with `model`.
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

    needed = nodes_behind(wanted, given)
    for node in (node for node in model.graph if node in needed):
        for value in topology.reads(node):
            bring(value)
        copy = copier.node(node)
        graph.append(copy)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if old in scaled:
                new.name = f"graphtap/unscaled:{old.name}"
                product = ir.Node("", "Mul", [new, new_input(FACTOR, old)], name=new.name)
                new = copier.values[old] = product.outputs[0]
                new.name = old.name
                facts.copy_facts(old, new)
                graph.append(product)
            results[old] = new
    graph.outputs.extend(results[value] for value in wanted)
    return ir.Model(graph, ir_version=model.ir_version)
