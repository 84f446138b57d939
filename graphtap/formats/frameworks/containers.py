"""Tensors inside tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

IsTensor: TypeAlias = Callable[[Any], bool]
# A container, a key, what was there, and what was put there.
Swap: TypeAlias = tuple[Any, Any, Any, Any]
# Containers can hold themselves.
_DEEPEST = 6


def _items(nest: Any) -> list[tuple[Any, Any]]:
    if isinstance(nest, Mapping):
        return list(nest.items())
    if isinstance(nest, tuple | list):
        return list(enumerate(nest))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type) and not callable(nest):
        return [(f.name, getattr(nest, f.name, None)) for f in dataclasses.fields(nest)]
    return []


def named(nest: Any, is_tensor: IsTensor, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each tensor, called after its key or field, or else after `name` and its position."""
    if is_tensor(nest):
        yield name, nest
    elif depth < _DEEPEST:
        fields = getattr(nest, "_fields", None)
        for key, item in _items(nest):
            label = fields[key] if fields else key
            inner = label if isinstance(label, str) else f"{name}_{label}"
            yield from named(item, is_tensor, inner, depth + 1)


def leaves(nest: Any, is_tensor: IsTensor) -> list[Any]:
    return [tensor for _, tensor in named(nest, is_tensor, "")]


def replaced(
    nest: Any,
    is_tensor: IsTensor,
    change: Callable[[Any], Any],
    swaps: list[Swap] | None = None,
    depth: int = 0,
) -> Any:
    """`nest` with each tensor changed.

    Given `swaps`, lists and dicts are changed in place until `undo`, since a layer may add to one
    for its caller to read.
    """
    if is_tensor(nest):
        return change(nest)
    old = dict(_items(nest) if depth < _DEEPEST else ())
    new = {key: replaced(item, is_tensor, change, swaps, depth + 1) for key, item in old.items()}
    changed = [key for key in old if new[key] is not old[key]]
    if not changed:
        return nest
    if isinstance(nest, list | MutableMapping) and swaps is not None:
        for key in changed:
            nest[key] = new[key]
            swaps.append((nest, key, old[key], new[key]))
        return nest
    if isinstance(nest, Mapping):
        return new if isinstance(nest, MutableMapping) else type(nest)(new)  # type: ignore[call-arg]
    if isinstance(nest, tuple | list):
        return getattr(type(nest), "_make", type(nest))(new.values())
    nest = copy.copy(nest)
    for key in changed:
        object.__setattr__(nest, key, new[key])
    return nest


def undo(swaps: list[Swap]) -> None:
    for nest, key, old, new in reversed(swaps):
        if dict(_items(nest)).get(key) is new:
            nest[key] = old
