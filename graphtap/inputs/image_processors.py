"""Reads the image processor that transformers saved beside a model into a `Recipe`.

The recipe gives the pixels of the processor's Pillow backend, or names what it does not follow.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphtap.errors import InputError
from graphtap.formats.source import Source
from graphtap.inputs.companion_files import beside, optional_settings
from graphtap.inputs.image_processor_classes import (
    CLASSES,
    MAX_SIZES,
    ProcessorClass,
    Settings,
    class_of_model,
    pair,
)
from graphtap.inputs.image_recipe import BILINEAR, Recipe, Resizing

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
# The keys that are followed whatever the class, and those that do not affect the pixels.
_COMMON_KEYS = re.compile(
    r"do_(resize|rescale|normalize|center_crop|flip_channel_order|convert_rgb)|(crop_|max_)?size"
    r"|crop_pct|resample|rescale_factor|image_(mean|std)|.*_type|.*_class|auto_map|data_format"
)


def configured_recipe(source: Source) -> Recipe | None:
    """The recipe of the image processor beside a model, if there is one."""
    # This is the order in which transformers looks.
    for name, key in ("processor_config.json", "image_processor"), ("preprocessor_config.json", ""):
        if (path := beside(source, name)) is None:
            continue
        try:
            config = json.loads(path.read_text("utf-8-sig"))
            if not key or key in config:
                config = config[key] if key else config
                return _recipe(config, _class_name(config, source), name)
        except (*_MALFORMED, OSError) as cause:
            raise InputError(
                f"{path} cannot be read: {cause!r}. `--preprocess` overrides it."
            ) from cause
    return None


def _class_name(config: Settings, source: Source) -> str:
    """The processor's class as the file names it, or else as the model's type implies it."""
    for key in ("AutoImageProcessor", "AutoFeatureExtractor"):
        if custom := (config.get("auto_map") or {}).get(key):
            return str(custom)
    if named := config.get("image_processor_type") or config.get("feature_extractor_type"):
        return str(named)
    model = optional_settings(beside(source, "config.json"))
    implied = class_of_model(str(model.get("model_type")))
    return str(model.get("image_processor_type") or (f"{implied}ImageProcessor" if implied else ""))


def _recipe(config: Settings, class_name: str, file: str) -> Recipe:
    family = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", class_name)
    recipe = _of_known_class(config, family) if family in CLASSES else _of_unknown_class(config)
    return replace(
        recipe,
        about=f"prepared as {file} says",
        processor=f"{class_name or 'the unnamed processor'} in {file}",
        reduces_labels=bool(config.get("do_reduce_labels") or config.get("reduce_labels")),
    )


def _of_unknown_class(config: Settings) -> Recipe:
    """The common settings in their common meaning."""
    recipe = _with_numbers(config)
    others = [key for key, value in config.items() if value and not _COMMON_KEYS.fullmatch(key)]
    # Where patches are merged, `size` bounds the number of pixels.
    sized = None if "merge_size" in config else _with_common_size(recipe, config)
    unfollowed = ("its own steps and defaults", *([] if sized else ["size"]), *others)
    return replace(sized or recipe, unfollowed=unfollowed)


def _of_known_class(config: Settings, family: str) -> Recipe:
    known = CLASSES[family]
    settings = _settings(config, family)
    unfollowed = [key for key in known.unsupported if settings.get(key)]
    settings |= dict.fromkeys((*known.ignored, *unfollowed), False)
    settings |= dict.fromkeys(known.always, True)
    recipe = _with_numbers(settings)
    if family == "EfficientNet":
        offset = bool(settings.get("rescale_offset") and settings["do_rescale"])
        again = np.ravel(settings["image_std"]) if settings["include_top"] else 1
        mean = tuple(x + offset for x in recipe.mean)
        recipe = replace(recipe, mean=mean, std=tuple(np.multiply(recipe.std, again).tolist()))
    # A model that fixes another size than the processor's falls back on these sizes.
    sized = _with_common_size(recipe, settings) or recipe
    try:
        resizing = _resizing(known, settings)
    except _MALFORMED:
        return replace(sized, unfollowed=(*unfollowed, "size"))
    if resizing.padding.startswith("mean") and not settings["do_normalize"]:
        unfollowed.append("the colour of the padding")
    simple = _without_resizing(recipe, resizing, settings.get("crop_pct"))
    return replace(simple or replace(sized, resizing=resizing), unfollowed=tuple(unfollowed))


def _settings(config: Settings, family: str) -> dict[str, Any]:
    """A file's settings over its class's defaults, with old forms of keys and sizes updated."""
    known = CLASSES[family]
    settings = {**known.defaults, **{k: v for k, v in config.items() if v is not None}}
    # A switch that is written as null is off.
    settings |= {k: False for k, v in config.items() if v is None and k.startswith("do_")}
    if "do_flip_channel_order" not in known.defaults:
        settings["do_flip_channel_order"] = False
    if "do_pad" not in config and "pad_and_return_pixel_mask" in config:
        settings["do_pad"] = config["pad_and_return_pixel_mask"]
    size = settings.get("size")
    if isinstance(size, int) and not known.square:
        longer = config.get("max_size", MAX_SIZES[family]) if family in MAX_SIZES else None
        settings["size"] = {"shortest_edge": size, "longest_edge": longer}
    elif isinstance(size, int | list):
        sides = pair(size)[:: -1 if family == "Donut" else 1]
        settings["size"] = {"height": sides[0], "width": sides[1]}
    return settings


def _with_numbers(settings: Settings) -> Recipe:
    """A recipe with the scale, normalisation, channel order and filter, and no sizes."""

    def numbers(key: str, default: float) -> tuple[float, ...]:
        given = settings.get(key) if settings.get("do_normalize", True) else None
        return tuple(map(float, np.ravel(default if given is None else given)))

    rescales = settings.get("do_rescale", True)
    return Recipe(
        scale=float(settings.get("rescale_factor", 1 / 255)) if rescales else 1,
        mean=numbers("image_mean", 0),
        std=numbers("image_std", 1),
        bgr=bool(settings.get("do_flip_channel_order")),
        resample=range(6)[settings.get("resample", BILINEAR)],
    )


def _with_common_size(recipe: Recipe, settings: Settings) -> Recipe | None:
    """A recipe with the sizes that most classes would mean, or None if `size` has another form."""
    size = settings.get("size") if settings.get("do_resize", True) else None
    if size is None:
        return recipe
    try:
        sides = pair(size)
    except KeyError:
        return None
    by_edge = isinstance(size, Mapping) and "shortest_edge" in size
    if share := settings.get("crop_pct"):
        return replace(recipe, size=sides, crop=float(share) if sides[0] < 384 else None)
    if settings.get("do_center_crop") and settings.get("crop_size"):
        crop = pair(settings["crop_size"])
        if by_edge or isinstance(size, int):
            return replace(recipe, size=crop, crop=min(crop) / sides[0])
        return replace(recipe, size=crop, stretch=sides)
    if by_edge or "max_size" in settings:
        longer = size.get("longest_edge") if by_edge else settings["max_size"]
        return replace(recipe, shorter=sides[0], longer=longer and int(longer))
    return replace(recipe, size=sides)


def _resizing(known: ProcessorClass, settings: Settings) -> Resizing:
    """A known class's geometry. It raises for a combination that has none here."""
    resizing = known.resize(settings) if settings["do_resize"] else Resizing()
    if not settings["do_resize"] and known.needs_resize:
        raise ValueError("its other steps depend on the resize")
    if settings.get("do_center_crop") and resizing.rule != "centre":
        crop = pair(settings["crop_size"])
        if resizing.crop not in (None, crop):
            raise ValueError("it crops twice")
        resizing = replace(resizing, crop=crop)
    if not settings.get("do_pad"):
        return resizing
    padded, size = replace(resizing, padding=known.padding), settings.get("pad_size")
    match known.padding:
        case "corner":
            # Without a size, it only pads the images of a batch to the largest.
            return replace(padded, pad_size=pair(size)) if size else resizing
        case "zero":
            step = int(settings.get("size_divisor") or 1)
            exact = resizing.final_size and not any(side % step for side in resizing.final_size)
            return resizing if exact or step == 1 else replace(padded, pad_multiple=step)
        case "mirror":
            return replace(padded, pad_multiple=int(settings.get("size_divisor") or size or 8))
        case "mean" if not settings["do_resize"]:
            return replace(resizing, padding="mean first")
        case "black" | "mean":
            return replace(padded, pad_size=pair(settings["size"]))
    return padded


def _without_resizing(recipe: Recipe, how: Resizing, share: float | None) -> Recipe | None:
    """The same geometry in a recipe's own sizes, if they can express it.

    Stores' fingerprints hold that form, so it must be used wherever it is right.
    """
    if how.padding or how.multiple > 1 or how.longer:
        return None
    if how.rule == "stretch":
        return replace(recipe, size=how.crop or how.size, stretch=how.size if how.crop else None)
    if how.rule == "shorter" and how.crop is None:
        return replace(recipe, shorter=how.shorter)
    if how.rule == "shorter" and how.crop and how.crop[0] == how.crop[1]:
        if not share or int(how.crop[0] / share + 1e-6) != how.shorter:
            share = how.crop[0] / how.shorter
        return replace(recipe, size=how.crop, crop=float(share))
    return recipe if how == Resizing() else None
