"""`gt.probe` against labml's `ModelProbe`, and against training without a probe."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest

import graphtap as gt

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.formats.frameworks.networks import ResNet  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:(Full|For) backward hook")
VIEWS = ("parameters", "forward_input", "forward_output", "backward_input", "backward_output")


@pytest.fixture(scope="module")
def labml():
    """labml's own class. `labml.analytics` adds only a docstring, and would import its clients."""
    reason = "labml is in the `test` extra, and is not installed"
    return pytest.importorskip("labml.internal.analytics.models", reason=reason).ModelProbe


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args):
        return self.function(self, *args)


def linears(*names):
    return {name: nn.Linear(4, 4) for name in names}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad * context.saved_tensors[0]


def keep_penalty(m, x):
    m.penalty = (x**3).mean()
    return m.a(x)


def attention(m, x):
    return (m.q(x) @ m.k(x).mT).softmax(-1) @ m.v(x)


def two_results(m, x):
    return (h := m.a(x)), m.b(h).tanh()


# Each makes a model for 2×3×4 inputs. With `i`, it works in place where it can.
MODELS = {
    "residual attention": lambda i: Net(
        lambda m, x: (h := m.a(x)) + m.inner(h) * h,
        inner=Net(attention, **linears("q", "k", "v")),
        **linears("a"),
    ),
    "a write to a view": lambda i: nn.Sequential(nn.Linear(4, 4), nn.ReLU(i), nn.Linear(4, 2)),
    "a write to a flattened input": lambda i: nn.Sequential(
        nn.Conv1d(3, 3, 1), nn.Flatten(), nn.Dropout(0.5, i), nn.Linear(12, 2)
    ),
    "a sum in place": lambda i: Net(
        lambda m, x: m.b(m.a(x).add_(x) if i else m.a(x) + x), **linears("a", "b")
    ),
    "identity before a write": lambda i: nn.Sequential(
        nn.Conv1d(3, 3, 1), nn.Identity(), nn.ReLU(i)
    ),
    "an identity as shortcut": lambda i: Net(
        lambda m, x: m.b(h := m.a(x)) + m.skip(h), skip=nn.Identity(), **linears("a", "b")
    ),
    "an output that is used inside": lambda i: Net(
        lambda m, x: torch.mul(*m.inner(x)), inner=Net(two_results, **linears("a", "b"))
    ),
    "an output that is used only inside": lambda i: Net(
        lambda m, x: m.inner(x)[1], inner=Net(two_results, **linears("a", "b"))
    ),
    "a recurrent layer": lambda i: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 2)),
    "two results": lambda i: Net(two_results, **linears("a", "b")),
    "a custom function": lambda i: nn.Sequential(
        nn.Linear(4, 4), Net(lambda m, x: Square.apply(x))
    ),
    "a number as argument": lambda i: Net(
        lambda m, x: m.inner(x, 2, m.a(x)), inner=Net(lambda m, x, n, y: x * n * y), **linears("a")
    ),
    "a loss in an attribute": lambda i: nn.Sequential(
        nn.Linear(4, 4), Net(keep_penalty, **linears("a"))
    ),
    "many layers": lambda i: Net(
        lambda m, x: m.layer10(m.layer2(m.stack(x))),
        stack=nn.Sequential(*(nn.Linear(4, 4) for _ in range(11))),
        **linears("layer2", "layer10"),
    ),
    "a child called model": lambda i: Net(lambda m, x: m.model(x).sin(), **linears("model")),
}


def made(name, inplace=False):
    torch.manual_seed(0)
    return MODELS[name](inplace)


def step(model, seed=1, needs_grad=True):
    torch.manual_seed(seed)
    found = model(torch.randn(2, 3, 4, requires_grad=needs_grad))
    loss = sum(y.cos().sum() for y in (found if isinstance(found, tuple) else [found]))
    loss = loss + sum(vars(module).get("penalty", 0) for module in model.modules())
    loss.backward()
    return loss


