"""Makes a model's own step also return its predictions, and the outputs of some layers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from graphtap.formats.frameworks import containers
from graphtap.formats.frameworks.internals import internal_attribute
from graphtap.formats.frameworks.keras import get_mask, is_keras_tensor

# The key of the model itself among the layers.
WHOLE = ""


@contextlib.contextmanager
def overriding(owner: Any, **attributes: Any) -> Iterator[None]:
    """A context in which an object has these attributes, without Keras's tracking of them."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class StepCapture:
    """Wraps the step of one `kind`: "train", "test" or "predict".

    The step's logs or outputs become a pair: themselves, and lists of tensors, as a dict with
    `outputs`, their `masks`, and `layers` by path. `structure` has the containers of the outputs.
    """

    def __init__(self, model: Any, kind: str, layers: Mapping[str, Any]) -> None:
        self._model, self._kind, self._backend = model, kind, keras.config.backend()
        self._step = getattr(model, f"{kind}_step")
        self.structure: Any = None
        # The layers that ran in a loop or a transformation, which no tensor can leave.
        self.hidden: dict[str, None] = {}
        self._results: list[tuple[str, Any]] = []
        watched = {**layers, WHOLE: model} if kind != "predict" else layers
        self._overrides = [
            (layer, {name: self._watched(path, getattr(layer, name))})
            for path, layer in watched.items()
            for name in [_forward_method(layer)]
        ]
        self._overrides.append((model, {f"{kind}_step": self._capturing_step}))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A context in which the step is wrapped. Any call of it may trace it again."""
        with contextlib.ExitStack() as stack:
            for owner, attributes in self._overrides:
                stack.enter_context(overriding(owner, **attributes))
            yield

    def _watched(self, path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            # On PyTorch, a later layer's `x += y` would write to it.
            copies = self._backend == "torch" and path != WHOLE
            kept = containers.replaced(result, is_keras_tensor, _copy) if copies else result
            self._results.append((path, kept))
            return result

        return watched

    def _capturing_step(self, *arguments: Any) -> Any:
        self._results = []
        result = self._step(*arguments)
        returned, state = result if self._backend == "jax" else (result, None)
        results, self._results = self._results, []
        outer = next(x for x in keras.tree.flatten(arguments[-1]) if x is not None)
        reached = self._reached(results, outer)
        whole = [returned] if self._kind == "predict" else reached.pop(WHOLE, [])
        outputs = containers.leaves(whole, is_keras_tensor)
        self.structure = containers.replaced(whole, is_keras_tensor, lambda _: Ellipsis)
        masks = [get_mask(tensor) for tensor in outputs]
        captured = {
            "outputs": [self._outside(tensor, outer) for tensor in outputs],
            "masks": [None if mask is None else self._outside(mask, outer) for mask in masks],
            "layers": {
                path: [self._outside(x, outer) for x in containers.leaves(calls, is_keras_tensor)]
                for path, calls in reached.items()
            },
        }
        return ((returned, captured), state) if self._backend == "jax" else (returned, captured)

    def _reached(self, results: list[tuple[str, Any]], outer: Any) -> dict[str, list[Any]]:
        """The results of each layer's calls, as far as the step can return them."""
        found: dict[str, list[Any]] = {}
        for path, result in results:
            tensors = containers.leaves(result, is_keras_tensor)
            if tensors and all(self._outside(tensor, outer) is not None for tensor in tensors):
                found.setdefault(path, []).append(result)
            if WHOLE in found:
                # Later calls repeat layers for `remat`, or are a further pass of the user's step.
                break
        self.hidden |= dict.fromkeys(path for path, _ in results if path not in found)
        return found

    def _outside(self, tensor: Any, outer: Any) -> Any:
        """A tensor as the step itself can return it, or None. `outer` is one of its arguments."""
        if self._backend == "torch":
            return tensor.detach()
        if self._backend == "tensorflow":
            import tensorflow as tf

            graph = getattr(tensor, "graph", None)
            return tensor if graph in (None, tf.compat.v1.get_default_graph()) else None
        import jax

        # Under `grad`, a tracer pairs the step's own value with its tangent.
        while isinstance(tensor, jax.core.Tracer) and hasattr(tensor, "primal"):
            tensor = tensor.primal
        if not isinstance(tensor, jax.core.Tracer):
            return tensor
        own = internal_attribute("jax", tensor, "_trace")
        return tensor if own is getattr(outer, "_trace", None) else None


def _forward_method(layer: Any) -> str:
    """The outermost method that every call goes through, and that an instance can override."""
    if hasattr(layer, "_dispatch_call"):
        # Newer releases have it. It lies outside `remat`.
        return "_dispatch_call"
    return "quantized_call" if getattr(layer, "quantization_mode", None) else "call"


def _copy(tensor: Any) -> Any:
    return tensor.detach().clone()
