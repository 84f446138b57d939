"""A comparison as one screen of text, and as JSON."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from graphtap.analysis.diff import Culprit, Diff, Pair, Score
from graphtap.analysis.diff.verdict import format_error, format_share, format_value
from graphtap.errors import listing
from graphtap.render import generated_diff
from graphtap.render.terminal import safe, table
from graphtap.render.words import several

TOP = 5
_MOST_NAMES, _LITTLE_GAIN = 8, 0.8
_WHOLE_WORDS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
_ROWS, _COLUMNS = 6, 64
_TOTAL, _LOCAL, _CULPRIT = "·", "o", "X"


def lines(found: Diff, width: int | None = None, top: int = TOP) -> list[str]:
    """The verdict, then the worst culprits, the plot and what was paired."""
    notes = [note for note in found.notes if note not in found.verdict]
    sections = [
        [safe(found.verdict), safe(f"A: {found.a}   B: {found.b}")],
        generated_diff.lines(found.generation, width, top),
        [safe(line) for line in _scores(found)],
        _culprits(found.culprits, width, top),
        _advice(found),
        _plot(found, min(_COLUMNS, max((width or 80) - 8, 20))),
        [safe(line) for line in (*_pairing(found), *_first_notes(notes))],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def _first_notes(notes: Sequence[str]) -> list[str]:
    return (
        [*notes[:4], f"--json has {several(len(notes) - 4, 'more note')}."]
        if notes[5:]
        else [*notes]
    )


def error_text(error: float | None) -> str:
    return "" if error is None else format_error(error)


def effect_text(effect: float) -> str:
    return "<1%" if 0 < effect < 0.005 else f"{effect:.0%}"


def _culprits(culprits: Sequence[Culprit], width: int | None, top: int) -> list[str]:
    if not culprits:
        return []
    worst = culprits[:top]
    columns = {
        "culprit": [c.node for c in worst],
        "layer": [c.layer for c in worst],
        "op": [c.op for c in worst],
        "effect": [effect_text(c.effect) for c in worst],
        "local error": [error_text(c.local_error) for c in worst],
        "total error": [error_text(c.total_error) for c in worst],
    }
    if all(c.layer in (c.node, "model") for c in worst):
        del columns["layer"]
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    left = list(columns).index("effect")
    flexible = range(1 + ("layer" in columns))
    rows = list(zip(*columns.values(), strict=True))
    header, *cells = table(list(columns), rows, left=left, flexible=flexible, width=width)
    found = [header]
    for row, culprit in zip(cells, worst, strict=True):
        found += [row, f"  {safe(culprit.cause)}"] if culprit.cause else [row]
    if rest := culprits[top:]:
        share = effect_text(sum(culprit.effect for culprit in rest))
        found.append(f"and {len(rest):,} more, with {share} of the effect. --top N shows more.")
    return found


def _advice(found: Diff) -> list[str]:
    if found.advice is None:
        return []
    if not is_worth_pasting(found):
        return [gain(found)]
    names = [safe(json.dumps(name, ensure_ascii=False)) for name in found.advice.nodes]
    if len(names) > _MOST_NAMES:
        # A block list works only as a whole, so it is never cut.
        items = textwrap.wrap(
            ", ".join(name.replace(" ", "\0") for name in names), 96, **_WHOLE_WORDS
        )
        return [
            gain(found),
            "nodes_to_exclude=[",
            *(f"  {x}".replace("\0", " ") for x in items),
            "]",
        ]
    return [gain(found), "nodes_to_exclude=[", *(f"  {name}," for name in names), "]"]


def is_worth_pasting(found: Diff) -> bool:
    """Whether the advised nodes lower the score at all, as far as the simulation shows."""
    if (advice := found.advice) is None or advice.expected is None or found.score is None:
        return advice is not None
    return advice.expected < (found.score if advice.as_written is None else advice.as_written)


def gain(found: Diff) -> str:
    """What to do with the advised nodes, and what that should give."""
    advice = found.advice
    assert advice is not None
    nodes = "this node" if len(advice.nodes) == 1 else f"these {len(advice.nodes):,} nodes"
    text = f"Leave {nodes} of A in float32 when converting to {advice.precision}"
    if advice.expected is None or found.score is None:
        return f"{text}:"
    start = found.score if advice.as_written is None else advice.as_written
    run = "a simulation" if advice.as_written is None else "a simulation of the graph as written"
    before, after = (format_value(x, found.metric) for x in (start, advice.expected))
    if advice.expected > _LITTLE_GAIN * start:
        nodes = nodes if is_worth_pasting(found) else "the worst few"
        return (
            f"No few nodes carry the error: in {run}, leaving {nodes} in float32 takes it "
            f"from {before} to {after}. `graphtap quantize` searches further."
        )
    return f"{text}. In {run}, that takes the score from {before} to {after}:"


def culprit_indices(found: Diff, top: int | None = None) -> set[int]:
    worst = {culprit.pair for culprit in found.culprits[:top]}
    return {index for index, pair in enumerate(found.pairs) if pair in worst}


def _plot(found: Diff, most: int) -> list[str]:
    """A text plot of error against depth, on a log scale.

    A column shows its pairs' largest errors.
    """
    pairs, marked = found.pairs, culprit_indices(found, TOP)
    if len(pairs) < 3:
        return []
    columns = min(most, 3 * len(pairs))
    series: dict[str, list[float | None]] = {
        _TOTAL: [pair.total_error for pair in pairs],
        _LOCAL: [pair.local_error for pair in pairs],
    }
    peaks: dict[tuple[str, int], float] = {}
    for symbol, errors in series.items():
        for index, error in enumerate(errors):
            if error is not None:
                key = symbol, index * columns // len(pairs)
                peaks[key] = max(error, peaks.get(key, 0))
    for index in marked:
        error = pairs[index].local_error or pairs[index].total_error
        peaks[_CULPRIT, index * columns // len(pairs)] = error
    exponents = [math.log10(error) for error in peaks.values() if 0 < error < math.inf]
    if not exponents:
        return []
    high, low = round(max(exponents)), max(round(min(exponents)), round(max(exponents)) - 10)
    step = max(math.ceil((high - low) / (_ROWS - 1)), 1)
    ticks = [f"1e{t}" if t else "1" for t in range(high, low - step, -step)]
    above = ["inf"] if math.inf in peaks.values() else []
    labels = above + ticks + (["0"] if 0 in peaks.values() else [])
    grid = {label: [" "] * columns for label in labels}
    for (symbol, column), error in peaks.items():
        label = "inf" if error else "0"
        if 0 < error < math.inf:
            label = ticks[min(max(round((high - math.log10(error)) / step), 0), len(ticks) - 1)]
        grid[label][column] = symbol
    keys = {_TOTAL: "total", _LOCAL: "local", _CULPRIT: "culprit"}
    legend = "  ".join(f"{symbol} {keys[symbol]}" for symbol in dict.fromkeys(m for m, _ in peaks))
    rows = [f"{label:>6} |{''.join(row)}".rstrip() for label, row in grid.items()]
    return [f"Error against depth:  {legend}", *rows, f"{'':6} +{'-' * columns}"]


def score_lines(scores: Sequence[Score], metric: str) -> Iterator[str]:
    """Each part's score if there are several, and the figures of those that hold classes."""
    if len(scores) > 1:
        values = (f"{x.name} {format_value(x.value, metric)}" for x in scores)
        yield f"Scores by {metric}: {listing(values, 5)}."
    for score in [score for score in scores if score.top1_agreement is not None][:3]:
        yield f"{score.name}: {class_figures(score)}."