def assert_same_views(ours, theirs, views=VIEWS):
    for view in views:
        found, expected = getattr(ours, view), getattr(theirs, view)
        assert found.keys() == expected.keys(), view
        assert found.deep().keys() == expected.deep().keys(), view
        torch.testing.assert_close(found.get_dict(), expected.get_dict())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_views_are_labmls(name, inplace, labml):
    """labml's hooks refuse in-place layers, so its model has none."""
    ours, theirs = gt.probe(made(name, inplace)), labml(made(name), add_backward_hooks=True)
    for seed in range(3):
        # Without an input's gradient, labml shows the child under the root's name.
        needs_grad = seed != 1 or name == "a child called model"
        step(ours.model, seed, needs_grad), step(theirs.model, seed, needs_grad)
        assert_same_views(ours, theirs)


def test_patterns_and_arguments_are_labmls(labml):
    options = {"name": "net", "add_forward_hooks": True, "add_backward_hooks": False}
    ours, theirs = (kind(model=made("many layers"), **options) for kind in (gt.probe, labml))
    assert ours.forward_output.keys() == theirs.forward_output.keys() == []
    step(ours.model), step(theirs.model)
    assert_same_views(ours, theirs)
    for pattern in (
        "*",
        "stack.?",
        "*.1*",
        "*layer2",
        "layer*",
        "net",
        "stack",
        "nothing",
        "*.bias",
    ):
        for view in ("parameters", "forward_input"):
            found, expected = getattr(ours, view)[pattern], getattr(theirs, view)[pattern]
            assert (found.keys(), len(found)) == (expected.keys(), len(expected))
            torch.testing.assert_close(found.deep().get_list(), expected.deep().get_list())
    assert ours.forward_output["layer*"].get_value("net").shape == (2, 3, 4)
    assert ours.parameters.get_value("layer2.bias") is ours.model.layer2.bias
    with pytest.raises(KeyError, match="layer2"):
        ours.forward_output.get_value("layer22")


def test_a_transformers_model_gives_labmls_deep_keys(labml):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.BertModel(transformers.BertConfig(intermediate_size=8, **sizes))
    ours, theirs = gt.probe(model), labml(model)
    output = model(input_ids=torch.tensor([[1, 2, 3]]))
    output.last_hidden_state.square().sum().backward()
    assert_same_views(ours, theirs, VIEWS[:3])
    assert ours.forward_output.get_value("model").last_hidden_state is output.last_hidden_state
    assert ours.forward_output.deep().get_value("model/pooler_output") is output.pooler_output
    found = ours.backward_output.deep().get_value("model/last_hidden_state")
    torch.testing.assert_close(found, 2 * output.last_hidden_state)


@pytest.mark.parametrize("options", [{}, {"reduce": "stats"}])
@pytest.mark.parametrize("name", MODELS)
def test_training_gives_the_same_bits(name, options):
    def trained(model):
        optimiser = torch.optim.Adam(model.parameters(), 0.1)
        for seed in range(3):
            optimiser.zero_grad()
            step(model, seed)
            optimiser.step()
        return model.state_dict()

    with gt.probe(made(name, True), **options) as probe:
        torch.testing.assert_close(trained(probe.model), trained(made(name, True)), rtol=0, atol=0)
    assert probe.backward_output.keys()


@pytest.mark.parametrize("name", ["residual attention", "a write to a view", "a custom function"])
def test_no_earlier_step_stays_alive(name):
    probe = gt.probe(made(name, True))
    gc.disable()
    try:
        losses = [step(probe.model)]
        held = [x for view in VIEWS[1:] for x in getattr(probe, view).deep().get_list()]
        # The loss's own graph holds its leaves.
        old = [weakref.ref(x) for x in held if x.grad_fn or not x.requires_grad]
        del held
        losses.append(step(probe.model))
        assert len(old) > 8 and not any(reference() is not None for reference in old)
    finally:
        gc.enable()


def test_a_pass_without_gradients_leaves_none_of_the_last():
    probe = gt.probe(made("a write to a view", True))
    for mode in (torch.no_grad, torch.inference_mode, torch.inference_mode):
        step(probe.model)
        x = torch.randn(5, 4)
        with mode():
            probe.model(x)
        assert not probe.backward_output.keys()
        assert torch.equal(probe.forward_output.get_value("0"), probe.model[0](x))


