"""Random convolutional networks against PyTorch.

They are wide enough for the CPU's blocked layout, in which the runtime fuses the most.
"""

import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional as F

import graphtap as gt
from harness.onnx_models import build
from tests.autodiff.drawing import Draw


class Network:
    """Applies each step to an ONNX graph and to PyTorch's tensors."""

    def __init__(self, d):
        self.d, self.nodes, self.weights = d, [], {}
        self.x = d.normal(2, 16, *d.ints(7, 12, 2))
        self.tensors = {"x": torch.tensor(self.x).double().requires_grad_()}

    def add(self, op, function, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.weight(x) for x in inputs]
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], **attrs))
        given = (
            self.tensors[x] if isinstance(x, str) else torch.tensor(x).double() for x in inputs
        )
        self.tensors[name] = function(*given)
        return name

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def conv(self, x, stride=1, channels=None):
        d, inputs = self.d, self.tensors[x].shape[1]
        k, groups = d.pick(1, 3), d.pick(1, 1, inputs if channels in (None, inputs) else 1)
        channels = channels or (inputs if groups > 1 else d.pick(16, 24, 32))
        w = d.normal(channels, inputs // groups, k, k) / np.float32((inputs // groups) ** 0.5 * k)
        attrs = {"strides": [stride] * 2, "pads": [k // 2] * 4, "group": groups}

        def convolved(x, w, bias):
            return F.conv2d(x, w, bias, stride, k // 2, 1, groups)

        return self.add("Conv", convolved, x, w, d.normal(channels), **attrs)

    def relu(self, x):
        return self.add("Relu", torch.relu, x)

    def residual(self, x):
        stride, channels = self.d.pick(1, 1, 2), self.tensors[x].shape[1]
        branch = self.conv(self.relu(self.conv(x, stride)), 1, channels)
        skip = x if stride == 1 else self.conv(x, stride, channels)
        return self.relu(self.add("Add", torch.add, branch, skip))

    def dense(self, x):
        return self.add("Concat", lambda *xs: torch.cat(xs, 1), x, self.relu(self.conv(x)), axis=1)

    def excite(self, x):
        means = self.add("GlobalAveragePool", lambda x: x.mean((2, 3), keepdim=True), x)
        gate = self.conv(self.relu(self.conv(means)), 1, self.tensors[x].shape[1])
        return self.add("Mul", torch.mul, x, self.add("Sigmoid", torch.sigmoid, gate))

    def normalise(self, x):
        def normalised(x, scale, shift, mean, variance):
            return F.batch_norm(x, mean, variance, scale, shift)

        statistics = self.d.uniform(0.5, 1.5, 4, self.tensors[x].shape[1])
        return self.relu(self.add("BatchNormalization", normalised, x, *statistics))

    def pool(self, x):
        attrs = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        if self.d.int(0, 1):
            return self.add("MaxPool", lambda x: F.max_pool2d(x, 3, 2, 1), self.conv(x), **attrs)
        return self.add("AveragePool", lambda x: F.avg_pool2d(x, 3, 2, 1, False, False), x, **attrs)

    def enlarge(self, x):
        def enlarged(x, *_):
            return F.interpolate(x, scale_factor=2)

        return self.add("Resize", enlarged, x, np.float32([]), np.float32([1, 1, 2, 2]))


@pytest.mark.parametrize("seed", range(12))
def test_every_gradient_matches_pytorch(seed):
    d = Draw(seed)
    net = Network(d)
    y = net.conv("x")
    for _ in range(4):
        y = d.pick(net.residual, net.dense, net.excite, net.normalise, net.pool, net.enlarge)(y)
    cotangent = d.normal(*net.tensors[y].shape)
    grads = torch.autograd.grad(net.tensors[y], [*net.tensors.values()], torch.tensor(cotangent))
    expected = dict(zip(net.tensors, grads, strict=True))

    shape = d.pick(list(net.x.shape), ["n", *net.x.shape[1:]], ["n", 16, "h", "w"])
    model = build(net.nodes, {"x": shape}, [y], net.weights, opset=d.pick(13, 22))
    select, reduce = d.pick("x", None, ["x", "op:Conv"]), d.maybe("mean")
    found = gt.extract(model, net.x, select=select, grad={y: cotangent}, reduce=reduce).grads
    assert "x" in found
    for name, grad in found.items():
        right = expected[name].mean((2, 3)) if reduce else expected[name]
        np.testing.assert_allclose(grad, right, atol=1e-5 * expected[name].abs().max().item())
