"""Texts as token numbers, through the `tokenizer.json` that came with a model."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.description import damaged
from graphtap.formats.files import head
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.graph.padding.mask import Mask, RealIf
from graphtap.inputs import chat, feeds
from graphtap.inputs.companion_files import beside, optional_settings
from graphtap.inputs.decoders import Decoder, decoder_of
from graphtap.inputs.input_uses import mask_entries, mask_in
from graphtap.inputs.sample_axis import input_axis

T = TypeVar("T")
_SETTINGS_FILES = ("config.json", "special_tokens_map.json", "tokenizer_config.json")
FILE = "tokenizer.json"
_PADS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
# The classes of transformers that pad on the left unless their files say otherwise.
_LEFT_PADDING = ("CodeLlama", "Cohere", "Ergo", "Gemma", "Llama", "Siglip2", "XLNet")
# The first that an input's name matches says which field of an encoding it takes.
_ROLES = (
    ("past|cache|decoder", None),
    ("mask", "attention_mask"),
    ("type|segment", "type_ids"),
    ("position", "positions"),
    ("", "ids"),
)
_RAISED = "¹²³⁴⁵⁶⁷⁸⁹"


@dataclasses.dataclass(frozen=True, eq=False)
class SavedTokenizer:
    """The tokenizer in a model's description, with the attributes of one of transformers."""

    # The content of its `tokenizer.json`.
    json: str = dataclasses.field(repr=False)
    model_max_length: int | None = None
    padding_side: str | None = None
    truncation_side: str | None = None
    pad_token: str | None = None
    chat_template: str | None = None
    special_tokens_map: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def to_str(self) -> str:
        return self.json


def saved_form(given: Any) -> SavedTokenizer:
    """A tokenizer with the settings that lie beside it, as plain data."""
    if isinstance(given, SavedTokenizer):
        return given
    tokenizer, settings = load_tokenizer(given), _settings(given)
    template, tokens = chat.template_of(Path(given) if isinstance(given, str) else given)
    return SavedTokenizer(
        tokenizer.to_str(),
        _limit(tokenizer, settings),
        _padding(tokenizer, settings)["direction"],
        settings.get("truncation_side"),
        settings.get("pad_token"),
        template,
        {key: token for key, token in tokens.items() if isinstance(token, str)},
    )


def _saved_tokenizer(source: Source) -> SavedTokenizer | None:
    if SavedTokenizer not in source.memo:
        plain = source.description.tokenizer
        try:
            source.memo[SavedTokenizer] = SavedTokenizer(**plain) if plain else None
        except TypeError as cause:
            raise damaged(source.name, cause) from cause
    found: SavedTokenizer | None = source.memo[SavedTokenizer]
    return found


def is_tokenizer(given: Any) -> bool:
    if isinstance(given, SavedTokenizer):
        return True
    if isinstance(given, str | os.PathLike):
        return os.fspath(given).lower().endswith(".json")
    return hasattr(getattr(given, "backend_tokenizer", given), "encode_batch")


def find_tokenizer(source: Source) -> Path | SavedTokenizer:
    """The tokenizer that the model was saved with, or else the file beside it."""
    if (saved := _saved_tokenizer(source)) is not None:
        return saved
    found = beside(source, FILE)
    if found is None:
        raise InputError(
            f"text needs the model's {FILE}, and there is none beside {source.name}. Give it with "
            "`--tokenizer FILE` (`preprocess=` in Python)."
        )
    return found.absolute()


