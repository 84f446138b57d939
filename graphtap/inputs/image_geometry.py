"""Where an image's pixels go: the resizes, crops and padding of a recipe.

One list of steps serves an image, its mask and its overlay, so that they stay aligned. The rules
round as the processors of transformers do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from graphtap.graph.facts import Array
from graphtap.inputs.image_recipe import NEAREST, Recipe, Resizing

if TYPE_CHECKING:
    from PIL import Image

Pair: TypeAlias = tuple[int, int]


class Resize(NamedTuple):
    """A step that stretches the image to a size."""

    height: int
    width: int


class Cutout(NamedTuple):
    """A step that cuts out a rectangle, which may reach beyond the image.

    `fill` is what lies beyond: `black`, the `mean` colour, a `mirror` image, or `zero` after
    normalisation.
    """

    height: int
    width: int
    top: int = 0
    left: int = 0
    fill: str = "black"


Step: TypeAlias = Resize | Cutout


def steps(recipe: Recipe, fixed: Sequence[int | None], height: int, width: int) -> list[Step]:
    """The steps for an image of this size. `fixed` has the sides that the model fixes."""
    if recipe.resizing:
        return [Resize(height, width), *_processor_steps(recipe.resizing, (height, width))]
    usual = recipe.size or (height, width)
    if recipe.shorter:
        ratio = min(recipe.shorter / min(usual), (recipe.longer or np.inf) / max(usual))
        usual = (max(int(usual[0] * ratio + 1e-6), 1), max(int(usual[1] * ratio + 1e-6), 1))
    final = (fixed[0] or usual[0], fixed[1] or usual[1])
    if recipe.crop:
        cover = max(
            int(final[0] / recipe.crop + 1e-6) / height, int(final[1] / recipe.crop + 1e-6) / width
        )
        before = int(height * cover + 1e-6), int(width * cover + 1e-6)
    else:
        before = recipe.stretch if recipe.stretch and final == usual else final
    return [Resize(*before), _centre_crop(before, final)]


def _processor_steps(how: Resizing, size: Pair) -> Iterator[Step]:
    if how.padding in ("mean first", "corner first"):
        square = (max(size), max(size))
        yield _centred(size, square, "mean") if how.padding == "mean first" else Cutout(*square)
        size = square
    if how.rule == "centre":
        assert how.size and how.crop
        part = [int(a / b * min(size)) or 1 for a, b in zip(how.size, how.crop, strict=True)]
        yield _centre_crop(size, (part[0], part[1]))
        yield Resize(*how.size)
        return
    if how.rule == "thumbnail":
        yield Resize(*(size := _by_shorter(how, *size)))
    height, width = _RULES[how.rule](how, *size)
    size = max(_up(height, how.multiple), how.multiple), max(_up(width, how.multiple), how.multiple)
    yield Resize(*size)
    if how.crop:
        yield _centre_crop(size, how.crop)
        size = how.crop
    step = how.pad_multiple
    padded = how.pad_size or (_up(size[0], step), _up(size[1], step))
    if how.padding == "mirror":
        # Swin2SR adds a whole step to a side that is a multiple already.
        yield Cutout(_up(size[0] + 1, step), _up(size[1] + 1, step), fill="mirror")
    elif how.padding == "corner":
        yield Cutout(*padded, fill="zero")
    elif how.padding in ("zero", "black", "mean"):
        yield _centred(size, padded, how.padding)


def _up(side: int, multiple: int) -> int:
    return -(-side // multiple) * multiple


def _centre_crop(size: Pair, crop: Pair) -> Cutout:
    return Cutout(*crop, (size[0] - crop[0]) // 2, (size[1] - crop[1]) // 2)


def _centred(size: Pair, padded: Pair, fill: str) -> Cutout:
    """Padding on all sides. An odd pixel goes last, where a crop that pads puts it first."""
    return Cutout(*padded, -((padded[0] - size[0]) // 2), -((padded[1] - size[1]) // 2), fill)


def _by_shorter(how: Resizing, height: int, width: int) -> Pair:
    """The shorter side becomes `shorter`, or less if the other would exceed `longer`."""
    short, long = sorted((height, width))
    capped = how.longer and long / short * how.shorter > how.longer
    exact = how.longer * short / long if capped else how.shorter
    # YOLOS alone scales an upright image whose width is right already.
    if short == round(exact) and not (how.rule == "shorter, down" and width < height):
        return height, width
    sides = round(exact), int(exact * long / short)
    return sides[::-1] if width < height else sides


def _down(how: Resizing, height: int, width: int) -> Pair:
    return height - height % how.multiple, width - width % how.multiple


def _by_shorter_rounded(how: Resizing, height: int, width: int) -> Pair:
    scale = how.shorter / min(height, width)
    sides = (how.shorter, scale * width) if height < width else (scale * height, how.shorter)
    scale = min(how.longer / max(sides), 1)
    return _down(how, int(scale * sides[0] + 0.5), int(scale * sides[1] + 0.5))


def _by_longer(how: Resizing, height: int, width: int) -> Pair:
    scale = how.longer / max(height, width)
    return int(height * scale + 0.5), int(width * scale + 0.5)


def _by_longer_with_least(how: Resizing, height: int, width: int) -> Pair:
    scale = how.longer / max(height, width)
    return max(round(height * scale), how.shorter), max(round(width * scale), how.shorter)


def _within(how: Resizing, height: int, width: int) -> Pair:
    assert how.size
    scale = min(how.size[0] / height, how.size[1] / width)
    return int(height * scale), int(width * scale)


def _shrunk(how: Resizing, height: int, width: int) -> Pair:
    assert how.size
    ratio = max(height / how.size[0], width / how.size[1], 1)
    return math.floor(height / ratio), math.floor(width / ratio)


def _least_scaled(how: Resizing, height: int, width: int) -> Pair:
    """The aspect is kept, and the side that needs less scaling gets its `size`."""
    assert how.size
    scale = min(how.size[0] / height, how.size[1] / width, key=lambda scale: abs(1 - scale))
    step = how.multiple
    return round(scale * height / step) * step, round(scale * width / step) * step


def _thumbnail(how: Resizing, height: int, width: int) -> Pair:
    assert how.size
    rows, columns = min(height, how.size[0]), min(width, how.size[1])
    if (rows, columns) == (height, width) or height == width:
        return rows, columns
    if height > width:
        return rows, int(width * rows / height)
    return int(height * columns / width), columns


# Each gives the resized height and width, which are then rounded up to `multiple`.
_RULES: dict[str, Callable[[Resizing, int, int], Pair]] = {
    "keep": lambda how, height, width: (height, width),
    "stretch": lambda how, height, width: how.size or (height, width),
    "down": _down,
    "shorter": _by_shorter,
    "shorter, down": lambda how, height, width: _down(how, *_by_shorter(how, height, width)),
    "shorter, rounded": _by_shorter_rounded,
    "longer": _by_longer,
    "longer, with least": _by_longer_with_least,
    "within": _within,
    "shrink": _shrunk,
    "least scaled": _least_scaled,
    "thumbnail": _thumbnail,
}


def applied(
    steps: Sequence[Step], image: Image.Image, resample: int, mean: tuple[int, ...]
) -> Image.Image:
    """An image after the steps. `clear_padding` finishes it once it is normalised."""
    from PIL import Image

    for step in steps:
        if isinstance(step, Resize):
            image = image.resize((step.width, step.height), resample)
        elif step.fill == "mirror":
            pixels = np.asarray(image)
            widths = [(0, step.height - image.height), (0, step.width - image.width), (0, 0)]
            image = Image.fromarray(np.pad(pixels, widths[: pixels.ndim], "symmetric"))
        else:
            image = _cut(image, step, mean if step.fill == "mean" else 0)
    return image


def applied_to_mask(steps: Sequence[Step], mask: Image.Image, padding: int) -> Image.Image:
    """A mask after the steps, with the label `padding` wherever the image is padded."""
    for step in steps:
        if isinstance(step, Resize):
            mask = mask.resize((step.width, step.height), NEAREST)
        else:
            mask = _cut(mask, step, padding)
    return mask


def _cut(image: Image.Image, box: Cutout, fill: int | tuple[int, ...]) -> Image.Image:
    from PIL import Image

    result = Image.new(image.mode, (box.width, box.height), fill)
    result.paste(image, (-box.left, -box.top))
    return result


def clear_padding(steps: Sequence[Step], planes: Array) -> None:
    """Set the padding of normalised channels × height × width to 0, if the last step says so."""
    inner, last = steps[-2:]
    if isinstance(last, Cutout) and last.fill == "zero":
        planes[:, : max(-last.top, 0)] = planes[:, inner.height - last.top :] = 0
        planes[:, :, : max(-last.left, 0)] = planes[:, :, inner.width - last.left :] = 0


def source_box(steps: Sequence[Step], size: Pair) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of the result, in an image of this width and height."""
    origin, scale, extent = np.zeros(2), np.ones(2), np.array(size)
    for step in steps:
        if isinstance(step, Resize):
            scale *= extent / (step.width, step.height)
        else:
            origin += scale * (step.left, step.top)
        extent = np.array((step.width, step.height))
    left, top, right, bottom = (round(float(x)) for x in (*origin, *(origin + scale * extent)))
    return left, top, max(right, left + 1), max(bottom, top + 1)
