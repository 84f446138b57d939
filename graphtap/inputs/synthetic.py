"""Synthetic inputs: seeded values that a model accepts, for a run without any data."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from graphtap.errors import ModelError
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import DataType
from graphtap.graph.padding.mask import RealIf
from graphtap.graph.protos import FOREIGN_TYPE, innermost
from graphtap.graph.shapes import dims
from graphtap.inputs import input_uses
from graphtap.inputs.dry_run import DryRun
from graphtap.inputs.sample_axis import input_axis
from graphtap.inputs.sizes import candidate_sizes
from graphtap.support.memory import check_fits

T = TypeVar("T")
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")
# Shapes to try for an input that declares none.
_ANY_SHAPES = ((1, 16), (1, 3, 224, 224), (1, 16, 16), (16,), ())
_LENGTH_NAME = re.compile(r"len(s|gths?)?$")
_RATE_NAME = re.compile(r"sr|fs|.*sampl(e|ing)_?rate")
# The bytes of tensors that a further guess may need. The runtime and the model take about as much.
_RETRY_MEMORY = 200 * 10**6


def run_on_synthetic(
    source: Source,
    run: Callable[[dict[str, Any]], T],
    names: Sequence[str],
    sizes: Mapping[str, int],
) -> tuple[dict[str, Any], T]:
    """The first inputs that `run` succeeds on, and what it gave.

    Much of what a model demands of its sizes shows only when it runs.
    """
    first: ModelError | None = None
    values = [source.values[name] for name in names]
    shapeless = any(facts.shape_of(value) is None for value in values)
    allowed, skipped = _RETRY_MEMORY, False
    for attempt, dry in enumerate(_dry_runs(source, sizes)):
        if attempt and dry.memory() > allowed:
            skipped = True
            continue
        for fallback in _ANY_SHAPES if shapeless else _ANY_SHAPES[:1]:
            maker = _InputMaker(source, dry.sizes, fallback)
            inputs = {topology.name_of(value): maker.make(value) for value in values}
            try:
                return inputs, run(inputs)
            except ModelError as error:
                # Its traceback would keep the tensors of the failed run.
                first = first or error.with_traceback(None)
        if not attempt:
            allowed = max(allowed, dry.memory() * 2)
    larger = ", and larger ones were not tried, to save memory" if skipped else ""
    hint = "Give real ones with `--input`, or sizes with `--dim NAME=N`."
    raise ModelError(f"{first}\nNo made-up inputs fit{larger}. {hint}") from first


def other_ranges(source: Source, inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Synthetic inputs in other ranges, for a model that gives NaN or nothing on normal values."""
    drawn = {
        name: x
        for name, x in inputs.items()
        if facts.is_float(value := source.values[name])
        and facts.is_tensor(value)
        and input_uses.mask_in(source, value) is None
        and (x.astype(np.float32) % 1).any()
    }
    # Logarithms and roots take the first, inverse cosines the second, and pixels are the last.
    for low, high in ((0.05, 0.95), (1.1, 2), (-0.01, 0.01), (0, 255)) if drawn else ():
        random = np.random.default_rng(0)
        made = {n: random.uniform(low, high, x.shape).astype(x.dtype) for n, x in drawn.items()}
        yield {**inputs, **made}


def usual_run(source: Source, given: Mapping[str, int]) -> DryRun:
    """The model at the sizes that synthetic inputs try first."""
    return next(_dry_runs(source, given))


def dry_run(source: Source, sizes: Mapping[str, int]) -> DryRun:
    """The model at these sizes, with the lengths and the sample rate of synthetic inputs."""
    maker = _InputMaker(source, sizes, _ANY_SHAPES[0])
    contents = {
        topology.name_of(value): maker.make(value)
        for value in source.standard.graph.inputs
        if _is_length_or_rate(source, value) and math.prod(maker.shape(value)) <= facts.SMALL
    }
    return DryRun(source, sizes, contents)


def _is_length_or_rate(source: Source, value: ir.Value) -> bool:
    if value.dtype not in (DataType.INT64, DataType.INT32) or not facts.is_tensor(value):
        return False
    if facts.rank_of(value) not in (0, 1):
        return False
    name = topology.name_of(value).lower()
    named = _LENGTH_NAME.search(name) or _RATE_NAME.fullmatch(name)
    return bool(named) or input_uses.mask_in(source, value) is not None


def _dry_runs(source: Source, given: Mapping[str, int]) -> Iterator[DryRun]:
    """The candidate sizes: first those that the shapes allow, then the others.

    The others may suit a part of the model, and their failure says what is wrong.
    """
    others = []
    for place, sizes in enumerate(candidate_sizes(source, given)):
        dry = dry_run(source, sizes)
        if dry.fits and not _is_too_large(dry, is_usual=not place, is_chosen=bool(given)):
            yield dry
        else:
            others.append(sizes)
    yield from (dry_run(source, sizes) for sizes in others)


def _is_too_large(dry: DryRun, is_usual: bool, is_chosen: bool) -> bool:
    """Whether smaller sizes should come first, as they should for attention over raw audio."""
    if not is_usual and dry.hidden_scores() > _RETRY_MEMORY:
        return True
    return not is_chosen and dry.largest_tensor() > 2 * _RETRY_MEMORY


