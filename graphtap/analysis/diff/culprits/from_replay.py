"""Finds the culprits from the local errors of a replay."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from graphtap.analysis.diff import measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes import number_range
from graphtap.analysis.diff.causes.evidence import Finding, StepEvidence
from graphtap.analysis.diff.causes.explain import explain
from graphtap.analysis.diff.causes.graph_differences import other_epsilon
from graphtap.analysis.diff.culprits import exclusions
from graphtap.analysis.diff.culprits.half_precision import HalfFaults, first_faults, narrow_type
from graphtap.analysis.diff.local_errors import noise
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.local_errors.requantisation import repeats_rounding
from graphtap.analysis.diff.local_errors.steps import PairedStep, Segment, with_preceding_no_ops
from graphtap.analysis.diff.pairing.tensor_pair import TensorPair
from graphtap.analysis.diff.result import Culprit, Pair
from graphtap.graph import facts
from graphtap.graph.operators import PASS_THROUGH
from graphtap.graph.topology import name_of
from graphtap.support.threads import map_in_threads


@dataclass
class Fault:
    """A wrong step: its culprit, whose effect is not yet known, and what would avoid its error."""

    culprit: Culprit
    # A node of A that B leaves out.
    lacking: ir.Node | None = None
    overflows: bool = False
    # The nodes of A that a quantiser must skip, the step's own first.
    exclusions: list[str] = field(default_factory=list)
    # The nodes of A that a converter to half precision must skip.
    wide_nodes: list[str] = field(default_factory=list)


class ReplayCulprits:
    """Turns a replay's wrong steps into culprits, under B's names.

    If only A can be run again, the replay is `reversed`: A is its candidate, and B its reference.
    """

    def __init__(
        self, replay: Replay, a: Activations, b: Activations, padding: BatchPadding
    ) -> None:
        self.replay, self.a, self.b, self.padding = replay, a, b, padding
        self.reversed = replay.candidate is not b

    def reported_pairs(self, ends: list[TensorPair]) -> tuple[list[Pair], list[Pair]]:
        """The pair at the end of each step, in B's order; and those of the outputs, `ends`."""
        pairs = self.replay.pairs
        found = map_in_threads(self._reported_pair, pairs.values(), self.replay.bytes_of(pairs))
        reported = dict(zip(pairs, found, strict=True))
        order = {name: i for i, name in enumerate(self.b.values)}
        inner = sorted(
            (reported[name] for name in self.replay.steps), key=lambda x: order[x.tensor]
        )
        return inner, [reported[end.tensor] for end in ends]

    def wrong_steps(self, output_error: float) -> HalfFaults:
        """The steps that are to blame."""
        wrong = self._beyond_noise()
        if self.reversed:
            return HalfFaults({step.pair.tensor: step for step in wrong})
        return first_faults(self.replay, wrong, output_error)

    def fault(self, step: PairedStep, rounding_cause: str | None) -> Fault:
        """`rounding_cause` says how half precision spoils the step, if that is known."""
        a, b = self._segments(step)
        evidence = self._evidence(step)
        overflow = number_range.overflow(evidence)
        dtype = narrow_type(b.side, b.made) if isinstance(b.side, ModelRun) else None
        run = a.side if isinstance(a.side, ModelRun) else None
        is_narrowed = dtype is not None and run is not None and narrow_type(run, a.made) is None
        if is_narrowed and run is not None and dtype is not None:
            rounding_cause = number_range.constant_beyond(run, a.nodes, dtype) or rounding_cause
        if overflow or rounding_cause:
            findings = [overflow or Finding(rounding_cause or "")]
        else:
            evidence, findings = self._explained(step)
        found = Fault(
            self._culprit(evidence, findings, self._reported_pair(step.pair)),
            findings[0].lacking if findings else None,
            overflow is not None,
            exclusions.for_quantiser(a, b),
        )
        if run is not None and is_narrowed and (overflow or rounding_cause):
            work = [node for node in a.nodes if node.op_type not in PASS_THROUGH]
            nodes = work or a.nodes or run.tensors[a.tensor].consumers()
            found.wide_nodes = [run.tapped.producer(node).node for node in nodes]
        return found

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

    def _beyond_noise(self) -> list[PairedStep]:
        """The steps whose local error exceeds their noise, or whose epsilons differ."""
        replay = self.replay
        suspects = [
            step
            for step in replay.suspects()
            if not repeats_rounding(
                step, replay.expected(step.pair.tensor), replay.values[step.pair.tensor]
            )
        ]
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

    def _culprit(self, evidence: StepEvidence, findings: list[Finding], reported: Pair) -> Culprit:
        b = self.b
        cause = "; ".join(finding.text for finding in findings)
        if not isinstance(b, ModelRun) or not evidence.b.nodes:
            tensor = self._first_wrong(reported.tensor)
            producer = b.producers[tensor]
            return Culprit(
                producer.node, producer.layer, tensor, producer.kind, cause, 0.0, reported
            )
        node = _to_blame(findings, evidence)
        producer = b.tapped.producer(node)
        own = (name_of(x) for x in node.outputs if x.name in b.values or not facts.is_float(x))
        tensor = reported.tensor if reported.node == producer.node else next(own, reported.tensor)
        op = b.tapped.operator(node)
        return Culprit(producer.node, producer.layer, tensor, op, cause, 0.0, reported)

    def _first_wrong(self, tensor: str) -> str:
        """The recorded tensor to blame: an earlier one, if `tensor` only rearranges that."""
        group = self.b.group
        if not self.reversed:
            return tensor
        in_group = [x for x in self.replay.pairs.values() if group[x.partner] == group[tensor]]
        return group[tensor] if len(in_group) == 1 else tensor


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
