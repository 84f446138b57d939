"""What a session needs on CUDA and TensorRT: their libraries, and the choice of TF32."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
from dataclasses import replace

import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.library import import_runtime
from graphtap.engines.onnxruntime.providers import CUDA, TENSORRT, Provider
from graphtap.graph import operators, topology

_ERRORS_ONLY = 3


def is_among(chosen: list[Provider]) -> bool:
    """Whether CUDA's provider is one of these."""
    return any(provider.name == CUDA for provider in chosen)


def for_graph(chosen: list[Provider], runtime: Runtime, graph: ir.Graph) -> list[Provider]:
    """The providers, with TF32 allowed if the graph has no float32 product that it could round.

    With `use_tf32=0`, CUDA's convolutions go without tensor cores whatever their type.
    """
    if not is_among(chosen) or "use_tf32" in dict(runtime.provider_options):
        return chosen
    products = [node for node in topology.all_nodes(graph) if node.op_type in operators.PRODUCTS]
    types = {value.dtype for node in products for value in topology.inputs_of(node)[:1]}
    if not types or not types <= {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}:
        return chosen
    return [
        replace(p, options=p.options | {"use_tf32": "1"}) if p.name == CUDA else p for p in chosen
    ]


def prepare(chosen: list[Provider], runtime: Runtime) -> None:
    """Set up the process for these providers, before a session opens."""
    if is_among(chosen):
        load_libraries()
        # Outside any session's log, the runtime warns each time that CUDA is not a plug-in.
        import_runtime().set_default_logger_severity(_ERRORS_ONLY)
    if chosen[0].name == TENSORRT and not runtime.tf32:
        # TensorRT's provider has no option for TF32, and its builder reads this variable.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


@functools.cache
def load_libraries() -> list[str]:
    """Load the CUDA libraries, also pip's, which are off the loader's path. Returns the missing."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        import_runtime().preload_dlls()
    return re.findall(r"Failed to load (.+?): ", printed.getvalue())
