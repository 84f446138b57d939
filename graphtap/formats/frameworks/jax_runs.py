"""Running a model on JAX, for both Flax and Keras."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from graphtap.formats.frameworks.adapter import Adapter, ModelArguments
from graphtap.formats.frameworks.trace import Trace


@contextlib.contextmanager
def jax_reachability(trace: Trace) -> Iterator[None]:
    """A context in which `trace` skips the layers inside JAX's transformations.

    No tensor can leave a transformation. For a recording, `jit` is turned off.
    """
    import jax
    from jax.extend.core import get_opaque_trace_state

    outermost = get_opaque_trace_state()
    trace.reachable = lambda: get_opaque_trace_state() == outermost
    with jax.disable_jit() if trace.eager else contextlib.nullcontext():
        yield


def jax_outputs(adapter: Adapter, given: ModelArguments) -> Mapping[str, Any]:
    """The model's outputs, under `jit` if it allows that, which is several times faster."""
    import jax

    def run(state: Mapping[str, Any]) -> Mapping[str, Any]:
        # JAX would sort a plain dict.
        return OrderedDict(adapter.call(given, Trace(adapter.is_tensor), state))

    with contextlib.suppress(Exception), adapter.unchanged():
        outputs: Mapping[str, Any] = jax.jit(run)({**adapter.parameters(), **adapter.buffers()})
        return outputs
    return run({})
