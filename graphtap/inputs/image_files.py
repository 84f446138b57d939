"""Image files as they are really saved: turned, transparent, or of 16 bits."""

from __future__ import annotations

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.files import head

if TYPE_CHECKING:
    from PIL import Image

# Pillow knows more, some of which it hands to other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif"),
    # These cannot be read, but leaving them out would drop samples in silence.
    *(".heic", ".heif"),
)
# What Pillow's readers raise on a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)


@contextlib.contextmanager
def opened(path: Path, content: bytes | None = None) -> Iterator[tuple[Image.Image, str | None]]:
    """An upright image in its own mode, and the name of its format.

    With `content`, that is read, and `path` only names it.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    if content is None:
        head(path, InputError)
    given = path if content is None else io.BytesIO(content)
    Image.init()
    # `catch_warnings` is not safe in the threads that decode a data set.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        with Image.open(given, formats=[f for f in FORMATS if f in Image.OPEN]) as file:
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


def open_image(path: Path, content: bytes | None = None) -> Image.Image:
    """An upright, 8-bit image in mode L, RGB or RGBA."""
    with opened(path, content) as (image, _):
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
