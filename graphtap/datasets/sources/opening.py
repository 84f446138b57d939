"""Tells what kind of source a path or an object is, and opens it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphtap.datasets.sources import (
    arrays,
    arrow,
    columns,
    listings,
    tables,
)
from graphtap.datasets.sources.arrays import Arrays
from graphtap.errors import InputError, listing
from graphtap.formats.array_file import READ_SUFFIXES
from graphtap.formats.files import head
from graphtap.inputs import audio
from graphtap.inputs.image_files import IMAGE_SUFFIXES
from graphtap.inputs.text import is_tokenizer

_SUFFIXES = (*READ_SUFFIXES, *tables.SUFFIXES, *arrow.SUFFIXES)


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def is_plain_arrays(source: Any, labels: Any, preprocess: Any) -> bool:
    """Whether a dict or a DataFrame is to be read as arrays, whatever its columns are called.

    A function is given each row as it is, and beside labels of their own all numbers are features.
    """
    has_function = callable(preprocess) and not is_tokenizer(preprocess)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        numeric = all(kind.kind in "fiub" for kind in source.dtypes)
        is_unnamed = source.columns.dtype.kind == "i"
        given = labels is not None and not isinstance(labels, str)
        return numeric and (is_unnamed or given or (has_function and labels is None))
    return isinstance(source, Mapping) and has_function


def typed_table(source: Any) -> columns.TypedTable | None:
    if not is_path(source):
        return columns.from_object(source)
    return columns.from_path(Path(source)) if columns.is_table_path(Path(source)) else None


def is_inner(given: Any, source: Any) -> bool:
    """Whether `given` names a column or an array of the source, and not a file."""
    if not isinstance(given, str):
        return False
    if isinstance(source, Mapping):
        return given in source
    if isinstance(source, columns.TypedTable) and given in source.columns:
        return True
    has_names = is_path(source) and os.path.isfile(source) and not str(source).endswith(".npy")
    has_names |= isinstance(source, columns.TypedTable) and not os.path.isdir(given)
    is_file = os.path.isfile(given) or given.lower().endswith(_SUFFIXES)
    return has_names and not is_file


def from_path(path: Path, labels: str | None, ids: str | None, text: Sequence[str]) -> Any:
    if os.path.isdir(path):
        return listings.from_folder(path)
    if path.suffix.lower() in tables.SUFFIXES:
        return listings.from_manifest(path, labels, ids, text)
    head(path, InputError)
    if path.suffix.lower() in (*IMAGE_SUFFIXES, *audio.AUDIO_SUFFIXES):
        return listings.from_list([path])
    if path.suffix.lower() not in READ_SUFFIXES:
        kinds = listing(_SUFFIXES, 20)
        raise InputError(f"{path} is not a data set. Give a folder of images, or one of {kinds}.")
    return Arrays.of(arrays.from_file(path))


def from_object(source: Any) -> Any:
    if isinstance(source, Mapping):
        return Arrays.of(source)
    if hasattr(source, "shape"):
        array = arrays.lazy(source, "the data")
        if array.dtype.kind not in "OU" or len(array.shape) != 1:
            return Arrays.of({"": array})
        source = list(array)
    if isinstance(source, list | tuple):
        if all(is_path(item) or hasattr(item, "getbands") for item in source):
            return listings.from_list(source)
        if all(map(_is_numbers, source)):
            return Arrays.of({"": source})
        if _is_labelled(source):
            return Arrays.of({"": source[0], "labels": source[1]})
    if isinstance(source, bytes) or not any(
        hasattr(source, f"__{n}__") for n in ("iter", "getitem")
    ):
        raise InputError(
            f"cannot make a data set of {source!r:.60}. Give arrays, a path, a list of files or "
            "texts, or an iterable of batches."
        )
    return source


def is_pair(source: Any) -> bool:
    """Whether this is the tuple `(samples, labels)`, in a form that `_is_labelled` leaves open."""
    if not isinstance(source, tuple) or len(source) != 2 or _is_labelled(source):
        return False
    samples, labels = source
    if isinstance(samples, list):
        # Two flat lists of numbers are two samples, and lists of arrays are two batches.
        nested = all(isinstance(item, list) and _is_numbers(item) for item in samples)
        fits = nested or all(is_path(item) or hasattr(item, "getbands") for item in samples)
    else:
        fits = hasattr(samples, "shape") or isinstance(samples, Mapping)
    return fits and (isinstance(labels, list | range) or hasattr(labels, "shape"))


def pair_notes(samples: Any, labels: Any) -> list[str]:
    """A note if the pair could have been meant as two batches. Unequal lengths are an error."""
    batches = "For two batches, give a list."
    if hasattr(samples, "shape") and hasattr(labels, "shape"):
        x, y = tuple(samples.shape), tuple(labels.shape)
        if x and y and x[0] != y[0]:
            raise InputError(
                f"a tuple is (samples, labels), and there are {x[0]:,} samples, and {y[0]:,} "
                f"labels. {batches}"
            )
        alike = len(x) == len(y) > 1
    else:
        both = isinstance(samples, list) and isinstance(labels, list)
        alike = both and [*map(type, samples[:1])] == [*map(type, labels[:1])]
    return [f"The tuple was read as (samples, labels). {batches}"] if alike else []


def _is_labelled(items: Sequence[Any]) -> bool:
    """Whether a list or tuple is two arrays that cannot be batches: the second has fewer axes."""
    if len(items) != 2 or not all(hasattr(item, "shape") for item in items):
        return False
    x, y = (tuple(item.shape) for item in items)
    return x[:1] == y[:1] and len(x) > len(y)


def _is_numbers(item: Any) -> bool:
    return isinstance(item, int | float) or (isinstance(item, list) and all(map(_is_numbers, item)))
