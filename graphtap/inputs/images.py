"""Fits images to a model's layout, size and normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.description import damaged
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.shapes import dims
from graphtap.inputs import image_geometry
from graphtap.inputs.feeds import signature
from graphtap.inputs.image_files import on_white
from graphtap.inputs.image_processors import configured_recipe
from graphtap.inputs.image_recipe import NEAREST, PRESETS, Recipe
from graphtap.inputs.sizes import required_sizes
from graphtap.plan import IGNORED_LABEL

if TYPE_CHECKING:
    from PIL import Image


def saved_recipe(source: Source) -> Recipe | None:
    """The preprocessing that a tuned or cut model was saved with."""
    try:
        return Recipe.from_plain(plain) if (plain := source.description.images) else None
    except (TypeError, AttributeError) as cause:
        raise damaged(source.name, cause) from cause


def recipe_for(
    source: Source,
    preset: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
) -> Recipe:
    """A preset, or else the model's own or that beside it, changed by the other arguments.

    `mean` and `std` are in the model's channel order. If either has a number above 1, both are
    taken to be for pixels of 0 to 255.
    """
    if preset is not None and preset not in PRESETS:
        raise InputError(f"there is no preprocessing {preset!r}. There are: {listing(PRESETS)}.")
    saved = saved_recipe(source)
    recipe = PRESETS[preset] if preset else saved or configured_recipe(source) or Recipe()
    if bgr and not recipe.bgr:
        recipe = replace(recipe, mean=recipe.mean[::-1], std=recipe.std[::-1], bgr=True)
        recipe = recipe.departing("the order of the channels")
    if mean or std:
        if 0 in (std or ()):
            raise InputError("a standard deviation of 0 cannot be divided by.")
        raw = preset == "raw" or max(map(abs, [*(mean or ()), *(std or ())])) > 1
        unit = recipe.scale if raw else recipe.scale * 255
        kept = recipe if recipe.about != Recipe.about else replace(recipe, std=(unit,))
        recipe = replace(
            recipe,
            scale=1 if raw else 1 / 255,
            mean=tuple(mean or [x / unit for x in kept.mean]),
            std=tuple(std or [x / unit for x in kept.std]),
        )
        numbers = f"mean {list(recipe.mean)} and std {list(recipe.std)}"
        recipe = replace(recipe, about=f"scaled to 0-{255 if raw else 1}, with {numbers}")
    if saved is None:
        return recipe
    if replace(recipe, about=saved.about, unfollowed=saved.unfollowed) == saved:
        return replace(recipe, origin=f"as saved in {source.name}")
    return replace(
        recipe, origin=f"which overrides what {source.name} was saved with ({saved.about})"
    )


class ImageFitter:
    """Turns images into samples for one input, without the batch axis."""

    def __init__(
        self, source: Source, name: str, recipe: Recipe, sizes: Mapping[str, int] | None = None
    ) -> None:
        value = source.values[name]
        shape = facts.shape_of(value)
        saved, sizes = source.description.sizes, sizes or {}
        known = required_sizes(source, {**saved, **sizes})
        if changed := [f"{n}={size}" for n, size in saved.items() if sizes.get(n, size) != size]:
            origin = f"at a size that overrides the saved {listing(changed)}"
            recipe = replace(recipe, origin=", ".join(filter(None, [recipe.origin, origin])))
        declared = [
            d if isinstance(d, int) else known.get(str(d)) for d in shape or [dims.unknown()] * 4
        ]
        if not takes_images(source, name) or value.dtype is None:
            raise InputError(f"input {name!r} is {signature(value)}, which is not an image.")
        self.batched = len(declared) == 4 or declared[0] == 1
        axes = declared[1:] if self.batched else declared
        self.channel_axis: int | None = None
        self.channels = 1
        if len(axes) == 3:
            told = source.axes.channel(value)
            last = axes[2] in (1, 3, 4) and axes[0] not in (1, 3, 4)
            open_ended = axes[0] is None and axes[2] is None and told == len(declared) - 1
            self.channel_axis = 2 if last or open_ended else 0
            self.channels = axes.pop(self.channel_axis) or 3
        if self.channels not in (1, 3, 4):
            raise InputError(f"input {name!r} is {signature(value)}, and no image has that layout.")
        self._fixed = axes
        self._dtype = value.dtype.numpy()
        recipe = _at_fixed_size(recipe, axes)
        self.recipe = (
            recipe
            if facts.is_float(value)
            else replace(recipe, about=PRESETS["raw"].about, scale=1, mean=(0,), std=(1,))
        )
        if any(
            len(x) not in (1, self.channels) and len(set(x)) > 1
            for x in (self.recipe.mean, self.recipe.std)
        ):
            raise InputError(
                f"input {name!r} has {self.channels} channels, which mean and std do not fit."
            )

    def __call__(self, image: Image.Image) -> Array:
        image = image if self.channels == 4 else on_white(image)
        image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[self.channels])
        recipe, steps = self.recipe, self._steps(image)
        image = image_geometry.applied(steps, image, recipe.resample, self._mean_colour())
        pixels = np.asarray(image).reshape(image.height, image.width, self.channels)
        if recipe.bgr and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        mean, std = (
            np.resize(np.array(x, np.float32), (self.channels, 1, 1))
            for x in (recipe.mean, recipe.std)
        )
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        planes *= recipe.scale / std
        planes -= mean / std
        image_geometry.clear_padding(steps, planes)
        if self._dtype == np.int8:
            planes -= 128
        sample = (
            planes[0] if self.channel_axis is None else np.moveaxis(planes, 0, self.channel_axis)
        )
        return np.ascontiguousarray(sample, self._dtype)

    def fit_mask(self, mask: Image.Image, image: Image.Image) -> Image.Image:
        """A mask of class numbers, resized and cropped as its image is. Padding has no class."""
        mask = mask.resize(image.size, NEAREST)
        return image_geometry.applied_to_mask(self._steps(image), mask, IGNORED_LABEL)

    def visible_part(self, image: Image.Image) -> Image.Image:
        """What the model is given of an image, with any padding, at the image's own resolution."""
        return image.crop(self.visible_box(image.size))

    def visible_box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """The corners of `visible_part`, in an image of this width and height."""
        steps = image_geometry.steps(self.recipe, self._fixed, size[1], size[0])
        return image_geometry.source_box(steps, size)

    def _steps(self, image: Image.Image) -> list[image_geometry.Step]:
        return image_geometry.steps(self.recipe, self._fixed, image.height, image.width)

    def _mean_colour(self) -> tuple[int, ...]:
        resizing = self.recipe.resizing
        mean = self.recipe.mean if resizing and resizing.padding.startswith("mean") else (0,)
        return tuple(int(x if x > 1 else x * 255) for x in np.resize(mean, self.channels))


def _at_fixed_size(recipe: Recipe, fixed: Sequence[int | None]) -> Recipe:
    """A recipe for a model that fixes the height or the width. The model's size wins."""
    own = (recipe.resizing.final_size if recipe.resizing else recipe.size) or (None, None)
    if all(side in (None, usual) for side, usual in zip(fixed, own, strict=True)):
        return recipe
    shown = "×".join(str(side or "any") for side in fixed)
    return replace(recipe, resizing=None).departing(f"size (the input is {shown})")


def takes_images(source: Source, name: str) -> bool:
    value = source.values[name]
    numeric = facts.is_float(value) or (value.dtype is not None and value.dtype.is_integer())
    return numeric and facts.is_tensor(value) and facts.rank_of(value) in (3, 4, None)
