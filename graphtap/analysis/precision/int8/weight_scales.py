"""The scale of each output channel of a weight: as fine as the integer kernels allow."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphtap.analysis.precision.calibration import Range
from graphtap.analysis.precision.int8.units import output_axis
from graphtap.graph import facts
from graphtap.graph.facts import Array

FULL, REDUCED = 127, 64
# The largest integers that a channel may have. At the last, no pair of products can saturate.
_LEVELS = (FULL, 108, 92, 78, REDUCED)
_PAIR_LIMIT = 2**15 - 1
# Fewer places than this say too little about how often that happens.
_FEWEST_PLACES = 128
# A bias is added to the sum of the products in int32, so it must leave room for that.
_BIAS_LIMIT = 2**29


def by_channel(node: ir.Node, weight: Array) -> Array:
    """A row for each output channel. Input channels change fastest, as in the kernels."""
    rows = np.moveaxis(weight, output_axis(node), 0)
    return np.moveaxis(rows, 1, -1).reshape(len(rows), -1)


def scales(
    node: ir.Node, weight: Array, levels: Array | int, bias: Array | None = None, step: float = 0
) -> Array:
    """The scales that give each channel its largest integer. `step` is that of the input.

    A channel that is all but dead gets the finest scale at which its bias fits.
    """
    found = np.abs(by_channel(node, weight)).max(1) / levels
    if bias is not None and step:
        found = np.maximum(found, np.abs(bias) / (step * _BIAS_LIMIT))
    return np.where(found > 1e-30, found, found.max() or 1).astype(np.float32)


def rounded(node: ir.Node, weight: Array, scale: Array) -> Array:
    """The float32 numbers that a weight's integers stand for."""
    last = np.moveaxis(weight, output_axis(node), -1)
    return np.moveaxis(np.rint(last / scale) * scale, -1, output_axis(node))


def can_saturate(node: ir.Node, weight: Array) -> bool:
    """A depthwise kernel widens its products first, and ConvTranspose has no integer kernel."""
    is_depthwise = node.op_type == "Conv" and weight.shape[1] == 1 < facts.attribute(
        node, "group", 1
    )
    return node.op_type != "ConvTranspose" and not is_depthwise


def against_saturation(
    node: ir.Node, weight: Array, inputs: Array, input_range: Range
) -> tuple[Array, Array]:
    """Each channel's best largest integer, and its squared error as a multiple of that at 127.

    Without VNNI, x86 adds each two neighbouring products in 16 bits. Smaller integers saturate less
    often, but round more coarsely. `inputs` has the input's channels at some places, a row each.
    """
    rows = by_channel(node, weight)
    if len(inputs) < _FEWEST_PLACES:
        return np.full(len(rows), REDUCED), np.full(len(rows), (FULL / REDUCED) ** 2)
    low, high = min(input_range[0], 0), max(input_range[1], 0)
    x = np.rint((inputs.clip(low, high) - low) * np.float32(255 / ((high - low) or 1))).T
    rows = rows / np.maximum(np.abs(rows).max(1, keepdims=True), 1e-30)
    groups = facts.attribute(node, "group", 1)
    width, group = len(x) // groups, np.arange(len(rows)) // (len(rows) // groups)
    noise = x.var(1).reshape(groups, -1).mean(1)[group] * rows.shape[1] / 12 + 1e-12
    even, odd = rows[:, 0:-1:2], rows[:, 1::2]
    channel, pair = np.nonzero(np.abs(even + odd) > REDUCED / FULL * 2)
    factors = [half[channel, pair, None] for half in (even, odd)]
    places = [group[channel] * width + (2 * pair + offset) % width for offset in (0, 1)]
    sums = factors[0] * x[places[0]] + factors[1] * x[places[1]]
    errors = []
    for level in _LEVELS:
        lost = np.zeros((len(rows), x.shape[1]), np.float32)
        excess = sums - sums.clip(-_PAIR_LIMIT / level, _PAIR_LIMIT / level)
        hit = excess.any(1)
        np.add.at(lost, channel[hit], excess[hit])
        errors.append((FULL / level) ** 2 + np.square(FULL * lost).mean(1) / noise)
    return np.array(_LEVELS)[np.argmin(errors, 0)], np.min(errors, 0)
