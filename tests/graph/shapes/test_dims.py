"""Symbolic sizes evaluate to what the same arithmetic gives on numbers."""

from hypothesis import given, settings
from hypothesis import strategies as st

from graphtap.graph.shapes import dims

STEP = st.tuples(st.integers(1, 3), st.integers(-4, 4), st.integers(1, 4))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(STEP, max_size=6), st.integers(0, 500))
def test_scaling_padding_and_striding(steps, number):
    size, expected = dims.symbol("n"), number
    for scale, padding, stride in steps:
        size = dims.floor_divide(size * scale + padding, stride)
        expected = (expected * scale + padding) // stride
    assert dims.evaluate(size, {"n": number}) == expected


def test_repeated_strides_make_one_division():
    size = dims.symbol("height")
    for _ in range(5):
        size = dims.floor_divide(size + 1, 2)
    assert dims.shown(size) == "((height + 31)//32)"
