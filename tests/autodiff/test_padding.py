import numpy as np
import pytest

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
