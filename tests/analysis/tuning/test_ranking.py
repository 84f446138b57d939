"""`gt.rank`, on networks that are built to have one right answer."""

import itertools
import time
from collections.abc import Sequence

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import graphtap as gt
from graphtap.analysis.tuning import transfer, trials
from graphtap.runs import metrics
from harness.mxnet_files import WEIGHTS, checkpoint, classifier
from harness.onnx_models import CNN, randn
from tests.analysis.tuning.networks import cnn, exported, named, pictures, transformer

X, Y = pictures()
DATA = gt.dataset(X, labels=Y)


def dense(weight, *after):
    layer = nn.Linear(*np.shape(weight)[::-1])
    layer.weight.data, layer.bias.data = torch.tensor(weight).float(), 1e-3 * layer.bias.data
    return nn.Sequential(layer, *after or [nn.ReLU()])


@pytest.fixture(scope="module")
def model():
    return exported(cnn(), X)


@pytest.fixture(scope="module")
def folding():
    """Of the inputs a and b, `early` has ±a and ±b, `best` and `same` |a| and |b|, `late` |b|."""
    torch.manual_seed(0)
    net = named(
        early=dense([[1, 0], [0, 1], [-1, 0], [0, -1]], nn.Identity()),
        best=nn.Sequential(nn.ReLU(), *dense([[3, 0, 3, 0], [0, 1, 0, 1]])),
        same=dense([[2, 0], [0, 1]]),
        late=dense([[0, 1], [0, 2], [0, 3]]),
    )
    return exported(net, randn(2, 2))


@pytest.mark.parametrize("by", [None, "logme", "hscore", "probe"])
@pytest.mark.parametrize("metric", ["accuracy", "R²"])
def test_the_layers_that_hold_the_answer_come_first(folding, by, metric):
    x = randn(200, 2)
    labels = np.abs(x[:, 0]) + 0.1 * randn(200, seed=1)
    data = gt.dataset(x, labels=labels if metric == "R²" else labels > 0.7)
    ranking = gt.rank(folding, data, by=by, candidates=["early", "best", "same", "late"])
    assert isinstance(ranking, Sequence)
    assert {item.layer for item in ranking[:2]} == {"best", "same"}
    assert [item.score for item in ranking] == sorted((i.score for i in ranking), reverse=True)
    assert [item.tied for item in ranking] == [True, True, False, False]
    assert (ranking.cheapest.layer, ranking.metric) == ("best", metric)
    assert ranking[0].expected > 0.85


