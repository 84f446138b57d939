"""Takes the graph and the weights of a live Symbol, Module or Gluon block."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphtap.errors import InputError, ModelError
from graphtap.formats.mxnet.library import plain
from graphtap.formats.mxnet.params import plain_name
from graphtap.graph.facts import Array


@dataclass
class Snapshot:
    """A live model's graph, weights and bound shapes."""

    json: str
    weights: dict[str, Array] | None = None
    # The shapes that a Module was bound to.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def is_live(source: Any) -> bool:
    mx = sys.modules.get("mxnet")
    return mx is not None and isinstance(source, mx.sym.Symbol | mx.mod.BaseModule | mx.gluon.Block)


def to_array(given: Any) -> Array:
    """A NumPy array from an NDArray, dense or sparse, a Gluon parameter, or any array-like."""
    if hasattr(given, "list_data"):
        given = given.list_data()[0]
    return np.asarray(given.asnumpy() if hasattr(given, "asnumpy") else given)


def to_weights(given: Any) -> dict[str, Array]:
    """Weights by name, from a dict of arrays or the pair of dicts that `load_checkpoint` gives."""
    parts = given if isinstance(given, list | tuple) else [given]
    if not all(hasattr(part, "items") for part in parts):
        raise InputError(f"weights is a path or a dict of arrays, not {given!r:.80}.")
    return {plain_name(str(k)): to_array(v).copy() for part in parts for k, v in part.items()}


def snapshot(source: Any, example: Any) -> Snapshot:
    """Take the graph and the weights of a live model, without changing it."""
    mx = sys.modules["mxnet"]
    if isinstance(source, mx.sym.Symbol):
        return Snapshot(source.tojson())
    if isinstance(source, mx.mod.BaseModule):
        return _module(source)
    if not isinstance(source, mx.gluon.HybridBlock):
        raise ModelError(
            f"{type(source).__name__} is a Block that cannot be hybridized, so it has no graph. "
            "Make it a HybridBlock."
        )
    try:
        return _block(mx, source, example)
    except (mx.MXNetError, TypeError, AttributeError, AssertionError, NotImplementedError) as cause:
        raise ModelError(
            f"{type(source).__name__} cannot be traced to a symbol: {plain(cause)}"
        ) from cause


def _module(module: Any) -> Snapshot:
    if module.symbol is None:
        raise ModelError(f"this {type(module).__name__} has no single symbol.")
    found = Snapshot(module.symbol.tojson())
    if module.binded:
        found.shapes = {desc[0]: tuple(desc[1]) for desc in module.data_shapes}
    if module.params_initialized:
        # `get_params` refuses a Module that was loaded and not yet bound.
        unbound = module._arg_params, module._aux_params  # noqa: SLF001
        parts = module.get_params() if module.binded else unbound
        found.weights = to_weights(parts)
    return found


def _block(mx: Any, block: Any, example: Any) -> Snapshot:
    names = _input_names(mx, block, example)
    # Tracing numbers the unnamed nodes, which must not depend on what was traced before.
    with mx.name.NameManager():
        heads = _flattened(block(*map(mx.sym.var, names)))
    weights = {}
    for name, parameter in block.collect_params().items():
        try:
            weights[name] = to_array(parameter)
        except (mx.gluon.parameter.DeferredInitializationError, RuntimeError):
            continue
    if weights and len(weights) < len(block.collect_params().keys()):
        raise ModelError(
            f"some parameters of {type(block).__name__} have no value yet. Call it once on an "
            "input, or load its weights."
        )
    return Snapshot(mx.sym.Group(heads).tojson(), weights or None)


def _input_names(mx: Any, block: Any, example: Any) -> list[str]:
    """The inputs' names: the example's, or else those that `HybridBlock.export` would give."""
    if isinstance(block, mx.gluon.SymbolBlock):
        # A SymbolBlock has no public record of its inputs.
        return [variable.name for variable in block._cached_graph[0]]  # noqa: SLF001
    if isinstance(example, Mapping):
        return list(example)
    arguments = list(inspect.signature(block.hybrid_forward).parameters.values())[1:]
    required = [
        a
        for a in arguments
        if a.default is a.empty
        and a.kind is a.POSITIONAL_OR_KEYWORD
        # Gluon passes these itself, and lists them nowhere in public.
        and a.name not in block._reg_params  # noqa: SLF001
    ]
    count = len(example) if isinstance(example, tuple) else len(required)
    return [f"data{index}" for index in range(count)] if count > 1 else ["data"]


def _flattened(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [symbol for item in result for symbol in _flattened(item)]
    return [] if result is None else [result]
