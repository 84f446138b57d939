"""Stands in for a model's `train_function`, `test_function` or `predict_function`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from graphtap.errors import ModelError
from graphtap.formats.frameworks.internals import internal
from graphtap.runs.keras_fit.capture import StepCapture, overriding
from graphtap.runs.keras_fit.losses import SampleLosses

# Before Keras stacked the batches of an execution on JAX, it had no such class.
_UNSTACKED = getattr(
    internal("keras.src.trainers.data_adapters.data_adapter_utils"), "PartialBatchList", None
)


class KerasStep(NamedTuple):
    """One batch as Keras read it, and what a `StepCapture` took from its step."""

    data: Any
    captured: Mapping[str, Any]


def check_supported(model: Any) -> None:
    backend = keras.config.backend()
    if backend not in ("jax", "tensorflow", "torch"):
        raise ModelError(f"the callback needs Keras on JAX, TensorFlow or PyTorch, not {backend}.")
    if backend == "jax" and keras.config.is_nnx_enabled():
        raise ModelError("the callback cannot reach the steps of Keras in its NNX mode.")
    if backend == "tensorflow":
        scattered = model.distribute_strategy.num_replicas_in_sync > 1
    elif backend == "jax":
        import jax

        scattered = jax.process_count() > 1 and keras.distribution.distribution() is not None
    else:
        scattered = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
    if scattered:
        raise ModelError(
            "under this distribution strategy no one place holds a whole batch, so the callback "
            "cannot be given one. Use it in `evaluate` or `predict` outside the strategy."
        )


def capturing_function(
    model: Any, kind: str, original: Any, layers: Mapping[str, Any]
) -> CapturingFunction:
    """The stand-in for `original`. It is compiled once, and is dropped when that is."""
    made = vars(getattr(original, "__func__", original)).setdefault("_graphtap", {})
    key = id(model), kind, tuple(layers)
    if key not in made:
        made[key] = CapturingFunction(model, kind, layers)
    found: CapturingFunction = made[key]
    return found


class CapturingFunction:
    """Runs the steps of one execution. It gives what Keras expects, and each `KerasStep`."""

    def __init__(self, model: Any, kind: str, layers: Mapping[str, Any]) -> None:
        self._model, self._kind, self._backend = model, kind, keras.config.backend()
        self.capture = StepCapture(model, kind, layers)
        unset = {f"{kind}_function": None, "steps_per_execution": 1}
        with self.capture.installed(), overriding(model, **unset):
            getattr(model, f"make_{kind}_function")()
            self._single = getattr(model, f"{kind}_function")

    def __call__(self, *arguments: Any) -> tuple[Any, list[KerasStep]]:
        with self.capture.installed():
            if self._backend == "jax":
                return self._on_jax(*arguments)
            results, steps = [], []
            for data in self._batches(*arguments):
                result, captured = self._single([data])
                results.append(result)
                steps.append(KerasStep(data, captured))
            return self._joined(results), steps

    @functools.cached_property
    def losses(self) -> SampleLosses:
        """It is kept here since it is compiled too, and holds for as long as the steps do."""
        return SampleLosses(self._model)

    def _batches(self, given: Any) -> Iterator[Any]:
        """The batches of one execution. An exhausted iterator ends Keras's epoch."""
        if isinstance(given, list):
            return iter(given)
        rest = itertools.islice(given, self._model.steps_per_execution - 1)
        return itertools.chain([next(given)], rest)

    def _joined(self, results: list[Any]) -> Any:
        if self._kind != "predict" or len(results) == 1:
            return results[-1]
        return keras.tree.map_structure(lambda *parts: keras.ops.concatenate(parts), *results)

    def _on_jax(self, state: Any, iterator: Any) -> tuple[Any, list[KerasStep]]:
        import jax

        model, results, steps = self._model, [], []
        if model.steps_per_execution == 1 or _UNSTACKED is None:
            batches = list(self._batches(iterator))
        elif isinstance(stacked := next(iterator), _UNSTACKED):
            batches = stacked
        elif model.jit_compile and not model.run_eagerly:
            state, found = self._scan(state, stacked)
            found = _unstacked(jax.device_get((stacked, found)))
            steps = [KerasStep(data, captured) for data, (_, captured) in found]
            return (self._joined([result for _, (result, _) in found]), state), steps
        else:
            batches = _unstacked(stacked)
        for data in batches:
            (result, captured), state = self._single(state, iter([data]))
            results.append(result)
            steps.append(KerasStep(data, captured))
        return (self._joined(results), state), steps

    @functools.cached_property
    def _scan(self) -> Any:
        """All steps of an execution in one program, as in Keras, but with every step's result."""
        import jax

        def step(state: Any, data: Any) -> Any:
            return self._single(state, iter([data]))[::-1]

        return jax.jit(functools.partial(jax.lax.scan, step), donate_argnums=0)


def _unstacked(stacked: Any) -> list[Any]:
    import jax

    leaves, structure = jax.tree.flatten(stacked)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]
