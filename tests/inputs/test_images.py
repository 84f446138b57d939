"""An image file as one input: its layout, size and normalisation."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import graphtap as gt
from graphtap.inputs import images
from harness.onnx_models import parse

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def fitted(folder, declared, image, *recipe, **options):
    path = folder / "model.onnx"
    onnx.save(parse(f"g ({declared} x) => (float[] y) {{ y = Cast <to = 1> (x) }}"), path)
    source = gt.load(path).source
    return images.ImageFitter(source, "x", images.recipe_for(source, *recipe, **options))(image)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[N,3,6,8]", PIXELS.transpose(2, 0, 1) / 255),
        ("float[N,6,8,3]", PIXELS / 255),
        ("float[N,3,H,W]", PIXELS.transpose(2, 0, 1) / 255),
        ("float[3,6,8]", PIXELS.transpose(2, 0, 1) / 255),
        ("uint8[1,H,W,3]", PIXELS),
        ("float[N,1,6,8]", (PIXELS @ [0.299, 0.587, 0.114])[None] / 255),
    ],
)
def test_layouts(declared, expected, tmp_path):
    assert_allclose(fitted(tmp_path, declared, Image.fromarray(PIXELS)), expected, atol=0.51 / 255)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mean": [0.5], "std": [0.5]}, PIXELS / 127.5 - 1),
        ({"mean": [127.5], "std": [128]}, (PIXELS - 127.5) / 128),
        ({"mean": [104, 117, 123], "bgr": True}, PIXELS[..., ::-1] - [104, 117, 123]),
        ({"preset": "raw"}, PIXELS),
    ],
)
def test_normalisation(options, expected, tmp_path):
    assert_allclose(
        fitted(tmp_path, "float[N,6,8,3]", Image.fromarray(PIXELS), **options), expected, atol=1e-5
    )


def test_what_is_not_an_image_input_is_refused(tmp_path):
    with pytest.raises(gt.InputError, match=r"int64\[N,T\], which is not an image"):
        fitted(tmp_path, "int64[N,T]", Image.fromarray(PIXELS))
