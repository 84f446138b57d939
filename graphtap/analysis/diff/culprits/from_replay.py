"""Finds the culprits where one side can be run again, on the values of the other."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Side
from graphtap.analysis.diff.activations.model_run import CONVERSIONS, MOVES, Run, kind_of
from graphtap.analysis.diff.causes.graph_differences import Case, Finding, explain, other_epsilon
from graphtap.analysis.diff.culprits.effects import effects
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.replay import Lesson
from graphtap.analysis.diff.local_errors.steps import Step, Stretch, with_idle
from graphtap.analysis.diff.pairing.distances import Link
from graphtap.analysis.diff.result import Culprit, Diff, Pair
from graphtap.graph.shapes.shape_rules import operators
from graphtap.graph.topology import name_of

_WEIGHTED = operators("MatMul Conv ConvTranspose Gather LSTM GRU Attention")
_METHODS = {
    "rerun": "There is no gradient here, so each effect comes from a run with that error alone.",
    "local error": "The effects are shares of the local errors, since the outputs cannot say more.",
}


class Blame:
    """B is the pupil if it can be run again, and else the teacher."""

    def __init__(self, lesson: Lesson, a: Side, b: Side) -> None:
        self.lesson, self.a, self.b = lesson, a, b
        self.reversed = lesson.pupil is not b

    def fill(self, found: Diff, ends: list[Link]) -> None:
        lesson = self.lesson
        pairs = {name: self._pair(link) for name, link in lesson.links.items()}
        order = {name: i for i, name in enumerate(self.b.values)}
        inner = (pairs[name] for name in lesson.steps)
        found.pairs = sorted(inner, key=lambda pair: order[pair.tensor])
        found.outputs = [pairs[end.tensor] for end in ends]
        guilty = self._guilty()
        shares, method = effects(lesson, [step.link.tensor for step in guilty], ends)
        culprits: dict[str, Culprit] = {}
        floats: dict[str, float] = defaultdict(float)
        # A node that B leaves out shows in every step that should have read from it.
        lacks: dict[ir.Node, str] = {}
        ranked = zip(guilty, shares, strict=True)
        for step, share in sorted(ranked, key=lambda x: (-x[1], -lesson.error(x[0].link.tensor))):
            case, findings = self._explained(step)
            culprit = self._culprit(case, findings, pairs[step.link.tensor], share)
            lacking = findings[0].lacking if findings else None
            key = culprit.node if lacking is None else lacks.setdefault(lacking, culprit.node)
            if (known := culprits.get(key)) is not None:
                culprit = replace(known, effect=known.effect + share)
            culprits[culprit.node] = culprit
            if (name := self._left_in_float(step)) is not None:
                floats[name] += share
        found.culprits = sorted(culprits.values(), key=lambda culprit: -culprit.effect)
        found.nodes_to_exclude = sorted(floats, key=lambda name: -floats[name])
        if len(culprits) > 1 and method in _METHODS:
            found.notes.append(_METHODS[method])

    def _stretches(self, step: Step) -> tuple[Stretch, Stretch]:
        return (step.pupil, step.teacher) if self.reversed else (step.teacher, step.pupil)

    def _pair(self, link: Link) -> Pair:
        lesson = self.lesson
        target, name = lesson.target(link.tensor), link.tensor
        if self.reversed:
            tensor, reference = link.partner, name
            total = measure.error(lesson.pupil.values[name], target)
            local = measure.error(lesson.values[name], target)
        else:
            tensor, reference = name, link.partner
            total, local = measure.error(target, lesson.pupil.values[name]), lesson.error(name)
        place = self.b.places[tensor]
        return Pair(tensor, reference, place.node, place.layer, total, local)

    def _guilty(self) -> list[Step]:
        lesson = self.lesson
        suspects = lesson.suspects()
        unsure = [
            step
            for step in suspects
            if not step.quantises and lesson.error(step.link.tensor) < noise.MOST
        ]
        limits = noise.measured(unsure, lesson.fed) if unsure else {}
        names = {step.link.tensor for step in suspects}
        names -= {name for name, limit in limits.items() if lesson.error(name) <= limit}
        return [
            step
            for name, step in lesson.steps.items()
            if name in names or (lesson.error(name) and other_epsilon(*self._stretches(step)))
        ]

    def _explained(self, step: Step) -> tuple[Case, list[Finding]]:
        """Where B seems to lack a node, it may have one just before that does nothing."""
        case = self._case(step)
        findings = explain(case)
        if findings and findings[0].lacking is not None and not self.reversed:
            longer = self._case(with_idle(step, self.lesson.steps))
            if (better := explain(longer)) and better[0].node is not None:
                return longer, better
        return case, findings

    def _case(self, step: Step) -> Case:
        lesson, name = self.lesson, step.link.tensor
        a, b = self._stretches(step)
        links = [lesson.links[source] for source in step.pupil.sources if source in lesson.links]
        values = lesson.target(name), lesson.values[name]
        fed = {source: lesson.fed[source] for source in step.pupil.sources if source in lesson.fed}
        same_layout = not any(x.layout and x.layout.reorders for x in (step.link, *links))
        tensors = lesson.teacher.values, ChainMap(fed, lesson.values)
        if not self.reversed:
            partners = {link.tensor: self.a.original(link.partner) for link in links}
            return Case(a, b, *values, partners, tensors, same_layout)
        claims = {
            self.b.family[x.partner]: self.a.original(x.tensor) for x in lesson.links.values()
        }
        partners = {n: claims[self.b.family[n]] for n in b.sources if self.b.family[n] in claims}
        return Case(a, b, *values[::-1], partners, tensors[::-1], same_layout)

    def _culprit(self, case: Case, findings: list[Finding], pair: Pair, share: float) -> Culprit:
        b = self.b
        cause = "; ".join(finding.text for finding in findings)
        if not isinstance(b, Run) or not case.b.nodes:
            tensor = self._first_wrong(pair.tensor)
            place = b.places[tensor]
            return Culprit(place.node, place.layer, tensor, place.kind, cause, share, pair)
        node = _to_blame(findings, case)
        place = b.subject.place(node)
        own = (name for value in node.outputs if (name := name_of(value)) in b.values)
        tensor = pair.tensor if pair.node == place.node else next(own, pair.tensor)
        op = b.subject.operator(node)
        return Culprit(place.node, place.layer, tensor, op, cause, share, pair)

    def _first_wrong(self, tensor: str) -> str:
        """A recorded tensor may only rearrange an earlier one, whose layer made the error."""
        family = self.b.family
        if not self.reversed:
            return tensor
        kin = [x for x in self.lesson.links.values() if family[x.partner] == family[tensor]]
        return family[tensor] if len(kin) == 1 else tensor

    def _left_in_float(self, step: Step) -> str | None:
        """The node of A that a quantiser must skip in order to spare B this step's error."""
        a, b = self._stretches(step)
        if not b.quantised or a.quantised or not isinstance(a.side, Run):
            return None
        nodes = a.nodes or a.side.step(a.tensor, a.side.members.keys() - {a.side.family[a.tensor]})
        work = [node for node in nodes if node.op_type not in MOVES | CONVERSIONS]
        # A quantiser fuses an activation into the node before it, and goes by that node's name.
        if len(work) == 1 and work[0].op_type in ("Relu", "Clip"):
            work = [
                *filter(None, (value.producer() for value in work[0].inputs[:1] if value)),
                *work,
            ]
        node = next((node for node in work if kind_of(node) in _WEIGHTED), next(iter(work), None))
        if node is None:
            return None
        name = a.side.subject.place(node).node
        # Dynamic quantisation splits a Gemm and renames it before it reads the list.
        renamed = node.op_type == "Gemm" and any(n.op_type == "MatMulInteger" for n in b.nodes)
        return f"{name}_MatMul" if renamed else name


def _to_blame(findings: Iterable[Finding], case: Case) -> ir.Node:
    """The node that was found to differ, or else the last that does any work."""
    nodes = case.b.nodes
    named = next((finding.node for finding in findings if finding.node is not None), None)
    work = [node for node in nodes if node.op_type not in MOVES | CONVERSIONS]
    if len(work) > 1 and work[-1].op_type == "Relu" and _is_rectified(case.expected):
        # A ends in a ReLU too, as a Keras layer does that has one built in.
        work.pop()
    return named or (work or nodes)[-1]


def _is_rectified(value: object) -> bool:
    return measure.is_float(value) and bool(value.size) and value.min() == 0
