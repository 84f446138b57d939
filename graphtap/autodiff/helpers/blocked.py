"""Keeps a convolutional network's backward pass in the CPU's blocked (NCHWc) layout.

The runtime holds a tensor in that layout only between a few operators: convolutions with fixed
weights, pools, some activations, and sums and products of tensors that it knows to have one shape.
Any other operator costs a copy out of the layout, and one back into it.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphtap.graph.builder import STOPS_GRADIENT, Tensor
from graphtap.graph.facts import DataType

# Set in `Graph.meta` if the graph is not going to run on the CPU.
ON_ACCELERATOR = "on_accelerator"
# Set there if it is going to run as it is written.
UNOPTIMISED = "unoptimised"
_BLOCK = 8


def is_blockable(x: Tensor) -> bool:
    """Whether `x` is a batch of images that the runtime could hold in blocks of channels."""
    b, dims = x.b, x.dims
    has_blocks = not (b.root.meta.get(ON_ACCELERATOR) or b.root.meta.get(UNOPTIMISED))
    if b.graph is not b.root or not has_blocks or x.dtype != DataType.FLOAT:
        return False
    return dims is not None and len(dims) == 4 and isinstance(dims[1], int) and not dims[1] % _BLOCK


def declared(y: Tensor, like: Tensor) -> Tensor:
    """`y`, with the runtime told that it has the shape of `like`, which it may not infer."""
    if is_blockable(like) and y.value.producer() is not None:
        assert like.dims is not None
        y.value.shape = ir.Shape([n if isinstance(n, int) else str(n) for n in like.dims])
    return y


def into_blocks(x: Tensor, channels: int) -> Tensor:
    """An identity convolution, which the runtime fuses with a Transpose before and a sum after."""
    return x.op("Conv", np.ones((channels, 1, 1, 1), np.float32), group=channels)


def where_positive(grad: Tensor, y: Tensor) -> Tensor:
    """`grad` times 1 where `y` is positive and 0 elsewhere. Both are blockable."""
    # A ramp so steep that only subnormal numbers are on it. Greater and Cast have no blocked form.
    step = y.op("HardSigmoid", alpha=np.finfo(np.float32).max, beta=0)
    # The ramp stands for a step, so its slope is no part of a second derivative.
    ramp = step.value.producer()
    assert ramp is not None
    ramp.meta[STOPS_GRADIENT] = True
    return declared(grad, y) * declared(step, y)
