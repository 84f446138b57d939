"""What rules share to stay exact: wider types, masks, and guards for singular points."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphtap.autodiff.helpers.second_order import needs_exact_slopes
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

# Whether a slope that may be infinite went into a value, as a key of `Value.meta`.
_SINGULAR = "singular"
# These add up, or pick from, the elements of their first input.
_SUMMING = (
    operators.MOVES
    | operators.SLICES
    | operators.named("AveragePool Cast GlobalAveragePool ReduceMean ReduceSum")
)


def wide(x: Tensor) -> Tensor:
    """`x` in at least 32 bits. Counts and squares overflow in 16, and some kernels are missing."""
    return x if x.dtype == DataType.DOUBLE else x.cast(DataType.FLOAT)


def masked(grad: Tensor, keep: Tensor) -> Tensor:
    """`grad` with zeros outside `keep`. A product would turn an infinite `grad` to NaN there."""
    return grad.b.where(keep, grad, 0)


def gated(grad: Tensor, keep: Tensor) -> Tensor:
    """Like `masked`, for the irregular masks of activations, on which Where is 7 times slower."""
    return masked(grad, keep) if may_be_singular(grad) else grad * keep.cast(grad.dtype)


def guarded(grad: Tensor, result: Tensor, outside: Tensor | None = None) -> Tensor:
    """`result`, which is `grad` times a slope, with 0 where `grad` is 0, whatever the slope.

    It is also 0 at the mask `outside`.
    """
    zero = grad.equal(0)
    if needs_exact_slopes(grad.b):
        # Where the slope is finite, the result is 0 already, and it still changes with `grad`.
        zero = zero & result.op("IsNaN")
    result = grad.b.where(zero if outside is None else zero | outside, 0, result)
    result.value.meta[_SINGULAR] = True
    return result


def may_be_singular(grad: Tensor) -> bool:
    """Whether a gradient may be infinite: it comes from a `guarded` one, or from a nested graph."""
    seen, pending = {grad.value}, [grad.value]
    while pending:
        value = pending.pop()
        known, node = value.meta.get(_SINGULAR), value.producer()
        hidden = node.op_type in ("If", "Loop") if node else value.graph is not grad.b.root
        if known or hidden:
            grad.value.meta[_SINGULAR] = True
            return True
        if known is None and node is not None:
            fresh = set(filter(None, node.inputs)) - seen
            seen |= fresh
            pending += fresh
    for value in seen:
        value.meta[_SINGULAR] = False
    return False


def divided(grad: Tensor, by: Tensor) -> Tensor:
    """`grad / by`, with 0 / 0 as 0."""
    return grad / by if never_zero(by) else guarded(grad, grad / by)


def nonzero(x: Tensor) -> Tensor:
    """`x` with ones in place of zeros."""
    return x.b.where(x.equal(0), 1, x)


def never_zero(x: Tensor) -> bool:
    """Whether `x` provably holds no zero, so that a guard, which is slow, can be left out."""
    if x.constant is not None:
        return bool(np.all(x.constant != 0))
    return _is_positive(x, strictly=True, depth=8)


def _is_positive(x: Tensor, strictly: bool, depth: int) -> bool:
    """Whether `x` provably is positive, or if not `strictly` at least 0.

    This recognises the denominators of normalisations, such as `sqrt(mean(x ** 2) + epsilon)`.
    """
    if x.constant is not None:
        return bool(np.all(x.constant > 0 if strictly else x.constant >= 0))
    node = x.value.producer()
    if node is None or node.domain or not depth:
        return False
    args = [None if value is None else x.b[value] for value in node.inputs]

    def holds(index: int, strictly: bool = strictly) -> bool:
        arg = args[index] if index < len(args) else None
        return arg is not None and _is_positive(arg, strictly, depth - 1)

    match node.op_type, args:
        case "Sqrt" | "ReduceMean" | "Identity" | "Expand" | "Reshape" | "Unsqueeze", _:
            return holds(0)
        case "Add", _:
            return (holds(1) and holds(0, False)) or (strictly and holds(0) and holds(1, False))
        case "Clip", [_, _] | [_, _, None]:
            return holds(1)
        case "Mul", [Tensor() as a, Tensor() as b]:
            return not strictly and a.value is b.value
        case "Pow", [_, Tensor(constant=np.ndarray() as power)]:
            return not strictly and bool(np.all(power == 2))
        case "Abs" | "Exp" | "Relu" | "Sigmoid" | "ReduceL2" | "ReduceSumSquare", _:
            return not strictly
    return False


def is_sum_of_squares(value: ir.Value, depth: int = 8) -> bool:
    """Whether a tensor provably is a sum of squares, whose slope is zero wherever it is zero."""
    node = value.producer()
    if node is None or node.domain or not depth:
        return False
    inputs = topology.inputs_of(node)
    known = [facts.constant_of(x) for x in inputs]
    match node.op_type, known:
        case "Pow", [_, np.ndarray() as power]:
            return bool(np.all(power == 2))
        case "Mul", [None, None]:
            return inputs[0] is inputs[1]
        case "Mul" | "Div", [None, _] | [_, None] if any(k is not None for k in known):
            scaled = inputs[1] if known[1] is None and node.op_type == "Mul" else inputs[0]
            return is_sum_of_squares(scaled, depth - 1)
        case "Add" | "Sum", _:
            return all(is_sum_of_squares(x, depth - 1) for x in inputs)
        case op, _ if op in _SUMMING:
            return is_sum_of_squares(inputs[0], depth - 1)
    return node.op_type == "ReduceSumSquare"
