"""Applies a model's chat template, which is Jinja code that came with it, in a sandbox."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from graphtap.errors import InputError
from graphtap.formats.text_file import read_text
from graphtap.inputs.companion_files import optional_settings

Conversation = Sequence[Mapping[str, Any]]
# transformers' own tag, which marks the assistant's turns for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def is_conversation(given: Any) -> bool:
    """Whether `given` is a list of messages, such as `{"role": "user", "content": "Hi"}`."""
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return is_list and all(isinstance(item, Mapping) and "role" in item for item in given)


def rendered(prompts: Sequence[str | Conversation], tokenizer: Any) -> list[str]:
    """Each prompt as the model expects it, up to the start of the answer. A text is the user's.

    `tokenizer` is the path of a `tokenizer.json`, or a tokenizer of transformers.
    """
    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    code, tokens = template_of(tokenizer)
    if not isinstance(code, str) or not code.strip():
        raise InputError(
            "the model has no chat template: none is in a chat_template.jinja or in the "
            "tokenizer_config.json beside its tokenizer. Leave out `--chat` (`chat=`)."
        )
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter would escape HTML.
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    code = _GENERATION_TAG.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", code)
    chats = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
    given = {**tokens, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        template = environment.from_string(code)
        return [template.render(given, messages=messages) for messages in chats]
    except (jinja2.TemplateError, ArithmeticError, RecursionError, TypeError, ValueError) as cause:
        raise InputError(f"the model's chat template failed: {cause!s:.300}") from cause


def template_of(tokenizer: Any) -> tuple[Any, dict[str, str]]:
    """A tokenizer's chat template, or None, and its special tokens."""
    return _from_files(tokenizer) if isinstance(tokenizer, Path) else _from_object(tokenizer)


def special_tokens(tokenizer: Path) -> dict[str, str]:
    """The text of `eos_token` and its like, from the files beside a tokenizer."""
    found = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, token in optional_settings(tokenizer.with_name(name)).items():
            text = token.get("content") if isinstance(token, dict) else token
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
    return found


def _from_files(tokenizer: Path) -> tuple[Any, dict[str, str]]:
    if (path := tokenizer.with_name("chat_template.jinja")).is_file():
        return read_text(path)[0], special_tokens(tokenizer)
    names = ("tokenizer_config.json", "chat_template.json")
    stored = (optional_settings(tokenizer.with_name(name)).get("chat_template") for name in names)
    code = next(filter(None, stored), None)
    if isinstance(code, list):
        named = {x.get("name"): x.get("template") for x in code if isinstance(x, dict)}
        code = named.get("default")
    return code, special_tokens(tokenizer)


def _from_object(tokenizer: Any) -> tuple[Any, dict[str, str]]:
    code = getattr(tokenizer, "chat_template", None)
    tokens = dict(getattr(tokenizer, "special_tokens_map", {}))
    return code.get("default") if isinstance(code, dict) else code, tokens


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    allowed = {key: layout[key] for key in ("indent", "separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
