"""What static and dynamic int8 share: the units, their harms and costs, and the reasons."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.precision import preparation
from graphtap.analysis.precision.int8 import weight_scales
from graphtap.analysis.precision.int8.biases import bias_of
from graphtap.analysis.precision.int8.smoothing import smooth
from graphtap.analysis.precision.int8.units import Unit, UnitKind, find_units, plan_for
from graphtap.analysis.precision.int8.weight_scales import FULL, REDUCED
from graphtap.analysis.precision.result import WideNode
from graphtap.analysis.precision.sensitivity import GradientBatch, Sensitivity
from graphtap.analysis.precision.strategy import NODE, OUTPUT, Choice, Job, Strategy
from graphtap.engines.onnxruntime.saturation import cpu_saturates
from graphtap.errors import ModelError
from graphtap.graph import facts, operators, topology
from graphtap.graph.builder import Builder, Tensor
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
    precision, fewest_scored = "int8", 8
    dynamic: bool

    def __init__(self, job: Job) -> None:
        model = preparation.working_copy(job.samples.model)
        upgrade(model, _OPSET)
        preparation.fold_into_convolutions(model.graph, job.evaluator.judged.reads)
        preparation.fold_gemm_factors(model.graph)
        found = find_units(model.graph, kinds(model.graph), self.dynamic)
        preparation.unshare_weights(model.graph, [unit.node for unit in found])
        smoothed = smooth(model, found, job.samples)
        super().__init__(job, model)
        found = find_units(model.graph, kinds(model.graph), self.dynamic)
        self.remedies += [f"smoothing ({smoothed:,})"] if smoothed else []
        self.units, self._able = plan_for(found, frozenset()).units, found
        self.products = [unit for unit in self.units if unit.kind is UnitKind.PRODUCT]
        if not self.products:
            raise ModelError(
                f"{self.original.name} has nothing that int8 applies to: no convolution or matrix "
                "product in float32, outside branches and loops."
            )
        self.saturates = job.samples.model.runtime.place == "cpu" and cpu_saturates()
        self.readers = Counter(name for unit in self.products for name in unit.inputs)
        # Summed harms: of a tensor's rounding for all consumers, for its products, and of weights.
        self.shared_harm, self.product_harm = (defaultdict[str, float](float) for _ in "ab")
        self.weight_harm = defaultdict[str, float](float)
        self.channel_harms: dict[str, Array] = {}
        # For each unit with weights, its results and those of a copy whose weights are rounded.
        self._twins: dict[str, list[tuple[str, str]]] = {}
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
        nodes = {name_of(node): node for node in model.graph}
        for unit in self.units:
            if weights := dict(_weights(unit)):
                self._twins[unit.name] = _twin(b, nodes[unit.name], weights, self._rounded)
        model.graph.sort()
        rounding = (x for x in self.units if x.kind in (UnitKind.PRODUCT, UnitKind.COMPUTING))
        tensors = [*self.product_inputs.values(), *(name for x in rounding for name in x.outputs)]
        tensors += [name for pairs in self._twins.values() for pair in pairs for name in pair]
        source = self.source.with_graph(model)
        return Sensitivity(source, self.job.evaluator, list(dict.fromkeys(tensors)))

    def _rounded(self, node: ir.Node, weight: Array) -> Array:
        """The float32 numbers that a weight's integers will stand for, or very nearly."""
        if node.op_type == "Gather" or (self.dynamic and node.op_type == "Conv"):
            step = (weight.max(initial=0) - weight.min(initial=0)) / 255 or 1
            return np.asarray(np.rint(weight / step) * step)
        level = REDUCED if self.dynamic and self.saturates else FULL
        return weight_scales.rounded(node, weight, weight_scales.scales(node, weight, level))

    def score(self, batches: Iterable[SampleBatch]) -> None:
        sensitivity = self._sensitivity = self._sensitivity or self._start_scoring()
        for probe in sensitivity.probes(batches):
            self.add_probe(probe)
            for unit in self.units:
                for own, twin in self._twins.get(unit.name, ()):
                    if own in probe.grads and probe.grads[own].size:
                        harms = self._channel_harms(unit, own, twin, probe)
                        self.channel_harms[unit.name] = self.channel_harms.get(unit.name, 0) + harms
        self.weight_harm |= {name: float(x.sum()) for name, x in self.channel_harms.items()}
        self.notes += [note for note in sensitivity.notes if note not in self.notes]

    def _channel_harms(self, unit: Unit, own: str, twin: str, probe: GradientBatch) -> Array:
        """The harm of each output channel's rounded weights, summed over a batch's samples."""
        gradient, error = probe.grads[own], probe.values[twin] - probe.values[own]
        is_first = gradient.ndim > 1 and self.source.axes.batch(self.source.values[own]) == 0
        count = len(gradient) if is_first else 1
        if unit.node.op_type in ("Conv", "ConvTranspose"):
            gradient, error = (np.moveaxis(x, 1, -1) for x in (gradient, error))
        gradient, error = (x.reshape(count, -1, x.shape[-1]) for x in (gradient, error))
        if not self.dynamic and bias_of(unit.node) is not None and error[..., 0].size > 1:
            error -= error.mean((0, 1))
        sums = np.nan_to_num(np.einsum("npc,npc->nc", gradient, error), posinf=1e15, neginf=-1e15)
        return np.asarray(np.square(sums, dtype=np.float64).sum(0))

    def add_probe(self, probe: GradientBatch) -> None:
        """Count the harm of rounding the activations."""
        raise NotImplementedError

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
            if self.is_product(node) and name_of(node) not in units:
                yield self.described(node, self._why_unable(node))

    def _why_unable(self, node: ir.Node) -> str:
        if node.op_type in operators.CONTROL_FLOW:
            return "its body is not quantised"
        if self.dynamic and node.op_type in ("ConvTranspose", "MatMul"):
            return "it has no dynamic int8 form"
        if not self.dynamic and node.op_type in ("Attention", "LSTM"):
            return "it has no static int8 form; try `--dynamic`"
        return "it has no int8 form"

    def _most_harmful(self, unit: Unit) -> str:
        harms = {
            "rounding its weight": self.weight_harm.get(unit.name, 0.0),
            "rounding its input": sum(self.product_harm.get(name, 0.0) for name in unit.inputs),
            "rounding its result": sum(self.shared_harm.get(name, 0.0) for name in unit.outputs),
        }
        return max(harms, key=harms.__getitem__)


