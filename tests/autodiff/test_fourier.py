import numpy as np
import pytest

from harness.finite_differences import check_op
from harness.onnx_models import randn
from tests.autodiff.drawing import case, check_drawn


def dft(d):
    rank = d.int(2, 4)
    inverse, onesided = d.ints(0, 1, 2)
    x = d.normal(*d.ints(2, 6, rank - 1), 1 + inverse if onesided else d.int(1, 2))
    length, axis = np.array(d.int(2, 9)), np.array(d.int(0, rank - 2) - d.pick(0, rank))
    return case("DFT", x, d.maybe(length), d.maybe(axis), inverse=inverse, onesided=onesided)


def stft(d):
    length, parts = d.int(2, 8), d.int(1, 2)
    window, stated = d.pick((d.normal(length), None), (d.normal(length), length), (None, length))
    signal = d.normal(2, d.int(8, 15), *d.pick([parts], [parts], []))
    sizes = [None if n is None else np.array(n) for n in (d.int(1, 5), stated)]
    return case("STFT", signal, sizes[0], window, sizes[1], onesided=d.int(0, 1))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [dft, stft])
def test_gradients_match_differences(make, seed):
    check_drawn(make, seed)


@pytest.mark.parametrize(("bins", "length"), [(2, 4), (3, 4), (3, 3), (6, 4)])
def test_a_real_inverse_of_too_few_or_too_many_bins(bins, length):
    inputs = randn(2, bins, 2, 2), np.array(length), np.array(-3)
    check_op("DFT", *inputs, inverse=1, onesided=1, variants=[(np.float32, "dynamic", True)])
