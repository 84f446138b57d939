"""Reads an ONNX model into a sorted graph with unique names and no function calls."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphtap.errors import ModelError, byte_size, root_cause
from graphtap.formats import other_formats
from graphtap.formats.files import head
from graphtap.formats.onnx.checking import check_and_sort
from graphtap.formats.onnx.weights import link_weights, take_weights
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.facts import attribute, shape_of
from graphtap.graph.names import name_nodes, name_values
from graphtap.graph.protos import FOREIGN_TYPE, is_foreign
from graphtap.graph.rewrites.inline import inline_functions
from graphtap.graph.rewrites.training_mode import for_inference
from graphtap.graph.shapes.inference import Oracle, infer
from graphtap.support.memory import paused_collector

PROTOBUF_LIMIT = 2**31 - 1
_MALFORMED = (
    ir.serde.SerdeError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
)


def read_file(path: Path, oracle: Oracle | None = None) -> Source:
    _refuse(path, other_formats.of_folder(path) if os.path.isdir(path) else None)
    start = head(path, ModelError)
    _refuse(path, other_formats.by_signature(start, path))
    try:
        if path.stat().st_size > PROTOBUF_LIMIT:
            raise _NotOnnxError(
                f"{path} has {byte_size(path.stat().st_size)}, and an ONNX file holds at most 2 "
                "GB. If this is the weights file, give the `.onnx` file beside it."
            )
        return read_proto(parse(path.read_bytes(), str(path)), str(path), path, oracle)
    except _NotOnnxError:
        _refuse(path, other_formats.of_unreadable(start, path))
        raise


class _NotOnnxError(ModelError):
    """The content is no ONNX model at all, so it may be a model of another format."""


def _refuse(path: Path, other_format: str | None) -> None:
    if other_format is not None:
        raise ModelError(f"{path} is not an ONNX model: it is {other_format}") from None


def parse(content: bytes, name: str) -> onnx.ModelProto:
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError as cause:
        raise _NotOnnxError(
            f"{name} cannot be parsed as ONNX: it is truncated, corrupt, nested too deeply, or "
            "another kind of file. Download or export it again."
        ) from cause
    return proto


def read_proto(
    proto: onnx.ModelProto, name: str, path: Path | None = None, oracle: Oracle | None = None
) -> Source:
    """Read a model from its message, which is changed, and whose weights the result shares."""
    if not proto.HasField("graph") or not proto.opset_import:
        lacks = "opset" if proto.HasField("graph") else "graph"
        raise _NotOnnxError(f"{name} has no {lacks}: it is truncated, or not an ONNX model.")
    try:
        return _read(proto, name, path, oracle)
    except _MALFORMED as error:
        raise ModelError(f"{name} is malformed: {root_cause(error)}") from error


@paused_collector()
def _read(proto: onnx.ModelProto, name: str, path: Path | None, oracle: Oracle | None) -> Source:
    # What an exporter says of a weight outlives its stale shape.
    said = {v.name: {p.key: p.value for p in v.metadata_props} for v in proto.graph.value_info}
    foreign, arrays = _simplify(proto), take_weights(proto.graph)
    if arrays:
        # A message frees its memory only as a whole, so nothing may refer to the old one.
        proto = onnx.ModelProto.FromString(proto.SerializeToString())
    model = ir.serde.deserialize_model(proto)
    graph = model.graph
    for key, value in graph.initializers.items():
        value.metadata_props.update(said.get(key, {}))
    for key, array in arrays.items():
        graph.initializers[key].const_value = ir.Tensor(array, name=key)
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports[""] = graph.opset_imports.pop("ai.onnx")
    graph.opset_imports.setdefault("", 17)
    for value in (*graph.inputs, *graph.outputs):
        if value.name in foreign:
            value.meta[FOREIGN_TYPE] = foreign[value.name]
    defaults = frozenset(topology.name_of(v) for v in graph.inputs if v.is_initializer())
    for inner in topology.all_graphs(graph):
        inner.inputs[:] = [value for value in inner.inputs if not value.is_initializer()]
    check_and_sort(graph)
    name_nodes(graph)
    if model.functions:
        for function in model.functions.values():
            check_and_sort(function.graph)
        inline_functions(model, name)
        name_nodes(graph)
    name_values(graph)
    files = link_weights(graph, path, name)
    if model.producer_name == "pytorch":
        _separate_equal_weights(graph)
    for node in topology.all_nodes(graph):
        for value in node.outputs:
            # Declared shapes are often stale, and the runtime's optimiser would believe them.
            value.shape = None
    infer(graph, oracle)
    _forget_unproven_sizes(graph)
    files = [path, *files] if path else []
    # The author's graph stays as it is, since a store's fingerprint is taken from it.
    standard, notes = for_inference(model)
    if (opset := graph.opset_imports[""]) > (known := onnx.defs.onnx_opset_version()):
        notes.append(
            f"This model uses opset {opset}, and onnx {onnx.__version__} stops at {known}, so its "
            "newer operators may lack types, shapes and gradients. Run `pip install -U onnx`."
        )
    return Source(name, model, standard, files, notes, defaults=defaults, oracle=oracle)


def _forget_unproven_sizes(graph: ir.Graph) -> None:
    """Drop the declared sizes of loop-carried values, which may grow with each iteration."""
    for node in topology.all_nodes(graph):
        if (node.domain, node.op_type) != ("", "Loop"):
            continue
        for value in attribute(node, "body").inputs[2:]:
            known = shape_of(value)
            if value.shape is not None and known is not None:
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in known])
            elif value.shape is not None:
                # The runtime needs the rank to stack the results of no iterations.
                value.shape = ir.Shape([None] * len(value.shape))


def _separate_equal_weights(graph: ir.Graph) -> None:
    """Make a Constant of each weight that PyTorch's tracer wrote as an Identity of an equal one.

    Otherwise the two would be counted, differentiated and trained as one.
    """
    for node in graph:
        if node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", topology.name_of(node)):
            weight = node.inputs[0]
            tensor = None if weight is None else weight.const_value
            if tensor is not None and not node.outputs[0].is_graph_output():
                node.op_type = "Constant"
                node.resize_inputs(0)
                node.attributes["value"] = ir.AttrTensor("value", tensor)


def _graph_protos(holder: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto]:
    if isinstance(holder, onnx.GraphProto):
        yield holder
    for node in holder.node:
        for attr in node.attribute:
            if attr.HasField("g"):
                yield from _graph_protos(attr.g)


def _simplify(proto: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Remove what onnx_ir cannot hold or must not believe, and return the map types by name."""
    foreign = {}
    holders: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    for holder in holders:
        holder.ClearField("value_info")
        for graph in _graph_protos(holder):
            graph.ClearField("value_info")
            for info in (*graph.input, *graph.output):
                if is_foreign(info.type):
                    foreign[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
                    info.ClearField("type")
            graph.initializer.extend(map(_dense, graph.sparse_initializer))
            graph.ClearField("sparse_initializer")
            for node in graph.node:
                for attr in node.attribute:
                    if node.op_type == "Constant" and attr.name == "sparse_value":
                        attr.CopyFrom(
                            onnx.helper.make_attribute("value", _dense(attr.sparse_tensor))
                        )
    return foreign


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ValueError(f"the sparse tensor {sparse.values.name!r} is stored externally")
    values, indices = (onnx.numpy_helper.to_array(t) for t in (sparse.values, sparse.indices))
    size = math.prod(sparse.dims) * values.itemsize
    if size > PROTOBUF_LIMIT:
        raise ValueError(f"the sparse tensor {sparse.values.name!r} declares {byte_size(size)}")
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
