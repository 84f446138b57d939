"""Memory for the large outputs of a session's first run on the CPU.

ONNX Runtime's arena takes new memory in pages of 4 KB, whose faults can cost more than computing
every tensor of a model. NumPy asks for huge pages. Later runs reuse the arena, and fault no more.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.shapes import dims
from graphtap.graph.topology import name_of

_LEAST_BYTES, _LEAST_TOTAL, _ALIGNMENT = 2**16, 2**26, 64


def output_buffers(graph: ir.Graph, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Arrays in one block, for the outputs whose shapes follow from these sizes of dimensions."""
    layouts = {}
    for value in graph.outputs:
        shape, dtype = facts.shape_of(value), value.dtype
        if shape is None or dtype is None or value.producer() is None:
            continue
        if all(name in sizes for dim in shape for name in dims.symbols(dim)):
            lengths = [max(dims.evaluate(dim, sizes), 0) for dim in shape]
            if (size := math.prod(lengths) * dtype.numpy().itemsize) >= _LEAST_BYTES:
                layouts[name_of(value)] = lengths, dtype.numpy(), size + -size % _ALIGNMENT
    *starts, total = itertools.accumulate((size for *_, size in layouts.values()), initial=0)
    if total < _LEAST_TOTAL:
        return {}
    block = np.empty(total + _ALIGNMENT, np.uint8)
    first = -block.ctypes.data % _ALIGNMENT
    return {
        name: np.ndarray(lengths, dtype, block, first + start)
        for (name, (lengths, dtype, _)), start in zip(layouts.items(), starts, strict=True)
    }
