"""A store's `manifest.json`, which identifies its run."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from graphtap.errors import InputError
from graphtap.formats.files import atomic
from graphtap.inputs.sample_axis import SampleLayout
from graphtap.runs.sample_probe import TensorLayouts

NAME = "manifest.json"
FORMAT, VERSION = "graphtap-store", 1
_REPLACE = "`--overwrite` (`overwrite=True`) makes the store anew."


@dataclass
class Manifest:
    """The contents of a manifest. `docs/store.md` describes each field."""

    model: str
    # Of the `model`, the `plan`, the `samples` and the `preprocessing`.
    fingerprints: dict[str, str | None]
    batch_size: int | None
    dtype: str | None
    # An iterable tells these only when it ends.
    samples: int | None
    batches: int | None
    reduce: str | None = None
    classes: list[str] = field(default_factory=list)
    # The names in `values` and in `grads`, in forward order.
    tensors: dict[str, list[str]] = field(default_factory=dict)
    # The tensors that leave each layer.
    layers: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    expected_bytes: int | None = None
    # The layers and patterns that stand for one tensor, with its name.
    aliases: dict[str, str] = field(default_factory=dict)
    # Stored as `survey`.
    layouts: TensorLayouts = field(default_factory=TensorLayouts)

    def differences(self, other: Manifest) -> list[str]:
        """The ways in which `other` is another run, in words."""
        about = {"samples": "data set", "plan": "plan (selection, reduction, objective or patches)"}
        found = [
            about.get(key, key)
            for key, own in self.fingerprints.items()
            if other.fingerprints.get(key) != own
        ]
        if self.batch_size != other.batch_size:
            found.append(f"batch size ({self.batch_size})")
        if self.dtype != other.dtype:
            found.append(f"dtype ({self.dtype or 'unchanged'})")
        return found

    def write(self, folder: Path) -> None:
        layouts, constants = self.layouts.layouts, self.layouts.constants
        survey = [[*key, it and asdict(it), constants.get(key)] for key, it in layouts.items()]
        own = {key: value for key, value in vars(self).items() if key != "layouts"}
        content = {"format": FORMAT, "version": VERSION, **own, "survey": survey}
        with atomic(folder / NAME) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def _content(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{folder} is not a graphtap store: it has no {NAME}.") from None
    except OSError as cause:
        raise InputError(f"{path} cannot be read: {cause.strerror}.") from cause
    except (ValueError, RecursionError) as cause:
        hint = f" {_REPLACE}" if is_ours(folder) or is_blank(folder) else ""
        raise InputError(f"{path} cannot be read: {cause}.{hint}") from cause
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise InputError(f"{path} is not graphtap's, so {folder} is not a store.")
    return content


def is_ours(folder: Path) -> bool:
    """Whether a folder has a manifest that graphtap wrote, even one that has been cut short."""
    path = folder / NAME
    pattern = rb'"format"\s*:\s*"%b"' % FORMAT.encode()
    return path.is_file() and re.search(pattern, path.read_bytes()) is not None


def is_blank(folder: Path) -> bool:
    """Whether the manifest holds nothing, as after a power cut or on a full disk."""
    return not (folder / NAME).read_bytes().strip(b"\0 \t\r\n")


def read(folder: Path) -> Manifest:
    content = _content(folder)
    try:
        if (version := content.pop("version")) > VERSION:
            raise InputError(
                f"{folder} has format version {version}, and this graphtap reads up to {VERSION}. "
                "Upgrade graphtap."
            )
        found = TensorLayouts()
        for section, name, layout, constant in content.pop("survey"):
            found.layouts[section, name] = None if layout is None else _layout(layout)
            if constant:
                found.constants[section, name] = constant
        known = {key: x for key, x in content.items() if key in Manifest.__dataclass_fields__}
        return _checked(Manifest(**known, layouts=found))
    except (LookupError, TypeError, ValueError, AttributeError) as cause:
        raise InputError(f"{folder / NAME} is damaged: {cause!r:.200}. {_REPLACE}") from cause


def _checked(found: Manifest) -> Manifest:
    """The manifest, if its fields have the types that the format gives them."""
    counts = (found.batch_size, found.samples, found.batches, found.expected_bytes)
    if not all(count is None or (isinstance(count, int) and count >= 0) for count in counts):
        raise TypeError("a count is not a whole number")
    lists = (found.classes, found.notes, *found.tensors.values(), *found.layers.values())
    lists += (list(found.aliases.values()),)
    if not all(isinstance(x, list) and all(isinstance(name, str) for name in x) for x in lists):
        raise TypeError("names or notes are not a list of texts")
    if not isinstance(found.fingerprints, dict) or not found.fingerprints:
        raise TypeError("there are no fingerprints")
    return found


def _layout(record: dict[str, Any]) -> SampleLayout:
    layout = SampleLayout(**record)
    numbers = (layout.axis, layout.listed, layout.runs, *(layout.shape or ()))
    if layout.merged not in (None, "outer", "inner") or not all(
        isinstance(n, int) for n in numbers
    ):
        raise ValueError("a tensor's layout is unknown")
    if layout.shape is not None and not 0 <= layout.axis < len(layout.shape) + (not layout.merged):
        raise ValueError("a tensor's axis of samples is outside its shape")
    return layout if layout.shape is None else replace(layout, shape=tuple(layout.shape))
