"""The pools and activations that a live model calls as functions, between its layers.

An exporter writes many of them as formulas, and puts transposes around a pool.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphtap.analysis.structure.operations import Operations, Settings
from graphtap.graph import facts, operators, patterns, topology
from graphtap.graph.subgraph import nodes_behind

# The longer formulas come first, since they hold the shorter ones.
_ACTIVATIONS = (
    ("GELU", patterns.ANY_GELU),
    ("Mish", patterns.ANY_MISH),
    ("SiLU", patterns.SILU),
    ("HardSwish", patterns.ANY_HARD_SWISH),
    ("HardSigmoid", patterns.ANY_HARD_SIGMOID),
    ("ReLU6", patterns.RELU6),
    ("SELU", patterns.SELU),
    ("ELU", patterns.ELU),
    ("LeakyReLU", patterns.LEAKY_RELU),
    ("Softplus", patterns.SOFTPLUS),
    ("LogSoftmax", patterns.SHIFTED_LOG_SOFTMAX),
    ("Softmax", patterns.SHIFTED_SOFTMAX),
)
_SPELLINGS = {"Relu": "ReLU", "LeakyRelu": "LeakyReLU", "PRelu": "PReLU"} | {
    op: op.upper() for op in ("Elu", "Selu", "Celu", "Gelu")
}
_GLOBAL_POOLS = {
    "ReduceMean": "GlobalAveragePool",
    "ReduceSum": "GlobalSumPool",
    "ReduceMax": "GlobalMaxPool",
}


class CalledFunction(NamedTuple):
    """One call of a pool or an activation. The last of its `nodes` gives the result."""

    type: str
    family: str
    settings: Settings
    nodes: list[ir.Node]


def called_functions(nodes: Sequence[ir.Node], operations: Operations) -> list[CalledFunction]:
    """The calls among the nodes that a layer runs itself, in forward order."""
    free, found = set(nodes), []
    for node in reversed(nodes):
        if node in free and (call := next(_calls_at(node, free, operations), None)):
            found.append(call._replace(nodes=[other for other in nodes if other in call.nodes]))
            free.difference_update(call.nodes)
    return found[::-1]


def _calls_at(
    node: ir.Node, free: Collection[ir.Node], operations: Operations
) -> Iterator[CalledFunction]:
    result, family = node.outputs[0], operations.family(node)
    for name, pattern in _ACTIVATIONS:
        for match in patterns.matches(pattern, result):
            if all(part in free for part in match.nodes):
                behind = nodes_behind([result], [match["x"]], contents_only=True)
                yield CalledFunction(name, "activation", {}, [n for n in behind if n in free])
    settings = operations.settings([node])
    if family == "activation":
        yield CalledFunction(_SPELLINGS.get(node.op_type, node.op_type), family, settings, [node])
    if _pools_positions(node) if node.op_type in _GLOBAL_POOLS else family == "pool":
        after = _finishing(node, free)
        divided = node.op_type == "ReduceSum" and any(n.op_type == "Div" for n in after)
        name = _GLOBAL_POOLS.get("ReduceMean" if divided else node.op_type, node.op_type)
        yield CalledFunction(name, "pool", settings, [node, *after])


def _pools_positions(reduction: ir.Node) -> bool:
    """Whether a reduction leaves only the samples and channels of images or volumes."""
    rank = facts.rank_of(topology.inputs_of(reduction)[0]) or 0
    return rank > 3 and len(facts.int_argument(reduction, 1, "axes") or ()) == rank - 2


def _finishing(pool: ir.Node, free: Collection[ir.Node]) -> list[ir.Node]:
    """The nodes that put a pool's result back in the model's layout, or make a sum a mean."""
    before = topology.inputs_of(pool)[0].producer()
    ops = {"Transpose"} if before is not None and before.op_type == "Transpose" else set()
    # JAX's average pool is a sum over the window, which its exporter writes as a mean, scaled.
    is_sum = pool.op_type == "ReduceSum" or (ops and pool.op_type == "AveragePool")
    found = [pool]
    while True:
        uses = found[-1].outputs[0].consumers()
        match [node for node in uses if node.op_type not in operators.SHAPE_READERS]:
            case [node] if node in free and (
                node.op_type in ops or (is_sum and node.op_type in ("Mul", "Div"))
            ):
                found.append(node)
                is_sum = is_sum and node.op_type != "Div"
                ops.discard(node.op_type)
            case _:
                return found[1:]
