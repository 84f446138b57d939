"""Saliency beside Captum, and the report in a browser. The photo is one that scikit-learn ships."""

from __future__ import annotations

import shutil
import tempfile
import time
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import numpy as np

import graphtap as gt
from tools.benchmarks.measuring import GRAPHTAP, check_same, whole
from tools.benchmarks.networks import _resnet_module, minilm_file, resnet_file

QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
ACTIONS = {
    "unfold all": "document.getElementById('unfold').click()",
    "select": "document.querySelector('#tree .row:last-of-type').click()",
    "search": "search.value = 'n'; search.dispatchEvent(new Event('input'))",
}
UNTIL_PAINTED = """async () => {{ const start = performance.now(); {};
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start; }}"""


def _photo() -> Path:
    return Path(str(files("sklearn.datasets.images") / "china.jpg"))


def saliency(arguments: Namespace) -> None:
    """ResNet-50 on a photo, beside Captum. graphtap's first call includes compiling."""
    import torch
    from captum import attr

    net, model = _resnet_module(), gt.load(resnet_file())
    first = gt.explain(resnet_file(), _photo(), preprocess="imagenet")
    x = np.float32((first.images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
    x, target = x.transpose(0, 3, 1, 2).copy(), int(first.target[0])

    def scores(images):
        return net(images).logits

    peers = {
        "gradcam": (attr.LayerGradCam(scores, net.resnet.encoder.stages[-1]), "relu_attributions"),
        "gradient": (attr.Saliency(scores), "abs"),
        "integrated": (attr.IntegratedGradients(scores), "internal_batch_size"),
    }
    settings = {"relu_attributions": True, "abs": False, "internal_batch_size": 5}
    for method, (peer, option) in peers.items():
        steps, ours, theirs = 50 if method == "integrated" else None, [], []
        for _ in range(1 if steps else 6):
            start = time.perf_counter()
            found = gt.explain(model, x, method=method, steps=steps)
            middle, given = time.perf_counter(), torch.tensor(x, requires_grad=True)
            expected = peer.attribute(given, target=target, **{option: settings[option]}).detach()
            ours.append(middle - start)
            theirs.append(time.perf_counter() - middle)
        print(f"  {method}: first call {ours[0]:.2f} s, Captum {theirs[0]:.2f} s")
        if not steps:
            print(f"    later calls {min(ours[1:]):.3f} s, Captum {min(theirs[1:]):.3f} s")
        check_same(method, [found.attribution.ravel()], [expected.numpy().ravel()], 0.01)
    rise = (found.score - found.baseline_score)[0]
    ours, theirs = found.completeness_error[0], expected.sum().item() - rise
    print(f"  completeness error {ours:.3f}, Captum {theirs:.3f}, of a rise of {rise:.3f}")


def report(arguments: Namespace) -> None:
    """The time to write a report, its size, and how fast it answers in Chromium."""
    from huggingface_hub import hf_hub_download
    from playwright.sync_api import sync_playwright

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    runs = {
        "ResNet-50": [resnet_file(), "-i", _photo(), "--preprocess=imagenet", "--loss=top-class"],
        "MiniLM": [minilm_file(), "--dim=sequence_length=128", "--grad=last_hidden_state[:,0,0]"],
        "piper": [hf_hub_download("rhasspy/piper-voices", voice)],
    }
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        out, path = Path(folder, "report.html"), shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=path, args=QUIET.split()).new_page()
        for name, options in runs.items():
            seconds, peak = whole({name: [*GRAPHTAP, "report", *options, "-o", out]})[name]
            print(f"  {name}: {out.stat().st_size / 1e6:.1f} MB,", end=" ")
            print(f"written in {seconds:.1f} s and {peak / 1e6:.0f} MB")
            page.goto(out.as_uri())
            times = {"open": page.evaluate("performance.now()")}
            times |= {what: page.evaluate(UNTIL_PAINTED.format(js)) for what, js in ACTIONS.items()}
            print("    " + ", ".join(f"{what} {ms:.0f} ms" for what, ms in times.items()))
