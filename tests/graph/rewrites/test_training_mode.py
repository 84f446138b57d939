"""Models that were exported in training mode run as in inference."""

import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.datasets.fingerprints import of_graph
from graphtap.graph.operators import drops_at_random
from harness.onnx_models import parse, randn

X = randn(8, 3)
WEIGHTS = {"ratio": np.float32(0.5), "on": True}
NORM = {"scale": randn(3), "bias": randn(3, seed=1), "mean": randn(3, seed=2)}
NORM["variance"] = np.float32([1, 2, 3])
BRANCH = "g () => (float[] d) { d = Dropout(x, ratio, on) }"
DROPOUTS = {
    "initializer": ("", "y = Dropout(x, ratio, on)"),
    "constant": ("", "c = Constant <value = bool {1}> () y, kept = Dropout(x, ratio, c)"),
    "input": (", bool mode", "y = Dropout(x, ratio, mode)"),
    "branch": ("", f"y = If (on) <then_branch = {BRANCH}, else_branch = {BRANCH}>"),
}


def dropout(kind):
    more, body = DROPOUTS[kind]
    model = parse(f"g (float[N,3] x{more}) => (float[N,3] y) {{ {body} }}", weights=WEIGHTS)
    return model, {"x": X} | ({"mode": np.array(True)} if more else {})


@pytest.mark.parametrize("kind", DROPOUTS)
def test_dropout_is_turned_off(kind):
    model, feeds = dropout(kind)
    result = gt.extract(model, feeds, grad="y")
    assert_allclose(result.outputs["y"], X)
    assert (result.grads["x"] == 1).all()
    assert "Training mode is turned off" in result.notes[0]
    assert gt.diff(model, model, feeds).match


def test_a_cut_stays_in_inference_and_the_fingerprint_is_the_files():
    proto, _ = dropout("initializer")
    model = gt.load(proto)
    assert_allclose(model.cut("y").tap([])(X).outputs["y"], X)
    assert of_graph(model.source.model.graph) == of_graph(ir.from_proto(proto).graph)


def test_a_fused_dropout_is_turned_off():
    body = 'y = com.microsoft.BiasDropout(x, bias, "", ratio, on)'
    text = f"g (float[N,3] x) => (float[N,3] y) {{ {body} }}"
    source = gt.load(parse(text, weights=WEIGHTS | NORM, com_microsoft=1)).source
    assert [drops_at_random(model.graph[0]) for model in (source.model, source.standard)] == [1, 0]


@pytest.mark.parametrize(
    ("opset", "node"),
    [(15, "m, v = BatchNormalization <training_mode = 1>"), (9, "m, v, a, b = BatchNormalization")],
)
def test_batch_normalisation_uses_its_stored_statistics(opset, node):
    text = f"g (float[N,3] x) => (float[N,3] y) {{ y, {node} (x, scale, bias, mean, variance) }}"
    model = parse(text, opset, NORM)
    result = gt.extract(model, X, grad="y")
    gain = NORM["scale"] / np.sqrt(NORM["variance"] + 1e-5)
    assert_allclose(result.outputs["y"], (X - NORM["mean"]) * gain + NORM["bias"], atol=1e-5)
    assert_allclose(result.grads["x"], np.tile(gain, (8, 1)), atol=1e-5)
    assert_allclose(result.values["m"], NORM["mean"])
    assert "Training mode is turned off" in result.notes[0]
    assert gt.diff(model, model, X).match


def test_a_training_step_is_left_as_it_is():
    node = "y, m, v = BatchNormalization <training_mode = 1> (x, scale, bias, mean, variance)"
    model = parse(f"g (float[N,3] x) => (float[] y, float[] m) {{ {node} }}", weights=NORM)
    result = gt.extract(model, X)
    assert_allclose(result.outputs["m"], 0.9 * NORM["mean"] + 0.1 * X.mean(0), atol=1e-6)
    assert "Training mode stays on" in result.notes[0]
