"""What graphtap needs of a framework, in order to record or export one of its models."""

from __future__ import annotations

import abc
import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtap.errors import GraphtapError, InputError, ModelError, listing
from graphtap.formats.frameworks import containers, modes
from graphtap.formats.frameworks.error_messages import one_line
from graphtap.formats.frameworks.exporters import SEQUENCE, DynamicAxes, Exporter
from graphtap.formats.frameworks.trace import LayerInfo, Trace
from graphtap.graph.facts import Array
from graphtap.graph.names import Namer


@dataclass
class ModelArguments:
    """The arguments for a call of the model, and the names of the tensors among them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str]
    # The keyword arguments that were added to turn off a mode in which the model trains by default.
    overridden: Sequence[str] = ()


class Adapter(abc.ABC):
    """The interface through which graphtap runs one model of one framework."""

    framework: str
    # Whether some layer takes time on axis 0, as PyTorch's recurrent ones do by default.
    time_first = False
    # Whether `dynamic_axes` includes the batch, so that an export tries no other choice.
    declares_batch = False

    def __init__(self, model: Any) -> None:
        self.model, self.name = model, type(model).__name__
        self.type = self.name
        # Whether runs leave the model in its mode. A model that has none is then told to train.
        self.training = False

    @abc.abstractmethod
    def is_tensor(self, item: Any) -> bool: ...

    @abc.abstractmethod
    def tensor(self, array: Array) -> Any: ...

    def numpy(self, tensor: Any) -> Array:
        """A tensor as a NumPy array, which may share its memory."""
        return np.asarray(tensor)

    @abc.abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The weights, by the dotted paths that the framework shows."""

    def buffers(self) -> dict[str, Any]:
        """Named tensors that the framework does not count as weights."""
        return {}

    @abc.abstractmethod
    def run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], trace: Trace, state: Mapping[str, Any]
    ) -> Any:
        """Call the model, with `state` in the place of its weights and buffers."""

    def training_layers(self) -> list[str]:
        """The paths of the layers that are in training mode, and work differently in it."""
        return []

    def mode_notes(self, given: ModelArguments, trace: Trace) -> list[str]:
        """Notes on the mode of a run, where that matters to the layers that it called."""
        called = {*(call.layer.path for call in trace.calls), *trace.hidden}
        # What TorchScript or a transformation hides may have run too.
        hidden = tuple(f"{path}." for path in trace.hidden)
        paths = [p for p in self.training_layers() if p in called or p.startswith(hidden)]
        layers = [path or "its own code" for path in paths]
        if self.training:
            return modes.left_on(self.name, layers)
        return modes.turned_off(self.name, layers, given.overridden)

    def exporter(self) -> Exporter:
        raise ModelError(
            f"{self.framework} has no ONNX exporter, so {self.name} cannot be loaded. "
            "`gt.record(model, x)` gives every layer's inputs and outputs."
        )

    def unchanged(self) -> contextlib.AbstractContextManager[Any]:
        """A context that undoes, on exit, whatever calls of the model changed in it."""
        return contextlib.nullcontext()

    def example(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        """Inputs for a model that declares their shapes."""
        raise InputError(
            f"a {self.framework} model needs an example of its inputs, as in `gt.load(model, x)`. "
            "Pass the model that this gives."
        )

    def dynamic_axes(self, arrays: Sequence[Array]) -> DynamicAxes:
        """The axes other than the batch that may vary: by default, the length of token rows."""
        rows = [a for a in arrays if a.ndim == 2 and a.dtype.kind in "iu"]
        lengths = dict.fromkeys(a.shape[1] for a in rows)
        names = {n: f"{SEQUENCE}_{i}" if i else SEQUENCE for i, n in enumerate(lengths)}
        return [
            {1: names[a.shape[1]]} if a.ndim == 2 and a.shape[1] in names else {} for a in arrays
        ]

    def output_names(self, outputs: Any) -> list[str]:
        unique = Namer()
        return [unique(name) for name, _ in containers.named(outputs, self.is_tensor, "output")]

    def signature(self) -> inspect.Signature:
        return inspect.signature(self.model.__call__)

    def arguments(self, inputs: tuple[Any, ...], keywords: Mapping[str, Any]) -> ModelArguments:
        """The user's arguments with the framework's tensors in them.

        A lone dict holds keyword arguments, unless the model takes a dict.
        """
        signature = self.signature()
        if (named := lone_dict(inputs)) is not None:
            with contextlib.suppress(TypeError):
                signature.bind(**{**self.mode_arguments(named), **named, **keywords})
                inputs, keywords = (), {**named, **keywords}
        args, kwargs = self.native((inputs, dict(keywords)))
        # Layers list their tensors in the order of the signature, whatever the caller's.
        rank = {name: index for index, name in enumerate(signature.parameters)}
        kwargs = dict(sorted(kwargs.items(), key=lambda item: rank.get(item[0], len(rank))))
        added = self.mode_arguments([*self._positional_names(len(args)), *kwargs])
        overridden = [
            f"`{name}={value}`"
            for name, value in added.items()
            if signature.parameters[name].default is (not value)
        ]
        kwargs = {**kwargs, **added}
        return ModelArguments(args, kwargs, self.input_names(args, kwargs), overridden)

    def _positional_names(self, count: int) -> list[str]:
        plain = [
            name
            for name, p in self.signature().parameters.items()
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        return [*plain, *["input"] * count][:count]

    def input_names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """The name of each tensor among the arguments of a call."""
        given = [*zip(self._positional_names(len(args)), args, strict=True), *kwargs.items()]
        unique = Namer()
        return [
            unique(n)
            for key, container in given
            for n, _ in containers.named(container, self.is_tensor, key)
        ]

    def mode_arguments(self, given: Iterable[str]) -> dict[str, Any]:
        """Keyword arguments that set the mode, beside those that were given."""
        return {}

    def native(self, container: Any) -> Any:
        """`container` with each array, of any library, converted to this framework's tensor."""

        def convert(item: Any) -> Any:
            if self.is_tensor(item):
                return item
            array = np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
            if array.dtype.kind in "OUS":
                raise InputError(f"{self.name} takes numbers, and was given text or objects.")
            return self.tensor(array)

        return containers.replaced(
            container, lambda x: hasattr(x, "dtype") and hasattr(x, "shape"), convert
        )

    def call(
        self, given: ModelArguments, trace: Trace, state: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Run the model once under `trace`, and return its output tensors by name."""

        def run(*args: Any, **kwargs: Any) -> Any:
            return self.run(args, kwargs, trace, state or {})

        with trace:
            outputs = trace.call(LayerInfo("", self.type), run, given.args, given.kwargs)
            tensors = containers.leaves(outputs, self.is_tensor)
        if not tensors:
            raise ModelError(
                f"{self.name} returns a {type(outputs).__name__}, with no tensor in it. Return a "
                "tensor, or a tuple, list, dict or dataclass of them."
            )
        return dict(zip(self.output_names(outputs), tensors, strict=True))

    def outputs(self, given: ModelArguments) -> Mapping[str, Any]:
        """The model's outputs by name, from a run that copies no layer's tensors."""
        return self.call(given, Trace(self.is_tensor))

    @contextlib.contextmanager
    def translating_errors(self, given: ModelArguments) -> Iterator[None]:
        """A context that turns the model's own exceptions into a `ModelError`."""
        try:
            yield
        except (GraphtapError, MemoryError):
            raise
        except Exception as cause:
            tensors = containers.leaves((given.args, given.kwargs), self.is_tensor)
            shapes = [f"{n} {list(t.shape)}" for n, t in zip(given.names, tensors, strict=True)]
            raise ModelError(
                f"{self.name} failed in {self.framework} on {', '.join(shapes) or 'no arrays'}: "
                f"{one_line(cause)}"
            ) from cause


def lone_dict(inputs: Sequence[Any]) -> Mapping[str, Any] | None:
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Mapping) else None


def settings_of(layer: Any) -> dict[str, int | float | str]:
    """A layer's settings that its graph would not show, such as its dropout rate."""
    names = {"features": ("num_features",), "eps": ("eps", "epsilon"), "groups": ("num_groups",)}
    if "Drop" in type(layer).__name__:
        names["dropout"] = ("p", "rate")
    found: dict[str, int | float | str] = {}
    for shown, attributes in names.items():
        for attribute in attributes:
            value = vars(layer).get(attribute)
            if isinstance(value, int | float):
                found[shown] = value
    activation = getattr(vars(layer).get("activation"), "__name__", "linear")
    return found if activation in ("linear", "<lambda>") else {**found, "activation": activation}


def synthetic_inputs(
    declared: Mapping[str, tuple[Sequence[int], Any]], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Array]:
    """Seeded inputs of the declared shapes and types. `shapes` overrides some."""
    if unknown := [name for name in shapes if name not in declared]:
        raise InputError(f"there is no input {listing(unknown)}. There are: {listing(declared)}.")
    random, arrays = np.random.default_rng(0), {}
    for name, (shape, dtype) in declared.items():
        if "string" in str(dtype):
            raise ModelError(f"the input {name!r} is text. Export the layers after the tokenizer.")
        # Whole numbers are often indices, and these are in range for any table.
        high = 1 if "float" in str(dtype) else 2
        uniform = np.asarray(random.uniform(0, high, tuple(shapes.get(name, shape))))
        arrays[name] = (uniform if high == 1 else np.floor(uniform)).astype(dtype)
    return arrays
