"""Static int8: quantise pairs with calibrated ranges, and weights with a scale for each channel."""

from __future__ import annotations

import math
from collections.abc import Iterable

from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.precision import preparation
from graphtap.analysis.precision.calibration import Range, calibrate
from graphtap.analysis.precision.int8.base import Int8
from graphtap.analysis.precision.int8.clipping import GradientHistogram
from graphtap.analysis.precision.int8.fusions import steer_fusions
from graphtap.analysis.precision.int8.pieces import Pieces, Splicer, static_pieces
from graphtap.analysis.precision.int8.units import Unit, UnitKind, plan_for
from graphtap.analysis.precision.int8.weighted_product import WeightedProduct
from graphtap.analysis.precision.preparation import weight_of
from graphtap.analysis.precision.sensitivity import GradientBatch, by_sample
from graphtap.analysis.precision.strategy import Choice, Job
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.names import namer_for
from graphtap.graph.rewrites.weights import set_contents
from graphtap.graph.topology import name_of


class StaticInt8(Int8):
    dynamic, scores_first = False, True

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
        self._ranges |= calibrate(self.source, roots, job.samples, 2 * self.scored_samples)
        if endless := [name for name, ends in self._ranges.items() if not math.isfinite(sum(ends))]:
            raise InputError(f"{endless[0]} is NaN or infinite on this data, so it has no range.")
        # Of the gradient at all consumers, and at the products alone.
        self._shared: dict[str, GradientHistogram] = {}
        self._for_products: dict[str, GradientHistogram] = {}
        # The products that have a weight, by name.
        self._weighted = {
            unit.name: WeightedProduct(unit, weight)
            for unit in self.products
            if (weight := weight_of(unit.node, 1)) is not None
        }
        self._pieces = Pieces()

    def _write(self) -> Pieces:
        values, weighted = self.source.values, self._weighted.values()
        tables = [topology.inputs_of(x.node)[0] for x in self.units if x.kind is UnitKind.TABLE]
        with_constants = (x for x in self.units if x.kind is UnitKind.COMPUTING and _constants(x))
        return static_pieces(
            [unit.node for unit in (*self.products, *with_constants)],
            [*(values[name] for name in self._grids), *tables],
            {name: self._ranges[root] for name, root in self._grids.items()},
            {x.weight_name: (x.axis, x.scales) for x in weighted},
            {name: bias for x in weighted for name, bias in x.corrected_bias.items()},
        )

    def add_probe(self, probe: GradientBatch) -> None:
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
        for product in self._weighted.values():
            product.add(probe.values[self.product_inputs[product.unit.inputs[0]]])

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
        for name in self._weighted.keys() & self.channel_harms.keys():
            self.weight_harm[name] = float(self.channel_harms[name] @ self._weighted[name].growth)

    def apply_remedies(self) -> None:
        changed = 0
        for name, histogram in (self._for_products | self._shared).items():
            if self._grids[name] == name and name not in self._fixed:
                # The runtime fuses a Clip only if the range lies within its bounds.
                producer = self.source.values[name].producer()
                self._ranges[name] = histogram.best_range(
                    not producer or producer.op_type != "Clip"
                )
                changed += self._ranges[name] != histogram.range
        for product in self._weighted.values():
            product.settle(self._ranges[self._grids[product.unit.inputs[0]]], self.saturates)
        counts = {
            "better ranges": changed,
            "bias correction": sum(bool(x.corrected_bias) for x in self._weighted.values()),
            "a reduced range for channels that this CPU would saturate": sum(
                x.reduced_channels for x in self._weighted.values()
            ),
        }
        self.remedies += [f"{text} ({count:,})" for text, count in counts.items() if count]
        self._pieces = self._write()
        self._update_harms()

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
            if node.op_type == "MatMul" and unit.name in self._weighted:
                for name, bias in self._weighted[unit.name].corrected_bias.items():
                    set_contents(splicer.values[name], bias)
        steer_fusions(model.graph)
        model.graph.sort()
        preparation.without_dead_nodes(model.graph)
        return self.source.with_graph(model)


def _constants(unit: Unit) -> bool:
    return any(value.is_initializer() for value in topology.inputs_of(unit.node))
