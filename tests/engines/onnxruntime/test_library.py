"""What differs between the versions of ONNX Runtime."""

import contextlib

import numpy as np
import pytest
from packaging.version import Version

import graphtap as gt
from graphtap.engines.onnxruntime.library import import_runtime
from harness.onnx_models import parse, randn


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_input_in_a_result_does_not_share_the_callers_memory(order):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    x = np.array(randn(2, 3), order=order)
    expected = x.copy()
    result = gt.extract(model, x)
    x[:] = 0
    np.testing.assert_array_equal(result.values["x"], expected)


POOL = "AveragePool <kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = {}>"


@pytest.mark.parametrize(
    ("node", "opset", "version", "noted"),
    [
        (POOL.format(1), 18, "1.22.0", True),
        (POOL.format(1), 18, "1.32.0", False),
        (POOL.format(1), 19, "1.22.0", False),
        (POOL.format(0), 18, "1.22.0", False),
        ("ReduceL1 <noop_with_empty_axes = 1>", 18, "1.22.0", True),
        ("ReduceL1", 18, "1.22.0", False),
    ],
)
def test_what_an_old_runtime_gets_wrong_is_noted(node, opset, version, noted, monkeypatch):
    monkeypatch.setattr(import_runtime(), "__version__", version)
    model = parse(f"g (float[1, 1, L] x) => (float[1, 1, N] y) {{ y = {node} (x) }}", opset)
    notes = gt.extract(model, randn(1, 1, 1 if "noop" in node else 3)).notes
    assert any("1.22.0 may give wrong values for" in note for note in notes) == noted


# The version that has it, a model, its inputs, and its output.
FEATURES = {
    "int4": (
        "1.23",
        "g (float[2] x) => (float[2] y) { h = Cast <to = 22> (x)  y = Cast <to = 1> (h) }",
        {"x": np.float32([3, -2])},
        [3, -2],
    ),
    "a scale that broadcasts": (
        "1.24",
        """g (float[2,2,2] x, float[2,1] s) => (float[2,2,2] y) {
            y = LayerNormalization <axis = 1> (x, s) }""",
        {"x": np.tile(np.float32([-9, 9]), (2, 2, 1)), "s": np.float32([[1], [2]])},
        [[[-1, 1], [-2, 2]]] * 2,
    ),
    "an Einsum that sums and transposes": (
        "1.25",
        'g (float[2,3,4] x) => (float[4,3] y) { y = Einsum <equation = "bij->ji"> (x) }',
        {"x": randn(2, 3, 4)},
        randn(2, 3, 4).sum(0).T,
    ),
    "an empty Einsum": (
        "1.25",
        """g (float[A,B] a, float[B,C] b) => (float[A,C] y) {
            y = Einsum <equation = "ij,jk->ik"> (a, b) }""",
        {"a": randn(2, 0), "b": randn(0, 3)},
        np.zeros((2, 3)),
    ),
    "a cosine in float64": (
        "1.29",
        "g (double[1] x) => (double[1] y) { y = Cos (x) }",
        {"x": np.array([np.pi])},
        [-1],
    ),
}


def works_from(version):
    """A context in which an older runtime must raise an error that names `version`."""
    if Version(import_runtime().__version__) >= Version(version):
        return contextlib.nullcontext()
    return pytest.raises(gt.ModelError, match=f"needs onnxruntime {version} or later")


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_works_or_names_the_version_that_it_needs(feature):
    version, text, feeds, expected = FEATURES[feature]
    with works_from(version):
        found = gt.extract(parse(text, 21), feeds, "y").values["y"]
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_gradient_of_an_empty_tensor_works_or_names_the_version_that_it_needs():
    model = parse("g (float[A,B] a, float[C,D] b) => (float[E,F] y) { y = Add (a, b) }")
    feeds = {"a": randn(0, 3), "b": randn(1, 3)}
    with works_from("1.30"):
        grads = gt.extract(model, feeds, ["a", "b"], grad={"y": randn(0, 3)}).grads
        np.testing.assert_array_equal(grads["b"], np.zeros((1, 3)))


@pytest.mark.parametrize(("version", "noted"), [("1.29.0", True), ("1.30.0", False)])
def test_an_empty_product_is_noted_where_it_may_be_wrong(version, noted, monkeypatch):
    monkeypatch.setattr(import_runtime(), "__version__", version)
    model = parse("g (float[A,B] a, float[B,C] b) => (float[A,C] y) { y = MatMul (a, b) }")
    notes = gt.extract(model, {"a": randn(2, 0), "b": randn(0, 3)}).notes
    assert any("with an empty tensor" in note for note in notes) == noted


@pytest.mark.parametrize(("parts", "noted"), [(2, True), (1, False)])
def test_an_old_runtimes_complex_stft_is_noted(parts, noted, monkeypatch):
    monkeypatch.setattr(import_runtime(), "__version__", "1.24.1")
    text = f"g (float[1,12,{parts}] x) => (float[] y) {{ y = STFT <onesided = 0> (x, step, w) }}"
    tap = gt.load(parse(text, 17, {"step": 3, "w": randn(6)})).tap()
    assert any("wrong values for STFT" in note for note in tap.runner.program.notes) == noted