def test_a_shared_module_shows_its_last_call_and_keeps_all():
    net, x = ResNet().eval(), torch.randn(2, 3, 12, 12)
    expected = gt.record(net, x, grad=True)
    probe = gt.probe(net, select="*.relu")
    net(x).sum().backward()
    assert probe.forward_output.keys() == ["layer1.0.relu", "layer1.1.relu"]
    for view in VIEWS[1:]:
        found = [getattr(call, view) for call in probe.calls("layer1.0.relu")]
        torch.testing.assert_close(getattr(probe, view).get_value("layer1.0.relu"), found[1])
        found = [(x[0] if isinstance(x, tuple) else x).detach() for x in found]
        wanted = getattr(expected, view).get_value("layer1.0.relu")
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_snapshot_is_the_recording_of_the_same_pass(tmp_path):
    net, x = ResNet(), torch.randn(4, 3, 12, 12, requires_grad=True)
    torch.manual_seed(1)
    expected = gt.record(net, x, grad=True, grad_parameters="*", training=True)
    with gt.probe(net) as probe:
        torch.manual_seed(1)
        net(x).sum().backward()
    probe.snapshot().save(tmp_path / "step.npz")
    found = gt.open(tmp_path / "step.npz")
    for view in (*VIEWS, "values", "grads"):
        a, b = getattr(found, view), getattr(expected, view)
        a, b = (dict(c) if view in ("values", "grads") else c.get_dict() for c in (a, b))
        # Of a tensor that no module returned, a probe knows only what modules sent back.
        b = {key: x for key, x in b.items() if view != "grads" or not key.startswith("/")}
        assert a.keys() == b.keys()
        for key in a:
            np.testing.assert_allclose(a[key], b[key], atol=1e-4, err_msg=f"{view} {key}")
    assert gt.diff(found, expected).match
    apart = gt.diff(found, gt.record(net.eval(), x))
    assert not apart.match and "In A: ResNet ran in training mode" in apart.verdict
    net.fc.bias.detach().add_(1)
    assert "weights have changed" in probe.snapshot().notes[-1]


POOLS = {
    "mean": lambda x: x.mean(-1),
    "max": lambda x: x.max(-1),
    "first": lambda x: x[..., 0],
    "last": lambda x: x[..., -1],
    "norm": lambda x: np.linalg.norm(x, axis=-1),
    "stats": lambda x: np.stack([f(x, -1) for f in (np.mean, np.std, np.min, np.max, zeros)], -1),
}


def zeros(x, axis):
    return (x == 0).mean(axis)


@pytest.mark.parametrize("how", POOLS)
def test_reductions_keep_the_channels_of_each_layer(how):
    net = nn.Sequential(nn.Conv1d(3, 5, 1), nn.ReLU(True), nn.Linear(4, 6), nn.ReLU(True))
    whole, reduced = gt.probe(net), gt.probe(net, reduce={"*": how, "3": lambda t: t.sum(2)})
    step(net)
    for view in ("forward_output", "backward_output"):
        a, b = (getattr(p, view)["?"].deep().get_list() for p in (reduced, whole))
        b = [x.detach().numpy() for x in b]
        expected = [
            POOLS[how](b[0]),
            POOLS[how](b[1]),
            POOLS[how](b[2].swapaxes(1, 2)),
            b[3].sum(2),
        ]
        for found, wanted in zip(a, expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_view(reentrant):
    def model(call):
        torch.manual_seed(0)
        inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 4))
        return Net(lambda m, x: call(m.inner, call(m.inner, m.a(x))), inner=inner, **linears("a"))

    ours = gt.probe(model(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)))
    plain = gt.probe(model(lambda f, x: f(x)))
    for _ in range(2):
        step(ours.model), step(plain.model)
        assert_same_views(ours, plain)
        first, expected = ours.calls("inner.1")[0], plain.calls("inner.1")[0]
        torch.testing.assert_close(first.backward_input, expected.backward_input)


def test_the_caller_may_write_to_the_output_and_read_the_graph():
    probe = gt.probe(nn.Sequential(nn.Tanh(), nn.Linear(4, 4)))
    for writes in (False, False, True):
        x = torch.randn(2, 3, 4, requires_grad=True)
        y = probe.model(x)
        expected = y.detach().clone()
        (y.mul_(3) if writes else 3 * y).sum().backward(retain_graph=True)
        x.detach().zero_() if writes else None
        assert torch.equal(probe.forward_output.get_value("1"), expected)
        assert torch.equal(probe.backward_output.get_value("1")[0], torch.full((2, 3, 4), 3.0))
        assert probe.forward_input.get_value("0")[0].any()
    (found,) = torch.autograd.grad(y.sum(), probe.forward_output.get_value("0"))
    torch.testing.assert_close(found[0, 0], 3 * probe.model[1].weight.sum(0))