def tokenizer_beside(source: Source, given: Any = None) -> Any:
    """The tokenizer that was given, or else the model's own if it can be read, or else None."""
    if given is not None:
        return plain_tokenizer(source, given)
    with contextlib.suppress(InputError):
        return plain_tokenizer(source, find_tokenizer(source))
    return None


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token as the text that it stands for, with its leading space. Else as its number."""

    def text(number: int) -> str:
        known = tokenizer is not None and number >= 0
        piece = tokenizer.id_to_token(number) if known else None
        if piece is None:
            return str(number)
        decoded = tokenizer.decode([number], skip_special_tokens=False)
        # A token may be a part of a character.
        if "\ufffd" in decoded:
            return str(piece)
        return f" {decoded}" if piece.startswith("▁") and decoded[:1] != " " else decoded or piece

    return [text(int(number)) for number in ids]


def token_labels(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """As `token_texts`, but tokens that share a character show it with their number: 東¹ 東²."""
    labels, start = token_texts(tokenizer, ids), 0
    while tokenizer is not None and start < len(ids):
        ends = range(start + 1, min(start + len(_RAISED), len(ids)) + 1)
        runs = (ids[start:end] for end in ends if min(ids[start:end]) >= 0)
        texts = ((len(run), tokenizer.decode(run, skip_special_tokens=False)) for run in runs)
        count, whole = next((found for found in texts if "\ufffd" not in found[1]), (1, ""))
        if count > 1:
            labels[start : start + count] = [
                (whole.strip() if at else whole) + _RAISED[at] for at in range(count)
            ]
        start += count
    return labels


def load_tokenizer(given: Any) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as cause:
        raise InputError('text needs a tokenizer: `pip install "graphtap[text]"`.') from cause
    if not hasattr(Tokenizer, "enable_padding"):
        raise InputError(
            "text needs a version of tokenizers before 1.0, which has another interface: "
            '`pip install "tokenizers<1"`.'
        )
    if not isinstance(given, str | os.PathLike):
        # A copy, since its padding is about to change.
        return Tokenizer.from_str(getattr(given, "backend_tokenizer", given).to_str())
    head(Path(given), InputError)
    try:
        return Tokenizer.from_str(Path(given).read_text("utf-8-sig"))
    except Exception as cause:
        raise InputError(f"{given} is not a tokenizer: {cause}") from cause


def _settings(given: Any) -> dict[str, Any]:
    """What transformers keeps outside `tokenizer.json`: on its object, or in files beside it."""
    if not isinstance(given, str | os.PathLike):
        keys = ("model_max_length", "padding_side", "truncation_side", "pad_token")
        return {key: getattr(given, key, None) for key in keys}
    model, tokens, own = (
        optional_settings(Path(given).with_name(name)) for name in _SETTINGS_FILES
    )
    pad = own.get("pad_token") or tokens.get("pad_token")
    return {
        "model_max_length": own.get("max_len"),
        **own,
        "pad_token": pad.get("content") if isinstance(pad, dict) else pad,
        "max_position_embeddings": model.get("max_position_embeddings"),
    }


def _length(number: Any) -> int | None:
    # transformers writes 1e30 for no limit.
    return int(number) if isinstance(number, int | float) and 1 <= number < 2**31 else None


def _side(*choices: Any) -> str:
    return next((side for side in choices if side in ("left", "right")), "right")


def _limit(tokenizer: Any, settings: Mapping[str, Any]) -> int | None:
    """The most tokens that the model takes.

    A length in `tokenizer.json` is whatever its last call used, so the configured one comes first.
    """
    own = _length(settings.get("model_max_length")) or (tokenizer.truncation or {}).get(
        "max_length"
    )
    return min(filter(None, (own, _length(settings.get("max_position_embeddings")))), default=None)


def _padding(tokenizer: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `enable_padding`.

    A store's fingerprint hashes them, so only what changes the inputs is changed.
    """
    known = (tokenizer.token_to_id(token) for token in _PADS)
    padding = tokenizer.padding or {"pad_id": next((n for n in known if n is not None), 0)}
    token = settings.get("pad_token")
    number = tokenizer.token_to_id(token) if isinstance(token, str) else None
    if number not in (None, padding["pad_id"]):
        padding |= {"pad_id": number, "pad_token": token}
    family = re.sub("Tokenizer(Fast)?$", "", str(settings.get("tokenizer_class")))
    usual = "left" if family in _LEFT_PADDING else None
    side = _side(settings.get("padding_side"), padding.get("direction"), usual)
    return {**padding, "direction": side}


class TextFitter:
    """Turns texts into a model's inputs, padded to the longest, with samples on the first axis."""

    def __init__(self, source: Source, needed: Sequence[str], given: Any) -> None:
        inputs = {topology.name_of(value): value for value in source.standard.graph.inputs}
        self._given = Path(given) if isinstance(given, str | os.PathLike) else given
        if (decoder := decoder_of(source)) is not None and decoder.caches:
            needed = _made_from_text(decoder, needed)
            inputs = {name: inputs[name] for name in needed}
        masks = {name: mask_in(source, value) for name, value in inputs.items()}
        self._masks = {name: mask for name, mask in masks.items() if mask is not None}
        self._fields = {name: _role(source, name, masks[name]) for name in needed}
        ids = [name for name, field in self._fields.items() if field == "ids"]
        if len(ids) > 1:
            raise InputError(f"cannot tell which input takes the tokens.\n{feeds.expected(source)}")
        self.tokenizer = tokenizer = load_tokenizer(given)
        fixed = _fixed_length(source, (ids or needed)[0])
        # Without a mask, the model would take padding for text.
        masked = bool(self._masks) or "attention_mask" in map(_field, inputs)
        self._unpadded = not fixed and not masked
        settings = _settings(given)
        limit = fixed or _limit(tokenizer, settings)
        cut = _side(settings.get("truncation_side"), (tokenizer.truncation or {}).get("direction"))
        if limit:
            tokenizer.enable_truncation(limit, direction=cut)
        padding = _padding(tokenizer, {} if self._unpadded else settings)
        if any(mask.real_if is RealIf.WITHIN_LENGTH for mask in self._masks.values()):
            # A length can only say that the first tokens are real.
            padding["direction"] = "right"
        elif decoder is not None and (decoder.caches or decoder.padding_side == "right"):
            padding["direction"] = decoder.padding_side
        tokenizer.enable_padding(**{**padding, "length": fixed, "pad_to_multiple_of": None})
        kept = f"cut to their last {limit}" if cut == "left" else f"cut at {limit}"
        self.about = "Texts are tokenised" + (f", and {kept} tokens." if limit else ".")
        saved = _saved_tokenizer(source)
        self.overrides = saved is not None and vars(saved_form(given)) != vars(saved)
        if self.overrides:
            self.about += f" The tokenizer overrides the one that {source.name} was saved with."

    def identity(self) -> Any:
        """What decides the inputs, for a fingerprint: the tokenizer, and any unusual mask."""
        unusual = {
            name: entries
            for name, mask in self._masks.items()
            if (entries := mask_entries(mask, [True, False]).tolist()) != [1, 0]
            or _field(name) != "attention_mask"
        }
        return (self.tokenizer.to_str(), unusual) if unusual else self.tokenizer.to_str()

    def __call__(self, texts: Sequence[str]) -> dict[str, list[Array]]:
        return self.arrays(self.encode(texts))

    def encode(self, prompts: Sequence[Any], as_chat: bool = False) -> list[Any]:
        return encode(self.tokenizer, self._given, prompts, as_chat)

    def arrays(self, encodings: Sequence[Any]) -> dict[str, list[Array]]:
        return {
            name: [self._array(encoding, name, field) for encoding in encodings]
            for name, field in self._fields.items()
        }

    def _array(self, encoding: Any, name: str, field: str) -> Array:
        mask = np.array(encoding.attention_mask, np.int64)
        if (own := self._masks.get(name)) is not None:
            axes = [a for a in range(facts.rank_of(own.value) or 0) if a != own.batch_axis]
            return mask_entries(own, mask).reshape([-1 if a == own.token_axis else 1 for a in axes])
        if field == "positions":
            array: Array = np.maximum(mask.cumsum() - 1, 0)
        else:
            array = np.array(getattr(encoding, field), np.int64)
        return array.compress(mask) if self._unpadded else array


