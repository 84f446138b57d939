"""What `graphtap extract` prints of a run in steps, as text and as JSON data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from graphtap.analysis.statistics.steps import StepRow
from graphtap.inputs.text import token_texts
from graphtap.render.tensor_table import value_json, value_text
from graphtap.render.terminal import safe_lines, table
from graphtap.runs.generation import Generation

_FIRST_ROWS, _LAST_ROWS = 40, 8


def generated(made: Generation) -> list[str]:
    """The new text, or its token ids. Several texts, or a blank one, are in quotes."""
    texts = [made.text] if isinstance(made.text, str) else made.text
    if texts is None:
        return [" ".join(map(str, row)) for row in made.rows]
    is_plain = len(texts) == 1 and texts[0].strip()
    return safe_lines(texts[0]).split("\n") if is_plain else list(map(repr, texts))


def lines(rows: Sequence[StepRow], tokenizer: Any) -> list[str]:
    # Attention grows with the text, so it may be small enough to show at one step alone.
    counts = Counter(name for row in rows for name in row.results)
    names = [name for name, count in counts.items() if 2 * count >= len(rows)]
    has_tokens, is_batch = rows[0].token is not None, any(row.sample for row in rows)
    if not has_tokens and not names:
        return []

    def cells(row: StepRow) -> list[str]:
        found = [str(row.sample), str(row.step)] if is_batch else [str(row.step)]
        if row.token is not None:
            text = repr(token_texts(tokenizer, [row.token])[0]) if tokenizer else ""
            found += [text, str(row.token), f"{row.probability:.3g}"]
        shown = (row.results.get(name) for name in names)
        return found + ["" if array is None else value_text(array.tolist()) for array in shown]

    header = ["sample", "step"] if is_batch else ["step"]
    left = len(header) + has_tokens
    header += [*(["token", "id", "probability"] if has_tokens else []), *names]
    ordered = sorted(rows, key=lambda row: row.sample)
    if len(ordered) <= _FIRST_ROWS + _LAST_ROWS:
        return [*([""] if has_tokens else []), *table(header, list(map(cells, ordered)), left=left)]
    gap = ["…", *[""] * (len(header) - 1)]
    body = [*map(cells, ordered[:_FIRST_ROWS]), gap, *map(cells, ordered[-_LAST_ROWS:])]
    return [
        *([""] if has_tokens else []),
        *table(header, body, left=left),
        "--json lists every step.",
    ]


def records(rows: Sequence[StepRow], tokenizer: Any) -> list[dict[str, Any]]:
    found = []
    for row in rows:
        record: dict[str, Any] = {"step": row.step, "sample": row.sample}
        if row.token is not None:
            text = token_texts(tokenizer, [row.token])[0] if tokenizer else None
            record |= {"token": row.token, "text": text, "probability": value_json(row.probability)}
        results = {name: value_json(array.tolist()) for name, array in row.results.items()}
        found.append(record | {"results": results})
    return found
