"""The settings of image preprocessing, as plain data. Stores' fingerprints hash them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

# Pillow's numbers for its filters.
NEAREST, LANCZOS, BILINEAR, BICUBIC = range(4)


@dataclass(frozen=True)
class Resizing:
    """The geometry of an image processor: resize by a rule, crop the centre, then pad.

    Pairs are height and width. `image_geometry` has the rules and the kinds of padding.
    """

    rule: str = "keep"
    size: tuple[int, int] | None = None
    shorter: int = 0
    longer: int = 0
    # The resized sides are multiples of this.
    multiple: int = 1
    crop: tuple[int, int] | None = None
    padding: str = ""
    pad_size: tuple[int, int] | None = None
    pad_multiple: int = 1

    @property
    def final_size(self) -> tuple[int, int] | None:
        """The height and width of the result, if they are the same for every image."""
        if self.pad_size or self.pad_multiple > 1:
            return self.pad_size
        if self.rule == "centre":
            return self.size
        return self.crop or (self.size if self.rule == "stretch" and self.multiple == 1 else None)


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
    resample: int = BILINEAR
    # A processor's geometry that the sizes above cannot express. It takes their place, unless the
    # model fixes another size.
    resizing: Resizing | None = None
    # The processor's class and file, and the settings of it that are not followed.
    processor: str = ""
    unfollowed: tuple[str, ...] = ()
    # Whether the processor would shift the classes of a mask down by one.
    reduces_labels: bool = False
    # Whether it is what the model was saved with, or overrides that, in words.
    origin: str = ""

    @property
    def description(self) -> str:
        """How an image was prepared, to follow "Images are"."""
        origin = f", {self.origin}" if self.origin else ""
        if not self.unfollowed:
            return self.about + origin
        done = "prepared in part" if self.about.startswith("prepared as") else self.about
        return f"{done}{origin}; not followed from {self.processor}: {', '.join(self.unfollowed)}"

    def to_plain(self) -> dict[str, Any]:
        """The fields, for a model's description. Their names are part of its format."""
        return {name: value for name, value in asdict(self).items() if name != "origin"}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Recipe:
        def frozen(named: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(x) if isinstance(x, list) else x for name, x in named.items()}

        resizing = Resizing(**frozen(plain["resizing"])) if plain.get("resizing") else None
        return replace(cls(**frozen(plain)), resizing=resizing)

    def departing(self, setting: str) -> Recipe:
        """This recipe, with one more setting of its processor marked as not followed."""
        return replace(self, unfollowed=(*self.unfollowed, setting)) if self.processor else self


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
