"""`gt.finetune`, against PyTorch on the same weights and batches."""

import os
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphtap as gt
from harness.onnx_models import parse, randn, run_plain
from tests.analysis.tuning.networks import (
    changed,
    cnn,
    exported,
    named,
    pictures,
    stored,
    transformer,
)

X, Y = pictures()
DATA = gt.dataset(X, labels=Y, batch_size=10)


@pytest.fixture(scope="module")
def model():
    return exported(cnn(), X)


def assert_follows_pytorch(net, model, x, y, loss, train="block2", task=(), **settings):
    """Twenty steps, of which every fifth has a short batch."""
    batches, settings = [], {"lr": 0.02} | settings
    data = gt.dataset(x, labels=y, batch_size=10)
    options = {"train": train, "epochs": 4, "validation": 0, "callbacks": batches.append}
    tuned = gt.finetune(model, data, **options, **settings, **dict(task))
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.pop("optimizer", "adamw")]
    trained = [p for name, p in net.named_parameters() if name.startswith(train.strip("*"))]
    optimiser, expected = kind(trained, **settings), []
    for batch in batches:
        optimiser.zero_grad()
        value = loss(net(torch.tensor(x[batch.ids])), torch.tensor(y[batch.ids]))
        value.backward()
        optimiser.step()
        expected.append(value.item())
    assert len(batches) == 20
    np.testing.assert_allclose([batch.loss.mean() for batch in batches], expected, atol=2e-5)
    found = tuned.tap("y")(x[:4]).outputs["y"]
    np.testing.assert_allclose(found, net(torch.tensor(x[:4])).detach(), atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train": "block1"},
        {"train": "*", "weight_decay": 0.3},
        {"train": "fc.bias"},
        {"optimizer": "sgd", "lr": 0.5},
        {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "train": "*"},
    ],
    ids=str,
)
def test_twenty_steps_follow_pytorch(model, settings):
    assert_follows_pytorch(cnn(), model, X, Y, functional.cross_entropy, **settings)


SOFT = torch.tensor(randn(48, 3)).softmax(1).numpy()
KINDS = {
    "regression": (lambda: cnn(2), X.mean((2, 3)), functional.mse_loss),
    "one measurement": (
        lambda: cnn(1),
        X.mean((1, 2, 3)),
        lambda z, y: functional.mse_loss(z[:, 0], y),
    ),
    "softmax": (lambda: cnn(3, nn.Softmax(1)), Y, lambda p, y: functional.nll_loss(p.log(), y)),
    "log-softmax": (lambda: cnn(3, nn.LogSoftmax(1)), Y, functional.nll_loss),
    "scores of 1×1": (
        lambda: cnn(3, nn.Unflatten(1, (3, 1, 1))),
        Y,
        lambda z, y: functional.cross_entropy(z.flatten(1), y),
    ),
    "soft labels": (cnn, SOFT, functional.cross_entropy),
    "pixels": (
        lambda: named(block1=cnn().block1, block2=nn.Conv2d(6, 2, 1)),
        np.where(X[:, 1] > 2, -100, X[:, 0] > 0),
        functional.cross_entropy,
    ),
    "merged weights": (lambda: cnn(used=False), Y, functional.cross_entropy),
}


@pytest.mark.parametrize(("make", "labels", "loss"), KINDS.values(), ids=KINDS)
def test_each_kind_of_task_follows_pytorch(make, labels, loss):
    net = make()
    assert_follows_pytorch(net, exported(net, X), X, labels, loss)


def test_a_fixed_batch_size_changes_no_step():
    fixed = exported(cnn(), X[:4], batch=False)
    assert_follows_pytorch(cnn(), fixed, X, Y, functional.cross_entropy)


@pytest.mark.parametrize("layer", ["encoder.layers.0", "encoder.layers.1"])
def test_one_of_two_equal_layers_is_trained_alone(layer):
    net, (x, y) = transformer(), pictures(shape=(5, 8))
    options = {"train": layer, "optimizer": "sgd", "lr": 0.1}
    assert_follows_pytorch(net, exported(net, x), x, y, functional.cross_entropy, **options)


