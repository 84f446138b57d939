"""The fused activations, normalisations and products of ONNX Runtime's own domain."""

from __future__ import annotations

import numpy as np

from graphtap.autodiff.helpers.activations import gelu_slope, swish_slope, tanh_gelu_slope
from graphtap.autodiff.helpers.normalisation import through_norm
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import rows, swap_last
from graphtap.autodiff.helpers.unsupported import refuse, unsupported
from graphtap.autodiff.registry import Op, rule, stand_in
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

DOMAIN = "com.microsoft"


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@rule(["Gelu", "BiasGelu", "FastGelu"], DOMAIN, broadcasts=True)
def gelu(op: Op, grad: Tensor) -> list[Tensor]:
    slope = tanh_gelu_slope if op.node.op_type == "FastGelu" else gelu_slope
    return [grad * slope(_plus(op.input, op.optional(1)))] * len(op.inputs)


@rule("QuickGelu", DOMAIN)
def quick_gelu(op: Op, grad: Tensor) -> Tensor:
    return grad * swish_slope(op.input, op.attr("alpha", 1.702))


@rule(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], DOMAIN, broadcasts=True)
def skip_norm(
    op: Op,
    grad: Tensor | None,
    to_mean: Tensor | None = None,
    to_inverse: Tensor | None = None,
    to_sum: Tensor | None = None,
) -> list[Tensor]:
    centred = op.node.op_type == "SkipLayerNormalization"
    total = _plus(op[0] + op[1], op.optional(4 if centred else 3))
    to_total, to_scale, to_shift = through_norm(
        grad,
        op.b.shaped_like(total, op.input),
        op[2],
        -1,
        op.attr("epsilon", 1e-12),
        centred=centred,
        to_mean=to_mean if centred else None,
        to_inverse=to_inverse,
    )
    to_total = _plus(to_total, None if to_sum is None else wide(to_sum))
    return [to_total, to_total, to_scale, *[to_shift] * centred, to_total][: len(op.inputs)]


@stand_in("EmbedLayerNormalization", DOMAIN)
def embed_layer_norm(op: Op) -> list[Tensor | None]:
    ids, segments, places = op[0], op.optional(1), op.optional(8)
    places = op.b.arange(ids.size(1)) if places is None else places
    total = op[2].op("Gather", ids) + op[3].op("Gather", places)
    if segments is not None:
        total = total + op[4].op("Gather", segments)
    epsilon = op.attr("epsilon", 1e-12)
    return [total.op("LayerNormalization", op[5], op[6], epsilon=epsilon), None, total]


@stand_in("FusedGemm", DOMAIN)
def fused_gemm(op: Op) -> list[Tensor]:
    plain = {name: op.attr(name) for name in ("alpha", "beta", "transA", "transB")}
    product = op.b.op("Gemm", *op.inputs, **plain)
    settings = {name: op.attr(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return [product.op(op.attr("activation") or "Identity", **settings)]


@stand_in(["FusedMatMul", "TransposeMatMul"], DOMAIN)
def fused_matmul(op: Op) -> list[Tensor]:
    def arranged(x: Tensor, side: str) -> Tensor:
        if op.attr(f"transBatch{side}"):
            if x.rank is None:
                raise unsupported(op, f"transBatch{side} on a tensor of unknown rank")
            x = x.transpose([*range(1, x.rank - 1), 0, x.rank - 1])
        return swap_last(x) if op.attr(f"trans{side}") else x

    return [(arranged(op[0], "A") @ arranged(op[1], "B")) * op.attr("alpha", 1.0)]


@stand_in("MatMulNBits", DOMAIN)
def matmul_n_bits(op: Op) -> list[Tensor]:
    refuse(op, attributes=["weight_prepacked"])
    x, zeros, groups = op[0], op.optional(3), op.optional(4)
    depth, width, bits = op.attr("K"), op.attr("N"), op.attr("bits", 4)
    if 8 % bits:
        raise unsupported(op, f"{bits} bits")
    scales = op[2].reshape([width, -1])
    if zeros is None:
        zeros = x.like(2 ** (bits - 1)).expand(scales.shape)
    elif zeros.dtype == DataType.UINT8:
        zeros = _unpacked(zeros, width, bits).cast(x.dtype)
    zeros, levels = zeros.reshape([width, -1]), _unpacked(op[1], width, bits).cast(x.dtype)
    if groups is None:
        # This runs in every backward pass, and broadcasting is much faster than gathering.
        size = op.attr("block_size")
        blocks = -(-depth // size)
        zeros, scales = (t.slice(0, blocks, 1).unsqueeze([2]) for t in (zeros, scales))
        weight = ((levels.reshape([width, blocks, size]) - zeros) * scales).reshape([width, -1])
        weight = weight.slice(0, depth, 1) if depth % size else weight
    else:
        zeros, scales = (t.op("Gather", groups, axis=1) for t in (zeros, scales))
        weight = (levels.slice(0, depth, 1) - zeros) * scales
    product = rows(x).op("Gemm", weight, transB=1)
    return [_plus(product.reshape([x.op("Shape", end=-1), width]), op.optional(5))]


def _unpacked(packed: Tensor, count: int, bits: int) -> Tensor:
    """`count` rows of the numbers in some bytes, where the first has the lowest bits."""
    # A table with the numbers in each byte. BitShift and BitwiseAnd have no CUDA kernel.
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    numbers = packed.b.const(table.astype(np.float32))
    return numbers.op("Gather", packed.cast(DataType.INT32)).reshape([count, -1])
