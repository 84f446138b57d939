"""Fits a data set to what a model says of itself: its classes, and how its samples are prepared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.datasets.dataset import Dataset
from graphtap.datasets.sources import multi_labels
from graphtap.datasets.sources.arrays import Arrays
from graphtap.datasets.sources.folders import folded
from graphtap.datasets.sources.labels import Labels
from graphtap.datasets.sources.listings import Listing
from graphtap.errors import InputError, listing
from graphtap.formats.description import MULTI_LABEL
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.inputs import images
from graphtap.inputs.class_names import class_names, described_classes
from graphtap.plan import IGNORED_LABEL


def with_saved_preprocessing(data: Dataset, source: Source) -> Dataset:
    """The data set, with the settings that the model was saved with where it has none."""
    held = data.contents
    columns = held.columns if isinstance(held, Listing) and not data.preparation.preprocess else {}
    # A table that has been tokenised has both its texts and the model's inputs.
    if columns and all(value.name in columns for value in source.inputs):
        arrays = replace(data.preparation, kind="arrays")
        data = replace(data, contents=Arrays(columns, is_table=True), preparation=arrays)
    settings, saved = data.preparation, source.description
    if saved.chat and settings.kind == "texts" and not settings.function:
        settings = replace(settings, chat=True)
    takes_floats = all(map(facts.is_float, source.inputs))
    if saved.images and settings.preprocess is None and takes_floats and holds_pixels(data):
        settings = replace(settings, preprocess=images.recipe_for(source))
    return data if settings is data.preparation else replace(data, preparation=settings)


def holds_pixels(data: Dataset) -> bool:
    """Whether the samples are one array of 8-bit images."""
    if not isinstance(held := data.contents, Arrays):
        return False
    own = [array for name, array in held.named.items() if name not in held.aside]
    return len(own) == 1 and own[0].dtype == np.uint8 and len(own[0].shape) in (3, 4)


def numbers_of(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The number of each of `names` that is among `classes`, in another letter case if need be."""
    exact = {name: number for number, name in reversed(list(enumerate(classes)))}
    alike: dict[str, list[int]] = {}
    for name, number in exact.items():
        alike.setdefault(folded(name), []).append(number)
    close = {name: own[0] for name in names if len(own := alike.get(folded(name), [])) == 1}
    return close | {name: exact[name] for name in names if name in exact}


def label_names(data: Dataset, classes: Sequence[str]) -> Labels | None:
    """The labels, if they name classes. Numbers do where `classes` are numbers, as 3 and 7."""
    labels = data.label_source
    if labels.classes:
        return labels
    values = data.labels
    numeric = bool(classes) and all(name.isascii() and name.isdecimal() for name in classes)
    if not numeric or values is None or values.dtype.kind not in "iu" or values.ndim != 1:
        return None
    found = np.unique(values[values != IGNORED_LABEL])
    numbers = np.where(values == IGNORED_LABEL, IGNORED_LABEL, np.searchsorted(found, values))
    return replace(labels, values=numbers, classes=tuple(map(str, found)))


def missing_classes(data: Dataset, classes: Sequence[str]) -> list[str]:
    """The classes that the data names, and that are not among `classes`."""
    labels = label_names(data, classes)
    names = labels.classes if labels else ()
    known = numbers_of(names, classes)
    return [name for name in names if name not in known]


def lacking(owner: str, missing: Sequence[Any], classes: Sequence[Any]) -> InputError:
    return InputError(
        f"{owner} has no class {listing(map(repr, missing))}. It has: {listing(classes, 12)}. "
        "Rename those labels, or leave their samples out."
    )


def renumbered(data: Dataset, classes: Sequence[str], owner: str) -> Dataset:
    """The data set, with its labels numbered as `classes`. Other classes come after those."""
    labels, missing = label_names(data, classes), missing_classes(data, classes)
    every = (*classes, *missing)
    if data.classes == every or data.label_source.values is None:
        return data
    if labels is None:
        return replace(data, label_source=replace(data.label_source, classes=every))
    known = numbers_of(labels.classes, every)
    numbers, old = np.array([known[name] for name in labels.classes]), np.asarray(labels.values)
    if labels.multi:
        values = np.zeros((len(old), len(every)), np.float32)
        values[:, numbers] = old
    else:
        values = np.where(old == IGNORED_LABEL, IGNORED_LABEL, numbers[np.maximum(old, 0)])
    notes = [note for note in data.notes if not note.startswith("Classes: ")]
    notes.append(f"Classes are numbered as in {owner}.")
    fitted = replace(labels, values=values, classes=every, notes=[])
    return replace(data, label_source=fitted, notes=notes)


def as_multi_label(data: Dataset) -> Dataset:
    """The data set, with cells such as `a,b` read as several classes."""
    old = data.label_source
    if (labels := multi_labels.as_multi_hot(old)) is old:
        return data
    notes = [note for note in data.notes if note not in old.notes] + labels.notes
    return replace(data, label_source=replace(labels, row_of=old.row_of), notes=notes)


def with_model_classes(data: Dataset, source: Source, scored: bool) -> Dataset:
    """The data set, with its labels numbered as the model numbers its classes.

    A class that the model lacks is an error if the labels are to be `scored`. Features can still
    be taken from such samples.
    """
    classes, described = class_names(source), described_classes(source)
    if described and source.description.task == MULTI_LABEL:
        data = as_multi_label(data)
    missing = missing_classes(data, classes)
    # A configuration may name the same classes in other words, as "tench" for n01440764.
    if not classes or (not described and (missing or not data.classes)):
        return data
    if scored:
        check_classes(data, source)
    fitted = renumbered(data, classes, source.name)
    if not missing:
        return fitted
    warning = f"Warning: {source.name} has no class {listing(map(repr, missing))}."
    return replace(fitted, notes=[*fitted.notes, warning])


def check_classes(data: Dataset, source: Source) -> None:
    """Raise if the data has a class that the model was not saved with."""
    if not (classes := described_classes(source)):
        return
    missing: Sequence[Any] = missing_classes(data, classes)
    values = data.labels
    if not missing and values is not None and values.dtype.kind in "iu" and values.ndim == 1:
        by_name = not data.classes and label_names(data, classes) is not None
        missing = [] if by_name else np.unique(values[values >= len(classes)]).tolist()
    if missing:
        raise lacking(source.name, missing, classes)


def numbered_batch(labels: Array, source: Source) -> Array:
    """The labels of an iterable's batch, with class names as the model's numbers."""
    if labels.dtype.kind not in "OU" or not (classes := described_classes(source)):
        return labels
    names = [str(name) for name in labels.ravel()]
    known = numbers_of(names, classes)
    if missing := sorted(set(names) - set(known)):
        raise lacking(source.name, missing, classes)
    return np.array([known[name] for name in names], np.int64).reshape(labels.shape)
