"""Whether this CPU's int8 kernels saturate."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.session import Session
from graphtap.graph.builder import Builder
from graphtap.graph.facts import DataType
from graphtap.graph.topology import name_of


@functools.cache
def cpu_saturates() -> bool:
    """Whether this CPU clips sums of uint8 × int8 products at 16 bits, as x86 without VNNI does."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 13})
    b = Builder(graph)
    x = b.value("x", ir.TensorType(DataType.UINT8), (16, 64))
    graph.inputs.append(x.value)
    graph.outputs.append(b.op("MatMulInteger", x, b.const(np.full((64, 16), 127, np.int8))).value)
    session = Session(ir.Model(graph, ir_version=8), Runtime(), "a test of the CPU")
    [found] = session.run({name_of(x.value): np.full((16, 64), 255, np.uint8)}).values()
    return bool((found != 64 * 255 * 127).any())
