"""Picks the few nodes that are worth leaving in float32, and simulates what that gains."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.culprits.effects import Effects
from graphtap.analysis.diff.culprits.injection import Injection
from graphtap.analysis.diff.judge import Judge
from graphtap.analysis.diff.local_errors.replay import Replay
from graphtap.analysis.diff.result import Advice
from graphtap.analysis.diff.scoring.scorer import ScoredBatch
from graphtap.errors import GraphtapError
from graphtap.graph import facts
from graphtap.graph.builder import origin_of
from graphtap.graph.rewrites.to_half import to_half
from graphtap.graph.topology import all_nodes, name_of
from graphtap.model import Model

_MOST_NODES = 8
# Without a tolerance, the advice ends once it has removed this share of the effect.
_ENOUGH = 0.75
# A step with less of the effect is not worth its nodes.
_LEAST = 0.03
# A step with more of the effect hides what the others do, so they are weighed again without it.
_DOMINANT = 0.5


def for_quantised(
    replay: Replay,
    judge: Judge,
    batch: ScoredBatch,
    weights: Mapping[str, float],
    exclusions: Mapping[str, list[str]],
    tolerance: float | None,
) -> Advice | None:
    """The advice for B's quantised steps. `weights` has the effect of every wrong step.

    A step's error goes if all of its `exclusions` are left in float.
    """
    scorer, total, left = judge.scorer, sum(weights.values()), dict(weights)
    chosen: dict[str, None] = {}
    try:
        inject = Injection(replay, weights, judge, batch)
    except GraphtapError:
        inject = None
    # The simulation runs on the worst batch, and its result is scaled to all samples.
    seen = scorer.value_of(batch)
    scale = min(scorer.value / seen, 1.0) if 0 < seen < np.inf else 1.0
    while step := _best_step(left, exclusions, chosen, total):
        chosen |= dict.fromkeys(exclusions[step])
        before = sum(left.values())
        left = {n: x for n, x in left.items() if not set(exclusions.get(n, [n])) <= chosen.keys()}
        if tolerance is None and sum(left.values()) <= (1 - _ENOUGH) * total:
            break
        if inject is not None and tolerance is not None:
            simulated = inject(left)
            if scale * scorer.value_of(simulated) <= tolerance:
                break
            if sum(left.values()) < (1 - _DOMINANT) * before:
                again = Effects(judge).by_gradient(replay, list(left), simulated)
                left = dict(zip(left, map(abs, again), strict=True)) if again else left
                total = sum(left.values())
    if not chosen:
        return None
    expected = None if inject is None else scale * scorer.value_of(inject(left))
    return Advice(list(chosen), expected, _integer_type(replay))


def _integer_type(replay: Replay) -> str:
    """The narrowest that the candidate packs its weights in, and else int8."""
    nodes = all_nodes(replay.candidate.tapped.graph)
    bits = (facts.attribute(node, "bits", 4) for node in nodes if node.op_type == "MatMulNBits")
    return f"int{min(bits, default=8)}"


def _best_step(
    left: Mapping[str, float],
    exclusions: Mapping[str, list[str]],
    chosen: Mapping[str, None],
    total: float,
) -> str | None:
    """The step whose nodes remove the most effect for each node that is added."""
    by_node: dict[str, list[str]] = {}
    for name in left.keys() & exclusions.keys():
        by_node.setdefault(exclusions[name][0], []).append(name)
    best: tuple[float, str | None] = 0.0, None
    for name in (name for name in left if name in exclusions):
        nodes = {*chosen, *exclusions[name]}
        removed = (n for node in nodes for n in by_node.get(node, ()) if {*exclusions[n]} <= nodes)
        gain = sum(left[n] for n in removed)
        worthwhile = gain >= _LEAST * total and len(nodes) <= _MOST_NODES
        if (worthwhile or not chosen) and (rate := gain / (len(nodes) - len(chosen))) > best[0]:
            best = rate, name
    return best[1]


def for_half(
    a: ModelRun, judge: Judge, batch: ScoredBatch, nodes: list[str], dtype: np.dtype[Any]
) -> Advice:
    """The advice to keep `nodes` wide, with the score of A when it is converted so."""
    source, blocked = a.tapped.source, set(nodes)
    model = source.standard.clone()
    wide = {name_of(node) for node in all_nodes(model.graph) if origin_of(node) in blocked}
    to_half(model, ir.DataType.from_numpy(dtype), wide)
    runtime = replace(a.tapped.model.runtime.on_cpu(), engine="onnxruntime", rounds_halves=True)
    try:
        tap = Model(source.with_graph(model), runtime).tap(judge.reads(0), outputs=False)
        values = tap({name: a.feeds[name] for name in tap.inputs}).values
    except GraphtapError:
        return Advice(nodes, None, dtype.name)
    other = {**batch.reference, **judge.renamed(0, values, batch.reference)}
    return Advice(nodes, judge.scorer.value_of(replace(batch, other=other)), dtype.name)
