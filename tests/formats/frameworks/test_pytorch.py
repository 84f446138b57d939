"""PyTorch modules, through `load` and `record`, against PyTorch's own hooks."""

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn, relative_error

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.formats.frameworks.hooks import (  # noqa: E402
    VIEWS,
    assert_parameters_equal,
    assert_views_equal,
    hooked,
)
from tests.formats.frameworks.networks import Calling, ResNet  # noqa: E402

both_ways = pytest.mark.parametrize("way", ["load", "record"])


def through(way, net, *inputs, labels=None, **options):
    if way == "record":
        return gt.record(net, *inputs, labels=labels, **options)
    given = inputs if len(inputs) > 1 else inputs[0]
    return gt.load(net, given).tap(**options)(given, labels=labels)


X, LABELS = randn(3, 3, 12, 12), np.array([4, 0, 2])


def cross_entropy(logits):
    return nn.functional.cross_entropy(logits, torch.tensor(LABELS), reduction="sum")


def state_of(net):
    # PyTorch has no public list of a module's hooks.
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks))  # noqa: SLF001
        for m in net.modules()
    ]
    weights = [(p.requires_grad, p.grad) for p in net.parameters()]
    return (
        modules,
        weights,
        {k: (id(v), v.tolist()) for k, v in net.state_dict(keep_vars=True).items()},
    )


@pytest.fixture(scope="module")
def resnet():
    """Half in training mode and partly frozen, with its export and its state before that."""
    net = ResNet()
    net.layer1[0].eval().requires_grad_(False)
    before = state_of(net)
    return net, gt.load(net, X[:1]), before


@both_ways
def test_a_resnets_five_views_equal_pytorchs_key_for_key(way, resnet):
    net, model, before = resnet
    options = {"grad": gt.CrossEntropy(), "grad_parameters": "*"}
    if way == "load":
        result = model.tap(**options)(X, labels=LABELS)
    else:
        result = gt.record(net, X, labels=LABELS, **options)
    assert state_of(net) == before
    expected, grads = hooked(ResNet(), X, objective=cross_entropy)
    assert_views_equal(result, expected)
    assert_parameters_equal(result.parameters, net)
    assert all(relative_error(result.grads[path], g) < 1e-4 for path, g in grads.items())
    logits = torch.tensor(expected["forward_output"]["model"])
    assert result.loss.sum() == pytest.approx(cross_entropy(logits).item(), rel=1e-5)
    (note,) = result.notes
    assert "turned off at layer1.1.bn1, layer1.1.bn2, dropout," in note


def test_the_tree_shows_each_layer_unfused_and_the_batch_is_dynamic(resnet):
    _, model, _ = resnet
    assert model.inputs["x"].shape == ("batch", 3, 12, 12)
    assert list(model.outputs) == ["output"]
    assert [model.layers[p].type for p in ("model", "layer1.0.conv1", "layer1.0.bn1")] == [
        "ResNet",
        "Conv2d",
        "BatchNorm2d",
    ]
    assert model.tensors["dropout"].op == "Dropout"
    assert "Dropout(" in str(model) and "0.25" in str(model)
    assert list(model.tap("layer1.0.relu")(X).values) == ["layer1.0.relu/0", "layer1.0.relu/1"]
    assert gt.summary(model).parameter_count == sum(p.numel() for p in ResNet().parameters())


def test_a_recording_is_in_call_order_and_survives_a_file(resnet, tmp_path):
    net, model, _ = resnet
    result = gt.record(net, X.astype(np.float64), grad="output[:, 1]")
    assert list(result.values)[:5] == ["x", "conv1", "maxpool", "layer1.0.conv1", "layer1.0.bn1"]
    result.save(tmp_path / "run.npz")
    opened = gt.open(tmp_path / "run.npz")
    assert_views_equal(opened, hooked(ResNet(), X, objective=lambda y: y[:, 1].sum())[0])
    assert_parameters_equal(opened.parameters, net)
    assert not gt.diff(opened, gt.record(net, X)).culprits
    assert not gt.diff(opened, model, X).culprits


class Tangle(nn.Module):
    """Tied weights, one tensor passed twice, a layer fed itself, and several outputs."""

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

        def forward(self, a, b):
            h = self.inner(a * b.sin())
            return h.tanh(), h

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.pair = nn.Linear(4, 4), nn.Linear(4, 4), self.Pair()
        self.second.weight = self.first.weight
        self.output = nn.ModuleList([nn.Sigmoid()])
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, y):
        h = self.first(self.first(x)) * self.scale
        a, b = self.pair(h, h)
        return self.second(a + y) * self.output[0](b) * self.output[0](b), b


@both_ways
def test_shared_layers_and_tensors_give_what_hooks_give(way):
    x, y = randn(3, 4), randn(3, 4, seed=1)
    seeds = {"output_0": y, "output_1": x}
    result = through(way, Tangle(), x, y, grad=seeds, grad_parameters="*")
    expected, grads = hooked(
        Tangle(), x, y, objective=lambda o: (o[0] * torch.tensor(y) + o[1] * torch.tensor(x)).sum()
    )
    assert_views_equal(result, expected)
    assert_parameters_equal(result.parameters, Tangle())
    assert all(relative_error(result.grads[path], g) < 1e-4 for path, g in grads.items())


