"""What is gathered for each tensor, and the checks that find problems in that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from graphtap.analysis.statistics.accumulator import Accumulator
from graphtap.analysis.statistics.units import ChannelActivity, Saturation
from graphtap.analysis.statistics.unpadding import Unpadded

_FLOAT16_MAX = 65504
# Bounds on a gradient's largest element. The objective's own is about 1.
_VANISHING, _EXPLODING = 1e-7, 1e5
_DEAD_SHARE, _SATURATED_SHARE = 0.1, 0.25
# A healthy unit is often zero, so it counts as dead only after this many values or samples.
_LEAST_SEEN, _LEAST_SAMPLES, _LEAST_VALUES = 64, 32, 8


@dataclass
class TensorStatistics:
    """The statistics of one tensor and of its gradient, over any number of batches.

    `channels` and `saturation` are gathered only where they are given.
    """

    values: Accumulator = field(default_factory=Accumulator)
    grads: Accumulator = field(default_factory=Accumulator)
    is_float: bool = True
    channels: ChannelActivity | None = None
    saturation: Saturation | None = None
    samples: int = 0
    padding_nans: int = 0
    keeps_padding: bool = False

    def add_values(self, tensor: Unpadded, channel_axis: int | None = None) -> None:
        """Add one batch. `channel_axis` counts the tensor's own axes."""
        self.values.add(tensor.parts)
        self.padding_nans += tensor.padding_nans
        self.keeps_padding |= tensor.keeps_padding
        axis = None if channel_axis is None else tensor.axis(channel_axis)
        for part in (part for part in tensor.parts if isinstance(part, np.ndarray)):
            if self.saturation is not None:
                self.saturation.add(part)
            if self.channels is not None and axis is not None and axis < part.ndim:
                self.channels.add(part, axis)


@dataclass(frozen=True)
class Check:
    """One kind of problem. `find` describes it for a tensor that has it, and else gives None."""

    title: str
    find: Callable[[TensorStatistics], str | None]
    # Whether it makes the model's results useless.
    grave: bool = False
    # Whether it is in the gradients, and so starts at the far end of the model.
    backward: bool = False


@dataclass(frozen=True)
class Alert:
    """A check that failed. `found` describes it for each tensor, from where the problem starts."""

    title: str
    grave: bool
    found: dict[str, str]
    # Why the first tensor has it, where that is known.
    reason: str = ""


def _counted(count: int, what: str) -> str | None:
    return f"{count:,} {'value is' if count == 1 else 'values are'} {what}" if count else None


def _nan(tensor: TensorStatistics) -> str | None:
    return _counted(tensor.values.nans, "NaN") or _counted(tensor.padding_nans, "NaN at padding")


def _infinity(tensor: TensorStatistics) -> str | None:
    return _counted(tensor.values.infinities, "infinite")


def _non_finite_gradient(tensor: TensorStatistics) -> str | None:
    return _counted(tensor.grads.nans + tensor.grads.infinities, "not finite in the gradient")


def _beyond_float16(tensor: TensorStatistics) -> str | None:
    for what, numbers in (("values reach", tensor.values), ("gradient reaches", tensor.grads)):
        if tensor.is_float and numbers.peak > _FLOAT16_MAX:
            return f"its {what} {numbers.peak:.3g}, and float16 ends at {_FLOAT16_MAX}"
    return None


def _dead(tensor: TensorStatistics) -> str | None:
    channels = tensor.channels
    if channels is None or not channels.count or not channels.values_each:
        return None
    dead, count = len(channels.dead), channels.count
    enough = channels.values_each >= _LEAST_SEEN or tensor.samples >= _LEAST_SAMPLES
    if dead == count >= _LEAST_VALUES or (enough and dead >= _DEAD_SHARE * count):
        data = "this input" if tensor.samples == 1 else f"all {tensor.samples:,} samples"
        return f"{dead:,} of {count:,} channels stay at zero on {data}"
    return None


def _saturated(tensor: TensorStatistics) -> str | None:
    counts = tensor.saturation
    if counts is None or counts.count < _LEAST_VALUES:
        return None
    share = counts.saturated / counts.count
    return f"{share:.0%} of its values are at a bound" if share >= _SATURATED_SHARE else None


def _exploding(tensor: TensorStatistics) -> str | None:
    peak = tensor.grads.peak
    return f"its largest gradient is {peak:.3g}" if peak > _EXPLODING else None


def _vanishing(tensor: TensorStatistics) -> str | None:
    peak = tensor.grads.peak
    return f"its largest gradient is {peak:.3g}" if 0 < peak < _VANISHING else None


# In the order in which a report lists them. `extract` names the gradient checks by their keys.
CHECKS = {
    "NaN": Check("NaN", _nan, grave=True),
    "infinity": Check("Infinity", _infinity, grave=True),
    "non-finite": Check(
        "NaN or infinite gradients", _non_finite_gradient, grave=True, backward=True
    ),
    "float16": Check("Beyond float16's range", _beyond_float16),
    "dead": Check("Dead units", _dead),
    "saturated": Check("Saturated units", _saturated),
    "exploding": Check("Exploding gradients", _exploding, backward=True),
    "vanishing": Check("Vanishing gradients", _vanishing, backward=True),
}


def alerts(tensors: list[tuple[str, TensorStatistics]]) -> Iterator[Alert]:
    """The checks that fail on some named tensors, which are given in forward order."""
    for check in CHECKS.values():
        ordered = reversed(tensors) if check.backward else tensors
        if found := {name: text for name, tensor in ordered if (text := check.find(tensor))}:
            yield Alert(check.title, check.grave, found)
