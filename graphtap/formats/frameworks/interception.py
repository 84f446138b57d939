"""Reports the calls of layers to a trace, for frameworks that have no hooks."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from graphtap.formats.frameworks.trace import LayerInfo, Trace

# Two threads that patched one class at once could leave a patch behind.
_PATCHING = threading.RLock()


@contextlib.contextmanager
def intercepting(
    layers: Iterable[tuple[Any, LayerInfo]], trace: Trace, key: Callable[[Any], Hashable] = id
) -> Iterator[None]:
    """A context in which the calls of `layers` go through `trace`.

    Python looks `__call__` up on the class, so the class's method is replaced for the duration.
    `key` tells which layer an object is.
    """
    layers = list(layers)
    infos = {key(layer): info for layer, info in reversed(layers)}
    inside: set[int] = set()

    def wrap(original: Any) -> Any:
        def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = original.__get__(layer, type(layer))
            # A subclass's call of its base's `__call__` is no second call.
            if key(layer) not in infos or id(layer) in inside or not trace.in_thread():
                return bound(*args, **kwargs)
            inside.add(id(layer))
            try:
                return trace.call(infos[key(layer)], bound, args, kwargs)
            finally:
                inside.discard(id(layer))

        return call

    owners = {
        next((base for base in type(layer).__mro__ if "__call__" in vars(base)), None)
        for layer, _ in layers
    }
    originals = {owner: vars(owner)["__call__"] for owner in owners if owner is not None}
    with _PATCHING:
        try:
            for owner, original in originals.items():
                owner.__call__ = functools.wraps(original)(wrap(original))  # type: ignore[method-assign]
            yield
        finally:
            for owner, original in originals.items():
                owner.__call__ = original  # type: ignore[method-assign]
