"""A model, and the ways to get one."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from graphtap.compiler.expressions.expression import Expression
from graphtap.compiler.names import ModelNames
from graphtap.compiler.options import TapOptions
from graphtap.engines import DEFAULT_ENGINE, Runtime
from graphtap.engines.onnxruntime.session import Session
from graphtap.engines.onnxruntime.type_oracle import oracle
from graphtap.errors import InputError, ModelError, listing
from graphtap.formats import frameworks, mxnet
from graphtap.formats.files import head
from graphtap.formats.onnx import reading
from graphtap.formats.source import Source
from graphtap.graph import topology
from graphtap.graph.layers.networkx_export import to_networkx
from graphtap.graph.layers.outline import Layer, TensorInfo
from graphtap.graph.layers.selection import Patterns, parameter_index
from graphtap.inputs import examples
from graphtap.inputs.class_names import class_names
from graphtap.results import Collection, Result, Table
from graphtap.runs.portable import PortableSource, portable
from graphtap.runs.program_cache import ProgramCache
from graphtap.runs.runner import Runner
from graphtap.support.display import Shown
from graphtap.support.memory import as_bytes
from graphtap.tap import Tap

if TYPE_CHECKING:
    import networkx as nx


class Model(Shown):
    """A graph that can be explored, and tapped. `gt.load` makes one."""

    def __init__(self, source: Source, runtime: Runtime) -> None:
        # These are for graphtap's own modules; they are no part of the public interface.
        self.source, self.runtime = source, runtime

    @functools.cached_property
    def source(self) -> Source:
        """An unpickled model is read at its first use: a process pool hangs on errors before it."""
        pickled: PortableSource = vars(self)["_pickled"]
        return pickled.load()

    def _attributes(self) -> dict[str, Any]:
        """What a copy needs besides the source: the runtime, and a subclass's attributes."""
        derived = {
            n for n in vars(self) if isinstance(getattr(Model, n, None), functools.cached_property)
        }
        return {n: x for n, x in vars(self).items() if n not in {*derived, "_pickled"}}

    def __getstate__(self) -> dict[str, Any]:
        return self._attributes() | {"_pickled": portable(self.source, self.runtime)}

    def __copy__(self) -> Model:
        return self._with(self._attributes())

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self._with(copy.deepcopy(self._attributes(), memo))

    def _with(self, attributes: Mapping[str, Any]) -> Model:
        """A copy that shares the graph and the weights, which never change."""
        model = object.__new__(type(self))
        vars(model).update(attributes, source=self.source)
        return model

    def with_runtime(self, **changes: Any) -> Model:
        """For graphtap's own modules: a copy with some fields of its `Runtime` changed."""
        runtime = replace(self.runtime, **changes)
        return self._with({**vars(self), "runtime": runtime, "_programs": self._programs})

    def __repr__(self) -> str:
        return (
            f"Model({self.source.name!r}, {len(self.layers)} layers, {len(self.tensors)} tensors)"
        )

    def __getitem__(self, name: str | Layer | TensorInfo) -> Expression:
        """The expression for a tensor, a weight, a layer with one output, or `hidden_states.3`."""
        return self._names.expression(name)

    # Indexing would otherwise make Python iterate a model by number.
    __iter__ = None

    def _ipython_key_completions_(self) -> list[str]:
        return [*self.layers, *self.tensors, *self.source.outline.parameters]

    @functools.cached_property
    def _names(self) -> ModelNames:
        return ModelNames(self.source)

    @functools.cached_property
    def layers(self) -> Mapping[str, Layer]:
        """The author's modules by dotted path, in forward order. The root is `model`."""
        return Table(self.source.outline.layers, "layer")

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every input and node output by name, in forward order."""
        return Table(self.source.outline.tensors, "tensor")

    @property
    def inputs(self) -> Mapping[str, TensorInfo]:
        return self._described(self.source.model.graph.inputs)

    @property
    def outputs(self) -> Mapping[str, TensorInfo]:
        return self._described(self.source.model.graph.outputs)

    def _described(self, values: Sequence[ir.Value]) -> Mapping[str, TensorInfo]:
        return Table({name: self.tensors[name] for name in map(topology.name_of, values)}, "tensor")

    @functools.cached_property
    def parameters(self) -> Collection:
        """The weights, by paths such as `layer1.0.conv1.weight`. Each is read when asked for."""
        outline = self.source.outline
        aliases = parameter_index(outline, self.source.name).tables
        return Collection({path: p.numpy for path, p in outline.parameters.items()}, aliases)

    def to_networkx(self) -> nx.DiGraph[str]:
        """The nodes as a directed graph. `docs/python.md` lists its attributes."""
        return to_networkx(self.source.outline)

    def tap(
        self,
        select: Any = None,
        *,
        grad: Any = None,
        grad_parameters: Patterns | None = None,
        reduce: Any = None,
        channel_axis: int | None = None,
        patch: Mapping[Any, Any] | None = None,
        outputs: bool = True,
        max_memory: int | str | None = None,
        per_sample: bool = False,
    ) -> Tap:
        """Compile the model to give the tensors that `select` matches; by default, all.

        `select` also takes expressions, and a dict names the results. `grad` is the objective whose
        gradients to give, at those tensors and at the weights that `grad_parameters` matches.
        With `per_sample`, a weight's gradient has one row for each sample, on a new first axis.
        `reduce` pools each tensor: by a name such as "mean", by a function, or by a dict of those
        by pattern. `patch` replaces tensors by arrays, or by functions of them. Without `outputs`,
        the run stops at the last tensor needed. If the tensors exceed `max_memory` (bytes, or
        "2GB"), they take several passes.
        """
        budget = None if max_memory is None else as_bytes(max_memory)
        options = TapOptions(
            select, grad, grad_parameters, reduce, channel_axis, patch, outputs, budget, per_sample
        )
        return Tap(Runner(self.source, self.runtime, options, cache=self._programs))

    @functools.cached_property
    def _programs(self) -> ProgramCache:
        return ProgramCache()

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each class number, if the file or the configuration beside it has them."""
        return class_names(self.source)

    def cut(
        self,
        to: Patterns,
        *,
        start: Patterns | None = None,
        head: int | None = None,
        preprocess: Any = None,
    ) -> Model:
        """The part that computes what leaves layer `to`, from the inputs or what leaves `start`.

        `head` adds a fresh pooled linear layer with that many outputs. The part is saved with the
        model's preprocessing, or with `preprocess`: a preset's name or a tokenizer.
        """
        from graphtap.inputs import describing

        return Model(describing.cut(self.source, to, start, head, preprocess), self.runtime)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as ONNX, or an MXNet model to `NAME-symbol.json` and its `.params`."""
        from graphtap.formats import saving

        saving.save(self.source, Path(path))


def load(
    source: Any,
    example: Any = None,
    *,
    weights: Any = None,
    engine: str = DEFAULT_ENGINE,
    device: str = "cpu",
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    check_device: bool = True,
    custom_ops: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    tf32: bool = False,
    epoch: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    random_weights: bool = False,
) -> Model:
    """Open a model: ONNX, an MXNet checkpoint, or a live MXNet, PyTorch, Keras or Flax model.

    `example` is inputs to export it with, or to take shapes from. `weights` are an MXNet or Flax
    Linen model's. `epoch`, `shapes`, `random_weights` and `engine="mxnet"` are for MXNet models.
    `device` is `cpu`, `cuda`, `cuda:N` or `webgpu`, and `provider` any of ONNX Runtime's, with its
    `provider_options`. With `check_device`, a tap's first batch is compared with the CPU's, unless
    the provider is known to be right on its operators. `custom_ops` are libraries of operators.
    `tf32` lets a GPU round the factors of float32 products.
    """
    libraries = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    runtime = Runtime(
        engine,
        device,
        provider,
        tuple(map(str, libraries)),
        tf32,
        provider_options=_as_text(provider_options),
        check_device=check_device,
    )
    if isinstance(source, Model):
        fitted = source.source if example is None else source.source.fitted_to(example)
        if runtime != Runtime():
            return Model(fitted, runtime)
        return source if fitted is source.source else Model(fitted, source.runtime)
    runtime.abilities.check(runtime)
    options = {
        "weights": weights,
        "epoch": epoch,
        "shapes": shapes,
        "random_weights": random_weights,
    }
    read = _read(source, example, runtime, options)
    if isinstance(source, str | os.PathLike):
        options["weights"] = _absolute(weights)
        there = Runtime(engine, custom_ops=tuple(map(_absolute, runtime.custom_ops)))
        read.origin = functools.partial(_read, _absolute(source), example, there, options)
    return Model(read, runtime)


def _as_text(options: Mapping[str, Any] | None) -> tuple[tuple[str, str], ...]:
    """A provider's options as the runtime takes them."""
    if not isinstance(options, Mapping | None):
        raise InputError(f"provider_options is a dict, not {options!r:.60}.")
    items = (options or {}).items()
    return tuple((str(key), str(int(x) if isinstance(x, bool) else x)) for key, x in items)


