"""Asks ONNX Runtime for the output types of operators that ONNX's inference does not know."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.library import import_runtime
from graphtap.engines.onnxruntime.providers import CPU
from graphtap.engines.onnxruntime.session import session_options
from graphtap.graph.shapes.inference import Oracle


def oracle(runtime: Runtime) -> Oracle:
    def ask(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
        options = session_options(runtime, optimise=False)
        options.intra_op_num_threads = 1
        try:
            session = import_runtime().InferenceSession(
                model.SerializeToString(), options, [CPU], enable_fallback=False
            )
        except Exception:
            # The types stay unknown. If the node is ever needed, opening the model says why.
            return {}
        return {arg.name: _type_proto(arg.type, arg.shape) for arg in session.get_outputs()}

    return ask


def _type_proto(text: str, shape: Sequence[int | str | None]) -> onnx.TypeProto:
    match = re.fullmatch(r"tensor\((\w+)\)", text)
    if match is None:
        return onnx.TypeProto()
    # The runtime shows an unknown rank and a scalar alike.
    return onnx.helper.make_tensor_type_proto(ir.DataType[match[1].upper()], shape or None)
