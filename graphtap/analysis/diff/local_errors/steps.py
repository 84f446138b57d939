"""Cuts both sides into steps: the nodes that each runs from one pair of tensors to the next."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.graph import topology
from graphtap.graph.operators import is_quantised_op
from graphtap.graph.subgraph import nodes_behind
from graphtap.graph.topology import name_of


@dataclass
class Segment:
    """One side's part of a step: the nodes that make `tensor` from the paired `sources`.

    A recording's segments have no nodes.
    """

    side: Activations
    tensor: str
    nodes: list[ir.Node] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)

    @property
    def made(self) -> list[str]:
        """The nodes' results that the side has values for."""
        names = (name_of(value) for node in self.nodes for value in node.outputs)
        return [name for name in names if name in self.side.values]

    @property
    def quantised(self) -> bool:
        if not isinstance(self.side, ModelRun):
            return False
        tapped = self.side.tapped
        constants = [value for node in self.nodes for value in tapped.constants(node)]
        return any(is_quantised_op(n.op_type) for n in (*self.nodes, *nodes_behind(constants)))


@dataclass
class PairedStep:
    """The segments of both sides that end at one pair of tensors."""

    pair: TensorPair
    reference: Segment
    candidate: Segment

    @property
    def quantises(self) -> bool:
        """Whether only one side is quantised here, which explains the error without a search."""
        return self.reference.quantised != self.candidate.quantised


@dataclass(frozen=True)
class _Without:
    """A set of names less one, which is not copied for each step."""

    names: Container[str]
    left_out: str

    def __contains__(self, name: object) -> bool:
        return name != self.left_out and name in self.names


def _segment(side: Activations, tensor: str, stops: Container[str]) -> Segment:
    if not isinstance(side, ModelRun):
        return Segment(side, tensor)
    nodes = side.nodes_between(tensor, stops)
    made = {value for node in nodes for value in node.outputs}
    read = [name_of(v) for node in nodes for v in topology.reads(node) if v not in made]
    return Segment(
        side, tensor, nodes, [name for name in dict.fromkeys(read) if name in side.values]
    )


def paired_steps(
    reference: Activations, candidate: Activations, pairs: Mapping[str, TensorPair]
) -> dict[str, PairedStep]:
    """The step that ends at each pair, by the candidate's tensor. Inputs have none."""
    claimed = {reference.group[pair.partner] for pair in pairs.values()}
    found = {}
    for name, pair in pairs.items():
        if name in candidate.inputs:
            continue
        cand, group = _segment(candidate, name, pairs), reference.group[pair.partner]
        fed = {pairs[source].partner for source in cand.sources if source in pairs}
        if pair.partner in fed or pair.partner in reference.inputs:
            ref = Segment(reference, pair.partner, [], [pair.partner])
        else:
            repeated = group in map(reference.group.__getitem__, fed)
            ref = _segment(
                reference, pair.partner, claimed if repeated else _Without(claimed, group)
            )
        found[name] = PairedStep(pair, ref, cand)
    return found


@dataclass(frozen=True)
class _WithReferenceNodes:
    """The ends of the steps in which the reference has nodes."""

    steps: Mapping[str, PairedStep]

    def __contains__(self, name: object) -> bool:
        step = self.steps.get(str(name))
        return step is not None and bool(step.reference.nodes)


def with_preceding_no_ops(step: PairedStep, every: Mapping[str, PairedStep]) -> PairedStep:
    """The step, extended over the candidate's earlier steps where the reference has no nodes."""
    segment = _segment(step.candidate.side, step.candidate.tensor, _WithReferenceNodes(every))
    return replace(step, candidate=segment)