def _absolute(path: Any) -> Any:
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else path


def _read(source: Any, example: Any, runtime: Runtime, options: Mapping[str, Any]) -> Source:
    native = not runtime.abilities.runs_onnx
    if mxnet.recognises(source):
        return mxnet.read(source, example, on_mxnet=native, **options)
    given = {**options, "shapes": options["shapes"] or None, "engine": native}
    odd = [name for name, value in given.items() if value is not None and value is not False]
    if frameworks.recognises(source):
        if odd := [name for name in odd if name not in ("weights", "shapes")]:
            raise InputError(f"{listing(odd)} can only be given for an MXNet model.")
        return frameworks.read(
            source,
            example,
            weights=options["weights"],
            shapes=options["shapes"],
            oracle=oracle(runtime),
            opener=lambda model, name: Session(model, Runtime(), name).run,
        )
    if odd:
        if isinstance(source, str | os.PathLike):
            # It may be the misspelt prefix of a checkpoint.
            head(Path(source), ModelError)
        raise InputError(
            f"{listing(odd)} cannot be given for an ONNX model, which names its own weights and "
            "shapes, and runs on ONNX Runtime. `--dim NAME=N` sets a dynamic size."
        )
    return _read_onnx(source, runtime)


def _read_onnx(source: Any, runtime: Runtime) -> Source:
    if isinstance(source, str | os.PathLike):
        return reading.read_file(Path(source), oracle(runtime))
    name = "the model"
    if isinstance(source, bytes):
        proto = reading.parse(source, name)
    elif isinstance(source, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    else:
        raise ModelError(
            f"cannot load a {type(source).__name__}. Give a path, bytes, an onnx.ModelProto, "
            "or a model of MXNet, PyTorch, Keras or Flax."
        )
    return reading.read_proto(proto, name, None, oracle(runtime))


def extract(
    source: Any,
    inputs: Any = None,
    select: Any = None,
    *,
    labels: Any = None,
    keep_on_device: bool = False,
    chat: bool = False,
    preprocess: Any = None,
    **options: Any,
) -> Result:
    """Load, tap and call in one. It takes the options of `load`, `Model.tap` and the call."""
    names = [field.name for field in fields(TapOptions) if field.name != "placeholders"]
    tap_options = {name: options.pop(name) for name in names if name in options}
    if not any(map(examples.is_unprepared, examples.as_items(inputs))):
        options.setdefault("example", inputs)
    tap = load(source, **options).tap(select, **tap_options)
    return tap(
        inputs, labels=labels, keep_on_device=keep_on_device, chat=chat, preprocess=preprocess
    )
