"""MLX models, which can only be recorded, and a port to MLX from Keras."""

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn, relative_error

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")

X = randn(2, 8, 8, 3)


class Port(nn.Module):
    def __init__(self, eps=1e-3, padding=0):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.norm = nn.BatchNorm(4, eps)
        self.act = nn.ReLU()
        self.down = nn.Conv2d(4, 6, 3, stride=2, padding=padding)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 5))

    def __call__(self, x):
        x = self.act(self.norm(self.stem(x)))
        if self.down.padding == (0, 0):
            # At stride 2, Keras's "same" pads only the bottom and the right.
            x = mx.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])
        return self.head(self.act(self.down(x)).mean((1, 2)))


def test_every_call_is_recorded_for_inference_and_nothing_is_left_behind():
    net, call = Port(), nn.Conv2d.__call__
    net.down.eval()
    result = gt.record(net, X)
    with pytest.raises(gt.ModelError, match="Port failed in MLX"):
        gt.record(net, X[..., :2])
    assert nn.Conv2d.__call__ is call and net.norm.training and not net.down.training
    assert not np.array(net.norm.running_mean).any()
    assert list(result.values)[:5] == ["x", "stem", "norm", "act/0", "/down/input"]
    net.eval()
    assert relative_error(result.outputs["output"], net(mx.array(X))) < 1e-6
    assert relative_error(result.values["norm"], net.norm(net.stem(mx.array(X)))) < 1e-6
    assert np.array_equal(
        result.parameters["head.layers.1.bias"].get_value(), net.head.layers[1].bias
    )
    with pytest.raises(gt.ModelError, match=r"no ONNX exporter.*gt\.record"):
        gt.load(net, X)
    with pytest.raises(gt.ModelError, match=r"no ONNX exporter.*gt\.record"):
        gt.diff(result, net, X)


def test_a_later_write_does_not_change_what_was_recorded():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Tanh(), nn.Identity()

        def __call__(self, x):
            x = self.first(x)
            x += 1
            return self.second(x)

    result = gt.record(Net(), X)
    assert relative_error(result.values["first"], np.tanh(X)) < 1e-6
    assert relative_error(result.forward_input["second"].get_value(), np.tanh(X) + 1) < 1e-6


def test_a_recording_sees_through_compile_and_leaves_it_on():
    runs = []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Tanh()
            self.step = mx.compile(lambda x: runs.append(None) or self.first(x))

        def __call__(self, x):
            return self.step(x)

    net = Net()
    assert relative_error(gt.record(net, X).values["first"], np.tanh(X)) < 1e-6
    net(net(mx.array(X)))
    assert len(runs) == 2


def test_a_port_may_pad_the_input_of_a_layer_that_keeps_its_name():
    class Net(nn.Module):
        def __init__(self, padding, eps=1e-5):
            super().__init__()
            mx.random.seed(0)
            self.stem, self.conv = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=padding)
            self.norm = nn.BatchNorm(4, eps)

        def __call__(self, x):
            edge = 1 - self.conv.padding[0]
            x = mx.pad(nn.relu(self.stem(x)), [(0, 0), (edge, edge), (edge, edge), (0, 0)])
            return self.norm(self.conv(x))

    reference = gt.record(Net(1), X)
    assert gt.diff(reference, gt.record(Net(0), X)).match
    assert [c.layer for c in gt.diff(reference, gt.record(Net(0, 1e-3), X)).culprits] == ["norm"]


@pytest.fixture(scope="module")
def original():
    keras = pytest.importorskip("keras")
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(4, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Conv2D(6, 3, strides=2, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(5),
        ]
    )
    weights = [randn(*w.shape, seed=i) / 2 for i, w in enumerate(model.weights)]
    weights[5] = np.abs(weights[5])
    model.set_weights(weights)
    return model


@pytest.mark.parametrize(
    ("mistake", "layer"), [({"eps": 1e-5}, "norm"), ({"padding": 1}, "down"), ({}, None)]
)
def test_diff_names_the_mlx_layer_of_a_mistake_in_a_port(original, mistake, layer, tmp_path):
    paths = "stem.weight stem.bias norm.weight norm.bias norm.running_mean norm.running_var"
    paths += " down.weight down.bias head.layers.1.weight head.layers.1.bias"
    weights = [mx.array(np.moveaxis(w, -1, 0)) for w in original.get_weights()]
    port = Port(**mistake).load_weights(list(zip(paths.split(), weights, strict=True)))
    gt.record(original, X).save(tmp_path / "keras.npz")
    for reference in (gt.record(original, X), tmp_path / "keras.npz"):
        found = gt.diff(reference, gt.record(port, X))
        assert [culprit.layer for culprit in found.culprits] == ([layer] if layer else [])
