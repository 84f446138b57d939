"""Finds the culprits from the local errors of a replay."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.activations.node_kinds import kind_of
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.explain import explain
from graphtap.analysis.diff.causes.graph_differences import other_epsilon
from graphtap.analysis.diff.culprits.effects import effects
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.local_errors.steps import PairedStep, Segment, with_preceding_no_ops
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.analysis.diff.result import Culprit, Diff, Pair
from graphtap.graph import facts, operators
from graphtap.graph.operators import PASS_THROUGH
from graphtap.graph.topology import name_of

_WEIGHTED = operators.PRODUCTS | {"Gather"}
_METHOD_NOTES = {
    "rerun": "There is no gradient here, so each effect comes from a run with that error alone.",
    "local error": "The effects are shares of the local errors, since the outputs cannot say more.",
}


class ReplayCulprits:
    """Turns a replay's wrong steps into culprits, under B's names.

    If only A can be run again, the replay is `reversed`: A is its candidate, and B its reference.
    """

    def __init__(
        self, replay: Replay, a: Activations, b: Activations, padding: BatchPadding
    ) -> None:
        self.replay, self.a, self.b, self.padding = replay, a, b, padding
        self.reversed = replay.candidate is not b

    def fill(self, result: Diff, ends: list[TensorPair]) -> None:
        """Set the result's pairs, outputs, culprits and nodes to exclude.

        `ends` pairs the outputs.
        """
        replay = self.replay
        reported_pairs = {name: self._reported_pair(pair) for name, pair in replay.pairs.items()}
        order = {name: i for i, name in enumerate(self.b.values)}
        inner = (reported_pairs[name] for name in replay.steps)
        result.pairs = sorted(inner, key=lambda reported: order[reported.tensor])
        result.outputs = [reported_pairs[end.tensor] for end in ends]
        wrong = self._wrong_steps()
        shares, method = effects(replay, [step.pair.tensor for step in wrong], ends, self.padding)
        culprits: dict[str, Culprit] = {}
        floats: dict[str, float] = defaultdict(float)
        # A node that B leaves out shows in every step that should have read from it.
        lacks: dict[ir.Node, str] = {}
        ranked = zip(wrong, shares, strict=True)
        for step, share in sorted(ranked, key=lambda x: (-x[1], -replay.error(x[0].pair.tensor))):
            evidence, findings = self._explained(step)
            culprit = self._culprit(evidence, findings, reported_pairs[step.pair.tensor], share)
            lacking = findings[0].lacking if findings else None
            key = culprit.node if lacking is None else lacks.setdefault(lacking, culprit.node)
            if (known := culprits.get(key)) is not None:
                culprit = replace(known, effect=known.effect + share)
            culprits[culprit.node] = culprit
            if (name := self._left_in_float(step)) is not None:
                floats[name] += share
        result.culprits = sorted(culprits.values(), key=lambda culprit: -culprit.effect)
        result.nodes_to_exclude = sorted(floats, key=lambda name: -floats[name])
        if len(culprits) > 1 and method in _METHOD_NOTES:
            result.notes.append(_METHOD_NOTES[method])

    def _segments(self, step: PairedStep) -> tuple[Segment, Segment]:
        """A's segment of a step, and B's."""
        return (
            (step.candidate, step.reference) if self.reversed else (step.reference, step.candidate)
        )

    def _reported_pair(self, pair: TensorPair) -> Pair:
        replay, name = self.replay, pair.tensor
        expected, own_run, replayed = (
            self.padding.removed(replay.candidate.tapped.source, name, value)
            for value in (replay.expected(name), replay.candidate.values[name], replay.values[name])
        )
        if self.reversed:
            in_b, in_a = pair.partner, name
            total, local = measure.error(own_run, expected), measure.error(replayed, expected)
        else:
            in_b, in_a = name, pair.partner
            total = measure.error(expected, own_run)
            # The replay has measured the whole batch already.
            local = measure.error(expected, replayed) if self.padding else replay.error(name)
        producer = self.b.producers[in_b]
        return Pair(in_b, in_a, producer.node, producer.layer, total, local)

    def _wrong_steps(self) -> list[PairedStep]:
        """The steps whose local error exceeds their noise, or whose epsilons differ."""
        replay = self.replay
        suspects = replay.suspects()
        unsure = [
            step
            for step in suspects
            if not step.quantises and replay.error(step.pair.tensor) < noise.MAX_NOISE
        ]
        limits = noise.measured(unsure, replay.fed) if unsure else {}
        names = {step.pair.tensor for step in suspects}
        names -= {name for name, limit in limits.items() if replay.error(name) <= limit}
        return [
            step
            for name, step in replay.steps.items()
            if name in names or (replay.error(name) and other_epsilon(*self._segments(step)))
        ]

    def _explained(self, step: PairedStep) -> tuple[StepEvidence, list[Finding]]:
        """A step's evidence and findings.

        Where B seems to lack a node, it may have a no-op in its place, just before the step.
        """
        evidence = self._evidence(step)
        findings = explain(evidence)
        if findings and findings[0].lacking is not None and not self.reversed:
            longer = self._evidence(with_preceding_no_ops(step, self.replay.steps))
            if (better := explain(longer)) and better[0].node is not None:
                return longer, better
        return evidence, findings

    def _evidence(self, step: PairedStep) -> StepEvidence:
        replay, name = self.replay, step.pair.tensor
        a, b = self._segments(step)
        sources = step.candidate.sources
        pairs = [replay.pairs[source] for source in sources if source in replay.pairs]
        values = replay.expected(name), replay.values[name]
        fed = {source: replay.fed[source] for source in sources if source in replay.fed}
        same_layout = not any(x.layout and x.layout.reorders for x in (step.pair, *pairs))
        tensors = replay.reference.values, ChainMap(fed, replay.values)
        if not self.reversed:
            partners = {pair.tensor: self.a.original(pair.partner) for pair in pairs}
            return StepEvidence(a, b, *values, partners, tensors, same_layout)
        claims = {self.b.group[x.partner]: self.a.original(x.tensor) for x in replay.pairs.values()}
        partners = {n: claims[self.b.group[n]] for n in b.sources if self.b.group[n] in claims}
        return StepEvidence(a, b, *values[::-1], partners, tensors[::-1], same_layout)

    def _culprit(
        self, evidence: StepEvidence, findings: list[Finding], reported: Pair, share: float
    ) -> Culprit:
        b = self.b
        cause = "; ".join(finding.text for finding in findings)
        if not isinstance(b, ModelRun) or not evidence.b.nodes:
            tensor = self._first_wrong(reported.tensor)
            producer = b.producers[tensor]
            return Culprit(
                producer.node, producer.layer, tensor, producer.kind, cause, share, reported
            )
        node = _to_blame(findings, evidence)
        producer = b.tapped.producer(node)
        own = (name_of(x) for x in node.outputs if x.name in b.values or not facts.is_float(x))
        tensor = reported.tensor if reported.node == producer.node else next(own, reported.tensor)
        op = b.tapped.operator(node)
        return Culprit(producer.node, producer.layer, tensor, op, cause, share, reported)

    def _first_wrong(self, tensor: str) -> str:
        """The recorded tensor to blame: an earlier one, if `tensor` only rearranges that."""
        group = self.b.group
        if not self.reversed:
            return tensor
        in_group = [x for x in self.replay.pairs.values() if group[x.partner] == group[tensor]]
        return group[tensor] if len(in_group) == 1 else tensor

    def _left_in_float(self, step: PairedStep) -> str | None:
        """The node of A that a quantiser must skip to avoid this step's error, if there is one."""
        a, b = self._segments(step)
        if not b.quantised or a.quantised or not isinstance(a.side, ModelRun):
            return None
        nodes = a.nodes or a.side.nodes_between(
            a.tensor, a.side.members.keys() - {a.side.group[a.tensor]}
        )
        work = [node for node in nodes if node.op_type not in PASS_THROUGH]
        # A quantiser fuses an activation into the node before it, and goes by that node's name.
        if len(work) == 1 and work[0].op_type in ("Relu", "Clip"):
            work = [
                *filter(None, (value.producer() for value in work[0].inputs[:1] if value)),
                *work,
            ]
        node = next((node for node in work if kind_of(node) in _WEIGHTED), next(iter(work), None))
        if node is None:
            return None
        name = a.side.tapped.producer(node).node
        # Dynamic quantisation splits a Gemm and renames it before it reads the list.
        renamed = node.op_type == "Gemm" and any(n.op_type == "MatMulInteger" for n in b.nodes)
        return f"{name}_MatMul" if renamed else name


def _to_blame(findings: Iterable[Finding], evidence: StepEvidence) -> ir.Node:
    """The node that was found to differ, or else the last one that changes any value."""
    nodes = evidence.b.nodes
    named = next((finding.node for finding in findings if finding.node is not None), None)
    work = [node for node in nodes if node.op_type not in PASS_THROUGH]
    if len(work) > 1 and work[-1].op_type == "Relu" and _is_rectified(evidence.expected):
        # A ends in a ReLU too, as a Keras layer does that has one built in.
        work.pop()
    return named or (work or nodes)[-1]


def _is_rectified(value: object) -> bool:
    return measure.is_float(value) and bool(value.size) and value.min() == 0
