"""What static and dynamic int8 share: the units, their harms and costs, and the reasons."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.precision import preparation
from graphtap.analysis.precision.int8.biases import bias_of
from graphtap.analysis.precision.int8.pieces import cpu_saturates
from graphtap.analysis.precision.int8.units import Unit, UnitKind, find_units, output_axis, plan_for
from graphtap.analysis.precision.result import WideNode
from graphtap.analysis.precision.sensitivity import Probe, Sensitivity
from graphtap.analysis.precision.strategy import NODE, OUTPUT, Choice, Job, Strategy
from graphtap.errors import ModelError
from graphtap.graph import operators, topology
from graphtap.graph.builder import Builder
from graphtap.graph.facts import Array
from graphtap.graph.kinds import kinds
from graphtap.graph.rewrites.upgrade import upgrade
from graphtap.graph.topology import name_of

# The first opset with a scale for each channel.
_OPSET = 13
# What is lost of a convolution's speed-up if its result is not quantised. Some runtimes lose none
# of it, and ONNX Runtime's CPU all; its weights are small either way.
_UNFUSED = 0.2
# Shares of the whole speed-up: for a node that computes little, and for all tables of embeddings.
_SMALL_NODE, _TABLES = 2e-4, 0.05


class Int8(Strategy):
    precision = "int8"
    scored_samples = 24
    dynamic: bool

    def __init__(self, job: Job) -> None:
        model = preparation.working_copy(job.samples.model)
        upgrade(model, _OPSET)
        preparation.fold_into_convolutions(model.graph, job.evaluator.judged.reads)
        found = find_units(model.graph, kinds(model.graph), self.dynamic)
        preparation.unshare_weights(model.graph, [unit.node for unit in found])
        super().__init__(job, model)
        self.units, self._able = plan_for(found, frozenset()).units, found
        self.products = [unit for unit in self.units if unit.kind is UnitKind.PRODUCT]
        if not self.products:
            raise ModelError(
                f"{self.original.name} has nothing that int8 applies to: no convolution or matrix "
                "product in float32, outside branches and loops."
            )
        self.reduce_range = job.samples.model.runtime.place == "cpu" and cpu_saturates()
        if self.reduce_range:
            self.standing_remedies.append("7-bit weights, since this CPU's products would saturate")
        self.readers = Counter(name for unit in self.products for name in unit.inputs)
        # Summed harms: of a tensor's rounding for all consumers, for its products, and of weights.
        self.shared_harm, self.product_harm = (defaultdict[str, float](float) for _ in "ab")
        self.weight_harm = defaultdict[str, float](float)
        self._sensitivity: Sensitivity | None = None
        # For each input of products, the tensor that has their share of its gradient.
        self.product_inputs: dict[str, str] = {}
        self._costs = self._unit_costs()

    def _unit_costs(self) -> dict[str, float]:
        tables = {x.name: _weights(x)[0][1].size for x in self.units if x.kind is UnitKind.TABLE}
        found = {unit.name: _SMALL_NODE for unit in self.units}
        for unit in self.products:
            found[unit.name] += self.macs[unit.name] / (self.total_macs or 1)
        return found | {
            name: _TABLES * size / sum(tables.values()) for name, size in tables.items()
        }

    def _start_scoring(self) -> Sensitivity:
        """Where others read a tensor too, an Identity gives the gradient of its products alone."""
        model = self.source.standard.clone()
        b, values = Builder(model.graph), topology.values_by_name(model.graph)
        products = {unit.name for unit in self.products}
        for name in self.readers:
            uses = [use for use in values[name].uses() if use.node.name in products]
            self.product_inputs[name] = name
            if len(uses) < len(values[name].uses()) or values[name].is_graph_output():
                own = b.node("Identity", 1, b[values[name]]).outputs[0]
                self.product_inputs[name] = name_of(own)
                for node, index in uses:
                    node.replace_input_with(index, own)
        model.graph.sort()
        rounding = (x for x in self.units if x.kind in (UnitKind.PRODUCT, UnitKind.COMPUTING))
        tensors = [*self.product_inputs.values(), *(name for x in rounding for name in x.outputs)]
        weights = [name for unit in self.units for name, _ in _weights(unit)]
        weights += [name_of(bias) for unit in self.products if (bias := bias_of(unit.node))]
        source = self.source.with_graph(model)
        return Sensitivity(source, self.job.evaluator, list(dict.fromkeys(tensors)), weights)

    def score(self, batches: Iterable[SampleBatch]) -> None:
        sensitivity = self._sensitivity = self._sensitivity or self._start_scoring()
        for probe in sensitivity.probes(batches):
            self.add_probe(probe)
            for unit in self.units:
                for name, weight in _weights(unit):
                    if name in probe.grads:
                        harm = self.rounding_harm(unit.node, weight, probe.grads[name])
                        self.weight_harm[unit.name] += harm
        self.notes += [note for note in sensitivity.notes if note not in self.notes]

    def add_probe(self, probe: Probe) -> None:
        """Count the harm of rounding the activations."""
        raise NotImplementedError

    def rounding_harm(self, node: ir.Node, weight: Array, gradient: Array) -> float:
        """The harm of a weight's rounding, taken as even noise within each step."""
        return measure.finite_norm(gradient * self._weight_steps(node, weight)) ** 2 / 12

    def _weight_steps(self, node: ir.Node, weight: Array) -> Array:
        """The distance between a weight's integers, in a shape that broadcasts to it."""
        if node.op_type == "Gather" or (self.dynamic and node.op_type == "Conv"):
            return np.asarray((weight.max(initial=0) - weight.min(initial=0)) / 255)
        axis = output_axis(node) % weight.ndim
        rest = tuple(other for other in range(weight.ndim) if other != axis)
        return np.asarray(
            np.abs(weight).max(rest, keepdims=True) / (64 if self.reduce_range else 127)
        )

    def moves(self) -> list[Choice]:
        found = [frozenset({(NODE, unit.name)}) for unit in self.units]
        readers = defaultdict(set)
        for unit in self.products:
            for name in unit.inputs:
                readers[name].add((NODE, unit.name))
        for unit in self.units:
            is_conv = unit.kind is UnitKind.PRODUCT and bool(unit.outputs)
            own = frozenset({(OUTPUT if is_conv else NODE, unit.name)})
            found += [own, *(own | readers[name] for name in unit.outputs)]
        return list(dict.fromkeys([*found, *map(frozenset, readers.values())]))

    def harm_and_cost(self, choice: Choice) -> tuple[float, float]:
        plan = plan_for(self.units, choice)
        harm = sum(self.shared_harm.get(name, 0.0) for name in plan.shared)
        harm += sum(
            self.product_harm[n] * x / self.readers[n] for n, x in plan.for_products.items()
        )
        cost = sum(self._costs.values())
        for unit in plan.units:
            harm += self.weight_harm.get(unit.name, 0.0)
            cost -= self._costs[unit.name] * (1 - _UNFUSED * ((OUTPUT, unit.name) in choice))
        return harm * self.scale, cost

    @property
    def scale(self) -> float:
        return self._sensitivity.scale if self._sensitivity else 0.0

    def narrow_products(self, choice: Choice) -> list[str]:
        return [unit.name for unit in self.products if (NODE, unit.name) not in choice]

    def wide_nodes(self, choice: Choice, shares: Mapping[tuple[str, str], float]) -> list[WideNode]:
        return list(self._wide_nodes(choice, shares))

    def _wide_nodes(
        self, choice: Choice, shares: Mapping[tuple[str, str], float]
    ) -> Iterator[WideNode]:
        units = {unit.name: unit for unit in self.units}
        for item in sorted(choice, key=lambda item: (-shares.get(item, 0), item)):
            unit, share = units[item[1]], f"{percent(shares.get(item, 0))} of the estimated error"
            if item[0] == NODE:
                yield self.described(unit.node, f"{self._most_harmful(unit)} gave {share}")
            elif (NODE, unit.name) not in choice:
                yield self.described(unit.node, f"rounding its result gave {share}", True)
        integer = {unit.name for unit in plan_for(self.units, choice).units}
        for unit in self._able:
            if unit.kind is UnitKind.COMPUTING and unit.name not in integer:
                if unit.name not in units:
                    yield self.described(unit.node, "no int8 product reads its result")
                elif (NODE, unit.name) not in choice:
                    yield self.described(unit.node, "its neighbours are in float32")
        for node in self.graph:
            if self.macs[name_of(node)] and name_of(node) not in units:
                is_nested = node.op_type in operators.CONTROL_FLOW
                why = "its body is not quantised" if is_nested else "it has no int8 form"
                yield self.described(node, why)

    def _most_harmful(self, unit: Unit) -> str:
        harms = {
            "rounding its weight": self.weight_harm.get(unit.name, 0.0),
            "rounding its input": sum(self.product_harm.get(name, 0.0) for name in unit.inputs),
            "rounding its result": sum(self.shared_harm.get(name, 0.0) for name in unit.outputs),
        }
        return max(harms, key=harms.__getitem__)


def _weights(unit: Unit) -> list[tuple[str, Array]]:
    """The weights that a unit has in 8 bits, by name."""
    node = unit.node
    places = {UnitKind.TABLE: [0], UnitKind.PRODUCT: [1, 2] if node.op_type == "LSTM" else [1]}
    arrays = ((index, preparation.weight_of(node, index)) for index in places.get(unit.kind, ()))
    return [(name_of(node.inputs[i] or node), x) for i, x in arrays if x is not None]
