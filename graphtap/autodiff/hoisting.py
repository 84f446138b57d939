"""Moves the weights of branches and bodies to the main graph.

There, a weight has one gradient, summed over all iterations, and copies of a body share it.
"""

from __future__ import annotations

import onnx_ir as ir

from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder
from graphtap.graph.topology import name_of
from graphtap.plan import Plan

_HOISTED = "hoisted"


def hoisted(value: ir.Value) -> ir.Value:
    """The value of the main graph that holds a weight."""
    held: ir.Value = value.meta.get(_HOISTED, value)
    return held


def hoist_weights(root: ir.Graph, plan: Plan) -> None:
    """Move the nested weights in place. A selected one leaves an Identity of its name behind."""
    nested = list(topology.all_graphs(root))[1:]
    if not nested:
        return
    b, selected, asked = Builder(root), set(plan.values), set(plan.weight_grads)
    for graph in nested:
        constants = [n.outputs[0] for n in graph if (n.domain, n.op_type) == ("", "Constant")]
        for value in (*graph.initializers.values(), *constants):
            tensor, name, node = facts.stored_tensor(value), name_of(value), value.producer()
            if tensor is None or (node and tensor.size <= facts.SMALL and name not in asked):
                continue
            stays = name in selected or value.is_graph_output()
            held = ir.Value(name=b.name(f"hoisted/{name}") if stays else name)
            held.shape, held.const_value = ir.Shape(tensor.shape.numpy()), tensor
            facts.describe_constant(held, tensor)
            new = held
            if stays:
                with b.inside(graph):
                    copy = b.node("Identity", 1, b[held])
                graph.remove(copy)
                graph.insert_before(graph[0], copy) if len(graph) else graph.append(copy)
                new = copy.outputs[0]
                new.name, new.meta[_HOISTED] = name, held
            value.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.initializers.pop(name) if node is None else graph.remove(node, safe=True)
            root.initializers.add(held)
