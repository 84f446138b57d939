"""Large weights are held once, and the runtime reads them where they lie."""

import gc
import tempfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.formats.onnx import weights
from harness.onnx_models import parse, randn, run_plain

X = randn(2, 128, 1, 1)
WEIGHTS = {
    "k": randn(128, 128, 1, 1, seed=1),
    "w": randn(128, 128, seed=2),
    "c": 1 + np.abs(randn(128, seed=3)),
    "s": randn(128, 1, 1, seed=4),
    "yes": np.array(True),
}
# The runtime's optimiser rewrites the weight in each of these.
BODIES = {
    "batch norm": "h = Conv (x, k) y = BatchNormalization (h, c, c, c, c)",
    "scale": "h = Conv (x, k) y = Mul (h, s)",
    "transpose": "f = Flatten (x) t = Transpose (w) y = MatMul (f, t)",
    "folded": "f = Flatten (x) t = Neg (w) u = Relu (t) y = MatMul (f, u)",
    "output": "y = Identity (w)",
    "branch": """f = Flatten (x) y = If (yes) <
        then_branch = a () => (p) { p = MatMul (f, w) },
        else_branch = b () => (q) { q = Neg (f) }>""",
}


@pytest.fixture(autouse=True, params=["in memory", "on disk", "disk refuses"])
def place(request, monkeypatch, tmp_path):
    if request.param != "in memory":
        monkeypatch.setattr(weights, "_LEAST_SPILLED", 1)
    if request.param == "disk refuses":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))


def network(body):
    return parse(f"g (float[N,128,1,1] x) => (y) {{ {body} }}", weights=WEIGHTS)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_optimising_leaves_the_weights_as_they_were(body):
    expected = run_plain(network(body), {"x": X})["y"]
    model = gt.load(network(body))
    for _ in range(2):
        found = model.tap("y")(X).outputs["y"]
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
        if found.flags.writeable:
            found[...] = 0
    for name, value in model.source.model.graph.initializers.items():
        assert_array_equal(value.const_value.numpy(), WEIGHTS[name])


def test_a_tap_outlives_its_model():
    tap = gt.load(network(BODIES["branch"])).tap("y")
    gc.collect()
    assert_allclose(tap(X).outputs["y"], X[..., 0, 0] @ WEIGHTS["w"], atol=1e-4)


def test_inline_and_external_weights_mix(tmp_path):
    model = network("h = Conv (x, k) f = Flatten (h) y = MatMul (f, w)")
    expected = run_plain(model, {"x": X})["y"]
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "k.bin")
    onnx.save(model, tmp_path / "m.onnx")
    assert_allclose(gt.extract(tmp_path / "m.onnx", X).outputs["y"], expected, atol=1e-3)


def test_a_weight_shorter_than_its_shape_is_named():
    model = network(BODIES["transpose"])
    model.graph.initializer[1].raw_data = bytes(100)
    with pytest.raises(gt.ModelError, match="'w'"):
        gt.load(model)
