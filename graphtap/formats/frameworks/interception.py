"""Ways to run a model's own code, and leave no trace on it, that several frameworks share."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from graphtap.formats.frameworks.adapter import Adapter, Arguments
from graphtap.formats.frameworks.trace import LayerInfo, Trace

# Two threads that patched one class at once could leave a patch behind.
_PATCHING = threading.RLock()


@contextlib.contextmanager
def restoring(layers: Iterable[Any]) -> Iterator[None]:
    """Layers count their calls and cache tensors, and an export would leave them fake ones."""
    holders = [vars(layer) for layer in layers]
    holders += [item for held in holders for item in held.values() if type(item) in (dict, list)]
    saved: list[Any] = [(holder, holder.copy()) for holder in holders]
    try:
        yield
    finally:
        for holder, content in saved:
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(content)


@contextlib.contextmanager
def intercepting(
    layers: Iterable[tuple[Any, LayerInfo]], trace: Trace, key: Callable[[Any], Hashable] = id
) -> Iterator[None]:
    """Sends the calls of some objects through `trace`, for frameworks that have no hooks.

    Python looks `__call__` up on the class, so that is what has to be replaced for a while.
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


@contextlib.contextmanager
def jax_reaching(trace: Trace) -> Iterator[None]:
    """No tensor can leave one of JAX's transformations. A recording does without `jit`."""
    import jax
    from jax.extend.core import get_opaque_trace_state

    outermost = get_opaque_trace_state()
    trace.reachable = lambda: get_opaque_trace_state() == outermost
    with jax.disable_jit() if trace.eager else contextlib.nullcontext():
        yield


def jax_outputs(adapter: Adapter, given: Arguments) -> Mapping[str, Any]:
    """Compiling the whole model is several times faster than compiling each operation."""
    import jax

    def run(state: Mapping[str, Any]) -> Mapping[str, Any]:
        # JAX would sort a plain dict.
        return OrderedDict(adapter.call(given, Trace(adapter.is_tensor), state))

    with contextlib.suppress(Exception), adapter.unchanged():
        outputs: Mapping[str, Any] = jax.jit(run)({**adapter.parameters(), **adapter.buffers()})
        return outputs
    return run({})
