import numpy as np
import pytest
from onnx import helper
from torch.nn import functional

import graphtap as gt
from harness.onnx_models import build, randn
from tests.autodiff.drawing import case, check_against, check_drawn


def pool(d, op_type, **attrs):
    count, mode = d.int(1, 3), d.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    kernel = d.ints(1, 3, count)
    return case(
        op_type,
        d.distinct(d.int(1, 2), d.pick(1, 2, 16 if count < 3 else 3), *d.ints(3, 6, count)),
        kernel_shape=kernel,
        strides=d.pick(None, kernel, d.ints(1, 3, count)),
        dilations=None if mode and mode != "VALID" else d.maybe(d.ints(1, 2, count)),
        auto_pad=mode,
        pads=None if mode else [d.int(0, k - 1) for k in kernel * 2],
        ceil_mode=d.int(0, 1),
        **attrs,
    )


def max_pool(d):
    return pool(d, "MaxPool", storage_order=d.int(0, 1), outputs=d.int(1, 2))


def average_pool(d):
    return pool(d, "AveragePool", count_include_pad=d.int(0, 1))


def lp_pool(d):
    op_type, (x,), options = pool(d, "LpPool", p=d.pick(None, 1, 3))
    return op_type, [d.uniform(1, 2, *x.shape) * np.sign(x)], options


def global_pool(d):
    x = d.distinct(2, 2, *d.ints(1, 3, d.int(1, 3)))
    op_type, p = d.pick(("Average", None), ("Max", None), ("Lp", None), ("Lp", 1), ("Lp", 3))
    return case(f"Global{op_type}Pool", x + np.sign(x), p=p)


def max_unpool(d):
    x, shape = d.normal(2, 2, 2, 3), d.maybe(np.array([2, 2, 5, 7]))
    places = d.rng.integers(0, 40, x.shape)
    return case("MaxUnpool", x, places, shape, kernel_shape=[2, 2], strides=[2, 2])


def max_roi_pool(d):
    corners = np.sort(d.ints(-4, 18, 12)).reshape(4, 3).T / 2
    boxes = np.column_stack([d.ints(0, 1, 3), corners]).astype(np.float32)
    attrs = {"pooled_shape": d.ints(1, 3, 2), "spatial_scale": d.pick(None, 0.5, 0.7)}
    return case("MaxRoiPool", d.distinct(2, 2, 5, 6), boxes, wrt=[0], **attrs)


def roi_align(d):
    starts = d.uniform(-2, 5, 3, 2)
    boxes = np.hstack([starts, starts + d.uniform(-0.5, 6, 3, 2)])
    return case(
        "RoiAlign",
        d.normal(2, 2, 5, 6),
        boxes,
        np.array(d.ints(0, 1, 3)),
        mode=d.pick(None, "max"),
        coordinate_transformation_mode=d.pick(None, "output_half_pixel"),
        output_height=d.int(1, 3),
        output_width=d.int(1, 3),
        sampling_ratio=d.int(0, 2),
        spatial_scale=d.pick(None, 0.5),
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [max_pool, average_pool, lp_pool, global_pool, roi_align])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", [max_unpool, max_roi_pool])
def test_rarer_pools_match_differences(make, seed):
    check_drawn(make, seed)


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize("size", [6, 7])
def test_the_first_of_equal_maxima_takes_the_gradient_as_in_pytorch(size, ceil):
    x = np.maximum(randn(2, 16, size, size).round(), 0)
    attrs = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": ceil}
    check_against(lambda x: functional.max_pool2d(x, 3, 2, 1, 1, ceil), "MaxPool", x, **attrs)


@pytest.mark.parametrize("shape", [[2, 8, 4, 3], ["n", 8, "h", "w"]])
def test_a_kernel_far_larger_than_the_image_is_never_written_out(shape):
    """EfficientNet pools so. This kernel would take a terabyte."""
    sizes = [2**17] * 2
    attrs = {"kernel_shape": sizes, "strides": sizes, "ceil_mode": 1, "count_include_pad": 1}
    model = build([helper.make_node("AveragePool", ["x"], ["y"], **attrs)], {"x": shape}, ["y"])
    grads = gt.extract(model, randn(2, 8, 4, 3), grad="y").grads
    np.testing.assert_allclose(grads["x"], np.full((2, 8, 4, 3), 1 / 12), 1e-6)
