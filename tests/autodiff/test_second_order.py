"""Gradients of gradients, against PyTorch. `check_op` checks each rule's against differences."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphtap as gt
from harness.finite_differences import one_node
from harness.onnx_models import relative_error
from tests.autodiff.test_per_sample import exported, shaken
from tests.compiler.expressions.evaluating import evaluate, model_of


def cnn():
    """With 8 channels, its backward pass takes the CPU's blocked layout."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8)]
    layers += [nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()]
    layers += [nn.Upsample(scale_factor=2, mode="bilinear"), nn.AvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, 3)), torch.randn(2, 3, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Linear(8, 3)), torch.randn(2, 5, 8)


@pytest.fixture(
    params=[(cnn, 17, None), (cnn, 17, 2), (transformer, 14, None), (transformer, 20, 2)]
)
def case(request):
    make, opset, batch = request.param
    torch.manual_seed(0)
    net, x = make()
    model = gt.load(exported(shaken(net), x, opset, batch))
    with sdpa_kernel(SDPBackend.MATH):
        yield model, net.double(), x.numpy(), x.double().requires_grad_()


def joined(arrays):
    return np.concatenate([np.ravel(a.detach() if torch.is_tensor(a) else a) for a in arrays])


def test_a_gradient_penalty(case):
    model, net, x, leaf = case
    names, weights = zip(*net.named_parameters(), strict=True)
    penalty = (gt.grad(model["y"] ** 2, model["x"]) ** 2).sum()
    result = model.tap("x", grad=penalty, grad_parameters=list(names))(x)
    (slope,) = torch.autograd.grad((net(leaf) ** 2).sum(), leaf, create_graph=True)
    expected = torch.autograd.grad((slope**2).sum(), [leaf, *weights])
    assert relative_error(result.grads["x"], expected[0]) < 2e-5
    assert relative_error(joined(result.grads[n] for n in names), joined(expected[1:])) < 2e-5
    assert result.notes == []


def test_a_hessian_vector_product_in_the_weights(case):
    model, net, x, leaf = case
    names, weights = zip(*net.named_parameters(), strict=True)
    vector, ours = [torch.randn(w.shape) for w in weights], [model[name] for name in names]
    first = gt.grad(-model["y"].log_softmax()[..., 0], ours)
    along = sum((g * v.numpy()).sum() for g, v in zip(first, vector, strict=True))
    result = model.tap(dict(zip(names, gt.grad(along, ours), strict=True)))(x)
    first = torch.autograd.grad(
        -net(leaf).log_softmax(-1)[..., 0].sum(), weights, create_graph=True
    )
    expected = torch.autograd.grad(first, weights, [v.double() for v in vector])
    assert relative_error(joined(result.values[n] for n in names), joined(expected)) < 2e-5
    assert result.notes == []


def test_a_jacobian_and_its_gradient(case):
    model, net, x, leaf = case
    jacobian = gt.jacobian(np.tanh(model["y"]), model["x"])
    found = model.tap({"j": jacobian, "g": gt.grad(jacobian**2, model["x"])})(x).values
    expected = torch.autograd.functional.jacobian(lambda t: net(t).tanh(), leaf, create_graph=True)
    assert relative_error(found["j"], expected.detach()) < 2e-5
    assert relative_error(found["g"], torch.autograd.grad((expected**2).sum(), leaf)[0]) < 2e-5


@pytest.mark.parametrize(
    ("formula", "point"),
    [
        # At these minima the first gradient is zero on its way through a guarded rule.
        ("(np.exp(x) - 1) ** 2", [0, 0]),
        ("np.log(x) ** 2 + (np.sqrt(x) - 1) ** 2 + (1 / x - 1) ** 2", [1, 1]),
        ("x.prod()", [0, 2, 3]),
        ("x.prod()", [0, 2, 0]),
        ("(x[0] ** x[1] - 1) ** 2", [1, 3]),
    ],
)
def test_a_hessian_where_a_factor_is_zero(formula, point):
    arrays = {"x": np.float32(point)}
    model = model_of(arrays)
    x = model["x"]
    hessian = gt.jacobian(gt.grad(eval(formula, {"np": np, "x": x}), x), x)
    expected = torch.autograd.functional.hessian(
        lambda t: eval(formula, {"np": torch, "x": t}).sum(), torch.tensor(arrays["x"])
    )
    assert expected.any()
    assert_allclose(evaluate(hessian, model, arrays), expected, atol=1e-6)


def test_a_branch_that_is_not_taken_leaves_no_nan():
    arrays = {"x": np.float32([-1, 0, 4])}
    model = model_of(arrays)
    x = model["x"]
    second = gt.grad(gt.grad(np.where(x > 0, np.sqrt(x) + np.log(x), x * x), x), x)
    assert_allclose(evaluate(second, model, arrays), [2, 2, -1 / 32 - 1 / 16])


def test_sorting_and_a_constant_deviation_have_gradients_and_no_note():
    arrays = {"x": np.float32([[3, 1, 2], [5, 5, 5]])}
    model = model_of(arrays)
    result = model.tap("x", grad=np.sort(model["x"][0])[-1] + model["x"][1].std())(arrays)
    assert (result.grads["x"].tolist(), result.notes) == ([[1, 0, 0], [0, 0, 0]], [])


def test_a_gradient_without_a_second_derivative_names_its_operator():
    inputs = np.float32([1, 2]), np.int64([0]), np.float32([0])
    model = gt.load(one_node("ScatterElements", *inputs, reduction="mul")[0])
    with pytest.raises(gt.GradientError, match="reduction 'mul' cannot be differentiated again"):
        model.tap("x2", grad=gt.grad(model["y0"], model["x0"]))
