"""The operators of `ai.onnx.ml`: scikit-learn's preprocessing, linear models and SVMs.

Each is written out as ONNX Runtime computes it. Their coefficients are attributes, so only their
inputs have gradients. Trees and encoders are among `operators.STEPWISE`.
"""

from __future__ import annotations

import itertools

import numpy as np

from graphtap.autodiff.helpers.unsupported import unsupported
from graphtap.autodiff.registry import Op, stand_in
from graphtap.graph.builder import END, Tensor
from graphtap.graph.facts import Array, DataType

_ML = "ai.onnx.ml"
# The runtime keeps the probability of each pair of classes this far from 0 and 1.
_LEAST_PROBABILITY = 1e-7
# SOFTMAX_ZERO takes a score of at most this size as absent.
_ABSENT_SCORE = 1e-7


def _numbers(op: Op, name: str, default: float = 0) -> Array:
    return np.array(op.attr(name) or [default], np.float32)


def _rows(op: Op) -> Tensor:
    """The input as samples × features. A vector is one sample."""
    x = op.input.cast(DataType.FLOAT)
    return x if x.rank == 2 else x.reshape([-1, x.size(-1)])


@stand_in("Scaler", _ML)
def scaler(op: Op) -> Tensor:
    return (op.input.cast(DataType.FLOAT) - _numbers(op, "offset")) * _numbers(op, "scale", 1)


@stand_in("Normalizer", _ML)
def normalizer(op: Op) -> Tensor:
    x = op.input.cast(DataType.FLOAT)
    reduction = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}[op.attr("norm", "MAX")]
    norm = x.reduce(reduction, [-1], keepdims=True)
    return x / op.b.where(norm.equal(0), 1, norm)


@stand_in("Imputer", _ML)
def imputer(op: Op) -> Tensor:
    x, replaced = op.input, op.attr("replaced_value_float", 0.0)
    return op.b.where(x.op("IsNaN") if np.isnan(replaced) else x.equal(replaced), 0, x)


@stand_in("ArrayFeatureExtractor", _ML)
def array_feature_extractor(op: Op) -> Tensor:
    return op.input.op("Gather", op[1].reshape([-1]), axis=-1).reshape_like(op.output)


@stand_in("FeatureVectorizer", _ML)
def feature_vectorizer(op: Op) -> Tensor:
    """Each input is cut, or filled with zeros, to its stated width."""
    count, parts = op.output.size(0), []
    for index, width in enumerate(op.attr("inputdimensions")):
        rows = op[index].cast(DataType.FLOAT).reshape([count, -1])
        parts.append(rows.op("Pad", [0, 0, 0, width]).slice(0, width, 1))
    return op.b.concat(parts, 1)


def _linear(op: Op, count: int) -> Tensor:
    return _rows(op) @ _numbers(op, "coefficients").reshape(count, -1).T


@stand_in("LinearRegressor", _ML)
def linear_regressor(op: Op) -> Tensor:
    count = op.attr("targets", 1)
    return _transformed(op, _linear(op, count) + _numbers(op, "intercepts"), count)


@stand_in("LinearClassifier", _ML)
def linear_classifier(op: Op) -> list[Tensor | None]:
    count = len(op.attr("intercepts") or _labels(op))
    scores = _linear(op, count) + _numbers(op, "intercepts")
    if count == 1 and len(_labels(op)) == 2:
        return [None, _two_classes(op, scores)]
    return [None, _transformed(op, scores, count)]


def _labels(op: Op) -> list[int | str]:
    return list(op.attr("classlabels_ints") or op.attr("classlabels_strings") or [])


def _kernel(op: Op, count: int) -> Tensor:
    """Samples × support vectors."""
    x, vectors = _rows(op), _numbers(op, "support_vectors").reshape(count, -1)
    gamma, offset, degree = op.attr("kernel_params") or (0.0, 0.0, 0.0)
    match op.attr("kernel_type", "LINEAR"):
        case "POLY":
            return (x @ vectors.T * gamma + offset) ** degree
        case "SIGMOID":
            return (x @ vectors.T * gamma + offset).op("Tanh")
        case "RBF":
            # Centring keeps the digits that the expanded square would lose far from the origin.
            x, vectors = x - vectors.mean(0), vectors - vectors.mean(0)
            squares = (x * x).sum([1], keepdims=True) + (vectors * vectors).sum(1)
            distances: Tensor = squares - 2 * (x @ vectors.T)
            return (distances * float(-gamma)).op("Exp")
    return x @ vectors.T


