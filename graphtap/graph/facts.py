"""The *facts* of a tensor: its type, shape and small contents, as known before a run.

The element type is the value's `dtype`. The shape and the contents are kept in `meta`, where clones
share them and the runtime never sees them. `shapes/inference.py` finds them. This module also reads
a node's attributes and constant arguments.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphtap.graph.shapes.dims import Dim, Shape

Array: TypeAlias = NDArray[Any]
DataType = ir.DataType

# Shape arithmetic never needs more elements than this.
SMALL = 64
INDEX_TYPES = (DataType.INT64, DataType.INT32, DataType.BOOL)
HALF_TYPES = (DataType.FLOAT16, DataType.BFLOAT16)
FLOAT_TYPES = (DataType.FLOAT, DataType.DOUBLE, *HALF_TYPES)


def shape_of(value: ir.Value) -> Shape | None:
    """The shape of a tensor, or of every element of a sequence. None if the rank is unknown."""
    shape: Shape | None = value.meta.get("shape")
    return shape


def rank_of(value: ir.Value) -> int | None:
    shape = shape_of(value)
    return None if shape is None else len(shape)


def data_of(value: ir.Value) -> Array | None:
    """The contents of a small tensor.

    Index types give an object array of ints, symbolic sizes, and None for unknown elements.
    """
    data: Array | None = value.meta.get("data")
    return data


def constant_of(value: ir.Value) -> Array | None:
    """The contents of a small tensor, if they are the same on every run."""
    data = data_of(value)
    if data is None or data.dtype != object:
        return data
    if value.dtype is None or not all(isinstance(item, int) for item in data.flat):
        return None
    return data.astype(value.dtype.numpy())


def set_facts(value: ir.Value, shape: Shape | None, data: Array | None = None) -> None:
    value.meta["shape"] = shape
    value.meta["data"] = data


def copy_facts(source: ir.Value, target: ir.Value) -> None:
    target.type = source.type
    set_facts(target, shape_of(source), data_of(source))


def describe_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Record the facts of a value that holds `tensor`."""
    value.type = ir.TensorType(tensor.dtype)
    data = None
    if tensor.size <= SMALL and tensor.dtype != DataType.STRING:
        data = tensor.numpy()
        if tensor.dtype in INDEX_TYPES:
            data = data.astype(np.int64).astype(object)
    set_facts(value, tuple(tensor.shape.numpy()), data)


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant node. Its bytes are not read."""
    return ir.convenience.get_const_tensor(value)


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def is_sequence(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def is_float(value: ir.Value) -> bool:
    """Whether a tensor, or the elements of a sequence, can have a gradient."""
    return value.dtype in FLOAT_TYPES


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute as a plain value: lists for repeated ones, arrays for tensors."""
    attr = node.attributes.get(name)
    if attr is None:
        return default
    if attr.type == ir.AttributeType.TENSOR:
        return attr.value.numpy()
    return list(attr.value) if isinstance(attr.value, tuple) else attr.value


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def argument(
    node: ir.Node, index: int, name: str = "", default: list[Any] | None = None
) -> list[Dim | None] | None:
    """A list that old opsets give as attribute `name` and new ones as input `index`.

    It is `default` if absent, and None if not even its length is known before the run.
    """
    if name in node.attributes:
        return list(np.ravel(attribute(node, name)).tolist())
    value = input_at(node, index)
    if value is None:
        return default
    data = data_of(value)
    if data is not None:
        return list(data.ravel().tolist())
    match shape_of(value):
        case ():
            return [None]
        case (int(length),) if length <= SMALL:
            return [None] * length
    return None


def int_argument(
    node: ir.Node, index: int, name: str = "", default: list[int] | None = None
) -> list[int] | None:
    """Like `argument`, but None unless every element is a known number."""
    items = argument(node, index, name, default)
    known = [item for item in items or [] if isinstance(item, int)]
    return known if items is not None and len(known) == len(items) else None
