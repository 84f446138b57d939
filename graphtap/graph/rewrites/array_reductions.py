"""The `reductions` that add up or compare, in NumPy, for tensors that have left the graph.

On a CPU these are several times as fast as the runtime's operators, which mask the padding in
further passes over each tensor. `engines/onnxruntime/choice.py` says when they are used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.graph.facts import Array
from graphtap.plan import STATS

# Samples are reduced together up to this many elements, which stay in the cache between passes.
_BLOCK = 2**18
_ROWS = 128


@dataclass(frozen=True)
class ArrayPooling:
    """How to pool one output of a run to samples × channels."""

    # Takes samples × positions × channels × positions, with the padding cut out.
    function: Callable[[Array], Array]
    dtype: np.dtype[Any]
    # The output of the run, and its axes. Without axes, each element is pooled by itself.
    output: str
    axes: tuple[int, int] | None = None
    # Each token axis, with the output that is samples × tokens, and not zero at the real ones.
    masks: tuple[tuple[int, str], ...] = ()

    @property
    def reads(self) -> list[str]:
        return [*(name for _, name in self.masks), self.output]

    def __call__(self, outputs: Mapping[str, Array]) -> Array:
        with np.errstate(all="ignore"):
            x = outputs[self.output]
            if self.axes is None:
                pooled = self.function(x.astype(self.dtype, copy=False).reshape(1, 1, x.size, 1))
                return pooled.reshape(x.shape + pooled.shape[2:])
            batch, channel = self.axes
            axes = [batch, *(axis for axis in range(x.ndim) if axis != batch)]
            masks = {axes.index(axis): outputs[name] for axis, name in self.masks}
            parts = [
                self.function(_grouped(block.astype(self.dtype, copy=False), axes.index(channel)))
                for block in _unpadded_blocks(x.transpose(axes), masks)
            ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _unpadded_blocks(x: Array, masks: Mapping[int, Array]) -> Iterator[Array]:
    """Consecutive samples of `x` without their padding: several if there is none, else one."""
    masks = {axis: real for axis, real in masks.items() if not real.all()}
    if not masks or not len(x):
        step = max(_BLOCK * len(x) // max(x.size, 1), 1)
        yield from (x[start : start + step] for start in range(0, max(len(x), 1), step))
        return
    rows = {a: np.broadcast_to(real != 0, (len(x), x.shape[a])) for a, real in masks.items()}
    for sample in range(len(x)):
        block = x[sample : sample + 1]
        for axis, real in rows.items():
            (places,) = real[sample].nonzero()
            if len(places) and places[-1] - places[0] == len(places) - 1:
                block = block[(slice(None),) * axis + (slice(places[0], places[-1] + 1),)]
            else:
                block = block.take(places, axis)
        yield block


def _grouped(x: Array, channel: int) -> Array:
    before, after = math.prod(x.shape[1:channel]), math.prod(x.shape[channel + 1 :])
    return x.reshape(len(x), before, x.shape[channel], after)


def _reduced(x: Array, ufunc: np.ufunc, initial: float) -> Array:
    """`ufunc` over both axes of positions."""
    # NumPy is slow on short rows, and adds rows in order, which loses digits if they are many.
    while x.shape[1] > _ROWS:
        samples, before, channels, after = x.shape
        width = before // _ROWS
        whole = x[:, : _ROWS * width].reshape(samples, _ROWS, width, channels, after)
        x = np.concatenate([ufunc.reduce(whole, 1), x[:, _ROWS * width :]], 1)
    x = x[:, 0] if x.shape[1] == 1 else ufunc.reduce(x, 1, initial=initial)
    found: Array = ufunc.reduce(x, 2, initial=initial)
    return found


def mean(x: Array) -> Array:
    return _reduced(x, np.add, 0) / max(x.shape[1] * x.shape[3], 1)


def maximum(x: Array) -> Array:
    return _reduced(x, np.maximum, -np.inf)


def norm(x: Array) -> Array:
    found: Array = np.sqrt(_reduced(x * x, np.add, 0))
    return found


def stats(x: Array) -> Array:
    columns = {"mean": mean(x), "min": _reduced(x, np.minimum, np.inf), "max": maximum(x)}
    scratch = x - columns["mean"][:, None, :, None]
    columns["std"] = np.sqrt(mean(np.square(scratch, scratch)))
    if (zeros := x == 0).any():
        scratch[...] = zeros
        columns["zeros"] = mean(scratch)
    found = np.zeros((len(x), x.shape[2], len(STATS)), x.dtype)
    for name, column in columns.items():
        found[..., STATS.index(name)] = column
    return found
