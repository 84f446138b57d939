"""How well `gt.rank(purpose="features")` orders the layers of pretrained ResNet-50 and ViT.

The truth is the accuracy of scikit-learn's logistic regression on each layer's features, fitted to
the samples that were ranked on and tested on others. It needs `transformers`, scikit-learn,
Debian's `dataset-fashion-mnist` and a download of each model.

    python -m tools.benchmarks.rank_features build/tuning
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.stats import weightedtau
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import graphtap as gt
from graphtap.analysis.tuning import transfer
from graphtap.analysis.tuning.candidates import cut_points
from graphtap.analysis.tuning.results import Ranking
from graphtap.engines import Runtime
from tools.benchmarks.shifted_tasks import images

MODELS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}


def exported(name: str, size: int, folder: Path) -> Path:
    path = folder / f"{name}-{size}.onnx"
    if not path.exists():
        from transformers import AutoModelForImageClassification

        net = AutoModelForImageClassification.from_pretrained(MODELS[name]).eval()
        if name == "vit":
            net = resized_vit(net, size)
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


def resized_vit(vit: torch.nn.Module, size: int) -> torch.nn.Module:
    """Interpolates the position embeddings, as the ViT paper does for another resolution."""
    embeddings = vit.vit.embeddings
    tokens = torch.zeros(1, (size // 16) ** 2 + 1, vit.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, size, size)
    embeddings.position_embeddings = torch.nn.Parameter(positions.detach())
    embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
    return vit


def prepared(x: np.ndarray, name: str, size: int) -> np.ndarray:
    large = torch.nn.functional.interpolate(torch.tensor(x), size, mode="bilinear").numpy()
    mean, std = (
        ([0.5] * 3,) * 2 if name == "vit" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )
    return ((large - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))).astype(np.float32)


def features(model: gt.Model, x: np.ndarray, path: Path) -> dict[str, np.ndarray]:
    """The mean of each candidate, by layer. It is kept at `path`."""
    if not path.exists():
        tensors = cut_points(model.source)
        tap = model.tap(list(tensors.values()), reduce="mean", outputs=False)
        found = [tap(x[start : start + 16]).values for start in range(0, len(x), 16)]
        np.savez(path, **{n: np.concatenate([f[t] for f in found]) for n, t in tensors.items()})
    return dict(np.load(path))


def hits(f: np.ndarray, y: np.ndarray, samples: int) -> np.ndarray:
    """Whether a probe fitted to the first samples is right, for each of the others."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    return probe.fit(f[:samples], y[:samples]).predict(f[samples:]) == y[samples:]


def report(ranking: Ranking, found: dict[str, np.ndarray], y: np.ndarray) -> None:
    count = ranking.samples
    right = {item.layer: hits(found[item.layer], y, count) for item in ranking}
    truth = {layer: row.mean() for layer, row in right.items()}
    scores = {"logme": [item.score for item in ranking]}
    # A ranking by the others would take the same features, so they are not computed again.
    for by in (transfer.zlogme, transfer.hscore):
        scores[by.__name__] = [by(found[n][:count], np.eye(10)[y[:count]]) for n in truth]
    scores["probe"] = [item.expected for item in ranking]
    for by, own in scores.items():
        print(f"  weighted tau of {by}: {weightedtau(own, [*truth.values()])[0]:.2f}")
    halves = [half.mean(1) for half in np.array_split(np.array([*right.values()]), 2, 1)]
    print(f"  between halves of the test samples: {weightedtau(*halves)[0]:.2f}")
    best, first, cheapest = max(truth, key=truth.get), ranking[0].layer, ranking.cheapest.layer
    for title, layer in {"best": best, "first": first, "cheapest": cheapest}.items():
        print(f"  {title}: {layer} {truth[layer]:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="A folder for the models and their features.")
    parser.add_argument("--model", choices=MODELS, action="append", help="By default, both.")
    parser.add_argument("--size", type=int, default=224, help="The side of the images.")
    parser.add_argument("--samples", type=int, default=800, help="How many to rank on.")
    parser.add_argument("--total", type=int, default=3000, help="With those to test on.")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    for name in args.model or MODELS:
        source = gt.load(exported(name, args.size, args.cache)).source
        model, count = gt.Model(source, Runtime(threads=1)), args.samples
        for data in ("fashion", "digits"):
            x, y = (array[: args.total] for array in images(data))
            x = prepared(x, name, args.size)
            found = features(model, x, args.cache / f"{name}-{args.size}-{data}-{len(x)}.npz")
            ranking = gt.rank(model, gt.dataset(x[:count], labels=y[:count]), by="logme")
            print(f"{name}, {data}, {len(ranking)} layers")
            report(ranking, found, y)


if __name__ == "__main__":
    main()
