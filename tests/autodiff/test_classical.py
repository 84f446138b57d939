"""Gradients of `ai.onnx.ml`, against central differences of the runtime's own results."""

from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import helper

import graphtap as gt
from harness.onnx_models import build, randn, run_plain

X = randn(5, 3, seed=3) / 2
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def numbers(count, seed=0, scale=1.0):
    return (randn(count, seed=seed) * scale).tolist()


def model_of(op, inputs=("x",), weights=None, **attrs):
    outputs = ["label", "y"] if op.endswith("Classifier") else ["y"]
    node = helper.make_node(op, inputs, outputs, domain="ai.onnx.ml", name="model", **attrs)
    return build([node], {"x": ["N", 3]}, ["y"], weights, ai_onnx_ml=1)


def check(model, tolerance=3e-3, step=4e-3, reference=None, transform=np.asarray):
    def forward(x):
        return transform(run_plain(reference or model, {"x": np.float32(x)})["y"].astype(float))

    cotangent = randn(*forward(X).shape, seed=9)
    changes = [(forward(X + h) - forward(X - h)) / (2 * step) for h in np.eye(3) * step]
    expected = np.stack([(change * cotangent).sum(1) for change in changes], 1)
    found = gt.extract(model, X, "x", grad={"y": cotangent}).grads["x"]
    assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def check_transformed(op, transform, one_score=False, **attrs):
    model = model_of(op, post_transform=transform, **attrs)
    if transform != "PROBIT" or op == "SVMRegressor":
        check(model)
    elif one_score:
        with pytest.raises(gt.GradientError, match="PROBIT"):
            gt.extract(model, X, grad="y")
    else:
        # The runtime's quantile is too rough for differences, so the exact one takes its place.
        check(model, reference=model_of(op, **attrs), transform=np.vectorize(NormalDist().inv_cdf))


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("Scaler", {"offset": numbers(3), "scale": numbers(3, 1)}),
        ("Scaler", {"offset": [1.0], "scale": [3.0]}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", {"inputs": ["x", "x", "x"], "inputdimensions": [3, 2, 4]}),
        ("ArrayFeatureExtractor", {"inputs": ["x", "k"], "weights": {"k": [2, 0, 2]}}),
    ],
)
def test_preprocessing(op, attrs):
    check(model_of(op, **attrs), step=1e-3)


@pytest.mark.parametrize("missing", [np.nan, -1.0])
def test_an_imputed_value_has_no_gradient(missing):
    model = model_of("Imputer", imputed_value_floats=[7.0], replaced_value_float=missing)
    found = gt.extract(model, np.float32([[1, missing, 2]]), grad="y").grads["x"]
    assert found.tolist() == [[1, 0, 1]]


def test_a_row_of_zeros_passes_a_normalizer_unchanged():
    found = gt.extract(model_of("Normalizer", norm="L2"), np.zeros((1, 3), "f"), grad="y")
    assert found.grads["x"].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_linear_models(count, transform):
    attrs = {"coefficients": numbers(3 * count, scale=0.1), "intercepts": [0.5] * count}
    check_transformed("LinearRegressor", transform, targets=count, **attrs)
    labels = list(range(max(count, 2)))
    check_transformed("LinearClassifier", transform, count == 1, classlabels_ints=labels, **attrs)


def support(kernel, count):
    vectors = numbers(3 * count, 1)
    return {"kernel_type": kernel, "kernel_params": [0.4, 0.3, 3.0], "support_vectors": vectors}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_regressor(kernel, transform):
    attrs = {"coefficients": numbers(4, scale=0.1), "rho": [0.5], "n_supports": 4}
    check_transformed("SVMRegressor", transform, **attrs, **support(kernel, 4))


def classifier(kernel, classes, scale):
    return support(kernel, 2 * classes) | {
        "classlabels_ints": list(range(classes)),
        "vectors_per_class": [2] * classes,
        "coefficients": numbers(2 * classes * (classes - 1), scale=scale),
        "rho": [0.5] * (classes * (classes - 1) // 2),
    }


@pytest.mark.parametrize(
    ("kernel", "transform"),
    [*((k, "NONE") for k in KERNELS), *(("RBF", t) for t in TRANSFORMS[1:])],
)
@pytest.mark.parametrize("classes", [2, 4])
def test_svm_classifier(classes, kernel, transform):
    check_transformed("SVMClassifier", transform, classes == 2, **classifier(kernel, classes, 0.1))


def test_svms_without_support_vectors():
    attrs = {"rho": [0.5], "kernel_params": [0.0, 0.0, 0.0]}
    check(model_of("SVMRegressor", coefficients=numbers(3), **attrs))
    check(model_of("SVMClassifier", coefficients=numbers(9), classlabels_ints=[0, 1, 2], **attrs))


@pytest.mark.parametrize("classes", [2, 4])
def test_svm_probabilities(classes):
    pairs = classes * (classes - 1) // 2
    attrs = classifier("RBF", classes, 1) | {"prob_a": [-1.5] * pairs, "prob_b": numbers(pairs)}
    # The runtime stops its iteration at an error of about 0.005.
    check(model_of("SVMClassifier", **attrs), tolerance=3e-2)


def test_a_tree_stops_the_gradient_with_a_note():
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.0] * 3}
    nodes |= {
        "modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "truenodeids": [1, 0, 0],
        "falsenodeids": [2, 0, 0],
    }
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [1.0, 2.0]}
    attrs = {f"nodes_{k}": v for k, v in nodes.items()} | {
        f"target_{k}": v for k, v in leaves.items()
    }
    result = gt.extract(model_of("TreeEnsembleRegressor", n_targets=1, **attrs), X, grad="y")
    assert not result.grads["x"].any()
    assert "stops at ai.onnx.ml::TreeEnsembleRegressor node 'model'" in result.notes[0]
