"""Image files as they are really saved, fitted to a model's layout, size and normalisation."""

from __future__ import annotations

import contextlib
import json
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphtap.errors import InputError, listing
from graphtap.formats.files import head
from graphtap.formats.source import Source
from graphtap.graph import facts
from graphtap.graph.facts import Array
from graphtap.graph.shapes import dims
from graphtap.inputs.feeds import signature
from graphtap.inputs.sizes import required_sizes

if TYPE_CHECKING:
    from PIL import Image

# Pillow knows more, some of which it hands to other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
CONFIG = "preprocessor_config.json"
_BILINEAR = 2
# What Pillow's readers raise on a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)


@dataclass(frozen=True)
class Recipe:
    """Image preprocessing: resize, crop the centre, then `(pixel * scale - mean) / std`.

    Pixels run from 0 to 255.
    """

    # What it is, for the note that says how an image was prepared.
    about: str = "scaled to 0-1, not normalised"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    # Height and width, for a model that leaves them open.
    size: tuple[int, int] | None = None
    # If set, the aspect is kept, and the crop takes this share of the shorter side.
    crop: float | None = None
    # The shorter side, for a model that takes any aspect.
    shorter: int | None = None
    longer: int | None = None
    # The image is first stretched to this, and then cropped.
    stretch: tuple[int, int] | None = None
    resample: int = _BILINEAR


PRESETS = {
    "imagenet": Recipe(
        "normalised for ImageNet",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        size=(224, 224),
        crop=224 / 256,
    ),
    "unit": Recipe(),
    "raw": Recipe("left at 0-255", scale=1),
}


def recipe_for(
    source: Source,
    preset: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
) -> Recipe:
    """A preset, or else the configuration beside the model, changed by the other arguments.

    `mean` and `std` are in the model's channel order. If either has a number above 1, both are
    taken to be for pixels of 0 to 255.
    """
    if preset is not None and preset not in PRESETS:
        raise InputError(f"there is no preprocessing {preset!r}. There are: {listing(PRESETS)}.")
    recipe = PRESETS[preset] if preset else _beside(source)
    if bgr and not recipe.bgr:
        recipe = replace(recipe, mean=recipe.mean[::-1], std=recipe.std[::-1], bgr=True)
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
    return recipe


def beside(source: Source, name: str) -> Path | None:
    """The file of this name that came with the model."""
    return near(source.files[0], name) if source.files else None


def near(model: Path, name: str) -> Path | None:
    folders = [model.parent]
    # Hugging Face repositories keep their ONNX files one folder down.
    if model.absolute().parent.name == "onnx":
        folders.append(model.absolute().parent.parent)
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _beside(source: Source) -> Recipe:
    path = beside(source, CONFIG)
    if path is None:
        return Recipe()
    try:
        return _from_config(json.loads(path.read_text("utf-8-sig")))
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError) as cause:
        raise InputError(
            f"{path} cannot be read: {cause!r}. `--preprocess` overrides it."
        ) from cause


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    height, width = size if isinstance(size, list) else (size, size)
    return int(height), int(width)


