"""Data sets: samples, labels and ids from any source, in batches for any model."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.preprocessing import PreprocessingSettings, is_tokenizer
from graphtap.datasets.sources import arrays, folders, listings, tables
from graphtap.datasets.sources.arrays import Arrays, as_plain, check_count
from graphtap.datasets.sources.labels import Labels, from_cells
from graphtap.datasets.sources.listings import Listing
from graphtap.errors import InputError, listing
from graphtap.formats.array_file import READ_SUFFIXES
from graphtap.formats.files import head
from graphtap.graph.facts import Array
from graphtap.inputs import images, masks
from graphtap.inputs.input_files import read_one


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Samples, with their labels and ids. `gt.dataset` makes one, and any model can read it.

    `contents`, `preparation`, `label_source`, `given_ids` and `origins` are for graphtap's own
    modules.
    """

    # `Arrays`, a `Listing`, or an iterable of batches.
    contents: Any
    preparation: PreprocessingSettings
    label_source: Labels = field(default_factory=Labels)
    given_ids: Sequence[Any] | None = None
    batch_size: int | None = None
    # What was assumed or left out in reading the source.
    notes: Sequence[str] = ()
    # The files and folders that it was opened from. No output may replace or join them.
    origins: Sequence[Path] = ()

    def __repr__(self) -> str:
        size = "an iterable of batches" if self.count is None else f"{self.count:,} samples"
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"Dataset({size}{classes})"

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("an iterable of batches does not say settings many samples it has.")
        return self.count

    def __bool__(self) -> bool:
        return True

    @property
    def count(self) -> int | None:
        """The number of samples. It is None for an iterable, which can be read only in order."""
        return None if self.preparation.kind == "batches" else len(self.contents)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each class number, where labels came as names."""
        return self.label_source.classes

    @property
    def labels(self) -> Array | None:
        """Every label. None where there are none, or they come with each batch, as masks do."""
        values = self.label_source.values
        return None if values is None or isinstance(values, list) else np.asarray(values)

    @property
    def ids(self) -> Sequence[Any]:
        """File paths where there are files, else the samples' numbers."""
        if self.given_ids is not None:
            return self.given_ids
        return self.contents.items if self.preparation.kind == "files" else range(self.count or 0)


def dataset(
    source: Any,
    *,
    labels: Any = None,
    ids: Any = None,
    batch_size: int | None = None,
    preprocess: Any = None,
) -> Dataset:
    """Open a data set: arrays, their file, a folder, a manifest, texts, or an iterable of batches.

    `labels` and `ids` hold an entry for each sample, or name a file, a column or an array of the
    source. `preprocess` is `imagenet`, `unit` or `raw`, a tokenizer or the path of its
    `tokenizer.json`, or a function from one image, text or row to the model's input.
    """
    data = source if isinstance(source, Dataset) else _opened(source, labels, ids)
    if labels is not None and not _is_inner(labels, source):
        data = replace(data, label_source=_given_labels(labels, data))
    if ids is not None and not _is_inner(ids, source):
        data = replace(data, given_ids=as_plain(_read_ids(ids) if _is_path(ids) else ids))
    if data.count is not None:
        if not data.count:
            raise InputError("the data set has no samples.")
        check_count(len(data.ids), data.count, "ids")
        if (values := data.label_source.values) is not None:
            count = len(values) if isinstance(values, list) else (values.shape or [1])[0]
            check_count(count, data.count, "labels")
    settings, notes = data.preparation, [*data.notes, *data.label_source.notes]
    if preprocess is not None:
        settings = replace(settings, preprocess=_checked(preprocess))
        if data.count is None and not (settings.function or is_tokenizer(preprocess)):
            raise InputError(
                "an iterable's batches take a function as `preprocess`, or a tokenizer."
            )
    if isinstance(data.label_source.values, list) and masks.are_binary(data.label_source.values):
        settings = replace(settings, binary_masks=True)
        notes.append("The masks are black and white, so white is class 1.")
    if batch_size is not None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise InputError(f"batch_size is a whole number from 1 up, not {batch_size!r}.")
        data = replace(data, batch_size=operator.index(batch_size))
        if not data.count:
            notes.append("An iterable keeps its own batches, whatever batch_size is.")
    origins = [*data.origins, *(Path(x).absolute() for x in (source, labels, ids) if _is_path(x))]
    return replace(data, preparation=settings, notes=list(dict.fromkeys(notes)), origins=origins)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_inner(given: Any, source: Any) -> bool:
    """Whether `given` names a column or an array of the source, and not a file."""
    if not isinstance(given, str):
        return False
    if isinstance(source, Mapping):
        return given in source
    has_names = _is_path(source) and os.path.isfile(source) and not str(source).endswith(".npy")
    is_file = os.path.isfile(given) or given.lower().endswith(READ_SUFFIXES + tables.SUFFIXES)
    return has_names and not is_file


