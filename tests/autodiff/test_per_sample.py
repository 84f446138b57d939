"""Per-sample gradients of weights, row by row against PyTorch."""

import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import graphtap as gt
from graphtap.compiler.options import TapOptions
from graphtap.engines import Runtime
from graphtap.runs.runner import Runner
from harness.architectures import ARCHITECTURES, counterparts, export
from harness.onnx_models import CNN, parse, randn, relative_error
from tests.autodiff.test_architectures import CONFIGS


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)

    def forward(self, x):
        return self.run(self, x)


def rms(m, x):
    h = m.fc(x)
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5) * m.scale / (2 + m.divisor**2)


def tied(m, ids):
    h = m.norm(m.tokens(ids) + m.places(torch.arange(ids.shape[1])))
    return h.tanh() @ m.tokens.weight.T


def class_token(m, x):
    h = torch.cat([m.token.expand(x.shape[0], -1, -1), m.fc(x)], 1) + m.places
    return m.attention(h, h, h)[0]


def frames(m, x):
    return m.norm(m.conv(x.flatten(0, 1)).tanh()).reshape(x.shape[0], -1)


# Each has a network, and the shape of one sample. Sizes equal the batch's on purpose.
NETWORKS = {
    "dense": lambda: (nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2)), (3,)),
    "tokens": lambda: (Net(rms, fc=nn.Linear(4, 3), scale=(3,), divisor=(3, 1)), (3, 4)),
    "on the left": lambda: (Net(lambda m, x: (m.w @ x).tanh() @ m.v, w=(2, 3), v=(4,)), (3, 4)),
    "columns": lambda: (
        Net(lambda m, x: torch.addmm(m.c, m.w.T, x.T, alpha=2, beta=3).T, w=(4, 3), c=(3, 1)),
        (4,),
    ),
    "made of weights": lambda: (
        Net(lambda m, x: x @ (m.w.reshape(3, 4).T + m.a @ m.b), w=(12,), a=(4, 2), b=(2, 3)),
        (2, 4),
    ),
    "time-major": lambda: (
        Net(
            lambda m, x: m.fc(x.transpose(0, 1).reshape(-1, 4)).reshape(3, -1, 2).transpose(0, 1),
            fc=nn.Linear(4, 2),
        ),
        (3, 4),
    ),
    "einsum": lambda: (Net(lambda m, x: torch.einsum("bti,tio->bo", x, m.w), w=(3, 4, 2)), (3, 4)),
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1),
            nn.PReLU(4),
            nn.BatchNorm2d(4),
            nn.Conv2d(4, 6, (2, 3), padding=2, dilation=2, groups=2),
            nn.GroupNorm(2, 6),
            nn.Conv2d(6, 6, 3, groups=6, bias=False),
            nn.MaxPool2d(2),
            nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
            nn.Tanh(),
            nn.InstanceNorm2d(4, affine=True),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(4, 3, 1),
        ),
        (3, 11, 12),
    ),
    "frames": lambda: (Net(frames, conv=nn.Conv1d(2, 3, 2), norm=nn.BatchNorm1d(3)), (3, 2, 5)),
    "tied": lambda: (
        Net(tied, tokens=nn.Embedding(5, 4), places=nn.Embedding(9, 4), norm=nn.LayerNorm(4)),
        (3,),
    ),
    "class token": lambda: (
        Net(
            class_token,
            fc=nn.Linear(4, 6),
            token=(1, 1, 6),
            places=(1, 3, 6),
            attention=nn.MultiheadAttention(6, 3, batch_first=True),
        ),
        (2, 4),
    ),
    "recurrent": lambda: (
        Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 3, batch_first=True)),
        (3, 4),
    ),
}


def shaken(net):
    """Exporters merge weights that are equal, as fresh biases and scales are."""
    for parameter in net.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return net.eval()


