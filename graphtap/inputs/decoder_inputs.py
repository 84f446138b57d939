"""Makes the inputs of a decoder that follow from its tokens: caches, masks and positions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.padding.mask import Mask
from graphtap.graph.shapes.dims import Shape, Sym
from graphtap.graph.topology import name_of
from graphtap.inputs.caches import is_cross_attention
from graphtap.inputs.companion_files import genai_settings
from graphtap.inputs.decoders import Decoder
from graphtap.inputs.input_uses import mask_entries
from graphtap.inputs.sizes import required_sizes

_LENGTH_NAME = re.compile("past|seq|len", re.IGNORECASE)
WITHOUT_WINDOWS = "build the model with `--extra_options windowed_kv_cache=false`"


def completed(source: Source, decoder: Decoder, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with each input that it lacks and that follows from the others.

    Without a cache, the tokens are a prompt. Without a mask, none of them is padding.
    """
    found = {name: value for name, value in given.items() if value is not None}
    shape = _shape(found.get(decoder.data))
    if len(shape) not in ((1, 2) if decoder.takes_ids else (2, 3)):
        return found
    count, new = (1, *shape[: None if decoder.takes_ids else -1])[-2:]
    growing = [name for name in decoder.caches if not is_cross_attention(name)]
    if not any(name in found for name in growing):
        found |= _empty_caches(source, decoder, count, found)
    elif decoder.mask and decoder.mask.name not in found and decoder.windows.keys() >= {*growing}:
        raise InputError(
            f"the caches of {source.name} are sliding windows, which do not show how many tokens "
            f"came before. Give {decoder.mask.name!r} with them."
        )
    past = past_length(source, decoder, found)
    if decoder.switch is not None:
        flag = facts.shape_of(source.values[decoder.switch])
        found.setdefault(decoder.switch, np.full([1] * len(flag or ()), past > 0))
    real = np.ones((count, past + new), bool)
    if (mask := decoder.mask) is not None and mask.name in found:
        entries = np.asarray(found[mask.name])
        entries = entries[None] if entries.ndim == 1 else entries
        if entries.ndim != facts.rank_of(mask.value):
            return found
        real = mask.real(entries)
    if decoder.windows and (real.sum(1) < new).any():
        raise InputError(
            f"{source.name} has caches of a sliding window, with which ONNX Runtime takes no "
            f"padded prompts. Give one prompt at a time (`--batch-size 1`), or {WITHOUT_WINDOWS}."
        )
    found = of_real_tokens(source, decoder, real, new) | found
    states = _shape(found.get(decoder.encoder_states or ""))
    if decoder.encoder_mask is not None and len(states) in (2, 3):
        every = np.ones((1, *states[:-1])[-2:], bool)
        found.setdefault(decoder.encoder_mask.name, as_mask(decoder.encoder_mask, every, None))
    return found


def of_real_tokens(source: Source, decoder: Decoder, real: Array, new: int) -> dict[str, Array]:
    """The mask and the positions of a step with `new` tokens.

    `real` is samples × tokens, those of the cache first, and is False at padding.
    """
    found = {} if decoder.mask is None else {decoder.mask.name: as_mask(decoder.mask, real, new)}
    start = real.shape[1] - new
    for name in decoder.positions:
        if facts.rank_of(source.values[name]) == 1:
            found[name] = np.arange(start, start + new)
        else:
            found[name] = np.maximum(real.cumsum(1) - 1, 0)[:, start:]
    return found


def padded(rows: Sequence[Array], side: str, pad_id: int) -> tuple[Array, Array]:
    """Token ids as samples × tokens, and where they are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    real = real[:, ::-1].copy() if side == "left" else real
    ids = np.full(real.shape, pad_id, np.int64)
    ids[real] = np.concatenate(rows)
    return ids, real


def last_real(real: Array) -> Array:
    """The place of each sample's last real token."""
    places: Array = real.shape[1] - 1 - real[:, ::-1].argmax(1)
    return places


def past_length(source: Source, decoder: Decoder, inputs: Mapping[str, Any]) -> int:
    """The number of tokens in the caches among `inputs`."""
    for name in (name for name in decoder.caches if name not in decoder.windows):
        shape, declared = _shape(inputs.get(name)), facts.shape_of(source.values[name]) or ()
        axis = _token_axis(source, name)
        if axis is not None and len(shape) == len(declared) and not is_cross_attention(name):
            return shape[axis]
    return 0


