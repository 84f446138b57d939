"""Formulas that exporters write out as several nodes, differentiated whole.

That takes fewer passes over memory than a rule for each node. It gives the tensors in between no
gradient, so the walk takes a shortcut only where none of them is asked for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.helpers.normalisation import through_norm
from graphtap.autodiff.helpers.positions import swap_last
from graphtap.graph import facts, patterns
from graphtap.graph.builder import Tensor
from graphtap.graph.patterns import Match, Pattern


@dataclass
class Shortcut:
    """The nodes of one formula, with a rule for their gradient as a whole.

    `backward` takes the gradient of the first of `nodes`, and gives that of each of `inputs`.
    """

    nodes: list[ir.Node]
    constants: list[ir.Value]
    inputs: Sequence[ir.Value]
    backward: Callable[[Tensor], Sequence[Tensor | None]]


def _gelu(y: ir.Value, match: Match) -> Shortcut | None:
    """`x * (1 + erf(t))`, where `t` is a multiple of `x`, and either side may be scaled."""
    factor = match.factor("outer") * match.factor("inner")
    # Squares overflow in 16 bits.
    if y.dtype != facts.DataType.FLOAT or not math.isfinite(factor * match.factor("slope")):
        return None

    def backward(grad: Tensor) -> list[Tensor]:
        t, gate = grad.b[match["argument"]], grad.b[match["gate"]]
        result = grad * (gate + t * (math.log(2 / math.sqrt(math.pi)) - t * t).op("Exp"))
        return [result if factor == 1 else result * factor]

    return Shortcut(match.nodes, match.constants, [match["x"]], backward)


def _layer_norm(y: ir.Value, match: Match) -> Shortcut | None:
    """`d / sqrt(mean(d ** 2) + epsilon)`, where `d` is `x - mean(x)`.

    Its gradient reads `x` alone, which leaves the runtime free to fuse the forward nodes.
    """
    x, epsilon, axes = match["x"], match.number("epsilon"), _kept_axes(match.node("mean"))
    if not axes or axes != _kept_axes(match.node("variance")) or epsilon <= 0:
        return None
    return Shortcut(
        match.nodes,
        match.constants,
        [x],
        lambda grad: through_norm(grad, grad.b[x], None, axes, epsilon, centred=True)[:1],
    )


def _kept_axes(mean: ir.Node) -> list[int] | None:
    """The axes of a ReduceMean, if it keeps them with size 1."""
    return facts.int_argument(mean, 1) if facts.attribute(mean, "keepdims", 1) else None


def _attention(y: ir.Value, match: Match) -> Shortcut | None:
    """`softmax(logits) @ values`. The softmax's sum over keys equals one over features."""
    logits, weights, values = match["logits"], match["weights"], match["values"]
    rank, axis = facts.rank_of(weights) or 0, facts.attribute(match.node("weights"), "axis", -1)
    matrices = min(rank, facts.rank_of(values) or 0) >= 2
    # In 16 bits, the two sums round differently enough to leave noise where they should cancel.
    narrow = y.dtype not in (facts.DataType.FLOAT, facts.DataType.DOUBLE)
    if not matrices or axis not in (-1, rank - 1) or narrow or values in (weights, logits):
        return None

    def backward(grad: Tensor) -> list[Tensor | None]:
        p, v = grad.b[weights], grad.b[values]
        to_logits = p * (grad @ swap_last(v) - (grad * grad.b[y]).sum(-1, keepdims=True))
        # Transposing the narrow side is faster than transposing `p`.
        to_values = swap_last(swap_last(grad) @ p)
        return [unbroadcast(to_logits, p), unbroadcast(to_values, v)]

    return Shortcut(match.nodes, match.constants, [logits, values], backward)


# By the operator that each formula ends in.
_FORMULAS: dict[str, tuple[Pattern, Callable[[ir.Value, Match], Shortcut | None]]] = {
    "Mul": (patterns.SCALED_GELU, _gelu),
    "Div": (patterns.LAYER_NORM, _layer_norm),
    "MatMul": (patterns.SOFTMAX_PRODUCT, _attention),
}


def ending_in(node: ir.Node) -> Shortcut | None:
    """The shortcut for the formula whose last node is `node`, if there is one."""
    if node.op_type not in _FORMULAS:
        return None
    (pattern, make), y = _FORMULAS[node.op_type], node.outputs[0]
    for match in patterns.matches(pattern, y):
        if not any(part.domain for part in match.nodes) and (shortcut := make(y, match)):
            return shortcut
    return None
