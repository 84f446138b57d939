"""The lowest and the highest value of tensors, from ONNX Runtime's calibrator."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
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
from graphtap.support.memory import trim_heap

Range = tuple[float, float]


# Ranges have settled once twice the samples widen them by less than this share, on average.
_SETTLED = 0.15


def calibrate(
    source: Source, tensors: Sequence[str], samples: SampleSplit, fewest: float = math.inf
) -> dict[str, Range]:
    """The range of each of some float32 tensors over the calibration samples.

    After the `fewest` samples, it ends as soon as the ranges have settled.
    """
    if not tensors:
        return {}
    ort = import_runtime()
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
            ranges = _collected(calibrator, names, tensors, samples, fewest)
        except (OSError, MemoryError):
            raise
        except Exception as cause:
            raise ModelError(
                f"ONNX Runtime cannot calibrate {source.name}: {plain_message(cause)}"
            ) from cause
    # It holds two copies of the weights.
    del calibrator
    trim_heap()
    return ranges


def _collected(
    calibrator: Any,
    inputs: Sequence[str],
    tensors: Sequence[str],
    samples: SampleSplit,
    goal: float,
) -> dict[str, Range]:
    pending, ends = iter(samples.calibration), np.zeros((len(tensors), 2))

    def next_feeds() -> dict[str, Any] | None:
        batch = next(pending, None) if samples.calibrated_count < goal else None
        if batch is None or batch.inputs is None:
            return None
        samples.calibrated_count += len(batch.ids)
        return {name: batch.inputs[name] for name in inputs}

    while samples.calibrated_count < samples.calibration_count:
        calibrator.collect_data(SimpleNamespace(get_next=next_feeds))
        found, before = calibrator.compute_data(), np.diff(ends)
        ends = np.array([[x.item() for x in found[name].range_value] for name in tensors])
        with np.errstate(all="ignore"):
            if np.nan_to_num(1 - before / np.diff(ends)).mean() < _SETTLED:
                break
        goal = 2 * samples.calibrated_count
    return {name: (low, high) for name, (low, high) in zip(tensors, ends.tolist(), strict=True)}