def _shape(given: Any) -> tuple[int, ...]:
    try:
        return tuple(given.shape if hasattr(given, "shape") else np.shape(given))
    except ValueError:
        # The check of the inputs says what is wrong with a ragged list.
        return ()


def as_mask(mask: Mask, real: Array, queries: int | None) -> Array:
    """A mask in the model's convention. One with a row for each of `queries` is causal too."""
    shape = facts.shape_of(mask.value) or ()
    if len(shape) == 4:
        real = real[:, None, None]
        if queries is not None and shape[2] != 1:
            keys = np.arange(real.shape[-1])
            real = real & (keys <= keys[len(keys) - queries :, None])
    assert mask.value.dtype is not None
    return mask_entries(mask, real).astype(mask.value.dtype.numpy())


def _batch_axis(source: Source, name: str, shape: Shape) -> int:
    axis = source.axes.batch(source.values[name])
    # Five axes hold the keys and the values together.
    return int(len(shape) == 5) if axis is None else axis


def _token_axis(source: Source, name: str) -> int | None:
    """The axis along which a cache grows. A recurrent state has none."""
    shape = facts.shape_of(source.values[name]) or ()
    batch = _batch_axis(source, name, shape)
    free = [axis for axis, dim in enumerate(shape) if isinstance(dim, Sym) and axis != batch]
    named = [axis for axis in free if _LENGTH_NAME.search(str(shape[axis]).rpartition("[")[2])]
    able = named or free
    return len(shape) - 2 if len(shape) - 2 in able else next(iter(able), None)


def _empty_caches(
    source: Source, decoder: Decoder, count: int, given: Mapping[str, Any]
) -> dict[str, Array]:
    """A cache of no tokens for each input. A state of a fixed size is zeros."""
    states = _shape(given.get(decoder.encoder_states or ""))
    key = (_empty_caches, count, encoded := states[-2] if len(states) > 1 else 0)
    if key not in source.memo:
        # Only a merged graph computes the encoder's keys and values, and ignores these.
        names = (name for name in decoder.caches if decoder.switch or not is_cross_attention(name))
        values = (source.values[name] for name in names)
        source.memo[key] = {
            name_of(x): (_empty_shape(source, decoder, name_of(x), count, encoded), x.dtype.numpy())
            for x in values
            if x.dtype is not None and facts.shape_of(x) is not None
        }
    return {name: np.zeros(*form) for name, form in source.memo[key].items() if name not in given}


def _empty_shape(
    source: Source, decoder: Decoder, name: str, count: int, encoded: int
) -> list[int]:
    shape = facts.shape_of(source.values[name]) or ()
    batch, tokens = _batch_axis(source, name, shape), _token_axis(source, name)
    outputs = (output for output, fed in decoder.pairs.items() if fed == name)
    if tokens is None and any(_grows(source, shape, output) for output in outputs):
        raise InputError(
            f"the cache {name!r} has a fixed length, so it cannot start empty. Export "
            f"{source.name} with a dynamic past length, or give the caches as inputs."
        )
    sizes = {
        batch: count,
        tokens: encoded if is_cross_attention(name) else decoder.windows.get(name, 0),
    }
    return [sizes[a] if a in sizes else _fixed_size(source, name, a) for a in range(len(shape))]


def _grows(source: Source, shape: Shape, output: str) -> bool:
    after = facts.shape_of(source.values[output]) or shape
    node = source.values[output].producer()
    is_window = node is not None and node.op_type == "Slice" and len(shape) == 4
    return is_window or any(
        isinstance(a, int) and a != b and (isinstance(b, int) or "+" in str(b))
        for a, b in zip(shape, after, strict=False)
    )


def _fixed_size(source: Source, name: str, axis: int) -> int:
    """The number of heads or their size, which an exporter may have left open."""
    shape = facts.shape_of(source.values[name]) or ()
    if isinstance(dim := shape[axis], int):
        return dim
    if required_sizes not in source.memo:
        source.memo[required_sizes] = required_sizes(source, {})
    key = "head_size" if axis == len(shape) - 1 else "num_key_value_heads"
    size = source.memo[required_sizes].get(str(dim))
    size = size or genai_settings(source, "model", "decoder").get(key)
    if not isinstance(size, int):
        raise InputError(
            f"{source.name} does not show the size {str(dim)!r} of its cache {name!r}. Give the "
            "caches as inputs, with a length of 0."
        )
    return size
