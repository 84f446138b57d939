"""Validation sets, class weights, several labels, augmentation, loaders and rates by pattern."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler

import graphtap as gt
from harness.onnx_models import run_plain
from tests.analysis.tuning.networks import changed, cnn, exported, named, pictures
from tests.analysis.tuning.test_training import assert_follows_pytorch

X, Y = pictures()
HOT = np.array([[1, 1, 0], [0, 1, 1], [0, 0, 1]], np.float32)[Y]
NAMES, WEIGHTS = np.array(["cat", "dog", "fox"]), [0.5, 1.0, 4.0]
BINARY = "binary-cross-entropy"


@pytest.fixture(scope="module")
def model():
    return exported(cnn(), X)


def bce(z, y, **options):
    return functional.binary_cross_entropy_with_logits(z, y, **options)


def weighted(z, y):
    return functional.cross_entropy(z, y, torch.tensor(WEIGHTS))


CASES = {
    "class weights": (cnn, Y, weighted, {"class_weights": WEIGHTS}),
    "weights by class": (cnn, Y, weighted, {"class_weights": {0: 0.5, 2: 4}}),
    "weighted pixels": (
        lambda: named(block1=cnn().block1, block2=nn.Conv2d(6, 3, 1)),
        np.where(X[:, 1] > 2, -100, np.digitize(X[:, 0], [-1, 1])),
        weighted,
        {"class_weights": WEIGHTS},
    ),
    "multi-hot": (cnn, HOT, bce, {}),
    "sigmoid": (lambda: cnn(3, nn.Sigmoid()), HOT, functional.binary_cross_entropy, {}),
    "one logit": (lambda: cnn(1), HOT[:, :1], bce, {"loss": BINARY}),
    "balanced positives": (
        cnn,
        HOT,
        lambda z, y: bce(z, y, pos_weight=torch.tensor(1 / HOT.mean(0) - 1)),
        {"class_weights": "balanced"},
    ),
}


@pytest.mark.parametrize(("make", "labels", "loss", "options"), CASES.values(), ids=CASES)
def test_each_loss_follows_pytorch(make, labels, loss, options):
    net = make()
    assert_follows_pytorch(net, exported(net, X), X, labels, loss, task=options)


def test_binary_cross_entropy_with_a_fixed_batch_follows_pytorch():
    assert_follows_pytorch(cnn(), exported(cnn(), X[:4], batch=False), X, HOT, bce)


@pytest.mark.parametrize("after", [(), (nn.Sigmoid(),), (nn.Softmax(1),)], ids=str)
def test_cells_that_list_classes_are_learned_and_scored_by_name(after):
    cells = [", ".join(NAMES[row > 0]) for row in HOT]
    tuned = gt.finetune(exported(cnn(10, *after), X), (X, cells), train="block2", epochs=8)
    found = gt.evaluate(tuned, (X, cells))
    assert (tuned.classes, found.task) == (tuple(NAMES), "multi-label")
    assert found.mean_average_precision > 0.9


def test_class_numbers_in_a_cell_are_a_list_if_the_loss_says_so():
    cells = ["0,2", "1", "2", "0,1"] * 12
    seen = []
    options = {"train": "fc", "epochs": 1, "loss": BINARY, "callbacks": seen.append}
    gt.finetune(exported(cnn(), X), (X, cells), **options)
    expected = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 1], [1, 1, 0]])
    np.testing.assert_array_equal(seen[0].labels, expected[np.array(seen[0].ids) % 4])


def test_a_rate_for_each_pattern_follows_pytorch(model):
    batches, net, rates = [], cnn(), {"block2": 0.003, "fc": 0.05}
    tuned = gt.finetune(model, (X, Y), lr=rates, epochs=3, validation=0, callbacks=batches.append)
    groups = [{"params": net.get_submodule(n).parameters(), "lr": lr} for n, lr in rates.items()]
    optimiser = torch.optim.AdamW(groups)
    for batch in batches:
        optimiser.zero_grad()
        functional.cross_entropy(
            net(torch.tensor(X[batch.ids])), torch.tensor(Y[batch.ids])
        ).backward()
        optimiser.step()
    found = tuned.tap("y")(X).outputs["y"]
    np.testing.assert_allclose(found, net(torch.tensor(X)).detach(), atol=2e-4)


def test_a_validation_set_of_ones_own_may_have_only_some_classes(model, tmp_path):
    batches, some = [], Y > 0
    own = gt.dataset(X[some] + 0.1, labels=NAMES[Y[some]])
    options = {"train": "block2", "epochs": 2, "out": "t.onnx", "callbacks": batches.append}
    record = gt.finetune(model, (X, NAMES[Y]), validation=own, **options).training
    assert sum(len(b.ids) for b in batches if (b.phase, b.epoch) == ("train", 0)) == 48
    logits = torch.tensor(run_plain(tmp_path / "t.onnx", {"x": X[some] + 0.1})["y"])
    expected = functional.cross_entropy(logits, torch.tensor(Y[some])).item()
    assert record.best.validation_loss == pytest.approx(expected, abs=1e-5)
    with pytest.raises(gt.InputError, match="training data has no class 'owl'"):
        gt.finetune(model, (X, NAMES[Y]), validation=(X[:2], ["cat", "owl"]))


@pytest.mark.parametrize("validation", [0, 0.25])
def test_weights_that_are_worse_than_the_start_are_never_saved(model, validation, tmp_path):
    good = gt.finetune(model, (X, Y), train="*", lr=0.03, out="good.onnx")
    options = {"train": "*", "lr": 3.0, "epochs": 2, "validation": validation, "out": "bad.onnx"}
    record = gt.finetune(good, (X, Y), **options).training
    assert record.best.epoch == -1 and "no epoch did better" in record.notes[-1]
    assert not changed(tmp_path / "good.onnx", tmp_path / "bad.onnx")


def test_flips_and_crops_change_only_training_images_and_move_their_masks():
    net, batches = named(block1=cnn().block1, block2=nn.Conv2d(6, 2, 1)), []
    model, data = exported(net, X), (X, (X[:, 0] > 0).astype(int))
    options = {"train": "block2", "epochs": 2, "lr": 1e-12, "callbacks": batches.append}
    gt.finetune(model, data, augment=["flip", "crop"], **options)
    mirrored = np.pad(X, ((0, 0), (0, 0), (1, 1), (1, 1)), "reflect")
    views = [mirrored[..., i : i + 6, j : j + 6] for i in range(3) for j in range(3)]
    views, used = views + [view[..., ::-1] for view in views], {"train": set(), "validation": set()}
    for batch in batches:
        x, known = batch.inputs["x"], batch.labels >= 0
        np.testing.assert_array_equal(batch.labels[known], (x[:, 0] > 0)[known])
        np.testing.assert_allclose(batch.predictions, run_plain(model, {"x": x})["y"], atol=1e-5)
        for row, image in zip(batch.ids, x, strict=True):
            used[batch.phase].add([(view[row] == image).all() for view in views].index(True))
    assert used["validation"] == {4} and len(used["train"]) > 12


class Noisy(torch.utils.data.Dataset):
    """Each sample has its number in its first pixel, and new noise in its second."""

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        x = torch.tensor(X[row])
        x[0, 0, :2] = torch.tensor([row / 64, torch.rand(())])
        return x, Y[row]


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def seen_in(data, model):
    """The samples' numbers and noise, by phase and epoch, and the notes."""
    seen = {}

    def note(batch):
        marks = batch.inputs["x"][:, 0, 0, :2] * [64, 1]
        seen.setdefault((batch.phase, batch.epoch), {}).update(marks.tolist())

    return seen, gt.finetune(model, data, train="fc", epochs=2, callbacks=note).training.notes


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: DataLoader(Noisy(), 8, shuffle=True), 48),
        (lambda: DataLoader(Noisy(), 8, sampler=SubsetRandomSampler(range(30))), 30),
        (lambda: Wrapped(DataLoader(Noisy(), 8)), 48),
    ],
    ids=["shuffled", "sampler", "in order"],
)
def test_a_dataloader_is_read_anew_and_never_gives_a_held_out_sample(model, make, count):
    seen, _ = seen_in(make(), model)
    first, second, held_out = seen["train", 0], seen["train", 1], seen["validation", 1]
    assert first.keys() == second.keys() == set(range(count)) - held_out.keys()
    assert all(first[row] != second[row] for row in first)


def test_samples_that_cannot_be_told_again_are_not_read_anew(model):
    seen, notes = seen_in(Wrapped(DataLoader(Noisy(), 8, shuffle=True)), model)
    assert seen["train", 0] == seen["train", 1]
    assert any("cannot be told in a later pass" in note for note in notes)


MISTAKES = {
    "no augmentation 'blur'": {"augment": "flip,blur"},
    "has no class 'owl'": {"class_weights": {"owl": 2}},
    "a list of 3": {"class_weights": [1, 2]},
    "has a rate, and is not trained": {"lr": {"block1": 0.1}},
    "needs labels from 0 to 1": {"data": (X, Y + 0.5), "loss": BINARY},
    "validation set has no labels": {"validation": X},
}


@pytest.mark.parametrize(("words", "options"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named(model, words, options):
    with pytest.raises(gt.InputError, match=words):
        gt.finetune(model, **{"data": (X, Y), "train": "fc"} | options)
