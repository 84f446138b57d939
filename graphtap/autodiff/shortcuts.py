"""Formulas that exporters write out as several nodes, differentiated whole.

That takes fewer passes over memory than a rule for each node. It gives the tensors in between no
gradient, so the walk takes a shortcut only where none of them is asked for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.helpers.positions import swap_last
from graphtap.autodiff.rules.layer_norms import through_norm
from graphtap.graph import facts, topology
from graphtap.graph.builder import Tensor


@dataclass
class Shortcut:
    """`backward` takes the gradient of the first of `nodes`, and gives that of each of `inputs`."""

    nodes: list[ir.Node]
    constants: list[ir.Value]
    inputs: Sequence[ir.Value]
    backward: Callable[[Tensor], Sequence[Tensor | None]]


class _Mismatch(Exception):
    pass


@dataclass
class _Match:
    """Reads a formula back from its result, and keeps the nodes and constants that it meets."""

    nodes: list[ir.Node] = field(default_factory=list)
    constants: list[ir.Value] = field(default_factory=list)

    def operands(self, value: ir.Value, op: str) -> list[ir.Value]:
        node = value.producer()
        if node is None or (node.domain, node.op_type) != ("", op):
            raise _Mismatch
        self.nodes.append(node)
        return topology.inputs_of(node)

    def number(self, value: ir.Value) -> float:
        if (known := _number(value)) is None:
            raise _Mismatch
        self.constants.append(value)
        return known

    def with_number(self, value: ir.Value, op: str) -> tuple[ir.Value, float]:
        """The two sides of an Add or Mul, of which one is a number."""
        a, b = self.operands(value, op)
        return (b, self.number(a)) if _number(b) is None else (a, self.number(b))

    def unscaled(self, value: ir.Value, until: ir.Value | None = None) -> tuple[ir.Value, float]:
        """`value` as a tensor and its factor."""
        node = value.producer()
        if value is until or node is None or not any(map(_number, topology.inputs_of(node))):
            return value, 1.0
        if node.op_type == "Div":
            x, divisor = self.operands(value, "Div")
            return x, 1 / self.number(divisor)
        return self.with_number(value, "Mul") if node.op_type == "Mul" else (value, 1.0)

    def mean(self, value: ir.Value) -> tuple[ir.Value, list[int]]:
        x = self.operands(value, "ReduceMean")[0]
        axes = facts.int_argument(self.nodes[-1], 1)
        if not axes or not facts.attribute(self.nodes[-1], "keepdims", 1):
            raise _Mismatch
        return x, axes

    def squared(self, value: ir.Value) -> ir.Value:
        op = "Pow" if _made_by(value, "Pow") else "Mul"
        x, other = self.operands(value, op)
        if self.number(other) != 2 if op == "Pow" else other is not x:
            raise _Mismatch
        return x


def _number(value: ir.Value) -> float | None:
    known = facts.constant_of(value)
    return None if known is None or known.ndim else float(known)


def _made_by(value: ir.Value, op: str) -> bool:
    node = value.producer()
    return node is not None and node.op_type == op


def _gelu(y: ir.Value, flipped: bool) -> Shortcut:
    """`x * (1 + erf(t))`, where `t` is a multiple of `x`, and either side may be scaled."""
    m = _Match()
    left, right = m.operands(y, "Mul")[:: -1 if flipped else 1]
    gate, outer = m.unscaled(right)
    erf, one = m.with_number(gate, "Add")
    (t,) = m.operands(erf, "Erf")
    x, _ = m.unscaled(t)
    same, inner = m.unscaled(left, until=x)
    # Squares overflow in 16 bits.
    if one != 1 or same is not x or y.dtype != facts.DataType.FLOAT:
        raise _Mismatch

    def backward(grad: Tensor) -> list[Tensor]:
        z = grad.b[t]
        result = grad * (grad.b[gate] + z * (math.log(2 / math.sqrt(math.pi)) - z * z).op("Exp"))
        return [result if outer * inner == 1 else result * (outer * inner)]

    return Shortcut(m.nodes, m.constants, [x], backward)


def _layer_norm(y: ir.Value) -> Shortcut:
    """`d / sqrt(mean(d ** 2) + epsilon)`, where `d` is `x - mean(x)`.

    Its gradient reads `x` alone, which leaves the runtime free to fuse the forward nodes.
    """
    m = _Match()
    centred, deviation = m.operands(y, "Div")
    variance, epsilon = m.with_number(m.operands(deviation, "Sqrt")[0], "Add")
    squares, axes = m.mean(variance)
    x, mean = m.operands(centred, "Sub")
    if m.squared(squares) is not centred or m.mean(mean) != (x, axes) or epsilon <= 0:
        raise _Mismatch
    return Shortcut(
        m.nodes,
        m.constants,
        [x],
        lambda grad: through_norm(grad, grad.b[x], None, axes, epsilon, centred=True)[:1],
    )


def _attention(y: ir.Value) -> Shortcut:
    """`softmax(logits) @ values`. The softmax's sum over keys equals one over features."""
    m = _Match()
    weights, values = m.operands(y, "MatMul")
    (logits,) = m.operands(weights, "Softmax")
    rank, axis = facts.rank_of(weights) or 0, facts.attribute(m.nodes[-1], "axis", -1)
    matrices = min(rank, facts.rank_of(values) or 0) >= 2
    # In 16 bits, the two sums round differently enough to leave noise where they should cancel.
    narrow = y.dtype not in (facts.DataType.FLOAT, facts.DataType.DOUBLE)
    if not matrices or axis not in (-1, rank - 1) or narrow or values in (weights, logits):
        raise _Mismatch

    def backward(grad: Tensor) -> list[Tensor | None]:
        p, v = grad.b[weights], grad.b[values]
        to_logits = p * (grad @ swap_last(v) - (grad * grad.b[y]).sum(-1, keepdims=True))
        # Transposing the narrow side is faster than transposing `p`.
        to_values = swap_last(swap_last(grad) @ p)
        return [unbroadcast(to_logits, p), unbroadcast(to_values, v)]

    return Shortcut(m.nodes, m.constants, [logits, values], backward)


# By the operator that each formula ends in.
_FORMULAS: dict[str, list[Callable[[ir.Value], Shortcut]]] = {
    "Mul": [lambda y: _gelu(y, False), lambda y: _gelu(y, True)],
    "Div": [_layer_norm],
    "MatMul": [_attention],
}


def ending_in(node: ir.Node) -> Shortcut | None:
    for formula in _FORMULAS.get(node.op_type, ()):
        try:
            return formula(node.outputs[0])
        except (_Mismatch, ZeroDivisionError):
            continue
    return None
