"""A training mode is never turned off in silence, and `training=True` leaves it on."""

import copy

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn

torch = pytest.importorskip("torch")
nn = torch.nn

X = randn(6, 4)


class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return x + 1


class Attention(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.inner = nn.TransformerEncoderLayer(4, 2, 8, rate)

    def forward(self, x):
        return self.inner(x)


LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "no dropout": lambda: nn.Dropout(0.0),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm without statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "layer norm": lambda: nn.LayerNorm(4),
    "random slope": nn.RReLU,
    "a function": Functional,
    "never called": Unused,
    "attention": lambda: Attention(0.5),
    "attention without dropout": lambda: Attention(0.0),
    "recurrent": lambda: nn.GRU(4, 4, 2, dropout=0.5),
    "recurrent without dropout": lambda: nn.GRU(4, 4, 2),
    "script": lambda: torch.jit.script(nn.Sequential(nn.Dropout(0.5))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("layer", LAYERS)
def test_there_is_a_note_exactly_if_the_mode_changes_the_output(layer):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), LAYERS[layer]())
    result = gt.record(net, X)
    whole = net(torch.tensor(X))
    whole = (whole[0] if isinstance(whole, tuple) else whole).detach()
    changed = not np.allclose(next(iter(result.outputs.values())), whole, atol=1e-5)
    assert any("training mode" in note for note in result.notes) == changed
    assert not any("training mode" in note for note in gt.record(net.eval(), X).notes)


def test_training_records_each_layer_in_its_own_mode_and_changes_no_statistics():
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.BatchNorm1d(4).eval())
    twin, before = copy.deepcopy(net), copy.deepcopy(net.state_dict())
    torch.manual_seed(1)
    result = gt.record(net, X, training=True, grad=lambda y: y**2, grad_parameters="0.weight")
    torch.manual_seed(1)
    y = twin(torch.tensor(X))
    (y**2).sum().backward()
    np.testing.assert_array_equal(result.outputs["output"], y.detach())
    np.testing.assert_allclose(result.grads["0.weight"], twin[0].weight.grad, rtol=1e-5)
    assert all(torch.equal(before[name], now) for name, now in net.state_dict().items())
    assert "ran in training mode at 0, 1," in result.notes[0]


def test_the_verdict_has_the_note_of_a_loaded_model_and_of_a_saved_recording(tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    gt.record(net, X).save(tmp_path / "a.npz")
    model = gt.load(net, X)
    assert "turned off at 1," in model.source.notes[0]
    reference = gt.record(net.eval(), X)
    assert "training" not in gt.diff(reference, reference).verdict
    assert "In A: Sequential is in training mode" in gt.diff(tmp_path / "a.npz", reference).verdict
    printed = str(gt.diff(reference, model))
    assert "In B: Sequential is in training mode" in printed.splitlines()[0]
    assert printed.count("is in training mode") == 1


def test_an_mlx_port_that_forgot_eval():
    mlx = pytest.importorskip("mlx.nn")
    port = mlx.Sequential(mlx.BatchNorm(4), mlx.Dropout(0.5), mlx.Dropout(0.0))
    reference = gt.record(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)).eval(), X)
    assert "turned off at layers.0, layers.1," in gt.diff(reference, gt.record(port, X)).verdict
    as_it_is = gt.record(port, X, training=True)
    assert not gt.diff(reference, as_it_is).match
    np.testing.assert_allclose(as_it_is.values["layers.0"], (X - X.mean(0)) / X.std(0), atol=1e-3)
    assert port.training and not np.array(port.layers[0].running_mean).any()
    assert gt.record(port.eval(), X).notes == []


def test_flax():
    nnx, linen = pytest.importorskip("flax.nnx"), pytest.importorskip("flax.linen")
    normalised = (X - X.mean(0)) / X.std(0)
    live = nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    assert "turned off at layers.0," in gt.record(live, X).notes[0]
    found = gt.record(live, X, training=True).outputs["output"]
    np.testing.assert_allclose(found, normalised, atol=1e-3)
    live.eval()
    assert gt.record(live, X).notes == [] and not live.layers[0].mean[...].any()

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=True):
            return linen.Dropout(0.5, deterministic=not train)(linen.BatchNorm(not train)(x))

    weights = Net().init(nnx.Rngs(0)(), X, train=False)
    assert "called with `train=False`" in gt.record(Net(), X, weights=weights).notes[0]
    assert gt.record(Net(), X, weights=weights, train=False).notes == []
    result = gt.record(Net(), X, weights=weights, training=True)
    np.testing.assert_allclose(result.values["BatchNorm_0"], normalised, atol=1e-3)
    assert (result.outputs["output"] == 0).any()


def test_keras_trains_only_when_told():
    keras = pytest.importorskip("keras")
    net = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(epsilon=1e-5)])
    assert gt.record(net, X).notes == []
    result = gt.record(net, X, training=True)
    (found,) = result.outputs.values()
    np.testing.assert_allclose(found, (X - X.mean(0)) / X.std(0), atol=1e-3)
    assert "ran in training mode" in result.notes[0] and not net.get_weights()[2].any()
