"""Gathers what a product's input is like, and settles its weight and bias."""

from __future__ import annotations

import numpy as np

from graphtap.analysis.precision.calibration import Range
from graphtap.analysis.precision.int8 import biases, weight_scales
from graphtap.analysis.precision.int8.units import Unit, channel_rows, output_axis
from graphtap.analysis.precision.preparation import weight_of
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.topology import name_of

# So many places of so many batches are kept, to see which products would saturate.
_PLACES, _BATCHES = 512, 16


class WeightedProduct:
    """`growth` is each output channel's squared error, as a multiple of that at the full range."""

    def __init__(self, unit: Unit, weight: Array) -> None:
        self.unit, self.weight, self.axis = unit, weight, output_axis(unit.node) % weight.ndim
        self.weight_name = name_of(topology.inputs_of(unit.node)[1])
        self._bias, count = biases.bias_of(unit.node), weight.shape[self.axis]
        self.growth = np.ones(count)
        self._means, self._places = list[Array](), list[Array]()
        self.scales, self.reduced_channels = np.ones(count, np.float32), 0
        self.corrected_bias: dict[str, Array] = {}

    def add(self, x: Array) -> None:
        """Count a batch of the input."""
        if not x.size:
            return
        rows = channel_rows(self.unit.node, x)
        self._means.append(rows.mean(0))
        if len(self._places) < _BATCHES:
            self._places.append(rows[np.random.default_rng(0).permutation(len(rows))[:_PLACES]])

    def settle(self, input_range: Range, cpu_saturates: bool) -> None:
        """Choose the scales, and correct the bias for them."""
        node, weight = self.unit.node, self.weight
        levels = np.full(len(self.growth), weight_scales.FULL)
        if cpu_saturates and self._places and weight_scales.can_saturate(node, weight):
            inputs = np.concatenate(self._places)
            levels, self.growth = weight_scales.against_saturation(
                node, weight, inputs, input_range
            )
        self.reduced_channels = int(np.sum(levels < weight_scales.FULL))
        step = (max(input_range[1], 0) - min(input_range[0], 0)) / 255
        self.scales = weight_scales.scales(node, weight, levels, weight_of(node, 2), step)
        if self._bias is not None and self._bias.const_value is not None and self._means:
            error = weight_scales.rounded(node, weight, self.scales) - weight
            shift = biases.mean_shift(node, error, np.mean(self._means, 0))
            self.corrected_bias = {name_of(self._bias): self._bias.const_value.numpy() - shift}
