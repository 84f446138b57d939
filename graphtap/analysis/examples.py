"""A few inputs to look at, with what is needed to show them as pictures or as tokens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.datasets.preprocessing import is_tokenizer
from graphtap.datasets.sources.folders import IMAGE_SUFFIXES
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.formats.text_file import read_text
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.inputs import feeds, images, input_files, text
from graphtap.inputs.image_files import eight_bit
from graphtap.inputs.image_recipe import PRESETS, Recipe
from graphtap.inputs.sample_axis import input_axis

_FILES = (*IMAGE_SUFFIXES, ".npy", ".npz", ".safetensors", ".txt")


@dataclass
class Example:
    """Inputs that are ready for a model, with what is needed to show them.

    `inputs` are by name. `recipe` is how images were prepared, if that was done here.
    """

    inputs: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    recipe: Recipe | None = None
    tokenizer: Any = None
    # For texts: true at the tokens that the tokenizer added, such as [CLS] and padding.
    added: Array | None = None
    # The tokens of the first text.
    tokens: list[str] = field(default_factory=list)


def example(source: Source, given: Any, preprocess: Any = None) -> Example:
    """An example from arrays, or from image files, Pillow images or texts, alone or in a list."""
    if isinstance(given, Example):
        return given
    items = list(given) if isinstance(given, list | tuple) else [given]
    if given is None or not items:
        raise InputError(f"give an image, a text or arrays.\n{feeds.expected(source)}")
    tokenizer = preprocess if is_tokenizer(preprocess) else None
    if not (preprocess is None or tokenizer or isinstance(preprocess, str)):
        raise InputError(
            f"preprocess is {listing(PRESETS)} or a tokenizer, not {preprocess!r:.60}."
        )
    if all(map(_is_file, items)):
        recipe = images.recipe_for(source, None if tokenizer else preprocess)
        return from_files(source, list(map(os.fspath, items)), recipe, {}, tokenizer)
    if all(isinstance(item, str) for item in items):
        return from_texts(source, items, tokenizer or preprocess)
    if all(hasattr(item, "getbands") for item in items):
        return _from_images(source, items, images.recipe_for(source, preprocess))
    if preprocess is not None and not tokenizer:
        raise InputError("preprocessing is for images, so it cannot be given with arrays.")
    return _with_tokenizer(source, Example(feeds.by_name(source, given, _names(source))), tokenizer)


def _names(source: Source) -> list[str]:
    return [topology.name_of(value) for value in source.model.graph.inputs]


def _is_file(item: Any) -> bool:
    """Whether an item is a path. A text counts as one only if it has an input file's suffix."""
    return isinstance(item, os.PathLike) or (
        isinstance(item, str) and item.lower().endswith(_FILES)
    )


def from_files(
    source: Source,
    arguments: Sequence[str],
    recipe: Recipe,
    sizes: dict[str, int],
    tokenizer: Any = None,
) -> Example:
    """An example from arrays and images as `--input` names them, or from files of one text each."""
    if are_texts(arguments):
        return from_texts(source, list(map(Path, arguments)), tokenizer)
    read = input_files.read_inputs(source, arguments, _names(source), lambda: recipe, sizes)
    found = Example(read.inputs, read.notes, read.files, recipe if read.has_images else None)
    return _with_tokenizer(source, found, tokenizer)


def are_texts(arguments: Sequence[str]) -> bool:
    return bool(arguments) and all(argument.lower().endswith(".txt") for argument in arguments)


def _with_tokenizer(source: Source, found: Example, given: Any) -> Example:
    if given is None:
        return found
    return replace(found, tokenizer=text.TextFitter(source, _names(source), given).tokenizer)


def from_texts(source: Source, given: Sequence[str | Path], tokenizer: Any = None) -> Example:
    read = {item: read_text(item) for item in given if isinstance(item, Path)}
    texts = [read[item][0].strip() if isinstance(item, Path) else item for item in given]
    if all(facts.is_float(value) for value in source.standard.graph.inputs):
        raise InputError(
            f"{texts[0]!r:.60} is not an image file, and the model takes no text.\n"
            + feeds.expected(source)
        )
    if tokenizer is not None and not is_tokenizer(tokenizer):
        raise InputError(f"text needs a tokenizer or its tokenizer.json, not {tokenizer!r:.60}.")
    fitter = text.TextFitter(source, _names(source), tokenizer or text.find_tokenizer(source))
    inputs = {}
    for name, rows in fitter(texts).items():
        if len({row.shape for row in rows}) > 1:
            raise InputError(f"{source.name} takes no mask for padding. Give one text at a time.")
        inputs[name] = np.stack(rows, input_axis(source, name))
    encodings = fitter.tokenizer.encode_batch(texts)
    added = np.array([encoding.special_tokens_mask for encoding in encodings], bool)
    notes = [fitter.about] if any(encoding.overflowing for encoding in encodings) else []
    notes += [note for _, own in read.values() for note in own]
    files = [*read, *([Path(tokenizer)] if isinstance(tokenizer, str | os.PathLike) else [])]
    return Example(
        inputs, notes, files, tokenizer=fitter.tokenizer, added=added, tokens=encodings[0].tokens
    )


def _from_images(source: Source, given: Sequence[Any], recipe: Recipe) -> Example:
    names = _names(source)
    name = next((name for name in names if images.takes_images(source, name)), names[0])
    fitter = images.ImageFitter(source, name, recipe)
    samples = [fitter(eight_bit(image)) for image in given]
    if len({sample.shape for sample in samples}) > 1:
        raise InputError("the images differ in size. Give one at a time.")
    batch = np.stack(samples) if fitter.batched or len(samples) > 1 else samples[0]
    return Example(
        {name: batch}, [f"Images are {fitter.recipe.description}."], recipe=fitter.recipe
    )


def image_axis(source: Source, name: str, sample: Array) -> int | None:
    """The axis of colours in one sample of an input, if that is an image."""
    if sample.ndim != 3:
        return None
    value = source.values[name]
    told, rank = source.axes.channel(value), facts.rank_of(value)
    if told is not None and rank is not None:
        return told - (rank - 3)
    return 2 if sample.shape[2] in (1, 3, 4) and sample.shape[0] not in (1, 3, 4) else 0


def pixels(planes: Array, recipe: Recipe | None) -> Array:
    """An 8-bit image of height × width × RGB, from one sample with its channels last."""
    x = np.nan_to_num(planes.astype(np.float64), posinf=0, neginf=0)
    if recipe is not None and planes.dtype.kind == "f":
        mean, std = (np.resize(numbers, x.shape[-1]) for numbers in (recipe.mean, recipe.std))
        x = (x * std + mean) / recipe.scale
    elif planes.dtype != np.uint8:
        x = (x - x.min()) * 255 / (np.ptp(x) or 1)
    x = x[..., :3] if x.shape[-1] in (3, 4) else x.mean(-1, keepdims=True).repeat(3, -1)
    x = x[..., ::-1] if recipe is not None and recipe.bgr else x
    return np.rint(np.clip(x, 0, 255)).astype(np.uint8)
