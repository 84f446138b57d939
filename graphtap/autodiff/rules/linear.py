"""Matrix products and determinants."""

from __future__ import annotations

from graphtap.autodiff.broadcasting import unbroadcast
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import rank, rows, swap_last
from graphtap.autodiff.registry import Op, rule
from graphtap.graph.builder import Tensor


@rule("MatMul")
def matmul(op: Op, grad: Tensor) -> list[Tensor | None]:
    a, b, needs_a, needs_b = op[0], op[1], op.needs(0), op.needs(1)
    if b.rank == 2:
        return [
            grad @ swap_last(b) if needs_a else None,
            rows(a).op("Gemm", rows(grad), transA=1) if needs_b else None,
        ]
    left, right = a, b
    if min(a.rank or 0, b.rank or 0) < 2:
        # A vector is a matrix of one row on the left, and of one column on the right.
        left, right = _as_matrix(a, row=True), _as_matrix(b, row=False)
        batch = (left.shape.op("Size").op("Max", right.shape.op("Size"))) - 2
        grad = grad.reshape([grad.shape.slice(0, batch), left.size(-2), right.size(-1)])
    return [
        unbroadcast(grad @ swap_last(right), left).reshape_like(a) if needs_a else None,
        unbroadcast(swap_last(left) @ grad, right).reshape_like(b) if needs_b else None,
    ]


def _as_matrix(x: Tensor, row: bool) -> Tensor:
    axes = rank(x)
    if isinstance(axes, int):
        return x if axes > 1 else x.unsqueeze(0 if row else 1)
    missing = x.b.ints(1).expand([axes.equal(1)])
    return x.reshape([missing, x.shape] if row else [x.shape, missing])


@rule("Gemm")
def gemm(op: Op, grad: Tensor) -> list[Tensor | None]:
    a, b, c = op[0], op[1], op.optional(2)
    flip_a, flip_b = op.attr("transA", 0), op.attr("transB", 0)

    def times(x: Tensor, flip_x: int, y: Tensor, flip_y: int) -> Tensor:
        return x.op("Gemm", y, transA=flip_x, transB=flip_y, alpha=op.attr("alpha"))

    return [
        times(b, flip_b, grad, 1) if flip_a else times(grad, 0, b, not flip_b),
        times(grad, 1, a, flip_a) if flip_b else times(a, not flip_a, grad, 0),
        unbroadcast(grad, c) * op.attr("beta", 1.0) if c is not None and op.needs(2) else None,
    ]


@rule("Det")
def det(op: Op, grad: Tensor) -> Tensor:
    """The cofactors, as determinants. Unlike an inverse, they exist for a singular matrix too."""
    b, x, size = op.b, wide(op.input), op.input.size(-1)
    stack = x.reshape([grad.op("Size"), 1, size, size])
    places = b.arange(size)
    units = places.unsqueeze(1).equal(places).cast(x.dtype).unsqueeze(1)

    def row_of_cofactors(row: Tensor) -> list[Tensor]:
        return [b.where(places.equal(row).unsqueeze(1), units, stack).op("Det")]

    (cofactors,) = b.loop(size, [], row_of_cofactors)
    return cofactors.transpose([1, 0, 2]).reshape_like(x) * wide(grad).unsqueeze([-2, -1])
