"""Operators that rearrange, join and make tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.ops.registry import (
    Size,
    SymbolOp,
    Unsupported,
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
from graphtap.graph import facts
from graphtap.graph.builder import Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.shapes import dims

_COPY, _INFER, _REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4


def _refill(op: SymbolOp, x: Tensor, target: Sequence[Size]) -> Tensor:
    room = dims.product(map(dim_of, target))
    message = "cannot reshape <found> elements to a shape that holds <wanted>"
    op.require(dims.product(shape(x)), "equal", room, message)
    return reshape(x, target)


def _quotient(above: Sequence[Size], below: Sequence[Size]) -> Size:
    """One product of sizes over another, with a formula that constraints can be tested on."""
    factors, divisors = list(above), []
    for size in below:
        twin = next((i for i, other in enumerate(factors) if dim_of(other) == dim_of(size)), None)
        if twin is None:
            divisors.append(size)
        else:
            del factors[twin]
    whole, part = product(factors), product(divisors)
    if isinstance(part, int) and part == 1:
        return whole
    result = whole // part
    if isinstance(result, Tensor):
        # Inference cannot tell that a size such as `height - 2` is never negative.
        formula = dims.floor_divide(dim_of(whole), dim_of(part))
        facts.set_facts(result.value, (), np.array(formula, object))
    return result


def _decoded(source: list[Size], codes: list[int]) -> list[Size]:
    """The sizes that Reshape's special codes stand for."""
    target: list[Size] = []
    rest, pending, inferred = list(source), iter(codes), []
    for code in pending:
        if code == _COPY:
            target.append(rest.pop(0))
        elif code == _REST:
            target += rest
            rest = []
        elif code == _MERGE:
            target.append(rest.pop(0) * rest.pop(0))
        elif code == _SPLIT:
            whole, first, second = rest.pop(0), next(pending, 0), next(pending, 0)
            if min(first, second) < _INFER or 0 in (first, second) or first == second == _INFER:
                raise NodeError(f"cannot split an axis into {first} and {second}")
            target += [_quotient([whole], [second]) if first < 0 else first]
            target += [_quotient([whole], [first]) if second < 0 else second]
        else:
            inferred += [len(target)] if code == _INFER else []
            target.append(abs(code))
            rest = rest[1:]
    if len(inferred) > 1:
        raise NodeError("leaves more than one size to be inferred")
    for axis in inferred:
        target[axis] = _quotient(source, target)
    return target


@lowers("Reshape")
def _reshape(op: SymbolOp) -> Tensor:
    x, codes = op[0], op.attrs.integers("shape", least=_SPLIT)
    if not codes:
        # In the oldest form, 0 is the size to infer.
        codes = [code or _INFER for code in op.attrs.integers("target_shape", least=0)]
        if not codes:
            raise NodeError("lacks the attribute 'shape'")
        codes[0] = _COPY if op.attrs.flag("keep_highest") else codes[0]
    step = -1 if op.attrs.flag("reverse") and op.attrs.integers("shape") else 1
    return _refill(op, x, _decoded(sizes(x)[::step], codes[::step])[::step])


@lowers("reshape_like")
def _reshape_like(op: SymbolOp) -> Tensor:
    def span(side: str, x: Tensor) -> slice:
        return slice(op.attrs.integer(f"{side}_begin", 0), op.attrs.integer(f"{side}_end", rank(x)))

    target = sizes(op[0])
    target[span("lhs", op[0])] = sizes(op[1])[span("rhs", op[1])]
    return _refill(op, op[0], target)


@lowers("Flatten")
def _flatten(op: SymbolOp) -> Tensor:
    return op[0].op("Flatten", axis=1)


@lowers("expand_dims")
def _expand_dims(op: SymbolOp) -> Tensor:
    return op[0].unsqueeze([op.axis("axis", None, extra=1)])


