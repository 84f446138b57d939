"""Finds the files that came with a model, such as its tokenizer and its configuration."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from graphtap.formats.source import Source


def beside(source: Source, name: str) -> Path | None:
    """The file of this name that came with the model."""
    if not source.files:
        return None
    model = source.files[0]
    found = _near(model, name)
    if found is None and model.is_symlink():
        # A link to a model has left the other files behind.
        return _near(model.parent / model.readlink(), name)
    return found


def _near(model: Path, name: str) -> Path | None:
    folders = [model.parent]
    # Hugging Face repositories keep their ONNX files one folder down.
    if model.absolute().parent.name == "onnx":
        folders.append(model.absolute().parent.parent)
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def optional_settings(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is missing or holds none."""
    try:
        found = json.loads(path.read_text("utf-8-sig")) if path else None
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def genai_settings(source: Source, *keys: str) -> dict[str, Any]:
    """The object under these keys in onnxruntime-genai's `genai_config.json`, or an empty one."""
    found: Any = optional_settings(beside(source, "genai_config.json"))
    for key in keys:
        found = found.get(key)
        if not isinstance(found, dict):
            return {}
    return dict(found)