def _from_config(config: Mapping[str, Any]) -> Recipe:
    def numbers(key: str, default: float) -> tuple[float, ...]:
        given = config.get(key) if config.get("do_normalize", True) else None
        return tuple(map(float, np.ravel(default if given is None else given)))

    recipe = Recipe(
        f"prepared as {CONFIG} says",
        float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1,
        numbers("image_mean", 0),
        numbers("image_std", 1),
        bool(config.get("do_flip_channel_order")),
        resample=range(6)[config.get("resample", _BILINEAR)],
    )
    size = config.get("size") if config.get("do_resize", True) else None
    if size is None:
        return recipe
    pair = _pair(size)
    by_edge = isinstance(size, Mapping) and "shortest_edge" in size
    if config.get("crop_pct"):
        # ConvNeXt's processor, which ResNet uses too, stretches at 384 pixels and above.
        return replace(recipe, size=pair, crop=float(config["crop_pct"]) if pair[0] < 384 else None)
    if config.get("do_center_crop") and config.get("crop_size"):
        crop = _pair(config["crop_size"])
        if by_edge or isinstance(size, int):
            return replace(recipe, size=crop, crop=min(crop) / pair[0])
        return replace(recipe, size=crop, stretch=pair)
    if by_edge or "max_size" in config:
        longer = size.get("longest_edge") if by_edge else config["max_size"]
        return replace(recipe, shorter=pair[0], longer=longer and int(longer))
    return replace(recipe, size=pair)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[Image.Image, str | None]]:
    """An upright image in its own mode, and the name of its format."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    head(path, InputError)
    Image.init()
    # `catch_warnings` is not safe in the threads that decode a data set.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        with Image.open(path, formats=[f for f in FORMATS if f in Image.OPEN]) as file:
            file.load()
            # Pillow turns the image, and then fails to write back tags that a camera got wrong.
            with contextlib.suppress(*_DAMAGE):
                ImageOps.exif_transpose(file, in_place=True)
            yield file, file.format
    except UnidentifiedImageError as cause:
        raise InputError(
            f"{path} is not an image, or a .npy, .npz or .safetensors file."
        ) from cause
    except (*_DAMAGE, Image.DecompressionBombError) as cause:
        raise InputError(f"{path} cannot be read as an image: {cause}") from cause


def open_image(path: Path) -> Image.Image:
    """An upright, 8-bit image in mode L, RGB or RGBA."""
    with opened(path) as (image, _):
        return eight_bit(image)


def eight_bit(image: Image.Image) -> Image.Image:
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255.
        pixels = np.asarray(image, np.float64)
        peak = pixels.max(initial=0)
        top = 65535 if image.mode.startswith("I;16") or peak > 255 else 255
        top = 1 if image.mode == "F" and peak <= 1 else top
        return Image.fromarray(np.rint(np.clip(pixels / top, 0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def on_white(image: Image.Image) -> Image.Image:
    from PIL import Image

    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)


class ImageFitter:
    """Turns images into samples for one input, without the batch axis."""

    def __init__(
        self, source: Source, name: str, recipe: Recipe, sizes: Mapping[str, int] | None = None
    ) -> None:
        value = source.values[name]
        shape = facts.shape_of(value)
        known = required_sizes(source, sizes or {})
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
        image = self.resize(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[self.channels]))
        pixels = np.asarray(image).reshape(image.height, image.width, self.channels)
        recipe = self.recipe
        if recipe.bgr and self.channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        mean, std = (
            np.resize(np.array(x, np.float32), (self.channels, 1, 1))
            for x in (recipe.mean, recipe.std)
        )
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        planes *= recipe.scale / std
        planes -= mean / std
        if self._dtype == np.int8:
            planes -= 128
        sample = (
            planes[0] if self.channel_axis is None else np.moveaxis(planes, 0, self.channel_axis)
        )
        return np.ascontiguousarray(sample, self._dtype)

    def resize(self, image: Image.Image, resample: int | None = None) -> Image.Image:
        """The image, or its mask, at the size that the model takes."""
        size, crop = self.geometry(image)
        return image.resize(size, self.recipe.resample if resample is None else resample).crop(crop)

    def geometry(self, image: Image.Image) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The width and height that an image is resized to, and the box that is then cut out."""
        recipe = self.recipe
        usual = recipe.size or (image.height, image.width)
        if recipe.shorter:
            ratio = min(recipe.shorter / min(usual), (recipe.longer or np.inf) / max(usual))
            usual = (max(int(usual[0] * ratio + 1e-6), 1), max(int(usual[1] * ratio + 1e-6), 1))
        height, width = (fixed or free for fixed, free in zip(self._fixed, usual, strict=True))
        if recipe.crop:
            cover = max(
                int(height / recipe.crop + 1e-6) / image.height,
                int(width / recipe.crop + 1e-6) / image.width,
            )
            before = int(image.height * cover + 1e-6), int(image.width * cover + 1e-6)
        else:
            before = (
                recipe.stretch if recipe.stretch and (height, width) == usual else (height, width)
            )
        top, left = (before[0] - height) // 2, (before[1] - width) // 2
        return (before[1], before[0]), (left, top, left + width, top + height)


def takes_images(source: Source, name: str) -> bool:
    value = source.values[name]
    numeric = facts.is_float(value) or (value.dtype is not None and value.dtype.is_integer())
    return numeric and facts.is_tensor(value) and facts.rank_of(value) in (3, 4, None)