def exported(net, x, opset, batch):
    """The path of a file whose weights have their names in PyTorch."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net,
            (x,),
            "m.onnx",
            dynamo=False,
            do_constant_folding=False,
            opset_version=opset,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes=None if batch else {"x": {0: "batch"}},
        )
    return "m.onnx"


def rows_by_pytorch(net, x, cotangent):
    names, weights = zip(*net.named_parameters(), strict=True)
    each = [
        torch.autograd.grad(net(one[None]), weights, c[None], materialize_grads=True)
        for one, c in zip(x, cotangent, strict=True)
    ]
    return {name: np.stack(rows) for name, rows in zip(names, zip(*each, strict=True), strict=True)}


@pytest.mark.parametrize(("batch", "opset"), [(None, 17), (3, 14), (1, 17)])
@pytest.mark.parametrize("name", NETWORKS)
def test_each_row_is_pytorchs_gradient_for_that_sample(name, batch, opset):
    torch.manual_seed(0)
    net, shape = NETWORKS[name]()
    x = torch.randint(5, (5, *shape)) if name == "tied" else torch.randn(5, *shape)
    model = gt.load(exported(shaken(net), x[: batch or 2], opset, batch))
    cotangent = torch.randn_like(net(x))
    expected = rows_by_pytorch(net, x, cotangent)
    tap = model.tap(
        [], grad={"y": cotangent.numpy()}, grad_parameters=list(expected), per_sample=True
    )
    found = tap.runner.run(x.numpy(), any_batch=True).grads
    for weight, rows in expected.items():
        assert_allclose(found[weight], rows, atol=2e-5 * max(np.abs(rows).max(), 1), err_msg=weight)


@pytest.mark.parametrize(
    ("name", "exporter"), [("distilgpt2", "tracer"), ("MiniLM", "dynamo"), ("ViT", "tracer")]
)
def test_transformers(name, exporter):
    torch.manual_seed(0)
    net = shaken(ARCHITECTURES[name].network(CONFIGS[name]()))
    x = torch.cat([ARCHITECTURES[name].example(net.net.config) for _ in range(2)])
    export(net, x[:2], "m.onnx", exporter)
    cotangent, weights = torch.randn_like(net(x)), counterparts(net, "m.onnx")
    held = [weight for copies in weights.values() for weight, _ in copies]
    tap = gt.load("m.onnx").tap(
        [], grad={"y": cotangent.numpy()}, grad_parameters=held, per_sample=True
    )
    found, expected = tap(x.numpy()).grads, rows_by_pytorch(net, x, cotangent)
    assert len(weights) > 12
    for weight, copies in weights.items():
        rows = sum(found[w].swapaxes(1, 2) if turned else found[w] for w, turned in copies)
        largest = max(np.abs(expected[weight]).max(), 1)
        assert_allclose(rows, expected[weight], atol=2e-5 * largest, err_msg=weight)


def dense(body="y = Tanh(h)", batch="N"):
    text = f"g (float[{batch},3] x) => (y) <int64[1] zero = {{0}}> {{ h = MatMul(x, w) {body} }}"
    return gt.load(parse(text.replace("(y)", "(float[?,?] y)"), weights={"w": W}))


W, X = randn(3, 3, seed=1), randn(5, 3)
# The rows of the sum of tanh(x @ w).
ROWS = X[:, :, None] * (1 - np.tanh(X @ W) ** 2)[:, None]


def test_an_objective_may_be_summed_over_the_samples():
    model = dense()
    tap = model.tap([], grad=-model["y"].sum() * 2, grad_parameters="w", per_sample=True)
    assert_allclose(tap(X).grads["w"], -2 * ROWS, atol=1e-5)


def test_weights_in_a_loop_and_a_branch():
    model = dense("""
        two = Constant <value = int64 {2}> ()  on = Constant <value = bool {1}> ()
        y = Loop (two, on, h) <
            body = b (int64 i, bool go, float[N,3] s) => (bool g2, float[N,3] t) {
            g2 = Identity(go)  u = MatMul(s, w)
            t = If (go) <then_branch = p () => (float[N,3] a) { a = Tanh(u) },
                         else_branch = q () => (float[N,3] c) { c = Neg(u) }> }>""")
    w = torch.tensor(W, requires_grad=True)
    ends = [(((x @ w) @ w).tanh() @ w).tanh().sum() for x in torch.tensor(X)]
    found = model.tap([], grad="y", grad_parameters="w", per_sample=True)(X).grads["w"]
    assert relative_error(found, np.stack([torch.autograd.grad(y, w)[0] for y in ends])) < 1e-5


@pytest.mark.parametrize("batch", ["N", 2, 1])
@pytest.mark.parametrize("max_memory", [None, 16])
def test_rows_over_a_data_set_and_in_a_store(batch, max_memory):
    tap = dense(batch=batch).tap(
        ["h", "w"], grad="y", grad_parameters="w", per_sample=True, max_memory=max_memory
    )
    seen = []
    run = tap.run(gt.dataset(X, batch_size=3), out="run", callbacks=[seen.append])
    assert_allclose(run.grads["w"][:], ROWS, atol=1e-5)
    assert_allclose(np.concatenate([b.by_sample("grads", "w") for b in seen]), ROWS, atol=1e-5)


def test_a_saved_tap_gives_the_rows_of_a_loss():
    x, labels, options = randn(3, 3, 32, 32), np.array([3, 7, 1]), {"grad": gt.CrossEntropy()}
    gt.load(CNN).tap([], grad_parameters="*", per_sample=True, **options).save("rows.onnx")
    summed = gt.load(CNN).tap([], grad_parameters="*", **options)
    alone = [summed(x[i : i + 1], labels=labels[i : i + 1]).grads for i in range(3)]
    session = onnxruntime.InferenceSession("rows.onnx")
    for name in alone[0]:
        (rows,) = session.run([f"grad:{name}"], {"image": x, "labels": labels})
        assert_allclose(rows, [grads[name] for grads in alone], atol=1e-5)


@pytest.mark.parametrize("batch", ["N", 3])
@pytest.mark.parametrize(
    ("body", "operator"),
    [
        ("y = Softmax <axis = 0> (h)", "Softmax"),
        ("m = ReduceMean(h, zero) y = Sub(h, m)", "ReduceMean"),
        ("m = ReduceSum(x, zero) y = Mul(h, m)", "ReduceSum"),
        ("t = Transpose(h) y = MatMul(h, t)", "MatMul"),
        ("y = Concat <axis = 0> (h, h)", "Concat"),
        ("y = Gather(h, zero)", "Gather"),
    ],
)
def test_a_graph_that_mixes_samples_is_refused(body, operator, batch):
    with pytest.raises(gt.GradientError, match=f"kept apart, and {operator} node"):
        dense(body, batch).tap([], grad="y", grad_parameters="w", per_sample=True)


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (lambda m: m["y"].mean(), r"and `y.mean\(\)` may combine"),
        (lambda m: m["y"].sum() ** 2, "may combine them"),
        (lambda m: m["y"].sum() + (m["w"] ** 2).sum(), "may combine them"),
        (lambda m: m["w"] ** 2, "axis of samples"),
    ],
)
def test_an_objective_that_is_no_sum_over_samples_is_refused(objective, words):
    model = dense()
    with pytest.raises(gt.GradientError, match=words):
        model.tap([], grad=objective(model), grad_parameters="w", per_sample=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_rows_have_the_type_of_a_weight_that_is_cast(dtype):
    text = (
        "g (float[N,3] x) => (float[N,3] y) { v = Cast <to = 1> (w) h = MatMul(x, v) y = Tanh(h) }"
    )
    model = gt.load(parse(text, weights={"w": W.astype(dtype)}))
    rows = model.tap([], grad="y", grad_parameters="w", per_sample=True)(X).grads["w"]
    assert rows.dtype == dtype
    assert_allclose(rows, ROWS, atol=5e-3 if dtype == np.float16 else 1e-5)


def test_the_mxnet_engine_refuses():
    options = TapOptions([], grad="y", grad_parameters="w", per_sample=True)
    with pytest.raises(gt.InputError, match="per_sample needs the engine 'onnxruntime'"):
        Runner(dense().source, Runtime("mxnet"), options)


def test_per_sample_needs_weights():
    with pytest.raises(gt.InputError, match="give `grad_parameters` too"):
        dense().tap("h", grad="y", per_sample=True)
