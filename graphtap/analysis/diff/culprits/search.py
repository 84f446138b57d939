"""Gathers the wrong steps of every batch, ranks them, and gives the advice that follows."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphtap.analysis.diff.activations.batch_padding import BatchPadding
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.culprits import advice, exclusions
from graphtap.analysis.diff.culprits.effects import Effects, Method
from graphtap.analysis.diff.culprits.from_replay import Fault, ReplayCulprits
from graphtap.analysis.diff.culprits.half_precision import narrow_type
from graphtap.analysis.diff.judge import Judge
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.pairing.paired_sides import PairedSides
from graphtap.analysis.diff.result import Culprit, Diff

# An overflow with less of the effect does no harm, as in the Exp of a sigmoid that is written out.
_HARMFUL = 1e-3


@dataclass
class _Ranked:
    tensor: str
    fault: Fault
    share: float


class CulpritSearch:
    """Starts from the aligned replay of the worst batch. `add` takes each of the others."""

    def __init__(
        self, replay: Replay, sides: PairedSides, padding: BatchPadding, judge: Judge, alone: bool
    ) -> None:
        """`alone` says that no other batch follows."""
        self._worst, self._judge = ReplayCulprits(replay, sides.a, sides.b, padding), judge
        self._ends, self._effects = sides.ends, Effects(judge)
        self._faults: dict[str, Fault] = {}
        self._weights: dict[str, float] = defaultdict(float)
        self._needs_wide: set[str] = set()
        self._batch = judge.batch_of(sides.a, sides.b, padding)
        self._half = narrow_type(replay.candidate, replay.candidate.values)
        self._add(self._worst, alone)

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    def add(self, sides: PairedSides, padding: BatchPadding) -> None:
        """Replay another batch with the pairs of the worst."""
        assert isinstance(sides.candidate, ModelRun)
        sides.candidate.reuses_parts = True
        replay = Replay(sides.reference, sides.candidate, sides.fixed, sides.distances)
        replay.adopt(self._worst.replay.pairs.values())
        self._add(ReplayCulprits(replay, sides.a, sides.b, padding), alone=False)

    def _add(self, found: ReplayCulprits, alone: bool) -> None:
        scorer = self._judge.scorer
        wrong = found.wrong_steps(max((x.error for x in scorer.scores), default=0.0))
        for name in wrong.steps.keys() - self._faults.keys():
            self._faults[name] = found.fault(wrong.steps[name], wrong.causes.get(name))
        names = list(wrong.steps)
        if alone and len(names) == 1 and not scorer.judged.is_chosen:
            weights = [float(not scorer.tallies or any(x.error for x in scorer.scores))]
        else:
            batch = self._judge.batch_of(found.a, found.b, found.padding)
            weights = self._effects.weights(found.replay, names, batch)
        for name, weight in zip(names, weights, strict=True):
            self._weights[name] += weight
        if self._half is not None and isinstance(found.a, ModelRun) and not found.reversed:
            faults = [self._faults[name] for name in names if self._faults[name].wide_nodes]
            results = (fault.culprit.pair.reference for fault in faults)
            starts = wrong.needs_wide.union(exclusions.masks_among(found.a, results, self._half))
            self._needs_wide |= exclusions.out_of_range(found.a, self._half) if faults else set()
            self._needs_wide |= exclusions.with_later_ones(found.a, starts, self._half)

    def fill(self, result: Diff, tolerance: float | None) -> None:
        """Set the result's pairs, outputs, culprits, nodes to exclude and advice."""
        result.pairs, result.outputs = self._worst.reported_pairs(self._ends)
        ranked = self._ranked()
        result.culprits = _merged(ranked)
        method = self._effects.method
        if len(result.culprits) > 1 and method not in (None, Method.GRADIENT):
            result.notes.append(method.value)
        if any(item.fault.exclusions for item in ranked):
            self._advise_quantiser(result, ranked, tolerance)
        elif wide := {node for item in ranked for node in item.fault.wide_nodes}:
            a = self._worst.a
            assert isinstance(a, ModelRun) and self._half is not None
            nodes = result.nodes_to_exclude = exclusions.for_converter(a, self._needs_wide, wide)
            result.advice = advice.for_half(a, self._judge, self._batch, nodes, self._half)

    def _ranked(self) -> list[_Ranked]:
        """Worst first. Harmful overflows lead, in the order in which they happen."""
        total = sum(map(abs, self._weights.values())) or math.inf
        order = {name: place for place, name in enumerate(self._worst.replay.steps)}
        items = [_Ranked(n, x, abs(self._weights[n]) / total) for n, x in self._faults.items()]

        def key(item: _Ranked) -> tuple[float, ...]:
            place = order.get(item.tensor, len(order))
            if item.fault.overflows and item.share >= _HARMFUL:
                return 0, place
            return 1, -item.share, -(item.fault.culprit.local_error or 0), place

        return sorted(items, key=key)

    def _advise_quantiser(
        self, result: Diff, ranked: list[_Ranked], tolerance: float | None
    ) -> None:
        shares: dict[str, float] = defaultdict(float)
        for item in (item for item in ranked if item.fault.exclusions):
            shares[item.fault.exclusions[0]] += item.share
        replay = self._worst.replay
        weights = {item.tensor: item.share for item in ranked if item.tensor in replay.steps}
        # A consumer that B has left in float needs no mention.
        needed = {
            item.tensor: [node for node in item.fault.exclusions if node in shares]
            for item in ranked
            if item.fault.exclusions
        }
        if self._judge.scorer.tallies and (
            tolerance is None or self._judge.scorer.value > tolerance
        ):
            result.advice = advice.for_quantised(
                replay, self._judge, self._batch, weights, needed, tolerance
            )
        first = result.advice.nodes if result.advice else []
        result.nodes_to_exclude = list(
            dict.fromkeys(first + sorted(shares, key=lambda n: -shares[n]))
        )


def _merged(ranked: list[_Ranked]) -> list[Culprit]:
    """One culprit for each node, with the shares of all its steps."""
    culprits: dict[str, Culprit] = {}
    # A node that B leaves out shows in every step that should have read from it.
    lacks: dict[ir.Node, str] = {}
    leading = set()
    for item in ranked:
        culprit, lacking = replace(item.fault.culprit, effect=item.share), item.fault.lacking
        key = culprit.node if lacking is None else lacks.setdefault(lacking, culprit.node)
        if (known := culprits.get(key)) is not None:
            culprit = replace(known, effect=known.effect + item.share)
        elif item.fault.overflows and item.share >= _HARMFUL:
            leading.add(culprit.node)
        culprits[culprit.node] = culprit
    return sorted(culprits.values(), key=lambda x: -math.inf if x.node in leading else -x.effect)
