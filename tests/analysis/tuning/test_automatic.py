"""What `gt.finetune` chooses by itself: the weights, their rates and the schedule."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphtap as gt
from graphtap.analysis.tuning import candidates, learning_rates
from graphtap.render.training import lines
from harness.onnx_models import randn, run_plain
from tests.analysis.tuning.networks import changed, cnn, exported, named, pictures, stored

X, Y = pictures(80)
DATA = gt.dataset(X, labels=Y, batch_size=8)


@pytest.fixture(scope="module")
def model():
    return exported(cnn(10), X)


@pytest.fixture
def large(monkeypatch):
    """Every model counts as large."""
    monkeypatch.setattr(candidates, "_LARGE_MODEL", 1)


def ids_by_epoch(batches, phase):
    found = {}
    for batch in batches:
        if batch.phase == phase:
            found.setdefault(batch.epoch, set()).update(batch.ids)
    return found


@pytest.mark.parametrize(("width", "is_whole"), [(1000, True), (20, False)])
def test_a_model_of_a_million_weights_is_trained_whole_but_for_its_embeddings(width, is_whole):
    torch.manual_seed(0)
    layers = {"a": nn.Linear(8, width), "b": nn.Linear(width, width), "fc": nn.Linear(width, 5)}
    net = named(table=nn.Embedding(300_000, 4), flat=nn.Flatten(), **layers)
    x = np.stack([Y, Y + 3], 1)
    record = gt.finetune(exported(net, x), (x, Y), epochs=1).training
    assert any(note.startswith("Trials chose") for note in record.notes) != is_whole
    assert not is_whole or {path.split(".")[0] for path in record.trained} == set(layers)


@pytest.mark.parametrize("options", [{"lr": 0.01}, {"optimizer": "sgd"}, {"budget": 60}], ids=str)
def test_a_rate_an_optimiser_or_a_budget_asks_for_trials(model, large, options):
    record = gt.finetune(model, DATA, epochs=1, **options).training
    assert any(note.startswith("Trials chose") for note in record.notes)


def test_the_last_epochs_train_on_the_held_out_samples_too(model, large, tmp_path):
    batches, out = [], tmp_path / "tuned.onnx"
    tuned = gt.finetune(model, DATA, out=out, callbacks=batches.append)
    record, trained, judged = (
        tuned.training,
        *(ids_by_epoch(batches, p) for p in ("train", "validation")),
    )
    assert record.final_epochs == len(record.epochs) - len(judged) > 0
    for epoch, ids in trained.items():
        assert ids == set(range(80)) - judged.get(epoch, set())
    assert record.best.epoch in judged
    assert any(f"From epoch {len(judged) + 1} on, the 16 held-out" in n for n in record.notes)
    tuned.save(tmp_path / "saved.onnx")
    assert not changed(out, tmp_path / "saved.onnx")
    assert (run_plain(out, {"x": X})["y"].argmax(1) == Y).mean() > 0.9


def test_a_validation_set_of_ones_own_is_never_trained_on(model, large):
    batches, own = [], gt.dataset(X[60:], labels=Y[60:], ids=range(60, 80))
    tuned = gt.finetune(model, (X[:60], Y[:60]), validation=own, epochs=5, callbacks=batches.append)
    assert list(ids_by_epoch(batches, "train").values()) == [set(range(60))] * 5
    assert not tuned.training.final_epochs


def test_a_run_that_is_stopped_in_its_last_epochs_keeps_the_best_validated_one(model, large):
    def stop(epoch):
        if epoch.validation_loss is None:
            raise gt.Stop

    batches, callbacks = [], [SimpleNamespace(on_epoch_end=stop)]
    tuned = gt.finetune(model, DATA, callbacks=[*callbacks, batches.append])
    rows = sorted(ids_by_epoch(batches, "validation")[0])
    logits = torch.tensor(tuned.tap("y")(X[rows]).outputs["y"])
    loss = functional.cross_entropy(logits, torch.tensor(Y[rows])).item()
    assert tuned.training.best.validation_loss == pytest.approx(loss, abs=1e-5)


def test_a_run_that_does_harm_is_repeated_and_then_given_up(large, monkeypatch):
    monkeypatch.setattr(learning_rates, "_SHARE", 1.0)
    net = cnn()
    net.fc.weight.data *= 20
    model, own = exported(net, X), net(torch.tensor(X)).detach().numpy()
    tuned = gt.finetune(model, gt.dataset(X, labels=own), epochs=2)
    assert len(tuned.training.epochs) == 4 and tuned.training.best.epoch == -1
    np.testing.assert_allclose(tuned.tap("y")(X).outputs["y"], own, atol=1e-5)


@pytest.mark.parametrize(("scale", "is_new"), [(1, True), (2, False)])
def test_a_head_that_pytorch_left_untrained_starts_as_a_probe(large, scale, is_new):
    torch.manual_seed(0)
    net = named(flat=nn.Flatten(), a=nn.Linear(72, 64), fc=nn.Linear(64, 3))
    net.fc.weight.data *= scale
    start = gt.finetune(exported(net, X), DATA, epochs=1).training.start
    assert (start.validation_score > 0.9) == is_new


def test_a_filter_moves_in_proportion_to_its_size():
    torch.manual_seed(0)
    net = named(conv=nn.Conv2d(2, 3, 6, bias=False), flat=nn.Flatten())
    net.conv.weight.data *= torch.tensor([1, 0.2, 5]).reshape(3, 1, 1, 1)
    model, options = exported(net, X), {"train": "conv", "epochs": 1, "validation": 0}
    tuned = gt.finetune(model, gt.dataset(X, labels=Y, batch_size=80), weight_decay=0, **options)
    before = stored(model)["conv.weight"].reshape(3, -1)
    # Adam's first step moves every number by exactly its rate.
    moves = np.abs(tuned.parameters["conv.weight"].get_value().reshape(3, -1) - before)
    shares = np.median(moves, 1) / np.sqrt(np.square(before).mean(1))
    assert shares.min() > 0
    np.testing.assert_allclose(shares, shares[0], rtol=1e-3)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_a_weight_that_is_stepped_in_pieces_follows_pytorch(optimizer):
    torch.manual_seed(0)
    net, x = named(fc=nn.Linear(20_000, 3)), randn(6, 20_000)
    settings = {"lr": 1e-5, "weight_decay": 100}
    options = {"train": "fc", "epochs": 3, "validation": 0, "optimizer": optimizer.__name__}
    tuned = gt.finetune(exported(net, x), (x, Y[:6]), **options, **settings)
    steps = optimizer(net.parameters(), **settings)
    for _ in range(3):
        steps.zero_grad()
        functional.cross_entropy(net(torch.tensor(x)), torch.tensor(Y[:6])).backward()
        steps.step()
    found = tuned.parameters["fc.weight"].get_value()
    np.testing.assert_allclose(found, net.fc.weight.detach(), atol=2e-7)


def untrained(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 64, 1), nn.ReLU(), *layers)


POOL = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
TASKS = {
    "pixels": (lambda: untrained(nn.Conv2d(64, 2, 1)), (X[:, 0] > 0).astype(int)),
    "some of its classes": (lambda: untrained(POOL, nn.Linear(64, 10)), 4 * Y),
    "shares": (lambda: untrained(POOL, nn.Linear(64, 1), nn.Sigmoid()), 0.1 + 0.4 * Y),
    "measurements": (lambda: untrained(POOL, nn.Linear(64, 5)), 500.5 + 100 * Y),
    "several classes": (lambda: untrained(POOL, nn.Linear(64, 5)), np.c_[Y > 0, Y > 1, Y != 1]),
}


@pytest.mark.parametrize(("make", "labels"), TASKS.values(), ids=TASKS)
def test_a_whole_model_learns_each_kind_of_task(large, make, labels):
    data = gt.dataset(X, labels=labels, batch_size=8)
    tuned = gt.finetune(exported(make(), X), data, validation=data)
    assert tuned.training.best.validation_score > 0.85


def test_without_a_clear_gain_the_held_out_samples_stay_out(model, large, tmp_path):
    batches, wrong = [], np.random.default_rng(0).permutation(Y)
    data = gt.dataset(X, labels=wrong, batch_size=8)
    record = gt.finetune(model, data, callbacks=batches.append).training
    held_out = set().union(*ids_by_epoch(batches, "validation").values())
    assert not record.final_epochs and len(held_out) == 16
    assert all(held_out.isdisjoint(ids) for ids in ids_by_epoch(batches, "train").values())


def test_the_first_line_says_if_the_written_weights_are_not_validated(model, large):
    record = gt.finetune(model, DATA).training
    assert record.final_epochs and "not validated" in lines(record, "tuned.onnx")[0]


def test_a_label_that_could_be_a_list_gets_a_note(model):
    names = np.array(["boot,shoe", "coat,top", "bag", "dress", "hat"])[Y % 5]
    record = gt.finetune(model, (X, names), train="*", epochs=1).training
    assert any("'boot,shoe' counts as one class" in note for note in record.notes)
