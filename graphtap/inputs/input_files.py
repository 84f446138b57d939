"""A model's inputs, from `FILE`, `NAME=FILE`, `NAME=NUMBER` and `NAME=TEXT` arguments."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats import array_file, result_file
from graphtap.formats.files import head
from graphtap.formats.source import Source
from graphtap.graph import facts, topology
from graphtap.graph.shapes.dims import Shape
from graphtap.inputs import feeds, images
from graphtap.inputs.image_files import open_image
from graphtap.inputs.image_recipe import Recipe


@dataclass
class Given:
    """Inputs from the command line, with the files that they came from."""

    inputs: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_images: bool = False


def split_argument(text: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Split `NAME=FILE`. Both can hold `=`, so a file that exists and a known name come first."""
    if os.path.exists(text) or "=" not in text:
        return None, text
    name = max((n for n in names if text.startswith(f"{n}=")), key=len, default=text.split("=")[0])
    return name, text[len(name) + 1 :]


def literal(text: str) -> Any:
    """A number or a list of numbers, as in `16000`, `3,7` or `[[1, 2]]`; None for anything else."""
    if os.path.exists(text):
        return None
    for spelled in (text, f"[{text}]"):
        try:
            array = np.array(json.loads(spelled))
        except (ValueError, RecursionError):
            continue
        return array if array.dtype.kind in "bif" and text else None
    return None


def read_arrays(path: Path) -> Mapping[str, Any] | None:
    """The arrays of a file by name, or None if it may be an image."""
    start = head(path, InputError)
    known = start.startswith((b"\x93NUMPY", b"PK", b"\x80")) or start[8:10] == b'{"'
    return (
        result_file.read(path).values if known or path.suffix in array_file.READ_SUFFIXES else None
    )


def read_one(text: str, name: str | None = None) -> Any:
    """One array: a literal, the only one in a file, or the one there that is called `name`."""
    if (array := literal(text)) is not None:
        return array
    arrays = read_arrays(Path(text))
    if arrays is None:
        raise InputError(f"{text} is not a .npy, .npz or .safetensors file.")
    if len(arrays) != 1 and name not in arrays:
        raise InputError(
            f"{text} holds {listing(arrays) or 'no array'}, and none is called {name!r}."
        )
    return arrays[name] if name is not None and name in arrays else next(iter(arrays.values()))


def read_inputs(
    source: Source,
    arguments: Sequence[str],
    needed: Sequence[str],
    recipe: Callable[[], Recipe],
    sizes: Mapping[str, int],
) -> Given:
    """Read the arguments into a model's inputs. Several images or texts for one make a batch."""
    names = [topology.name_of(value) for value in source.inputs]
    given, pictures, texts = Given(), defaultdict(list), defaultdict(list)
    for argument in arguments:
        name, text = split_argument(argument, [*names, *source.defaults])
        if name is not None:
            feeds.by_name(source, {name: None}, needed)
            if source.values[name].dtype == facts.DataType.STRING and not _names_arrays(text):
                texts[name].append(text)
                continue
        arrays = (
            {"": literal(text)} if name and literal(text) is not None else read_arrays(Path(text))
        )
        given.files.append(Path(text))
        if arrays is None:
            able = [n for n in names if images.takes_images(source, n)] or names
            pictures[name or _only(source, able, needed, text)].append(Path(text))
            continue
        if name is not None:
            arrays = {
                name: next(iter(arrays.values())) if len(arrays) == 1 else read_one(text, name)
            }
        elif len(arrays) == 1 and (_is_unnamed(text, arrays, names)):
            arrays = {_only(source, names, needed, text): next(iter(arrays.values()))}
        try:
            feeds.by_name(source, arrays, needed)
        except InputError as error:
            raise InputError(f"{text}: {error}") from None
        if twice := arrays.keys() & given.inputs.keys():
            raise InputError(f"input {listing(map(repr, twice))} was given twice.")
        given.inputs.update(arrays)
    for name, strings in texts.items():
        if name in given.inputs:
            raise InputError(f"input {name!r} was given twice.")
        given.inputs[name] = _strings(strings, facts.shape_of(source.values[name]))
        given.notes += [
            f"Input {name!r} is the text {text!r}, and not what that file holds."
            for text in strings
            if os.path.isfile(text)
        ]
    for name, paths in pictures.items():
        if name in given.inputs:
            raise InputError(f"input {name!r} was given twice.")
        fitter = images.ImageFitter(source, name, recipe(), sizes)
        given.inputs[name] = _batch(fitter, paths)
        order = ", as BGR" if fitter.recipe.bgr else ""
        shape = list(given.inputs[name].shape)
        given.has_images = True
        files = listing(path.name for path in paths)
        given.notes.append(f"{files}: fitted to {shape}{order}, {fitter.recipe.description}.")
    return given


def _names_arrays(text: str) -> bool:
    return text.lower().endswith(tuple(array_file.READ_SUFFIXES))


def _strings(texts: Sequence[str], shape: Shape | None) -> facts.Array:
    """Texts as a string input, along its first axis that is not fixed at 1."""
    if shape is None or (not shape and len(texts) > 1):
        return np.array(texts, object)
    axis = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    # A fixed size that the texts fill is meant before an open one, as for a row of a table.
    axis = shape.index(len(texts)) if len(texts) > 1 and len(texts) in shape else axis
    return np.array(texts, object).reshape([-1 if a == axis else 1 for a in range(len(shape))])


def _is_unnamed(text: str, arrays: Mapping[str, Any], names: Sequence[str]) -> bool:
    """Whether the one array of a file has no name of its own to go by."""
    (key,) = arrays
    return key not in names and (key == "arr_0" or head(Path(text), InputError).startswith(b"\x93"))


def _only(source: Source, able: Sequence[str], needed: Sequence[str], text: str) -> str:
    choice = able if len(able) == 1 else [name for name in able if name in needed]
    if len(choice) != 1:
        raise InputError(
            f"say which input {text} is for, as in `--input NAME={text}`.\n{feeds.expected(source)}"
        )
    return choice[0]


def _batch(fitter: images.ImageFitter, paths: Sequence[Path]) -> facts.Array:
    samples = [fitter(open_image(path)) for path in paths]
    if len({sample.shape for sample in samples}) > 1:
        raise InputError(f"{listing(paths)} differ in size. Choose one with `--dim NAME=N`.")
    return np.stack(samples) if fitter.batched or len(samples) > 1 else samples[0]


def peek(arguments: Sequence[str]) -> Any:
    """The arrays among the arguments, before the model's inputs are known.

    They come as a dict by name, or as one array if it has no name.
    """
    found: dict[str | None, Any] = {}
    for argument in arguments:
        name, text = split_argument(argument, ())
        arrays = read_arrays(Path(text)) if os.path.isfile(text) else None
        if arrays and len(arrays) == 1 and (name or _is_unnamed(text, arrays, ())):
            arrays = {name or "": next(iter(arrays.values()))}
        found.update((arrays or {}).items())
    return found.get("", found or None)
