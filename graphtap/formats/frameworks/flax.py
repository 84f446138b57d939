"""Flax modules: NNX's, which hold their weights, and Linen's, which are given theirs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util

from graphtap.errors import InputError
from graphtap.formats.frameworks.adapter import Adapter, ModelArguments, settings_of
from graphtap.formats.frameworks.exporters import Exporter, exporter_for
from graphtap.formats.frameworks.interception import intercepting
from graphtap.formats.frameworks.jax_runs import jax_outputs, jax_reachability
from graphtap.formats.frameworks.trace import LayerInfo, Trace
from graphtap.graph.facts import Array
from graphtap.graph.names import Namer

# Flax has no training mode: by convention, a module takes one of these.
_INFERENCE = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}
_PATH = "_graphtap_path"


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def _info(path: Sequence[Any], module: Any) -> LayerInfo:
    return LayerInfo(_dotted(path), type(module).__name__, settings_of(module))


class _Flax(Adapter):
    framework = "Flax"

    def is_tensor(self, item: Any) -> bool:
        # Keys for random numbers are arrays too, but hold no numbers.
        return isinstance(item, jax.Array) and not jnp.issubdtype(item.dtype, jax.dtypes.prng_key)

    def tensor(self, array: Array) -> Any:
        return jnp.array(array)

    def mode_arguments(self, given: Iterable[str]) -> dict[str, Any]:
        taken = self.signature().parameters.keys() - set(given)
        return {name: flag != self.training for name, flag in _INFERENCE.items() if name in taken}

    def outputs(self, given: ModelArguments) -> Mapping[str, Any]:
        return jax_outputs(self, given)

    def exporter(self) -> Exporter:
        return exporter_for("jax", "flax")


class Nnx(_Flax):
    def _state(self, model: Any, weights: bool) -> dict[str, Any]:
        return {
            _dotted(path): item
            for path, item in nnx.iter_graph(model)
            if isinstance(item, nnx.Variable)
            and not isinstance(item, nnx.RngState)
            and isinstance(item, nnx.Param | nnx.BatchStat) == weights
            and hasattr(item.get_value(), "dtype")
        }

    def parameters(self) -> dict[str, Any]:
        return {p: jnp.asarray(v.get_value()) for p, v in self._state(self.model, True).items()}

    def buffers(self) -> dict[str, Any]:
        return {p: jnp.asarray(v.get_value()) for p, v in self._state(self.model, False).items()}

    def training_layers(self) -> list[str]:
        def trains(module: Any) -> bool:
            flags = [vars(module).get(name) for name in ("deterministic", "use_running_average")]
            rates = [vars(module).get(name) for name in ("rate", "dropout_rate")]
            return False in flags and 0 not in rates

        return [_dotted(path) for path, module in nnx.iter_modules(self.model) if trains(module)]

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        model = nnx.clone(self.model)
        if not self.training:
            model.eval()
        variables = {**self._state(model, True), **self._state(model, False)}
        for path, tensor in state.items():
            variables[path].set_value(tensor)
        modules = [(m, _info(path, m)) for path, m in nnx.iter_modules(model) if path]
        for module, info in modules:
            # NNX's transformations call copies of the modules, which keep their attributes.
            setattr(module, _PATH, info.path)
        with jax_reachability(trace), intercepting(modules, trace, lambda m: vars(m).get(_PATH)):
            return model(*args, **kwargs)


class Linen(_Flax):
    def __init__(self, model: Any, weights: Any) -> None:
        if weights is None and model.scope is not None:
            model, weights = model.unbind()
        super().__init__(model)
        if not isinstance(weights, Mapping):
            raise InputError(
                f"{self.name} is a Linen module, which holds no weights. Pass what `init` gave, "
                "as `weights=variables`."
            )
        collections = weights.keys() & {"params", "batch_stats"} or not weights
        variables = linen.meta.unbox(weights if collections else {"params": weights})
        flat, unique = traverse_util.flatten_dict(variables), Namer()
        self._keys = {unique(_dotted(key[1:])): key for key in flat}
        self._values = {path: jnp.asarray(flat[key]) for path, key in self._keys.items()}

    def parameters(self) -> dict[str, Any]:
        counted = ("params", "batch_stats")
        return {path: v for path, v in self._values.items() if self._keys[path][0] in counted}

    def buffers(self) -> dict[str, Any]:
        weights = self.parameters()
        return {path: value for path, value in self._values.items() if path not in weights}

    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        inside: list[Any] = [()]

        def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            module = context.module
            called = context.method_name == "__call__" and module.scope is not None
            # A subclass's call of its base's `__call__` is no second call.
            if not called or module.path in inside:
                return method(*args, **kwargs)
            inside.append(module.path)
            try:
                return trace.call(_info(module.path, module), method, args, kwargs)
            finally:
                inside.pop()

        values = {self._keys[path]: value for path, value in {**self._values, **state}.items()}
        with jax_reachability(trace), linen.intercept_methods(intercept):
            variables = traverse_util.unflatten_dict(values)
            if not self.training or "mutable" in kwargs:
                return self.model.apply(variables, *args, **kwargs)
            # Linen refuses to train without a key for dropout, and a place for new statistics.
            kwargs = {"rngs": jax.random.key(0), "mutable": True, **kwargs}
            return self.model.apply(variables, *args, **kwargs)[0]
