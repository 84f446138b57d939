import numpy as np
import pytest
from torch.nn import functional

from harness.finite_differences import check_op
from harness.onnx_models import randn
from tests.autodiff.drawing import case, check_against, check_drawn

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]


def resize(d):
    mode, transformation = d.pick("nearest", "linear", "cubic"), d.pick(*TRANSFORMATIONS)
    rank, moved = d.pick(
        (4, [2, 3]), (4, [3, 2]), (4, [1, 2]), (2, [0, 1]), (3, [2]), (5, [2, 3, 4])
    )
    x = d.normal(*(d.int(1, 9) if axis in moved else d.int(1, 2) for axis in range(rank)))
    axes = d.maybe([axis - d.pick(0, rank) for axis in moved])
    listed = moved if axes else range(rank)
    roi = scales = sizes = None
    if transformation == "tf_crop_and_resize":
        crops = [d.uniform([-0.2, 0.6], [0.4, 1.2], 2) if a in moved else [0, 1] for a in listed]
        roi = np.float32(crops).T.ravel()
    if d.int(0, 1):
        scales = np.float32([d.pick(0.3, 0.6, 1, 1.1, 1.7, 2) if a in moved else 1 for a in listed])
    else:
        sizes = np.array([d.int(1, 9) if a in moved else x.shape[a] for a in listed])
    policies = ["not_larger", "not_smaller"] if axes == moved and scales is None else []
    return case(
        "Resize",
        *(x, roi, scales, sizes),
        wrt=[0],
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=transformation,
        nearest_mode=d.pick(None, "round_prefer_ceil", "floor", "ceil"),
        antialias=d.int(0, mode != "nearest"),
        exclude_outside=d.int(0, mode != "nearest"),
        cubic_coeff_a=d.maybe(-0.5),
        extrapolation_value=d.maybe(3.0),
        keep_aspect_ratio_policy=d.pick(None, *policies),
    )


@pytest.mark.parametrize("seed", range(20))
def test_gradients_match_differences(seed):
    check_drawn(resize, seed)


@pytest.mark.parametrize(
    ("opset", "op_type", "attrs"),
    [
        (9, "Upsample", {}),
        (9, "Upsample", {"mode": "linear"}),
        (10, "Resize", {}),
        (13, "Resize", {}),
        (13, "Resize", {"coordinate_transformation_mode": "asymmetric"}),
        (13, "Resize", {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
    ],
)
def test_whole_scales_in_old_and_new_opsets(opset, op_type, attrs):
    inputs = [randn(1, 2, 3, 2), *[None] * (opset > 10), np.float32([1, 1, 2, 3])]
    variants = [(np.float32, "dynamic", True)]
    check_op(op_type, *inputs, wrt=[0], opset=opset, variants=variants, **attrs)


@pytest.mark.parametrize(("mode", "theirs"), [("linear", "bilinear"), ("cubic", "bicubic")])
def test_an_axis_too_long_for_a_dense_matrix(mode, theirs):
    def expected(x):
        return functional.interpolate(x, (6, 2200), mode=theirs)

    inputs = randn(1, 2, 3, 1100), None, None, np.array([1, 2, 6, 2200])
    check_against(expected, "Resize", *inputs, mode=mode)
