"""Keeps the runtime from inferring the shapes that ONNX gets wrong.

A forward pass is seldom affected. A backward pass reads shapes, which the runtime folds to
constants.
"""

from __future__ import annotations

import onnx_ir as ir

from graphtap.autodiff.helpers.attention_heads import as_rank
from graphtap.graph import facts, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import attribute
from graphtap.graph.rewrites.upgrade import Step, rewrite_nodes


def guard_inference(graph: ir.Graph) -> None:
    """Rewrite the inputs of the affected nodes, in place."""
    rewrite_nodes(graph, _step_for)


def _step_for(node: ir.Node) -> Step | None:
    match node.op_type:
        case "DFT" if facts.int_argument(node, 1, default=[]) is None:
            # A length that is not a constant is taken for that of the input.
            return _hide_shape
        case "AveragePool" | "LpPool" | "MaxPool" if attribute(node, "auto_pad", "")[:4] == "SAME":
            # The runtime pads a dilated pool as if it were not dilated.
            return _hide_shape if max(attribute(node, "dilations") or [1]) > 1 else None
        case "Attention" if len(node.outputs) > 3:
            # Without ranks, the scores are taken for a scalar.
            return _state_ranks
    return None


def _hide_shape(b: Builder, node: ir.Node) -> None:
    x = b[topology.inputs_of(node)[0]]
    # No inference sees through a Squeeze whose axis is worked out at run time.
    size = b[b.node("Size", 1, x).outputs[0]]
    facts.set_facts(size.value, ())
    hidden = x.unsqueeze(0).op("Squeeze", (size * 0).reshape([1]))
    facts.copy_facts(x.value, hidden.value)
    node.replace_input_with(0, hidden.value)


def _state_ranks(b: Builder, node: ir.Node) -> None:
    rank = 3 if attribute(node, "q_num_heads") else 4
    for index, value in enumerate(node.inputs[:6]):
        if value is not None and index != 3:
            node.replace_input_with(index, as_rank(b[value], rank if index < 3 else 4).value)
