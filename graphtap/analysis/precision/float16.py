"""Float16, with the nodes that need it left in float32."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.diff.verdict import SIMULATED_HALVES
from graphtap.analysis.precision import float16_rules as rules
from graphtap.analysis.precision import preparation
from graphtap.analysis.precision.calibration import Range, calibrate
from graphtap.analysis.precision.result import WideNode
from graphtap.analysis.precision.sensitivity import Sensitivity, by_sample, harm_of
from graphtap.analysis.precision.strategy import NODE, Choice, Job, Strategy
from graphtap.compiler.program import Feeds, Program
from graphtap.engines import compile_plan
from graphtap.engines.onnxruntime import transpose_fusion
from graphtap.engines.onnxruntime.providers import providers
from graphtap.errors import ModelError
from graphtap.formats.source import Source
from graphtap.graph import facts, operators, topology
from graphtap.graph.facts import DataType
from graphtap.graph.rewrites.to_half import convertible, to_half
from graphtap.graph.subgraph import GIVEN, excerpt
from graphtap.graph.topology import name_of
from graphtap.plan import Plan

# The share of the whole speed-up that a node loses which computes little.
_SMALL_NODE = 2e-4


class Float16(Strategy):
    precision, fewest_scored = "float16", 1

    def __init__(self, job: Job) -> None:
        super().__init__(job, preparation.working_copy(job.samples.model))
        graph = self.graph
        self._nodes = {name_of(node): node for node in graph}
        self._narrowable = {
            x: set(convertible(x, graph.opset_imports, DataType.FLOAT16)) for x in graph
        }
        self._required = rules.beyond_range(graph, self._ranges()) | rules.index_arithmetic(graph)
        self._free = [
            node
            for node in graph
            if (self._narrowable[node] or topology.subgraphs(node))
            and node.name not in self._required
        ]
        if not self.narrow_products(frozenset()):
            raise ModelError(
                f"{self.original.name} has no convolution or matrix product that can be in float16."
            )
        self._harms = defaultdict[str, float](float)
        self._sensitivity: Sensitivity | None = None
        if providers(job.samples.model.runtime)[0].widens_halves:
            self.caveats.append(SIMULATED_HALVES)
            self.notes.append(
                "A CPU would compute float16 in float32, so the error was measured with rounding "
                "after every node. Sums stayed in float32, as on CUDA. WebGPU sums in float16 and "
                "has larger errors, so for it, give `--device webgpu`."
            )

    def _ranges(self) -> dict[str, Range]:
        """Of every float32 tensor and weight."""
        graph, found = self.graph, {}
        made = (value for node in graph for value in topology.outputs_of(node))
        floats = [
            x for x in (*graph.inputs, *made) if x.dtype == DataType.FLOAT and facts.is_tensor(x)
        ]
        for name, value in graph.initializers.items():
            if value.dtype == DataType.FLOAT and value.const_value is not None:
                array = value.const_value.numpy()
                found[name] = float(array.min(initial=0)), float(array.max(initial=0))
        ranges = calibrate(self.source, list(map(name_of, floats)), self.job.samples)
        # An empty tensor's range runs from infinity down.
        return found | {name: ends for name, ends in ranges.items() if not ends[0] > ends[1]}

    def _wide(self, choice: Choice) -> tuple[set[str], set[str]]:
        """The nodes that are required or chosen to be wide, and those that are so to save casts."""
        wide = {*self._required, *(name for _, name in choice)}
        return wide, rules.with_fewest_casts(self.graph, self._narrowable, wide)

    def _with_nested(self, names: Iterable[str]) -> set[str]:
        bodies = (body for name in names for body in topology.subgraphs(self._nodes[name]))
        return {name_of(node) for body in bodies for node in topology.all_nodes(body)}.union(names)

    def build(self, choice: Choice) -> Source:
        model = self.source.standard.clone()
        to_half(model, DataType.FLOAT16, self._with_nested(set.union(*self._wide(choice))))
        transpose_fusion.prevent_fusion(model.graph)
        preparation.store_exact_weights_as_half(model.graph)
        return self.source.with_graph(model)

    @functools.cached_property
    def _results(self) -> dict[str, ir.Node]:
        """The float32 results of the nodes that may be narrowed."""
        made = ((value, node) for node in self._free for value in topology.outputs_of(node))
        return {
            name_of(x): node for x, node in made if x.dtype == DataType.FLOAT and facts.is_tensor(x)
        }

    @functools.cached_property
    def _alone(self) -> Program:
        """Runs each node in float16 on the device, from the float32 values of its inputs."""
        values = self.source.values
        results = [values[name] for name in self._results]
        model = excerpt(self.source.standard, results, {*results, *self.graph.inputs})
        to_half(model, DataType.FLOAT16, self._with_nested(self._required))
        runtime = replace(self.job.samples.model.runtime, rounds_halves=True)
        return compile_plan(
            Source(self.source.name, model, model), Plan(outputs=tuple(self._results)), runtime
        )

    def score(self, batches: Iterable[SampleBatch]) -> None:
        if self._sensitivity is None:
            self._sensitivity = Sensitivity(self.source, self.job.evaluator, list(self._results))
        for probe in self._sensitivity.probes(batches):
            known = {**(probe.batch.inputs or {}), **probe.values}
            feeds = {key: known[key.removeprefix(GIVEN)] for key in self._alone.inputs}
            for name, own in self._alone(Feeds(feeds)).outputs.items():
                if name in probe.grads and own.shape == probe.values[name].shape:
                    both = probe.grads[name], measure.difference(probe.values[name], own)
                    harm = harm_of(*(by_sample(self.source, name, x) for x in both))
                    self._harms[name_of(self._results[name])] += harm
        self.notes += [note for note in self._sensitivity.notes if note not in self.notes]

    def moves(self) -> list[Choice]:
        return [frozenset({(NODE, name_of(node))}) for node in self._free]

    def harm_and_cost(self, choice: Choice) -> tuple[float, float]:
        names = {name for _, name in choice}
        harm = sum(harm for name, harm in self._harms.items() if name not in names)
        cost = sum(_SMALL_NODE + self.macs[name] / (self.total_macs or 1) for name in names)
        return harm * (self._sensitivity.scale if self._sensitivity else 0.0), cost

    def narrow_products(self, choice: Choice) -> list[str]:
        products = (name_of(node) for node in self._free if self.is_product(node))
        return [name for name in products if (NODE, name) not in choice]

    def wide_nodes(self, choice: Choice, shares: Mapping[tuple[str, str], float]) -> list[WideNode]:
        reasons = {
            item[1]: f"float16 here gave {percent(shares.get(item, 0))} of the estimated error"
            for item in sorted(choice, key=lambda item: (-shares.get(item, 0), item))
        }
        reasons |= self._required
        between = self._wide(choice)[1]
        reasons |= {n: "it saves casts" for n in self._nodes if n in between and n not in reasons}
        found = [
            self.described(node, why)
            for name, why in reasons.items()
            if self._narrowable[node := self._nodes[name]] or self.macs[name]
        ]
        unable = (
            x for x in self.graph if self.is_product(x) and x.op_type not in operators.CONTROL_FLOW
        )
        return found + [
            self.described(x, "it has no float16 form") for x in unable if not self._narrowable[x]
        ]
