"""What a precision offers the search: ways to leave something wide, and the model that follows."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx_ir as ir

from graphtap.analysis.diff.feeding.batches import SampleBatch
from graphtap.analysis.precision.evaluation import Evaluator
from graphtap.analysis.precision.result import WideNode
from graphtap.analysis.precision.samples import SampleSplit
from graphtap.analysis.structure.compute import Compute
from graphtap.formats.source import Source
from graphtap.graph import operators, topology
from graphtap.graph.builder import origin_of
from graphtap.graph.layers.outline import ROOT

# What is left wide beyond what must be. Each item is a kind, such as NODE, and a node's name.
Choice: TypeAlias = frozenset[tuple[str, str]]
NODE, OUTPUT = "node", "output"
# A small model has few elements in a sample, and is quick, so it is scored on more samples.
_SCORED_MACS, _MOST_SCORED = 10**9, 128


@dataclass
class Job:
    samples: SampleSplit
    evaluator: Evaluator


class Strategy(abc.ABC):
    """One way to narrow a model. `source` is the float32 graph that it starts from."""

    precision: str
    fewest_scored: int
    # Whether its remedies need the estimate of harm, before any model is built.
    scores_first = False

    def __init__(self, job: Job, model: ir.Model) -> None:
        self.job, self.original = job, job.samples.model.source
        # The working copy is verified, and a lazily narrowed weight would pass for a missing one.
        self.source = replace(self.original.with_graph(model), verify=lambda graph: None)
        self.graph = model.graph
        # What is done besides leaving nodes wide.
        self.remedies: list[str] = []
        self.notes: list[str] = []
        # What the first line must say about how far the measurement holds.
        self.caveats: list[str] = []
        compute = Compute(self.source, job.samples.sizes)
        self.total_macs = compute.total().value
        # How many samples the first estimate of harm takes. Each round that misses adds as many.
        affordable = min(_SCORED_MACS // (self.total_macs or 1), _MOST_SCORED)
        self.scored_samples = max(affordable, self.fewest_scored)
        self.macs = {topology.name_of(node): compute.of_node(node) for node in self.graph}
        self.product_count = sum(map(self.is_product, self.graph))

    def is_product(self, node: ir.Node) -> bool:
        """Whether a node is a convolution or a matrix product, or holds some in its body."""
        return node.op_type in operators.PRODUCTS or bool(self.macs[topology.name_of(node)])

    @abc.abstractmethod
    def build(self, choice: Choice) -> Source:
        """The narrowed model."""

    @abc.abstractmethod
    def score(self, batches: Iterable[SampleBatch]) -> None:
        """Estimate the harms, or refine them with more samples."""

    def apply_remedies(self) -> None:  # noqa: B027
        """Use the first estimates to lessen the harm."""

    @abc.abstractmethod
    def moves(self) -> list[Choice]:
        """The things that can be left wide, alone or together."""

    @abc.abstractmethod
    def harm_and_cost(self, choice: Choice) -> tuple[float, float]:
        """The estimated square of the score, and the share of the speed-up that is lost."""

    @abc.abstractmethod
    def narrow_products(self, choice: Choice) -> list[str]:
        """The convolutions and matrix products that are narrowed."""

    @abc.abstractmethod
    def wide_nodes(self, choice: Choice, shares: Mapping[tuple[str, str], float]) -> list[WideNode]:
        """What is left in float32, and why. `shares` has each item's share of the harm."""

    def narrow_share(self, choice: Choice) -> float:
        """The share of the multiply-accumulates that are narrowed."""
        narrow = self.narrow_products(choice)
        if not self.total_macs:
            return len(narrow) / max(len(self.narrow_products(frozenset())), 1)
        return min(sum(self.macs[name] for name in narrow) / self.total_macs, 1.0)

    def described(self, node: ir.Node, reason: str, only_output: bool = False) -> WideNode:
        name = origin_of(node)
        share = self.macs.get(topology.name_of(node), 0) / (self.total_macs or 1)
        own = (self.original.outline.tensors.get(value.name or "") for value in node.outputs)
        layer = next((info.layer for info in own if info is not None), ROOT)
        return WideNode(name, layer, node.op_type, reason, share, only_output)
