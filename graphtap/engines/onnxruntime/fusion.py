"""The graph that ONNX Runtime really runs, once it has fused and folded a model's nodes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import onnx

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import session
from graphtap.engines.onnxruntime.library import import_runtime
from graphtap.engines.onnxruntime.type_oracle import oracle
from graphtap.errors import ModelError
from graphtap.formats.onnx import reading
from graphtap.formats.source import Source


def fused(source: Source, runtime: Runtime) -> Source:
    """The model after the runtime has optimised it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "fused.onnx")

        def configure(options: Any) -> None:
            # The last level only changes layouts in memory, to ones that nothing could pair with.
            level = import_runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.graph_optimization_level = level
            save_optimised(options, path)

        try:
            session.Session(source.standard, runtime, source.name, configure=configure)
        except ModelError as cause:
            raise ModelError(
                f"{source.name} has no fused form that can be read. {cause}"
            ) from cause
        proto = onnx.load(path)
    result = reading.read_proto(proto, f"{source.name} (fused)", None, oracle(runtime))
    result.files = source.files
    return result


def save_optimised(options: Any, path: Path) -> None:
    """Make a session write the graph that it will run, with its weights in a file beside it."""
    options.optimized_model_filepath = str(path)
    # Or the graph would refer to the weights where the session found them.
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, f"{path.stem}.data")
