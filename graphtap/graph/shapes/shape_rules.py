"""Output shapes of the operators whose symbolic sizes ONNX's own inference loses.

A rule returns the shape of the first output, or a list with one shape per output. It claims only
what holds on every run that succeeds. It raises `Unknown` to leave the node to ONNX.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from graphtap.graph import operators
from graphtap.graph.facts import argument, attribute, input_at, int_argument, shape_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim, Shape

T = TypeVar("T")
ShapeRule = Callable[[ir.Node], Shape | list[Shape]]
RULES: dict[str, ShapeRule] = {}


class Unknown(Exception):
    """A rule lacks a fact that it needs."""


def _rule(*names: str) -> Callable[[ShapeRule], ShapeRule]:
    """Register a rule. Quantised and fused forms order their inputs otherwise, and get none."""

    def register(function: ShapeRule) -> ShapeRule:
        RULES.update(dict.fromkeys(set(names).difference(operators.FORMS), function))
        return function

    return register


def _need(fact: T | None) -> T:
    if fact is None:
        raise Unknown
    return fact


def _shape(node: ir.Node, index: int = 0) -> Shape:
    return _need(shape_of(_need(input_at(node, index))))


def _sizes(items: Iterable[Dim | None]) -> Shape:
    return tuple(dims.unknown() if item is None else item for item in items)


def _unknowns(rank: int) -> Shape:
    return _sizes([None] * rank)


def _ceil_divide(a: Dim, b: int) -> Dim:
    return dims.floor_divide(a + (b - 1), b)


@_rule(*operators.UNARY, "Cast", "Softmax", "LogSoftmax", "CumSum", "ScatterND", "ScatterElements")
def _same(node: ir.Node) -> Shape:
    return _shape(node)


@_rule(*operators.BROADCASTING)
def _broadcast(node: ir.Node) -> Shape:
    return dims.broadcast_shapes(*(_shape(node, i) for i in range(len(node.inputs))))


def one_element(shape: Shape) -> Shape:
    """The shape of one element of a sequence, whose unknown sizes may differ from another's."""
    return _sizes(None if dims.shown(dim) is None else dim for dim in shape)


@_rule("SequenceAt")
def _sequence_at(node: ir.Node) -> Shape:
    return one_element(_shape(node))


@_rule("Scaler", "Normalizer", "Binarizer", "Imputer")
def _same_table(node: ir.Node) -> Shape:
    return _shape(node)


