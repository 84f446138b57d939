"""Units that have stopped responding: rectifiers that stay at zero, and squashers at a bound."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphtap.analysis.structure.operations import scalar
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array

_BOUNDS = {"Sigmoid": (0, 1), "HardSigmoid": (0, 1), "Tanh": (-1, 1), "Softsign": (-1, 1)}
# Within this share of its range from a bound, a sigmoid has under 4% of its steepest slope.
_NEAR = 0.01


@dataclass
class Units:
    """A rectifier has a `floor` of 0. Being at `low` or `high` counts as saturation."""

    floor: bool
    low: float | None
    high: float | None
    # For each channel, whether it has ever been other than zero, and how often it was seen.
    fired: Array | None = None
    seen: int = 0
    saturated: int = 0
    count: int = 0

    @property
    def dead(self) -> int:
        return 0 if self.fired is None else int((~self.fired).sum())

    def add(self, x: Array, channel: int | None) -> None:
        x = x if x.dtype.kind == "f" else x.astype(np.float32)
        self.count += x.size
        if self.high is not None:
            self.saturated += int((x >= self.high).sum())
        if self.low is not None:
            self.saturated += int((x <= self.low).sum())
        if self.floor and channel is not None and x.size:
            fired = (x != 0).any(tuple(axis for axis in range(x.ndim) if axis != channel))
            if self.fired is not None and self.fired.shape != np.shape(fired):
                # The axis varies with the input, so it does not hold units.
                self.floor, self.fired = False, None
                return
            self.fired = np.asarray(fired if self.fired is None else self.fired | fired)
            self.seen += x.size // x.shape[channel]


def units_of(value: ir.Value) -> Units | None:
    """For what an activation function gives."""
    node = value.producer()
    if node is None or not facts.is_float(value):
        return None
    if node.op_type == "Relu":
        return Units(True, None, None)
    if node.op_type == "Clip" and scalar(node, 1, "min") == 0 and scalar(node, 2, "max") == 6:
        return None if _gates_itself(node) else Units(True, None, 6)
    if node.op_type in _BOUNDS and not _gates_itself(node):
        low, high = _BOUNDS[node.op_type]
        return Units(False, low + _NEAR * (high - low), high - _NEAR * (high - low))
    return None


def _gates_itself(node: ir.Node) -> bool:
    """In SiLU and GELU, a squasher multiplies its own input, and is meant to reach its bounds."""
    arithmetic = ("Add", "Mul", "Div", "Pow")
    before, after = topology.inputs_of(node)[:1], [node.outputs[0]]
    for _ in range(3):
        makers = (value.producer() for value in before)
        before += [
            v for n in makers if n and n.op_type in arithmetic for v in topology.inputs_of(n)
        ]
    for _ in range(3):
        readers = [n for value in after for n in value.consumers() if n.op_type in arithmetic]
        for reader in (n for n in readers if n.op_type == "Mul"):
            for other in (v for v in topology.inputs_of(reader) if v not in after):
                maker = other.producer()
                halved = topology.inputs_of(maker) if maker and maker.op_type == "Mul" else []
                data = [v for v in (other, *halved) if facts.constant_of(v) is None]
                if not set(before).isdisjoint(data):
                    return True
        after += [reader.outputs[0] for reader in readers]
    return False
