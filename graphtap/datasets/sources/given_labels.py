"""The arguments `labels` and `ids` of a data set: values, or the file or folder that has them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.sources import (
    arrays,
    arrow,
    boxes,
    folders,
    label_tables,
    tables,
)
from graphtap.datasets.sources.arrays import as_plain, check_count
from graphtap.datasets.sources.labels import Labels, from_cells
from graphtap.datasets.sources.opening import is_path
from graphtap.formats.array_file import READ_SUFFIXES
from graphtap.inputs.input_files import read_one


def read(given: Any, samples: label_tables.SampleNames) -> Labels:
    if (found := boxes.read(given, samples.files)) is not None:
        assert found.boxes is not None
        check_count(len(found.boxes.rows), samples.count or len(found.boxes.rows), "lists of boxes")
        return found
    if not is_path(given):
        return as_labels(given)
    path = Path(given)
    if os.path.isdir(path) and (names := samples.files or samples.ids):
        return label_tables.masks_in(path, names, are_files=samples.files is not None)
    if path.suffix.lower() in (*tables.SUFFIXES, *arrow.SUFFIXES):
        return label_tables.read_labels(path, samples)
    if path.suffix.lower() == ".npy":
        return as_labels(next(iter(arrays.from_file(path).values())))
    values = read_one(str(given), "labels")
    named = arrays.from_file(path) if path.suffix.lower() in READ_SUFFIXES else {}
    keys = {
        key: as_plain(np.asarray(named[key]))
        for key in arrays.ID_KEYS
        if key in named and len(named) > 1 and named[key].shape == np.shape(values)[:1]
    }
    if not keys:
        return as_labels(values)
    # Arrays of ids and labels are a table too.
    table = tables.TextTable(path, keys, list(range(1, len(values) + 1)))
    key, rows = label_tables.matching_rows(table, "", samples)
    found = as_labels(values if rows is None else values[rows])
    if key is not None and rows is None and samples.count is None:
        found.row_of = label_tables.RowFinder(table, key)
    found.notes += table.notes
    return found


def as_labels(given: Any) -> Labels:
    if isinstance(given, list) and given and all(isinstance(cell, list) for cell in given):
        has_names = any(isinstance(item, str) for cell in given for item in cell)
        if has_names or len(set(map(len, given))) > 1:
            return from_cells(given, "label {}".format)
    values = arrays.lazy(given, "`labels`")
    if values.dtype.kind not in "OUS":
        return Labels(values)
    cells = as_plain(values)
    if cells and all(isinstance(cell, str) and folders.is_sample_file(cell) for cell in cells):
        return Labels(cells)
    return from_cells(cells, "label {}".format)


def read_ids(path: Path) -> tuple[Any, list[str]]:
    if path.suffix.lower() in tables.SUFFIXES:
        return label_tables.read_ids(path)
    return read_one(str(path), "ids"), []
