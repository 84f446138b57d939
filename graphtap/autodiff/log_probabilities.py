"""The logarithm of softmaxes that were sliced or joined, computed from their logits."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import onnx_ir as ir

from graphtap.autodiff.walk import Term, Walk
from graphtap.graph import operators, topology
from graphtap.graph.builder import Tensor, origin_of

# They copy elements exactly, so the logarithm may be taken before them.
_COPYING = (operators.MOVES | operators.SLICES | operators.CASTS) | operators.named(
    "Concat Tile GatherElements GatherND Compress DepthToSpace SpaceToDepth ReverseSequence"
)


def from_logits(y: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Term]]] | None:
    """`log(y)`, and a function that sends its gradient to the logits. None if `y` is no such copy.

    Unlike the logarithm of `y` itself, this stays finite where a probability rounds to zero.
    """
    b, before = y.b, len(y.b.graph)
    senders: dict[ir.Value, str] = {}

    def logarithm(value: ir.Value) -> Tensor | None:
        node = value.producer()
        if node is None or node.domain or node.op_type not in _COPYING | {"Softmax"}:
            return None
        inputs = [None if x is None else b[x] for x in node.inputs]
        op_type = "LogSoftmax" if node.op_type == "Softmax" else node.op_type
        sources = topology.inputs_of(node)[: None if op_type == "Concat" else 1]
        if op_type == "LogSoftmax":
            senders[sources[0]] = origin_of(node)
        else:
            inputs[: len(sources)] = logs = [logarithm(x) for x in sources]
            if any(log is None for log in logs):
                return None
        attributes = dict(node.attributes)
        return b.ops(op_type, len(node.outputs), *inputs, **attributes)[value.index() or 0]

    if (log_p := logarithm(y.value)) is None:
        return None
    nodes = list(itertools.islice(b.graph, before, None))

    def send_back(grad: Tensor) -> list[Term]:
        arrived = Walk(b, {}).run(nodes, senders, [(log_p.value, grad.cast(log_p.dtype))])
        return [Term(logits, part, senders[logits]) for logits, part in arrived.items()]

    return log_p, send_back
