"""Labels that give a sample any number of classes: multi-hot rows, or cells such as `a,b`."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from graphtap.datasets.sources.labels import Labels, from_lists
from graphtap.graph.facts import Array
from graphtap.plan import IGNORED_LABEL


def _parts(cell: str) -> list[str]:
    """The names in a cell, which may also be a list as Python prints it."""
    listed = cell.startswith("[") and cell.endswith("]")
    parts = (part.strip() for part in re.split("[,;|]", cell[1:-1] if listed else cell))
    return [part.strip("'\"") if listed else part for part in parts if part]


def are_multi_hot(values: Array) -> bool:
    """Whether rows hold only zeros and ones, and not just a single one each."""
    binary = values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all()
    return bool(binary and (values.sum(1) != 1).any())


def are_lists(labels: Labels) -> bool:
    """Whether class names are lists of names. "Paris, France" is not, since no part recurs."""
    parts = [set(_parts(name)) for name in labels.classes]
    uses = Counter(part for own in parts for part in own)
    return any(len(own) > 1 for own in parts) and 2 * sum(n > 1 for n in uses.values()) > len(uses)


def names_with_parts(labels: Labels) -> list[str]:
    """The class names that could be lists of names."""
    return [name for name in labels.classes if len(_parts(name)) > 1]


def as_multi_hot(labels: Labels) -> Labels:
    """Labels with a column for each class. Arrays that have columns already stay as they are."""
    if labels.multi or labels.values is None or isinstance(labels.values, list):
        return labels
    values = np.asarray(labels.values)
    if labels.classes and values.ndim == 1:
        cells = ["" if n == IGNORED_LABEL else labels.classes[n] for n in values]
    elif labels.cells and any(len(_parts(cell)) > 1 for cell in set(labels.cells)):
        cells = list(labels.cells)
    else:
        return labels
    return from_lists([_parts(cell) for cell in cells])
