"""Shapes, counts and settings, written the same way in every table, tree and picture."""

from __future__ import annotations

from collections.abc import Sequence

from graphtap.analysis.structure.operations import Settings


def shape(sizes: Sequence[int | None] | None) -> str:
    if sizes is None:
        return "?"
    return "×".join("?" if size is None else str(size) for size in sizes) or "scalar"


def count(number: float) -> str:
    """A count with a unit, such as `25.5 M`."""
    for unit in ("", " k", " M", " G", " T"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:,.0f} P"


def at_least(text: str, number: int, exact: bool) -> str:
    """The `text` of a number that may be only a lower bound. A plain zero is left blank."""
    if exact:
        return text if number else ""
    return f"≥ {text}" if number else "?"


def several(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def settings(given: Settings) -> str:
    """A layer's settings as text, such as `3→64, kernel=7×7, stride=2`."""
    rest = {k: f"{v:g}" if isinstance(v, float) else str(v) for k, v in given.items()}
    first = [rest.pop(name) for name in ("type", "features") if name in rest]
    if "in" in rest and "out" in rest:
        first.append(f"{rest.pop('in')}→{rest.pop('out')}")
    return ", ".join([*first, *(f"{name}={value}" for name, value in rest.items())])


def signature(kind: str, given: Settings) -> str:
    return f"{kind}({settings(given)})" if given else kind
