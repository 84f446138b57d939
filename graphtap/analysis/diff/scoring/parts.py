"""Splits a tensor into the parts that are judged apart, so that none hides behind another."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.analysis.diff.scoring.branches import Branch
from graphtap.analysis.diff.scoring.channels import ChannelSums, is_no_accident, scale_groups
from graphtap.analysis.diff.scoring.roles import Roles
from graphtap.graph.facts import Array
from graphtap.graph.scores import ScoreKind

# No detector or classifier acts on a probability below this.
_LEAST_PROBABILITY = 0.01
# A branch with fewer elements can be near zero by chance.
_FEW = 8
_MOST_LISTED = 6


@dataclass(frozen=True)
class TensorPart:
    """Some channels along an axis of a tensor. Without an axis, it is the whole tensor."""

    name: str
    axis: int | None
    channels: Array
    # For a branch that is all but empty, the size that its differences are held against.
    least_scale: float = 0.0
    holds_probabilities: bool = False

    @property
    def index(self) -> Any:
        return ... if self.axis is None else (*[slice(None)] * self.axis, self.channels)

    def take(self, array: Array) -> Array:
        return np.asarray(array[self.index])

    def fits(self, sums: Mapping[int | None, ChannelSums]) -> bool:
        return self.axis in sums and self.channels.max() < len(sums[self.axis].count)

    def fits_shape(self, shape: tuple[int, ...], sums: Mapping[int | None, ChannelSums]) -> bool:
        axis = self.axis
        return axis is None or shape[axis : axis + 1] == (len(sums[axis].count),)


def parts_of(name: str, roles: Roles, sums: Mapping[int | None, ChannelSums]) -> list[TensorPart]:
    """The parts along every axis that has several: its branches, and their groups of channels."""
    found: list[TensorPart] = []
    for axis, own in sums.items():
        if axis is not None:
            parts = list(_along(name, axis, roles, own))
            found += parts if len(parts) > 1 else []
    return found


def _along(name: str, axis: int, roles: Roles, sums: ChannelSums) -> Iterator[TensorPart]:
    size = len(sums.count)
    branches = roles.branches.get(axis, [])
    if not branches or branches[-1].stop != size:
        branches = [Branch(0, size, ScoreKind.LOGITS)]
    pooled: list[Array] = []
    empty: list[tuple[Array, bool]] = []
    groups: list[tuple[Array, bool]] = []
    for branch in branches:
        channels, bounded = (
            np.arange(branch.start, branch.stop),
            branch.kind is not ScoreKind.LOGITS,
        )
        if len(branches) > 1 and _is_empty(sums, channels, bounded):
            empty.append((channels, bounded))
        elif bounded:
            groups.append((channels, True))
        elif _may_be_chance(sums, channels):
            pooled.append(channels)
        else:
            groups += [(group, False) for group in _by_scale(sums, channels, axis, roles)]
    if pooled:
        groups += [(x, False) for x in _by_scale(sums, np.concatenate(pooled), axis, roles)]
    # What is left may be one small number alone, which only a wide gap sets apart.
    groups = [x for x in groups if x[1] or _stands_alone(sums, x[0])]
    least = math.sqrt(min((sums.mean_square(channels) for channels, _ in groups), default=0))
    for channels, bounded in groups:
        yield TensorPart(_name(name, axis, channels, size), axis, channels, 0.0, bounded)
    for channels, bounded in empty:
        scale = 1.0 if bounded else least or 1.0
        yield TensorPart(_name(name, axis, channels, size), axis, channels, scale, bounded)


def _by_scale(sums: ChannelSums, channels: Array, axis: int, roles: Roles) -> list[Array]:
    return scale_groups(sums, channels) if axis in roles.channel_axes else [channels]


def _is_empty(sums: ChannelSums, channels: Array, holds_probabilities: bool) -> bool:
    if holds_probabilities:
        peaks = sums.peak[channels].max(), sums.other_peak[channels].max()
        return bool(np.max(peaks) < _LEAST_PROBABILITY)
    return bool(sums.is_empty()[channels].all())


def _may_be_chance(sums: ChannelSums, channels: Array) -> bool:
    return bool(sums.count[channels].sum() < _FEW)


def _stands_alone(sums: ChannelSums, channels: Array) -> bool:
    if not _may_be_chance(sums, channels):
        return True
    whole = sums.mean_square(np.arange(len(sums.count)))
    ratio = math.sqrt(whole / (sums.mean_square(channels) or math.inf))
    return 0 < ratio < 2 or is_no_accident(ratio, float(sums.count[channels].sum()))


def _name(tensor: str, axis: int, channels: Array, size: int) -> str:
    """A part as the text of an expression, if that is short."""
    before, places = ":, " * axis, channels.tolist()
    if len(places) == 1:
        return f"{tensor}[{before}{places[0]}]"
    if places[-1] - places[0] + 1 == len(places):
        return f"{tensor}[{before}{places[0]}:{places[-1] + 1}]"
    if len(places) <= _MOST_LISTED:
        return f"{tensor}[{before}{places}]"
    if len(others := np.setdiff1d(np.arange(size), channels).tolist()) <= _MOST_LISTED:
        return f"{tensor} without [{before}{others}]"
    return f"{tensor}[{before}[{places[0]}, {places[1]} and {len(places) - 2:,} more]]"
