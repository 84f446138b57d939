"""A store's pooled tensors as a pandas DataFrame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.plan import IGNORED_LABEL


def frame_of(
    ids: Sequence[Any], labels: Any, classes: Sequence[str], loss: Any, tensors: Mapping[str, Any]
) -> Any:
    """One row for each sample. `tensors` are columns of a store, by sample."""
    try:
        import pandas
    except ImportError as cause:
        raise InputError('this needs pandas: `pip install "graphtap[tables]"`.') from cause
    first: dict[str, Any] = {"id": list(ids)}
    if isinstance(labels, np.ndarray):
        first["label"] = _shown(labels, classes)
    if isinstance(loss, np.ndarray):
        first["loss"] = loss
    parts = [pandas.DataFrame(first)]
    for name, column in tensors.items():
        if None in column.shape or sum(size > 1 for size in column.shape[1:]) > 1:
            raise InputError(
                f"{name!r} is {column!r}, which is not pooled. Extract it with `--reduce mean` "
                "(`reduce=`), or leave it out with `select=`."
            )
        table = np.asarray(column).reshape(len(ids), -1)
        titles = [f"{name}.{n}" for n in range(table.shape[1])]
        parts.append(pandas.DataFrame(table, columns=titles))
    return pandas.concat(parts, axis=1)


def _shown(labels: Any, classes: Sequence[str]) -> list[Any]:
    """Each sample's label: by name where classes have names, and None where it has none."""
    if labels.ndim > 1 and len(classes) == labels.shape[1] and labels.dtype.kind == "f":
        return [[classes[n] for n in np.flatnonzero(row).tolist()] for row in labels]
    if labels.ndim > 1 or labels.dtype.kind != "i":
        return list(labels.tolist())
    known = labels.tolist()
    return [
        None if n == IGNORED_LABEL else classes[n] if 0 <= n < len(classes) else n for n in known
    ]
