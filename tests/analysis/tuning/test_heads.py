"""What `gt.finetune` does with a head that does not fit the labels."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphtap as gt
from harness.mxnet_files import WEIGHTS, checkpoint, classifier
from harness.onnx_models import run_plain
from tests.analysis.tuning.networks import cnn, exported, named, pictures, stored

X, Y = pictures(120)


def body(**layers):
    return named(block1=cnn().block1, block2=cnn().block2, **layers)


def convolving():
    """Ends as SqueezeNet does."""
    pool = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return body(last=nn.Conv2d(6, 7, 1), pool=pool)


ENDINGS = {
    "more classes": lambda: cnn(10),
    "fewer classes": lambda: cnn(2),
    "softmax": lambda: cnn(10, nn.Softmax(1)),
    "sigmoid": lambda: cnn(10, nn.Sigmoid()),
    "no bias": lambda: body(flat=nn.Flatten(), fc=nn.Linear(24, 5, bias=False)),
    "convolution": convolving,
    "no head": body,
    "size built in": lambda: cnn(10, nn.Unflatten(1, (10, 1)), nn.Flatten()),
}
endings = pytest.mark.parametrize("make", ENDINGS.values(), ids=ENDINGS)


def tuned_outputs(model, labels, folder, **options):
    out = folder / "tuned.onnx"
    data = gt.dataset(X, labels=labels, batch_size=16)
    tuned = gt.finetune(model, data, **{"train": "block2", "epochs": 4, "out": out} | options)
    onnx.checker.check_model(out, full_check=True)
    (found,) = run_plain(out, dict.fromkeys(tuned.inputs, X)).values()
    return tuned, found


@endings
def test_a_head_for_other_classes_is_replaced_and_learns(make, tmp_path):
    model = exported(make(), X)
    _, found = tuned_outputs(model, Y, tmp_path)
    assert found.shape == (120, 3)
    assert (found.argmax(1) == Y).mean() > 0.9
    before, after = stored(model), stored(tmp_path / "tuned.onnx")
    assert all(before[n].tobytes() == after[n].tobytes() for n in before if "block1" in n)


@endings
def test_a_classifier_becomes_a_regressor(make, tmp_path):
    labels = 500 + 100 * X[:, 0].mean((1, 2))
    tuned, found = tuned_outputs(exported(make(), X), labels, tmp_path, epochs=None)
    assert found.shape == (120, 1)
    assert np.square(found[:, 0] - labels).mean() < 0.25 * labels.var()
    assert tuned.training.metric == "R²"


def test_a_softmax_stays_after_a_new_head(tmp_path):
    tuned, found = tuned_outputs(exported(cnn(10, nn.Softmax(1)), X), Y, tmp_path)
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)
    assert list(tuned.outputs) == ["y"]


@pytest.mark.parametrize(
    ("labels", "head", "outputs", "kept"),
    [
        (Y, "keep", 10, True),
        (Y * 4, "auto", 10, True),
        (Y * 4, "new", 9, False),
        (Y + 1, "auto", 4, False),
    ],
)
def test_labels_can_be_some_of_the_models_own_classes(labels, head, outputs, kept, tmp_path):
    tuned, found = tuned_outputs(exported(cnn(10), X), labels, tmp_path, head=head, epochs=1)
    assert found.shape == (120, outputs)
    assert ("fc.weight" not in tuned.training.trained) == kept


def test_names_become_classes_in_their_sorted_order(tmp_path):
    names = np.array(["fox", "cat", "dog"])[Y]
    tuned, found = tuned_outputs(exported(cnn(10), X), names, tmp_path)
    assert tuned.training.classes == ("cat", "dog", "fox")
    assert (np.array(tuned.training.classes)[found.argmax(1)] == names).mean() > 0.9


def test_a_head_for_pixels_gets_another_number_of_classes(tmp_path):
    torch.manual_seed(0)
    model = exported(named(block1=cnn().block1, block2=nn.Conv2d(6, 5, 1)), X)
    masks = (X[:, 0] > 0).astype(int)
    _, found = tuned_outputs(model, masks, tmp_path, train="*", lr=0.05)
    assert found.shape == (120, 2, 6, 6)
    assert (found.argmax(1) == masks).mean() > 0.85


def test_the_head_that_cut_adds_is_trained(tmp_path):
    part = gt.load(exported(cnn(10), X)).cut("block1", head=3)
    _, found = tuned_outputs(part, Y, tmp_path, train="head")
    assert (found.argmax(1) == Y).mean() > 0.9


def test_a_live_pytorch_model_is_cut_and_tuned(tmp_path):
    part = gt.load(cnn(10), X[:2]).cut("block2", head=3)
    assert part.layers["head"].parameters == ("head.weight", "head.bias")
    tuned, found = tuned_outputs(part, Y, tmp_path)
    assert {path.split(".")[0] for path in tuned.training.trained} == {"block2", "head"}
    assert (found.argmax(1) == Y).mean() > 0.9


@pytest.mark.parametrize("classes", [3, 4])
@pytest.mark.parametrize("name", ["tuned.onnx", "tuned-symbol.json"])
def test_an_mxnet_model_is_tuned_and_written_in_either_format(classes, name, tmp_path):
    x, y = pictures(120, classes, (2, 5, 5))
    source = checkpoint(tmp_path, classifier(), WEIGHTS)
    data, train = gt.dataset(x, labels=y), ["conv", "fc"]
    gt.finetune(source, data, train=train, lr=0.03, out=tmp_path / name)
    (found,) = gt.extract(tmp_path / name, x).outputs.values()
    assert found.shape == (120, classes)
    assert (found.argmax(1) == y).mean() > 0.9
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)
    after = gt.load(tmp_path / name, x).parameters["*moving*"].get_list()
    assert [a.tobytes() for a in after] == [WEIGHTS[k].tobytes() for k in WEIGHTS if "aux:" in k]
