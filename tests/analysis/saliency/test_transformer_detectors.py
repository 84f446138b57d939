"""Detectors with queries, against PyTorch's gradients and SciPy's Gaussian."""

import functools
import io

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn, relative_error, run_plain

torch = pytest.importorskip("torch")
stats = pytest.importorskip("scipy.stats")

from torch import nn  # noqa: E402

from tests.analysis.networks import Block  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
X = randn(2, 3, 24, 32)


class Detector(nn.Module):
    """It has as many queries as patches. `read` keeps what the map should be taken at."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.patches = kind, nn.Conv2d(3, 12, 8, stride=8)
        self.queries = nn.Parameter(torch.randn(1, 12, 12))
        self.encoder, self.decoder = nn.ModuleList([Block(), Block()]), Block()
        self.value, self.projection = nn.Linear(12, 12), nn.Conv2d(12, 12, 1)
        self.classes, self.boxes = nn.Linear(12, 3), nn.Linear(12, 4)
        # The last class stands for no object.
        self.classes.bias.data[-1] = 3

    def forward(self, x):
        queries, self.read = self.queries.expand(x.shape[0], -1, -1), []
        queries = getattr(self, self.kind)(self.patches(x), queries)
        return self.classes(queries), self.boxes(queries).sigmoid()

    def encoded(self, tokens):
        with self.encoder[1].norm.register_forward_hook(lambda *args: self.read.append(args[2])):
            return self.encoder[1](self.encoder[0](tokens))

    def detr(self, features, queries):
        memory = self.encoded(features.flatten(2).transpose(1, 2))
        self.read.append(memory)
        weights = (queries @ memory.transpose(1, 2)).softmax(-1)
        return self.decoder(queries + weights @ self.value(memory))

    def deformable(self, features, queries):
        self.read.append(features.relu())
        places = queries[:, :, None, :2].tanh()
        sampled = nn.functional.grid_sample(self.projection(self.read[0]), places)
        return self.decoder(queries + sampled[..., 0].transpose(1, 2))

    def yolos(self, features, queries):
        tokens = torch.cat([queries[:, :1], features.flatten(2).transpose(1, 2), queries], 1)
        return self.encoded(tokens)[:, -12:]


@functools.cache
def detector(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = Detector(kind).eval()
    file, axes = io.BytesIO(), {"x": {0: "batch", 2: "height", 3: "width"}}
    names = {"input_names": ["x"], "output_names": ["logits", "pred_boxes"]}
    torch.onnx.export(net, torch.tensor(X), file, dynamic_axes=axes, dynamo=False, **names)
    return net, gt.load(file.getvalue())


def expected_map(kind, x, number):
    net = detector(kind)[0]
    logits = net(torch.tensor(x[None]))[0][0]
    scores, classes = logits.softmax(-1)[:, :-1].max(-1)
    query = scores.argsort(descending=True)[number]
    grads = torch.autograd.grad(logits[query, classes[query]], net.read)
    channels = 1 if kind == "deformable" else 2
    cells = sum((a * g).relu().sum(channels).ravel() for a, g in zip(net.read, grads, strict=True))
    rows, columns = x.shape[1] // 8, x.shape[2] // 8
    cells = cells[int(kind == "yolos") :][: rows * columns].reshape(rows, columns).detach().numpy()
    down, across = (
        8 * stats.norm.pdf(np.arange(8 * n)[:, None] + 0.5, 8 * np.arange(n) + 4, 1.25 * 8)
        for n in cells.shape
    )
    return down @ cells @ across.T


@pytest.mark.parametrize("kind", ["detr", "yolos", "deformable"])
def test_the_map_is_taken_at_the_patches_and_not_at_the_queries(kind):
    found = gt.explain(detector(kind)[1], X, detection=2)
    assert relative_error(found.map, np.stack([expected_map(kind, x, 2) for x in X])) < 1e-4
    found.save("explained.onnx")
    wider = randn(3, 3, 16, 48, seed=1)
    heat = run_plain("explained.onnx", {"x": wider})["saliency"]
    assert relative_error(heat, np.stack([expected_map(kind, x, 2) for x in wider])) < 1e-4
