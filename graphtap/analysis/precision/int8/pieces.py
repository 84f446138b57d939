"""Has ONNX Runtime's quantiser write each node's integer form once, and splices those into graphs.

The quantiser gets the nodes alone, each reading inputs of its own graph. So a trial costs no more
than a copy, no message comes near 2 GB, and the rest of the model keeps its names and metadata.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphtap.analysis.precision.calibration import Range
from graphtap.engines.onnxruntime.library import import_runtime, plain_message
from graphtap.errors import ModelError
from graphtap.formats.onnx import writing
from graphtap.graph import facts, topology
from graphtap.graph.copying import Copier
from graphtap.graph.facts import Array, DataType
from graphtap.graph.names import namer_for
from graphtap.graph.topology import name_of

# The name of the Identity that makes the quantiser treat a tensor, before the tensor's own name.
_MARK = "graphtap/quantised:"
# The most bytes of weights that the quantiser gets at once.
_CHUNK = 400 * 10**6


class Pieces:
    """What the quantiser wrote. `values` holds its tensors by name, and `nodes` its nodes."""

    def __init__(self) -> None:
        self.values: dict[str, ir.Value] = {}
        self.nodes: dict[str, ir.Node] = {}
        self.opsets: dict[str, int] = {}

    def add(self, proto: onnx.ModelProto) -> None:
        # A message keeps the memory of the float32 weights that were deleted from it.
        graph = ir.serde.deserialize_model(onnx.load_from_string(proto.SerializeToString())).graph
        self.values |= topology.values_by_name(graph)
        self.nodes |= {name_of(node): node for node in graph}
        self.opsets |= graph.opset_imports

    def quantised(self, tensor: str) -> ir.Value:
        """A tensor, or a table, after it has been quantised and dequantised."""
        return topology.inputs_of(self.nodes[_MARK + tensor])[0]


def static_pieces(
    nodes: Sequence[ir.Node],
    marked: Sequence[ir.Value],
    ranges: Mapping[str, Range],
    scales: Mapping[str, tuple[int, Array]],
    biases: Mapping[str, Array],
) -> Pieces:
    """Quantise the inputs of `nodes`, and the `marked` tensors.

    `scales` has each weight's axis of channels and their scales. `biases` replace those weights.
    """
    quantization = _quantization()
    from onnxruntime.quantization.calibrate import TensorsData

    def as_overrides(axis: int, channels: Array) -> list[dict[str, Any]]:
        common = {"quant_type": quantization.QuantType.QInt8, "axis": axis}
        return [
            common | {"scale": np.array(x), "zero_point": np.array(0, np.int8)} for x in channels
        ]

    def write(proto: onnx.ModelProto) -> onnx.ModelProto:
        known = {x.name: ranges[x.name] for x in proto.graph.input}
        bounds = {name: tuple(np.array(x, np.float32) for x in own) for name, own in known.items()}
        operators = sorted({node.op_type for node in proto.graph.node})
        held = (x.name for x in proto.graph.initializer if x.name in scales)
        overrides = {name: as_overrides(*scales[name]) for name in held}
        # Every tensor has its type, so the quantiser need not save the model to infer them.
        quantization.quant_utils.add_infer_metadata(proto)
        quantiser = quantization.QDQQuantizer(
            proto,
            True,
            False,
            quantization.QuantType.QInt8,
            quantization.QuantType.QUInt8,
            TensorsData(quantization.CalibrationMethod.MinMax, bounds),
            [],
            [],
            operators,
            {"OpTypesToExcludeOutputQuantization": operators, "TensorQuantOverrides": overrides},
        )
        written: onnx.ModelProto = quantiser.quantize_model()
        return written

    return _written(Pieces(), [*nodes, *marked], write, biases)


def dynamic_pieces(nodes: Sequence[ir.Node], reduce_range: bool) -> Pieces:
    """The integer forms of `nodes` that quantise their inputs at run time."""
    quantization, pieces = _quantization(), Pieces()

    def write(proto: onnx.ModelProto, signed: bool) -> onnx.ModelProto:
        kind = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path, limited = Path(folder, "dynamic.onnx"), reduce_range and signed
            quantization.quantize_dynamic(
                proto, path, per_channel=signed, reduce_range=limited, weight_type=kind
            )
            return onnx.load(path)

    # The runtime's ConvInteger takes only unsigned weights, with one scale.
    for signed in (True, False):
        own = [node for node in nodes if (node.op_type != "Conv") == signed]
        _written(pieces, own, functools.partial(write, signed=signed), {})
    return pieces


def _quantization() -> Any:
    import_runtime()
    from onnxruntime import quantization

    return quantization


def _written(
    pieces: Pieces,
    items: Sequence[ir.Node | ir.Value],
    write: Callable[[onnx.ModelProto], onnx.ModelProto],
    biases: Mapping[str, Array],
) -> Pieces:
    for chunk in _chunks(items):
        proto = writing.to_proto(_isolated(chunk, biases))
        try:
            with _no_advice():
                pieces.add(write(proto))
        except (OSError, MemoryError):
            raise
        except Exception as cause:
            raise ModelError(f"ONNX Runtime's quantiser fails: {plain_message(cause)}") from cause
    return pieces


@contextlib.contextmanager
def _no_advice() -> Iterator[None]:
    """The quantiser advises, through the root logger, to prepare a model that is prepared."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _reads(item: ir.Node | ir.Value) -> list[ir.Value]:
    return topology.inputs_of(item) if isinstance(item, ir.Node) else [item]


