"""Statistics that are gathered in parts, against NumPy's of the whole."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graphtap.analysis.statistics.accumulator import Accumulator
from harness.onnx_models import randn


def figures(x):
    with np.errstate(invalid="ignore"):
        return [x.mean(), x.std(), x.min(), x.max(), (x == 0).mean()]


@pytest.mark.parametrize("odd", [[], [np.nan], [np.inf], [-np.inf], [np.inf, -np.inf]])
def test_parts_give_the_statistics_of_the_whole(odd):
    parts = [np.zeros(3), randn(70_000), np.array([]), np.array([*odd, 2.0]), 1e3 + randn(9)]
    accumulator = Accumulator(histogram=True)
    for part in parts:
        accumulator.add(part)
    whole = np.concatenate(parts)
    finite, histogram = whole[np.isfinite(whole)], accumulator.histogram
    assert_allclose(list(vars(accumulator.stats).values()), figures(whole), rtol=1e-12)
    assert_allclose(list(vars(accumulator.finite).values()), figures(finite), rtol=1e-12)
    assert accumulator.nans + accumulator.infinities == len(odd)
    assert_array_equal(histogram.counts, np.histogram(finite, histogram.edges)[0])
