"""The recipes of docs/examples/expression-recipes.md on pretrained models, beside PyTorch."""

from __future__ import annotations

import time
from argparse import Namespace

from tools.benchmarks.measuring import ROOT, check_same, interleaved


def recipes(arguments: Namespace) -> None:
    """Six recipes on ResNet-50 at batch 4, and on distilgpt2 at 4×32 tokens."""
    import torch

    from harness.architectures import ARCHITECTURES
    from harness.recipes import RECIPES, Subject

    torch.manual_seed(0)
    (ROOT / "build").mkdir(exist_ok=True)
    for name, batches in (
        ("ResNet-50", torch.randn(2, 4, 3, 224, 224)),
        ("distilgpt2", torch.randint(30000, (2, 4, 32))),
    ):
        path = ROOT / "build" / f"recipes-{name}.onnx"
        subject = Subject(ARCHITECTURES[name].network(), *batches, path)
        for recipe in RECIPES:
            start = time.perf_counter()
            ours, peer = recipe(subject)
            compiling, found = time.perf_counter() - start, ours()
            # ReLUs that flip in float32 put PyTorch's own gradients 2e-3 from its float64 ones.
            check_same(f"{name}, {recipe.__name__}", found, [y.numpy() for y in peer()], 1e-2)
            t = interleaved({"graphtap": ours, "PyTorch": peer}, arguments.rounds)
            times = ", ".join(f"{who} {seconds * 1000:.0f} ms" for who, seconds in t.items())
            print(f"    {times}; compiling {compiling:.1f} s", flush=True)
