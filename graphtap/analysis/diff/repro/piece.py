"""Some nodes of a side as a model of their own, with data, in the layout of ONNX's test cases."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.engines import DEFAULT_ENGINE, Runtime
from graphtap.errors import ModelError, byte_size
from graphtap.formats.onnx import reading, writing
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.subgraph import GIVEN, excerpt
from graphtap.graph.topology import name_of

MODEL, DATA = "model.onnx", "test_data_set_0"
# An expected value keeps A's type if B's would move it by more than this, as an overflow does.
_FITS = 0.01


@dataclass
class Piece:
    """A model with one output, and the values of its inputs in their order."""

    runtime: Runtime
    model: ir.Model
    inputs: dict[str, Any]

    @classmethod
    def cut(
        cls, run: ModelRun, nodes: Collection[ir.Node], end: str, values: Mapping[str, Any]
    ) -> Piece:
        """The `nodes` that compute `end`. Other activations that they need come from `values`."""
        values = {**run.feeds, **values}
        if not nodes:
            raise ModelError(f"no node computes {end!r}.")
        given = {run.tensors[name] for name in values if run.tensors[name].producer() not in nodes}
        model = excerpt(run.tapped.source.standard, [run.tensors[end]], given)
        run.tapped.source.verify(model.graph)
        inputs = {}
        for value in model.graph.inputs:
            value.name = name = name_of(value).removeprefix(GIVEN)
            inputs[name] = _tensor(name, run.encoded(name, values[name]))
            value.shape = ir.Shape(np.shape(inputs[name]))
        if end in run.tapped.grids:
            _dequantise_output(model.graph, run.tapped.grids[end].scale, run.tapped.grids[end].zero)
        model.graph.outputs[0].shape = ir.Shape([None] * _tensor(end, values[end]).ndim)
        for node in topology.all_nodes(model.graph):
            # Exporters keep stack traces here, with the paths and the code of the model's author.
            node.metadata_props.clear()
        model.graph.name = "repro"
        return cls(replace(run.tapped.model.runtime, engine=DEFAULT_ENGINE), model, inputs)

    def write(self, folder: Path, expected: Any) -> None:
        """Write the model, its inputs, and the output that it should give."""
        (folder / DATA).mkdir(parents=True)
        writing.write(self.model, folder / MODEL)
        for index, (name, value) in enumerate(self.inputs.items()):
            write_tensor(folder / DATA / f"input_{index}.pb", name, value)
        [output] = self.model.graph.outputs
        if measure.is_float(expected) and output.dtype and output.dtype.is_floating_point():
            with np.errstate(all="ignore"):
                narrowed = expected.astype(output.dtype.numpy())
            expected = narrowed if measure.error(expected, narrowed) < _FITS else expected
        write_tensor(folder / DATA / "output_0.pb", name_of(output), expected)

    def run_written(self, folder: Path, optimise: bool) -> tuple[Array, Any]:
        """The expected output and the one that a plain session gives, from the files alone."""
        from graphtap.engines.onnxruntime.session import Session
        from graphtap.engines.onnxruntime.type_oracle import oracle

        source = reading.read_file(folder / MODEL, oracle(self.runtime))
        feeds = {
            name_of(value): _read_tensor(folder / DATA / f"input_{index}.pb")
            for index, value in enumerate(source.standard.graph.inputs)
        }
        [found] = Session(source.standard, self.runtime, source.name, optimise).run(feeds).values()
        return _read_tensor(folder / DATA / "output_0.pb"), found


def _dequantise_output(graph: ir.Graph, scale: Array, zero: Array) -> None:
    """End an integer result in real numbers, since the expected ones may lie outside its range."""
    [result] = graph.outputs
    constants = [
        ir.Value(name=f"{result.name}/{role}", const_value=ir.tensor(array))
        for role, array in (("scale", scale), ("zero_point", zero))
    ]
    for constant in constants:
        graph.register_initializer(constant)
    node = ir.Node("", "DequantizeLinear", [result, *constants], name=f"{result.name}/dequantise")
    node.outputs[0].name = f"{result.name}/real"
    node.outputs[0].dtype = ir.DataType.from_numpy(scale.dtype)
    graph.append(node)
    graph.outputs[0] = node.outputs[0]


def _tensor(name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray):
        raise ModelError(f"{name!r} is a sequence or a map, and only tensors are written.")
    return value


def write_tensor(path: Path, name: str, value: Any) -> None:
    if _tensor(name, value).nbytes >= reading.PROTOBUF_LIMIT:
        raise ModelError(f"{name!r} has {byte_size(value.nbytes)}, and a .pb file holds 2 GB.")
    path.write_bytes(onnx.numpy_helper.from_array(value, name).SerializeToString())


def _read_tensor(path: Path) -> Array:
    return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(path.read_bytes()))
