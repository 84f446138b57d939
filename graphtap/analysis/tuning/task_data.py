"""Gives a task's data and its validation set the same classes and preprocessing."""

from __future__ import annotations

from dataclasses import replace

from graphtap.datasets import model_fit
from graphtap.datasets.dataset import Dataset
from graphtap.datasets.sources import multi_labels
from graphtap.errors import InputError
from graphtap.formats.description import MULTI_LABEL
from graphtap.formats.source import Source
from graphtap.inputs.class_names import class_names, described_classes

BINARY = "binary-cross-entropy"


def training_data(
    data: Dataset, source: Source, loss: str | None, head: str
) -> tuple[Dataset, list[str]]:
    """The data with the model's preprocessing, and with its class numbers if they apply.

    With it come the classes that the model's head is known not to be for.
    """
    data = model_fit.with_saved_preprocessing(data, source)
    if data.label_source.boxes is not None:
        raise InputError("detectors cannot be ranked or tuned on boxes, only evaluated.")
    known = described_classes(source)
    are_own = bool(data.classes) and not model_fit.missing_classes(data, known)
    are_lists = not are_own and multi_labels.are_lists(data.label_source)
    described = source.description.task == MULTI_LABEL
    if loss == BINARY or (loss is None and (are_lists or described)):
        listed = model_fit.as_multi_label(data)
        fits = loss or are_lists or not model_fit.missing_classes(listed, known)
        data = listed if fits else data
    # A few of a configuration's thousand classes are a new task, unless the head is to stay.
    if head == "keep" or len(data.classes) == len(class_names(source)):
        known = class_names(source)
    missing = model_fit.missing_classes(data, known) if known else []
    if head == "keep":
        model_fit.check_classes(data, source)
    if head != "new" and known and not missing and model_fit.label_names(data, known):
        data = model_fit.renumbered(data, known, source.name)
    return data, missing if described_classes(source) else []


def validation_data(other: Dataset, data: Dataset, source: Source) -> Dataset:
    """A validation set with the data's class numbers, and its settings where it has none."""
    own = other.preparation
    if own.preprocess is None and (own.kind == data.preparation.kind or own.kind == "files"):
        own = replace(own, preprocess=data.preparation.preprocess, chat=data.preparation.chat)
    own = replace(
        own,
        sizes=data.preparation.sizes,
        constants=own.constants or data.preparation.constants,
        sample_rate=own.sample_rate or data.preparation.sample_rate,
    )
    own = replace(own, first_rate=own.first_rate and data.preparation.first_rate)
    other = replace(other, preparation=own, batch_size=other.batch_size or data.batch_size)
    other = model_fit.as_multi_label(other) if data.label_source.multi else other
    other = model_fit.with_saved_preprocessing(other, source)
    if other.count is not None and other.label_source.values is None:
        raise InputError("the validation set has no labels. `--validation-labels` names them.")
    if isinstance(other.label_source.values, list) != isinstance(data.label_source.values, list):
        raise InputError("only one of the data and the validation set has masks as labels.")
    if not data.classes:
        if other.classes:
            raise InputError("the validation set has class names, and the data numbers.")
        return other
    if missing := model_fit.missing_classes(other, data.classes):
        raise model_fit.lacking("the training data", missing, data.classes)
    return model_fit.renumbered(other, data.classes, "the training data")
