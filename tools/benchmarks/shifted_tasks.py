"""Small networks trained on real images, and shifts of those images, for the ranking benchmarks.

Fashion-MNIST comes from Debian's `dataset-fashion-mnist`, and the digits from scikit-learn.
"""

from __future__ import annotations

import functools
import gzip
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from sklearn.datasets import load_digits
from torch import nn

FASHION = Path("/usr/share/datasets/fashion-mnist")


@functools.cache
def images(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled pictures of N×1×H×W from 0 to 1, and their labels."""
    if name == "digits":
        digits = load_digits()
        x, y = digits.images / 16, digits.target
    else:
        x, y = (
            np.frombuffer(gzip.decompress((FASHION / file).read_bytes()), np.uint8, offset=header)
            for file, header in (
                ("train-images-idx3-ubyte.gz", 16),
                ("train-labels-idx1-ubyte.gz", 8),
            )
        )
        x, y = x.reshape(-1, 28, 28)[:20_000] / 255, y[:20_000]
    order = np.random.default_rng(0).permutation(len(x))
    return x[order, None].astype(np.float32), y[order].astype(np.int64)


def _noise(x: np.ndarray) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(x.shape)


def _occluded(x: np.ndarray) -> np.ndarray:
    return np.where(np.arange(x.shape[2])[:, None] < x.shape[2] * 0.4, 0.5, x)


# The method was worked out on the first group, and is reported on the second.
TUNING_SHIFTS = {
    "inverted": lambda x, y: (1 - x, y),
    "noise": lambda x, y: (x + 0.3 * _noise(x), y),
    "low contrast": lambda x, y: (0.4 + 0.2 * x, y),
    "upside down": lambda x, y: (x[:, :, ::-1], y),
    "labels reversed": lambda x, y: (x, 9 - y),
}
REPORTED_SHIFTS = {
    "quarter turn": lambda x, y: (np.rot90(x, axes=(2, 3)), y),
    "blurred": lambda x, y: (ndimage.gaussian_filter(x, (0, 0, *[x.shape[2] / 14] * 2)), y),
    "moved": lambda x, y: (np.roll(x, (x.shape[2] // 7,) * 2, (2, 3)), y),
    "top hidden": lambda x, y: (_occluded(x), y),
    "stripes": lambda x, y: (x + 0.6 * (np.arange(x.shape[3]) % 2), y),
    "edges": lambda x, y: (np.hypot(*np.gradient(x, axis=(2, 3))) * 2, y),
    "dark": lambda x, y: (0.25 * x**2, y),
    "labels rotated": lambda x, y: (x, (y + 3) % 10),
}


def _blocks(*blocks: nn.Module) -> nn.Module:
    names = [f"block{i}" for i in range(1, len(blocks))]
    return nn.Sequential(OrderedDict(zip([*names, "head"], blocks, strict=True)))


def _conv(a: int, b: int, *after: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), *after)


def _dense(a: int, b: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(a, b), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        self.conv = nn.Sequential(nn.Conv2d(b, b, 3, 1, 1), nn.BatchNorm2d(b))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return torch.relu(x + self.conv(x))


class Patches(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(1, width, 7, 7)
        self.position = nn.Parameter(0.1 * torch.randn(1, 16, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.project(x).flatten(2).transpose(1, 2) + self.position


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (q @ k.transpose(1, 2) / 7).softmax(-1) @ v
        return x + self.mlp(x)


class TokenMean(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)


def _pooled(pool: nn.Module, width: int) -> nn.Module:
    return nn.Sequential(pool, nn.Flatten(), nn.Linear(width, 10))


# Each network's data set, and the way to build it.
NETWORKS = {
    "plain": (
        "fashion",
        lambda: _blocks(
            _conv(1, 16, nn.MaxPool2d(2)),
            _conv(16, 32, nn.MaxPool2d(2)),
            _conv(32, 64, nn.AvgPool2d(3, 2)),
            nn.Sequential(nn.Flatten(), nn.Linear(576, 10)),
        ),
    ),
    "mlp": (
        "fashion",
        lambda: _blocks(_dense(784, 128), _dense(128, 128), _dense(128, 64), nn.Linear(64, 10)),
    ),
    "lenet": (
        "fashion",
        lambda: _blocks(
            _conv(1, 8, nn.MaxPool2d(2)),
            _conv(8, 16, nn.MaxPool2d(2)),
            _dense(784, 64),
            nn.Linear(64, 10),
        ),
    ),
    "residual": (
        "fashion",
        lambda: _blocks(
            _conv(1, 8),
            Residual(8, 16),
            Residual(16, 32),
            Residual(32, 48),
            _pooled(nn.AdaptiveAvgPool2d(1), 48),
        ),
    ),
    "transformer": (
        "fashion",
        lambda: _blocks(
            Patches(48), Encoder(48), Encoder(48), Encoder(48), _pooled(TokenMean(), 48)
        ),
    ),
    "digits": (
        "digits",
        lambda: _blocks(
            _conv(1, 16), _conv(16, 32, nn.MaxPool2d(2)), _dense(512, 64), nn.Linear(64, 10)
        ),
    ),
}


def _split(network: str) -> tuple[np.ndarray, np.ndarray, int]:
    """A network's data, and how much of it is for training before the shift."""
    x, y = images(NETWORKS[network][0])
    return x, y, 12_000 if len(x) > 12_000 else 700


def pretrained(network: str, folder: Path) -> nn.Module:
    """Trained on unshifted images, and kept in `folder`, where `<network>.onnx` is too."""
    torch.manual_seed(0)
    net, (x, y, count) = NETWORKS[network][1](), _split(network)
    path = folder / f"{network}.pt"
    if not path.exists():
        optimiser, steps = torch.optim.Adam(net.parameters()), 700
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
        for rows in np.random.default_rng(0).integers(count, size=(steps, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(
                net(torch.tensor(x[rows])), torch.tensor(y[rows])
            ).backward()
            optimiser.step()
            schedule.step()
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path))
    if not path.with_suffix(".onnx").exists():
        torch.onnx.export(
            net.eval(),
            (torch.tensor(x[:2]),),
            path.with_suffix(".onnx"),
            dynamo=False,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"}},
        )
    return net.eval()


def task(network: str, shift: str, samples: int = 300) -> tuple[np.ndarray, ...]:
    """Shifted samples to tune on and their labels, then up to 2,000 to test on and theirs."""
    x, y, start = _split(network)
    rows = slice(start, start + samples + 2000)
    x, y = (TUNING_SHIFTS | REPORTED_SHIFTS)[shift](x[rows], y[rows])
    x = np.ascontiguousarray(x, np.float32)
    return x[:samples], y[:samples], x[samples:], y[samples:]