def fitter_for(source: Source, needed: Sequence[str], given: Any = None) -> TextFitter:
    """A fitter with this tokenizer, or the model's own."""
    given = find_tokenizer(source) if given is None else given
    return _kept(source, given, tuple(needed), lambda: TextFitter(source, needed, given))


def plain_tokenizer(source: Source, given: Any) -> Any:
    """A tokenizer that neither pads nor truncates."""

    def load() -> Any:
        tokenizer = load_tokenizer(given)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    return _kept(source, given, None, load)


def _kept(source: Source, tokenizer: Any, purpose: Hashable, make: Callable[[], T]) -> T:
    """What `make` gives from a tokenizer. Its files are read again only if they change."""
    key: Hashable = (tokenizer, purpose)
    if not isinstance(tokenizer, SavedTokenizer):
        if not isinstance(tokenizer, str | os.PathLike) or not os.path.isfile(tokenizer):
            return make()
        path = Path(tokenizer).absolute()
        files = (path, *map(path.with_name, _SETTINGS_FILES))
        key = (path, purpose, *(file.stat().st_mtime_ns for file in files if file.is_file()))
    if key not in source.memo:
        source.memo[key] = make()
    found: T = source.memo[key]
    return found


def encode(
    tokenizer: Any, origin: Any, prompts: Sequence[Any], as_chat: bool, special: bool = True
) -> list[Any]:
    """The encodings of texts or conversations. `origin` is what the tokenizer was loaded from."""
    if as_chat or any(map(chat.is_conversation, prompts)):
        # The template writes the special tokens itself.
        prompts, special = chat.rendered(prompts, origin), False
    try:
        return list(tokenizer.encode_batch(list(prompts), add_special_tokens=special))
    except Exception as cause:
        raise InputError(f"the tokenizer failed: {cause}") from cause


def _made_from_text(decoder: Decoder, needed: Sequence[str]) -> list[str]:
    """The inputs that the tokenizer must give. The others follow from those."""
    mask = decoder.mask
    plain = [mask.name] if mask is not None and facts.rank_of(mask.value) == 2 else []
    own = [name for name in needed if name not in decoder.filled]
    return list(dict.fromkeys([decoder.data, *own, *plain]))


def _field(name: str) -> str | None:
    return next(field for pattern, field in _ROLES if re.search(pattern, name, re.IGNORECASE))


def _role(source: Source, name: str, mask: Mask | None) -> str:
    """The field of an encoding that an input takes: a mask's by its use, others' by name."""
    field, shape = _field(name), facts.shape_of(source.values[name])
    if field is not None and mask is not None:
        others = (
            n for a, n in enumerate(shape or ()) if a not in (mask.batch_axis, mask.token_axis)
        )
        # A mask with a row for each query may have to be causal.
        field = "attention_mask" if all(size == 1 for size in others) else None
    elif shape is not None and len(shape) != 2:
        field = None
    if field is None:
        hint = " Give the encoder's output for it." if name.startswith("encoder") else ""
        raise InputError(
            f"input {name!r} cannot be made from text.{hint}\n{feeds.expected(source)}"
        )
    return field


def _fixed_length(source: Source, name: str) -> int | None:
    shape = facts.shape_of(source.values[name]) or ()
    length = shape[1 - input_axis(source, name)] if len(shape) == 2 else None
    return length if isinstance(length, int) else None
