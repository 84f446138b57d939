"""Checks what a caller gives against what the model declares, and casts it where that is safe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphtap.engines.onnxruntime.device_array import DeviceArray
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array, DataType
from graphtap.graph.shapes import dims
from graphtap.graph.topology import name_of
from graphtap.inputs.caches import cache_inputs
from graphtap.inputs.decoder_inputs import completed
from graphtap.inputs.decoders import decoder_of
from graphtap.inputs.sample_axis import input_axis


def signature(value: ir.Value) -> str:
    """The type and shape of a tensor as text, such as `float32[batch,3]`."""
    if value.dtype is None:
        return "a map"
    shape = facts.shape_of(value)
    sizes = ["..."] if shape is None else [_shown(dim) for dim in shape]
    text = f"{_type_name(value.dtype.numpy())}[{','.join(sizes)}]"
    return f"a list of {text}" if facts.is_sequence(value) else text


def _shown(dim: dims.Dim) -> str:
    shown = dims.shown(dim)
    return "?" if shown is None or "[" in str(shown) else str(shown)


def _type_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUS" else dtype.name


def expected(source: Source) -> str:
    """A sentence that lists the inputs of a model, for errors."""
    folded = cache_inputs(source)[1:]
    inputs = [f"{x.name} {signature(x)}" for x in source.inputs if x.name not in folded]
    inputs += [f"{len(folded)} more caches"] if folded else []
    return f"{source.name} takes {listing(inputs, 12) or 'no inputs'}."


def as_array(given: Any, what: str) -> Array:
    if hasattr(given, "detach") and hasattr(given, "cpu"):
        given = given.detach().cpu()
    elif hasattr(given, "asnumpy"):
        given = given.asnumpy()
    try:
        return np.asarray(given)
    except (ValueError, TypeError) as cause:
        raise InputError(f"{what} is not an array: {cause}") from cause


def cast(given: Any, dtype: DataType, what: str) -> Array:
    """`given` as an array of `dtype`, if its values mean the same there."""
    array, target = as_array(given, what), dtype.numpy()
    if dtype == DataType.STRING:
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8", "replace")
        if array.dtype.kind in "OU" and all(isinstance(item, str) for item in array.flat):
            return array.astype(object)
    elif array.dtype == target:
        return array
    elif (
        (kind := _kind(array.dtype)) in "biu"
        or (kind == "f" and _kind(target) == "f")
        or not array.size
    ):
        with np.errstate(all="ignore"):
            result = array.astype(target)
            if kind == "f":
                kept = np.array_equal(np.isfinite(result), np.isfinite(array))
            else:
                kept = np.array_equal(result.astype(array.dtype), array)
                kept = kept and np.array_equal(
                    result.astype(np.float64) < 0, array.astype(np.float64) < 0
                )
        if kept:
            return result
        raise InputError(f"{what} is {array.dtype}, with values that {target} cannot hold.")
    raise InputError(f"{what} is {_type_name(array.dtype)}, not {_type_name(target)}.")


def _kind(dtype: np.dtype[Any]) -> str:
    """NumPy's kind, also for the types of `ml_dtypes`."""
    if dtype.name.startswith(("float", "bfloat")):
        return "f"
    return "i" if dtype.name.startswith(("int", "uint")) else dtype.kind


class BatchSplit(NamedTuple):
    """The number of samples in a call, and the fixed number that one run of the model takes."""

    samples: int
    size: int


@dataclass
class Inputs:
    """A call's inputs, validated and cast for the model."""

    arrays: dict[str, Any] = field(default_factory=dict)
    # The size of each dynamic dimension, in one run.
    sizes: dict[str, int] = field(default_factory=dict)
    # Whether dimensions of one name came with one size.
    names_agree: bool = True
    # The inputs whose fixed batch differs from what was given, with their batch axis.
    mismatched_batch: dict[str, int] = field(default_factory=dict)
    # Set if the call has another number of samples than the model's fixed batch.
    split: BatchSplit | None = None
    notes: list[str] = field(default_factory=list)


def by_name(source: Source, given: Any, needed: Sequence[str]) -> dict[str, Any]:
    """A call's inputs by name, from a mapping, one array, or a sequence in the model's order."""
    names = [name_of(value) for value in source.inputs]
    if given is None:
        return {}
    if isinstance(given, Mapping):
        unknown = [name for name in given if name not in names and name not in source.defaults]
        if unknown:
            raise InputError(
                f"there is no input {listing(map(repr, unknown))}.\n{expected(source)}"
            )
        return dict(given)
    listed = isinstance(given, list) and all(hasattr(item, "shape") for item in given)
    # The placeholders come last, and may be left out.
    counts = {len(names), len(names) - len(source.placeholders)} - {0, 1}
    if (listed or isinstance(given, tuple)) and len(given) in counts:
        return dict(zip(names, given, strict=False))
    if len(names) == 1 or len(needed) == 1:
        return {(names if len(names) == 1 else needed)[0]: given}
    if (decoder := decoder_of(source)) is not None:
        return {decoder.data: given}
    raise InputError(f"give the inputs by name.\n{expected(source)}")


