"""Saliency beside Captum, and the report in a browser. The photo is one that scikit-learn ships."""

from __future__ import annotations

import shutil
import tempfile
import time
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

import numpy as np
from onnx import helper

import graphtap as gt
from harness.onnx_models import build
from tools.benchmarks.measuring import GRAPHTAP, check_same, whole
from tools.benchmarks.networks import _resnet_module, minilm_file, resnet_file

QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
ACTIONS = {
    "unfold the layers": "document.getElementById('unfold').click()",
    "their nodes too": "document.getElementById('unfold').click()",
    "select": "document.querySelector('#tree .row:last-of-type').click()",
    "pan by a pane": "graph.zoom.translateBy(graph.surface, 0, graph.size[1] / graph.view.k)",
    "fit": "graph.fit()",
    "search": "search.value = 'n'; search.dispatchEvent(new Event('input'))",
}
# The time until the result is painted, and the longest for which the page did not answer.
UNTIL_PAINTED = """async () => {{ const times = [performance.now()]; {};
    do {{
        await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
        times.push(performance.now());
    }} while (graph.work);
    const pauses = times.slice(1).map((time, at) => time - times[at]);
    return [times.at(-1) - times[0], Math.max(...pauses)]; }}"""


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


def _long_model(path: Path, has_layers: bool) -> Path:
    """6,000 nodes in residual blocks of random lengths, so that few share a layout."""
    random, nodes, block = np.random.default_rng(0), [], 0
    while len(nodes) < 6000:
        start, length = len(nodes), int(random.integers(4, 30))
        for at in range(start, start + length):
            joins = at > start + 1 and random.random() < 0.25
            op = "Add" if joins else str(random.choice(["MatMul", "Tanh", "Relu"]))
            second = [f"t{random.integers(start, at)}"] if joins else ["w"] * (op == "MatMul")
            scope = f"/stage.{block // 20}/block{block}/" * has_layers
            nodes.append(helper.make_node(op, [f"t{at}", *second], [f"t{at + 1}"], f"{scope}n{at}"))
        block += 1
    weights = {"w": np.eye(8, dtype=np.float32) / 2}
    path.write_bytes(build(nodes[:6000], {"t0": [1, 8]}, ["t6000"], weights).SerializeToString())
    return path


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
        page = playwright.chromium.launch(executable_path=path, args=QUIET.split()).new_page(
            viewport={"width": 1366, "height": 800}
        )
        for name, has_layers in (("6,000 nodes in layers", True), ("6,000 flat nodes", False)):
            runs[name] = [_long_model(Path(folder, f"{has_layers}.onnx"), has_layers)]
        for name, options in runs.items():
            seconds, peak = whole({name: [*GRAPHTAP, "report", *options, "-o", out]})[name]
            print(f"  {name}: {out.stat().st_size / 1e6:.1f} MB,", end=" ")
            print(f"written in {seconds:.1f} s and {peak / 1e6:.0f} MB")
            page.goto(out.as_uri())
            print(f"    open: {page.evaluate('performance.now()'):.0f} ms")
            page.locator("#explorer").scroll_into_view_if_needed()
            for what, script in ACTIONS.items():
                total, pause = page.evaluate(UNTIL_PAINTED.format(script))
                print(f"    {what}: {total:.0f} ms, with a pause of at most {pause:.0f} ms")
