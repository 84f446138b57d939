"""What a tuned or cut model says of itself: its classes, preprocessing and tokenizer.

It is JSON in the metadata of an ONNX model, or in a file beside an MXNet checkpoint.
`docs/files.md` gives the format.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from graphtap.errors import ModelError

KEY, VERSION = "graphtap.description", 1
CLASSIFICATION, MULTI_LABEL, REGRESSION = "classification", "multi-label", "regression"


@dataclass(frozen=True)
class Description:
    """What is not known is empty."""

    # What the tensor `scores` predicts, and the name of each of its classes.
    task: str = ""
    scores: str = ""
    classes: list[str] = field(default_factory=list)
    # The fields of a `Recipe`, and the sizes that were chosen for dynamic dimensions.
    images: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    # The fields of a `SavedTokenizer`, and whether texts went through its chat template.
    tokenizer: dict[str, Any] = field(default_factory=dict)
    chat: bool = False
    # The fields of an `AudioRecipe`.
    audio: dict[str, Any] = field(default_factory=dict)
    # The name of a Python function that prepared the samples. No file can hold the function.
    function: str = ""

    def to_json(self) -> str:
        known = {name: value for name, value in asdict(self).items() if value}
        return json.dumps({"version": VERSION, **known})


def parse(text: str, model: str) -> Description:
    """The description in `text`. To ignore one that cannot be read would give wrong answers."""
    try:
        data = json.loads(text)
        if data["version"] > VERSION:
            raise ModelError(
                f"{model} describes its classes and preprocessing in version {data['version']} of "
                f"the format, and this graphtap reads up to {VERSION}. Upgrade graphtap."
            )
        found = Description(**{f.name: data[f.name] for f in fields(Description) if f.name in data})
        for name, empty in vars(Description()).items():
            if type(getattr(found, name)) is not type(empty):
                raise TypeError(f"{name} is not a {type(empty).__name__}")
        if not all(isinstance(name, str) for name in found.classes):
            raise TypeError("a class is not a name")
        if not all(isinstance(size, int) and size > 0 for size in found.sizes.values()):
            raise TypeError("a size is not a positive number")
    except (ValueError, TypeError, LookupError, RecursionError) as cause:
        raise damaged(model, cause) from cause
    return found


def damaged(model: str, cause: Exception) -> ModelError:
    return ModelError(
        f"the description of {model} is damaged: {cause!s:.100}. Write the model again, or remove "
        f"its metadata entry {KEY} (for MXNet, the file NAME-graphtap.json)."
    )
