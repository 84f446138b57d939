"""Which mask belongs to which axis of a tensor, on arrays and inside the graph."""

import numpy as np
import pytest

import graphtap as gt
from graphtap.graph import padding
from harness.onnx_models import parse, randn

REAL = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
SCORES = """g (float[N,T,3] x, float[N,T] attention_mask) => (float[] scores, float[] rest) {
    keys = Transpose <perm = [0, 2, 1]> (x)
    scores = MatMul(x, keys)
    rest = Slice(x, one, end, one) }"""


def scores_model():
    return parse(SCORES, weights={"one": [1], "end": [2**62]})


def test_each_token_axis_has_its_mask_unless_it_holds_only_some_tokens():
    source = gt.load(scores_model()).source
    found, values = source.axes.padding, source.values
    (mask,) = found.masks
    assert (mask.name, mask.additive) == ("attention_mask", False)
    assert found.masks_of(values["keys"]) == {2: mask}
    assert found.masks_of(values["scores"]) == {1: mask, 2: mask}
    assert (found.token_axes(values["rest"]), found.masks_of(values["rest"])) == ([1], {})
    real = found.real_tokens(values["keys"], {"attention_mask": REAL})
    assert {axis: x.tolist() for axis, x in real.items()} == {2: (REAL == 1).tolist()}
    assert found.real_tokens(values["keys"], {}) == {}


def test_a_model_without_a_mask_has_no_token_axes():
    source = gt.load(parse("g (float[N,T,3] x) => (float[] y) { y = Relu(x) }")).source
    assert source.axes.padding.masks == source.axes.padding.token_axes(source.values["y"]) == []


@pytest.mark.parametrize(("additive", "fed"), [(False, REAL), (True, (REAL - 1) * 1e4)])
def test_arrays_and_the_graph_agree_on_the_real_tokens(additive, fed, monkeypatch):
    monkeypatch.setattr(padding, "find_masks", lambda g: [padding.Mask(g.inputs[1], additive)])
    model, x = gt.load(scores_model()), randn(2, 4, 3)
    assert model.source.axes.padding.masks[0].real(fed).tolist() == (REAL == 1).tolist()
    result = model.tap("x", reduce="mean")({"x": x, "attention_mask": np.float32(fed)})
    np.testing.assert_allclose(result.values["x"], [x[0].mean(0), x[1, :2].mean(0)], atol=1e-6)