@pytest.mark.parametrize("block", ["block1", "block2"])
def test_weights_that_were_merged_without_a_mark_are_trained_apart(block):
    model = exported(cnn(used=False), X)
    aliases = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "Identity"}
    for node in list(model.graph.node):
        node.input[:] = [aliases.get(name, name) for name in node.input]
        if node.op_type == "Identity":
            model.graph.node.remove(node)
    assert aliases
    assert_follows_pytorch(cnn(used=False), model, X, Y, functional.cross_entropy, train=block)


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ("block2", "block2.conv.weight block2.conv.bias block2.norm.weight block2.norm.bias"),
        ("*.norm", "block1.norm.weight block1.norm.bias block2.norm.weight block2.norm.bias"),
        (["fc.bias", "block1.conv.weight"], "fc.bias block1.conv.weight"),
        ("block2.norm..fc", "block2.norm.weight block2.norm.bias fc.weight fc.bias"),
    ],
)
def test_frozen_weights_and_statistics_keep_their_bytes(model, train, expected, tmp_path):
    tuned = gt.finetune(model, DATA, train=train, epochs=1)
    tuned.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    assert changed(model, tmp_path / "tuned.onnx") == set(expected.split())
    assert set(tuned.training.trained) == set(expected.split())


def test_the_loaded_model_is_left_as_it_was(model):
    loaded = gt.load(model)
    gt.finetune(loaded, DATA, train="*", epochs=1)
    np.testing.assert_allclose(
        loaded.tap("y")(X).outputs["y"], run_plain(model, {"x": X})["y"], atol=1e-6
    )


def test_half_precision_weights_are_trained_in_full_and_stay_half():
    x = randn(48, 4)
    y = (x[:, 0] > 0).astype(int)
    torch.manual_seed(0)
    model = exported(named(fc=nn.Linear(4, 2)).half(), x.astype(np.float16))
    # Each step is less than half of float16's spacing at the larger weights.
    data = gt.dataset(x, labels=y, batch_size=2)
    tuned = gt.finetune(model, data, train="fc", lr=5e-5, epochs=3)
    weight = tuned.parameters["fc.weight"].get_value()
    assert weight.dtype == np.float16
    assert (np.abs(weight - stored(model)["fc.weight"])[:, 0] > 1e-3).all()


