"""Whether two sides match, and the sentence that says so."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from graphtap.analysis.diff import coverage, measure
from graphtap.analysis.diff.activations.base import Activations
from graphtap.analysis.diff.activations.model_run import ModelRun
from graphtap.analysis.diff.causes.weight_changes import percent
from graphtap.analysis.diff.result import ComparedGeneration, Diff, Score
from graphtap.analysis.diff.scoring import selections
from graphtap.analysis.diff.scoring.metrics import COSINE, ERROR, KL, TOP1
from graphtap.analysis.diff.scoring.scorer import OutputScorer
from graphtap.engines.onnxruntime.saturation import cpu_saturates
from graphtap.errors import listing
from graphtap.graph.facts import DataType

SIMULATED_HALVES = "Half precision was simulated on the CPU; a GPU that sums in it can be worse."
# How far rounding alone may move the outputs, in float32 and in half precision.
_SINGLE_LIMIT, _HALF_LIMIT = 1e-3, 0.05
# A metric other than the error is zero, up to the rounding of float32, below this.
_ZERO = 1e-9
# A cache that is this far off spoils the next step, however right this one is.
_BROKEN_CACHE = 0.5
# A default session differs much if its score is this factor from that of the graph as written.
_MUCH = 1.25


def decide(
    result: Diff,
    a: Activations,
    b: Activations,
    scorer: OutputScorer,
    deployed: OutputScorer | None,
    tolerance: float | None,
) -> None:
    """Set the result's `scores`, `match`, `verdict` and unpaired tensors.

    `deployed` has the scores of a default session, if a side is quantised.
    """
    coverage.set_unpaired(result, a, b)
    result.scores = scorer.scores
    if not result.scores:
        result.verdict = "Inconclusive: no tensor of one side pairs with one of the other."
        return
    where = ""
    if deployed is not None and _differ_much(scorer.value, deployed.value):
        result.notes.insert(0, _session_note(result, scorer.value, deployed.value))
        where = " in a default session"
    # A recording was made one way or the other, so it says nothing about a default session.
    if deployed is not None and deployed.value > scorer.value and a.has_graph and b.has_graph:
        result.scores = deployed.scores
    else:
        where = ""
    if where and result.advice is not None:
        result.advice = replace(result.advice, as_written=scorer.value)
    size, limit = _headline(result, scorer) + where, _rounding_limit(a, b)
    if not scorer.judged.is_chosen and (lost := coverage.lost_outputs(result, a, b)):
        result.verdict = f"Drift: B has nothing for A's output {listing(map(repr, lost), 3)}."
    elif tolerance is not None:
        _by_tolerance(result, size, tolerance)
    else:
        _by_steps(result, size, scorer, limit)
    if result.match:
        _doubt(result, scorer, limit if tolerance is None or scorer.metric != ERROR else tolerance)
    result.verdict += "".join(f" {text}" for text in _changed_predictions(result))
    if not result.match and (instead := selections.advice(scorer.judged, result.scores[0].name)):
        result.verdict += f" {instead}"
    if not result.match and where and _runs_on_saturating_cpu(b):
        result.verdict += (
            f" As written, it gives {format_value(scorer.value, result.metric)}. This CPU "
            "saturates in int8, so first try quantising with `reduce_range=True`."
        )
    coverage.qualify(result, a, b)


def format_error(error: float) -> str:
    """A relative error as text: a percentage, or scientific notation if it is extreme."""
    return percent(error) if 1e-3 <= error < 100 else f"{error:.1e}" if error else "0"


def format_value(value: float, metric: str) -> str:
    """A score by the metric of that name, as text."""
    return format_error(value) if metric in (ERROR, TOP1) else f"{value:.3g}"


def format_share(share: float) -> str:
    """A share of predictions as text, which says 100% only of all."""
    return f"{math.floor(1000 * share) / 10:g}%"


def _headline(result: Diff, scorer: OutputScorer) -> str:
    worst, metric = result.scores[0], result.metric
    is_all = not scorer.judged.is_chosen and (
        not worst.error or [tally.name for tally in scorer.tallies.values()] == [worst.name]
    )
    is_all = is_all and not result.caches and (not worst.error or len(result.outputs) < 2)
    what = "the outputs" if result.outputs else "the last tensors"
    what, differs = (what, "differ") if is_all else (worst.name, "differs")
    if worst.value == math.inf and worst.error == math.inf:
        return f"{what} {differs} in shape, or by NaN or infinity"
    value = format_value(worst.value, metric)
    if callable(scorer.metric):
        return f"{metric} is {value} on {what}"
    if metric == ERROR:
        equal = f"{what} {'are' if is_all else 'is'} equal"
        return f"{what} {differs} by {value}" if worst.value else equal
    share = value if worst.value else "none"
    return {
        COSINE: f"the cosine distance of {what} is {value}",
        KL: f"the KL divergence of {what} is {value}",
        TOP1: f"the top class of {what} changes in {share} of the predictions",
    }[metric]


def _by_tolerance(result: Diff, size: str, tolerance: float) -> None:
    result.match = result.scores[0].value <= tolerance
    word, side = ("Match", "within") if result.match else ("Drift", "beyond")
    size += f", {side} the tolerance of {format_value(tolerance, result.metric)}"
    result.verdict = f"{word}: {size}."
    caches = [pair for pair in result.outputs if pair.tensor in result.caches]
    broken = [x for x in caches if x.total_error > max(_BROKEN_CACHE, tolerance)]
    if result.match and broken:
        result.match, error = False, format_error(broken[0].total_error)
        result.verdict = (
            f"Drift: {size}, but the next step will be wrong: its cache {broken[0].tensor} differs "
            f"by {error}."
        )


def _by_steps(result: Diff, size: str, scorer: OutputScorer, limit: float) -> None:
    is_chosen = scorer.judged.is_chosen
    count = sum(bool(culprit.effect) or not is_chosen for culprit in result.culprits)
    error = max(tally.largest_error for tally in scorer.tallies.values())
    is_zero = scorer.metric != ERROR and result.scores[0].value <= _ZERO
    if count and not is_zero:
        result.verdict = f"Drift: {size}, with {count:,} culprit{'s' * (count != 1)}."
    elif error > limit and not is_zero:
        result.verdict = f"Drift: {size}, though no single step adds more than rounding can."
    elif count := len(result.culprits):
        steps = "1 step differs" if count == 1 else f"{count:,} steps differ"
        result.match, result.verdict = True, f"Match: {size}, though {steps} in other ways."
    else:
        result.match = True
        result.verdict = f"Match: {size}, and no step adds more than rounding."


def _doubt(result: Diff, scorer: OutputScorer, limit: float) -> None:
    """Withdraw a match that rests on no evidence, and say where the evidence is thin."""
    tallies = list(scorer.tallies.values())
    missing, thin = list[str](), list[str]()
    for tally in tallies:
        if tally.undefined:
            share = tally.undefined / (tally.undefined + tally.compared)
            text = f"{percent(share)} of {tally.name} is NaN or infinite on both sides"
            (missing if share > 0.5 else thin).append(text)
        elif not tally.compared:
            text = f"{tally.name} is empty on both sides"
            (thin if any(other.compared for other in tallies) else missing).append(text)
        elif tally.is_zero:
            thin.append(f"{tally.name} is all zeros on both sides")
        for part, error in tally.empty_parts() if tally.compared else ():
            if error is None:
                missing.append(f"{part.name} is NaN or infinite on both sides")
            elif error > limit and part.holds_probabilities:
                missing.append(f"these inputs give no score in {part.name} that is worth comparing")
            elif error > limit:
                thin.append(f"{part.name} is too near zero to be judged")
    if missing:
        result.match = False
        result.verdict = f"Inconclusive: {missing[0]}. Compare on other inputs."
    elif thin:
        result.verdict += f" But {listing(thin, 2)}."


def _parting(generation: ComparedGeneration) -> str:
    if (first := generation.first_difference) is None:
        return "B chooses every token that A does."
    where = f"step {first.step}" + (f" of prompt {first.prompt}" if generation.texts[1:] else "")
    a, b = format_token(first.token_a, first.text_a), format_token(first.token_b, first.text_b)
    return f"They part at {where}: A chooses {a}, and B {b}."


def format_token(number: int | None, text: str | None) -> str:
    return "none (NaN)" if number is None else f"token {number}" if text is None else repr(text)


def _changed_predictions(result: Diff) -> Iterator[str]:
    if result.generation is not None:
        yield _parting(result.generation)
        return
    classes = [score for score in result.scores if score.top1_agreement is not None]
    worst: Score | None = min(classes, key=lambda x: x.top1_agreement or 0, default=None)
    if worst is None or worst.top1_agreement is None or worst.error == math.inf:
        return
    if worst.next_token_agreement is not None and worst.next_token_agreement < 1:
        share = 1 - worst.next_token_agreement
        prompts = "" if share == 1 else f" for {percent(share)} of the prompts"
        yield f"The next token changes{prompts}."
    elif worst.top1_agreement < 1 and result.metric != TOP1:
        yield f"The top class changes in {percent(1 - worst.top1_agreement)} of the predictions."


def _runs_on_saturating_cpu(side: Activations) -> bool:
    on_cpu = isinstance(side, ModelRun) and side.tapped.model.runtime.place == "cpu"
    weights = side.tapped.graph.initializers.values() if isinstance(side, ModelRun) else ()
    return on_cpu and any(x.dtype == DataType.INT8 for x in weights) and cpu_saturates()


def _differ_much(written: float, deployed: float) -> bool:
    low, high = sorted((written, deployed))
    return high > _MUCH * low and high > _SINGLE_LIMIT


def _session_note(result: Diff, written: float, deployed: float) -> str:
    as_run, as_written = (format_value(x, result.metric) for x in (deployed, written))
    advice = (
        " Products of uint8 and int8 saturate on CPUs without VNNI, which `reduce_range` avoids."
        if deployed > written
        else ""
    )
    return (
        f"A default session fuses quantised nodes, and gives {as_run} where the graph as written "
        f"gives {as_written}. The culprits are those of the graph as written; `--fused` finds "
        f"those of the fused one.{advice}"
    )


def _rounding_limit(a: Activations, b: Activations) -> float:
    """The largest output error that rounding alone can explain."""
    types = {x.dtype for side in (a, b) for x in side.values.values() if measure.is_float(x)}
    coarse = any(measure.spacing(dtype) > measure.FLOAT32_EPS for dtype in types)
    return _HALF_LIMIT if coarse or a.uses_tf32 or b.uses_tf32 else _SINGLE_LIMIT
