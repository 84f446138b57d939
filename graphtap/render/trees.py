"""Layers and weights as trees of lines."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphtap.analysis.tree import Module, folded, repeats, stem
from graphtap.render import words
from graphtap.render.terminal import safe


@dataclass(frozen=True)
class Line:
    name: str
    about: str = ""
    below: tuple[Line, ...] = ()


def text(line: Line) -> str:
    def rows(line: Line, depth: int) -> Iterator[str]:
        yield "  " * depth + safe(": ".join(filter(None, (line.name, line.about))))
        for inner in line.below:
            yield from rows(inner, depth + 1)

    return "\n".join(rows(line, 0))


def span(names: Sequence[str]) -> str:
    """`layer.0-5` for names that count up in one place, and else the first and the last."""
    start = os.path.commonprefix(list(names)).rstrip("0123456789")
    match = re.fullmatch("([0-9]{1,9})(.*)", names[0][len(start) :], re.DOTALL)
    if match:
        first, end = int(match[1]), match[2]
        if list(names) == [f"{start}{first + i}{end}" for i in range(len(names))]:
            return f"{start}{first}-{first + len(names) - 1}{end}"
    return f"{names[0]} … {names[-1]}"


def layers(module: Module) -> Line:
    below = []
    for run in folded(module.children):
        first = tuple(map(layers, run[0]))
        name = span([child.name for unit in run for child in unit])
        if len(run) == 1:
            below += first
        elif len(first) == 1:
            below.append(Line(name, f"{len(run)} × {first[0].about}", first[0].below))
        else:
            below.append(Line(name, f"{len(run)} × these {len(first)} layers", first))
    return Line(module.name, words.signature(module.type, module.settings), tuple(below))


def by_path(items: Mapping[str, str], depth: int = 0) -> tuple[Line, ...]:
    """Texts by dotted path, as a tree. Numbered branches that are alike are folded."""
    if depth > 64:
        return tuple(Line(path, about) for path, about in items.items())
    branches: dict[str, dict[str, str]] = {}
    own: dict[str, str] = {}
    for path, about in items.items():
        head, dot, rest = path.partition(".")
        branch = branches.setdefault(head, {})
        if dot:
            branch[rest] = about
        else:
            own[head] = about
    lines = [_joined(Line(h, own.get(h, ""), by_path(b, depth + 1))) for h, b in branches.items()]
    keys: list[Hashable] = [(stem(line.name), line.about, line.below) for line in lines]
    found = []
    for start, _, count in repeats(keys, lambda start, length, count: length == 1):
        line, name = lines[start], span([line.name for line in lines[start : start + count]])
        found.append(
            line if count == 1 else Line(name, f"{count} × {line.about}".strip(), line.below)
        )
    return tuple(found)


def _joined(line: Line) -> Line:
    """A level that has one branch needs no line of its own."""
    if line.about or len(line.below) != 1 or not line.below[0].below:
        return line
    (only,) = line.below
    return Line(f"{line.name}.{only.name}", only.about, only.below)
