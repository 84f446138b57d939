"""Inputs from texts, files and images, with what is needed to show them as pictures or tokens."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.formats.text_file import read_text
from graphtap.graph import facts, topology
from graphtap.graph.facts import Array
from graphtap.inputs import feeds, images, input_files, text
from graphtap.inputs.chat import is_conversation
from graphtap.inputs.image_files import IMAGE_SUFFIXES, eight_bit
from graphtap.inputs.image_recipe import PRESETS, Recipe
from graphtap.inputs.sample_axis import input_axis
from graphtap.inputs.text import is_tokenizer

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
    pad_id: int = 0
    # For texts: true at the tokens that the tokenizer added, such as [CLS] and padding.
    added: Array | None = None


def needs_preparing(source: Source, given: Any) -> bool:
    """Whether a call's inputs are texts, conversations, files or images, and not yet arrays."""
    items = as_items(given)
    if not items or not all(map(is_unprepared, items)):
        return False
    takes_strings = any(value.dtype == facts.DataType.STRING for value in source.inputs)
    return not (takes_strings and isinstance(items[0], str))


def is_unprepared(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) or hasattr(item, "getbands") or is_conversation(item)


def as_items(given: Any) -> list[Any]:
    """The samples of a list, or the one thing that was given."""
    return (
        list(given) if isinstance(given, list | tuple) and not is_conversation(given) else [given]
    )


def example(
    source: Source,
    given: Any,
    preprocess: Any = None,
    chat: bool = False,
    needed: Sequence[str] | None = None,
) -> Example:
    """An example from arrays, or from image files, Pillow images or texts, alone or in a list.

    `needed` are the inputs to make, by default all.
    """
    if isinstance(given, Example):
        return given
    items = as_items(given)
    if given is None or not items:
        raise InputError(f"give an image, a text or arrays.\n{feeds.expected(source)}")
    tokenizer = preprocess if is_tokenizer(preprocess) else None
    if not (preprocess is None or tokenizer or isinstance(preprocess, str)):
        raise InputError(
            f"preprocess is {listing(PRESETS)} or a tokenizer, not {preprocess!r:.60}."
        )
    files = [os.fspath(item) for item in items if is_file(source, item)]
    if len(files) == len(items) and are_texts(files):
        return from_texts(source, list(map(Path, files)), tokenizer, chat, needed)
    if len(files) < len(items) and all(isinstance(x, str) or is_conversation(x) for x in items):
        return from_texts(source, items, tokenizer or preprocess, chat, needed)
    if chat:
        raise InputError("a chat template is for texts, and none were given.")
    if len(files) == len(items):
        recipe = images.recipe_for(source, None if tokenizer else preprocess)
        read = input_files.read_inputs(source, files, _names(source), lambda: recipe, {})
        found = Example(read.inputs, read.notes, read.files, recipe if read.has_images else None)
        return with_tokenizer(source, found, tokenizer)
    if all(hasattr(item, "getbands") for item in items):
        return _from_images(source, items, images.recipe_for(source, preprocess))
    if preprocess is not None and not tokenizer:
        raise InputError("preprocessing is for images, so it cannot be given with arrays.")
    return with_tokenizer(source, Example(feeds.by_name(source, given, _names(source))), tokenizer)


def _names(source: Source) -> list[str]:
    return [topology.name_of(value) for value in source.model.graph.inputs]


def is_file(source: Source, item: Any) -> bool:
    """Whether an item is a path. A text counts as one only if it has an input file's suffix.

    For a model that takes tokens, a sentence that ends in one must name a file that exists.
    """
    if not isinstance(item, str) or not item.lower().endswith(_FILES):
        return isinstance(item, os.PathLike)
    return takes_no_text(source) or len(item.split()) == 1 or os.path.isfile(item)


def takes_no_text(source: Source) -> bool:
    inputs = source.standard.graph.inputs
    return all(facts.is_float(x) or x.dtype == facts.DataType.UINT8 for x in inputs)


def are_texts(arguments: Sequence[str]) -> bool:
    return bool(arguments) and all(argument.lower().endswith(".txt") for argument in arguments)


def with_tokenizer(
    source: Source, found: Example, given: Any, shows_tokens: bool = True
) -> Example:
    """The example with what a decoder lacks, and with the tokenizer that shows its ids as text."""
    is_needed = shows_tokens and not takes_no_text(source)
    tokenizer = text.tokenizer_beside(source, given) if is_needed else None
    padding = (
        None if given is None else text.fitter_for(source, _names(source), given).tokenizer.padding
    )
    inputs, pad_id = feeds.filled_in(source, found.inputs), padding["pad_id"] if padding else 0
    return replace(found, inputs=inputs, tokenizer=tokenizer, pad_id=pad_id)


def read_texts(given: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """The texts, with each path replaced by what its file holds, and notes on those files."""
    read = {item: read_text(item) for item in given if isinstance(item, Path)}
    texts = [read[item][0].strip() if isinstance(item, Path) else item for item in given]
    return texts, [note for _, own in read.values() for note in own]


def from_texts(
    source: Source,
    given: Sequence[Any],
    tokenizer: Any = None,
    chat: bool = False,
    needed: Sequence[str] | None = None,
    others: Mapping[str, Any] | None = None,
) -> Example:
    """An example from texts, conversations or the paths of texts, beside any `others` inputs."""
    (texts, notes), others = read_texts(given), others or {}
    if takes_no_text(source):
        first = given[0] if isinstance(given[0], Path) else f"{given[0]!r:.60}"
        raise InputError(
            f"{first} is not an image file, and the model takes no text.\n{feeds.expected(source)}"
        )
    if tokenizer is not None and not is_tokenizer(tokenizer):
        raise InputError(f"text needs a tokenizer or its tokenizer.json, not {tokenizer!r:.60}.")
    # A mask that a tap does not need still says where its results have padding.
    wanted = [n for n in _names(source) if needed is None or n in needed or "mask" in n]
    fitter = text.fitter_for(source, [n for n in wanted if n not in others], tokenizer)
    encodings, inputs = fitter.encode(texts, chat or source.description.chat), dict(others)
    if not all(any(encoding.attention_mask) for encoding in encodings):
        raise InputError("a text is empty: the tokenizer gives no tokens for it.")
    for name, rows in fitter.arrays(encodings).items():
        if len({row.shape for row in rows}) > 1:
            raise InputError(f"{source.name} takes no mask for padding. Give one text at a time.")
        if name in others:
            raise InputError(f"input {name!r} is made from the text, so it cannot be given too.")
        inputs[name] = np.stack(rows, input_axis(source, name))
    added = np.array([encoding.special_tokens_mask for encoding in encodings], bool)
    if fitter.overrides or any(encoding.overflowing for encoding in encodings):
        notes.append(fitter.about)
    files = [item for item in given if isinstance(item, Path)]
    files += [Path(tokenizer)] if isinstance(tokenizer, str | os.PathLike) else []
    inputs = feeds.filled_in(source, inputs)
    pad_id = fitter.tokenizer.padding["pad_id"]
    return Example(inputs, notes, files, None, fitter.tokenizer, pad_id, added)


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
