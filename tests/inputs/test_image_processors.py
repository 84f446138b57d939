"""Images are prepared as transformers prepares them, or a note names what is not followed."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from numpy.testing import assert_allclose
from PIL import Image

import graphtap as gt
from graphtap.datasets.fingerprints import record_fields
from graphtap.inputs import images
from graphtap.inputs.image_processor_classes import CLASSES
from graphtap.plan import IGNORED_LABEL
from harness.onnx_models import parse

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))
PHOTOS = [NOISE.resize(size) for size in [(83, 61), (64, 96), (211, 47)]]


@pytest.fixture
def fitter(tmp_path):
    def make(config, declared="float[N,3,H,W]", file="preprocessor_config.json"):
        onnx.save(parse(f"g ({declared} x) => (float[] y) {{ y = Neg (x) }}"), tmp_path / "m.onnx")
        (tmp_path / file).write_text(json.dumps(config))
        source = gt.load(tmp_path / "m.onnx").source
        return images.ImageFitter(source, "x", images.recipe_for(source))

    return make


def all_processors():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/image_processing_pil_*")):
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for name, found in vars(module).items():
            if name.endswith("ImageProcessorPil") and found.__module__ == module.__name__:
                yield name.removesuffix("ImageProcessorPil"), found


def assert_equal_pixels(ours, reference, photos=PHOTOS):
    options = {"apply_ocr": False} if hasattr(reference, "apply_ocr") else {}
    for photo in photos:
        expected = np.squeeze(np.asarray(reference(photo, **options)["pixel_values"][0]))
        got = ours(photo)
        assert got.shape == expected.shape, type(reference)
        assert np.abs(got - expected).max() < 1e-4, type(reference)


def test_every_processor_is_equal_or_noted(fitter):
    equal, noted = [], []
    for name, processor in all_processors():
        reference = processor()
        saved = fitter(json.loads(reference.to_json_string()))
        if saved.recipe.unfollowed:
            assert name in saved.recipe.description
            assert "says" not in saved.recipe.description
            assert saved(PHOTOS[0]).ndim == 3
            noted.append(name)
            continue
        assert_equal_pixels(saved, reference)
        # A file that holds only an old name of the class means the same.
        bare = fitter({"feature_extractor_type": f"{name}FeatureExtractor"})
        assert record_fields(bare.recipe) == record_fields(saved.recipe), name
        equal.append(name)
    assert set(equal) == CLASSES.keys() - {"Owlv2"}
    assert len(equal) == 53
    assert len(noted) >= 40


SETTINGS = [
    ("DeiT", {"size": 40, "crop_size": 32}),
    ("CLIP", {"size": 36, "crop_size": {"height": 20, "width": 33}}),
    ("CLIP", {"do_resize": False, "crop_size": 55}),
    ("ConvNext", {"size": 32, "crop_pct": 0.9}),
    ("Beit", {"size": 32, "crop_size": 24, "do_center_crop": True}),
    ("MobileViT", {"size": 40, "crop_size": 32, "do_flip_channels": True}),
    ("EfficientNet", {"size": 30, "rescale_offset": True, "image_std": [0.4, 0.5, 0.6]}),
    ("Levit", {"size": 32, "crop_size": 32}),
    ("DPT", {"size": 70, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14}),
    ("Yolos", {"size": 64, "max_size": 100}),
    ("Detr", {"size": 48, "max_size": 100}),
    (
        "Detr",
        {"size": {"max_height": 50, "max_width": 60}, "pad_size": {"height": 64, "width": 64}},
    ),
    ("Swin2SR", {"pad_size": 16}),
    ("Sam", {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}),
    ("Llava", {"size": 32, "crop_size": 32, "do_pad": True}),
    ("Donut", {"size": [48, 64]}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_settings_mean_what_they_mean_to_their_class(name, settings, fitter):
    ours = fitter({"image_processor_type": f"{name}ImageProcessorFast", **settings})
    assert ours.recipe.description == "prepared as preprocessor_config.json says"
    assert_equal_pixels(ours, getattr(transformers, f"{name}ImageProcessorPil")(**settings))


@pytest.mark.parametrize("name", ["Sam", "DPT", "Swin2SR", "Llava", "Donut", "Levit"])
def test_masks_and_overlays_stay_aligned(name, fitter):
    settings = dict(SETTINGS)[name] | {"do_normalize": name == "Llava"}
    ours = fitter({"image_processor_type": f"{name}ImageProcessor", **settings})
    classes = np.ones((60, 90), np.int32)
    classes[10:30, 40:70] = 2
    photo = Image.fromarray(np.uint8(classes * 255 // 2)).convert("RGB")
    red = ours(photo)[0]
    bright = red > red.max() - np.ptp(red) / 4
    mask = np.asarray(ours.fit_mask(Image.fromarray(classes), photo))
    overlay = np.asarray(ours.visible_part(photo).resize(mask.shape[::-1]))[..., 0]
    assert ((mask == 2) != bright).mean() < 0.02
    assert ((overlay > 190) != bright).mean() < 0.02
    assert set(mask.flat) == ({1, 2} if name == "Levit" else {1, 2, IGNORED_LABEL})


def test_the_nested_file_wins_and_the_model_type_can_name_the_class(fitter, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    assert_equal_pixels(fitter({"size": 32}), transformers.ConvNextImageProcessorPil(size=32))
    assert fitter({"chat_template": ""}, file="processor_config.json").recipe.crop == 0.875
    nested = {"image_processor": {"image_processor_type": "ViTImageProcessor", "size": 20}}
    ours = fitter(nested, file="processor_config.json")
    assert_equal_pixels(ours, transformers.ViTImageProcessorPil(size=20))


@pytest.mark.parametrize(
    ("config", "declared", "words"),
    [
        ({"image_processor_type": "NewImageProcessor", "do_swirl": True}, "H,W", "New.*do_swirl"),
        ({"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": True}, "H,W", "pan"),
        ({"image_processor_type": "SamImageProcessor"}, "32,32", r"Sam.*size .*32×32"),
        ({"auto_map": {"AutoImageProcessor": "own.ViTImageProcessor"}}, "H,W", "own.ViT"),
        ({"size": 32}, "H,W", "unnamed processor"),
    ],
)
def test_what_is_not_followed_is_named(config, declared, words, fitter):
    assert re.search(
        f"in part.*{words}", fitter(config, f"float[N,3,{declared}]").recipe.description
    )


def test_a_fingerprint_changes_only_with_the_pixels(fitter):
    config = {"image_processor_type": "DPTImageProcessor", "size": 28, "do_normalize": False}
    stored = ("Recipe", {"size": [28, 28], "resample": 3})
    assert record_fields(fitter(config).recipe) == stored
    config["keep_aspect_ratio"] = True
    assert record_fields(fitter(config).recipe) != stored
    fixed = fitter(config, "float[N,3,28,28]")
    assert record_fields(fixed.recipe) == stored
    assert_allclose(fixed(NOISE).transpose(1, 2, 0) * 255, NOISE.resize((28, 28), 3), atol=1e-3)
