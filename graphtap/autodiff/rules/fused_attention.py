"""The attention operators that ONNX Runtime's optimisers and model builders write."""

from __future__ import annotations

from graphtap.autodiff.helpers import attention_heads
from graphtap.autodiff.helpers.numerics import wide
from graphtap.autodiff.helpers.positions import padded, product
from graphtap.autodiff.helpers.unsupported import refuse, unsupported
from graphtap.autodiff.registry import Op, stand_in
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import DataType

DOMAIN = "com.microsoft"


@stand_in("Attention", DOMAIN)
def attention(op: Op) -> list[Tensor]:
    refuse(op, attributes=["do_rotary", "past_present_share_buffer"])
    x, bias, past = attention_heads.as_rank(op[0], 3), op.optional(2), op.optional(4)
    packed = x @ attention_heads.as_rank(op[1], 2)
    packed = packed if bias is None else packed + attention_heads.as_rank(bias, 1)
    widths = op.attr("qkv_hidden_sizes") or [packed.size(2) // 3] * 3
    parts = op.b.ops("Split", 3, packed, widths, axis=2)
    query, key, value = (attention_heads.split_heads(part, op.attr("num_heads")) for part in parts)
    if past is not None:
        key, value = (
            attention_heads.with_cache(past.op("Gather", i), new)
            for i, new in enumerate([key, value])
        )
    offset = 0 if past is None else past.size(3)
    mixed = _attend(op, query, key, value, op.optional(3), op.optional(5), offset)
    outputs = [attention_heads.join_heads(mixed, x)]
    if len(op.outputs) > 1:
        outputs.append(op.b.concat([key.unsqueeze(0), value.unsqueeze(0)], 0))
    return outputs


@stand_in("MultiHeadAttention", DOMAIN)
def multi_head_attention(op: Op) -> list[Tensor]:
    refuse(op, inputs={8: "past_sequence_length", 9: "cache_indirection"})
    query, key, value = _projections(op)
    past = op.optional(6)
    key, value = (
        attention_heads.with_cache(past, key),
        attention_heads.with_cache(op.optional(7), value),
    )
    offset = 0 if past is None else past.size(2)
    mixed = _attend(op, query, key, value, op.optional(4), op.optional(5), offset)
    joined = mixed.transpose([0, 2, 1, 3])
    width = mixed.size(1) * mixed.size(3)
    return [joined.reshape([mixed.size(0), mixed.size(2), width]), key, value]


def _projections(op: Op) -> list[Tensor]:
    """The heads of the queries, keys and values, from whichever way they are packed."""
    count, bias = op.attr("num_heads"), op.optional(3)
    given = [x for x in op.inputs[:3] if x is not None]
    parts = [
        attention_heads.split_heads(x, count) for x in (given if len(given) == 3 else given[:-1])
    ]
    for i in range(3 - len(parts)):
        parts.append(
            attention_heads.as_rank(given[-1], 5).op("Gather", i, axis=3).transpose([0, 2, 1, 3])
        )
    if bias is None:
        return parts
    shifts = op.b.ops("Split", 3, bias, [count * part.size(3) for part in parts])
    shifts = [x.reshape([count, 1, part.size(3)]) for x, part in zip(shifts, parts, strict=True)]
    if len(given) == 3 and given[1].rank != 3:
        # Keys and values that come as heads are a cache, which holds the bias already.
        fresh = given[1].shape.op("Size").equal(3).cast(bias.dtype)
        shifts[1:] = [shift * fresh for shift in shifts[1:]]
    return [part + shift for part, shift in zip(parts, shifts, strict=True)]


def _attend(
    op: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    offset: int | Tensor,
) -> Tensor:
    logits = raw = attention_heads.scores(wide(query), wide(key), op.attr("scale") or None)
    if bias is not None:
        logits = logits + wide(bias)
    if mask is not None and mask.rank == 4:
        raise unsupported(op, "a mask of 4 axes")
    if mask is not None:
        penalty = op.attr("mask_filter_value", -10000.0)
        logits = logits + attention_heads.mask_bias(_unmasked(mask, key), raw, penalty)
    if op.attr("unidirectional"):
        # The runtime lets the last query see every key, even where there are more keys.
        last = op.b.arange(query.size(2)).unsqueeze(1).equal(query.size(2) - 1)
        logits = logits + attention_heads.mask_bias(
            (attention_heads.distances(query, key, offset) >= 0) | last, raw
        )
    return op.b.shaped_like(logits, raw).op("Softmax") @ wide(value)


def _unmasked(mask: Tensor, key: Tensor) -> Tensor:
    """True at the keys that count. A vector mask holds each sample's end, and perhaps its start."""
    b, batch, mask = mask.b, key.size(0), mask.cast(DataType.INT64)

    def from_lengths() -> list[Tensor]:
        bounds, places = mask.reshape([-1, 1, 1, 1]), b.arange(key.size(2))
        no_starts = ~mask.op("Size").equal(2 * batch)
        started = (places >= bounds.slice(bounds.size(0) - batch, END)) | no_starts
        return [(places < bounds.slice(0, batch)) & started]

    def from_flags() -> list[Tensor]:
        return [mask.reshape([mask.size(0), 1, -1, mask.size(-1)]) > 0]

    if mask.rank is None:
        return b.branch(mask.shape.op("Size").equal(1), from_lengths, from_flags)[0]
    return (from_lengths if mask.rank == 1 else from_flags)()[0]


@stand_in("RotaryEmbedding", DOMAIN)
def rotary_embedding(op: Op) -> list[Tensor]:
    refuse(op, attributes=["is_packed_batching"])
    x, ids, pairs = op[0], op[1], op[2].size(1)
    count = op.attr("num_heads")
    if not count and x.rank != 4:
        count = product(x.op("Shape", start=1, end=-2)) * (x.size(-1) // (2 * pairs))
    split = attention_heads.split_heads(x, count)
    # A single id is that of the first token.
    steps = op.b.arange(split.size(2)) * ids.op("Size").equal(1).cast(DataType.INT64)
    ids = ids.reshape([-1, ids.size(-1)]) + steps
    half = (op.attr("rotary_embedding_dim") or split.size(3)) // 2
    # The runtime reads rows of `half` angles, even from a table that is wider.
    places = ids.unsqueeze(2) * half + op.b.arange(half)
    cos, sin = (op[i].reshape([-1]).op("Gather", places) for i in (2, 3))
    return [
        attention_heads.join_heads(
            attention_heads.rotary(split, cos, sin, half, op.attr("interleaved")), x
        )
    ]


@stand_in("GroupQueryAttention", DOMAIN)
def group_query_attention(op: Op) -> list[Tensor]:
    refuse(
        op,
        attributes=["kv_cache_bit_width"],
        inputs={12: "k_scale", 13: "v_scale", 14: "q_norm_weight", 16: "query_seqlens"},
    )
    b, x = op.b, attention_heads.as_rank(op[0], 3)
    query, key, value = _grouped_projections(op, x)
    lengths = op[5].cast(DataType.INT64).reshape([-1, 1, 1, 1]) + 1
    longest = op[6].cast(DataType.INT64).reshape([])
    # A prompt starts at 0 and is padded on the right. Later tokens end at their sample's length.
    prompt = longest.equal(query.size(2))
    offsets = b.where(prompt, 0, lengths - query.size(2))
    if op.attr("do_rotary"):
        query, key = _rotate_group(op, [query, key], prompt, offsets)
    pasts, is_windowed = [op.optional(3), op.optional(4)], op.attr("sliding_window_cache")
    if is_windowed:
        pasts = [_rows_from(op[i], -_evicted(op, offsets), longest) for i in (3, 4)]
    key, value = (
        _cached(pasts[0], key, offsets, longest),
        _cached(pasts[1], value, offsets, longest),
    )
    caches = [key, value]
    if is_windowed:
        caches = [_rows_from(cache, _evicted(op, lengths), op[3].size(2)) for cache in caches]

    raw = attention_heads.scores(wide(query), wide(key), op.attr("scale") or None)
    logits = attention_heads.capped(raw, op.attr("softcap", 0.0))
    if (bias := op.optional(10)) is not None:
        logits = logits + padded(wide(bias), 3, 0, key.size(2) - bias.size(3))
    bars, live = attention_heads.unmasked_rows(
        attention_heads.mask_bias(_visible(op, query, key, offsets, lengths), raw)
    )
    weights = _softmax_with_sink(op, b.shaped_like(logits + bars, raw)) * live
    return [
        attention_heads.join_heads(weights @ attention_heads.repeat_kv(wide(value), query), x),
        *caches,
    ]


def _evicted(op: Op, tokens: Tensor) -> Tensor:
    """How many of `tokens` have left a windowed cache. It drops several whenever it is full."""
    capacity = op[3].size(2)
    at_once = capacity - op.attr("local_window_size") + 1
    evicted: Tensor = ((tokens - capacity).op("Max", 0) + at_once - 1) // at_once * at_once
    return evicted


def _rows_from(cache: Tensor, starts: Tensor, count: int | Tensor) -> Tensor:
    """`count` tokens of each sample from its start on. Places outside the cache repeat its ends."""
    places = cache.b.arange(count).unsqueeze(1)
    sources = (places + starts).op("Max", 0).op("Min", cache.size(2) - 1)
    shape = [cache.size(0), cache.size(1), places.size(0), cache.size(3)]
    return cache.op("GatherElements", sources.expand(shape), axis=2)


def _grouped_projections(op: Op, x: Tensor) -> list[Tensor]:
    counts = [op.attr("num_heads"), op.attr("kv_num_heads"), op.attr("kv_num_heads")]
    if op.optional(1) is None:
        return op.b.ops("Split", 3, attention_heads.split_heads(x, sum(counts)), counts, axis=1)
    return [
        attention_heads.split_heads(attention_heads.as_rank(op[i], 3), n)
        for i, n in enumerate(counts)
    ]


def _rotate_group(op: Op, tensors: list[Tensor], prompt: Tensor, offsets: Tensor) -> list[Tensor]:
    b, given = op.b, op.optional(9)
    steps = b.arange(tensors[0].size(2))
    if given is None:
        ids = offsets.reshape([-1, 1]) + steps
    else:
        ids = given.reshape([-1, given.size(-1)])
        ids = b.where(prompt, ids.slice([0, 0], [1, 1], [0, 1]) + steps, ids)
    cos, sin = op[7].op("Gather", ids), op[8].op("Gather", ids)
    return [
        attention_heads.rotary(x, cos, sin, cos.size(-1), op.attr("rotary_interleaved"))
        for x in tensors
    ]


def _cached(past: Tensor | None, new: Tensor, offsets: Tensor, longest: Tensor) -> Tensor:
    """Each sample's first `offsets` tokens of the past, then its new ones, then zeros."""
    b, kept = new.b, 0 if past is None else past.size(2)
    pool = padded(attention_heads.with_cache(past, new), 2, 0, 1)
    places = b.arange(longest.op("Max", kept)).unsqueeze(1)
    later = (places - offsets).op("Min", new.size(2)) + kept
    sources = b.where(places < offsets, places, later)
    shape = [new.size(0), new.size(1), places.size(0), new.size(3)]
    return pool.op("GatherElements", sources.expand(shape), axis=2)


def _visible(op: Op, query: Tensor, key: Tensor, offsets: Tensor, lengths: Tensor) -> Tensor:
    visible, distance = (
        op.b.arange(key.size(2)) < lengths,
        attention_heads.distances(query, key, offsets),
    )
    if op.attr("causal", 1):
        visible &= distance >= 0
    window = op.attr("local_window_size", -1)
    return visible & (distance < window) if window >= 0 else visible


def _softmax_with_sink(op: Op, logits: Tensor) -> Tensor:
    """A softmax with an attention sink: one more score, which has no value vector."""
    sink = op.optional(11)
    if sink is None and op.attr("smooth_softmax") != 1:
        return logits.op("Softmax")
    sink = logits.like(0) if sink is None else wide(sink).reshape([-1, 1, 1])
    column = sink.expand([logits.size(0), logits.size(1), logits.size(2), 1])
    return op.b.concat([logits, column], 3).op("Softmax").slice(0, -1, 3)
