"""The parts that all attention operators are made of.

Heads are laid out as batch × head × token × feature.
"""

from __future__ import annotations

import math

from graphtap.autodiff.helpers.positions import product
from graphtap.graph.builder import END, Tensor


def as_rank(x: Tensor, rank: int) -> Tensor:
    """`x`, reshaped so that inference knows the rank that its operator demands."""
    return x if x.rank is not None else x.reshape([x.size(axis) for axis in range(rank)])


def split_heads(x: Tensor, count: int | Tensor | None) -> Tensor:
    """Split batch × token × (head · feature) into heads. A tensor of four axes stays as it is."""
    if count is None or x.rank == 4:
        return as_rank(x, 4)
    batch, tokens = x.size(0), x.size(-2)
    if x.rank == 3:
        return x.reshape([batch, tokens, count, x.size(-1) // count]).transpose([0, 2, 1, 3])
    # Of the two places where the heads may be, one holds them all and the other has size 1.
    early = product(x.op("Shape", start=1, end=-2))
    late = count // early
    width = x.size(-1) // late
    both = x.reshape([batch, early, tokens, late, width]).transpose([0, 1, 3, 2, 4])
    return both.reshape([batch, count, tokens, width])


def join_heads(heads: Tensor, like: Tensor) -> Tensor:
    """The inverse of `split_heads`: the heads in the layout of `like`."""
    if like.rank == 4:
        return heads
    batch, count, tokens, width = (heads.size(axis) for axis in range(4))
    if like.rank == 3:
        return heads.transpose([0, 2, 1, 3]).reshape([batch, tokens, count * width])
    early = product(like.op("Shape", start=1, end=-2))
    both = heads.reshape([batch, early, count // early, tokens, width]).transpose([0, 1, 3, 2, 4])
    return both.reshape([like.op("Shape", end=-1), count // early * width])


def with_cache(past: Tensor | None, heads: Tensor) -> Tensor:
    """The cached keys or values, followed by the new ones."""
    return heads if past is None else heads.b.concat([as_rank(past, 4), heads], 2)


def repeat_kv(heads: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of keys or values for the query heads that share it."""
    if heads.dims is not None and query.dims is not None and heads.dims[1] == query.dims[1]:
        return heads
    repeated = heads.unsqueeze(2).expand([query.size(1) // heads.size(1), 1, 1])
    return repeated.reshape([heads.size(0), query.size(1), heads.size(2), heads.size(3)])


def scaled(query: Tensor, scale: float | None) -> Tensor:
    """The query times `scale`, which by default is one over the root of the head size."""
    width = query.size(3)
    if scale is not None:
        return query * scale
    return query / (math.sqrt(width) if isinstance(width, int) else width.cast(query.dtype) ** 0.5)


def scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """The attention scores, before any mask and the softmax."""
    return scaled(query, scale) @ repeat_kv(key, query).transpose([0, 1, 3, 2])


def capped(logits: Tensor, cap: float) -> Tensor:
    """Soft-cap the logits with a tanh. A cap of 0 is none."""
    return (logits / cap).op("Tanh") * cap if cap > 0 else logits


def distances(query: Tensor, key: Tensor, offset: int | Tensor) -> Tensor:
    """How far each key lies before each query, where `offset` keys precede the first query."""
    b = query.b
    return b.arange(query.size(2)).unsqueeze(1) + offset - b.arange(key.size(2))


def mask_bias(allowed: Tensor, like: Tensor, penalty: float = -math.inf) -> Tensor:
    """An additive mask: 0 where `allowed`, and `penalty` elsewhere."""
    return like.b.where(allowed, like.like(0), penalty)


def unmasked_rows(bias: Tensor, floor: float = -math.inf) -> tuple[Tensor, Tensor]:
    """The bias with wholly masked rows set to 0, and a factor that zeroes their outputs."""
    live = bias.reduce("ReduceMax", -1, keepdims=True) > floor
    return bias.b.where(live, bias, 0), live.cast(bias.dtype)


def rotary(
    heads: Tensor, cos: Tensor, sin: Tensor, half: int | Tensor, interleaved: bool
) -> Tensor:
    """Rotate `half` pairs of each head's features. The angles are batch × token × pair."""
    b = heads.b
    cos, sin = (as_rank(x, 3).slice(0, half, 2).unsqueeze(1) for x in (cos, sin))
    sizes, axis = [heads.size(i) for i in range(3)], 4 if interleaved else 3
    pairs = heads.slice(0, 2 * half, 3).reshape(
        [*sizes, *([half, 2] if interleaved else [2, half])]
    )
    x, y = (part.squeeze(axis) for part in b.ops("Split", 2, pairs, [1, 1], axis=axis))
    turned = b.concat([z.unsqueeze(axis) for z in (x * cos - y * sin, x * sin + y * cos)], axis)
    joined = b.concat([turned.reshape([*sizes, 2 * half]), heads.slice(2 * half, END, 3)], 3)
    return b.shaped_like(joined, heads)
