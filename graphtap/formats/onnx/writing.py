"""Turns a graph back into an ONNX model, in memory or on disk."""

from __future__ import annotations

import contextlib
from pathlib import Path

import onnx
import onnx_ir as ir

from graphtap.errors import ModelError, root_cause
from graphtap.formats.files import atomic, check_distinct
from graphtap.formats.onnx.weights import FileTensor, replace_tensor, tensor_holders
from graphtap.graph import topology
from graphtap.graph.facts import shape_of
from graphtap.graph.protos import FOREIGN_TYPE
from graphtap.graph.shapes import dims

# Leaves room for the graph under protobuf's 2 GB.
INLINE_LIMIT = 1_900_000_000
# Smaller tensors stay in the model, where shape inference can read them.
_SMALLEST_EXTERNAL = 1024
_PAGE = 4096


def stored_bytes(model: ir.Model, *, external: bool = True) -> int:
    """The size of the weights, with or without those in files of their own."""
    return sum(
        tensor.nbytes
        for tensor, *_ in tensor_holders(model.graph)
        if tensor.dtype != ir.DataType.STRING and (external or not isinstance(tensor, FileTensor))
    )


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as a message. External weights stay in their files."""
    opsets = [onnx.helper.make_opsetid(*item) for item in model.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ModelError(f"the model is malformed: {root_cause(error)}") from error
    # The runtime refuses a version newer than it knows, even if nothing new is used. Before
    # version 4, every initializer had to be an input.
    proto.ir_version = max(needed, min(model.ir_version, 10), 4)
    proto.graph.name = proto.graph.name or "graph"
    values = (*model.graph.inputs, *model.graph.outputs)
    for value, info in zip(values, (*proto.graph.input, *proto.graph.output), strict=True):
        if FOREIGN_TYPE in value.meta:
            info.type.CopyFrom(value.meta[FOREIGN_TYPE])
    return proto


def files(model: ir.Model, path: Path) -> list[Path]:
    """The files that `write` makes: the model's, and for a large model its weights'."""
    return [path, Path(f"{path}.data")] if stored_bytes(model) > INLINE_LIMIT else [path]


def write(model: ir.Model, path: Path) -> None:
    """Write a self-contained model, atomically. Weights past 2 GB go to `<path>.data`."""
    written = files(model, path)
    tensors = (tensor for tensor, *_ in tensor_holders(model.graph))
    check_distinct(written, {tensor.path for tensor in tensors if isinstance(tensor, FileTensor)})
    model = model.clone()
    for value in model.graph.outputs:
        if value.shape is None and (shape := shape_of(value)) is not None:
            value.shape = ir.Shape([dims.shown(dim) for dim in shape])
    for node in topology.all_nodes(model.graph):
        for value in node.outputs:
            if not value.is_graph_output() and value.shape is None:
                value.type = None
    with contextlib.ExitStack() as stack:
        partial = stack.enter_context(atomic(path))
        for data in written[1:]:
            _move_out(model, stack.enter_context(atomic(data)), data.name)
        for tensor, holder, key in tensor_holders(model.graph):
            if isinstance(tensor, FileTensor):
                replace_tensor(
                    holder, key, ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
                )
        partial.write_bytes(to_proto(model).SerializeToString())


def _move_out(model: ir.Model, partial: Path, location: str) -> None:
    with partial.open("wb") as file:
        for tensor, holder, key in tensor_holders(model.graph):
            if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _SMALLEST_EXTERNAL:
                continue
            # The runtime maps aligned weights instead of reading them.
            file.write(bytes(-file.tell() % _PAGE))
            offset = file.tell()
            if isinstance(tensor, FileTensor):
                tensor.tofile(file)
            else:
                file.write(tensor.tobytes())
            shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
            moved = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
            replace_tensor(holder, key, moved)