def test_scores_widths_and_shares_are_those_of_the_pooled_layers(model):
    net, ranking = cnn(), {item.layer: item for item in gt.rank(model, DATA)}
    # Multiplications in each convolution, and in the linear layer.
    work = np.cumsum([6 * 36 * 18, 6 * 4 * 54, 18])
    x = torch.tensor(X)
    layers = {"block1": net[:1](x).mean((2, 3)), "block2": net[:2](x).mean((2, 3)), "fc": net(x)}
    assert ranking.keys() == layers.keys()
    for (name, features), done in zip(layers.items(), work, strict=True):
        expected = transfer.zlogme(features.detach().numpy(), np.eye(3)[Y])
        assert ranking[name].score == pytest.approx(expected, abs=1e-3)
        assert ranking[name].width == features.shape[1]
        assert ranking[name].compute == pytest.approx(done / work[-1], abs=0.02)


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch of images that any session is given."""
    sizes, run = [], onnxruntime.InferenceSession.run

    def counted(session, names, feeds, *rest):
        sizes.extend(len(a) for a in feeds.values() if np.shape(a)[1:] == X.shape[1:])
        return run(session, names, feeds, *rest)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", counted)
    return sizes


def test_one_pass_pools_every_candidate(model, batches):
    gt.rank(model, DATA)
    assert batches == [32, 16]


def forward(ranking):
    return [item.layer for item in sorted(ranking, key=lambda item: item.position)]


def test_no_default_candidate_lies_inside_a_residual_block():
    x, y = pictures(12, shape=(3, 32, 32))
    assert forward(gt.rank(CNN, gt.dataset(x, labels=y))) == ["stem", "block", "fc"]
    x, y = pictures(12, shape=(5, 8))
    found = forward(gt.rank(exported(transformer(), x), gt.dataset(x, labels=y)))
    assert found == ["encoder.layers.0", "encoder.layers.1", "flat", "fc"]


@pytest.mark.parametrize("options", [{}, {"purpose": "finetune", "by": "rgn"}], ids=str)
@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ("block*", ["block1", "block2"]),
        (["fc", "block1"], ["block1", "fc"]),
        ("*.conv", ["block1.conv", "block2.conv"]),
    ],
)
def test_candidates_are_paths_or_patterns(model, options, candidates, expected):
    assert forward(gt.rank(model, DATA, candidates=candidates, **options)) == expected


@pytest.mark.parametrize("by", ["rgn", "snr", "fisher"])
def test_one_pass_scores_are_those_of_pytorchs_gradients(model, by):
    net = cnn().double()
    losses = functional.cross_entropy(
        net(torch.tensor(X).double()), torch.tensor(Y), reduction="none"
    )
    ranking = gt.rank(model, DATA, purpose="finetune", by=by)
    assert forward(ranking) == ["block1", "block2", "fc"]
    for item in ranking:
        own, flat = list(net.get_submodule(item.layer).parameters()), nn.utils.parameters_to_vector
        grads = torch.stack([flat(torch.autograd.grad(z, own, retain_graph=True)) for z in losses])
        expected = {
            "rgn": grads.mean(0).norm() / flat(own).norm(),
            "snr": (grads.mean(0) ** 2 / grads.var(0, correction=0)).mean(),
            "fisher": (grads**2).mean(0).sum(),
        }
        assert item.score == pytest.approx(expected[by].item(), rel=1e-3)
        assert item.parameters == grads.shape[1]


@pytest.fixture(scope="module")
def narrow():
    """`first` keeps one of six inputs. The rest is right for three ranges of that one."""
    torch.manual_seed(0)
    net = named(
        first=dense(np.eye(1, 6), nn.Tanh()),
        second=dense([[1], [-1]], nn.Tanh()),
        last=dense([[-3, 3], [0, 0], [3, -3]], nn.Identity()),
    )
    net.last[0].bias.data[1] = 2.3
    return exported(net, randn(2, 6))


def ranges(values):
    return np.digitize(values, [-0.43, 0.43])


def test_trials_find_the_block_that_alone_can_mend_a_shift(narrow):
    x = randn(240, 6)
    moved = gt.rank(narrow, gt.dataset(x, labels=ranges(x[:, 4])), purpose="finetune")
    assert moved[0].layer == "first"
    others = [item for item in moved if not item.layer.startswith("first")]
    assert moved.decided and not any(item.tied for item in others)
    assert str(moved).startswith("Fine-tune first: expect")
    assert moved[0].expected > 0.85 > 0.55 > others[0].expected
    assert moved[-1].steps < moved[0].steps
    # The standard error of a share of 80 held-out samples.
    share = others[0].expected
    assert others[0].error == pytest.approx(np.sqrt(share * (1 - share) / 80), rel=0.05)
    renamed = gt.dataset(x, labels=(ranges(x[:, 0]) + 1) % 3)
    assert gt.rank(narrow, renamed, purpose="finetune")[0].layer == "last"


def test_trials_rank_for_regression_and_auto_trains_their_choice(narrow):
    x = randn(240, 6)
    data = gt.dataset(x, labels=np.tanh(x[:, 4]))
    ranking = gt.rank(narrow, data, purpose="finetune")
    assert (ranking[0].layer, ranking.metric) == ("first", "R²")
    record = gt.finetune(narrow, data, train="auto").training
    assert {path.split(".")[0] for path in record.trained} >= {"first", "last"}
    assert record.best.validation_score > 0.9


def test_blocks_tie_when_nothing_needs_mending(narrow):
    x = randn(90, 6)
    x = x[np.abs(np.abs(x[:, 0]) - 0.43) > 0.2]
    ranking = gt.rank(narrow, gt.dataset(x, labels=ranges(x[:, 0])), purpose="finetune")
    assert all(item.tied and item.expected == 1 and item.error > 0.02 for item in ranking)
    assert not ranking.decided and str(ranking).startswith("Undecided")


def test_a_block_that_was_not_tried_has_no_score(model):
    ranking = gt.rank(model, DATA, purpose="finetune", budget=1e-9)
    assert all((item.score, item.expected, item.steps) == (None, None, 0) for item in ranking)
    assert not ranking.decided
    assert str(ranking).startswith("Undecided: the time budget ran out before any block")


def test_several_blocks_are_proposed_where_no_one_can_do_it(narrow):
    x = randn(300, 6)
    data = gt.dataset(x, labels=(ranges(x[:, 4]) + 1) % 3)
    best = gt.rank(narrow, data, purpose="finetune")[0]
    assert best.layer == "first..last"
    tuned = gt.finetune(narrow, data, train=best.layer, lr=best.lr)
    assert gt.evaluate(tuned, data).accuracy > 0.75


def test_the_best_of_many_tries_at_noise_is_expected_to_reach_chance():
    random = np.random.default_rng(0)
    hits = random.random((50, 30, 80)) < 0.5
    assert hits.mean(2).max(1).mean() > 0.6
    expected = [metrics.mean_of_chosen(own, own, 100, random) for own in hits.astype(float)]
    assert np.mean(expected) == pytest.approx(0.5, abs=0.02)


def test_a_notebook_shows_the_table(model):
    shown = gt.rank(model, DATA)._repr_html_()
    assert "<table>" in shown and ">block2</td>" in shown


def test_the_frozen_part_is_computed_once_for_each_sample(model, batches):
    gt.rank(model, DATA, purpose="finetune", candidates=["block2", "fc"])
    assert sum(batches) == len(X)


def test_trials_are_seeded_and_freeing_sessions_changes_nothing(model, monkeypatch):
    first = gt.rank(model, DATA, purpose="finetune", seed=3)
    monkeypatch.setattr(trials, "_MOST_SESSION_BYTES", 0)
    assert list(gt.rank(model, DATA, purpose="finetune", seed=3)) == list(first)


@pytest.mark.parametrize(
    "options", [{}, {"purpose": "finetune"}, {"purpose": "finetune", "by": "snr"}], ids=str
)
def test_a_budget_ends_the_work_and_every_candidate_is_still_listed(model, options, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    data = gt.dataset(np.tile(X, (2, 1, 1, 1)), labels=np.tile(Y, 2), batch_size=2)
    ranking = gt.rank(model, data, budget=30, **options)
    assert next(clock) < 40
    assert forward(ranking) == ["block1", "block2", "fc"]
    assert any("budget ran out" in note for note in ranking.notes)


@pytest.mark.parametrize("purpose", ["features", "finetune"])
def test_an_mxnet_model_is_ranked_by_its_own_names(purpose, tmp_path):
    x, y = pictures(60, 4, (2, 5, 5))
    source = checkpoint(tmp_path, classifier(), WEIGHTS)
    ranking = gt.rank(source, gt.dataset(x, labels=y), purpose=purpose)
    expected = ["relu", "fc"] if purpose == "features" else ["conv..bn", "fc", "conv..fc"]
    assert forward(ranking) == expected
    assert ranking[0].expected > 0.7


MISTAKES = {
    "purpose is one of": {"purpose": "pruning"},
    "scored by zlogme, logme": {"by": "rgn"},
    "budget is a number above 0": {"budget": -1},
    "has no labels": {"data": X},
    "two classes or more": {"data": gt.dataset(X, labels=0 * Y)},
    "too few": {"data": gt.dataset(X[:2], labels=Y[:2])},
    "(?s)'block7'.*block1": {"candidates": "block7"},
    "no weights to train": {"purpose": "finetune", "candidates": "pool"},
    "NaN or infinite for the sample 0": {"data": gt.dataset(X * np.nan, labels=Y)},
    "before any training": {"data": gt.dataset(X * np.nan, labels=Y), "purpose": "finetune"},
    "for pixels or tokens": {"data": gt.dataset(X, labels=(X[:, 0] > 0).astype(int))},
}


@pytest.mark.parametrize(("words", "options"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named(model, words, options):
    with pytest.raises(gt.GraphtapError, match=words):
        gt.rank(model, **{"data": DATA} | options)
