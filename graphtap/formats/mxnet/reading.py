"""Turns a symbol and its weights into a `Source`, for given or guessed input shapes."""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphtap.errors import GraphtapError, InputError, ModelError, listing
from graphtap.formats.description import KEY
from graphtap.formats.mxnet import layers
from graphtap.formats.mxnet.attributes import NodeError
from graphtap.formats.mxnet.catalogue import BATCH_NORMS
from graphtap.formats.mxnet.inputs import InputShapes, ShapeFinder, Sizes
from graphtap.formats.mxnet.labels import without_labels, without_saved_batch
from graphtap.formats.mxnet.lowering import (
    DOMAIN,
    UNSUPPORTED,
    Lowering,
    Oracle,
    Variables,
    input_value,
    weight_value,
)
from graphtap.formats.mxnet.symbol import Symbol
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array, DataType
from graphtap.graph.layers.parameters import PATH
from graphtap.graph.layers.scopes import SCOPE
from graphtap.graph.shapes.solver import first_unmet
from graphtap.support.memory import check_fits
from graphtap.support.notes import Note, NoteKind

# The inputs of each operator that are weights.
_WEIGHT_SLOTS = {
    **dict.fromkeys(BATCH_NORMS, (1, 2, 3, 4)),
    **dict.fromkeys(["Convolution", "Convolution_v1", "Deconvolution", "FullyConnected"], (1, 2)),
    **dict.fromkeys(["InstanceNorm", "LayerNorm", "GroupNorm"], (1, 2)),
    **dict.fromkeys(["Embedding", "_contrib_SparseEmbedding", "LeakyReLU", "RNN"], (1,)),
    "IdentityAttachKLSparseReg": (1,),
}
_WEIGHT_NAME = re.compile(r"(weight|bias|gamma|beta)$")
_MOST_READINGS = 16


@dataclass(frozen=True)
class Native:
    """A model in MXNet's own terms, which the MXNet engine runs."""

    symbol: Symbol
    weights: Mapping[str, ir.TensorProtocol]


