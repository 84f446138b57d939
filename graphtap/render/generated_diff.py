"""Two decoders along the reference's tokens: as text, for a page, and as JSON."""

from __future__ import annotations

from typing import Any

from graphtap.analysis.diff.result import ComparedGeneration, ComparedToken
from graphtap.analysis.diff.verdict import format_share, format_token
from graphtap.render.tensor_table import value_json
from graphtap.render.terminal import safe, table
from graphtap.render.words import several

_MOST_TEXTS, _LONGEST_TEXT = 3, 200


def lines(found: ComparedGeneration | None, width: int | None, top: int) -> list[str]:
    """The figures, A's text, and the first `top` steps at which B would choose otherwise."""
    if found is None:
        return []
    shown, differences = list(map(safe, _summary(found))), found.differences
    if differences:
        header, rows = _header(found), [_cells(found, token) for token in differences[:top]]
        shown += table(header, rows, left=len(header) - 3, width=width)
    if differences[top:]:
        shown.append(f"and {len(differences) - top:,} more. --json lists every step.")
    return shown


def _summary(found: ComparedGeneration) -> list[str]:
    prompts = f" after {len(found.texts):,} prompts" if found.texts[1:] else ""
    figures = (
        f"Along A's {several(len(found.tokens), 'token')}{prompts}: top-1 agreement "
        f"{format_share(found.top1_agreement)}, KL divergence {found.kl_divergence:.3g}."
    )
    texts = (text for text in found.texts[:_MOST_TEXTS] if text is not None)
    cut = (text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…" for text in texts)
    return [figures, *(f"A writes {text!r}" for text in cut)]


def _header(found: ComparedGeneration) -> list[str]:
    first = ["prompt"] if found.texts[1:] else []
    return [*first, "step", "A chooses", "B chooses", "A's token in A", "in B", "KL divergence"]


def _cells(found: ComparedGeneration, token: ComparedToken) -> list[str]:
    numbers = token.probability_a, token.probability_b, token.kl_divergence
    return [
        *([str(token.prompt)] if found.texts[1:] else []),
        str(token.step),
        format_token(token.token_a, token.text_a),
        format_token(token.token_b, token.text_b),
        *(f"{number:.3g}" for number in numbers),
    ]


def context(found: ComparedGeneration) -> dict[str, Any]:
    rows = [(token.token_a != token.token_b, _cells(found, token)) for token in found.tokens]
    return {"summary": _summary(found), "header": _header(found), "rows": rows}


def record(found: ComparedGeneration) -> dict[str, Any]:
    def plain(token: ComparedToken) -> dict[str, Any]:
        return vars(token) | {"kl_divergence": value_json(token.kl_divergence)}

    return {
        "top1_agreement": found.top1_agreement,
        "kl_divergence": value_json(found.kl_divergence),
        "first_difference": found.first_difference and plain(found.first_difference),
        "texts": found.texts,
        "tokens": list(map(plain, found.tokens)),
    }