class _InputMaker:
    """Makes a value for each input, at one choice of sizes."""

    def __init__(self, source: Source, sizes: Mapping[str, int], fallback: tuple[int, ...]) -> None:
        self._source, self._sizes, self._fallback = source, sizes, fallback

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        shape = facts.shape_of(value)
        if shape is None:
            return self._fallback
        return tuple(dims.evaluate(dim, self._sizes, default=2) for dim in shape)

    def make(self, value: ir.Value) -> Any:
        # Each input has a seed of its own, so that pruning others does not change it.
        random = np.random.default_rng(self._source.standard.graph.inputs.index(value))
        if value.dtype is None:
            return self._map(value, random)
        shape = self.shape(value)
        check_fits(
            math.prod(shape) * 12,
            f"a made-up {value.name!r} of shape {list(shape)} for {self._source.name}",
            "Choose smaller sizes with `--dim`; selecting or reducing cannot shrink an input.",
        )
        kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        count = 2 if isinstance(kind, ir.SequenceType) else 1
        arrays = [
            np.array(
                np.broadcast_to(self._contents(value, shape, random), shape),
                value.dtype.numpy(),
                order="C",
            )
            for _ in range(count)
        ]
        tabular = "ai.onnx.ml" in self._source.standard.opset_imports and shape and shape[-1]
        for columns, known in input_uses.categories(value, np.arange(shape[-1])) if tabular else ():
            arrays[0][..., columns] = random.choice(known, (*shape[:-1], len(columns)))
        return arrays if count > 1 else arrays[0]

    def _map(self, value: ir.Value, random: np.random.Generator) -> Any:
        declared = value.meta.get(FOREIGN_TYPE, onnx.TypeProto())
        text = innermost(declared).map_type.key_type == onnx.TensorProto.STRING
        name = "string_vocabulary" if text else "int64_vocabulary"
        known = [key for node in value.consumers() for key in facts.attribute(node, name, [])]
        row = {key: float(random.random()) for key in known or (_WORDS if text else range(4))}
        return row if declared.HasField("map_type") else [row]

    def _contents(
        self, value: ir.Value, shape: tuple[int, ...], random: np.random.Generator
    ) -> Any:
        name, dtype = topology.name_of(value).lower(), value.dtype
        assert dtype is not None
        if dtype == DataType.STRING:
            return random.choice(_WORDS, shape)
        if (mask := input_uses.mask_in(self._source, value)) is not None:
            length = self._length(value, shape) if mask.real_if is RealIf.WITHIN_LENGTH else 1
            return input_uses.mask_entries(mask, np.ones(length, bool)).item()
        if "mask" in name:
            # A padding mask is true where there is nothing.
            return 0 if re.search("padding|has_", name) else 1
        if dtype == DataType.BOOL:
            return "cache" not in name
        if _RATE_NAME.fullmatch(name):
            return next((n for n in input_uses.compared_with(value) if n >= 8000), 16000)
        if (rows := input_uses.table_rows(value)) is not None and not re.search(
            "type|segment|position", name
        ):
            return random.integers(
                0, min(rows, np.iinfo(dtype.numpy()).max) if dtype.is_integer() else rows, shape
            )
        if dtype.is_integer():
            return self._integers(value, name, shape, random)
        if math.prod(shape) <= 4 and re.search("scale|speed|temperature|ratio|rate", name):
            return 1
        return random.standard_normal(shape, np.float32)

    def _largest_beside(self, value: ir.Value) -> ir.Value:
        others = [v for v in self._source.standard.graph.inputs if v is not value]
        return max(others, key=lambda v: math.prod(self.shape(v)), default=value)

    def _length(self, lengths: ir.Value, shape: tuple[int, ...]) -> int:
        """The full length of the sequence that an input of lengths describes."""
        data = self._largest_beside(lengths)
        sizes, declared = self.shape(data), facts.shape_of(data) or ()
        if len(sizes) < 2:
            return max(sizes, default=1)
        batch = input_axis(self._source, topology.name_of(data))
        # A leading axis that was not left at one sample is time.
        is_time = sizes[batch] > 1 and sizes[batch] != math.prod(shape)
        free = [a for a in range(len(sizes)) if a != batch or is_time]
        dynamic = (a for a in free if declared and isinstance(declared[a], dims.Sym))
        return sizes[next(dynamic, free[0])]

    def _integers(
        self, value: ir.Value, name: str, shape: tuple[int, ...], random: np.random.Generator
    ) -> Any:
        data = self._largest_beside(value)
        sizes = self.shape(data)
        if re.search("type|segment|offset|start|past", name):
            return 0
        if "position" in name:
            return np.arange(shape[-1]) if shape else 0
        if re.search("size|shape", name) and shape[-1:] == (2,) and len(sizes) == 4:
            return sizes[1:3] if self._source.axes.channel(data) == 3 else sizes[2:]
        if _LENGTH_NAME.search(name) and len(shape) <= 1 and len(sizes) > 1:
            return self._length(value, shape)
        if value.dtype is not None and value.dtype.bitwidth <= 8:
            return random.integers(int(value.dtype.min), int(value.dtype.max), shape, endpoint=True)
        if math.prod(shape) == 1:
            counts = any(node.op_type in ("Loop", "Range") for node in value.consumers())
            return next(iter(input_uses.compared_with(value)), 3 if counts else 1)
        return random.integers(0, 2, shape) if len(shape) > 1 else 1
