"""Data sets: samples, labels and ids from any source, in batches for any model."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.preprocessing import PreprocessingSettings
from graphtap.datasets.sources import (
    arrays,
    arrow,
    boxes,
    columns,
    folders,
    label_tables,
    listings,
    tables,
)
from graphtap.datasets.sources.arrays import Arrays, as_plain, check_count
from graphtap.datasets.sources.labels import Labels, from_cells
from graphtap.datasets.sources.listings import Listing
from graphtap.errors import InputError, listing
from graphtap.formats.array_file import READ_SUFFIXES
from graphtap.formats.files import head
from graphtap.graph.facts import Array
from graphtap.inputs import audio, masks
from graphtap.inputs.image_files import IMAGE_SUFFIXES
from graphtap.inputs.image_recipe import PRESETS, Recipe
from graphtap.inputs.input_files import read_one
from graphtap.inputs.text import is_tokenizer

_SUFFIXES = (*READ_SUFFIXES, *tables.SUFFIXES, *arrow.SUFFIXES)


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
            raise TypeError("an iterable of batches does not say how many samples it has.")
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
    chat: bool = False,
    text: str | Sequence[str] | None = None,
    sample_rate: int | None = None,
) -> Dataset:
    """Open a data set: arrays, their file, a folder, a table, texts, or an iterable of batches.

    `labels` and `ids` hold an entry for each sample, or name a file, a column or an array of the
    source. `preprocess` is `imagenet`, `unit` or `raw`, a tokenizer or the path of its
    `tokenizer.json`, or a function from one image, text or row to the model's input. `chat`
    applies the model's chat template to each text. `text` names a table's column of texts, or two
    for pairs. `sample_rate` is the rate of audio that the model takes.
    """
    notes: list[str] = []
    if labels is None and _is_pair(source):
        notes += _pair_notes(*source)
        source, labels = source
    names = [text] if isinstance(text, str) else list(text or ())
    if len(names) > 2 or not all(isinstance(name, str) for name in names):
        raise InputError(f"text names one column, or two for pairs, not {text!r:.60}.")
    table = (
        _typed_table(source) if names or not _is_plain_arrays(source, labels, preprocess) else None
    )
    source_path, source = source, source if table is None else table
    is_manifest = _is_path(source) and str(source).lower().endswith(tables.SUFFIXES)
    if names and table is None and not is_manifest:
        raise InputError(
            "`--text-column` (`text=`) names a column, and the data is no table of texts."
        )
    data = source if isinstance(source, Dataset) else _opened(source, labels, ids, names)
    if ids is not None and not _is_inner(ids, source):
        given, said = _read_ids(Path(ids)) if _is_path(ids) else (ids, [])
        data, notes = replace(data, given_ids=as_plain(given)), notes + said
    if data.count:
        check_count(len(data.ids), data.count, "ids")
    if labels is not None and not _is_inner(labels, source):
        kept = [note for note in data.notes if note not in data.label_source.notes]
        data = replace(data, label_source=_given_labels(labels, data), notes=kept)
    if data.count is not None:
        if not data.count:
            raise InputError("the data set has no samples.")
        if (values := data.label_source.values) is not None:
            count = len(values) if isinstance(values, list) else (values.shape or [1])[0]
            check_count(count, data.count, "labels")
    settings, notes = data.preparation, [*notes, *data.notes, *data.label_source.notes]
    if preprocess is not None:
        settings = replace(settings, preprocess=_checked(preprocess))
        if data.count is None and not (settings.function or is_tokenizer(preprocess)):
            raise InputError(
                "an iterable's batches take a function as `preprocess`, or a tokenizer."
            )
    if chat:
        if settings.kind not in ("texts", "batches") or settings.function:
            raise InputError("a chat template is for texts that go to a tokenizer.")
        settings = replace(settings, chat=True)
    if isinstance(data.label_source.values, list) and masks.are_binary(data.label_source.values):
        settings = replace(settings, binary_masks=True)
        notes.append("The masks are black and white, so white is class 1.")
    if sample_rate is not None:
        if not hasattr(sample_rate, "__index__") or sample_rate < 1:
            raise InputError(f"sample_rate is a whole number of hertz, not {sample_rate!r}.")
        settings = replace(settings, sample_rate=operator.index(sample_rate))
    if batch_size is not None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise InputError(f"batch_size is a whole number from 1 up, not {batch_size!r}.")
        data = replace(data, batch_size=operator.index(batch_size))
        if not data.count:
            notes.append("An iterable keeps its own batches, whatever batch_size is.")
    origins = [
        *data.origins,
        *(Path(x).absolute() for x in (source_path, labels, ids) if _is_path(x)),
    ]
    return replace(data, preparation=settings, notes=list(dict.fromkeys(notes)), origins=origins)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_plain_arrays(source: Any, labels: Any, preprocess: Any) -> bool:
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


def _typed_table(source: Any) -> columns.TypedTable | None:
    if not _is_path(source):
        return columns.from_object(source)
    return columns.from_path(Path(source)) if columns.is_table_path(Path(source)) else None


def _is_inner(given: Any, source: Any) -> bool:
    """Whether `given` names a column or an array of the source, and not a file."""
    if not isinstance(given, str):
        return False
    if isinstance(source, Mapping):
        return given in source
    if isinstance(source, columns.TypedTable) and given in source.columns:
        return True
    has_names = _is_path(source) and os.path.isfile(source) and not str(source).endswith(".npy")
    has_names |= isinstance(source, columns.TypedTable) and not os.path.isdir(given)
    is_file = os.path.isfile(given) or given.lower().endswith(_SUFFIXES)
    return has_names and not is_file


def _opened(source: Any, labels: Any, ids: Any, text: Sequence[str]) -> Dataset:
    labels, ids = (name if _is_inner(name, source) else None for name in (labels, ids))
    if isinstance(source, columns.TypedTable):
        found = columns.contents(source, labels, ids, text)
    else:
        found = (
            _from_path(Path(source), labels, ids, text)
            if _is_path(source)
            else _from_object(source)
        )
    if isinstance(found, Listing):
        if found.kind == "arrays" and not found.columns:
            raise InputError("the table has no column of samples.")
        held = Arrays(found.columns, is_table=True) if found.kind == "arrays" else found
        settings = PreprocessingSettings(found.kind, first_rate=_first_rate(found))
        return Dataset(held, settings, found.labels, found.ids, notes=found.notes)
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


def _first_rate(found: Listing) -> int | None:
    """The sample rate of the first clip that can be read, if the samples are audio."""
    for item in itertools.islice(found.items if found.kind in ("files", "encoded") else (), 32):
        if item is not None and not audio.is_audio(item):
            break
        with contextlib.suppress(InputError):
            if item is not None:
                return audio.read_clip(item).rate
    return None


def _from_path(path: Path, labels: str | None, ids: str | None, text: Sequence[str]) -> Any:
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


def _is_pair(source: Any) -> bool:
    """Whether this is the tuple `(samples, labels)`, in a form that `_is_labelled` leaves open."""
    if not isinstance(source, tuple) or len(source) != 2 or _is_labelled(source):
        return False
    samples, labels = source
    if isinstance(samples, list):
        # Two flat lists of numbers are two samples, and lists of arrays are two batches.
        nested = all(isinstance(item, list) and _is_numbers(item) for item in samples)
        fits = nested or all(_is_path(item) or hasattr(item, "getbands") for item in samples)
    else:
        fits = hasattr(samples, "shape") or isinstance(samples, Mapping)
    return fits and (isinstance(labels, list | range) or hasattr(labels, "shape"))


def _pair_notes(samples: Any, labels: Any) -> list[str]:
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


def _given_labels(given: Any, data: Dataset) -> Labels:
    if (found := boxes.read(given, _names_of(data).files)) is not None:
        assert found.boxes is not None
        check_count(len(found.boxes.rows), data.count or len(found.boxes.rows), "lists of boxes")
        return found
    if not _is_path(given):
        return _as_labels(given)
    path, samples = Path(given), _names_of(data)
    if os.path.isdir(path) and (names := samples.files or samples.ids):
        return label_tables.masks_in(path, names, are_files=samples.files is not None)
    if path.suffix.lower() in (*tables.SUFFIXES, *arrow.SUFFIXES):
        return label_tables.read_labels(path, samples)
    if path.suffix.lower() == ".npy":
        return _as_labels(next(iter(arrays.from_file(path).values())))
    values = read_one(str(given), "labels")
    named = arrays.from_file(path) if path.suffix.lower() in READ_SUFFIXES else {}
    keys = {
        key: as_plain(np.asarray(named[key]))
        for key in arrays.ID_KEYS
        if key in named and len(named) > 1 and named[key].shape == np.shape(values)[:1]
    }
    if not keys:
        return _as_labels(values)
    # Arrays of ids and labels are a table too.
    table = tables.TextTable(path, keys, list(range(1, len(values) + 1)))
    key, rows = label_tables.matching_rows(table, "", samples)
    found = _as_labels(values if rows is None else values[rows])
    if key is not None and rows is None and samples.count is None:
        found.row_of = label_tables.RowFinder(table, key)
    found.notes += table.notes
    return found


def _names_of(data: Dataset) -> label_tables.SampleNames:
    if not isinstance(found := data.contents, Listing):
        return label_tables.SampleNames(data.count, data.given_ids)
    files, texts = (found.items if found.kind == kind else None for kind in ("files", "texts"))
    return label_tables.SampleNames(data.count, data.given_ids or found.table_ids, files, texts)


def _as_labels(given: Any) -> Labels:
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


def _read_ids(path: Path) -> tuple[Any, list[str]]:
    if path.suffix.lower() in tables.SUFFIXES:
        return label_tables.read_ids(path)
    return read_one(str(path), "ids"), []


def _checked(preprocess: Any) -> Any:
    if is_tokenizer(preprocess):
        return Path(preprocess).absolute() if _is_path(preprocess) else preprocess
    named = isinstance(preprocess, str) and preprocess in PRESETS
    if not (named or callable(preprocess) or isinstance(preprocess, Recipe)):
        raise InputError(
            f"there is no preprocessing {preprocess!r:.60}. Give {listing(PRESETS)}, the "
            "path of a tokenizer.json, or a function."
        )
    return preprocess