@stand_in("SVMRegressor", _ML)
def svm_regressor(op: Op) -> Tensor:
    """The runtime applies no post-transform here."""
    if count := op.attr("n_supports", 0):
        return _kernel(op, count) @ _numbers(op, "coefficients")[:count, None]
    return _linear(op, 1)


@stand_in("SVMClassifier", _ML)
def svm_classifier(op: Op) -> list[Tensor | None]:
    classes, sizes = len(_labels(op)), op.attr("vectors_per_class") or []
    if not sum(sizes):
        return [None, _transformed(op, _linear(op, classes) + _numbers(op, "rho")[:1], classes)]
    # There is one score for each pair of classes, from the support vectors of those two.
    pairs = list(itertools.combinations(range(classes), 2))
    coefficients = _numbers(op, "coefficients").reshape(-1, sum(sizes))
    owner = np.repeat(np.arange(classes), sizes)
    weights = [
        coefficients[j - 1] * (owner == i) + coefficients[i] * (owner == j) for i, j in pairs
    ]
    scores = _kernel(op, sum(sizes)) @ np.stack(weights, 1) + _numbers(op, "rho")[: len(pairs)]
    if op.attr("prob_a"):
        wins = (-(scores * _numbers(op, "prob_a") + _numbers(op, "prob_b"))).op("Sigmoid")
        wins = wins.op("Clip", _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return [None, _transformed(op, _coupled(wins, classes), classes)]
    return [
        None,
        _two_classes(op, scores) if classes == 2 else _transformed(op, scores, len(pairs)),
    ]


def _coupled(wins: Tensor, classes: int) -> Tensor:
    """The classes' probabilities, from the probability that the first of each pair wins.

    They minimise the sum of (r_ji p_i - r_ij p_j)², by Wu, Lin and Weng's second method. The
    runtime iterates towards that minimum. This solves for it.
    """
    first, second = np.eye(classes, dtype=np.float32)[np.array(np.triu_indices(classes, 1))]
    wins = wins.unsqueeze([2])
    terms = (1 - wins) * first - wins * second
    # With Q = termsᵀ terms, p is proportional to the solution of (Q + 1 1ᵀ) u = 1.
    system = (terms.transpose([0, 2, 1]) @ terms + 1).op("Pad", [0, 0, 0, 0, 0, 1], 1.0)
    for k in range(classes):
        # Gauss-Jordan elimination. The matrix is positive definite, so it needs no pivoting.
        row, column = system.slice(k, k + 1, 1), system.slice(k, k + 1, 2)
        unit = np.eye(classes, dtype=np.float32)[:, k : k + 1]
        system = system - (column - unit) * (row / row.slice(k, k + 1, 2))
    solution: Tensor = system.slice(classes, END, 2).squeeze([2])
    return solution / solution.sum([1], keepdims=True)


def _two_classes(op: Op, score: Tensor) -> Tensor:
    """Two columns from one score: its sigmoids, or else s beside -s or 1 - s."""
    if (transform := op.attr("post_transform")) == "PROBIT":
        # The runtime leaves half of the result unwritten.
        raise unsupported(op, "PROBIT on the one score of two classes")
    both = op.b.concat([-score, score], 1)
    return both.op("Sigmoid") if transform == "LOGISTIC" else both


def _transformed(op: Op, scores: Tensor, count: int) -> Tensor:
    """`count` scores for each sample after the post-transform. A single one takes only PROBIT."""
    match op.attr("post_transform", "NONE"):
        case "PROBIT":
            return scores * _probit_slope(op)
        case "LOGISTIC" if count > 1:
            return scores.op("Sigmoid")
        case "SOFTMAX" if count > 1:
            return scores.op("Softmax", axis=-1)
        case "SOFTMAX_ZERO" if count > 1:
            return op.b.where(scores.op("Abs") > _ABSENT_SCORE, scores, -1e30).op(
                "Softmax", axis=-1
            )
    return scores


def _probit_slope(op: Op) -> Tensor:
    """The normal quantile's derivative, from the node's result. ONNX has no inverse of Erf."""
    y = op.b[op.node.outputs[-1]]
    slope = (y * y / 2).op("Exp") * float(np.sqrt(2 * np.pi))
    return op.b.where(y.op("IsNaN"), 0, slope)
