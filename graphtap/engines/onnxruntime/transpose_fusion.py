"""Keeps clear of a fusion in which ONNX Runtime crashes the process while it opens a model.

It folds a Transpose of the batch axes into the MatMul that reads it. With a Cast between them, and
operands of different ranks, that is a segmentation fault. On a CPU, the runtime adds such a Cast
before every float16 MatMul. PyTorch's `batch_first` attention and LSTM both export this pattern.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from graphtap.errors import listing
from graphtap.graph import facts, operators, topology
from graphtap.graph.names import namer_for

OPTIMISER = "MatmulTransposeFusion"
# The runtime may remove these, or merge them with the Transpose or the MatMul.
_MERGED = operators.named("Cast Div Dropout Identity Mul Reshape Transpose")


def crashing_transposes(graph: ir.Graph) -> list[ir.Node]:
    """The Transpose nodes on which a default session may crash."""
    products = (x for x in topology.all_nodes(graph) if (x.domain, x.op_type) == ("", "MatMul"))
    found: dict[ir.Node, None] = {}
    for operands in map(topology.inputs_of, products):
        ranks = set(map(facts.rank_of, operands))
        if len(ranks) > 1 or None in ranks:
            found |= dict.fromkeys(node for value in operands for node in _transposes_before(value))
    return list(found)


def _transposes_before(operand: ir.Value) -> Iterator[ir.Node]:
    chain, value = list[ir.Node](), operand
    while (node := value.producer()) is not None and node.op_type in _MERGED:
        given = topology.inputs_of(node)
        value = given[node.op_type == "Mul" and facts.stored_tensor(given[0]) is not None]
        if node.op_type == "Reshape" and facts.rank_of(value) != facts.rank_of(node.outputs[0]):
            break
        chain.append(node)
    transposes = [node for node in chain if node.op_type == "Transpose"]
    has_cast = operand.dtype in facts.HALF_TYPES or any(node.op_type == "Cast" for node in chain)
    if has_cast and (len(transposes) > 1 or any(map(_moves_first_axis_back, transposes))):
        yield transposes[0]


def _moves_first_axis_back(transpose: ir.Node) -> bool:
    order = list(facts.attribute(transpose, "perm", ()))
    return len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)) and 0 in order[-2:]


def prevent_fusion(graph: ir.Graph) -> None:
    """Copy the result of each such Transpose, in place, so that a default session opens the graph.

    The copy is a Concat of one tensor, which every provider runs and the optimiser keeps.
    """
    free = namer_for(graph)
    for node in crashing_transposes(graph):
        [value] = node.outputs
        uses, name = list(value.uses()), free(f"{node.name}/copy")
        copy = ir.Node("", "Concat", [value], [ir.AttrInt64("axis", 0)], name=name)
        copy.metadata_props.update(node.metadata_props)
        [result] = copy.outputs
        result.name, result.type, result.shape = name, value.type, value.shape
        facts.set_facts(result, facts.shape_of(value))
        topology.graph_of(node).insert_after(node, copy)
        for reader, index in uses:
            reader.replace_input_with(index, result)


def notes(graph: ir.Graph) -> list[str]:
    """A note if the model was opened without the fusion, since the user's own session has it."""
    names = list(map(topology.name_of, crashing_transposes(graph)))
    note = (
        f"A default session of ONNX Runtime may crash as it fuses {listing(names, 2)} with a "
        f"MatMul. It opens with `disabled_optimizers=[{OPTIMISER!r}]`, as it was opened here."
    )
    return [note] if names else []
