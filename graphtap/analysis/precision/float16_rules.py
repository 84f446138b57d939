"""Which nodes must stay in float32 whatever the budget, and which should, to save casts."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import networkx as nx
import numpy as np
import onnx_ir as ir

from graphtap.analysis.precision.calibration import Range
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import DataType
from graphtap.graph.subgraph import reached_by
from graphtap.graph.topology import name_of

_LIMIT = float(np.finfo(np.float16).max)
# Unseen inputs may give larger values. A product is costly to leave wide, so it gets less room.
_MARGIN, _PRODUCT_MARGIN = 8, 2
# Attention masks hold the lowest float32, or -10,000, which fits.
_HUGE_MASK, _SMALL_MASK = -1e8, (-10_200, -9_800)
# Their floating-point inputs, from this place on, are sizes, coordinates or future indices.
_TAKE_INDICES = {
    **dict.fromkeys(("Ceil", "Floor", "Round", "Range", "NonMaxSuppression"), 0),
    **dict.fromkeys(("GridSample", "Resize", "RoiAlign", "Upsample"), 1),
}


def beyond_range(graph: ir.Graph, ranges: Mapping[str, Range]) -> dict[str, str]:
    """The reason of each node that makes or reads a tensor which float16 may not hold."""
    found = {}
    for node in (node for node in graph if node.op_type not in operators.SHAPE_READERS):
        margin = _PRODUCT_MARGIN if node.op_type in operators.PRODUCTS else _MARGIN
        for role, values in (("result", node.outputs), ("input", topology.reads(node))):
            for value in values:
                low, high = ranges.get(name_of(value), (0.0, 0.0))
                low = 0 if _SMALL_MASK[0] < low < _SMALL_MASK[1] and high < -low / 20 else low
                peak = max(high, -low) * (1 if value.is_initializer() else margin)
                if name_of(node) not in found and not peak <= _LIMIT:
                    found[name_of(node)] = _range_reason(role, low, high)
    return found


def _range_reason(role: str, low: float, high: float) -> str:
    if low < _HUGE_MASK and high < -low / 1e4:
        return f"its {role} holds a mask, which is too low for float16"
    peak = max(high, -low)
    where = "too near" if peak <= _LIMIT else "beyond"
    return f"its {role} reaches {peak:.3g}, {where} float16's limit of {_LIMIT:.0f}"


def index_arithmetic(graph: ir.Graph) -> dict[str, str]:
    """The reason of each node that computes on sizes, positions or coordinates."""
    starts = [
        x for x in graph.inputs if facts.is_float(x) or x.dtype in (DataType.UINT8, DataType.INT8)
    ]
    starts += [x for node in topology.all_nodes(graph) if _has_weight(node) for x in node.outputs]
    activations = reached_by(graph, starts)
    found = {
        name_of(node): "it computes on sizes, positions or masks"
        for node in graph
        if activations.isdisjoint(node.outputs)
    }
    pending, seen = [value for node in graph for value in _index_inputs(node)], set[ir.Node]()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or _has_weight(node) or node.op_type in operators.PRODUCTS:
            continue
        seen.add(node)
        found.setdefault(name_of(node), "it computes indices or coordinates")
        pending += filter(facts.is_float, topology.inputs_of(node))
    taking = (node for node in graph if any(not x.is_initializer() for x in _index_inputs(node)))
    return dict.fromkeys(map(name_of, taking), "it takes indices or coordinates") | found


def _index_inputs(node: ir.Node) -> list[ir.Value]:
    to = node.outputs[0].dtype if node.op_type in operators.CASTS else None
    first = 0 if to in (DataType.INT32, DataType.INT64) else _TAKE_INDICES.get(node.op_type)
    given = () if first is None else node.inputs[first:]
    return [value for value in given if value is not None and facts.is_float(value)]


def _has_weight(node: ir.Node) -> bool:
    """Whether a node reads a matrix of weights, such as a table of embeddings."""
    stored = (x for x in topology.inputs_of(node) if facts.is_float(x) and x.is_initializer())
    return any(sum(size != 1 for size in facts.shape_of(x) or ()) > 1 for x in stored)


def is_worth_narrowing(node: ir.Node) -> bool:
    """Whether a node, or one nested in it, is a product or has a matrix of weights."""
    inner = (x for graph in topology.subgraphs(node) for x in topology.all_nodes(graph))
    return any(x.op_type in operators.PRODUCTS or _has_weight(x) for x in (node, *inner))


def with_fewest_casts(
    graph: ir.Graph, narrowable: Mapping[ir.Node, Collection[ir.Value]], wide: Collection[str]
) -> set[str]:
    """The other nodes to leave in float32, so that the fewest tensors need a cast.

    `narrowable` has the tensors that each node would take or give in float16. A tensor needs a cast
    if its nodes are not all on one side, so this is a minimum cut. A tie goes to float16.
    """
    flow: nx.DiGraph[object] = nx.DiGraph()
    flow.add_nodes_from(["wide", "narrow"])

    def side(node: ir.Node | None, value: ir.Value) -> object:
        is_free = node is not None and value in narrowable.get(node, ()) and node.name not in wide
        return (
            "wide"
            if not is_free or node is None
            else "narrow"
            if is_worth_narrowing(node)
            else node
        )

    for value in _float_tensors(graph):
        readers = (
            x for x in value.consumers() if x.op_type not in ("Cast", *operators.SHAPE_READERS)
        )
        ends = {side(node, value) for node in (value.producer(), *readers)}
        flow.add_edge((value, 0), (value, 1), capacity=1)
        for end in ends | ({"wide"} if value.is_graph_output() else set()):
            flow.add_edges_from([(end, (value, 0)), ((value, 1), end)])
    # The cut gives the sink only what must be on its side.
    _, (_, kept) = nx.minimum_cut(flow, "narrow", "wide")
    return {name_of(node) for node in kept if isinstance(node, ir.Node)}


def _float_tensors(graph: ir.Graph) -> Iterator[ir.Value]:
    made = (value for node in graph for value in node.outputs if facts.stored_tensor(value) is None)
    return (value for value in (*graph.inputs, *made) if value.dtype == DataType.FLOAT)
