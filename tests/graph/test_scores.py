"""A softmax is seen behind the operators that only move data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.graph.scores import ScoreKind, score_kind
from harness.onnx_models import parse, randn

WEIGHTS = {"zero": [0], "two": [2], "order": [1, 0], "start": 0, "once": 1, "yes": True}
WEIGHTS |= {"scales": np.float32([1, 1, 2]), "lengths": [3, 3, 3], "twice": [1, 1, 2]}
BRANCH = "g () => (float[] a, float[] b) { a = Neg(x) b = Identity(p) }"
BODY = "g (int64 i, bool c) => (bool d, float[] e) { d = Identity(c) e = Identity(p) }"
MOVES = {
    "Slice": "y = Slice(p, zero, two, two)",
    "Gather": "y = Gather <axis = 2> (p, order)",
    "Concat": "y = Concat <axis = 2> (p, p)",
    "Split": "other, y = Split <axis = 2, num_outputs = 2> (p)",
    "Resize": 'y = Resize(p, "", scales)',
    "Tile": "y = Tile(p, twice)",
    "Where": "y = Where(yes, p, p)",
    "Einsum": 'y = Einsum <equation = "abc->abc"> (p)',
    "ReverseSequence": "y = ReverseSequence <batch_axis = 0, time_axis = 1> (p, lengths)",
    "sequence": "s = SequenceConstruct(p, p) y = SequenceAt(s, start)",
    "optional": "s = Optional(p) y = OptionalGetElement(s)",
    "If": f"other, y = If (yes) <then_branch = {BRANCH}, else_branch = {BRANCH}>",
    "Loop": f"s = Loop (once, yes) <body = {BODY}> y = Gather(s, start)",
}


def model_of(last, move):
    text = f"g (float[3,3,4] x) => (float[] y) {{ p = {last} (x) {MOVES[move]} }}"
    return gt.load(parse(text, weights=WEIGHTS))


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
def test_cross_entropy_finds_the_softmax_and_its_axis(last, move):
    model, x = model_of(f"{last} <axis = 1>", move), randn(3, 3, 4)
    y = model.tap([])(x).outputs["y"]
    labels = np.random.default_rng(0).integers(0, 3, (3, y.shape[2]))
    picked = np.take_along_axis(np.log(y) if last == "Softmax" else y, labels[:, None], 1)
    result = model.tap("x", grad=gt.CrossEntropy())(x, labels=labels)
    assert_allclose(result.loss, -picked.sum((1, 2)), rtol=1e-5)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(("last", "kind"), [("Sigmoid", "SIGMOIDS"), ("Tanh", "LOGITS")])
def test_other_scores_keep_their_kind(last, kind, move):
    assert score_kind(model_of(last, move).source.values["y"]) is ScoreKind[kind]


def test_a_forest_gives_probabilities():
    body = """label, y = ai.onnx.ml.TreeEnsembleClassifier <classlabels_int64s = [0, 1, 2],
        nodes_treeids = [0], nodes_nodeids = [0], nodes_featureids = [0], nodes_values = [0.0],
        nodes_modes = ["LEAF"], nodes_truenodeids = [0], nodes_falsenodeids = [0],
        class_treeids = [0, 0, 0], class_nodeids = [0, 0, 0], class_ids = [0, 1, 2],
        class_weights = [0.5, 0.25, 0.25]> (x)"""
    model = parse(f"g (float[N,2] x) => (float[N,3] y) {{ {body} }}", ai_onnx_ml=1)
    result = gt.extract(model, randn(2, 2), grad=gt.CrossEntropy(), labels=[0, 1])
    assert_allclose(result.loss, -np.log([0.5, 0.25]), rtol=1e-6)


@pytest.mark.parametrize("move", ["Slice", "Gather", "Concat", "Split", "Tile", "ReverseSequence"])
def test_a_saturated_softmax_gives_the_loss_and_gradient_of_its_logits(move):
    x, found = 200 * randn(3, 3, 4), []
    for last in ("Softmax", "LogSoftmax"):
        model = model_of(f"{last} <axis = 1>", move)
        y = model.tap([])(x).outputs["y"]
        labels = np.zeros((3, y.shape[2]), int)
        found.append(model.tap("x", grad=gt.CrossEntropy())(x, labels=labels))
    assert_allclose(found[0].loss, -y[:, 0].sum(1), rtol=1e-5)
    assert_allclose(found[0].grads["x"], found[1].grads["x"], atol=1e-5)
