"""Operators that take parts of a tensor."""

from __future__ import annotations

from collections.abc import Mapping

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops.registry import (
    Size,
    SymbolOp,
    axis_in,
    dim_of,
    lowers,
    product,
    rank,
    reshape,
    shape,
    sizes,
    with_shape,
)
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.shapes import dims


def window(op: SymbolOp, x: Tensor, spans: Mapping[int, tuple[Size, Size]]) -> Tensor:
    """The part that has a start and a length on each of some axes, and must lie inside `x`."""
    known = list(shape(x))
    for axis, (start, length) in spans.items():
        message = f"takes <wanted> entries of axis {axis}, which has <found>"
        op.require(known[axis], "at least", dim_of(length), message)
        op.require(known[axis], "at least", dim_of(start) + dim_of(length), message)
        known[axis] = dim_of(length)
    starts = [start for start, _ in spans.values()]
    ends = [start + length for start, length in spans.values()]
    return with_shape(x.slice(starts, ends, list(spans)), known)


@lowers("slice")
def _slice(op: SymbolOp) -> Tensor:
    begins, ends = op.attrs.bounds("begin"), op.attrs.bounds("end")
    steps = [step or 1 for step in op.attrs.bounds("step") or [1] * len(begins)]
    if len(begins) > rank(op[0]):
        raise NodeError(f"slices {len(begins)} axes of a tensor with {rank(op[0])}")
    cuts = [
        (
            (0 if step > 0 else -1) if begin is None else begin,
            (END if step > 0 else -END) if end is None else end,
            axis,
            step,
        )
        for axis, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True))
        if (begin, end, step) != (None, None, 1)
    ]
    return _filled(op, op[0].slice(*map(list, zip(*cuts, strict=True)))) if cuts else op[0]


def _filled(op: SymbolOp, y: Tensor) -> Tensor:
    for dim in set(shape(y)) - set(shape(op[0])):
        op.require(dim, "at least", 1, "leaves nothing of its input")
    return y


@lowers("slice_axis")
def _slice_axis(op: SymbolOp) -> Tensor:
    x, axis = op[0], op.axis("axis", None)
    begin, end = op.attrs.integer("begin"), op.attrs.integer("end", END)
    if 0 <= begin < end < END:
        return window(op, x, {axis: (begin, end - begin)})
    return _filled(op, x.slice(begin, end, axis))


@lowers("slice_like")
def _slice_like(op: SymbolOp) -> Tensor:
    x, like = op.inputs
    axes = [axis_in(axis, rank(x)) for axis in op.attrs.integers("axes") or range(rank(x))]
    return window(op, x, {axis: (0, like.size(axis)) for axis in axes})


