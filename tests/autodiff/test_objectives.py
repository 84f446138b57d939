"""Each objective against PyTorch, and gradients together with a tap's other options."""

import numpy as np
import onnx
import pytest

import graphtap as gt
from harness.onnx_models import parse, randn, run_plain

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, IMAGES, TOKENS = randn(3, 4), randn(2, 4, 3, 5), randn(2, 3, 4)
LABELS = np.array([2, 0, 3])


def model(body, x=X, opset=18, batch="N", **weights):
    sizes = ",".join(map(str, [batch, *x.shape[1:]]))
    return parse(f"g (float[{sizes}] x) => (float[] y) {{ {body} }}", opset, weights)


def gradient(function, x):
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].numpy()


def close(found, expected):
    assert found.shape == tuple(expected.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("", np.s_[...]),
        ("[:, 1]", np.s_[:, 1]),
        ("[-1, ..., 1:4:2]", np.s_[-1, ..., 1:4:2]),
        ("[:, [0, 2, 2]]", np.s_[:, [0, 2, 2]]),
        ("[..., -1]", np.s_[..., -1]),
        ("[:, ::-2, 1:-1]", np.s_[:, [3, 1], 1:-1]),
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_the_sum_of_an_indexed_tensor(text, index, known):
    proto = model("y = Sin(x)", IMAGES)
    if not known:
        proto.graph.input[0].type.tensor_type.ClearField("shape")
    found = gt.extract(proto, IMAGES, grad=f"y{text}").grads["x"]
    close(found, gradient(lambda x: x.sin()[index], IMAGES))


@pytest.mark.parametrize("grad", ["y[:, 4]", "y[0, 0, 0]", "y[5]"])
def test_an_index_out_of_range_is_an_error(grad):
    with pytest.raises(gt.GraphtapError):
        gt.extract(model("y = Sin(x)"), X, grad=grad)


def test_cotangents_add_up_and_can_change_with_each_call():
    tap = gt.load(model("h = Sin(x)  y = Mul(h, h)")).tap(grad={"h": X, "y": 2.0})
    close(tap(X).grads["x"], gradient(lambda x: x.sin() * torch.tensor(X) + 2 * x.sin() ** 2, X))
    close(tap(X, grad={"h": 0.0}).grads["x"], gradient(lambda x: 2 * x.sin() ** 2, X))


def test_top_class():
    found = gt.extract(model("y = Sin(x)"), X, grad=gt.TopClass()).grads["x"]
    close(found, gradient(lambda x: x.sin().amax(1), X))


def test_mean_squared_error():
    target = randn(*IMAGES.shape, seed=1)

    def loss(x):
        return F.mse_loss(x.sin(), torch.tensor(target).double(), reduction="none").mean((1, 2, 3))

    options = {"grad": gt.MeanSquaredError(), "labels": target}
    result = gt.extract(model("y = Sin(x)", IMAGES), IMAGES, **options)
    close(result.grads["x"], gradient(loss, IMAGES))
    close(result.loss, loss(torch.tensor(IMAGES).double()))


def assert_cross_entropy(proto, x, labels, logits=lambda x: x, **options):
    def loss(x):
        target = torch.tensor(labels).double() if labels.dtype.kind == "f" else torch.tensor(labels)
        return F.cross_entropy(logits(x), target, reduction="none").reshape(len(x), -1).sum(1)

    result = gt.extract(proto, x, grad=gt.CrossEntropy(**options), labels=labels)
    close(result.grads["x"], gradient(loss, x))
    close(result.loss, loss(torch.tensor(x).double()))
    assert result.notes == []


ENDINGS = [
    ("y = Identity(x)", 18),
    ("y = Softmax(x)", 18),
    ("y = Softmax(x)", 9),
    ("y = LogSoftmax(x)", 18),
    ("y = LogSoftmax(x)", 11),
    ("t = Transpose(x)  p = Softmax<axis=0>(t)  y = Transpose(p)", 18),
    ("t = Unsqueeze<axes=[2, 3]>(x)  y = Softmax(t)", 9),
    ("t = Unsqueeze<axes=[2, 3]>(x)  p = Softmax(t)  y = Flatten(p)", 9),
    ("t = Unsqueeze<axes=[1]>(x)  p = Softmax(t)  y = Squeeze<axes=[1]>(p)", 11),
    ("p = Softmax(x)  y = Cast<to=11>(p)", 18),
]


@pytest.mark.parametrize(("body", "opset"), ENDINGS)
@pytest.mark.parametrize("gain", [1, 300], ids=["mild", "saturated"])
def test_cross_entropy_is_the_same_whatever_the_model_ends_in(body, opset, gain):
    assert_cross_entropy(model(body, opset=opset), X * gain, LABELS)


@pytest.mark.parametrize(
    "body",
    [
        "e = Exp(x)  s = ReduceSum<axes=[1]>(e)  y = Div(e, s)",
        "l = LogSoftmax(x)  y = Exp(l)",
        "p = Softmax(x)  y = Log(p)",
        "p = Softmax(x)  s = Add(p, p)  two = Constant<value = float {2}>()  y = Div(s, two)",
        """c = Constant<value = bool {1}>()  y = If (c) <
          then_branch = a () => (float[] p) { p = Softmax(x) },
          else_branch = b () => (float[] q) { q = Softmax(x) }>""",
        "p = Softmax(x)  q = Softmax(x)  y = Mean(p, q)",
    ],
)
def test_cross_entropy_of_a_softmax_that_is_written_out(body):
    assert_cross_entropy(model(body, opset=11), X, LABELS)


def test_cross_entropy_of_a_logistic_regression():
    body, x = "p = Sigmoid(x)  q = Sub(one, p)  y = Concat<axis=1>(q, p)", X[:, :1].copy()
    proto = model(body, x, one=np.float32(1))
    assert_cross_entropy(proto, x, np.array([1, 0, 1]), lambda x: torch.cat([0 * x, x], 1))


@pytest.mark.parametrize("body", ["y = Identity(x)", "y = Softmax(x)", "y = LogSoftmax(x)"])
def test_soft_and_skipped_labels(body):
    assert_cross_entropy(model(body), X, torch.tensor(randn(3, 4, seed=2)).softmax(1).numpy())
    assert_cross_entropy(model(body), X, np.array([1, -100, 3]))


PIXELS = np.random.default_rng(0).choice([0, 1, 2, 3, -100], (2, 3, 5))


@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(c)",
        "y = Softmax<axis=1>(c)",
        "y = Transpose<perm=[0,2,3,1]>(c)",
        "t = Transpose<perm=[0,2,3,1]>(c)  y = Softmax(t)",
        "t = Transpose<perm=[0,2,3,1]>(c)  p = Softmax(t)  y = Transpose<perm=[0,3,1,2]>(p)",
    ],
)
def test_labels_for_each_pixel(ending):
    k = randn(4, 4, 1, 1) * 30
    proto = model(f"c = Conv(x, k)  {ending}", IMAGES, k=k)
    assert_cross_entropy(proto, IMAGES, PIXELS, lambda x: F.conv2d(x, torch.tensor(k).double()))


