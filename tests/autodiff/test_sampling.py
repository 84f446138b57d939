import numpy as np
import pytest

from tests.autodiff.drawing import case, check_drawn


def grid_sample(d):
    count = d.int(2, 3)
    return case(
        "GridSample",
        d.normal(2, 2, *d.ints(1, 4, count)),
        d.normal(2, *d.ints(1, 3, count), count) * d.pick(0.7, 3),
        mode=d.pick(None, "nearest", "cubic"),
        padding_mode=d.pick(None, "border", "reflection"),
        align_corners=d.int(0, 1),
    )


def affine_grid(d):
    count = d.int(2, 3)
    size = np.array([2, 3, *d.ints(2, 4, count)])
    return case("AffineGrid", d.normal(2, count, count + 1), size, align_corners=d.int(0, 1))


def deform_conv(d):
    image, kernel = np.array(d.ints(3, 5, 2)), np.array(d.ints(1, 2, 2))
    strides, dilations, pads = d.ints(1, 2, 2), d.ints(1, 2, 2), d.ints(0, 1, 4)
    out = (image + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
    groups, fields = d.pick(1, 2), d.pick(1, 2, 4)
    return case(
        "DeformConv",
        d.normal(2, 4, *image),
        d.normal(6, 4 // groups, *kernel),
        d.normal(2, fields * kernel.prod() * 2, *out),
        d.maybe(d.normal(6)),
        d.maybe(d.normal(2, fields * kernel.prod(), *out)),
        group=groups,
        offset_group=fields,
        strides=strides,
        dilations=dilations,
        pads=pads,
    )


@pytest.mark.parametrize(
    ("make", "seed"),
    [
        (m, seed)
        for m, n in [(grid_sample, 14), (affine_grid, 4), (deform_conv, 4)]
        for seed in range(n)
    ],
)
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)
