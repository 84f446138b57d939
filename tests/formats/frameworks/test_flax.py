"""One CNN in NNX and in Linen, against what Flax itself captures."""

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn, relative_error

jax = pytest.importorskip("jax")
linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
pytest.importorskip("jax2onnx")

both_ways = pytest.mark.parametrize("way", ["load", "record"])
X = randn(3, 8, 8, 1)


class Cnn(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Sequential(nnx.Linear(256, 4, rngs=rngs), nnx.relu)
        self.again = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        x = nnx.avg_pool(nnx.relu(self.drop(self.norm(self.conv(x)))), (2, 2), (2, 2))
        return self.again(self.again(self.head(x.reshape(x.shape[0], -1))))


@pytest.fixture(scope="module")
def cnn():
    net = Cnn()
    net(X)
    return net, gt.load(net, X[:1])


def test_the_tree_shows_dropout_and_the_total_counts_statistics(cnn):
    _, model = cnn
    assert "conv: Conv(" in str(model) and "drop: Dropout(" in str(model)
    assert gt.summary(model).parameter_count == (9 * 16 + 16) + 4 * 16 + (256 * 4 + 4) + (4 * 4 + 4)


@both_ways
def test_nnx_layers_have_their_paths_and_the_module_stays_in_training(way, cnn):
    net, model = cnn
    mean, call = np.array(net.norm.mean[...]), nnx.Conv.__call__
    result = model.tap()(X) if way == "load" else gt.record(net, X)
    assert not net.drop.deterministic and not net.norm.use_running_average
    assert np.array_equal(net.norm.mean[...], mean) and nnx.Conv.__call__ is call
    paths = ["again", "conv", "drop", "head", "head.layers.0", "model", "norm"]
    assert result.forward_output.keys() == paths
    normalised = net.norm(net.conv(X), use_running_average=True)
    assert relative_error(result.values["drop"], normalised) < 1e-5
    once = net.again(result.forward_output["head"].get_value())
    assert (
        relative_error(result.forward_output["again"].get_value(), [once, net.again(once)]) < 1e-5
    )
    assert np.array_equal(result.parameters["norm.mean"].get_value(), mean)


def test_weight_gradients_equal_jaxs(cnn):
    net, model = cnn
    grads = model.tap([], grad="output[:, 1]", grad_parameters="*.kernel")(X).grads
    copy = nnx.clone(net)
    copy.eval()
    wanted = nnx.grad(lambda m: m(X)[:, 1].sum())(copy)
    for path in ("conv", "again"):
        assert relative_error(grads[f"{path}.kernel"], wanted[path]["kernel"][...]) < 1e-4


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Conv(4, (3, 3))(x))
        return linen.Dropout(0.5, deterministic=not train)(linen.relu(x))


class LinenCnn(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        return {"logits": linen.Dense(5, name="head")(Block()(x, train).mean((1, 2)))}


@both_ways
def test_linen_layers_equal_captured_intermediates(way):
    net = LinenCnn()
    variables = net.init(jax.random.key(0), X, train=False)
    if way == "load":
        result = gt.load(net, X[:1], weights=variables).tap()(X)
    else:
        result = gt.record(net.bind(variables), X)
    outputs, state = net.apply(variables, X, train=False, capture_intermediates=True)
    captured = state["intermediates"]["Block_0"]
    assert relative_error(result.outputs["logits"], outputs["logits"]) < 1e-5
    for name in ("Conv_0", "BatchNorm_0", "Dropout_0"):
        found = result.forward_output[f"Block_0.{name}"].get_value()
        assert relative_error(found, captured[name]["__call__"][0]) < 1e-5
    assert len(result.parameters) == len(jax.tree.leaves(variables))
    kernel = variables["params"]["Block_0"]["Conv_0"]["kernel"]
    assert np.array_equal(result.parameters["Block_0.Conv_0.kernel"].get_value(), kernel)
    with pytest.raises(gt.InputError, match="weights=variables"):
        gt.load(net, X)


def test_a_recording_sees_through_jit_and_tells_of_what_vmap_hides():
    class Net(nnx.Module):
        def __init__(self):
            self.compiled = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.mapped = nnx.Linear(4, 4, rngs=nnx.Rngs(1))

        def __call__(self, x):
            return jax.vmap(lambda row: self.mapped(row))(jax.jit(lambda x: self.compiled(x))(x))

    net, x = Net(), randn(3, 4)
    result = gt.record(net, x)
    assert relative_error(result.values["compiled"], net.compiled(x)) < 1e-5
    assert result.notes[0].endswith("not listed: mapped.")


@both_ways
def test_layers_are_seen_through_nnx_jit(way):
    class Net(nnx.Module):
        def __init__(self):
            self.first = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

        @nnx.jit
        def __call__(self, x):
            return self.first(nnx.relu(self.first(x)))

    net, x = Net(), randn(3, 4)
    wanted = [net.first(x), net(x)]
    result = gt.load(net, x).tap()(x) if way == "load" else gt.record(net, x)
    assert relative_error(result.forward_output["first"].get_value(), wanted) < 1e-5
    assert vars(net).keys() == vars(Net()).keys()


def test_gradients_are_jaxs_at_zero_and_where_they_are_stopped():
    class Net(nnx.Module):
        def __call__(self, x):
            h = nnx.relu(x) + nnx.relu6(x) + x * jax.lax.stop_gradient(x + 1)
            return nnx.softmax(h + nnx.log_softmax(x, 0))

    x = np.array([[0, 1, -2], [7, 0, 0.5]], np.float32)
    model = gt.load(Net(), x)
    result = model.tap("x", grad="output[:, 1]")(x)
    assert relative_error(result.grads["x"], jax.grad(lambda x: Net()(x)[:, 1].sum())(x)) < 1e-5
    assert model.tensors["output"].op == "Softmax"
    assert result.notes == [
        "The gradient stops at Identity node '/Identity': no change passes back there."
    ]


def test_a_recurrent_module_that_holds_random_keys_loads():
    net, x = nnx.RNN(nnx.GRUCell(4, 3, rngs=nnx.Rngs(0))), randn(2, 3, 4)
    result = gt.load(net, x).tap()(x)
    assert relative_error(result.outputs["output"], net(x)) < 1e-5
    assert "not listed: cell" in result.notes[0]
