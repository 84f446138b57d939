"""Reads the `map` option, with which a user prescribes pairs by name."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphtap.analysis.diff.activations.base import Activations
from graphtap.errors import InputError, NotFoundError, nearest

NameMap = Mapping[str, str | None]
_FORM = 'A map holds a name of B for each name of A, as in {"conv1": "stem.conv"}.'


def read(given: Any) -> NameMap:
    """The map from a dict, or from a file that holds JSON or two names on each line."""
    if isinstance(given, str | os.PathLike):
        given = _from_file(Path(given))
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(key, str) and isinstance(value, str | None) for key, value in given.items()
    ):
        raise InputError(f"{given!r:.60} is not a map. {_FORM}")
    return given


def _from_file(path: Path) -> Any:
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return json.loads(text)
    except (OSError, ValueError, RecursionError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise InputError(f"cannot read the map {path}: {reason}. {_FORM}") from cause
    found = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            names = line.split(next((mark for mark in "\t," if mark in line), None))
            if len(names) != 2:
                raise InputError(f"line {number} of the map {path} is not two names. {_FORM}")
            found[names[0].strip()] = names[1].strip()
    return found


def resolve(names: NameMap, a: Activations, b: Activations) -> list[tuple[str, str]]:
    """The prescribed pairs of tensors, A's first. A name mapped to None is added to `ignored`."""
    found: list[tuple[str, str]] = []
    for key, value in names.items():
        if value is None:
            sides = [side for side in (a, b) if side.named(key)][:1] or [a]
            sides[0].ignored.update(map(sides[0].group.__getitem__, _tensors(sides[0], key, "A")))
        else:
            found += _paired(a, b, key, value)
    return found


def _paired(a: Activations, b: Activations, key: str, value: str) -> Iterator[tuple[str, str]]:
    in_a, in_b = _tensors(a, key, "A"), _tensors(b, value, "B")
    if len(in_a) != len(in_b):
        raise InputError(
            f"the map pairs {key!r}, which stands for {len(in_a)} tensors, with {value!r}, which "
            f"stands for {len(in_b)}. Name single tensors."
        )
    return zip(in_a, in_b, strict=True)


def _tensors(side: Activations, name: str, letter: str) -> list[str]:
    if found := side.named(name):
        return found
    known = [*side.values, *(producer.layer for producer in side.producers.values())]
    raise NotFoundError(
        f"the map names {name!r}, and {letter} ({side.name}) has no such floating-point tensor, "
        f"node or layer. {nearest(name, known)} {_FORM}"
    )
