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


def items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return list(container.items())
    if isinstance(container, tuple | list):
        return list(enumerate(container))
    if (
        dataclasses.is_dataclass(container)
        and not isinstance(container, type)
        and not callable(container)
    ):
        return [(f.name, getattr(container, f.name, None)) for f in dataclasses.fields(container)]
    return []


def named(
    container: Any, is_tensor: IsTensor, name: str, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Each tensor with a name: its key or field, or else `name` and its position."""
    if is_tensor(container):
        yield name, container
    elif depth < _DEEPEST:
        fields = getattr(container, "_fields", None)
        for key, item in items(container):
            label = fields[key] if fields else key
            inner = label if isinstance(label, str) else f"{name}_{label}"
            yield from named(item, is_tensor, inner, depth + 1)


def leaves(container: Any, is_tensor: IsTensor) -> list[Any]:
    return [tensor for _, tensor in named(container, is_tensor, "")]


def replaced(
    container: Any,
    is_tensor: IsTensor,
    change: Callable[[Any], Any],
    swaps: list[Swap] | None = None,
    depth: int = 0,
) -> Any:
    """`container` with each tensor changed.

    Given `swaps`, lists and dicts are changed in place until `undo`, since a layer may add to one
    for its caller to read.
    """
    if is_tensor(container):
        return change(container)
    old = dict(items(container) if depth < _DEEPEST else ())
    new = {key: replaced(item, is_tensor, change, swaps, depth + 1) for key, item in old.items()}
    changed = [key for key in old if new[key] is not old[key]]
    if not changed:
        return container
    if isinstance(container, list | MutableMapping) and swaps is not None:
        for key in changed:
            container[key] = new[key]
            swaps.append((container, key, old[key], new[key]))
        return container
    if isinstance(container, dict):
        # A subclass keeps its type: callers read transformers' outputs by attribute.
        container = copy.copy(container)
        for key in changed:
            container[key] = new[key]
        return container
    if isinstance(container, Mapping):
        return new if isinstance(container, MutableMapping) else type(container)(new)  # type: ignore[call-arg]
    if isinstance(container, tuple | list):
        return getattr(type(container), "_make", type(container))(new.values())
    container = copy.copy(container)
    for key in changed:
        object.__setattr__(container, key, new[key])
    return container


def undo(swaps: list[Swap]) -> None:
    for container, key, old, new in reversed(swaps):
        if dict(items(container)).get(key) is new:
            container[key] = old