@pytest.mark.parametrize("ending", ["Identity", "Softmax"])
def test_labels_for_each_token(ending):
    w, labels = randn(4, 6), np.array([[5, 0, -100], [1, 1, 2]])
    proto = model(f"z = MatMul(x, w)  y = {ending}(z)", TOKENS, w=w)
    assert_cross_entropy(proto, TOKENS, labels, lambda x: (x @ torch.tensor(w).double()).mT)


def test_the_gradient_at_probabilities_is_that_of_the_logarithm():
    result = gt.extract(model("y = Softmax(x)"), X, grad=gt.CrossEntropy(), labels=LABELS)
    close(result.grads["y"], -np.eye(4)[LABELS] / result.values["y"])


@pytest.mark.parametrize(("grad", "warns"), [("y", True), ("y[0]", True), ("y[:, 1]", False)])
def test_summing_a_softmax_gets_a_warning(grad, warns):
    notes = gt.extract(model("y = Softmax(x)"), X, grad=grad).notes
    assert any("always sums to 1" in note for note in notes) == warns


def test_probe_views_at_a_residual_fork_match_pytorchs_hooks():
    w, seen = randn(4, 4), {}
    proto = model("h = Sin(x)  m = MatMul(h, w)  t = Tanh(m)  y = Add(h, t)", w=w)
    names = ["/stem/Sin", "/block/fc/MatMul", "/block/act/Tanh", "/block/Add"]
    for node, name in zip(proto.graph.node, names, strict=True):
        node.name = name

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act = torch.nn.Linear(4, 4, bias=False), torch.nn.Tanh()
            self.fc.weight.data = torch.tensor(w.T)

        def forward(self, h):
            return h + self.act(self.fc(h))

    for path, layer in (block := Block()).named_modules(prefix="block"):
        layer.register_full_backward_hook(lambda _, *grads, path=path: seen.update({path: grads}))
    block(torch.tensor(X, requires_grad=True).sin())[:, 1].sum().backward()
    result = gt.extract(proto, X, grad="y[:, 1]")
    assert len(seen) == 3
    for path, ((sent,), (received,)) in seen.items():
        close(result.backward_input[path].get_value(), sent)
        close(result.backward_output[path].get_value(), received)


def test_gradients_are_reduced_like_values():
    result = gt.extract(model("y = Sin(x)", IMAGES), IMAGES, grad="y", reduce="mean")
    close(result.grads["x"], np.cos(IMAGES).mean((2, 3)))


def test_a_patch_has_a_gradient_and_cuts_off_what_it_replaces():
    proto = model("h = Sin(x)  y = Mul(h, h)")
    result = gt.extract(proto, X, grad="y", patch={"h": X + 1})
    close(result.grads["h"], 2 * (X + 1))
    close(result.grads["x"], np.zeros_like(X))
    result = gt.extract(proto, X, grad="y", patch={"h": gt.ZeroChannels([1])})
    close(result.grads["x"], np.sin(2 * X) * [1, 0, 1, 1])
    assert result.notes == []


def test_a_fixed_batch_of_one_takes_several_samples():
    w = randn(4, 4)
    options = {"grad": gt.CrossEntropy(), "labels": LABELS, "grad_parameters": "*"}
    result = gt.extract(model("y = MatMul(x, w)", batch=1, w=w), X, **options)
    x, weight = (torch.tensor(a, requires_grad=True) for a in (X, w))
    loss = F.cross_entropy(x @ weight, torch.tensor(LABELS), reduction="none")
    loss.sum().backward()
    close(result.grads["x"], x.grad)
    close(result.grads["w"], weight.grad)
    close(result.loss, loss.detach())


def test_a_saved_tap_gives_gradients_in_plain_onnx_runtime(tmp_path):
    tap = gt.load(model("h = Sin(x)  y = Softmax(h)", opset=9)).tap("x", grad=gt.CrossEntropy())
    tap.save(tmp_path / "tapped.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "tapped.onnx").graph.node} == {""}
    found = run_plain(tmp_path / "tapped.onnx", {"x": X, "labels": LABELS})
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    close(found["grad:x"], gradient(lambda x: loss(x.sin(), torch.tensor(LABELS)), X))