@lowers("Crop")
def _crop(op: SymbolOp) -> Tensor:
    x = op.ranked(4)
    lengths: list[Size] = sizes(op[1])[2:] if op.count > 1 else [*op.attrs.integers("h_w", 1)]
    starts: list[Size] = [*(op.attrs.integers("offset", least=0) or [0, 0])]
    if op.attrs.flag("center_crop"):
        starts = [(have - want) // 2 for have, want in zip(sizes(x)[2:], lengths, strict=True)]
    return window(op, x, dict(zip((2, 3), zip(starts, lengths, strict=True), strict=True)))


@lowers("reverse")
def _reverse(op: SymbolOp) -> Tensor:
    x = op[0]
    axes = [axis_in(axis, rank(x)) for axis in op.attrs.integers("axis")]
    return with_shape(
        x.slice([-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes)), shape(x)
    )


def _places(indices: Tensor, size: Size, mode: str) -> Tensor:
    """Indices of any type as int64, brought into range as `mode` says."""
    places = indices.cast(DataType.INT64)
    if mode == "wrap":
        return places % size
    return places.op("Clip", 0, size - 1) if mode == "clip" else places


@lowers("take")
def _take(op: SymbolOp) -> Tensor:
    x, axis, mode = op[0], op.axis("axis", 0), op.attrs.choice("mode", "clip wrap raise")
    return x.op("Gather", _places(op[1], x.size(axis), mode), axis=axis)


@lowers("Embedding", "_contrib_SparseEmbedding")
def _embedding(op: SymbolOp) -> Tensor:
    count, width = (op.attrs.integer(name, least=1) for name in ("input_dim", "output_dim"))
    places = _places(op[0], count, "clip")
    return op.shaped(1, (count, width)).op("Gather", places)


@lowers("pick", "batch_take")
def _pick(op: SymbolOp) -> Tensor:
    x, axis = op[0], op.axis("axis", -1)
    kept = [1 if a == axis else size for a, size in enumerate(sizes(x))]
    others = shape(x)[:axis] + shape(x)[axis + 1 :]
    indices = op.scope.tensor(op.node.inputs[1], others or (1,))
    message = "has <found> indices, and needs <wanted>"
    op.require(dims.product(shape(indices)), "equal", dims.product(others), message)
    places = _places(reshape(indices, kept), x.size(axis), op.attrs.choice("mode", "clip wrap"))
    y = x.op("GatherElements", places, axis=axis)
    return y if op.attrs.flag("keepdims") or not others else y.squeeze([axis])


@lowers("gather_nd")
def _gather_nd(op: SymbolOp) -> Tensor:
    x, indices = op.inputs
    # The coordinates are on the first axis, and ONNX has them on the last.
    depth = op.scope.likely(shape(indices)[0])
    op.require(shape(indices)[0], "equal", depth, "was lowered for <wanted> coordinates")
    if depth > rank(x):
        raise NodeError(f"has {depth} coordinates for {rank(x)} axes")
    places = indices.cast(DataType.INT64).transpose([*range(1, rank(indices)), 0])
    places = reshape(places, [*(sizes(indices)[1:] or [1]), depth])
    return with_shape(x.op("GatherND", places), shape(places)[:-1] + shape(x)[depth:])


@lowers("one_hot")
def _one_hot(op: SymbolOp) -> Tensor:
    classes = op.b.arange(op.attrs.integer("depth", least=1))
    hot = op[0].cast(DataType.INT64).unsqueeze([-1]).equal(classes)
    on, off = op.attrs.number("on_value", 1.0), op.attrs.number("off_value", 0.0)
    return op.b.where(hot, on, off).cast(op.attrs.dtype())


def _sorted(op: SymbolOp, count: int, ascending: bool) -> tuple[Tensor, Tensor, int]:
    """The first `count` values, or all for 0, with their places and the axis that they are on."""
    x = op[0]
    if op.node.texts.get("axis") == "None":
        x = reshape(x, [product(sizes(x))])
    axis = axis_in(op.attrs.integer("axis", -1), rank(x))
    op.require(shape(x)[axis], "at least", count, "takes the top <wanted> of <found>")
    size = count if count > 0 else x.size(axis)
    found = op.b.ops("TopK", 2, x, op.b.ints([size]), axis=axis, largest=not ascending)
    known = (*shape(x)[:axis], dim_of(size), *shape(x)[axis + 1 :])
    return with_shape(found[0], known), with_shape(found[1], known), axis


@lowers("topk")
def _top_k(op: SymbolOp) -> list[Tensor]:
    x, kind = op[0], op.attrs.choice("ret_typ", "indices value mask both")
    values, places, axis = _sorted(op, op.attrs.integer("k", 1), op.attrs.flag("is_ascend"))
    if kind == "mask":
        zeros = (x if rank(places) == rank(x) else x.reshape([-1])).zeros_like()
        ones = x.like(1).expand(places.shape)
        return [zeros.op("ScatterElements", places, ones, axis=axis).reshape_like(x)]
    places = places.cast(op.attrs.dtype())
    return {"value": [values], "indices": [places], "both": [values, places]}[kind]


@lowers("sort", "argsort")
def _sort(op: SymbolOp) -> Tensor:
    values, places, _ = _sorted(op, 0, op.attrs.flag("is_ascend", True))
    return values if op.node.op == "sort" else places.cast(op.attrs.dtype())
