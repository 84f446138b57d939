"""The graph that ONNX Runtime really runs, once it has fused and folded a model's nodes."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import session
from graphtap.errors import ModelError
from graphtap.formats.onnx import reading, writing
from graphtap.formats.source import Source


def fused(source: Source, runtime: Runtime) -> Source:
    """The model after the runtime has optimised it."""
    ort, options = session.import_runtime(), session.session_options(runtime, optimise=True)
    # The last level only changes layouts in memory, to ones that no other tensor could pair with.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        written = Path(folder, "model.onnx")
        options.optimized_model_filepath = str(Path(folder, "fused.onnx"))
        writing.write(source.standard, written)
        try:
            ort.InferenceSession(written, options, session.providers(runtime))
            proto = onnx.load(options.optimized_model_filepath)
        except Exception as cause:
            why = session.plain_message(cause)
            raise ModelError(
                f"ONNX Runtime cannot give the fused form of {source.name}: {why}"
            ) from cause
    result = reading.read_proto(proto, f"{source.name} (fused)", None, session.oracle(runtime))
    result.files = source.files
    return result