def filled_in(source: Source, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and for a decoder the caches, masks and positions that follow from it."""
    decoder = decoder_of(source)
    return dict(given) if decoder is None else completed(source, decoder, given)


def fit_inputs(
    source: Source, given: Mapping[str, Any], needed: Sequence[str], any_batch: bool = False
) -> Inputs:
    """Validate and cast the `needed` inputs, and drop the others.

    What a decoder lacks is `filled_in`. A fixed batch of 1 may be given several samples. With
    `any_batch`, a fixed batch of any size may be given any number.
    """
    if any(given.get(name) is None for name in needed):
        given = filled_in(source, given)
        _check_given(source, given, needed)
    inputs = Inputs()
    # A decoder's many caches are alike, and checking each would slow its steps down.
    declarations, passed = _declarations(source), set()
    for name in needed:
        if (array := given.get(name)) is None:
            continue
        is_array = type(array) in (np.ndarray, DeviceArray)
        form = (declarations.get(name, name), array.shape, array.dtype) if is_array else None
        if form in passed:
            inputs.arrays[name] = array
            continue
        try:
            inputs.arrays[name] = _fit(source, source.values[name], array, inputs, any_batch)
        except InputError as error:
            raise InputError(f"{error}\n{expected(source)}") from None
        if is_array and inputs.arrays[name] is array and name not in inputs.mismatched_batch:
            passed.add(form)
    counts = {inputs.arrays[name].shape[axis] for name, axis in inputs.mismatched_batch.items()}
    if len(counts) > 1:
        raise InputError(
            f"the inputs differ in their number of samples: {listing(sorted(counts))}."
        )
    for name, axis in inputs.mismatched_batch.items():
        size = (facts.shape_of(source.values[name]) or ())[axis]
        assert isinstance(size, int)
        inputs.split = BatchSplit(inputs.arrays[name].shape[axis], size)
    return inputs


def _declarations(source: Source) -> dict[str, int]:
    """A number for each input, which those of one type and shape share."""
    if _declarations not in source.memo:
        numbers: dict[Any, int] = {}
        source.memo[_declarations] = {
            name_of(x): numbers.setdefault((repr(x.type), facts.shape_of(x)), len(numbers))
            for x in source.standard.graph.inputs
        }
    found: dict[str, int] = source.memo[_declarations]
    return found


def _check_given(source: Source, given: Mapping[str, Any], needed: Sequence[str]) -> None:
    optional = {n for n in needed if isinstance(source.values[n].type, ir.OptionalType)}
    missing = [name for name in needed if given.get(name) is None and name not in optional]
    if missing and (decoder := decoder_of(source)) is not None:
        # The others may follow from these.
        missing = [name for name in missing if name not in decoder.filled] or missing
    if missing:
        raise InputError(
            f"no value was given for {listing(map(repr, missing))}.\n{expected(source)}"
        )


def _fit(source: Source, value: ir.Value, given: Any, inputs: Inputs, any_batch: bool) -> Any:
    name, kind = name_of(value), value.type
    what = f"input {name!r}"
    if kind is None or kind.dtype is None:
        return given
    if isinstance(kind.elem_type if isinstance(kind, ir.OptionalType) else kind, ir.SequenceType):
        if not isinstance(given, list | tuple):
            raise InputError(f"{what} is not a list of arrays.")
        items = [cast(item, kind.dtype, f"an element of {what}") for item in given]
        if not all(fits(item.shape, run_shape(value, inputs)) for item in items):
            raise InputError(f"the elements of {what} do not all fit {signature(value)}.")
        return items
    shape = facts.shape_of(value)
    stays = isinstance(given, DeviceArray) and _needs_no_change(given, value)
    array = given if stays else cast(given, kind.dtype, what)
    if getattr(given, "dtype", None) == np.uint8 and facts.is_float(value) and array.ndim > 2:
        inputs.notes.append(
            f"{name!r} was cast from uint8 as it is, neither scaled nor normalised."
        )
    if shape is None:
        return array
    given_shape = array.shape
    if array.ndim == len(shape) - 1:
        axis = input_axis(source, name)
        if isinstance(shape[axis], dims.Sym) or shape[axis] == 1:
            array = np.expand_dims(array, axis)
    elif not shape and array.shape == (1,):
        array = array.reshape(())
    if array.ndim != len(shape):
        raise _misfit(value, given_shape)
    for axis, (dim, size) in enumerate(zip(shape, array.shape, strict=True)):
        if isinstance(dim, dims.Sym):
            inputs.names_agree &= inputs.sizes.setdefault(str(dim), size) == size
        elif dim != size:
            if not (size and (any_batch or dim == 1) and axis == source.axes.batch(value)):
                raise _misfit(value, given_shape)
            inputs.mismatched_batch[name] = axis
    return array


def _misfit(value: ir.Value, shape: Sequence[int]) -> InputError:
    return InputError(
        f"input {value.name!r} has shape {list(shape)}, which does not fit {signature(value)}."
    )


def _needs_no_change(array: DeviceArray, value: ir.Value) -> bool:
    """Whether an array has the type and sizes of an input, and so can stay on its device."""
    shape = facts.shape_of(value)
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return (
        value.dtype is not None and array.dtype == value.dtype.numpy() and fits(array.shape, sizes)
    )


def run_shape(value: ir.Value, inputs: Inputs) -> list[int | None] | None:
    """The shape that a tensor has for these inputs, as far as it is known."""
    shape = facts.shape_of(value)
    if shape is None:
        return None
    known = inputs.sizes.keys() if inputs.names_agree else set()
    return [dims.evaluate(d, inputs.sizes) if dims.symbols(d) <= known else None for d in shape]


def fits(shape: Sequence[int], wanted: Sequence[int | None] | None) -> bool:
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(
        w in (None, s) for s, w in zip(shape, wanted, strict=True)
    )
