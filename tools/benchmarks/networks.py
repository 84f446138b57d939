"""ResNet-50 and MiniLM: a tap, a plain ONNX Runtime session, and PyTorch with hooks."""

from __future__ import annotations

import functools
import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np

import graphtap as gt
from tools.benchmarks.measuring import ROOT, check_same, interleaved


@functools.cache
def _resnet_module():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def resnet_file() -> Path:
    path = ROOT / "build" / "resnet50.onnx"
    if not path.exists():
        import torch

        path.parent.mkdir(exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _resnet_module(),
                (torch.zeros(2, 3, 224, 224),),
                path,
                input_names=["pixel_values"],
                output_names=["logits"],
                dynamic_axes={"pixel_values": {0: "batch"}},
                dynamo=False,
            )
    return path


def minilm_file() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def images(batch: int) -> dict[str, np.ndarray]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), "f4")}


def tokens() -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (8, 128))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def _plain(path: Path, feeds: dict, device: str) -> Callable:
    import onnxruntime

    providers = ["CPUExecutionProvider"]
    if device == "cuda":
        onnxruntime.preload_dlls()
        providers = [("CUDAExecutionProvider", {"use_tf32": "0"})]
    session = onnxruntime.InferenceSession(path, providers=providers)
    return lambda: session.run(None, feeds)


def _hooked(
    module, layers: list, feeds: dict, device: str, keep: Callable, objective: Callable | None
) -> Callable:
    """What `keep` makes of each layer's output, then of the objective's gradient there."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
    module.to(device).requires_grad_(False)

    def run() -> list[np.ndarray]:
        values, grads = [], []

        def hook(layer, inputs, y) -> None:
            y = y[0] if isinstance(y, tuple) else y
            values.append(keep(y.detach()))
            if objective:
                # The backward pass ends at the first layer that is watched, as the tap's does.
                y.requires_grad_().register_hook(lambda grad: grads.append(keep(grad)))

        handles = [layer.register_forward_hook(hook) for layer in layers]
        with torch.inference_mode(objective is None):
            output = module(**{k: torch.from_numpy(x).to(device) for k, x in feeds.items()})[0]
        if objective:
            objective(output).backward()
        for handle in handles:
            handle.remove()
        return [y.cpu().numpy() for y in values + grads[::-1]]

    return run


def _race(
    title: str, tap: Callable, plain: Callable, peer: Callable, rounds: int, tolerance: float
) -> None:
    result = tap()
    check_same(title, [*result.values.values(), *result.grads.values()], peer(), tolerance)
    t = interleaved({"plain": plain, "graphtap": tap, "PyTorch": peer}, rounds)
    print(
        "   ",
        ", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in t.items()),
        f"= {t['graphtap'] / t['plain']:.2f}× plain,",
        f"{t['PyTorch'] / t['graphtap']:.2f}× faster than PyTorch",
    )


def resnet(arguments: Namespace) -> None:
    """ResNet-50, its 49 ReLUs pooled; batch 8, or 64 on a GPU, with inputs on the host."""
    import torch

    device, path, module = arguments.device, resnet_file(), _resnet_module()
    feeds = images(8 if device == "cpu" else 64)
    model, plain = gt.load(path, device=device), _plain(path, feeds, device)
    relus = [layer for layer in module.modules() if isinstance(layer, torch.nn.ReLU)]
    # ReLUs that flip in float32 put PyTorch's own gradients 2e-3 from its float64 ones.
    for title, grad, objective, tolerance in (
        ("values", None, None, 1e-4),
        ("with gradients", "logits[:, 281]", lambda y: y[:, 281].sum(), 1e-2),
    ):
        tap = functools.partial(model.tap("op:Relu", grad=grad, reduce="mean"), feeds)
        peer = _hooked(module, relus, feeds, device, lambda y: y.mean((2, 3)), objective)
        _race(title, tap, plain, peer, arguments.rounds, tolerance)


def minilm(arguments: Namespace) -> None:
    """MiniLM, 8×128 tokens, each layer's output and gradient."""
    from transformers import AutoModel

    device, path, feeds = arguments.device, minilm_file(), tokens()
    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    names = ["embeddings", *(f"encoder.layer.{i}" for i in range(6))]
    tap = gt.load(path, device=device).tap(names, grad="last_hidden_state[:, :, 0]")
    layers = list(map(module.get_submodule, names))
    peer = _hooked(module, layers, feeds, device, lambda y: y, lambda y: y[:, :, 0].sum())
    plain = _plain(path, feeds, device)
    _race("with gradients", lambda: tap(feeds), plain, peer, arguments.rounds, 1e-4)
