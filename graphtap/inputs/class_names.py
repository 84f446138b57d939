"""The names of a model's classes: from its own description, or from the configuration beside it."""

from __future__ import annotations

import contextlib
import re

from graphtap.formats.description import KEY
from graphtap.formats.source import Source
from graphtap.inputs.companion_files import beside, optional_settings


def described_classes(source: Source) -> tuple[str, ...]:
    """The classes that the model was saved with, unless a rewrite has dropped their scores."""
    found = source.description
    return tuple(found.classes) if found.scores in source.values else ()


def class_names(source: Source) -> tuple[str, ...]:
    """The name of each class number. It is empty if the model does not say."""
    # The configuration beside a tuned or cut file is that of the model it was made from.
    if KEY in source.standard.metadata_props:
        return described_classes(source)
    written = optional_settings(beside(source, "config.json")).get("id2label")
    with contextlib.suppress(ValueError, AttributeError):
        named = {int(number): str(name) for number, name in (written or {}).items()}
        # transformers makes these up for a model that has no names.
        made_up = all(re.fullmatch(r"LABEL_\d+", name) for name in named.values())
        if not made_up and max(named) < 100 * len(named):
            return tuple(named.get(number, str(number)) for number in range(max(named) + 1))
    return ()