class InPlace(nn.Module):
    """Counts on its layers changing what it gives them."""

    class Collect(nn.Module):
        def forward(self, found):
            found["twice"] = found["once"] * 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.relu, self.collect = nn.ReLU(inplace=True), self.Collect()
        self.model, self.unread = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x, *, shift):
        h = self.model(x)
        self.relu(h)
        h += shift
        found = {"once": h}
        self.collect(found)
        self.unread(h)
        return {"logits": found["twice"], "note": "text"}


@both_ways
def test_layers_that_write_to_their_arguments_work_as_they_do_unwatched(way):
    net, x, shift = InPlace(), randn(3, 4), randn(3, 4, seed=1)
    result = through(way, net, {"shift": shift, "x": x}, grad="logits")
    h = net.model(torch.tensor(x)).detach().numpy()
    assert relative_error(result.outputs["logits"], 2 * (np.maximum(h, 0) + shift)) < 1e-6
    assert relative_error(result.forward_input["relu"].get_value(), h) < 1e-6
    assert relative_error(result.values["unread"], np.tanh(np.maximum(h, 0) + shift)) < 1e-6
    assert np.array_equal(result.backward_output["model.model"].get_value(), 2 * (h > 0))
    assert np.array_equal(result.backward_output["relu"].get_value(), np.full((3, 4), 2))
    assert np.array_equal(result.forward_input["model"].get_value()[1], shift)


def test_a_write_through_an_alias_is_refused_where_it_would_change_the_gradients():
    class Aliased(nn.Sequential):
        def forward(self, x):
            h = self[0](x)
            same = self[1](h)
            same += 1
            return h if self.reads_again else same

    net, x = Aliased(nn.Linear(4, 4), nn.Dropout()), randn(3, 4)
    net.reads_again = False
    assert gt.record(net, x, grad="output").grads["0"].min() == 1
    net.reads_again = True
    with pytest.raises(gt.GradientError, match="writes to the result of 1"):
        gt.record(net, x, grad="output")
    with pytest.raises(gt.ModelError, match="differs from the model's by up to 1"):
        gt.load(net, x)


@both_ways
def test_a_transformer_takes_keywords_and_any_length(way):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    net = transformers.BertModel(
        transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    )
    ids = np.arange(15).reshape(3, 5)
    given = {"input_ids": ids, "attention_mask": (ids % 5 < 4).astype(np.int64)}
    if way == "load":
        result = gt.load(net, {name: a[:1, 2:] for name, a in given.items()}).tap()(given)
    else:
        result = gt.record(net, **given)
    assert list(result.outputs) == ["last_hidden_state", "pooler_output"]
    expected, _ = hooked(net, **given)
    assert_views_equal(result, expected, ["forward_output"])
    assert_parameters_equal(result.parameters, net)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(-1), nn.LogSoftmax(1)], ids=str)
def test_a_recordings_cross_entropy_knows_logits_from_probabilities(last):
    net, x = nn.Sequential(nn.Linear(4, 5), last), randn(3, 4)
    result = gt.record(net, x, grad=gt.CrossEntropy(), labels=LABELS)
    p = torch.tensor(result.values["0"]).softmax(1).numpy()
    assert relative_error(result.grads["0"], p - np.eye(5)[LABELS]) < 1e-5
    assert relative_error(result.loss, -np.log(p[range(3), LABELS])) < 1e-5


@pytest.mark.parametrize(
    "function",
    [lambda _, x: x.reshape(2, 2, 2), lambda _, x: x * 2 if x.shape[0] < 8 else x],
    ids=["reshape", "branch"],
)
def test_a_batch_that_cannot_vary_is_fixed_and_said_to_be(function):
    net = Calling(function)
    model = gt.load(net, randn(2, 4))
    assert model.inputs["x"].shape == (2, 4)
    assert "batch size is fixed" in model.tap()(randn(2, 4)).notes[0]
    assert not net.calls


def test_the_batch_of_a_model_with_time_first_is_found():
    net = Calling(lambda m, x: m.attend(x, x, x)[0], attend=nn.MultiheadAttention(4, 2))
    assert gt.load(net, randn(5, 2, 4)).inputs["x"].shape == (5, "batch", 4)


def test_a_recurrent_layer_with_time_first_does_not_move_the_batch_of_images():
    layers = {"conv": nn.Conv1d(3, 4, 1), "attend": nn.MultiheadAttention(2, 1)}
    net = Calling(lambda m, x: m.attend(*[m.conv(x)] * 3)[0], **layers)
    assert gt.load(net, randn(2, 3, 2)).inputs["x"].shape == ("batch", 3, 2)


