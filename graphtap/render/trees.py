"""Layers and weights as trees of lines."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphtap.analysis.structure.tree import Module, folded, repeats, stem
from graphtap.render import words
from graphtap.render.terminal import safe

# Folding hides names. Unless they are a list's numbers, it must save this many lines.
_LEAST_SAVED = 6


@dataclass(frozen=True)
class Line:
    name: str
    about: str = ""
    below: tuple[Line, ...] = ()

    @property
    def height(self) -> int:
        return 1 + sum(line.height for line in self.below)


def text(line: Line) -> str:
    def rows(line: Line, depth: int) -> Iterator[str]:
        yield "  " * depth + safe(": ".join(filter(None, (line.name, line.about))))
        for inner in line.below:
            yield from rows(inner, depth + 1)

    return "\n".join(rows(line, 0))


def span(names: Sequence[str]) -> str:
    """`layer.0-5` for names that count up in one place, and else the first and the last."""
    alike = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    start = "".join(letters[0] for letters in alike).rstrip("0123456789")
    match = re.fullmatch("([0-9]{1,9})(.*)", names[0][len(start) :], re.DOTALL)
    if match:
        first, end = int(match[1]), match[2]
        if list(names) == [f"{start}{first + i}{end}" for i in range(len(names))]:
            return f"{start}{first}-{first + len(names) - 1}{end}"
    return f"{names[0]} … {names[-1]}"


def layers(module: Module) -> Line:
    below: list[Line] = []
    for run in folded(module.parts):
        first = tuple(map(layers, run[0]))
        name = span([child.name for unit in run for child in unit])
        if not _worth_folding(first, len(run)):
            below += [*first, *(layers(child) for unit in run[1:] for child in unit)]
        elif len(first) == 1:
            below.append(Line(name, f"{len(run)} × {first[0].about}", first[0].below))
        else:
            below.append(Line(name, f"{len(run)} × these {len(first)} layers", first))
    return Line(module.name, words.signature(module.type, module.settings), tuple(below))


def _worth_folding(unit: Sequence[Line], count: int) -> bool:
    listed = len(unit) == 1 and unit[0].name.rpartition(".")[2].isdecimal()
    return count > 1 and (listed or (count - 1) * sum(x.height for x in unit) >= _LEAST_SAVED)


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
        run = lines[start : start + count]
        if _worth_folding(run[:1], count):
            about = f"{count} × {run[0].about}".strip()
            run = [Line(span([line.name for line in run]), about, run[0].below)]
        found += run
    return tuple(found)


def _joined(line: Line) -> Line:
    """A line merged with its only child, since such a level needs no line of its own."""
    if line.about or len(line.below) != 1 or not line.below[0].below:
        return line
    (only,) = line.below
    return Line(f"{line.name}.{only.name}", only.about, only.below)
