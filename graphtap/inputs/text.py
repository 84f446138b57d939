"""Texts as token numbers, through the `tokenizer.json` that came with a model."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.files import head
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.inputs import feeds
from graphtap.inputs.companion_files import beside
from graphtap.inputs.sample_axis import input_axis

FILE = "tokenizer.json"
_PADS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
# The first that an input's name matches says which field of an encoding it takes.
_ROLES = (
    ("past|cache|decoder", None),
    ("mask", "attention_mask"),
    ("type|segment", "type_ids"),
    ("position", "positions"),
    ("", "ids"),
)


def find_tokenizer(source: Source) -> Path:
    found = beside(source, FILE)
    if found is None:
        raise InputError(
            f"text needs the model's {FILE}, and there is none beside {source.name}. Give it with "
            "`--tokenizer FILE` (`preprocess=` in Python)."
        )
    return found.absolute()


def _load(given: Any) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as cause:
        raise InputError('text needs a tokenizer: `pip install "graphtap[text]"`.') from cause
    if not isinstance(given, str | os.PathLike):
        # A copy, since its padding is about to change.
        return Tokenizer.from_str(getattr(given, "backend_tokenizer", given).to_str())
    head(Path(given), InputError)
    try:
        return Tokenizer.from_str(Path(given).read_text("utf-8-sig"))
    except Exception as cause:
        raise InputError(f"{given} is not a tokenizer: {cause}") from cause


def _limit(given: Any) -> int | None:
    """The most tokens that the model takes, by the files beside its tokenizer."""
    found = [getattr(given, "model_max_length", None)]
    keys = {"tokenizer_config.json": "model_max_length", "config.json": "max_position_embeddings"}
    for name, key in keys.items() if isinstance(given, str | os.PathLike) else ():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            found.append(json.loads(Path(given).with_name(name).read_bytes())[key])
    # transformers writes 1e30 for no limit.
    return min((n for n in found if isinstance(n, int) and 0 < n < 2**31), default=None)


class TextFitter:
    """Turns texts into a model's inputs, padded to the longest, with samples on the first axis."""

    def __init__(self, source: Source, needed: Sequence[str], given: Any) -> None:
        self._fields = {name: _role(source, name) for name in needed}
        if list(self._fields.values()).count("ids") > 1:
            raise InputError(f"cannot tell which input takes the tokens.\n{feeds.expected(source)}")
        self.tokenizer = tokenizer = _load(given)
        value = source.values[needed[0]]
        length = (facts.shape_of(value) or (None, None))[
            1 - input_axis(source, topology.name_of(value))
        ]
        fixed = length if isinstance(length, int) else None
        cutting = tokenizer.truncation or {}
        limit = fixed or cutting.get("max_length") or _limit(given)
        if limit:
            tokenizer.enable_truncation(limit, direction=cutting.get("direction", "right"))
        known = (tokenizer.token_to_id(token) for token in _PADS)
        padding = tokenizer.padding or {"pad_id": next((n for n in known if n is not None), 0)}
        tokenizer.enable_padding(**{**padding, "length": fixed, "pad_to_multiple_of": None})
        self.about = "Texts are tokenised" + (f", and cut at {limit} tokens." if limit else ".")
        # Without a mask, the model would take padding for text.
        self._unpadded = not fixed and all(
            _field(value.name or "") != "attention_mask" for value in source.model.graph.inputs
        )

    def __call__(self, texts: Sequence[str]) -> dict[str, list[Array]]:
        try:
            encodings = self.tokenizer.encode_batch(list(texts))
        except Exception as cause:
            raise InputError(f"the tokenizer failed: {cause}") from cause
        return {
            name: [self._array(encoding, field) for encoding in encodings]
            for name, field in self._fields.items()
        }

    def _array(self, encoding: Any, field: str) -> Array:
        mask = np.array(encoding.attention_mask, np.int64)
        if field == "positions":
            array: Array = np.maximum(mask.cumsum() - 1, 0)
        else:
            array = np.array(getattr(encoding, field), np.int64)
        return array.compress(mask) if self._unpadded else array


def _field(name: str) -> str | None:
    return next(field for pattern, field in _ROLES if re.search(pattern, name, re.IGNORECASE))


def _role(source: Source, name: str) -> str:
    field = _field(name)
    if field is None or facts.rank_of(source.values[name]) not in (2, None):
        raise InputError(f"input {name!r} cannot be made from text.\n{feeds.expected(source)}")
    return field
