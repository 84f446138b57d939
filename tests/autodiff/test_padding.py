import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import parse, randn
from tests.autodiff.drawing import case, check_drawn


def some_axes(d, rank):
    return [int(axis) - d.pick(0, rank) for axis in d.rng.permutation(rank)[: d.int(1, rank)]]


def pad(d):
    x, mode = d.normal(*d.ints(3, 5, d.int(1, 3))), d.pick(None, "reflect", "edge", "wrap")
    axes = d.maybe(np.array(some_axes(d, x.ndim), d.pick(np.int32, np.int64)))
    pads = np.array(
        d.ints(d.pick(0, -1), d.pick(2, 6), 2 * (x.ndim if axes is None else len(axes)))
    )
    return case("Pad", x, pads, None if mode else d.maybe(d.normal()), axes, mode=mode)


def center_crop_pad(d):
    x = d.normal(*d.ints(1, 6, 3))
    axes = d.maybe(some_axes(d, 3))
    return case("CenterCropPad", x, np.array(d.ints(1, 6, len(axes or x.shape))), axes=axes)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [pad, center_crop_pad])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)


def test_pad_with_axes_before_a_transpose():
    """Its gradient follows a Transpose, where the runtime's optimiser misreads `axes`."""
    model = parse(
        """g (float[2, 3, 4] x) => (y) {
            padded = Pad(x, pads, "", axes)
            y = Transpose<perm = [2, 0, 1]>(padded)
        }""",
        weights={"pads": [1, 0, 2, 0, 1, 1], "axes": [2, 0, 1]},
    )
    cotangent = randn(5, 3, 6)
    found = gt.extract(model, {"x": randn(2, 3, 4)}, select="x", grad={"y": cotangent}).grads["x"]
    np.testing.assert_array_equal(found, cotangent.transpose(1, 2, 0)[:2, 2:5, 1:])
