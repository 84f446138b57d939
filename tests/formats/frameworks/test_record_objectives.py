"""Functions and expressions as the objective of `gt.record`, against PyTorch's own hooks."""

import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from harness.onnx_models import CNN, randn

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.formats.frameworks.hooks import assert_views_equal, hooked  # noqa: E402

X = randn(4, 5)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Softmax(-1))


def margin(out):
    return (out[:, 3] - out[:, 5]) ** 2


@pytest.mark.parametrize("grad", [margin, "(output[:, 3] - output[:, 5]) ** 2"])
def test_a_function_or_its_text_gives_what_hooks_give(net, grad):
    views, weights = hooked(net, X, objective=lambda out: margin(out).sum())
    result = gt.record(net, X, grad=grad, grad_parameters="*.weight")
    assert_views_equal(result, views)
    assert_allclose(result.grads["0.weight"], weights["0.weight"], rtol=1e-4, atol=1e-8)
    assert list(result.values) == list(gt.record(net, X).values)


def test_text_can_read_several_layers(net):
    x = torch.tensor(X)
    expected = torch.autograd.grad((net[:2](x) ** 2).sum() + net(x)[:, 0].sum(), net[0].weight)
    result = gt.record(net, X, grad="(`1` ** 2).sum() + output[:, 0].sum()", grad_parameters="0")
    assert_allclose(result.grads["0.weight"], expected[0], rtol=1e-4, atol=1e-6)


class Fields(dict):
    logits = property(lambda self: self["logits"])


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 3)

    def forward(self, x):
        y = self.fc(x)
        return Fields(best=y.argmax(1), logits=y, more=[y * 2])


def test_a_function_gets_the_models_own_containers_and_may_read_weights():
    net = Headed()
    result = gt.record(
        net,
        X,
        grad=lambda out: out.logits.sum() + out["more"][0].sum() + net.fc.bias.square().sum(),
        grad_parameters="fc.bias",
    )
    assert_allclose(result.grads["fc.bias"], 3 * len(X) + 2 * net.fc.bias.detach(), rtol=1e-6)
    assert_allclose(result.grads["logits"], 1)
    assert net.fc.bias.grad is None


def test_true_is_the_first_float_output():
    assert_allclose(gt.record(Headed(), X, grad=True, grad_parameters="fc").grads["fc.bias"], 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad": lambda out: None}, "not a tensor"),
        ({"grad": lambda out: out.argmax(1)}, "no gradient"),
        ({"grad": margin, "labels": [0, 1, 2, 3]}, "Write them into"),
        ({"grad": "output + outputs"}, "Nearest: output"),
        ({"grad": "grad(output, `0`) ** 2"}, "gt.load"),
    ],
)
def test_a_bad_objective_is_a_clear_error(net, options, message):
    with pytest.raises(gt.GraphtapError, match=message):
        gt.record(net, X, **options)


def test_an_expression_of_a_loaded_model_is_refused(net):
    with pytest.raises(gt.InputError, match="function of the output"):
        gt.record(net, X, grad=gt.load(CNN)["logits"] * 2)