def _scores(found: Diff) -> Iterator[str]:
    if found.generation is None or found.on:
        yield from score_lines(found.scores, found.metric)
    if errors := [pair.total_error for pair in found.outputs if pair.tensor in found.caches]:
        yield f"Not judged: {several(len(errors), 'cache')}, up to {format_error(max(errors))} off."


def class_figures(score: Score) -> str:
    if score.top1_agreement is None or score.kl_divergence is None:
        return ""
    agreement = format_share(score.top1_agreement)
    return f"top-1 agreement {agreement}, KL divergence {score.kl_divergence:.3g}"


def _pairing(found: Diff) -> Iterator[str]:
    yield f"{several(len(found.pairs), 'pair')} of tensors."
    for letter, names in (("A", found.unpaired_a), ("B", found.unpaired_b)):
        if names:
            yield f"Unpaired in {letter}: {listing(names, 2)}."


def record(found: Diff) -> dict[str, Any]:
    """The result as data for JSON, which has no infinity: an infinite error is the text `inf`."""

    def plain(error: Any) -> Any:
        return "inf" if error == math.inf else error

    def errors(item: Pair | Culprit) -> dict[str, Any]:
        return {"total_error": plain(item.total_error), "local_error": plain(item.local_error)}

    def culprit(item: Culprit) -> dict[str, Any]:
        fields = {key: value for key, value in vars(item).items() if key != "pair"}
        return fields | {"reference": item.pair.reference} | errors(item)

    return vars(found) | {
        "output_error": plain(found.output_error),
        "score": plain(found.score),
        "scores": [{key: plain(x) for key, x in vars(score).items()} for score in found.scores],
        "advice": found.advice and {key: plain(x) for key, x in vars(found.advice).items()},
        "generation": found.generation and generated_diff.record(found.generation),
        "culprits": list(map(culprit, found.culprits)),
        "pairs": [vars(pair) | errors(pair) for pair in found.pairs],
        "outputs": [vars(pair) | errors(pair) for pair in found.outputs],
    }