def _opened(source: Any, labels: Any, ids: Any) -> Dataset:
    labels, ids = (name if _is_inner(name, source) else None for name in (labels, ids))
    found = _from_path(Path(source), labels, ids) if _is_path(source) else _from_object(source)
    if isinstance(found, Listing):
        return Dataset(
            found, PreprocessingSettings(found.kind), found.labels, found.ids, notes=found.notes
        )
    if not isinstance(found, Arrays):
        return Dataset(found, PreprocessingSettings("batches"))
    for name in filter(None, (labels, ids)):
        if name not in found.named:
            raise InputError(f"the data has no array {name!r}. It has: {listing(found.named)}.")
        check_count((found.named[name].shape or [1])[0], len(found), repr(name))
    own_labels = found.set_aside([labels] if labels else arrays.LABEL_KEYS)
    vectors = [key for key in arrays.ID_KEYS if len(np.shape(found.named.get(key, 0))) == 1]
    own_ids = found.set_aside([ids] if ids else vectors)
    return Dataset(
        found,
        PreprocessingSettings("arrays"),
        Labels() if own_labels is None else _as_labels(own_labels),
        None if own_ids is None else as_plain(own_ids),
    )


def _from_path(path: Path, labels: str | None, ids: str | None) -> Any:
    if path.is_dir():
        return listings.from_folder(path)
    if path.suffix.lower() in tables.SUFFIXES:
        return listings.from_manifest(path, labels, ids)
    head(path, InputError)
    if path.suffix.lower() in folders.IMAGE_SUFFIXES:
        return listings.from_list([path])
    if path.suffix.lower() not in READ_SUFFIXES:
        kinds = listing(READ_SUFFIXES + tables.SUFFIXES, 12)
        raise InputError(f"{path} is not a data set. Give a folder of images, or one of {kinds}.")
    return Arrays.of(arrays.from_file(path))


def _from_object(source: Any) -> Any:
    if isinstance(source, Mapping):
        return Arrays.of(source)
    if hasattr(source, "shape"):
        array = arrays.lazy(source, "the data")
        if array.dtype.kind not in "OU" or len(array.shape) != 1:
            return Arrays.of({"": array})
        source = list(array)
    if isinstance(source, list | tuple):
        if all(_is_path(item) or hasattr(item, "getbands") for item in source):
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


def _is_labelled(items: Sequence[Any]) -> bool:
    """Whether this is `(samples, labels)`. Two batches would have as many axes as each other."""
    if len(items) != 2 or not all(hasattr(item, "shape") for item in items):
        return False
    x, y = (tuple(item.shape) for item in items)
    return x[:1] == y[:1] and len(x) > len(y)


def _is_numbers(item: Any) -> bool:
    return isinstance(item, int | float) or (isinstance(item, list) and all(map(_is_numbers, item)))


def _given_labels(given: Any, data: Dataset) -> Labels:
    if not _is_path(given):
        return _as_labels(given)
    path, files = Path(given), data.contents.items if data.preparation.kind == "files" else None
    if path.is_dir() and files is not None:
        return listings.masks_in(path, files)
    if path.suffix.lower() in tables.SUFFIXES:
        return listings.read_labels(path, files)
    if path.suffix.lower() == ".npy":
        return _as_labels(next(iter(arrays.from_file(path).values())))
    return _as_labels(read_one(str(given), "labels"))


def _as_labels(given: Any) -> Labels:
    values = arrays.lazy(given, "`labels`")
    if values.dtype.kind not in "OUS":
        return Labels(values)
    cells = as_plain(values)
    if cells and all(isinstance(cell, str) and folders.is_sample_file(cell) for cell in cells):
        return Labels(cells)
    return from_cells(cells, "label {}".format)


def _read_ids(path: Any) -> Any:
    if Path(path).suffix.lower() == ".txt":
        return tables.read_lines(Path(path)).columns["1"]
    return read_one(str(path), "ids")


def _checked(preprocess: Any) -> Any:
    if is_tokenizer(preprocess):
        return Path(preprocess).absolute() if _is_path(preprocess) else preprocess
    named = isinstance(preprocess, str) and preprocess in images.PRESETS
    if not (named or callable(preprocess) or isinstance(preprocess, images.Recipe)):
        raise InputError(
            f"there is no preprocessing {preprocess!r:.60}. Give {listing(images.PRESETS)}, the "
            "path of a tokenizer.json, or a function."
        )
    return preprocess
