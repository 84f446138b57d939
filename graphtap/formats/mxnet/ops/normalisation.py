"""Normalisation layers, in inference."""

from __future__ import annotations

import numpy as np

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.catalogue import BATCH_NORMS
from graphtap.formats.mxnet.ops.registry import (
    SymbolOp,
    Unsupported,
    lowers,
    rank,
    reshape,
    shape,
    sizes,
    with_shape,
)
from graphtap.graph.builder import Tensor
from graphtap.graph.shapes import dims

BATCH_NORM_EPSILON = 1e-3
# So many are stored in an export, for runtimes that want a constant scale.
_MOST_ONES = 2**16


def _only_output(op: SymbolOp) -> None:
    if len(op.node.outputs) > 1:
        raise Unsupported("output_mean_var")


@lowers(*BATCH_NORMS)
def _batch_norm(op: SymbolOp) -> Tensor:
    _only_output(op)
    x, axis = op[0], op.axis("axis", 1)
    gamma, *rest = (op.weight(index, shape(x)[axis]) for index in range(1, 5))
    if op.attrs.flag("fix_gamma", True):
        (count,) = shape(gamma)
        if isinstance(count, int) and count <= _MOST_ONES:
            gamma = x.like(np.ones(count))
        else:
            gamma = x.like(1).expand(gamma.shape)
    epsilon = op.attrs.number("eps", BATCH_NORM_EPSILON)
    x = x if rank(x) > 1 else x.unsqueeze([1])
    swap = [{1: axis, axis: 1}.get(a, a) for a in range(rank(x))]
    y = x.transpose(swap).op("BatchNormalization", gamma, *rest, epsilon=epsilon).transpose(swap)
    y = y if rank(op[0]) > 1 else y.squeeze([1])
    return y.op("Relu") if op.node.op.endswith("ReLU") else y


@lowers("InstanceNorm")
def _instance_norm(op: SymbolOp) -> Tensor:
    x = op.ranked(3, 4, 5)
    gamma, beta = (op.weight(index, shape(x)[1]) for index in (1, 2))
    return x.op("InstanceNormalization", gamma, beta, epsilon=op.attrs.number("eps", 1e-3))


def _standardised(x: Tensor, axes: list[int], epsilon: float) -> list[Tensor]:
    """The standardised tensor, with its mean and its standard deviation."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    deviation = ((centred * centred).mean(axes, keepdims=True) + epsilon).op("Sqrt")
    return [centred / deviation, mean, deviation]


@lowers("LayerNorm")
def _layer_norm(op: SymbolOp) -> list[Tensor]:
    x, axis, epsilon = op[0], op.axis("axis", -1), op.attrs.number("eps", 1e-5)
    gamma, beta = (op.weight(index, shape(x)[axis]) for index in (1, 2))
    after = rank(x) - axis - 1
    if not after and len(op.node.outputs) == 1:
        return [x.op("LayerNormalization", gamma, beta, axis=-1, epsilon=epsilon)]
    y, *moments = _standardised(x, [axis], epsilon)
    column = [-1] + [1] * after
    return [y * gamma.reshape(column) + beta.reshape(column), *moments][: len(op.node.outputs)]


@lowers("GroupNorm")
def _group_norm(op: SymbolOp) -> Tensor:
    """GroupNorm, which in MXNet 1 has a scale and a shift for each group, not for each channel."""
    _only_output(op)
    x, groups = op.ranked(3, 4, 5), op.attrs.integer("num_groups", 1, least=1)
    whole = dims.floor_divide(shape(x)[1], groups) * groups
    op.require(shape(x)[1], "equal", whole, f"cannot divide <found> channels into {groups} groups")
    gamma, beta = (op.weight(index, groups) for index in (1, 2))
    rows = x.op("Reshape", [0, groups, -1])
    y = rows.op("InstanceNormalization", gamma, beta, epsilon=op.attrs.number("eps", 1e-5))
    return reshape(y, sizes(x))


@lowers("L2Normalization")
def _l2_normalisation(op: SymbolOp) -> Tensor:
    x, mode = op[0], op.attrs.choice("mode", "instance channel spatial")
    axes = list(range(2 if mode == "spatial" else 1, 2 if mode == "channel" else rank(x)))
    if not axes or axes[-1] >= rank(x):
        raise NodeError(f"cannot normalise by {mode} a tensor with {rank(x)} axes")
    return x / ((x * x).sum(axes, keepdims=True) + op.attrs.number("eps", 1e-10)).op("Sqrt")


@lowers("LRN")
def _local_response(op: SymbolOp) -> Tensor:
    x, size = op.ranked(4), op.attrs.integer("nsize", least=1)
    if size % 2 == 0:
        raise NodeError(f"has nsize={size}, which is not odd")
    alpha, beta = op.attrs.number("alpha", 1e-4), op.attrs.number("beta", 0.75)
    y = x.op("LRN", size=size, alpha=alpha, beta=beta, bias=op.attrs.number("knorm", 2.0))
    return with_shape(y, shape(x))