def test_sessions_are_built_once(model, monkeypatch):
    built, seen = [], []
    build = onnxruntime.InferenceSession.__init__

    def counted(*args, **options):
        built.append(None)
        build(*args, **options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", counted)
    gt.finetune(model, DATA, train="block2", epochs=3, callbacks=lambda _: seen.append(len(built)))
    assert seen[0] == seen[-1] > 0


def test_a_seed_fixes_the_result(model):
    def weights(seed):
        data = gt.dataset(X, labels=Y % 2)
        tuned = gt.finetune(model, data, train="block2", epochs=2, seed=seed)
        return [array.tobytes() for array in tuned.parameters.get_list()]

    assert weights(1) == weights(1) != weights(2)


def test_callbacks_see_each_phase_of_each_epoch(model):
    events, ids = [], {}

    def on_batch(batch):
        events.append((batch.phase, batch.epoch))
        ids.setdefault(events[-1], []).extend(batch.ids)
        np.testing.assert_array_equal(batch.labels, Y[batch.ids])
        np.testing.assert_array_equal(batch.inputs["x"], X[batch.ids])
        losses = functional.cross_entropy(
            torch.tensor(batch.predictions), torch.tensor(batch.labels), reduction="none"
        )
        np.testing.assert_allclose(batch.loss, losses, atol=1e-5)

    listener = SimpleNamespace(
        on_start=lambda: events.append("start"),
        on_epoch_start=lambda epoch: events.append(("start", epoch.epoch)),
        on_batch=on_batch,
        on_epoch_end=lambda epoch: events.append(("end", epoch.epoch)),
        on_end=lambda: events.append("end"),
    )
    gt.finetune(model, DATA, train="fc", epochs=2, validation=0.25, callbacks=[listener])
    phases = ["start", *["train"] * 4, *["validation"] * 2, "end"]
    assert events == ["start", *((phase, epoch) for epoch in (0, 1) for phase in phases), "end"]
    assert sorted(ids["train", 0] + ids["validation", 0]) == list(range(48))
    assert ids["validation", 0] == ids["validation", 1]
    assert ids["train", 0] != ids["train", 1]
    assert np.bincount(Y[ids["validation", 0]]).tolist() == [4, 4, 4]


def validation_loss(path, batches):
    rows = sorted({i for batch in batches if batch.phase == "validation" for i in batch.ids})
    labels = {i: y for batch in batches for i, y in zip(batch.ids, batch.labels, strict=True)}
    logits = torch.tensor(run_plain(path, {"x": X[rows]})["y"])
    return functional.cross_entropy(logits, torch.tensor([labels[row] for row in rows])).item()


def test_the_best_epoch_is_kept_when_later_ones_overfit(model, tmp_path):
    noise, batches = gt.dataset(X, labels=np.random.default_rng(0).permutation(Y)), []
    out = tmp_path / "out.onnx"
    tuned = gt.finetune(model, noise, train="*", lr=0.05, out=out, callbacks=batches.append)
    tuned.save(tmp_path / "saved.onnx")
    losses = [epoch.validation_loss for epoch in tuned.training.epochs]
    assert tuned.training.best.epoch == np.argmin(losses) == len(losses) - 11
    assert validation_loss(out, batches) == pytest.approx(min(losses), abs=1e-5)
    assert not changed(out, tmp_path / "saved.onnx")


@pytest.mark.parametrize("signal", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_run_leaves_its_best_epoch(model, signal, tmp_path):
    batches, epochs, out = [], [], tmp_path / "out.onnx"

    def interrupt(batch):
        batches.append(batch)
        if (batch.epoch, batch.index) == (2, 2):
            raise signal("from a callback")

    callbacks = [interrupt, SimpleNamespace(on_epoch_end=epochs.append)]
    options = {"train": "block2", "out": out, "callbacks": callbacks}
    if signal is KeyboardInterrupt:
        assert gt.finetune(model, DATA, **options).training.interrupted
    else:
        with pytest.raises(RuntimeError, match="from a callback"):
            gt.finetune(model, DATA, **options)
    assert len(epochs) == 2
    best = min(epoch.validation_loss for epoch in epochs)
    assert validation_loss(out, batches) == pytest.approx(best, abs=1e-5)
    assert os.listdir(tmp_path) == ["out.onnx"]


@pytest.mark.parametrize(("batch_size", "epochs"), [(1, 10), (4, 25), (48, 40)])
def test_few_steps_in_an_epoch_give_more_epochs(model, batch_size, epochs):
    data = gt.dataset(X, labels=Y, batch_size=batch_size)
    assert len(gt.finetune(model, data, train="fc", validation=0).training.epochs) == epochs


def test_a_guessed_rate_that_does_harm_is_lowered_and_the_harm_undone():
    # Every weight moves by the rate, so the sum of these 4,000 inputs moves very far.
    torch.manual_seed(0)
    net, x = named(fc=nn.Linear(4000, 1)), 30 + np.repeat(randn(48, 1), 4000, 1)
    y = net(torch.tensor(x)).detach().numpy() + 0.5
    model, data = exported(net, x), gt.dataset(x, labels=y)
    guessed = gt.finetune(model, data, train="fc").training
    assert guessed.epochs[0].validation_loss > guessed.start.validation_loss
    assert guessed.best.validation_loss < guessed.start.validation_loss / 10
    assert any("was lowered" in note for note in guessed.notes)


def test_quantised_weights_are_named_as_not_trained():
    text = """g (float[N,4] x) => (float[N,3] y) {
        w = DequantizeLinear(weight, step)
        y = Gemm(x, w, bias)
    }"""
    weights = {"weight": np.eye(4, 3, dtype=np.int8), "step": np.float32(1), "bias": randn(3)}
    model, data = parse(text, weights=weights), gt.dataset(randn(48, 4), labels=Y)
    record = gt.finetune(model, data, train="*", epochs=1).training
    assert [path.split(".")[-1] for path in record.trained] == ["bias"]
    assert any("not trained" in note and "quantised" in note for note in record.notes)
    with pytest.raises(gt.InputError, match="Fine-tune the float model"):
        gt.finetune(model, data, train="weight")


def test_a_callback_can_stop_the_run(model):
    def enough(epoch):
        if epoch.epoch == 1:
            raise gt.Stop

    tuned = gt.finetune(model, DATA, train="fc", callbacks=SimpleNamespace(on_epoch_end=enough))
    assert len(tuned.training.epochs) == 2


def test_the_source_is_never_overwritten(model, tmp_path):
    source, link = tmp_path / "model.onnx", tmp_path / "link.onnx"
    onnx.save(model, source)
    link.symlink_to(source)
    tuned = gt.finetune(source, DATA, train="fc", epochs=1)
    for path in (source, link):
        with pytest.raises(gt.InputError, match="would overwrite"):
            gt.finetune(source, DATA, train="fc", out=path)
        with pytest.raises(gt.InputError, match="would overwrite"):
            tuned.save(path)
    assert source.read_bytes() == model.SerializeToString()


def test_batches_of_an_iterable_are_trained_on(model):
    batches = ((X[start : start + 12], Y[start : start + 12]) for start in range(0, 48, 12))
    record = gt.finetune(model, batches, train="*", lr=0.03).training
    assert record.best.validation_loss < record.start.validation_loss / 2


def test_random_preprocessing_is_applied_anew_in_each_epoch(model):
    batches, random = [], np.random.default_rng(0)
    data = gt.dataset(X, labels=Y, preprocess=lambda x: x + np.float32(random.normal()))
    gt.finetune(model, data, train="fc", epochs=2, lr=1e-12, callbacks=batches.append)
    for batch in batches:
        expected = run_plain(model, batch.inputs)["y"]
        np.testing.assert_allclose(batch.predictions, expected, atol=1e-5)


NAN = np.where(np.arange(48).reshape(-1, 1, 1, 1) == 7, np.nan, X)
MISTAKES = {
    "has no labels": {"data": X},
    "no sample has a label": {"data": gt.dataset(X, labels=np.full(48, np.nan))},
    "every sample has the class 2": {"data": gt.dataset(X, labels=np.full(48, 2))},
    "every sample has the class 'cat'": {"data": gt.dataset(X, labels=["cat"] * 48)},
    "same label": {"data": gt.dataset(X, labels=np.full(48, 0.5))},
    "too few to hold any out": {"data": gt.dataset(X[:3], labels=Y[:3])},
    "training is not the cause": {"data": gt.dataset(NAN, labels=Y)},
    "pool has no weights to train. These have: block1, block2, fc": {"train": "pool"},
    "(?s)'block7'.*block1": {"train": "block7"},
    "statistics of a normalisation": {"train": "block1.norm.running_mean"},
    "comes before": {"train": "fc..block1"},
    "name the weights": {"train": []},
    r"diverged after \d+ steps.*--lr 100000": {"lr": 1e6, "optimizer": "sgd"},
    "cannot be kept": {"data": gt.dataset(X, labels=np.arange(48) % 5), "head": "keep"},
    "class numbers from 0": {"data": gt.dataset(X, labels=Y - 0.5), "loss": "cross-entropy"},
    "optimizer is one of": {"optimizer": "lion"},
    "lr is a number above 0": {"lr": float("nan")},
    "epochs is a whole number": {"epochs": 0},
    "validation is a number from 0 and below 1": {"validation": 1},
}


@pytest.mark.parametrize(("words", "options"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(model, words, options, tmp_path):
    with pytest.raises(gt.GraphtapError, match=words):
        gt.finetune(model, **{"data": DATA, "train": "fc", "out": tmp_path / "out.onnx"} | options)
    assert not os.listdir(tmp_path)
