"""Builds the small models that the tests run on."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

CNN = Path(__file__).parents[1] / "models" / "cnn.onnx"


def parse(text, opset=18, weights=None, **domains):
    """A model from ONNX's text syntax, without the header. `com_microsoft=1` adds a domain."""
    imports = {"": opset} | {name.replace("_", "."): version for name, version in domains.items()}
    listed = ", ".join(f'"{name}": {version}' for name, version in imports.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{listed}]> {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()
    )
    return model


def build(nodes, inputs, outputs, weights=None, opset=18, **domains):
    """A model from nodes. `inputs` maps names to float32 shapes, or to (dtype, shape)."""

    def declared(name, spec):
        dtype, shape = spec if isinstance(spec, tuple) else (np.float32, spec)
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declared(name, spec) for name, spec in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()],
    )
    imports = {"": opset} | {name.replace("_", "."): version for name, version in domains.items()}
    opsets = [helper.make_opsetid(*item) for item in imports.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_plain(model, feeds, optimise=True):
    """The outputs of an untouched ONNX Runtime session, by name."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


class Calibration:
    """Gives ONNX Runtime's quantiser some samples, in batches."""

    def __init__(self, samples, batch_size=None):
        count = len(next(iter(samples.values())))
        size = batch_size or min(count, 8)
        parts = range(0, count, size)
        self._batches = ({name: x[at : at + size] for name, x in samples.items()} for at in parts)

    def get_next(self):
        return next(self._batches, None)


def randn(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def relative_error(found, expected):
    """The size of the difference, as a share of the size of what was expected."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)
