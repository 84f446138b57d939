"""The nodes that each side runs between one pair of tensors and the next."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.activations.model_run import Run
from graphtap.analysis.diff.pairing.distances import Link
from graphtap.graph import topology
from graphtap.graph.excerpt import nodes_behind
from graphtap.graph.quantised import is_quantised_op
from graphtap.graph.topology import name_of


@dataclass
class Stretch:
    """One side's part of a step: the nodes that make `tensor` from the paired `sources`.

    A recording has no nodes to show.
    """

    side: Side
    tensor: str
    nodes: list[ir.Node] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)

    @property
    def made(self) -> list[str]:
        """The tensors of the nodes that the side has values for."""
        names = (name_of(value) for node in self.nodes for value in node.outputs)
        return [name for name in names if name in self.side.values]

    @property
    def quantised(self) -> bool:
        if not isinstance(self.side, Run):
            return False
        subject = self.side.subject
        constants = [value for node in self.nodes for value in subject.constants(node)]
        return any(is_quantised_op(n.op_type) for n in (*self.nodes, *nodes_behind(constants, ())))


@dataclass
class Step:
    link: Link
    teacher: Stretch
    pupil: Stretch

    @property
    def quantises(self) -> bool:
        """Whether one side alone is quantised here, which is a difference that needs no search."""
        return self.teacher.quantised != self.pupil.quantised


def _stretch(side: Side, tensor: str, stops: Collection[str]) -> Stretch:
    if not isinstance(side, Run):
        return Stretch(side, tensor)
    nodes = side.step(tensor, stops)
    made = {value for node in nodes for value in node.outputs}
    read = [name_of(v) for node in nodes for v in topology.reads(node) if v not in made]
    return Stretch(
        side, tensor, nodes, [name for name in dict.fromkeys(read) if name in side.values]
    )


def steps(teacher: Side, pupil: Side, links: Mapping[str, Link]) -> dict[str, Step]:
    """The step that ends at each link, but for those of inputs."""
    claimed = {teacher.family[link.partner] for link in links.values()}
    found = {}
    for name, link in links.items():
        if name in pupil.inputs:
            continue
        own, family = _stretch(pupil, name, links), teacher.family[link.partner]
        fed = {links[source].partner for source in own.sources if source in links}
        if link.partner in fed or link.partner in teacher.inputs:
            theirs = Stretch(teacher, link.partner, [], [link.partner])
        else:
            repeated = family in map(teacher.family.__getitem__, fed)
            theirs = _stretch(teacher, link.partner, claimed if repeated else claimed - {family})
        found[name] = Step(link, theirs, own)
    return found


def with_idle(step: Step, every: Mapping[str, Step]) -> Step:
    """The step, with the pupil's steps just before it for which the teacher does nothing."""
    busy = {name for name, other in every.items() if other.teacher.nodes}
    side = step.pupil.side
    return replace(step, pupil=_stretch(side, step.pupil.tensor, busy | set(side.inputs)))