def _chunks(items: Sequence[ir.Node | ir.Value]) -> Iterator[list[ir.Node | ir.Value]]:
    chunk, size = list[ir.Node | ir.Value](), 0
    for item in items:
        own = sum(x.const_value.nbytes for x in _reads(item) if x.const_value is not None)
        if chunk and size + own > _CHUNK:
            yield chunk
            chunk, size = [], 0
        chunk.append(item)
        size += own
    yield from [chunk] if chunk else []


def _isolated(items: Sequence[ir.Node | ir.Value], biases: Mapping[str, Array]) -> ir.Model:
    """A model of nodes that read only its inputs and weights, and of a mark for each tensor."""
    opsets = dict(topology.graph_of(items[0]).opset_imports)
    graph, known = ir.Graph([], [], nodes=[], opset_imports=opsets), dict[ir.Value, ir.Value]()

    def brought(value: ir.Value) -> ir.Value:
        if value not in known:
            known[value] = copy = ir.Value(name=value.name, type=value.type)
            if value.is_initializer() and value.const_value is not None:
                array = biases.get(name_of(value), value.const_value.numpy())
                copy.const_value = ir.Tensor(array, name=value.name)
                graph.register_initializer(copy)
            else:
                graph.inputs.append(copy)
        return known[value]

    for item in items:
        if isinstance(item, ir.Value):
            node = ir.Node("", "Identity", [brought(item)], name=_MARK + name_of(item))
            names = [name_of(item) + "/marked"]
        else:
            inputs = [None if value is None else brought(value) for value in item.inputs]
            attributes, count = list(item.attributes.values()), len(item.outputs)
            node = ir.Node(
                item.domain, item.op_type, inputs, attributes, num_outputs=count, name=item.name
            )
            names = [(value.name and result_name(value)) or "" for value in item.outputs]
        for value, name in zip(node.outputs, names, strict=True):
            value.name, value.type = name, ir.TensorType(DataType.FLOAT)
        graph.append(node)
        graph.outputs.extend(topology.outputs_of(node))
    return ir.Model(graph, ir_version=10)


def result_name(value: ir.Value) -> str:
    """The name, among the pieces, of a node's result. Its own may be that of an input there."""
    return f"{value.name}/int8"


class Splicer:
    """Copies pieces into a clone of the float32 graph, each at most once."""

    def __init__(self, graph: ir.Graph, pieces: Pieces) -> None:
        self.graph, self.values = graph, topology.values_by_name(graph)
        self.nodes = {name_of(node): node for node in graph}
        self._free, self._copies = namer_for(graph), dict[str, ir.Value]()
        self._opsets = pieces.opsets

    def copy(self, value: ir.Value, beside: ir.Node | None) -> ir.Value:
        """A tensor of the pieces, with all that makes it. New nodes join the layer of `beside`."""
        name, node = name_of(value), value.producer()
        if name in self._copies:
            return self._copies[name]
        if node is None and (value.const_value is None or self._is_unchanged(value)):
            return self.values[name]
        if node is None:
            assert value.const_value is not None
            copy = self._copies[name] = ir.Value(
                name=self._free(name), const_value=value.const_value
            )
            facts.describe_constant(copy, value.const_value)
            copy.shape = ir.Shape(value.const_value.shape.numpy())
            self.graph.register_initializer(copy)
            return copy
        inputs: dict[ir.Value, ir.Value | None] = {x: self.copy(x, beside) for x in _reads(node)}
        own = Copier(self._free, inputs).node(node)
        own.metadata_props.update(beside.metadata_props if beside else {})
        self.graph.opset_imports.setdefault(node.domain, self._opsets.get(node.domain, 1))
        self.graph.append(own)
        self._copies |= dict(zip(map(name_of, node.outputs), own.outputs, strict=True))
        return self._copies[name]

    def _is_unchanged(self, weight: ir.Value) -> bool:
        """Whether the graph has this weight too. The quantiser transposes some in place."""
        own = self.values.get(name_of(weight))
        if own is None or own.const_value is None or weight.const_value is None:
            return False
        return bool(np.array_equal(own.const_value.numpy(), weight.const_value.numpy()))