def test_gradients_stop_where_pytorchs_do_even_after_a_file(tmp_path):
    def function(m, ids):
        h = m.embed(ids)
        with torch.no_grad():
            gate = m.gate(h).sigmoid()
        return m.gate(h * h.detach() + h.data) * gate

    net = Calling(function, embed=nn.Embedding(4, 3, padding_idx=1), gate=nn.Linear(3, 3))
    ids = np.array([[0, 1, 2], [3, 1, 1]])
    gt.load(net, ids).save(tmp_path / "net.onnx")
    grads = gt.extract(tmp_path / "net.onnx", ids, [], grad="output", grad_parameters="*").grads
    net(torch.tensor(ids)).sum().backward()
    assert all(relative_error(grads[path], w.grad) < 1e-5 for path, w in net.named_parameters())


def test_a_recurrent_layer_takes_any_length():
    layers = {"embed": nn.Embedding(9, 2), "memory": nn.LSTM(2, 2, batch_first=True)}
    net = Calling(lambda m, ids: m.memory(m.embed(ids))[0], **layers)
    ids = np.arange(35).reshape(5, 7) % 9
    found = gt.load(net, ids[:1, :3]).tap([])(ids).outputs["output"]
    assert relative_error(found, net(torch.tensor(ids)).detach()) < 1e-5


def test_relu6_passes_no_gradient_at_zero():
    x = np.array([[-1, 0, 1, 7]], np.float32)
    grads = gt.load(nn.ReLU6(inplace=True), x).tap(grad="output")(x).grads
    assert grads["input"].tolist() == [[0, 0, 1, 0]]


def test_a_backward_rule_of_the_authors_is_recorded_and_an_export_says_it_is_lost():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, grad: -grad)

    net, x = Calling(lambda _, x: Reversed.apply(x)), randn(2, 4)
    assert np.all(gt.record(net, x, grad="output").grads["x"] == -1)
    result = gt.load(net, x).tap(grad="output")(x)
    assert np.all(result.grads["x"] == 2) and "backward rule of its own" in result.notes[0]


def test_a_model_that_will_not_export_is_pointed_to_record_which_runs_it_once():
    net = Calling(lambda m, x: m.up(x) if x.sum() > 0 else m.down(x), up=nn.Tanh(), down=nn.ReLU())
    with pytest.raises(gt.ModelError, match=r"(?s)cannot be exported.*gt\.record"):
        gt.load(net, np.ones((2, 4)))
    assert gt.record(net, np.ones((2, 4))).forward_output.keys() == ["model", "up"]
    assert len(net.calls) == 1


def test_a_random_model_loads_with_a_note():
    model = gt.load(Calling(lambda _, x: x + torch.randn_like(x)), randn(2, 4))
    assert "could not be checked" in model.tap()(randn(2, 4)).notes[0]


@pytest.mark.parametrize("grad", [None, "output"])
def test_a_failure_leaves_no_hook_and_no_change(grad):
    net = ResNet()
    net.fc.eval().requires_grad_(False)
    before = state_of(net)
    with pytest.raises(gt.ModelError, match=r"ResNet failed in PyTorch on x \[3, 2, 12, 12\]"):
        gt.record(net, X[:, :2], grad=grad)
    assert state_of(net) == before


def test_the_callers_arrays_and_later_training_do_not_touch_a_recording():
    net, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.tensor(randn(3, 4))
    result = gt.record(net, x)
    weight = net[1].weight.detach().numpy().copy()
    nn.init.zeros_(net[1].weight)
    assert x.min() < 0 and np.array_equal(result.forward_input["0"].get_value(), x)
    assert np.array_equal(result.parameters["1.weight"].get_value(), weight)
    assert all(not len(getattr(result, view)) for view in VIEWS[2:])


def test_bfloat16_is_recorded_as_it_is():
    net, x = nn.Sequential(nn.Linear(4, 2)).bfloat16(), randn(3, 4)
    result = gt.record(net, x, grad="output")
    assert result.values["0"].dtype.name == result.grads["input"].dtype.name == "bfloat16"
    wanted = net(torch.tensor(x).bfloat16()).float().detach()
    assert np.array_equal(result.outputs["output"].astype(np.float32), wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: gt.load(net), "needs an example"),
        (lambda net: gt.load(net, "text"), "holds no array"),
        (lambda net: gt.load(net, randn(2, 4), weights={}), "holds its weights"),
        (lambda net: gt.load(nn.LazyLinear(2), randn(2, 4)), "Call it once first"),
        (lambda net: gt.record("model.onnx"), "use `gt.extract`"),
        (lambda net: gt.record(net, randn(2, 4), labels=[0, 1]), "need an objective"),
        (lambda net: gt.record(net, randn(2, 4), grad="outptu"), "Nearest: output"),
        (lambda net: gt.record(net, randn(2, 4), grad=3), "grad is a tensor's name"),
        (lambda net: gt.record(net, randn(2, 4), grad=gt.CrossEntropy()), "needs labels"),
        (lambda net: gt.record(Calling(lambda *_: 3), randn(2, 4)), "no tensor in it"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(gt.GraphtapError, match=message):
        call(nn.Linear(4, 2))