def test_a_write_that_no_earlier_pass_made_is_reported_and_then_copied():
    net = Net(lambda m, x, writes: m.a(x).mul_(0) + 1 if writes else m.a(x) + 1, **linears("a"))
    probe, x = gt.probe(net), torch.randn(2, 4)
    net(x, False), net(x, True)
    with pytest.raises(gt.ModelError, match="'a' was overwritten in place"):
        probe.forward_output.get_value("a")
    net(x, True)
    torch.testing.assert_close(probe.forward_output.get_value("a"), x @ net.a.weight.T + net.a.bias)


def test_an_identity_whose_input_is_read_again_has_a_note():
    probe = gt.probe(Net(lambda m, x: m.skip(x) + m.a(x), skip=nn.Identity(), **linears("a")))
    step(probe.model)
    assert probe.notes[0].endswith("every later use of that tensor: skip.")


def test_a_tensor_that_is_given_twice_has_the_sum_of_its_gradients_and_a_note(labml):
    def model():
        return Net(lambda m, x: m.inner(x, x), inner=Net(lambda m, a, b: a.sin() * b))

    ours, theirs = gt.probe(model()), labml(model(), add_backward_hooks=True)
    step(ours.model), step(theirs.model)
    total = sum(theirs.backward_input.get_value("inner"))
    torch.testing.assert_close(ours.backward_input.get_value("inner"), (total, total))
    assert ours.notes[0].endswith("gradients: inner.")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_pass_does_not_spoil_the_next(error):
    def fail(m, x):
        if not x.requires_grad:
            raise error
        return m.a(x)

    probe = gt.probe(nn.Sequential(Net(fail, **linears("a"))))
    with pytest.raises(error):
        step(probe.model, needs_grad=False)
    step(probe.model), step(probe.model)
    assert probe.backward_input.keys() == ["0", "0.a", "model"] and len(probe.calls("0")) == 1


def test_parts_that_are_called_alone():
    parts = nn.ModuleDict(linears("encoder", "decoder"))
    probe, x = gt.probe(parts), torch.randn(2, 4)
    parts.decoder(parts.encoder(x)).sum().backward()
    (found,) = probe.backward_output.get_value("encoder")
    torch.testing.assert_close(found[0], parts.decoder.weight.sum(0))
    assert probe.snapshot().forward_output.keys() == ["decoder", "encoder"]


def test_copies_of_the_model_are_not_probed_and_remove_leaves_no_hook():
    net = nn.Sequential(nn.Linear(4, 4))
    probe = gt.probe(net)
    step(net)
    before = probe.forward_output.get_value("0")
    torch.save(net, io.BytesIO())
    step(copy.deepcopy(net))
    torch.vmap(net)(torch.ones(2, 4))
    probe.remove()
    step(net)
    assert probe.forward_output.get_value("0") is before
    assert not any(hooks for m in net.modules() for n, hooks in vars(m).items() if "hooks" in n)


def test_under_torch_compile():
    ours, plain = (gt.probe(made("residual attention")) for _ in range(2))
    compiled = torch.compile(ours.model, backend="aot_eager")
    for seed in range(2):
        step(compiled, seed), step(plain.model, seed)
        assert_same_views(ours, plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "conv*"}, "no layer matches 'conv\\*'"),
        ({"reduce": "median"}, "no reduction 'median'"),
        ({"reduce": "mean", "channel_axis": 0}, "other than 0"),
        ({"model": "model.onnx"}, "takes a PyTorch module"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(gt.GraphtapError, match=message):
        gt.probe(**{"model": nn.Linear(2, 2), **options})


def test_a_snapshot_says_when_the_weights_gradients_are_not_of_its_pass():
    net, x = nn.Linear(2, 1), torch.ones(3, 2)
    probe = gt.probe(net)
    net(x).sum().backward()
    assert not probe.snapshot().notes
    with torch.no_grad():
        net(x)
    assert "the weights' gradients are earlier ones" in probe.snapshot().notes[0]
    net.zero_grad()
    assert not probe.snapshot().notes
