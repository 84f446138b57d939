"""The inputs of two decoders, which may differ in their names, caches and side of padding."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.analysis.diff.activations.opening import OpenedSide
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.inputs import decoder_inputs, examples, feeds
from graphtap.inputs.decoders import Decoder, as_decoder, decoder_of
from graphtap.model import Model


def is_prompt(given: Any, *sides: OpenedSide) -> bool:
    """Whether a string is a text for these models, and not the path of a data set."""
    sources = [side.source for side in sides if isinstance(side, Model)]
    if not isinstance(given, str) or not sources or examples.takes_no_text(sources[0]):
        return False
    is_path_like = len(given.split()) == 1 and ("/" in given or Path(given).suffix[1:].isalnum())
    return not (os.path.exists(given) or is_path_like)


def for_both(a: OpenedSide, b: OpenedSide, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with every input of either decoder that follows from the tokens."""
    sources = [side.source for side in (a, b) if isinstance(side, Model)]
    found = dict(given)
    if not any(map(decoder_of, sources)):
        return found
    # Without a cache or a configuration, a model is a decoder by being compared with one.
    roles = [(x, decoder) for x in sources if (decoder := decoder_of(x) or as_decoder(x))]
    first = next(((source, x) for source, x in roles if x.data in given), None)
    if first is None:
        return found
    if len({bool(decoder.windows) for _, decoder in roles}) > 1:
        raise InputError(
            "only one side keeps its caches as sliding windows, so they cannot be compared. For "
            f"that side, {decoder_inputs.WITHOUT_WINDOWS}."
        )
    if len({decoder.padding_side for _, decoder in roles}) > 1:
        found = _padded_on_the_right(*first, found)
    for source, decoder in roles:
        found = _renamed(first[1], decoder, found) | found
        found = decoder_inputs.completed(source, decoder, found)
    return found


def _renamed(old: Decoder, new: Decoder, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of one decoder, under the names that another has for them."""
    found = {new.data: given[old.data]} if old.takes_ids == new.takes_ids else {}
    if old.encoder_states in given and new.encoder_states:
        found[new.encoder_states] = given[old.encoder_states or ""]
    for own, other in ((old.mask, new.mask), (old.encoder_mask, new.encoder_mask)):
        if own and other and own.name in given and np.ndim(given[own.name]) == 2:
            queries = np.shape(given[old.data])[1] if own is old.mask else None
            found[other.name] = decoder_inputs.as_mask(other, own.real(given[own.name]), queries)
    held = [given[name] for name in old.caches if name in given and np.size(given[name])]
    if len(held) == len(new.caches):
        found |= zip(new.caches, held, strict=True)
    return found


def _padded_on_the_right(source: Source, decoder: Decoder, given: dict[str, Any]) -> dict[str, Any]:
    """The prompts with their padding moved behind them, where one run of any decoder ignores it."""
    mask, data = decoder.mask, feeds.as_array(given[decoder.data], decoder.data)
    if mask is None or mask.name not in given or np.ndim(given[mask.name]) < 2:
        return given
    real = mask.real(given[mask.name])
    if real.shape != data.shape[:2] or real.all():
        return given
    order = np.arange(len(real))[:, None], np.argsort(~real, axis=1, kind="stable")
    made = decoder_inputs.of_real_tokens(source, decoder, real[order], real.shape[1])
    return given | made | {decoder.data: data[order]}