def squeezed(op: SymbolOp, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The tensor without some axes of size 1. MXNet has no scalars, so one axis always stays."""
    for axis in axes:
        op.require(shape(x)[axis], "equal", 1, f"cannot squeeze axis {axis}, of size <found>")
    axes = axes[1:] if len(axes) == rank(x) else axes
    kept = [dim for axis, dim in enumerate(shape(x)) if axis not in axes]
    return with_shape(x.squeeze(axes), kept) if axes else x


@lowers("squeeze")
def _squeeze(op: SymbolOp) -> Tensor:
    x = op[0]
    if "axis" in op.attrs:
        return squeezed(op, x, sorted({axis_in(a, rank(x)) for a in op.attrs.integers("axis")}))
    ones = [axis for axis, dim in enumerate(shape(x)) if op.scope.likely(dim) == 1]
    for axis in set(range(rank(x))).difference(ones):
        op.require(shape(x)[axis], "at least", 2, f"would squeeze axis {axis} too")
    return squeezed(op, x, ones)


@lowers("transpose")
def _transpose(op: SymbolOp) -> Tensor:
    count = rank(op[0])
    order = [axis_in(a, count) for a in op.attrs.integers("axes")] or list(range(count))[::-1]
    if sorted(order) != list(range(count)):
        raise NodeError(f"cannot put {count} axes in the order {order}")
    return op[0].transpose(order)


@lowers("SwapAxis")
def _swap_axes(op: SymbolOp) -> Tensor:
    a, b = op.axis("dim1", 0), op.axis("dim2", 0)
    return op[0].transpose([{a: b, b: a}.get(axis, axis) for axis in range(rank(op[0]))])


def joined(op: SymbolOp, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({rank(part) for part in parts}) > 1:
        raise NodeError("joins tensors with different numbers of axes")
    for part in parts[1:]:
        for other in set(range(rank(part))) - {axis}:
            message = f"joins tensors of sizes <wanted> and <found> on axis {other}"
            op.require(shape(part)[other], "equal", shape(parts[0])[other], message)
    return op.b.concat([part.cast(parts[0].dtype) for part in parts], axis)


@lowers("Concat", "_rnn_param_concat")
def _concat(op: SymbolOp) -> Tensor:
    return joined(op, op.inputs, op.axis("dim", 1))


@lowers("stack")
def _stack(op: SymbolOp) -> Tensor:
    parts = op.alike()
    axis = op.axis("axis", 0, extra=1)
    return op.b.concat([part.unsqueeze([axis]) for part in parts], axis)


@lowers("SliceChannel", "_split_v2")
def _split(op: SymbolOp) -> list[Tensor]:
    x, axis, count = op[0], op.axis("axis", 1), len(op.node.outputs)
    whole = shape(x)[axis]
    if op.node.op == "SliceChannel" or op.attrs.integer("sections", 0):
        part = dims.floor_divide(whole, count)
        op.require(whole, "equal", part * count, f"cannot split a size of <found> in {count}")
        known = (*shape(x)[:axis], part, *shape(x)[axis + 1 :])
        parts = op.b.ops("Split", count, x, axis=axis, num_outputs=count)
        parts = [with_shape(piece, known) for piece in parts]
    else:
        starts: list[Size] = [*op.attrs.integers("indices", least=0)]
        op.require(whole, "at least", dim_of(starts[-1]), "splits a size of <found> at <wanted>")
        ends = [*starts[1:], x.size(axis)]
        parts = [x.slice([a], [b], axis) for a, b in zip(starts, ends, strict=True)]
    if op.attrs.flag("squeeze_axis"):
        return [squeezed(op, piece, [axis]) for piece in parts]
    return parts


def _stretched(op: SymbolOp, x: Tensor, wanted: dict[int, Size]) -> Tensor:
    target = [wanted.get(axis, size) for axis, size in enumerate(sizes(x))]
    known = tuple(map(dim_of, target))
    op.broadcast(shape(x), known)
    return with_shape(x.expand([wanted.get(axis, 1) for axis in range(rank(x))]), known)


@lowers("broadcast_to")
def _broadcast_to(op: SymbolOp) -> Tensor:
    target = op.attrs.integers("shape", least=0)
    return _stretched(op, op.ranked(len(target)), {a: n for a, n in enumerate(target) if n})


@lowers("broadcast_axis")
def _broadcast_axis(op: SymbolOp) -> Tensor:
    axes = [axis_in(axis, rank(op[0])) for axis in op.attrs.integers("axis")]
    return _stretched(op, op[0], dict(zip(axes, op.attrs.integers("size", 1), strict=True)))


@lowers("broadcast_like")
def _broadcast_like(op: SymbolOp) -> Tensor:
    x, like = op.inputs
    own = op.attrs.integers("lhs_axes") or range(rank(x))
    pairs = zip(own, op.attrs.integers("rhs_axes") or range(rank(like)), strict=True)
    return _stretched(op, x, {axis_in(a, rank(x)): like.size(b) for a, b in pairs})


@lowers("tile")
def _tile(op: SymbolOp) -> Tensor:
    x, counts = op[0], op.attrs.integers("reps", least=1)
    if len(counts) > rank(x):
        x = x.unsqueeze(list(range(len(counts) - rank(x))))
    return x.op("Tile", [1] * (rank(x) - len(counts)) + counts)


def _repeated(x: Tensor, axis: int, count: int) -> Tensor:
    if count == 1:
        return x
    target = sizes(x)
    target[axis] *= count
    return reshape(x.unsqueeze([axis + 1]).expand([count] + [1] * (rank(x) - axis - 1)), target)


@lowers("repeat")
def _repeat(op: SymbolOp) -> Tensor:
    x, count = op[0], op.attrs.integer("repeats", least=1)
    if "axis" in op.attrs:
        return _repeated(x, op.axis("axis", None), count)
    return _repeated(reshape(x, [product(sizes(x))]), 0, count)


@lowers("depth_to_space")
def _depth_to_space(op: SymbolOp) -> Tensor:
    x, block = op.ranked(4), op.attrs.integer("block_size", least=1)
    count, channels, height, width = shape(x)
    left = dims.floor_divide(channels, block**2)
    op.require(channels, "equal", left * block**2, "cannot spread <found> channels over its blocks")
    y = x.op("DepthToSpace", blocksize=block, mode="DCR")
    return with_shape(y, (count, left, height * block, width * block))


@lowers("space_to_depth")
def _space_to_depth(op: SymbolOp) -> Tensor:
    x, block = op.ranked(4), op.attrs.integer("block_size", least=1)
    count, channels, *space = shape(x)
    left = [dims.floor_divide(dim, block) for dim in space]
    for dim, part in zip(space, left, strict=True):
        op.require(dim, "equal", part * block, "cannot divide a size of <found> into its blocks")
    return with_shape(x.op("SpaceToDepth", blocksize=block), (count, channels * block**2, *left))


@lowers("Pad")
def _pad(op: SymbolOp) -> Tensor:
    widths = op.attrs.integers("pad_width", least=0)
    x = op.ranked(len(widths) // 2)
    mode = op.attrs.choice("mode", "constant edge reflect", required=True)
    fill = x.like(op.attrs.number("constant_value", 0.0)) if mode == "constant" else None
    return x.op("Pad", widths[::2] + widths[1::2], fill, mode=mode)


@lowers("shape_array")
def _shape_array(op: SymbolOp) -> Tensor:
    return op[0].shape


@lowers("size_array")
def _size_array(op: SymbolOp) -> Tensor:
    return op.b.ints([product(sizes(op[0]))])


@lowers("_zeros", "_ones", "_full", "_zeros_without_dtype")
def _fill(op: SymbolOp) -> Tensor:
    stated = op.attrs.integers("shape", least=-1)
    target = [n if n > 0 else _batch(op, axis, len(stated)) for axis, n in enumerate(stated)]
    fill = op.attrs.number("value") if op.node.op == "_full" else float(op.node.op == "_ones")
    return op.b.full(target, fill, op.attrs.dtype())


def _batch(op: SymbolOp, axis: int, count: int) -> Size:
    """The size that a recurrent layer's first state leaves open.

    MXNet infers it backwards from the layer. A cell's data has just been lowered, and the cell
    constraints the match.
    """
    for reader, index in op.scope.readers.get(op.node.outputs[0], ()):
        if reader.op == "RNN" and index and op.scope.has(reader.inputs[0]):
            return op.scope.tensor(reader.inputs[0]).size(1)
    latest = op.scope.latest
    if latest is None or rank(latest) < 2:
        raise Unsupported("a size that is left open")
    return latest.size(axis if rank(latest) == count else -2 if rank(latest) <= 3 else 0)


@lowers("_arange")
def _arange(op: SymbolOp) -> Tensor:
    start, step = op.attrs.number("start", 0.0), op.attrs.number("step", 1.0)
    if op.attrs.flag("infer_range"):
        raise Unsupported("infer_range")
    start, stop = (start, op.attrs.number("stop")) if "stop" in op.attrs else (0.0, start)
    count = math.ceil((stop - start) / step)
    values = _progression(op, count, start, step, op.attrs.dtype())
    return _repeated(values, 0, op.attrs.integer("repeat", 1, least=1))


def _progression(op: SymbolOp, count: Size, start: float, step: float, dtype: DataType) -> Tensor:
    places = op.b.node("Range", 1, 0, count, 1).outputs[0]
    values = op.b[places].cast(dtype if dtype != DataType.FLOAT16 else DataType.FLOAT)
    return (values * step + start).cast(dtype)


@lowers("_contrib_arange_like")
def _arange_like(op: SymbolOp) -> Tensor:
    x = op[0]
    if op.attrs.integer("repeat", 1) != 1:
        raise Unsupported("repeat")
    target = [x.size(op.axis("axis", None))] if "axis" in op.attrs else sizes(x)
    start, step = op.attrs.number("start", 0.0), op.attrs.number("step", 1.0)
    return reshape(_progression(op, product(target), start, step, x.dtype), target)