def _weights(unit: Unit) -> list[tuple[int, Array]]:
    """The weights that a unit has in 8 bits, by their places among its inputs."""
    node = unit.node
    places = {UnitKind.TABLE: [0], UnitKind.PRODUCT: [1, 2] if node.op_type == "LSTM" else [1]}
    arrays = ((index, preparation.weight_of(node, index)) for index in places.get(unit.kind, ()))
    return [(index, array) for index, array in arrays if array is not None]


def _twin(
    b: Builder,
    node: ir.Node,
    weights: Mapping[int, Array],
    rounded: Callable[[ir.Node, Array], Array],
) -> list[tuple[str, str]]:
    """Add a copy of a node with rounded weights. Return the names of each result and its copy's."""

    def rounded_weight(weight: Array) -> Tensor:
        # It is rounded as it is written, so that no second copy of all weights is held.
        name, shape = b.name("graphtap/rounded"), ir.Shape(weight.shape)
        tensor = ir.LazyTensor(
            lambda: ir.Tensor(rounded(node, weight)), ir.DataType.FLOAT, shape, name=name
        )
        value = ir.Value(name=name, shape=shape, const_value=tensor)
        facts.describe_constant(value, tensor)
        b.graph.register_initializer(value)
        return b[value]

    given = [None if value is None else b[value] for value in node.inputs]
    for index, weight in weights.items():
        given[index] = rounded_weight(weight)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    twin = b.node(node.op_type, len(node.outputs), *given, domain=node.domain, **attributes)
    both = zip(node.outputs, twin.outputs, strict=True)
    return [(name_of(own), name_of(copy)) for own, copy in both if own.name]
