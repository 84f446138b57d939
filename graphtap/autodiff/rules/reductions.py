"""Reductions and running totals."""

from __future__ import annotations

from graphtap.autodiff.helpers.numerics import divided, guarded, masked, nonzero, wide
from graphtap.autodiff.helpers.positions import spread
from graphtap.autodiff.helpers.second_order import first_order_only, needs_exact_slopes
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


def _with_kept_axes(op: Op, reduced: Tensor) -> Tensor:
    """A tensor of the output's shape, made to broadcast against the input."""
    axes = op.optional(1)
    if axes is None or axes.dims == (0,) or op.attr("keepdims", 1):
        return reduced
    return reduced.unsqueeze(axes)


def _reduce_like(op: Op, op_type: str, x: Tensor) -> Tensor:
    """Reduce another tensor over the node's axes, and keep them."""
    return x.op(op_type, op.optional(1), noop_with_empty_axes=op.attr("noop_with_empty_axes"))


@rule("ReduceSum")
def reduce_sum(op: Op, grad: Tensor) -> Tensor:
    return spread(_with_kept_axes(op, grad), op.input)


@rule("ReduceMean")
def reduce_mean(op: Op, grad: Tensor) -> Tensor:
    count = op.input.op("Size") // grad.op("Size").op("Max", 1)
    share = wide(grad) / count.cast(wide(grad).dtype)
    return reduce_sum(op, share.cast(grad.dtype))


@rule("ReduceSumSquare")
def reduce_sum_square(op: Op, grad: Tensor) -> Tensor:
    return _with_kept_axes(op, grad * 2) * op.input


@rule("ReduceL1")
def reduce_l1(op: Op, grad: Tensor) -> Tensor:
    return _with_kept_axes(op, grad) * op.input.op("Sign")


@rule("ReduceL2")
def reduce_l2(op: Op, grad: Tensor) -> Tensor:
    """A vector of zeros gets zeros."""
    norm = wide(op.output)
    return _with_kept_axes(op, op.b.where(norm.equal(0), 0, wide(grad) / norm)) * wide(op.input)


@rule("ReduceLogSum")
def reduce_log_sum(op: Op, grad: Tensor) -> Tensor:
    total = _reduce_like(op, "ReduceSum", wide(op.input))
    return spread(divided(_with_kept_axes(op, wide(grad)), total), op.input)


@rule("ReduceLogSumExp")
def reduce_log_sum_exp(op: Op, grad: Tensor) -> Tensor:
    # exp(x - y) would be off by the rounding of y, which is large where x is.
    x, grad = wide(op.input), _with_kept_axes(op, wide(grad))
    weights = (x - _reduce_like(op, "ReduceMax", x)).op("Exp")
    return guarded(grad, weights * (grad / _reduce_like(op, "ReduceSum", weights)))


@rule(["ReduceMax", "ReduceMin"])
def reduce_extreme(op: Op, grad: Tensor) -> Tensor:
    """Elements that tie share the gradient equally."""
    x, grad = wide(op.input), _with_kept_axes(op, wide(grad))
    # The runtime may round a 16-bit output but not the input, and then nothing would equal it.
    best = (
        _with_kept_axes(op, op.output)
        if x.dtype == op.input.dtype
        else _reduce_like(op, op.node.op_type, x)
    )
    wins = x.equal(best) | x.op("IsNaN")
    return masked(grad / _reduce_like(op, "ReduceSum", wins.cast(x.dtype)), wins)


@rule("ReduceProd")
def reduce_prod(op: Op, grad: Tensor) -> Tensor:
    x = wide(op.input)
    factors, zero = nonzero(x), x.equal(0).cast(x.dtype)
    others = _reduce_like(op, "ReduceProd", factors) / factors
    result = _with_kept_axes(op, wide(grad)) * others
    other_zeros = _reduce_like(op, "ReduceSum", zero) - zero
    if not needs_exact_slopes(op.b):
        return masked(result, other_zeros.equal(0))
    # Beside one zero, the result is that zero times the rest, which keeps its slope.
    zeros = masked(x, x.equal(0))
    beside_one = masked(
        result * (_reduce_like(op, "ReduceSum", zeros) - zeros), other_zeros.equal(1)
    )
    return op.b.where(other_zeros.equal(0), result, beside_one)


@rule("CumSum")
def cumsum(op: Op, grad: Tensor) -> Tensor:
    backwards = not op.attr("reverse", 0)
    return wide(grad).op("CumSum", op[1], exclusive=op.attr("exclusive"), reverse=backwards)


@rule("CumProd")
def cumprod(op: Op, grad: Tensor) -> Tensor:
    x, axis, reverse = wide(op.input), op[1], op.attr("reverse")
    zero = x.equal(0)
    # Dividing by x gives the product of the other factors everywhere but at the first zero.
    first = zero & zero.cast(x.dtype).op("CumSum", axis, reverse=reverse).equal(1)
    without = op.b.where(first, 1, x).op(
        "CumProd", axis, exclusive=op.attr("exclusive"), reverse=reverse
    )
    elsewhere = cumsum(op, wide(grad) * wide(op.output)) / nonzero(x)
    result = op.b.where(first, cumsum(op, wide(grad) * without), elsewhere)
    return first_order_only(result, "CumProd")
