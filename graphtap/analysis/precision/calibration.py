"""The lowest and the highest value of tensors, from ONNX Runtime's calibrator."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import onnx_ir as ir

from graphtap.analysis.precision.samples import SampleSplit
from graphtap.engines.onnxruntime.library import import_runtime, plain_message
from graphtap.engines.onnxruntime.providers import CPU
from graphtap.engines.onnxruntime.session import session_options
from graphtap.errors import ModelError
from graphtap.formats.onnx import writing
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.builder import Builder
from graphtap.graph.rewrites.prune import prune

Range = tuple[float, float]


def calibrate(source: Source, tensors: Sequence[str], samples: SampleSplit) -> dict[str, Range]:
    """The range of each of some float32 tensors over the calibration samples."""
    if not tensors:
        return {}
    ort, batches = import_runtime(), samples.calibration
    from onnxruntime import quantization

    model = source.standard.clone()
    graph, b = model.graph, Builder(model.graph)
    values = topology.values_by_name(graph)
    # The calibrator chooses tensors by the operators that read them, and needs their types.
    marks = [b.node("Size", 1, b[values[name]]).outputs[0] for name in tensors]
    graph.outputs[:] = [*marks, *(values[name] for name in tensors if values[name].producer())]
    prune(graph)
    for value in (value for value in graph.outputs if value.type is None):
        value.type = ir.TensorType(ir.DataType.INT64)
    names = list(map(topology.name_of, graph.inputs))
    feeds = ({name: batch.inputs[name] for name in names} for batch in batches if batch.inputs)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path, augmented = Path(folder, "model.onnx"), str(Path(folder, "augmented.onnx"))
        writing.write(model, path)
        try:
            calibrator = quantization.MinMaxCalibrater(
                path,
                ["Size"],
                augmented,
                use_external_data_format=len(writing.files(model, path)) > 1,
            )
            calibrator.augment_graph()
            # Its own session would be unoptimised, and would lack the user's operators.
            options = session_options(samples.model.runtime, optimise=True)
            calibrator.infer_session = ort.InferenceSession(augmented, options, [CPU])
            calibrator.collect_data(SimpleNamespace(get_next=lambda: next(feeds, None)))
            found = calibrator.compute_data()
        except (OSError, MemoryError):
            raise
        except Exception as cause:
            raise ModelError(
                f"ONNX Runtime cannot calibrate {source.name}: {plain_message(cause)}"
            ) from cause
    ranges = {name: found[name].range_value for name in tensors}
    return {name: (float(low.item()), float(high.item())) for name, (low, high) in ranges.items()}
