"""A loss or a metric is the same through a tap, a callback and `finetune`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap.callbacks import SaveMetrics
from harness.onnx_models import parse, randn
from tests.runs.helpers import column

X, W = randn(20, 4), randn(4, 3, seed=1)
LOGITS = X.astype(np.float64) @ W
LOG_P = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))
CLASSES, TARGETS = np.arange(20) % 3, randn(20, 3, seed=2)
SOFT = np.random.default_rng(0).dirichlet([1, 1, 1], 20).astype(np.float32)
ENDINGS = {
    "logits": "y = Identity(z)",
    "softmax": "y = Softmax(z)",
    "log-softmax behind dropout": "p = LogSoftmax(z) y = Dropout(p)",
    "softmax behind dropout": "p = Softmax(z) y = Dropout(p)",
    "softmax behind a cast": "p = Softmax(z) c = CastLike(p, x) y = Flatten(c)",
}


def three_ways(ending, batch, labels, objective):
    """The losses by a tap and by a callback, and the start and held-out rows of `finetune`."""
    text = f"g (float[{batch},4] x) => (y) {{ z = MatMul(x, w) {ending} }}"
    model = gt.load(parse(text, weights={"w": W}))
    data, held_out = gt.dataset(X, labels=labels, batch_size=3), []
    by_tap = model.tap("x", grad=objective).run(data, out="run").loss
    model.tap("y").run(data, callbacks=SaveMetrics("m.csv"))

    def note(batch):
        held_out.extend(batch.ids if batch.phase == "validation" else [])

    options = {"train": "*", "head": "keep", "epochs": 1, "validation": 0.4, "callbacks": note}
    start = gt.finetune(model, data, **options).training.start
    assert len(held_out) == 8
    return by_tap, np.array(column("loss"), float), start, held_out


@pytest.mark.parametrize(
    ("ending", "batch", "soft"),
    [*((name, "N", False) for name in ENDINGS), ("softmax", 3, False), ("softmax", "N", True)],
)
def test_cross_entropy_and_accuracy(ending, batch, soft):
    labels, targets = (SOFT, SOFT) if soft else (CLASSES, np.eye(3)[CLASSES])
    by_tap, by_callback, start, rows = three_ways(ENDINGS[ending], batch, labels, gt.CrossEntropy())
    expected, right = -(LOG_P * targets).sum(1), LOGITS.argmax(1) == targets.argmax(1)
    assert_allclose(by_tap, expected, rtol=1e-5, atol=1e-6)
    assert_allclose(by_callback, expected, rtol=1e-5, atol=1e-6)
    assert_allclose(start.validation_loss, expected[rows].mean(), rtol=1e-5)
    assert np.equal(column("prediction"), column("label")).tolist() == right.tolist()
    assert start.validation_score == right[rows].mean()


def test_squared_error():
    by_tap, by_callback, start, rows = three_ways(
        ENDINGS["logits"], "N", TARGETS, gt.MeanSquaredError()
    )
    expected = np.square(LOGITS - TARGETS).mean(1)
    assert_allclose(by_tap, expected, rtol=1e-5)
    assert_allclose(by_callback, expected, rtol=1e-5)
    assert_allclose(start.validation_loss, expected[rows].mean(), rtol=1e-5)


def test_the_gradient_of_cross_entropy_sees_a_softmax_behind_dropout():
    text = "g (float[N,3] z) => (y) { p = Softmax(z) y = Dropout(p) }"
    result = gt.extract(parse(text), X @ W, "z", grad=gt.CrossEntropy(), labels=CLASSES)
    assert_allclose(result.grads["z"], np.exp(LOG_P) - np.eye(3)[CLASSES], atol=1e-6)
