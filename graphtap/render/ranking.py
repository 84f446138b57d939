"""A ranking of layers: as lines for a terminal, as JSON, and as a page."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from graphtap.analysis.tuning.results import Candidate, Ranking
from graphtap.errors import listing
from graphtap.render import html, terminal, words
from graphtap.render.chart import chart
from graphtap.render.prose import without_folders

MOST_ROWS = 14
_TITLES = {
    "logme": "LogME",
    "zlogme": "z-LogME",
    "hscore": "H-score",
    "probe": "probe",
    "trials": "skill",
    "rgn": "relative gradient norm",
    "snr": "gradient SNR",
    "fisher": "Fisher",
}


def measure(value: float | None, metric: str) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.3f}"


def _expected(item: Candidate, metric: str) -> str:
    return f"{measure(item.expected, metric)} ± {measure(item.error, metric)}"


def answer(ranking: Ranking) -> list[str]:
    best, cheapest, metric = ranking[0], ranking.cheapest, ranking.metric
    if best.score is None:
        return ["Undecided: the time budget ran out before any block was tried."]
    if best.expected is None:
        return [f"{best.layer} has the highest {_TITLES[ranking.by]}, which is only a hint."]
    if ranking.purpose == "features":
        said = [f"Best features: {best.layer}, with a probe {metric} of {_expected(best, metric)}."]
        if cheapest is not best and cheapest.compute is not None:
            said.append(
                f"Cheapest that is as good: {cheapest.layer}, at {cheapest.compute:.0%} of the "
                "model's compute."
            )
        return said if said[1:] or len(ranking) < 2 else [*said, "No cheaper layer is as good."]
    expected = f"a held-out {metric} of {_expected(best, metric)}"
    ties = [item.layer for item in ranking[1:] if item.tied]
    if ranking.decided:
        said = [f"Fine-tune {best.layer}: expect {expected}."]
    else:
        untried = any(item.score is None for item in ranking)
        why = (
            "not every block was tried" if untried else "the trials cannot tell which block is best"
        )
        said = [f"Undecided: {why}.", f"{best.layer} leads, with {expected}."]
    if ties:
        said.append(f"It ties with {listing(ties, 4)}: these samples cannot tell them apart.")
    return said


def _verdict(item: Candidate, ranking: Ranking) -> str:
    if item is ranking[0]:
        return "best" if ranking.decided or ranking.purpose == "features" else "leads"
    return "tie" if item.tied else ""


def cells(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without the columns that do not apply."""
    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("layer", "layer", lambda item: item.layer),
        (_TITLES[ranking.by], "score", lambda item: f"{item.score:#.4g}"),
        (ranking.metric, "expected", lambda item: _expected(item, ranking.metric)),
        ("width", "width", lambda item: f"{item.width:,}"),
        ("compute", "compute", lambda item: f"{item.compute:.0%}"),
        ("weights", "parameters", lambda item: words.count(item.parameters)),
        ("steps", "steps", lambda item: str(item.steps)),
        ("lr", "lr", lambda item: f"{item.lr:g}"),
        ("", "tied", lambda item: _verdict(item, ranking)),
    ]
    columns = [c for c in columns if any(getattr(item, c[1]) is not None for item in ranking)]
    rows = [
        ["" if getattr(item, field) is None else text(item) for _, field, text in columns]
        for item in ranking
    ]
    return [title for title, *_ in columns], rows


def lines(ranking: Ranking, width: int | None = None, most: int | None = None) -> list[str]:
    header, rows = cells(ranking)
    shown = [
        row
        for index, (row, item) in enumerate(zip(rows, ranking, strict=True))
        if most is None or index < most or item is ranking.cheapest
    ]
    table = terminal.table(header, shown, left=1, flexible=[0], width=width)
    rest = [f"{len(rows) - len(shown)} more. `--all` shows them."] if len(shown) < len(rows) else []
    return [*map(terminal.safe, answer(ranking)), "", *table, *rest]


def fragment(ranking: Ranking) -> str:
    """The table for a notebook."""
    header, rows = cells(ranking)
    footer = [*answer(ranking), *ranking.notes]
    return html.render("notebook_table.html", header=header, rows=rows, footer=footer)


def record(ranking: Ranking, command: str) -> dict[str, Any]:
    return {**dataclasses.asdict(ranking), "cheapest": ranking.cheapest.layer, "next": command}


def page(ranking: Ranking, model: str, command: str) -> str:
    forward = sorted(ranking, key=lambda item: item.position)
    labels, first = [item.layer for item in forward], [forward.index(ranking[0])]
    plot = functools.partial(
        chart,
        labels,
        across="layers, in forward order",
        marked=first,
        mark="ranked first",
        width=600,
    )
    purpose = ranking.purpose.replace("finetune", "fine-tuning")
    charts, by, metric = {}, _TITLES[ranking.by], ranking.metric
    if ranking[0].score is not None:
        charts["Score"] = plot({by: [item.score for item in forward]}, title="Score", up=by)
    if ranking[0].expected is not None:
        title, errors = f"Held-out {metric}", {metric: [item.error for item in forward]}
        expected = {metric: [item.expected for item in forward]}
        charts[title] = plot(expected, title=title, up=metric, errors=errors)
    header, rows = cells(ranking)
    # The command runs from where the ranking was made, which need not be named.
    here = re.escape(os.path.join(os.getcwd(), ""))
    from_here = re.sub(f"(?<=[ '=]){here}(?=[^ '])", "", command)
    shown = without_folders(from_here)
    return html.render(
        "ranking.html",
        title=f"Layers of {without_folders(model)}, ranked for {purpose}",
        answer=answer(ranking),
        decided=ranking.decided or ranking.purpose == "features",
        command=shown,
        lacks_folders=shown != from_here,
        charts=charts,
        header=header,
        rows=rows,
        notes=[f"Ranked on {words.several(ranking.samples, 'sample')}.", *ranking.notes],
    )
