"""Iterables of batches, such as a PyTorch DataLoader."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.datasets.sources.arrays import ID_KEYS, LABEL_KEYS
from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.inputs import feeds


def unpack(item: Any, source: Source, needed: Sequence[str]) -> tuple[Any, Any, Any]:
    """The inputs, labels and ids of one item."""
    names = [value.name for value in source.inputs]
    if isinstance(item, str | os.PathLike):
        raise InputError(
            f"an iterable gives batches, and this gave {item!r:.60}. Give files or texts as a "
            "list, as in `sorted(...)`."
        )
    if isinstance(item, Mapping):
        labels, ids = (_first(item, keys, names) for keys in (LABEL_KEYS, ID_KEYS))
        rest = {key: value for key, value in item.items() if key not in (labels, ids)}
        if len(rest) == 1 and not rest.keys() & set(names):
            (rest,) = rest.values()
        return rest, item.get(labels), item.get(ids)
    if not isinstance(item, tuple | list) or is_texts(item) or not item or np.isscalar(item[0]):
        return item, None, None
    spread = len(item) >= len(names) > 1 and hasattr(item[0], "shape")
    count = len(names) if spread else 1
    if len(item) > count + 2:
        raise InputError(
            f"a batch has {len(item)} parts. Give inputs, (inputs, labels) or "
            f"(inputs, labels, ids).\n{feeds.expected(source)}"
        )
    labels, ids = (*item[count:], None, None)[:2]
    return tuple(item[:count]) if spread else item[0], labels, ids


def _first(item: Mapping[str, Any], keys: Sequence[str], inputs: Sequence[Any]) -> Any:
    return next((key for key in keys if key in item and key not in inputs), None)


def is_texts(item: Any) -> bool:
    return isinstance(item, tuple | list) and bool(item) and all(isinstance(x, str) for x in item)
