"""Works out the description that a tuned or cut model is saved with."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from graphtap.errors import InputError, listing
from graphtap.formats import editing
from graphtap.formats.description import Description
from graphtap.formats.source import Source
from graphtap.graph.layers.selection import Patterns
from graphtap.graph.topology import name_of
from graphtap.inputs import audio, images, text
from graphtap.inputs.class_names import class_names
from graphtap.inputs.examples import takes_no_text
from graphtap.inputs.image_processors import configured_recipe
from graphtap.inputs.image_recipe import PRESETS, Recipe
from graphtap.inputs.sizes import batch_dims


def of_inputs(
    source: Source, preprocess: Any = None, sizes: Mapping[str, int] | None = None
) -> Description:
    """How the model's inputs are prepared: by `preprocess`, or else as the model itself says.

    `preprocess` is a preset's name, a `Recipe`, or a tokenizer or its path.
    """
    tokenizer = preprocess if text.is_tokenizer(preprocess) else None
    recipe = None
    if isinstance(preprocess, Recipe):
        recipe = preprocess
    elif preprocess is not None and tokenizer is None:
        if not isinstance(preprocess, str | os.PathLike):
            raise InputError(
                f"a file can hold {listing(PRESETS)} or a tokenizer, not {preprocess!r:.60}."
            )
        recipe = images.recipe_for(source, str(preprocess))
    elif not audio.own_recipe(source) and any(
        images.takes_images(source, name_of(value)) for value in source.inputs
    ):
        with contextlib.suppress(InputError):
            recipe = images.saved_recipe(source) or configured_recipe(source)
    saved = None if tokenizer is None else text.saved_form(tokenizer)
    if saved is None and not takes_no_text(source):
        with contextlib.suppress(InputError):
            saved = text.saved_form(text.find_tokenizer(source))
    own, batches = source.description, batch_dims(source)
    return Description(
        images={} if recipe is None else recipe.to_plain(),
        sizes={n: size for n, size in {**own.sizes, **(sizes or {})}.items() if n not in batches},
        tokenizer={} if saved is None else asdict(saved),
        chat=own.chat,
        audio={} if (sound := audio.own_recipe(source)) is None else asdict(sound),
        function=own.function if preprocess is None else "",
    )


def cut(
    source: Source,
    to: Patterns,
    start: Patterns | None = None,
    head: int | None = None,
    preprocess: Any = None,
    sizes: Mapping[str, int] | None = None,
) -> Source:
    """A part of a model, which keeps the preprocessing of its inputs and the names of its classes.

    A part that starts inside the model has no preprocessing, and one that ends inside no classes.
    """
    part = editing.cut(source, to, start, head)
    if start is not None and preprocess is not None:
        raise InputError("a part that starts inside the model takes no images or texts to prepare.")
    found, own = Description(), source.description
    if start is None:
        found = of_inputs(source, preprocess, sizes)
    scores = own.scores or name_of(source.model.graph.outputs[0])
    if head is None and scores in map(name_of, part.model.graph.outputs):
        found = replace(found, task=own.task, scores=scores, classes=list(class_names(source)))
    return editing.with_description(part, found)


def contents(found: Description) -> list[str]:
    """What a description holds, in words."""
    parts = {
        f"{len(found.classes):,} classes": found.classes,
        "the preprocessing of images": found.images,
        "the tokenizer": found.tokenizer,
        "the preprocessing of audio": found.audio,
    }
    return [words for words, held in parts.items() if held]
