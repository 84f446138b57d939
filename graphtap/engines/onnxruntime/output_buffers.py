"""Memory of NumPy's for the large outputs of a run on the CPU.

ONNX Runtime takes new memory in pages of 4 KB, whose faults can cost more than computing every
tensor of a model. NumPy asks for huge pages.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.shapes import dims
from graphtap.graph.topology import name_of

_LEAST_BYTES, _ALIGNMENT = 2**16, 64


def output_buffers(
    outputs: Iterable[ir.Value], sizes: Mapping[str, int], least: int
) -> dict[str, Array]:
    """Arrays in one block, for the outputs whose shapes follow from these sizes of dimensions.

    There are none if they would take less than `least` bytes.
    """
    layouts = {}
    for value in outputs:
        shape, dtype = facts.shape_of(value), value.dtype
        if shape is None or dtype is None or value.producer() is None:
            continue
        if all(name in sizes for dim in shape for name in dims.symbols(dim)):
            lengths = [max(dims.evaluate(dim, sizes), 0) for dim in shape]
            if (size := math.prod(lengths) * dtype.numpy().itemsize) >= _LEAST_BYTES:
                layouts[name_of(value)] = lengths, dtype.numpy(), size + -size % _ALIGNMENT
    *starts, total = itertools.accumulate((size for *_, size in layouts.values()), initial=0)
    if total < least:
        return {}
    block = np.empty(total + _ALIGNMENT, np.uint8)
    first = -block.ctypes.data % _ALIGNMENT
    return {
        name: np.ndarray(lengths, dtype, block, first + start)
        for (name, (lengths, dtype, _)), start in zip(layouts.items(), starts, strict=True)
    }
