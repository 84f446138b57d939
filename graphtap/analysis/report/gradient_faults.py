"""Finds the node whose derivative first makes a gradient NaN or infinite."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.statistics.accumulator import Accumulator, arrays_in
from graphtap.analysis.statistics.checks import CHECKS, Alert
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.layers.outline import Outline
from graphtap.graph.names import public_name

_AT_ZERO = ("Sqrt", "Log", "Pow", "Reciprocal")
_AT_ONE = ("Asin", "Acos", "Acosh", "Atanh")


@dataclass(frozen=True)
class GradientCause:
    """The first `tensor` whose gradient is spoiled, and why. The node at fault gives `result`."""

    tensor: str
    result: str | None
    reason: str

    def first_in(self, alerts: Sequence[Alert]) -> list[Alert]:
        """The alerts, with this cause at the head of the one on gradients."""
        return [
            Alert(a.title, a.grave, {self.tensor: a.found[self.tensor]} | a.found, self.reason)
            if a.title == CHECKS["non-finite"].title
            else a
            for a in alerts
        ]


def gradient_cause(
    outline: Outline,
    faulty: Collection[str],
    values: Mapping[str, Any],
    grads: Mapping[str, Any],
    forward: str | None,
) -> GradientCause:
    """The cause of the `faulty` gradients. `forward` is where the values' own NaN starts."""
    # The backward pass comes to the last tensor first, and all that reads it has finite gradients.
    tensor = next(name for name in reversed(outline.tensors) if name in faulty)
    readers = [
        node
        for value in outline.values[tensor]
        for node in value.consumers()
        if any(public_name(result) in grads for result in topology.outputs_of(node))
    ]

    def has(value: ir.Value, test: Callable[[Array], Any]) -> bool:
        arrays = arrays_in(values.get(public_name(value)))
        return any(np.any(test(x)) for x in arrays if x.dtype.kind == "f")

    def pole(node: ir.Node) -> str:
        operands = topology.inputs_of(node)
        if node.op_type in _AT_ZERO and has(operands[0], lambda x: x == 0):
            return "is infinite at zero"
        if node.op_type in _AT_ONE and has(operands[0], lambda x: np.abs(x) == 1):
            return "is infinite at ±1"
        if node.op_type == "Div" and has(operands[1], lambda x: x == 0):
            return "divides by zero"
        return ""

    touched = [*outline.values[tensor], *(v for n in readers for v in topology.reads(n))]
    touched += [value for node in readers for value in topology.outputs_of(node)]
    if forward and any(has(value, lambda x: ~np.isfinite(x)) for value in touched):
        return GradientCause(tensor, None, f"This follows from {forward!r}.")
    if not readers:
        return GradientCause(tensor, tensor, "It starts here, in the gradient of the objective.")
    suspects = list(filter(pole, readers)) or readers
    if suspects[1:]:
        names = " or ".join(f"{node.op_type} {node.name!r}" for node in suspects[:3])
        more = " or another reader" if suspects[3:] else ""
        return GradientCause(tensor, tensor, f"It starts in the derivative of {names}{more}.")
    (node,) = suspects
    incoming = Accumulator()
    incoming.add([grads.get(public_name(value)) for value in topology.outputs_of(node)])
    what = pole(node) or f"makes it from finite gradients of up to {incoming.peak:.3g} in size"
    reason = f"It starts in the derivative of {node.op_type} {node.name!r}, which {what}."
    return GradientCause(tensor, public_name(topology.outputs_of(node)[0]), reason)
