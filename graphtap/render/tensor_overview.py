"""What `graphtap extract` shows in a terminal: outputs and alarms, and then a table that fits."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Sequence

from rich.cells import cell_len

from graphtap.analysis.statistics.tensors import Row, first_fault, gradient_trouble
from graphtap.render import tensor_table, words
from graphtap.render.tensor_folding import Fold
from graphtap.render.terminal import GAP, number, safe, shorten, table

_MOST_OUTPUTS = 4
_NAME, _COUNT, _ALARMS = "layer or tensor", "n", "alarms"
# Columns in the order in which they are left out, each until names have this much room.
_OPTIONAL = {
    "layer": 200,
    "tensor": 200,
    "dtype": 50,
    "grad mean": 40,
    "operator": 32,
    "zeros": 22,
    "mean": 22,
    "grad std": 22,
    "dead": 18,
    "std": 18,
    "shape": 12,
}
_LEFT = ("layer", "tensor", _NAME, "operator", "shape", "dtype")
_BLOCK_NUMBER = re.compile(r"[A-Za-z]*[._]?[0-9]+(\.[0-9]+)*(?=[./])")
_GRADIENT_ALARMS = {"non-finite": "NaN/inf grad"}


def wrapped(sentences: Sequence[str], width: int) -> list[str]:
    """Lines of at most `width` characters, except that a long name stays whole."""
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(safe(sentence))]


def output_lines(rows: Sequence[Row], outputs: Collection[str]) -> list[str]:
    """A sentence for each of the first few outputs among the rows."""
    found = [row for row in rows if row.tensor in outputs]
    lines = []
    for row in found[:_MOST_OUTPUTS]:
        line = f"Output {row.tensor}: {row.dtype} {words.shape(row.shape)}"
        if (s := row.value) is not None and s.min == s.max:
            line += f", equal to {number(s.min)}"
        elif s is not None:
            line += f", from {number(s.min)} to {number(s.max)}, mean {number(s.mean)}"
        lines.append(line)
    rest = len(found) - len(lines)
    return [*lines, f"... and {words.several(rest, 'more output')}"] if rest else lines


def alarms(row: Row) -> list[str]:
    """A word or two for each thing that is wrong with a tensor."""
    found = ["NaN"] if row.failed(["NaN"]) else []
    if row.failed(["infinity"]):
        found.append("-inf" if row.is_masked else "inf")
    found += ["dead"] if row.channels != 1 and row.failed(["dead"]) else []
    if trouble := gradient_trouble(row):
        found.append(_GRADIENT_ALARMS.get(trouble, trouble))
    return found


def alarm_origins(every: list[Row]) -> set[str]:
    """The tensors at which NaN, infinity and each kind of bad gradient start."""
    nan = next((row for row in every if row.failed(["NaN"])), None)
    backward = {trouble: row for row in every if (trouble := gradient_trouble(row))}
    return {row.tensor for row in (first_fault(every), nan, *backward.values()) if row}


def table_lines(folds: Sequence[Fold], width: int) -> tuple[list[str], list[str]]:
    """The table, and the columns for which there was no room."""
    columns = tensor_table.columns([fold.rows[-1] for fold in folds])
    # The gradient's trouble is among the alarms.
    columns.pop("", None)
    name, is_folded = "tensor", any(len(fold.rows) > 1 for fold in folds)
    if is_folded or any(fold.name != fold.rows[-1].tensor for fold in folds):
        name = _NAME
        del columns["layer"]
        columns = {name: [fold.name for fold in folds], **columns}
    if is_folded:
        del columns["tensor"]
        left = {title: cells for title, cells in columns.items() if title in _LEFT}
        columns = left | {_COUNT: [str(len(fold.rows)) for fold in folds]} | columns
    found = [dict.fromkeys(alarm for row in fold.rows for alarm in alarms(row)) for fold in folds]
    if any(found):
        columns[_ALARMS] = [", ".join(names) for names in found]
    widths = {k: max(cell_len(safe(cell)) for cell in (k, *v)) for k, v in columns.items()}

    def room() -> int:
        return width - sum(widths[title] + GAP for title in columns if title != name)

    left_out = []
    for title, wanted in _OPTIONAL.items():
        if title in columns and title != name and room() < min(wanted, widths[name]):
            left_out.append(title)
            del columns[title]
    columns[name] = [_short_name(safe(cell), max(room(), 8)) for cell in columns[name]]
    header = [shorten(title, max(room(), 8)) if title == name else title for title in columns]
    cells = list(zip(*columns.values(), strict=True))
    return table(header, cells, left=sum(title in _LEFT for title in columns)), left_out


def _short_name(name: str, width: int) -> str:
    """The last parts of a long name, after the number of its block if that comes before them."""
    if cell_len(name) <= width:
        return name
    block = _BLOCK_NUMBER.search(name)
    if block and cell_len(name[block.start() :]) >= width >= 2 * len(block[0]):
        return block[0] + _last_parts(name[block.end() :], width - len(block[0]))
    return _last_parts(name, width)


def _last_parts(name: str, width: int) -> str:
    """As many of a name's last parts as fit, or the end of the very last."""
    tails = (f"…{name[part.end() :]}" for part in re.finditer(r"[./](?=[^0-9])", name))
    return next((tail for tail in tails if cell_len(tail) <= width), shorten(name, width))


def legend(shown: int, total: int, width: int) -> list[str]:
    """The lines that explain a folded table."""
    text = (
        f"{total:,} tensors in {shown} rows. A row stands for `n` tensors, up to the one that it "
        "names (a layer's output). Its figures are of that one alone, and its alarms of all. "
        "--all shows every row, and -s PATTERN those that match."
    )
    return textwrap.wrap(text, width, break_on_hyphens=False)
