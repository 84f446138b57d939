"""Prompts as token ids, and what the files beside a decoder say about generating with it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.graph.facts import Array
from graphtap.inputs import examples, feeds, text
from graphtap.inputs.chat import special_tokens, template_of
from graphtap.inputs.companion_files import beside, genai_settings, optional_settings
from graphtap.inputs.decoders import Decoder
from graphtap.inputs.input_uses import table_rows


class Vocabulary:
    """A decoder's tokenizer and its special tokens. `given` replaces the tokenizer beside it."""

    def __init__(self, source: Source, decoder: Decoder, given: Any = None) -> None:
        if given is not None and not text.is_tokenizer(given):
            raise InputError(f"text needs a tokenizer or its tokenizer.json, not {given!r:.60}.")
        self._source, self._decoder = source, decoder
        self._given = Path(given) if isinstance(given, str | os.PathLike) else given
        files = (beside(source, name) for name in ("generation_config.json", "config.json"))
        generation, model = map(optional_settings, files)
        self._settings = [generation, genai_settings(source, "model"), model]
        self.notes: list[str] = []

    @functools.cached_property
    def _origin(self) -> Any:
        return text.find_tokenizer(self._source) if self._given is None else self._given

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return text.plain_tokenizer(self._source, self._origin)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer. Token ids need none, so it is None if the model came without one."""
        with contextlib.suppress(InputError) if self._given is None else contextlib.nullcontext():
            return self._tokenizer
        return None

    def _numbers(self, *keys: str) -> list[int]:
        """The first of these settings that any configuration has, as a list."""
        for found in (settings.get(key) for settings in self._settings for key in keys):
            numbers: list[Any] = found if isinstance(found, list) else [found]
            if numbers and all(isinstance(number, int) for number in numbers):
                return numbers
        return []

    @property
    def end_tokens(self) -> list[int]:
        if (configured := self._numbers("eos_token_id")) or self.tokenizer is None:
            return configured
        origin = self._origin
        own = special_tokens(origin) if isinstance(origin, Path) else template_of(origin)[1]
        token = own.get("eos_token") or getattr(origin, "eos_token", None)
        number = self.tokenizer.token_to_id(token) if token else None
        return [] if number is None else [number]

    @property
    def pad_token(self) -> int:
        size = self._size or 2**31
        return next((n for n in self._numbers("pad_token_id") if 0 <= n < size), 0)

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model has positions for."""
        keys = ["context_length", "max_target_positions", "max_position_embeddings"]
        # T5's positions are relative, and its `n_positions` is no limit.
        keys += [] if self._decoder.reads_encoder else ["n_positions"]
        return next(iter(self._numbers(*keys)), None)

    @functools.cached_property
    def _size(self) -> int | None:
        return table_rows(self._source.values[self._decoder.data])

    def prompts(self, given: Any, chat: bool = False) -> tuple[list[Array], bool]:
        """The token ids of each prompt, and whether they were given as a batch.

        The decoder of an encoder's output starts at its start token, and needs no prompt.
        """
        start = self._numbers("decoder_start_token_id")[:1] if self._decoder.reads_encoder else []
        if given is None and not start:
            raise InputError(
                "generating needs a prompt: a text (`--text`), or token ids, such as a start token."
            )
        is_text = given is None or any(map(examples.is_unprepared, examples.as_items(given)))
        special = not self._decoder.reads_encoder
        rows, is_batch = self.ids([] if given is None else given, "prompt", chat, special)
        if is_text:
            rows = [
                row if list(row[:1]) == start else np.r_[start, row].astype(np.int64)
                for row in rows
            ]
        if not all(map(len, rows)):
            raise InputError("a prompt is empty. Give at least one token.")
        return rows, is_batch

    def ids(
        self, given: Any, what: str, chat: bool = False, special: bool = False
    ) -> tuple[list[Array], bool]:
        """Rows of token ids from texts or ids, and whether they were given as a batch."""
        items: Any = examples.as_items(given)
        if items and all(map(examples.is_unprepared, items)):
            is_batch = items[0] is not given
            texts, notes = examples.read_texts([self._path_or_text(item) for item in items])
            self.notes += notes
            encodings = text.encode(self._tokenizer, self._origin, texts, chat, special)
            items = [encoding.ids for encoding in encodings]
        elif chat:
            raise InputError("a chat template is for texts, and none were given.")
        else:
            items = given if isinstance(given, list | tuple) else feeds.as_array(given, what)
            is_batch = np.iterable(items) and np.iterable(next(iter(items), None))
            items = items if is_batch else [items]
        return [self._row(item, what) for item in items], is_batch

    def _path_or_text(self, item: Any) -> Any:
        is_file = examples.is_file(self._source, item)
        return (
            Path(item)
            if is_file and (not isinstance(item, str) or examples.are_texts([item]))
            else item
        )

    def _row(self, given: Any, what: str) -> Array:
        row = feeds.as_array(given, f"the {what}")
        if row.ndim > 1 or (row.size and row.dtype.kind not in "iu"):
            raise InputError(
                f"the {what} is a text, texts, or token ids, not {given!r:.60}. Other inputs of "
                "the model go in `inputs`."
            )
        row = row.astype(np.int64).reshape(-1)
        if (wrong := row[(row < 0) | (row >= (self._size or 2**63 - 1))]).size:
            known = f"0 to {self._size - 1}" if self._size else "from 0"
            raise InputError(f"the {what} has the token {wrong[0]}, and the model's are {known}.")
        return row

    def text(self, ids: Sequence[int] | Array) -> str | None:
        """What some tokens say, without the special ones. None without a tokenizer."""
        return None if self.tokenizer is None else str(self.tokenizer.decode(list(map(int, ids))))

    def continuation(self, prompt: Array, new: Array) -> str | None:
        """The text that `new` adds to a prompt. Alone, it might lose its leading space."""
        before, whole = self.text(prompt[-4:]), self.text(np.r_[prompt[-4:], new])
        if before is None or whole is None or not whole.startswith(before):
            return self.text(new)
        return whole.removeprefix(before)
