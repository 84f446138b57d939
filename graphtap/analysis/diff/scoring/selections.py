"""Outputs that are lists of picked rows, as a detector's are after non-maximum suppression."""

from __future__ import annotations

import shlex

import onnx_ir as ir

from graphtap.analysis.diff.scoring.judged import JudgedTensors
from graphtap.graph import facts, operators, topology
from graphtap.graph.kinds import Kind, kinds

_SELECTIONS = operators.named("NonMaxSuppression TopK")


def advice(judged: JudgedTensors, score: str) -> str | None:
    """What to judge instead, if the score of this name is of rows that such a node has picked."""
    items = [x for x in judged.items if x.name in (score, score.split("[")[0])]
    selection = _selection_behind([judged.source.values[x.tensor] for x in items])
    if selection is None:
        return None
    kind = kinds(judged.source.standard.graph)
    given = (x for x in topology.inputs_of(selection) if facts.is_float(x) and kind[x] is Kind.DATA)
    options = " ".join(f"--on {shlex.quote(topology.name_of(value))}" for value in given)
    return (
        f"But {items[0].name} holds what {selection.op_type} picked, whose order and number can "
        f"change with the least rounding. To judge what it picks from, give `{options}`."
    )


def _selection_behind(values: list[ir.Value]) -> ir.Node | None:
    """The nearest one that no convolution or matrix product follows."""
    nodes = [node for value in values if (node := value.producer())]
    seen = set(nodes)
    for node in nodes:
        if node.op_type in _SELECTIONS:
            return node
        if node.op_type not in operators.PRODUCTS | operators.SHAPE_READERS:
            before = (x for value in topology.reads(node) if (x := value.producer()))
            nodes += (new := [x for x in dict.fromkeys(before) if x not in seen])
            seen.update(new)
    return None
