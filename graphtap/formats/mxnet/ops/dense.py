"""Products of matrices."""

from __future__ import annotations

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops.registry import (
    SymbolOp,
    Unsupported,
    dim_of,
    lowers,
    product,
    rank,
    reshape,
    shape,
    sizes,
)
from graphtap.graph.builder import Tensor

_INNER = "multiplies rows of <found> by columns of <wanted>"


@lowers("FullyConnected")
def _fully_connected(op: SymbolOp) -> Tensor:
    x, units = op[0], op.attrs.integer("num_hidden", least=1)
    if op.attrs.flag("flatten", True) and rank(x) != 2:
        x = x.op("Flatten", axis=1)
    weight = op.weight(1, units, shape(x)[-1])
    bias = None if op.attrs.flag("no_bias") else _bias(op, units)
    if rank(x) == 2:
        return x.op("Gemm", weight, bias, transB=1)
    y = x @ weight.transpose([1, 0])
    return y if bias is None else y + bias


def _bias(op: SymbolOp, units: int) -> Tensor:
    """A bias as a vector. One that was trained as a sparse array is stored as a column."""
    column = rank(op.scope.tensor(op.node.inputs[2], (units,))) == 2
    return op.weight(2, units, 1).reshape([units]) if column else op.weight(2, units)


@lowers("dot")
def _dot(op: SymbolOp) -> Tensor:
    """Contracts the last axis of the first input with the first axis of the second."""
    a, b = op.inputs
    if op.attrs.flag("transpose_a"):
        a = a.transpose([*range(1, rank(a)), 0])
    if op.attrs.flag("transpose_b"):
        b = b.transpose([rank(b) - 1, *range(rank(b) - 1)])
    op.require(shape(a)[-1], "equal", shape(b)[0], _INNER)
    if rank(b) == 2:
        return a @ b
    y = a @ reshape(b, [b.size(0), product(sizes(b)[1:])])
    return reshape(y, sizes(a)[:-1] + sizes(b)[1:] or [1])


@lowers("batch_dot", "_linalg_gemm2")
def _batch_dot(op: SymbolOp) -> Tensor:
    def matrices(x: Tensor, flag: str) -> Tensor:
        last = rank(x) - 1
        return x.transpose([*range(last - 1), last, last - 1]) if op.attrs.flag(flag) else x

    if not rank(op[0]) == rank(op[1]) > 1:
        raise NodeError("needs two stacks of matrices with as many axes")
    if op.axis("axis", -2) != rank(op[0]) - 2:
        raise Unsupported("axis")
    a, b = matrices(op[0], "transpose_a"), matrices(op[1], "transpose_b")
    op.require(shape(a)[-1], "equal", shape(b)[-2], _INNER)
    for left, right in zip(shape(a)[:-2], shape(b)[:-2], strict=True):
        op.require(right, "equal", left, "multiplies <wanted> matrices by <found>")
    alpha = op.attrs.number("alpha", 1.0)
    return a @ b if alpha == 1 else (a @ b) * alpha


def _heads(op: SymbolOp, part: int) -> Tensor:
    """Queries, keys or values, as (samples × heads) × steps × features.

    They come as steps × samples × (heads × 3 × features).
    """
    x, heads = op.ranked(3), op.attrs.integer("heads", least=1)
    steps, count, width = sizes(x)
    features = width // (3 * heads)
    message = "cannot divide <found> features among its heads"
    op.require(shape(x)[2], "equal", dim_of(features) * 3 * heads, message)
    parts = reshape(x, [steps, count * heads, 3, features])
    return parts.op("Gather", part, axis=2).transpose([1, 0, 2])


@lowers("_contrib_interleaved_matmul_selfatt_qk")
def _attention_scores(op: SymbolOp) -> Tensor:
    queries, keys = _heads(op, 0), _heads(op, 1)
    scale = op.b.ints(keys.size(2)).cast(keys.dtype).op("Sqrt")
    return (queries / scale) @ keys.transpose([0, 2, 1])


@lowers("_contrib_interleaved_matmul_selfatt_valatt")
def _attended(op: SymbolOp) -> Tensor:
    values, (steps, count, width) = _heads(op, 2), sizes(op[0])
    y = op.shaped(1, (*shape(values)[:2], shape(values)[1])) @ values
    return reshape(y.transpose([1, 0, 2]), [steps, count, width // 3])
