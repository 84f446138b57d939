"""A padding mask, and how to read the real tokens from it: on arrays, and inside the graph."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.graph.builder import Tensor
from graphtap.graph.facts import Array, DataType
from graphtap.graph.topology import name_of

# A mask that is added to attention scores hides a position with this number or a lower one.
HIDING = -100


class RealIf(enum.Enum):
    """How a mask's entry compares with its `number` at a real token."""

    # A mask of ones and zeros, or token ids with a padding id.
    DIFFERENT = enum.auto()
    # A mask that is true at padding.
    EQUAL = enum.auto()
    # A mask that is added to attention scores.
    GREATER = enum.auto()
    # Floats of which only the name is known: as GREATER if no entry is positive, else DIFFERENT.
    GREATER_OR_DIFFERENT = enum.auto()
    # Floats that only multiply: as DIFFERENT in a row of ones and zeros. Other rows are weights.
    DIFFERENT_IF_BINARY = enum.auto()
    # The mask has one length for each sample, and the first `length + number` tokens are real.
    WITHIN_LENGTH = enum.auto()


@dataclass(frozen=True)
class Mask:
    """A tensor that marks the padding. It is an input, unless no formula gives it from one.

    It may have more axes than samples and tokens, as a mask for each query has. A token is then
    real if it is real anywhere along those.
    """

    value: ir.Value
    real_if: RealIf = RealIf.DIFFERENT
    number: float = 0
    batch_axis: int = 0
    token_axis: int = 1
    # A decoder's mask covers its cache, then its new tokens. This is set for the cache.
    from_start: bool = False

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def padding_entry(self) -> float:
        """An entry that marks padding, for a mask that holds no lengths."""
        return 1 if self.real_if is RealIf.EQUAL else self.number

    def real(self, array: Any, size: int | None = None) -> Array:
        """Samples × tokens, true at the real ones, from the array that was fed to this input.

        `size` is the number of tokens of the tensor that the mask is for.
        """
        array = np.asarray(array)
        if self.real_if is RealIf.WITHIN_LENGTH:
            lengths = array.reshape(-1, 1) + self.number
            return np.asarray(np.arange(lengths.max(initial=0) if size is None else size) < lengths)
        real = np.moveaxis(self._flags(array), [self.batch_axis, self.token_axis], [0, 1])
        real = np.asarray(real.any(tuple(range(2, real.ndim))))
        if size is None or size >= real.shape[1]:
            return real
        return real[:, :size] if self.from_start else real[:, real.shape[1] - size :]

    def _flags(self, array: Array) -> Any:
        match self.real_if:
            case RealIf.EQUAL:
                return array == self.number
            case RealIf.GREATER:
                return array > self.number
            case RealIf.GREATER_OR_DIFFERENT if not (array > 0).any():
                return array > HIDING
            case RealIf.DIFFERENT_IF_BINARY:
                return (array != 0) | (array * array != array).any(self.token_axis, keepdims=True)
        return array != self.number

    def _flags_in_graph(self, mask: Tensor) -> Tensor:
        entries = mask.cast(DataType.FLOAT)
        different = (entries - self.number if self.number else mask).cast(DataType.BOOL)
        match self.real_if:
            case RealIf.EQUAL:
                return ~different
            case RealIf.GREATER:
                return entries > self.number
            case RealIf.GREATER_OR_DIFFERENT:
                is_additive = ~entries.op("Relu").sum().cast(DataType.BOOL)
                return (is_additive & (entries > HIDING)) | (~is_additive & different)
            case RealIf.DIFFERENT_IF_BINARY:
                fractions = (entries * entries - entries).reduce(
                    "ReduceL1", [self.token_axis], True
                )
                return different | fractions.cast(DataType.BOOL)
        return different

    def real_in_graph(self, x: Tensor, axis: int) -> Tensor:
        """Samples × the tokens on an axis of `x`, as float32 that is 1 at the real ones."""
        b, size, mask = x.b, x.size(axis), x.b[self.value]
        if self.real_if is RealIf.WITHIN_LENGTH:
            lengths = mask.cast(DataType.INT64).reshape([-1, 1]) + int(self.number)
            return (b.arange(size) < lengths).cast(DataType.FLOAT)
        real = self._flags_in_graph(mask).cast(DataType.FLOAT)
        ends = [self.batch_axis, self.token_axis]
        others = [a for a in range(mask.rank or 0) if a not in ends]
        real = real.transpose([*ends, *others])
        if others:
            real = real.sum(list(range(2, 2 + len(others)))).op("Sign")
        if x.dims is not None and real.dims is not None and x.dims[axis] == real.dims[1]:
            return real
        if self.from_start:
            return real.slice(0, [size], 1)
        return real.slice([real.size(1) - size], [real.size(1)], 1)