@dataclass
class SymbolReader:
    """Reads a symbol for given input shapes. `arrays` is None if it came without weights."""

    symbol: Symbol
    arrays: Mapping[str, Array] | None
    files: list[Path] = field(default_factory=list)
    random_weights: bool = False
    oracle: Oracle | None = None
    # The JSON of a `Description`.
    description: str | None = None

    def __post_init__(self) -> None:
        arrays = self.arrays or {}
        files = [path.absolute() for path in self.files]
        self._arguments = (
            self.symbol,
            self.arrays,
            files,
            self.random_weights,
            self.oracle,
            self.description,
        )
        self.symbol, batch = without_saved_batch(self.symbol, arrays)
        self._weights = {
            name: ir.Tensor(arrays[name], name=name)
            for name in self.symbol.variables
            if name in arrays and name not in batch
        }
        self._likely_weights = self._find_weights()
        if arrays and self._likely_weights and not self._weights:
            raise ModelError(
                f"the weights do not fit {self.symbol.name}: they are called {listing(arrays, 3)}, "
                f"and it needs {listing(self._likely_weights, 3)}. Gluon's `save_parameters` "
                "writes names that no symbol has; `export` writes the right ones."
            )
        self._readings: dict[frozenset[tuple[str, Sizes]], Source | GraphtapError] = {}

    def _find_weights(self) -> list[str]:
        """The variables that are weights by their place, or that Gluon declared as such."""
        readers = self.symbol.readers()
        return [
            name
            for name, attrs in self.symbol.variables.items()
            if ("__shape__" in attrs and ("__lr_mult__" in attrs or _WEIGHT_NAME.search(name)))
            or any(
                index in _WEIGHT_SLOTS.get(node.op, ())
                or (index and node.texts.get("sample_type") == "bilinear")
                for node, index in readers.get(name, ())
            )
        ]

    def _absent(self, given: Mapping[str, Sizes]) -> list[str]:
        """The weights without values. Where there is a file, what it lacks is an input."""
        if self.arrays is not None and not self.random_weights:
            return []
        return [n for n in self._likely_weights if n not in self._weights and n not in given]

    def shapes_of(self, example: Any) -> dict[str, Sizes]:
        """The shapes of a call's inputs, as far as they can be told."""
        if isinstance(example, Mapping):
            named = {name: x for name, x in example.items() if name in self._open}
        elif isinstance(example, tuple | list) and all(hasattr(x, "shape") for x in example):
            several = len(example) == len(self._inputs) > 1
            named = dict(zip(self._inputs, example, strict=True)) if several else {}
            named = named or dict.fromkeys(self._inputs[:1], example)
        else:
            named = dict.fromkeys(self._inputs[:1], example)
        found = {}
        for name, given in named.items():
            if given is not None and not isinstance(given, str | Path):
                try:
                    shape = getattr(given, "shape", None)
                    found[name] = tuple(map(int, np.shape(given) if shape is None else shape))
                except (ValueError, TypeError):
                    continue
        return found

    @functools.cached_property
    def _open(self) -> list[str]:
        return [name for name in self.symbol.variables if name not in self._weights]

    @functools.cached_property
    def _inputs(self) -> list[str]:
        """The inputs that a caller must give."""
        inputs = [name for name in self._open if name not in self._absent({})]
        return [n for n in without_labels(self.symbol, inputs, ()).variables if n in inputs]

    def read(self, given: Mapping[str, Sizes]) -> Source:
        if unknown := [name for name in given if name not in self._open]:
            raise InputError(
                f"{self.symbol.name} has no input {listing(map(repr, unknown))}. "
                f"It has: {listing(self._inputs)}."
            )
        key = frozenset(given.items())
        if key not in self._readings:
            if len(self._readings) >= _MOST_READINGS:
                del self._readings[next(iter(self._readings))]
            try:
                self._readings[key] = self._read(given)
            except ModelError as error:
                self._readings[key] = error
        found = self._readings[key]
        if isinstance(found, GraphtapError):
            raise found
        return found

    def _read(self, given: Mapping[str, Sizes]) -> Source:
        absent = self._absent(given)
        symbol = without_labels(self.symbol, [n for n in self._open if n not in absent], given)
        try:
            dtypes = {n: self._dtype(n) for n in symbol.variables if n not in self._weights}
            finder = ShapeFinder(symbol, self._weights, frozenset(absent), dtypes, self.oracle)
            fit = _with_batch(finder, given)
            absent = [name for name in absent if name in dtypes]
            weights = self._weights | self._placeholder_weights(
                {n: fit.shapes[n] for n in absent}, dtypes
            )
            variables = Variables(weights, lambda n, _: (dtypes[n], fit.declared[n]), fit.sizes)
            lowered = Lowering(symbol, variables, self.oracle)
        except NodeError as cause:
            raise self._no_fit(cause, given) from cause
        guessed = {
            n: fit.shapes[n] for n in symbol.variables if n in fit.declared and n not in given
        }
        said = (
            "A symbol stores no input shape, so one that fits was worked out: "
            f"{_shown(guessed)}. An input, or `--shape`, overrides it."
        )
        guesses = [Note(said, NoteKind.ASSUMED_SHAPE)] if guessed else []
        source = Source(
            symbol.name,
            _authors_model(symbol, lowered),
            ir.Model(lowered.graph, ir_version=10, producer_name="graphtap"),
            self.files,
            [*symbol.notes, *guesses, *self._notes(symbol, guessed, absent)],
            sizes=fit.sizes,
            native=Native(symbol, weights),
            verify=functools.partial(_verify, symbol.name),
        )
        if self.description is not None:
            source.standard.metadata_props[KEY] = self.description
        source.origin = functools.partial(_read_again, self._arguments, dict(given))
        source.reread = functools.partial(self._reread, source, fit, lowered)
        return source

    def _no_fit(self, cause: NodeError, given: Mapping[str, Sizes]) -> ModelError:
        if given and (guessed := [name for name in self._inputs if name not in given]):
            return ModelError(
                f"no shape was found for {listing(map(repr, guessed))} of {self.symbol.name} that "
                f"goes with {_shown(given)}: {cause}. Give every input, or its `--shape`."
            )
        if given:
            return ModelError(
                f"{self.symbol.name} does not fit {_shown(given)}: {cause}. Check the shapes of "
                "the inputs, and that the weights belong to this symbol."
            )
        hint = "Give the shape, as in `--shape data=1x3x224x224`."
        check = " If no shape works, check that the weights belong to this symbol."
        return ModelError(
            f"no input shape was found for {self.symbol.name}. At the first that was tried, "
            f"{cause}. {hint}{check if self._weights else ''}"
        )

    def _dtype(self, name: str) -> DataType:
        """A variable's type: as declared, or else that of the weights that it meets, as MXNet
        infers.
        """
        for node, _ in self._readers.get(name, ()):
            met = [self._weights[n].dtype for n in node.inputs[:2] if n in self._weights]
            if met and node.op not in ("Embedding", "take", *BATCH_NORMS):
                return self.symbol.variables[name].dtype("__dtype__", met[0])
        return self.symbol.variables[name].dtype("__dtype__", self._usual_dtype(name))

    def _usual_dtype(self, name: str) -> DataType:
        """The type of an input: float32, unless all weights have another and nothing casts."""
        kinds = {w.dtype for w in self._weights.values() if len(w.shape) > 1}
        casts = any(node.op in ("Cast", "amp_cast", "Embedding") for node in self.symbol.nodes)
        alike = len(kinds) == 1 and kinds <= set(facts.FLOAT_TYPES)
        return kinds.pop() if alike and not casts else DataType.FLOAT

    @functools.cached_property
    def _readers(self) -> Mapping[str, Any]:
        return self.symbol.readers()

    def _placeholder_weights(
        self, shapes: Mapping[str, Sizes], dtypes: Mapping[str, DataType]
    ) -> dict[str, ir.TensorProtocol]:
        """Random weights, or ones that have a shape and refuse to be read."""

        def refuse() -> ir.TensorProtocol:
            raise _no_weights(self.symbol.name)

        if not self.random_weights:
            return {
                name: ir.LazyTensor(refuse, dtypes[name], ir.Shape(shape), name=name)
                for name, shape in shapes.items()
            }
        check_fits(sum(map(math.prod, shapes.values())) * 8, "making random weights")
        return {
            name: ir.Tensor(_random(name, shape).astype(dtypes[name].numpy()), name=name)
            for name, shape in shapes.items()
        }

    def _notes(self, symbol: Symbol, guessed: Mapping[str, Sizes], absent: list[str]) -> list[str]:
        notes = []
        if absent and self.random_weights:
            notes.append(f"{len(absent)} weights are random, so the values mean nothing.")
        elif absent:
            notes.append("No weights were found. `--weights` or `--random-weights` supplies them.")
        elif lacking := [n for n in self._likely_weights if n in guessed]:
            notes.append(f"The weights lack {listing(lacking, 3)}, so these are inputs.")
        if any(n.op == "Dropout" and n.texts.get("mode") == "always" for n in symbol.nodes):
            notes.append("Dropout with mode=always drops nothing here, so that runs repeat.")
        return notes

    def _reread(
        self, source: Source, fit: InputShapes, lowered: Lowering, inputs: Any
    ) -> Source | None:
        given = self.shapes_of(inputs)
        if _serves(fit, lowered, given):
            return None
        try:
            other = self.read(given)
        except ModelError as error:
            # A fixed batch is run one piece at a time.
            one = {n: fit.shapes.get(n, shape)[:1] + shape[1:] for n, shape in given.items()}
            fixed = all(isinstance(fit.declared.get(name, (None,))[0], int) for name in given)
            if fixed and _serves(fit, lowered, one):
                return None
            raise InputError(str(error)) from error
        return None if other is source else other


