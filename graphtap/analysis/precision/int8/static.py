"""Static int8: quantise pairs with calibrated ranges, and weights with a scale for each channel."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.precision import preparation
from graphtap.analysis.precision.calibration import Range, calibrate
from graphtap.analysis.precision.int8 import biases
from graphtap.analysis.precision.int8.base import Int8
from graphtap.analysis.precision.int8.clipping import GradientHistogram
from graphtap.analysis.precision.int8.pieces import Pieces, Splicer, static_pieces
from graphtap.analysis.precision.int8.units import Unit, UnitKind, keep_wide, plan_for
from graphtap.analysis.precision.preparation import weight_of
from graphtap.analysis.precision.sensitivity import Probe, by_sample
from graphtap.analysis.precision.strategy import Choice, Job
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.facts import Array
from graphtap.graph.names import namer_for
from graphtap.graph.rewrites.weights import set_contents
from graphtap.graph.topology import name_of


class StaticInt8(Int8):
    dynamic = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # For each tensor that is quantised, the one whose grid it shares.
        self._grids = {name: name for unit in self.units for name in (*unit.inputs, *unit.outputs)}
        self._ranges: dict[str, Range] = {}
        for unit in self.units:
            if unit.kind is UnitKind.MOVING:
                self._grids |= dict.fromkeys(unit.outputs, self._grids[unit.inputs[0]])
            elif unit.kind is UnitKind.TABLE and (table := weight_of(unit.node, 0)) is not None:
                self._ranges[unit.outputs[0]] = float(table.min()), float(table.max())
        self._fixed = set(self._ranges)
        roots = [name for name in dict.fromkeys(self._grids.values()) if name not in self._fixed]
        self._ranges |= calibrate(self.source, roots, job.samples.calibration)
        if endless := [name for name, ends in self._ranges.items() if not math.isfinite(sum(ends))]:
            raise InputError(f"{endless[0]} is NaN or infinite on this data, so it has no range.")
        # Of the gradient at all consumers, and at the products alone.
        self._shared: dict[str, GradientHistogram] = {}
        self._for_products: dict[str, GradientHistogram] = {}
        # For each product, the sum of its input's mean over channels, and the number of batches.
        self._means: dict[str, tuple[Array, int]] = {}
        # The harm of each weight's rounding, once its bias is corrected.
        self._corrected_harm = defaultdict[str, float](float)
        self._biases: dict[str, dict[str, Array]] = {}
        self._pieces = self._write()

    def _write(self) -> Pieces:
        values = self.source.values
        tables = [topology.inputs_of(x.node)[0] for x in self.units if x.kind is UnitKind.TABLE]
        with_constants = (x for x in self.units if x.kind is UnitKind.COMPUTING and _constants(x))
        return static_pieces(
            [unit.node for unit in (*self.products, *with_constants)],
            [*(values[name] for name in self._grids), *tables],
            {name: self._ranges[root] for name, root in self._grids.items()},
            self.reduce_range,
            {name: x for own in self._biases.values() for name, x in own.items()},
        )

    def add_probe(self, probe: Probe) -> None:
        def count(histograms: dict[str, GradientHistogram], name: str, tapped: str) -> None:
            if name not in histograms:
                histograms[name] = GradientHistogram(self._ranges[self._grids[name]])
            if tapped in probe.grads:
                both = probe.values[tapped], probe.grads[tapped]
                histograms[name].add(*(by_sample(self.source, name, x) for x in both))

        for unit in (x for x in self.units if x.kind in (UnitKind.PRODUCT, UnitKind.COMPUTING)):
            for name in unit.outputs:
                count(self._shared, name, name)
        for name, tapped in self.product_inputs.items():
            if tapped == name and name in self._shared:
                self._for_products[name] = self._shared[name]
            else:
                count(self._for_products, name, tapped)
        for unit in self.products:
            x = probe.values[self.product_inputs[unit.inputs[0]]]
            if (bias := biases.bias_of(unit.node)) is not None and x.size:
                self._add_for_correction(unit.node, x, name_of(bias), probe)

    def _add_for_correction(self, node: ir.Node, x: Array, bias: str, probe: Probe) -> None:
        name, weight = name_of(node), weight_of(node, 1)
        total, batches = self._means.get(name, (np.zeros(1, np.float32), 0))
        total, batches = self._means[name] = total + biases.channel_means(node, x), batches + 1
        keys = name_of(topology.inputs_of(node)[1]), bias
        if weight is not None and all(key in probe.grads for key in keys):
            own, of_bias = (probe.grads[key] for key in keys)
            gradient = biases.corrected_gradient(node, own, of_bias, total / batches)
            self._corrected_harm[name] += self.rounding_harm(node, weight, gradient)

    def score(self, batches: Iterable[SampleBatch]) -> None:
        super().score(batches)
        self._update_harms()

    def _update_harms(self) -> None:
        for harms, own in (
            (self.shared_harm, self._shared),
            (self.product_harm, self._for_products),
        ):
            for name, histogram in own.items():
                harms[name] = float(histogram.harms([self._ranges[self._grids[name]]])[0])
        self.weight_harm |= {name: self._corrected_harm[name] for name in self._biases}

    def apply_remedies(self) -> float | None:
        before, clipped = self.harm_and_cost(frozenset())[0], 0
        for name, histogram in (self._for_products | self._shared).items():
            if self._grids[name] == name and name not in self._fixed:
                self._ranges[name] = histogram.best_range()
                clipped += self._ranges[name] != histogram.range
        corrected = (unit for unit in self.products if unit.name in self._means)
        self._biases = {unit.name: self._corrected_bias(unit) for unit in corrected}
        self.remedies += [f"narrower ranges for {clipped:,} tensors"] if clipped else []
        self.remedies += [f"{len(self._biases):,} corrected biases"] if self._biases else []
        if not self.remedies:
            return None
        self._update_harms()
        self._pieces = self._write()
        return before

    def _corrected_bias(self, unit: Unit) -> dict[str, Array]:
        """The bias less what the rounding of the weight adds to the mean of each output channel."""
        node, (total, batches) = unit.node, self._means[unit.name]
        error = self._pieces.dequantised_weight(unit.name) - weight_of(node, 1)
        shift, bias = biases.mean_shift(node, error, total / batches), biases.bias_of(node)
        assert bias is not None and bias.const_value is not None
        return {name_of(bias): (bias.const_value.numpy() - shift).astype(np.float32)}

    def build(self, choice: Choice) -> Source:
        model, plan, pieces = (
            self.source.standard.clone(),
            plan_for(self.units, choice),
            self._pieces,
        )
        splicer, free = Splicer(model.graph, pieces), namer_for(model.graph)
        for name in (name for name in self._grids if name in plan.shared):
            value = splicer.values[name]
            uses, own = list(value.uses()), splicer.copy(pieces.quantised(name), value.producer())
            for node, index in uses:
                node.replace_input_with(index, own)
            if value.is_graph_output():
                model.graph.outputs[:] = [own if x is value else x for x in model.graph.outputs]
                value.name, own.name, own.shape = free(f"{name}/float"), name, value.shape
        for unit in plan.units:
            node = splicer.nodes[unit.name]
            if unit.kind is UnitKind.TABLE:
                table = pieces.quantised(name_of(topology.inputs_of(node)[0]))
                node.replace_input_with(0, splicer.copy(table, node))
            for index, given in enumerate(
                pieces.nodes[unit.name].inputs if unit.name in pieces.nodes else ()
            ):
                node.replace_input_with(index, given and splicer.copy(given, node))
            if node.op_type == "Gemm" and len(node.inputs) > 2:
                # The quantiser has put beta into the bias's scale.
                node.attributes.pop("beta", None)
            for name, bias in self._biases.get(unit.name, {}).items():
                if node.op_type == "MatMul":
                    set_contents(splicer.values[name], bias)
        keep_wide(model.graph)
        model.graph.sort()
        preparation.without_dead_nodes(model.graph)
        return self.source.with_graph(model)


def _constants(unit: Unit) -> bool:
    return any(value.is_initializer() for value in topology.inputs_of(unit.node))