@_rule("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
def _classifier(node: ir.Node) -> list[Shape]:
    rows, _ = _shape(node)
    return [(rows,), (rows, dims.unknown())]


@_rule("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor")
def _regressor(node: ir.Node) -> Shape:
    rows, _ = _shape(node)
    return rows, dims.unknown()


@_rule("Shape")
def _shape_of_shape(node: ir.Node) -> Shape:
    return (len(_shape(node)[attribute(node, "start", 0) : attribute(node, "end")]),)


@_rule("Gather")
def _gather(node: ir.Node) -> Shape:
    shape = _shape(node)
    axis = attribute(node, "axis", 0) % len(shape)
    return shape[:axis] + _shape(node, 1) + shape[axis + 1 :]


@_rule("Transpose")
def _transpose(node: ir.Node) -> Shape:
    perm, known = attribute(node, "perm"), shape_of(_need(node.inputs[0]))
    if perm is None:
        return _need(known)[::-1]
    return _unknowns(len(perm)) if known is None else tuple(known[axis] for axis in perm)


@_rule("Unsqueeze")
def _unsqueeze(node: ir.Node) -> Shape:
    shape, axes = list(_shape(node)), _need(int_argument(node, 1, "axes"))
    rank = len(shape) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return tuple(shape)


@_rule(*operators.REDUCTIONS)
def _reduce(node: ir.Node) -> Shape:
    shape, axes = _shape(node), int_argument(node, 1, "axes", [])
    keep = attribute(node, "keepdims", 1)
    if axes is None:
        return _unknowns(len(shape) if keep else len(shape) - len(_need(argument(node, 1))))
    if not axes and attribute(node, "noop_with_empty_axes", 0):
        return shape
    gone = {axis % len(shape) for axis in axes} or set(range(len(shape)))
    return tuple(1 if i in gone else dim for i, dim in enumerate(shape) if keep or i not in gone)


@_rule("Reshape")
def _reshape(node: ir.Node) -> Shape:
    source = shape_of(_need(node.inputs[0]))
    target = _need(argument(node, 1, "shape"))
    if not attribute(node, "allowzero", 0):
        target = [(source[i] if source else None) if d == 0 else d for i, d in enumerate(target)]
    open_axes = [i for i, dim in enumerate(target) if dim is None or dim == -1]
    known = [dim for dim in target if dim is not None and dim != -1]
    for axis in open_axes:
        target[axis] = None
    if len(open_axes) == 1 and source is not None:
        have, used = Counter(source), Counter(known)
        rest, divisor = (dims.product(c.elements()) for c in (have - used, used - have))
        target[open_axes[0]] = dims.floor_divide(rest, divisor)
    return _sizes(target)


@_rule("Flatten")
def _flatten(node: ir.Node) -> Shape:
    shape, axis = shape_of(_need(node.inputs[0])), attribute(node, "axis", 1)
    if shape is None:
        return _unknowns(2)
    return dims.product(shape[:axis]), dims.product(shape[axis:])


@_rule("Concat")
def _concat(node: ir.Node) -> Shape:
    shapes = [shape_of(_need(value)) for value in node.inputs]
    known = [shape for shape in shapes if shape is not None]
    if len({len(shape) for shape in known}) != 1:
        raise Unknown
    # The other axes agree, so take the plainest description of each.
    result: list[Dim] = [
        min(sizes, key=lambda dim: (dims.shown(dim) is None, not isinstance(dim, int)))
        for sizes in zip(*known, strict=True)
    ]
    axis = attribute(node, "axis")
    result[axis] = sum(dims.unknown() if shape is None else shape[axis] for shape in shapes)
    return tuple(result)


@_rule("Expand")
def _expand(node: ir.Node) -> Shape:
    return dims.broadcast_shapes(_shape(node), _sizes(_need(argument(node, 1))))


@_rule("ConstantOfShape")
def _constant_of_shape(node: ir.Node) -> Shape:
    return _sizes(_need(argument(node, 0)))


@_rule("Tile")
def _tile(node: ir.Node) -> Shape:
    repeats = _sizes(_need(argument(node, 1)))
    return tuple(dim * count for dim, count in zip(_shape(node), repeats, strict=True))


@_rule("Range")
def _range(node: ir.Node) -> Shape:
    start, limit, step = (_need(_need(argument(node, i))[0]) for i in range(3))
    if not isinstance(step, int) or step <= 0:
        raise Unknown
    return (dims.maximum(_ceil_divide(limit - start, step), 0),)


def _clamp(index: Dim, size: Dim) -> Dim | None:
    if isinstance(index, int) and abs(index) >= 2**31 - 1:
        return size if index > 0 else 0
    if dims.never_negative(index):
        return dims.minimum(index, size)
    return dims.maximum(size + index, 0) if dims.never_negative(-index - 1) else None


def _sliced(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if start is None or end is None or not isinstance(step, int):
        return dims.unknown()
    if step < 0:
        if not isinstance(start, int) or not isinstance(end, int) or end >= 2**31 - 1:
            return dims.unknown()
        if isinstance(size, int) and start >= -size:
            return len(range(size)[start:end:step])
        whole = start == -1 and end <= 1 - 2**31
        return _ceil_divide(size, -step) if whole else dims.unknown()
    first, last = _clamp(start, size), _clamp(end, size)
    if first is None or last is None:
        return dims.unknown()
    return _ceil_divide(last if first == 0 else dims.maximum(last - first, 0), step)


@_rule("Slice")
def _slice(node: ir.Node) -> Shape:
    shape = list(_shape(node))
    starts, ends = argument(node, 1, "starts"), argument(node, 2, "ends")
    count = len(starts or [])
    axes = int_argument(node, 3, "axes", list(range(count)))
    steps = argument(node, 4, "", [1] * count)
    if starts is None or ends is None or axes is None or steps is None:
        return _unknowns(len(shape))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        shape[axis] = _sliced(shape[axis], start, end, step)
    return tuple(shape)


@_rule("Split")
def _split(node: ir.Node) -> list[Shape]:
    shape, axis, count = _shape(node), attribute(node, "axis", 0), len(node.outputs)
    axis %= len(shape)
    part = _ceil_divide(shape[axis], count)
    equal = [part] * (count - 1) + [shape[axis] - part * (count - 1)]
    sizes = _sizes(argument(node, 1, "split", equal) or [None] * count)
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


@_rule("Pad")
def _pad(node: ir.Node) -> Shape:
    shape, pads = list(_shape(node)), argument(node, 1, "pads")
    axes = int_argument(node, 3, "", list(range(len(shape))))
    if pads is None or axes is None:
        return _unknowns(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        unknown = before is None or after is None
        shape[axis] = dims.unknown() if unknown else shape[axis] + _need(before) + _need(after)
    return tuple(shape)


@_rule("MatMul")
def _matmul(node: ir.Node) -> Shape:
    a, b = _shape(node), _shape(node, 1)
    return dims.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@_rule("Einsum")
def _einsum(node: ir.Node) -> Shape:
    """Sizes broadcast. ONNX takes each from the first operand that has it, even if that is 1."""
    terms, result = operators.einsum_subscripts(node)
    sizes: dict[str, Shape] = {".": ()}
    for index, term in enumerate(terms):
        shape, at = _shape(node, index), 0
        for letter in term:
            count = len(shape) - len(term) + 1 if letter == "." else 1
            sizes[letter] = dims.broadcast_shapes(sizes.get(letter, ()), shape[at : at + count])
            at += count
    return tuple(size for letter in result for size in sizes[letter])


def _windows(node: ir.Node, kernel: Shape) -> tuple[Shape, list[tuple[Any, ...]]]:
    """The input's shape, and the size, reach, stride and two pads of each spatial axis."""
    count = len(kernel)
    shape = shape_of(_need(node.inputs[0])) or _unknowns(count + 2)
    dilations = attribute(node, "dilations") or [1] * count
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    strides = attribute(node, "strides") or [1] * count
    explicit = attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (explicit and attribute(node, "pads")) or [0] * 2 * count
    return shape, list(zip(shape[2:], reach, strides, pads[:count], pads[count:], strict=True))


def _slide(node: ir.Node, kernel: Shape, channels: Dim | None = None) -> Shape:
    shape, windows = _windows(node, kernel)
    same = attribute(node, "auto_pad", "").startswith("SAME")
    ceil = attribute(node, "ceil_mode", 0)
    sizes: list[Dim] = []
    for size, reach, stride, before, after in windows:
        room = size + before + after - reach
        if same:
            # The runtime pads a dilated pool as if it were not dilated.
            odd = channels is None and max(attribute(node, "dilations") or [1]) > 1
            sizes.append(dims.unknown() if odd else _ceil_divide(size, stride))
        elif isinstance(room, int) and room <= (-stride if ceil else -1):
            sizes.append(dims.unknown())
        elif ceil and stride > 1:
            # A window that would start in the far padding is dropped.
            count = _ceil_divide(room, stride) + 1
            limit = _ceil_divide(size + before, stride)
            sizes.append(count if reach - after >= stride else dims.minimum(count, limit))
        else:
            sizes.append(dims.floor_divide(room, stride) + 1)
    return shape[0], shape[1] if channels is None else channels, *sizes


@_rule("Conv")
def _conv(node: ir.Node) -> Shape:
    weight = _shape(node, 1)
    return _slide(node, weight[2:], weight[0])


@_rule(*operators.WINDOW_POOLS)
def _pool(node: ir.Node) -> list[Shape]:
    return [_slide(node, tuple(attribute(node, "kernel_shape")))] * len(node.outputs)


@_rule("ConvTranspose")
def _conv_transpose(node: ir.Node) -> Shape:
    weight = _shape(node, 1)
    shape, windows = _windows(node, weight[2:])
    extra = attribute(node, "output_padding") or [0] * len(windows)
    sizes = tuple(
        (size - 1) * stride + reach + more - before - after
        for (size, reach, stride, before, after), more in zip(windows, extra, strict=True)
    )
    if "output_shape" in node.attributes:
        sizes = tuple(attribute(node, "output_shape")[-len(windows) :])
    elif attribute(node, "auto_pad", "").startswith("SAME"):
        sizes = _unknowns(len(windows))
    return shape[0], weight[1] * attribute(node, "group", 1), *sizes


@_rule("DFT")
def _dft(node: ir.Node) -> Shape:
    """An unknown shape for a run-time length, where ONNX wrongly keeps the input's length."""
    if int_argument(node, 1, default=[]) is not None:
        raise Unknown
    return _unknowns(len(_shape(node)))


def _scaled(size: Dim, scale: Any) -> Dim:
    if scale is None:
        return dims.unknown()
    if isinstance(size, int):
        return math.floor(np.float32(scale) * np.float32(size))
    return size * int(scale) if float(scale).is_integer() else dims.unknown()


@_rule(*operators.RESIZES)
def _resize(node: ir.Node) -> Shape:
    shape = list(_shape(node))
    axes = attribute(node, "axes", list(range(len(shape))))
    targets = argument(node, 3, "", [])
    scales = argument(node, 2 if len(node.inputs) > 2 else 1, "scales", [])
    sizes = _unknowns(len(axes))
    if targets and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        sizes = _sizes(targets)
    elif scales and attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize":
        sizes = tuple(_scaled(shape[a], scale) for a, scale in zip(axes, scales, strict=True))
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return tuple(shape)


def head_size(node: ir.Node) -> Dim | None:
    """The size of each head of a GroupQueryAttention, whose query may hold the keys and values."""
    shape = shape_of(_need(node.inputs[0]))
    heads, shared = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    if not shape or not heads or not shared or attribute(node, "kv_cache_bit_width"):
        return None
    return dims.divide_exactly(shape[-1], heads if input_at(node, 1) else heads + 2 * shared)


def caches(node: ir.Node) -> list[Shape]:
    """The shapes of the keys and values that a GroupQueryAttention gives, if they can be told."""
    query, size, past = shape_of(_need(node.inputs[0])), head_size(node), input_at(node, 3)
    if not query or size is None:
        return []
    kept = 0 if past is None else (shape_of(past) or _unknowns(4))[-2]
    total = (argument(node, 6) or [None])[0]
    length = dims.unknown() if total is None else dims.maximum(total, kept)
    length = kept if attribute(node, "sliding_window_cache") else length
    return [(query[0], attribute(node, "kv_num_heads"), length, size)] * 2
