"""The standard's Attention, RotaryEmbedding and LinearAttention.

Their function bodies need to know ranks, and hold work that a backward pass can do without.
"""

from __future__ import annotations

import functools
import math

from graphtap.autodiff.helpers import attention_heads
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import padded
from graphtap.autodiff.helpers.unsupported import refuse
from graphtap.autodiff.registry import Op, stand_in
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType

# The runtime's kernels take the lowest number of their type for minus infinity.
_BARRED = {dtype: float(dtype.min) for dtype in (DataType.FLOAT, DataType.FLOAT16)}


@stand_in("Attention")
def attention(op: Op) -> list[Tensor]:
    query = attention_heads.split_heads(op[0], op.attr("q_num_heads"))
    key, value = (
        attention_heads.with_cache(
            op.optional(past), attention_heads.split_heads(op[new], op.attr("kv_num_heads"))
        )
        for new, past in [(1, 4), (2, 5)]
    )
    raw = attention_heads.scores(wide(query), wide(key), op.attr("scale"))
    biased = limited = attention_heads.capped(raw, op.attr("softcap", 0.0))
    if terms := _bias_terms(op, query, key, raw):
        bias = functools.reduce(Tensor.__add__, terms)
        biased = limited + bias
        bias, live = attention_heads.unmasked_rows(bias, _BARRED.get(query.dtype, -math.inf))
        weights = (limited + bias).op("Softmax") * live
    else:
        weights = limited.op("Softmax")
    mixed = op.b.shaped_like(weights, raw) @ attention_heads.repeat_kv(wide(value), query)
    shown = [raw, limited, biased, weights][op.attr("qk_matmul_output_mode", 0)]
    return [attention_heads.join_heads(mixed, op[0]), key, value, shown]


def _bias_terms(op: Op, query: Tensor, key: Tensor, raw: Tensor) -> list[Tensor]:
    mask, past, lengths = op.optional(3), op.optional(4), op.optional(6)
    terms, allowed = [], []
    if mask is not None:
        mask = (
            attention_heads.mask_bias(mask, raw)
            if mask.dtype == DataType.BOOL
            else mask.cast(raw.dtype)
        )
        missing = key.size(2) - mask.size(-1)
        if not isinstance(missing, int) or missing:
            mask = padded(mask, -1, 0, missing, -math.inf)
        terms.append(mask)
    offset = 0 if past is None else past.size(2)
    if lengths is not None:
        lengths = lengths.reshape([-1, 1, 1, 1])
        allowed.append(op.b.arange(key.size(2)) < lengths)
        offset = lengths - query.size(2)
    distance = attention_heads.distances(query, key, offset)
    if op.attr("is_causal"):
        allowed.append(distance >= 0)
    if (left := op.attr("left_window_size", -1)) >= 0:
        allowed.append(distance <= left)
    if (right := op.attr("right_window_size", -1)) >= 0:
        allowed.append(distance >= -right)
    return terms + [attention_heads.mask_bias(condition, raw) for condition in allowed]


@stand_in("RotaryEmbedding")
def rotary_embedding(op: Op) -> list[Tensor]:
    x, ids = attention_heads.split_heads(op[0], op.attr("num_heads") or None), op.optional(3)
    cos, sin = (op[i] if ids is None else op[i].op("Gather", ids) for i in (1, 2))
    half = (op.attr("rotary_embedding_dim") or x.size(3)) // 2
    return [
        attention_heads.join_heads(
            attention_heads.rotary(x, cos, sin, half, op.attr("interleaved")), op[0]
        )
    ]


@stand_in("LinearAttention")
@stand_in("LinearAttention", "com.microsoft")
def linear_attention(op: Op) -> list[Tensor]:
    refuse(op, attributes=["state_window"])
    b, count, x = op.b, op.attr("kv_num_heads"), attention_heads.as_rank(op[0], 3)
    batch, tokens, update = x.size(0), x.size(1), op.attr("update_rule", "gated_delta")

    def by_token(x: Tensor, *shape: int | Tensor) -> Tensor:
        return wide(x).reshape([batch, tokens, *shape]).transpose([1, 0, 2, 3, 4])

    depth, width = op[1].size(2) // count, op[2].size(2) // count
    queries = by_token(x, count, op.attr("q_num_heads") // count, depth)
    keys, values = by_token(op[1], count, 1, depth), by_token(op[2], count, 1, width)
    decays = by_token(op[4], count, op[4].size(2) // count, 1) if "gated" in update else None
    rates = by_token(op[5], op[5].size(2), 1, 1) if "delta" in update else None

    def step(i: Tensor, before: Tensor) -> list[Tensor]:
        state = before if decays is None else before * decays.op("Gather", i).op("Exp")
        key, value = keys.op("Gather", i), values.op("Gather", i)
        if rates is not None:
            value = (value - key @ state) * rates.op("Gather", i)
        state = b.shaped_like(state + key.transpose([0, 1, 3, 2]) * value, before)
        return [
            state,
            attention_heads.scaled(queries.op("Gather", i), op.attr("scale") or None) @ state,
        ]

    shape, past = [batch, count, depth, width], op.optional(3)
    start = b.full(shape, 0, keys.dtype) if past is None else wide(past).reshape(shape)
    state, outputs = b.loop(tokens, [start], step)
    joined = outputs.transpose([1, 0, 2, 3, 4])
    return [joined.reshape([batch, tokens, op.attr("q_num_heads") * width]), state]
