"""Data sets: samples, labels and ids from any source, in batches for any model."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.preprocessing import PreprocessingSettings
from graphtap.datasets.sources import (
    arrays,
    columns,
    given_labels,
    label_tables,
    opening,
    tables,
)
from graphtap.datasets.sources.arrays import Arrays, as_plain, check_count
from graphtap.datasets.sources.labels import Labels
from graphtap.datasets.sources.listings import Listing
from graphtap.errors import InputError, listing
from graphtap.graph.facts import Array
from graphtap.inputs import audio, feeds, masks
from graphtap.inputs.image_recipe import PRESETS, Recipe
from graphtap.inputs.text import is_tokenizer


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
    constants: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open a data set: arrays, their file, a folder, a table, texts, or an iterable of batches.

    `labels` and `ids` hold an entry for each sample, or name a file, a column or an array of the
    source. `preprocess` is `imagenet`, `unit` or `raw`, a tokenizer or the path of its
    `tokenizer.json`, or a function from one image, text or row to the model's input. `chat`
    applies the model's chat template to each text. `text` names a table's column of texts, or two
    for pairs. `sample_rate` is the rate of audio that the model takes. `constants` has the inputs
    that are the same for every sample, by name.
    """
    notes: list[str] = []
    if labels is None and opening.is_pair(source):
        notes += opening.pair_notes(*source)
        source, labels = source
    names = [text] if isinstance(text, str) else list(text or ())
    if len(names) > 2 or not all(isinstance(name, str) for name in names):
        raise InputError(f"text names one column, or two for pairs, not {text!r:.60}.")
    table = (
        opening.typed_table(source)
        if names or not opening.is_plain_arrays(source, labels, preprocess)
        else None
    )
    source_path, source = source, source if table is None else table
    is_manifest = opening.is_path(source) and str(source).lower().endswith(tables.SUFFIXES)
    if names and table is None and not is_manifest:
        raise InputError(
            "`--text-column` (`text=`) names a column, and the data is no table of texts."
        )
    data = source if isinstance(source, Dataset) else _opened(source, labels, ids, names)
    if ids is not None and not opening.is_inner(ids, source):
        given, said = given_labels.read_ids(Path(ids)) if opening.is_path(ids) else (ids, [])
        data, notes = replace(data, given_ids=as_plain(given)), notes + said
    if data.count:
        check_count(len(data.ids), data.count, "ids")
    if labels is not None and not opening.is_inner(labels, source):
        kept = [note for note in data.notes if note not in data.label_source.notes]
        data = replace(data, label_source=given_labels.read(labels, _names_of(data)), notes=kept)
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
    if constants is not None:
        if not isinstance(constants, Mapping):
            raise InputError(f"constants is a dict by input name, not {constants!r:.60}.")
        fixed = {name: np.array(feeds.as_array(x, repr(name))) for name, x in constants.items()}
        settings = replace(settings, constants=fixed)
    if batch_size is not None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise InputError(f"batch_size is a whole number from 1 up, not {batch_size!r}.")
        data = replace(data, batch_size=operator.index(batch_size))
        if not data.count:
            notes.append("An iterable keeps its own batches, whatever batch_size is.")
    origins = [
        *data.origins,
        *(Path(x).absolute() for x in (source_path, labels, ids) if opening.is_path(x)),
    ]
    return replace(data, preparation=settings, notes=list(dict.fromkeys(notes)), origins=origins)


def _opened(source: Any, labels: Any, ids: Any, text: Sequence[str]) -> Dataset:
    labels, ids = (name if opening.is_inner(name, source) else None for name in (labels, ids))
    if isinstance(source, columns.TypedTable):
        found = columns.contents(source, labels, ids, text)
    else:
        found = (
            opening.from_path(Path(source), labels, ids, text)
            if opening.is_path(source)
            else opening.from_object(source)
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
        Labels() if own_labels is None else given_labels.as_labels(own_labels),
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


def _names_of(data: Dataset) -> label_tables.SampleNames:
    if not isinstance(found := data.contents, Listing):
        return label_tables.SampleNames(data.count, data.given_ids)
    files, texts = (found.items if found.kind == kind else None for kind in ("files", "texts"))
    return label_tables.SampleNames(data.count, data.given_ids or found.table_ids, files, texts)


def _checked(preprocess: Any) -> Any:
    if is_tokenizer(preprocess):
        return Path(preprocess).absolute() if opening.is_path(preprocess) else preprocess
    named = isinstance(preprocess, str) and preprocess in PRESETS
    if not (named or callable(preprocess) or isinstance(preprocess, Recipe)):
        raise InputError(
            f"there is no preprocessing {preprocess!r:.60}. Give {listing(PRESETS)}, the "
            "path of a tokenizer.json, or a function."
        )
    return preprocess
