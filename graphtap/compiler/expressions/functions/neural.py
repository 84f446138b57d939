"""Functions that networks need and NumPy lacks, and any ONNX operator by its name."""

from __future__ import annotations

from typing import Any

import onnx

from graphtap.compiler.expressions.functions.operands import (
    ExpressionError,
    axis_in,
    check_broadcast,
    common_type,
    float_type,
    function,
    integer,
    rank,
    size_argument,
    sizes,
    tensor,
    working_type,
)
from graphtap.errors import listing, nearest
from graphtap.graph.builder import Builder, Tensor
from graphtap.graph.facts import DataType
from graphtap.graph.schemas import schema_of
from graphtap.graph.shapes.inference import check_node

# The modes of PyTorch's `interpolate`, as attributes of Resize.
_RESIZE_MODES: dict[str, dict[str, Any]] = {
    "linear": {"mode": "linear"},
    "cubic": {"mode": "cubic"},
    "nearest": {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    },
}
_SMALLEST_NORM = 1e-8


def _axis(x: Tensor, axis: Any) -> int:
    return integer(axis, "axis") if x.rank is None else axis_in(axis, x.rank)


@function("softmax")
def softmax(b: Builder, x: Tensor, axis: int = -1) -> Tensor:
    dtype = float_type(x)
    return x.cast(working_type(dtype)).op("Softmax", axis=_axis(x, axis)).cast(dtype)


@function("log_softmax")
def log_softmax(b: Builder, x: Tensor, axis: int = -1) -> Tensor:
    dtype = float_type(x)
    return x.cast(working_type(dtype)).op("LogSoftmax", axis=_axis(x, axis)).cast(dtype)


@function("cosine_similarity")
def cosine_similarity(b: Builder, x: Tensor, other: Any, axis: int = -1) -> Tensor:
    dtype = common_type(b, [x, other, 0.0])
    x, y = (tensor(b, each, working_type(dtype)) for each in (x, other))
    check_broadcast(x.dims, y.dims)
    if x.dims != y.dims:
        x, y = x.expand(y.shape), y.expand(x.shape)
    along = [_axis(x, axis)]
    x, y = (v / v.reduce("ReduceL2", along, True).op("Max", v.like(_SMALLEST_NORM)) for v in (x, y))
    return (x * y).sum(along).cast(dtype)


@function("resize")
def resize(b: Builder, x: Tensor, size: Any, mode: str = "linear") -> Tensor:
    wanted = [size_argument(n) for n in (size if isinstance(size, tuple | list) else [size])]
    if mode not in _RESIZE_MODES:
        raise ExpressionError(f"there is no mode {mode!r}. There are: {listing(_RESIZE_MODES)}.")
    if not 0 < len(wanted) <= min(rank(x), 3) or (mode == "cubic" and len(wanted) != 2):
        raise ExpressionError("it takes the sizes of the last one to three axes, or two if cubic.")
    if any(isinstance(n, int) and n < 1 for n in wanted):
        raise ExpressionError("sizes are positive.")
    # The runtime resizes float32 tensors of samples × channels × two or three axes.
    lead, own = sizes(x)[: -len(wanted)], sizes(x)[-len(wanted) :]
    ones = [1] * max(2 - len(wanted), 0)
    planes = x.cast(DataType.FLOAT)
    if len(lead) != 2 or ones:
        planes = planes.reshape([lead[0] if lead else 1, -1, *ones, *own])
    target = b.ints([*sizes(planes)[:2], *ones, *wanted])
    result = planes.op("Resize", None, None, target, **_RESIZE_MODES[mode])
    if len(lead) != 2 or ones:
        result = result.reshape([*lead, *wanted])
    return result.cast(x.dtype if mode == "nearest" else float_type(x))


def first_opset(op_type: Any, least: int) -> int:
    """The first opset from `least` on that has an operator."""
    versions = range(least, onnx.defs.onnx_opset_version() + 1) if isinstance(op_type, str) else ()
    found = next((n for n in versions if schema_of(op_type, "", n) is not None), None)
    if found is None:
        known = (schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
        raise ExpressionError(f"ONNX has no operator {op_type!r}. {nearest(str(op_type), known)}")
    return found


@function("op")
def op(
    b: Builder, x: Tensor, op_type: str, *others: Any, output: Any = (0, 1), **attrs: Any
) -> Tensor:
    """`output` is the place of the wanted output, and the number of all of them."""
    schema = schema_of(op_type, "", b.opset)
    assert schema is not None
    if unknown := sorted(attrs.keys() - schema.attributes.keys()):
        has = listing(schema.attributes, 20) or "none"
        raise ExpressionError(f"{op_type} has no attribute {unknown[0]!r}. It has: {has}.")
    inputs: list[Tensor | None] = [x]
    for place, given in enumerate(others, 1):
        declared = schema.inputs[min(place, len(schema.inputs) - 1)]
        plain = isinstance(given, int | float | list | tuple)
        dtype = x.dtype if plain and declared.type_str == schema.inputs[0].type_str else None
        made = None if given is None else tensor(b, given, dtype)
        if made is not None and plain and dtype is None and made.dtype == DataType.DOUBLE:
            made = tensor(b, given, DataType.FLOAT)
        inputs.append(made)
    try:
        node = b.node(op_type, output[1], *inputs, **attrs)
        check_node(node, b.root.opset_imports)
    except (ValueError, TypeError) as cause:
        raise ExpressionError(str(cause)) from None
    return b[node.outputs[output[0]]]
