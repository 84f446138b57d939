"""Finds units that have stopped responding: dead channels, and saturated activations."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphtap.graph import facts, patterns, topology
from graphtap.graph.facts import Array

_BOUNDS = {"Sigmoid": (0, 1), "HardSigmoid": (0, 1), "Tanh": (-1, 1), "Softsign": (-1, 1)}
# Within this share of its range from a bound, a sigmoid has under 4% of its steepest slope.
_NEAR = 0.01


class ChannelActivity:
    """Which channels of a tensor have ever been other than zero."""

    def __init__(self) -> None:
        self._active: dict[int, Array] = {}
        # How many values each channel has had.
        self.values_each = 0

    def add(self, x: Array, channel_axis: int) -> None:
        active = np.asarray((x != 0).any(tuple(a for a in range(x.ndim) if a != channel_axis)))
        self._active[len(active)] = active | self._active.get(len(active), False)
        self.values_each += x.size // max(len(active), 1)

    @property
    def count(self) -> int | None:
        """The number of channels. None if it varied, since that axis then holds no units."""
        return next(iter(self._active)) if len(self._active) == 1 else None

    @property
    def dead(self) -> tuple[int, ...]:
        """The channels that were always zero."""
        count = self.count
        return () if count is None else tuple(np.flatnonzero(~self._active[count]).tolist())


@dataclass
class Saturation:
    """Counts an activation's values that are at or beyond `low` or `high`."""

    low: float | None
    high: float
    saturated: int = 0
    count: int = 0

    def add(self, x: Array) -> None:
        x = x if x.dtype.kind == "f" else x.astype(np.float32)
        self.count += x.size
        self.saturated += int((x >= self.high).sum())
        if self.low is not None:
            self.saturated += int((x <= self.low).sum())


def self_gates(graph: ir.Graph) -> set[ir.Node]:
    """The bounded functions inside SiLU, GELU and the like, which are meant to saturate."""
    products = (node.outputs[0] for node in topology.all_nodes(graph) if node.op_type == "Mul")
    return {
        match.node("gate")
        for product in products
        for match in patterns.matches(patterns.SELF_GATED, product)
        if facts.constant_of(match["x"]) is None
    }


def is_rectifier(node: ir.Node) -> bool:
    return node.op_type == "Relu" or _is_relu6(node)


def saturation_of(node: ir.Node) -> Saturation | None:
    """A fresh count for the output of a node, if that is an activation with an upper bound."""
    if node.op_type in _BOUNDS:
        low, high = _BOUNDS[node.op_type]
        return Saturation(low + _NEAR * (high - low), high - _NEAR * (high - low))
    return Saturation(None, 6) if _is_relu6(node) else None


def _is_relu6(node: ir.Node) -> bool:
    if node.op_type != "Clip":
        return False
    return (facts.argument(node, 1, "min"), facts.argument(node, 2, "max")) == ([0], [6])
