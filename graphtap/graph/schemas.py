"""ONNX's schemas of operators, and attributes of the types that they demand."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir


@functools.cache
def schema_of(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    """The schema of an operator at an opset, or None if ONNX does not know the operator."""
    try:
        return onnx.defs.get_schema(op, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def make_attribute(name: str, value: Any, schema: onnx.defs.OpSchema | None) -> ir.Attr:
    """An attribute of the type that the schema gives, so that `alpha=1` is a float."""
    if isinstance(value, ir.Attr):
        return value
    kind = None
    if schema is not None and name in schema.attributes:
        kind = ir.AttributeType(int(schema.attributes[name].type))  # type: ignore[call-overload]
    match kind:
        case ir.AttributeType.FLOAT:
            value = float(value)
        case ir.AttributeType.FLOATS:
            value = [float(item) for item in value]
        case ir.AttributeType.INT:
            value = int(value)
        case ir.AttributeType.INTS:
            value = [int(item) for item in value]
        case ir.AttributeType.TENSOR if isinstance(value, np.ndarray):
            value = ir.tensor(value)
    return ir.convenience.convert_attribute(name, value, kind)
