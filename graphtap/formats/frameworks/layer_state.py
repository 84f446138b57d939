"""Keeps a run or an export from changing the attributes of the user's layers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def restoring(layers: Iterable[Any]) -> Iterator[None]:
    """A context that restores the layers' attributes on exit.

    Layers count their calls and cache tensors, and an export would leave fake tensors there.
    """
    holders = [vars(layer) for layer in layers]
    holders += [item for held in holders for item in held.values() if type(item) in (dict, list)]
    saved: list[Any] = [(holder, holder.copy()) for holder in holders]
    try:
        yield
    finally:
        for holder, content in saved:
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(content)
