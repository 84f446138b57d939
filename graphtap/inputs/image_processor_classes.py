"""The image processors of transformers: each class's defaults, and how it reads its settings.

A configuration file leaves out whatever its class does by default, and the same key means other
things to other classes. A test compares each row with transformers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from graphtap.inputs.image_recipe import BICUBIC, BILINEAR, LANCZOS, NEAREST, Resizing

Settings: TypeAlias = Mapping[str, Any]


def pair(size: Any) -> tuple[int, int]:
    """A height and a width, from a number, a list or a dict."""
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    height, width = size if isinstance(size, list) else (size, size)
    if min(height, width) < 1:
        raise ValueError(f"{size} is not a size")
    return int(height), int(width)


def _plain(settings: Settings) -> Resizing:
    size = settings["size"]
    if size.get("shortest_edge"):
        longer = int(size.get("longest_edge") or 0)
        return Resizing("shorter", shorter=pair(size)[0], longer=longer)
    if size.get("max_height"):
        return Resizing("within", pair([size["max_height"], size["max_width"]]))
    return Resizing("stretch", pair(size))


def _convnext(settings: Settings) -> Resizing:
    size = pair(settings["size"])
    if size[0] >= 384:
        return Resizing("stretch", size)
    return Resizing("shorter", shorter=int(size[0] / settings["crop_pct"]), crop=size)


def _poolformer(settings: Settings) -> Resizing:
    height, width = (int(side / settings["crop_pct"]) for side in pair(settings["size"]))
    if height == width:
        return Resizing("shorter", shorter=height)
    return Resizing("stretch", (height, width))


def _levit(settings: Settings) -> Resizing:
    plain = _plain(settings)
    return replace(plain, shorter=int(256 / 224 * plain.shorter), longer=0)


def _dpt(settings: Settings) -> Resizing:
    size, step = pair(settings["size"]), int(settings.get("ensure_multiple_of", 1))
    if settings.get("keep_aspect_ratio"):
        return Resizing("least scaled", size, multiple=step)
    return Resizing("stretch", pair([round(side / step) * step for side in size]))


def _yolos(settings: Settings) -> Resizing:
    plain = _plain(settings)
    return replace(plain, rule="shorter, down", multiple=16) if plain.shorter else plain


def _divisible(settings: Settings) -> Resizing:
    return replace(_plain(settings), multiple=int(settings["size_divisor"]) or 1)


def _vilt(settings: Settings) -> Resizing:
    shorter, step = pair(settings["size"])[0], int(settings["size_divisor"])
    return Resizing("shorter, rounded", None, shorter, int(1333 / 800 * shorter), step)


def _glpn(settings: Settings) -> Resizing:
    return Resizing("down", multiple=int(settings["size_divisor"]))


def _sam(settings: Settings) -> Resizing:
    return Resizing("longer", longer=int(settings["size"]["longest_edge"]))


def _janus(settings: Settings) -> Resizing:
    return Resizing("longer, with least", None, settings["min_size"], pair(settings["size"])[0])


def _pixtral(settings: Settings) -> Resizing:
    size = pair(settings["size"].get("longest_edge") or settings["size"])
    (step,) = set(pair(settings["patch_size"]))
    return Resizing("shrink", size, multiple=step)


def _donut(settings: Settings) -> Resizing:
    size = pair(settings["size"])
    if settings["resample"] == NEAREST:
        raise ValueError("its thumbnail then uses another filter")
    return Resizing("thumbnail" if settings["do_thumbnail"] else "shorter", size, min(size))


def _perceiver(settings: Settings) -> Resizing:
    if not settings["do_center_crop"]:
        return _plain(settings)
    return Resizing("centre", pair(settings["size"]), crop=pair(settings["crop_size"]))


@dataclass(frozen=True)
class ProcessorClass:
    """What graphtap knows of one class of image processor."""

    defaults: Settings
    # The geometry of `do_resize`.
    resize: Callable[[Settings], Resizing] = _plain
    # The kind of padding that `do_pad` gives, as `image_geometry` names it.
    padding: str = "corner"
    # Switches that the class never reads.
    ignored: tuple[str, ...] = ()
    # Steps that it takes whatever their switch says.
    always: tuple[str, ...] = ()
    # Switches that graphtap cannot follow when they are on.
    unsupported: tuple[str, ...] = ()
    # Whether a `size` that is one number means a square. If not, it is the shorter side.
    square: bool = True
    # Whether `resize` holds steps that the class also takes without `do_resize`.
    needs_resize: bool = False


def _normalised(mean: list[float], std: list[float]) -> Settings:
    return {"do_normalize": True, "image_mean": mean, "image_std": std}


_HALF = _normalised([0.5] * 3, [0.5] * 3)
_IMAGENET = _normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
_CLIP = _normalised([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711])
_CROP, _PAD, _NORMALISE = "do_center_crop", "do_pad", "do_normalize"


def _defaults(size: Any, resample: int, numbers: Settings, crop: int = 0, **more: Any) -> Settings:
    cropping = {"crop_size": crop, _CROP: True} if crop else {}
    resizing = {"do_resize": True, "size": size, "resample": resample}
    return {**resizing, "do_rescale": True, **numbers, **cropping, **more}


def _square(*defaults: Any, **more: Any) -> ProcessorClass:
    return ProcessorClass(_defaults(*defaults, **more))


def _by_edge(*defaults: Any, **more: Any) -> ProcessorClass:
    return ProcessorClass(_defaults(*defaults, **more), square=False)


_CLIP_CLASS = _by_edge(224, BICUBIC, _CLIP, 224)
_MOBILENET = _by_edge(256, BILINEAR, _HALF, 224)
_DETR_SIZE = {"shortest_edge": 800, "longest_edge": 1333}
_DETR = replace(_by_edge(_DETR_SIZE, BILINEAR, _IMAGENET, do_pad=True), ignored=(_CROP,))
_MASKFORMER = replace(
    _by_edge(_DETR_SIZE, BILINEAR, _IMAGENET, size_divisor=32),
    resize=_divisible,
    always=(_PAD,),
    ignored=(_CROP,),
)
_DPT = replace(_square(384, BICUBIC, _HALF), resize=_dpt, padding="zero", ignored=(_CROP,))
_JANUS = replace(
    _square(384, BICUBIC, _CLIP, min_size=14, do_pad=True),
    resize=_janus,
    padding="mean",
    ignored=(_CROP,),
)
_TILED = replace(
    _square(384, BICUBIC, _CLIP), ignored=(_CROP, _PAD), unsupported=("crop_to_patches",)
)

# By name, without `ImageProcessor`.
CLASSES: dict[str, ProcessorClass] = {
    "Beit": replace(_square(224, BICUBIC, _HALF, crop_size=224), ignored=(_PAD,)),
    "Bit": _CLIP_CLASS,
    "Blip": _square(384, BICUBIC, _CLIP),
    "BridgeTower": replace(
        _by_edge(288, BICUBIC, _CLIP, 288, size_divisor=32),
        resize=_vilt,
        ignored=(_PAD,),
    ),
    "Chameleon": _by_edge(512, LANCZOS, _normalised([1] * 3, [1] * 3), 512, rescale_factor=0.0078),
    "ChineseCLIP": _CLIP_CLASS,
    "CLIP": _CLIP_CLASS,
    "ConditionalDetr": _DETR,
    "ConvNext": replace(
        _by_edge(384, BICUBIC, _HALF, crop_pct=0.875), resize=_convnext, ignored=(_PAD,)
    ),
    "DeepseekVL": _JANUS,
    "DeformableDetr": _DETR,
    "DeiT": _square(256, BICUBIC, _HALF, 224),
    "Detr": _DETR,
    "Donut": replace(
        _square({"height": 2560, "width": 1920}, BILINEAR, _HALF, do_thumbnail=True, do_pad=True),
        resize=_donut,
        needs_resize=True,
        padding="black",
        unsupported=("do_align_long_axis", _CROP),
    ),
    "DPT": _DPT,
    "EfficientNet": replace(
        _square(346, BICUBIC, _HALF, crop_size=289, include_top=True), ignored=(_PAD,)
    ),
    "Eomt": replace(
        _by_edge({"shortest_edge": 640, "longest_edge": 640}, BILINEAR, _IMAGENET),
        ignored=(_CROP,),
        unsupported=("do_split_image", _PAD),
    ),
    "Flava": replace(_square(224, BICUBIC, _CLIP, 224), ignored=(_PAD,)),
    "Gemma3": replace(
        _square(224, BILINEAR, _HALF), ignored=(_CROP, _PAD), unsupported=("do_pan_and_scan",)
    ),
    "GLPN": replace(
        _square(None, BILINEAR, {}, size_divisor=32), resize=_glpn, ignored=(_CROP, _PAD)
    ),
    "GotOcr2": _TILED,
    "GroundingDino": _DETR,
    "Janus": _JANUS,
    "LayoutLMv2": replace(
        _square(224, BILINEAR, {}),
        always=("do_flip_channel_order",),
        ignored=(_CROP, _PAD, _NORMALISE, "do_rescale"),
    ),
    "LayoutLMv3": replace(_square(224, BILINEAR, _HALF), ignored=(_PAD,)),
    "Levit": replace(_by_edge(224, BICUBIC, _IMAGENET, 224), resize=_levit),
    "Llava": replace(_CLIP_CLASS, padding="mean first"),
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": replace(_MOBILENET, ignored=(_PAD,)),
    "MobileViT": replace(
        _by_edge(224, BICUBIC, {}, 256, do_flip_channel_order=True), ignored=(_PAD, _NORMALISE)
    ),
    "OneFormer": replace(_DETR, ignored=(_CROP, _PAD)),
    "Ovis2": replace(_TILED, ignored=(_PAD,)),
    # Its resize blurs first, and then interpolates with SciPy.
    "Owlv2": replace(
        _square(960, BILINEAR, _CLIP, do_pad=True, anti_aliasing=True),
        padding="corner first",
        ignored=(_CROP,),
        unsupported=("anti_aliasing",),
    ),
    "OwlViT": _square(768, BICUBIC, _CLIP, crop_size=768),
    "Perceiver": replace(
        _square(224, BICUBIC, _IMAGENET, 256), resize=_perceiver, needs_resize=True, ignored=(_PAD,)
    ),
    "Pixtral": replace(
        _square({"longest_edge": 1024}, BICUBIC, _CLIP, patch_size=16),
        resize=_pixtral,
        ignored=(_PAD,),
    ),
    "PoolFormer": replace(_by_edge(224, BICUBIC, _IMAGENET, 224, crop_pct=0.9), resize=_poolformer),
    "PPChart2Table": _square(1024, BICUBIC, _CLIP),
    "PromptDepthAnything": _DPT,
    "Pvt": _square(224, BICUBIC, _IMAGENET),
    "RTDetr": replace(
        _by_edge({"height": 640, "width": 640}, BILINEAR, _IMAGENET, do_normalize=False),
        ignored=(_CROP,),
    ),
    "Sam": replace(
        _square({"longest_edge": 1024}, BILINEAR, _IMAGENET, do_pad=True, pad_size=1024),
        resize=_sam,
    ),
    "Segformer": replace(_square(512, BILINEAR, _IMAGENET), ignored=(_CROP, _PAD)),
    "SegGpt": replace(_square(448, BICUBIC, _IMAGENET), ignored=(_CROP, _PAD)),
    "Siglip": _by_edge({"height": 224, "width": 224}, BICUBIC, _HALF),
    "SuperPoint": replace(
        _by_edge({"height": 480, "width": 640}, BILINEAR, {}),
        ignored=(_CROP, _PAD, _NORMALISE),
        unsupported=("do_grayscale",),
    ),
    "Swin2SR": ProcessorClass(
        {"do_rescale": True, _PAD: True}, padding="mirror", ignored=("do_resize", _CROP, _NORMALISE)
    ),
    "TextNet": replace(
        _by_edge(640, BILINEAR, _IMAGENET, crop_size=224, size_divisor=32),
        resize=lambda settings: replace(_divisible(settings), longer=0),
        ignored=(_PAD,),
    ),
    "VideoMAE": replace(_by_edge(224, BILINEAR, _HALF, 224), ignored=(_PAD,)),
    "Vilt": replace(
        _by_edge(384, BICUBIC, _HALF, size_divisor=32), resize=_vilt, ignored=(_CROP, _PAD)
    ),
    "ViT": _square(224, BILINEAR, _HALF),
    "Yolos": replace(_DETR, resize=_yolos),
}
# The classes that read `max_size` beside a `size` that is one number, and its default for each.
MAX_SIZES = {
    **dict.fromkeys(["ConditionalDetr", "DeformableDetr", "Detr", "GroundingDino", "Yolos"], 1333),
    **dict.fromkeys(["Mask2Former", "MaskFormer"], None),
}
_BORROWERS = {
    "Beit": "data2vec-vision",
    "Bit": "dinov2 focalnet hiera",
    "ConvNext": "convnextv2 cvt regnet resnet",
    "Detr": "table-transformer",
    "DPT": "depth_anything",
    "MobileViT": "mobilevitv2",
    "Segformer": "upernet",
    "ViT": "dinat swiftformer swin swinv2 vit_mae vit_msn",
}


def class_of_model(model_type: str) -> str | None:
    """The processor that goes with the `model_type` of a `config.json`."""
    own = (name for name in CLASSES if name.lower() == model_type.replace("_", ""))
    borrowed = (name for name, types in _BORROWERS.items() if model_type in types.split())
    return next(own, None) or next(borrowed, None)
