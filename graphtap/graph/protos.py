"""Converts a value's type and symbolic shape to and from ONNX's `TypeProto`."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from graphtap.graph.facts import set_facts, shape_of
from graphtap.graph.shapes import dims
from graphtap.graph.shapes.dims import Dim

# onnx_ir has no map type. A value that holds maps has no `type`, and keeps its proto in `meta`.
FOREIGN_TYPE = "foreign_type"


def innermost(proto: onnx.TypeProto) -> onnx.TypeProto:
    """The type inside any sequences and optionals."""
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    return proto


def is_foreign(proto: onnx.TypeProto) -> bool:
    """Whether the type holds maps, which onnx_ir cannot represent."""
    return bool(innermost(proto).HasField("map_type"))


def write_type(value: ir.Value, symbols: dict[Dim, str]) -> onnx.TypeProto:
    """The type and shape of `value`. `symbols` gains a name for each symbolic size."""
    proto = onnx.TypeProto()
    if value.type is None:
        proto.CopyFrom(value.meta.get(FOREIGN_TYPE, proto))
        return proto
    ir.serde.serialize_type_into(proto, value.type)
    shape, inner = shape_of(value), innermost(proto)
    if shape is not None and inner.HasField("tensor_type"):
        inner.tensor_type.shape.SetInParent()
        for dim in shape:
            entry = inner.tensor_type.shape.dim.add()
            if isinstance(dim, int) and dim < 2**63:
                entry.dim_value = dim
            else:
                entry.dim_param = symbols.setdefault(dim, f"d{len(symbols)}")
    return proto


def read_type(proto: onnx.TypeProto, value: ir.Value, sizes: Mapping[str, Dim]) -> None:
    """Record `proto` as the facts of `value`. `sizes` gives the meaning of its symbols."""
    if is_foreign(proto):
        value.meta[FOREIGN_TYPE] = proto
        return
    tensor = innermost(proto).tensor_type
    if not tensor.elem_type:
        return
    value.type = ir.serde.deserialize_type_proto_for_type(proto)
    if tensor.HasField("shape"):
        # Some of ONNX's rules read a symbolic size as 0, and multiply on.
        smallest = 1 if sizes else 0
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= smallest
            else sizes.get(dim.dim_param) or dims.unknown()
            for dim in tensor.shape.dim
        ]
        set_facts(value, tuple(shape))
