"""A store's `manifest.json`, which identifies its run."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from graphtap.errors import InputError
from graphtap.formats.files import atomic
from graphtap.inputs.sample_axis import SampleLayout
from graphtap.runs.sample_probe import TensorLayouts

NAME = "manifest.json"
FORMAT, VERSION = "graphtap-store", 1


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
    except (OSError, ValueError) as cause:
        raise InputError(f"{path} cannot be read: {cause}") from cause
    if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
        raise InputError(f"{path} is not graphtap's, so {folder} is not a store.")
    return content


def check_ours(folder: Path) -> None:
    _content(folder)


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
            found.layouts[section, name] = layout and _layout(layout)
            if constant:
                found.constants[section, name] = constant
        known = {key: x for key, x in content.items() if key in Manifest.__dataclass_fields__}
        return Manifest(**known, layouts=found)
    except (LookupError, TypeError, ValueError) as cause:
        raise InputError(f"{folder / NAME} is damaged: {cause!r:.200}") from cause


def _layout(record: dict[str, Any]) -> SampleLayout:
    layout = SampleLayout(**record)
    return layout if layout.shape is None else replace(layout, shape=tuple(layout.shape))
