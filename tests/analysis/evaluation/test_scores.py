"""`gt.evaluate` and its command, against scikit-learn. The models pass their inputs through."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from scipy import special, stats
from sklearn import metrics

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import parse, randn
from tests.runs.helpers import column, read_csv

Y = np.arange(60) % 3
Z = randn(60, 3) + 1.5 * np.eye(3, dtype=np.float32)[Y]
NAMES = np.array(["cat", "dog", "fox"])


def passing(shape="N,3", op="Identity"):
    return parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = {op}(x) }}")


def saved(names=None):
    onnx.save(passing(), "m.onnx")
    if names is not None:
        Path("config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    return "m.onnx"


def run(arguments, status=0):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("op", ["Identity", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize("labels", [Y, np.eye(3)[Y]], ids=["numbers", "one-hot"])
def test_classification(op, labels):
    found, top = gt.evaluate(passing(op=op), (Z, labels)), Z.argmax(1)
    assert (found.task, found.samples) == ("classification", 60)
    assert found.accuracy == metrics.accuracy_score(Y, top)
    wilson = stats.binomtest(int((top == Y).sum()), 60).proportion_ci(method="wilson")
    assert found.interval == pytest.approx(tuple(wilson))
    precision, recall, _, support = metrics.precision_recall_fscore_support(Y, top)
    own = [(c.precision, c.recall, c.support) for c in found.classes]
    np.testing.assert_allclose(own, np.stack([precision, recall, support], 1))
    table, counts = metrics.confusion_matrix(Y, top), [c.count for c in found.confusions]
    assert counts == [table[int(c.label), int(c.prediction)] for c in found.confusions]
    assert counts == sorted(counts, reverse=True) and sum(counts) == (top != Y).sum()
    losses = -special.log_softmax(Z, 1)[np.arange(60), Y]
    assert found.loss == pytest.approx(losses.mean(), rel=1e-5)
    assert [row.id for row in found.worst[:3]] == np.argsort(-losses)[:3].tolist()


def test_one_logit_is_two_classes_and_samples_without_a_label_are_not_scored():
    labels = np.where(np.arange(60) < 10, -100, Y == 0)
    found = gt.evaluate(passing("N,1"), (Z[:, :1], labels))
    assert (found.samples, len(found.predictions)) == (50, 60)
    assert found.accuracy == metrics.accuracy_score(labels[10:], Z[10:, 0] > 0)


def test_names_are_the_models_own_or_else_need_to_be_as_many():
    some = Y > 0
    data, expected = (Z[some], NAMES[Y[some]]), (Z.argmax(1) == Y)[some].mean()
    with pytest.raises(gt.InputError, match="has 3 classes and does not name them"):
        gt.evaluate(saved(), data)
    assert "sorted order" in gt.evaluate(saved(), (Z, NAMES[Y])).notes[0]
    assert gt.evaluate(saved(NAMES), data).accuracy == expected
    assert gt.evaluate(saved(NAMES[::-1]), (data[0][:, ::-1], data[1])).accuracy == expected
    with pytest.raises(gt.InputError, match="has no class 'owl'"):
        gt.evaluate(saved(NAMES), (Z[:3], ["cat", "dog", "owl"]))


def test_folders_named_by_number_are_those_classes():
    for index in np.flatnonzero(Y):
        Path(f"data/{Y[index]}").mkdir(parents=True, exist_ok=True)
        np.save(f"data/{Y[index]}/{index}.npy", Z[index])
    assert gt.evaluate(passing(), "data").accuracy == (Z.argmax(1) == Y)[Y > 0].mean()


def test_a_model_that_gives_names():
    model = parse(
        """g (float[N,3] x) => (string[N] y) {
            top = ArgMax <axis = 1, keepdims = 0> (x)
            names = Constant <value_strings = ["cat", "dog", "fox"]> ()
            y = Gather(names, top) }"""
    )
    found = gt.evaluate(model, (Z[Y > 0], NAMES[Y[Y > 0]]))
    assert found.accuracy == (Z.argmax(1) == Y)[Y > 0].mean()


def test_regression():
    labels = 1e6 + 0.8 * Z.astype(np.float64) + randn(60, 3, seed=2)
    found = gt.evaluate(passing(), (x := Z + np.float32(1e6), labels))
    assert found.r2 == pytest.approx(metrics.r2_score(labels, x.astype(float)))
    assert found.mean_absolute_error == pytest.approx(np.abs(labels - x).mean())
    assert found.worst[0].id == np.square(labels - x).mean(1).argmax()
    assert found.accuracy is None and str(found).startswith("R² ")


@pytest.mark.parametrize("classes", [2, 3])
def test_segmentation(classes):
    x = randn(8, classes, 6, 6)
    masks = (x + randn(*x.shape, seed=1)).argmax(1)
    masks[:, 0] = -100
    found, known = gt.evaluate(passing(f"N,{classes},6,6"), (x, masks)), masks >= 0
    each = metrics.jaccard_score(masks[known], x.argmax(1)[known], average=None)
    assert [c.iou for c in found.classes] == pytest.approx(each)
    assert found.iou == pytest.approx(each[1] if classes == 2 else each.mean())
    assert found.interval[0] < found.accuracy == (x.argmax(1) == masks)[known].mean()


@pytest.mark.parametrize("op", ["Identity", "Sigmoid"])
@pytest.mark.parametrize("form", ["rows", "cells", "lists"])
def test_several_classes_for_a_sample(op, form):
    hot = Z + randn(60, 3, seed=3) > 0.3
    lists = [NAMES[row].tolist() for row in hot]
    labels = {"rows": hot.astype(int), "cells": list(map(",".join, lists)), "lists": lists}[form]
    found = gt.evaluate(passing(op=op), gt.dataset(Z, labels=labels))
    assert found.task == "multi-label"
    assert found.mean_average_precision == pytest.approx(metrics.average_precision_score(hot, Z))
    assert found.accuracy == metrics.accuracy_score(hot, Z > 0)
    recalls = metrics.recall_score(hot, Z > 0, average=None)
    assert [c.recall for c in found.classes] == pytest.approx(recalls)


def test_probabilities_for_each_step_are_not_taken_for_boxes():
    x = randn(2, 9, 6)
    found = gt.evaluate(passing("N,9,6", "Softmax"), x)
    assert [row.prediction for row in found.predictions] == x.argmax(2).tolist()


def test_the_command_answers_first_and_writes_predictions_with_or_without_labels():
    saved(["cat", "=dog", "fox"])
    np.savez("data.npz", x=Z, labels=Y)
    np.save("x.npy", Z)
    said = run("evaluate m.onnx --data data.npz -o m.csv").stdout
    assert said.startswith(f"Accuracy {(Z.argmax(1) == Y).mean():.1%} (95% interval")
    assert all(title in said for title in ("precision", "commonest confusions", "worst samples"))
    names = np.array(["cat", "'=dog", "fox"])
    assert (column("label"), column("prediction")) == ([*names[Y]], [*names[Z.argmax(1)]])
    assert run("evaluate m.onnx --data x.npy -o m.csv").stdout.startswith("No labels")
    assert list(read_csv()[0]) == ["id", "prediction", "confidence"]
    assert column("prediction") == [*names[Z.argmax(1)]]
    assert json.loads(run("evaluate m.onnx --data data.npz --json").stdout)["samples"] == 60
    assert "written as .csv" in run("evaluate m.onnx --data x.npy -o m.txt", 2).stderr


@pytest.mark.parametrize(
    ("words", "data"),
    [
        ("has no class 3", (Z, Y + 1)),
        ("does not fit the prediction", (Z, Y + 0.5)),
        ("NaN for the sample 0", (Z * np.nan, Y)),
    ],
)
def test_a_mistake_is_named(words, data):
    with pytest.raises(gt.InputError, match=words):
        gt.evaluate(passing(), data)
