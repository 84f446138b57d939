"""The contents of small tensors, followed through shape arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph import operators
from graphtap.graph.facts import (
    INDEX_TYPES,
    SMALL,
    Array,
    DataType,
    attribute,
    constant_of,
    data_of,
    int_argument,
    shape_of,
)
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim


def _divide(a: Dim, b: Dim) -> Dim | None:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if a * b >= 0 else -1) if b else None
    # Div rounds towards zero, which is the floor only for what is not negative.
    if dims.never_negative(a) and dims.never_negative(b):
        return dims.floor_divide(a, b)
    return dims.divide_exactly(a, b)


def _remainder(a: Dim, b: Dim) -> Dim | None:
    """`a % b`, only where both of Mod's sign conventions agree."""
    return a % b if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0 else None


def _equal(a: Dim, b: Dim) -> int | None:
    if a == b:
        return 1
    return 0 if dims.never_negative(a - b - 1) or dims.never_negative(b - a - 1) else None


def _less(a: Dim, b: Dim) -> int | None:
    if dims.never_negative(b - a - 1):
        return 1
    return 0 if dims.never_negative(a - b) else None


def _extreme(pick: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    def rule(a: Dim, b: Dim) -> Dim | None:
        ordered = dims.never_negative(a - b) or dims.never_negative(b - a)
        return pick(a, b) if ordered or all(map(dims.never_negative, (a, b))) else None

    return rule


_ON_SIZES: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _remainder,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "Max": _extreme(dims.maximum),
    "Min": _extreme(dims.minimum),
}
_ON_FLOATS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Floor": np.floor,
    "Ceil": np.ceil,
}
_KEEP_ORDER = operators.RESHAPES | {"Identity"}


def fold(node: ir.Node) -> Array | None:
    """The contents of a node's one output, whose shape and type are inferred already."""
    output = node.outputs[0]
    shape = shape_of(output)
    if shape is None or (0 not in shape and not all(isinstance(dim, int) for dim in shape)):
        return None
    size = dims.product(shape)
    if not isinstance(size, int) or not 0 <= size <= SMALL:
        return None
    try:
        with np.errstate(all="ignore"):
            data = _compute(node, shape)
        if data is None:
            return None
        if output.dtype not in INDEX_TYPES:
            return np.asarray(data).reshape(np.array(shape, dtype=int))
        limit = 2**31 if output.dtype == DataType.INT32 else 2**63
        items = [
            None if isinstance(item, int) and not -limit <= item < limit else item
            for item in np.asarray(data, dtype=object).flat
        ]
        return _objects(items).reshape(np.array(shape, dtype=int))
    except (ValueError, IndexError, TypeError, OverflowError):
        # The node is malformed. If it ever runs, the runtime says how.
        return None


def _objects(items: Any) -> Array:
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array


def _contents(value: ir.Value) -> Array | None:
    """Like `data_of`, but a small index tensor that is unknown is an array of None."""
    data, shape = data_of(value), shape_of(value)
    if data is None and value.dtype in INDEX_TYPES and shape is not None:
        size = dims.product(shape)
        if isinstance(size, int) and size <= SMALL:
            return np.full(np.array(shape, dtype=int), None)
    return data


def _compute(node: ir.Node, shape: Any) -> Any:
    op, inputs = node.op_type, [value for value in node.inputs if value is not None]
    if not inputs:
        return None
    if op in operators.SHAPE_READERS:
        source = shape_of(inputs[0])
        if source is None:
            return None
        part = source[attribute(node, "start", 0) : attribute(node, "end")]
        return _objects(part if op == "Shape" else [dims.product(source)])
    if op == "ConstantOfShape":
        fill = attribute(node, "value", np.zeros(1, np.float32)).reshape(())
        return np.full(shape, int(fill) if node.outputs[0].dtype in INDEX_TYPES else fill)
    if all(data_of(value) is None for value in inputs):
        return None
    if op == "Cast":
        return _cast(inputs[0], node.outputs[0].dtype)
    arrays: list[Any] = [_contents(value) for value in inputs]
    if arrays[0] is None:
        return None
    if op in _KEEP_ORDER:
        return arrays[0]
    if op == "Expand":
        return np.broadcast_to(arrays[0], shape)
    if any(array is None for array in arrays):
        return None
    if op in _ON_SIZES and arrays[0].dtype == object:
        rule = _ON_SIZES[op]
        return np.frompyfunc(lambda *a: None if None in a else rule(*a), len(arrays), 1)(*arrays)
    if op in _ON_FLOATS and arrays[0].dtype in (np.float32, np.float64):
        return _ON_FLOATS[op](*arrays)
    return _rearrange(node, arrays)


def _cast(value: ir.Value, to: DataType | None) -> Any:
    if value.dtype in INDEX_TYPES and to in (DataType.INT64, DataType.INT32, value.dtype):
        return data_of(value)
    known = constant_of(value)
    if known is None or known.dtype.kind not in "fib" or not np.isfinite(known).all():
        return None
    if to in INDEX_TYPES:
        return _objects([int(bool(x)) if to == DataType.BOOL else int(x) for x in known.flat])
    return known.astype(to.numpy()) if to in (DataType.FLOAT, DataType.DOUBLE) else None


def _rearrange(node: ir.Node, arrays: list[Array]) -> Any:
    first = arrays[0]
    match node.op_type:
        case "Concat":
            return np.concatenate(arrays, attribute(node, "axis"))
        case "Gather":
            return np.take(first, arrays[1].astype(np.int64), attribute(node, "axis", 0))
        case "Transpose":
            return first.transpose(attribute(node, "perm"))
        case "Where" if all(isinstance(item, int) for item in first.flat):
            return np.where(first.astype(bool), arrays[1], arrays[2])
        case "ReduceProd" if first.dtype == object and first.ndim == 1:
            return _objects([dims.product(first)])
        case "Range" if first.dtype == object:
            return _objects(list(range(*(array.item() for array in arrays))))
        case "Slice":
            return _slice(node, first)
    return None


def _slice(node: ir.Node, data: Array) -> Array | None:
    starts, ends = int_argument(node, 1, "starts"), int_argument(node, 2, "ends")
    if starts is None or ends is None:
        return None
    axes = int_argument(node, 3, "axes", list(range(len(starts))))
    steps = int_argument(node, 4, "", [1] * len(starts))
    if axes is None or steps is None:
        return None
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(start, end, step)
    return data[tuple(index)]