def _read_again(arguments: tuple[Any, ...], given: Mapping[str, Sizes]) -> Source:
    return SymbolReader(*arguments).read(given)


def _serves(fit: InputShapes, lowered: Lowering, given: Mapping[str, Sizes]) -> bool:
    """Whether a lowered graph is right for inputs of these shapes."""
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        declared = fit.declared.get(name)
        if declared is None or len(shape) != len(declared):
            return False
        for dim, size in zip(declared, shape, strict=True):
            if size != (dim if isinstance(dim, int) else sizes.setdefault(str(dim), size)):
                return False
    return first_unmet(lowered.constraints, sizes) is None


def _with_batch(finder: ShapeFinder, given: Mapping[str, Sizes]) -> InputShapes:
    """Shapes that fit `given`, where one sample may come without its batch axis."""
    try:
        return finder.fit({name: shape or (1,) for name, shape in given.items()})
    except NodeError as cause:
        if not given:
            raise
        try:
            return finder.fit({name: (1, *shape) for name, shape in given.items()})
        except NodeError:
            raise cause from None


def _shown(shapes: Mapping[str, Sizes]) -> str:
    return listing((f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()), 4)


def _random(name: str, shape: Sizes) -> Array:
    """Seeded random weights, scaled so that activations neither vanish nor explode."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return noise / math.sqrt(max(math.prod(shape[1:]), 1))
    return np.exp(0.1 * noise) if name.endswith(("gamma", "var")) else 0.1 * noise


def _no_weights(name: str) -> ModelError:
    return ModelError(
        f"{name} has no weights: there is no .params file beside it. Name one with `--weights`, "
        "or run it with `--random-weights` (`weights=` and `random_weights=True` in Python)."
    )


def _verify(name: str, graph: ir.Graph) -> None:
    kept = [node.meta.get(UNSUPPORTED) for node in graph if node.domain == DOMAIN]
    if kept:
        raise ModelError(
            f"{name} has operators that cannot be lowered to ONNX: "
            f"{listing(dict.fromkeys(filter(None, kept)), 30)}. `--engine mxnet` runs them on "
            'MXNet itself (`engine="mxnet"` in Python). What comes before them can be selected '
            "here, with the outputs off."
        )
    if any(isinstance(v.const_value, ir.LazyTensor) for v in graph.initializers.values()):
        raise _no_weights(name)


def _authors_model(symbol: Symbol, lowered: Lowering) -> ir.Model:
    """The symbol node for node, with the types and shapes that lowering found."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, DOMAIN: 1}, name="mxnet")
    values, scopes, readers = {}, layers.scopes(symbol), symbol.readers()
    for name in symbol.variables:
        x = lowered.tensors[name]
        if x.value.const_value is None:
            values[name] = input_value(name, x.dtype, x.dims)
            graph.inputs.append(values[name])
            continue
        values[name] = weight_value(name, x.value.const_value)
        graph.register_initializer(values[name])
        for reader, _ in readers.get(name, [])[:1]:
            values[name].meta[PATH] = layers.weight_path(name, reader, scopes[reader.name][-1].path)
    for node in symbol.nodes:
        for name in node.outputs:
            values[name] = ir.Value(name=name)
            facts.copy_facts(lowered.tensors[name].value, values[name])
        made = ir.Node(
            DOMAIN,
            node.op,
            [values[name] for name in node.inputs],
            [ir.AttrString(key, text) for key, text in node.texts.items()],
            outputs=[values[name] for name in node.outputs],
            name=node.name,
        )
        made.meta[SCOPE] = scopes[node.name]
        graph.append(made)
    graph.outputs.extend(values[name] for name in symbol.heads)
    return ir.Model(graph, ir_version=10)
