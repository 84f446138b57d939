"""How well `gt.rank(purpose="features")` orders the layers of pretrained ResNet-50 and ViT.

The truth is the accuracy of scikit-learn's logistic regression on each layer's features, fitted to
the samples that were ranked on and tested on others. It needs `transformers`, scikit-learn,
Debian's `dataset-fashion-mnist` and a download of each model.

    python tools/bench_rank_features.py CACHE
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from shifted_tasks import images

import graphtap as gt

MODELS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}


def exported(name: str, size: int, folder: Path) -> Path:
    path = folder / f"{name}-{size}.onnx"
    if not path.exists():
        from transformers import AutoModelForImageClassification

        net = AutoModelForImageClassification.from_pretrained(MODELS[name]).eval()
        if name == "vit":
            net = _resized(net, size)
        torch.onnx.export(
            _Logits(net).eval(),
            (torch.zeros(2, 3, size, size),),
            path,
            dynamo=False,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": {0: "batch"}},
        )
    return path


class _Logits(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.model = net

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def _resized(vit: torch.nn.Module, size: int) -> torch.nn.Module:
    """Interpolates the position embeddings, as the ViT paper does for another resolution."""
    embeddings = vit.vit.embeddings
    tokens = torch.zeros(1, (size // 16) ** 2 + 1, vit.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, size, size)
    embeddings.position_embeddings = torch.nn.Parameter(positions.detach())
    embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
    return vit


def prepared(x: np.ndarray, name: str, size: int) -> np.ndarray:
    large = torch.nn.functional.interpolate(torch.tensor(x), size, mode="bilinear").numpy()
    mean, std = ([0.5] * 3,) * 2 if name == "vit" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    return ((large - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))).astype(np.float32)
