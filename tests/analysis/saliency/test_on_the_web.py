"""Models that give their own maps, in onnxruntime-web in Chromium.

`.ci/run` installs the package under `build/web`, and sets `GRAPHTAP_TEST_WEB`, which makes a skip a
failure.
"""

import functools
import http.server
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import graphtap as gt
from harness.onnx_models import randn, relative_error
from tests.analysis.saliency.test_detections import X, detector
from tests.render.conftest import browser  # noqa: F401

pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
ROOT = Path(__file__).resolve().parents[3]
PACKAGE = ROOT / "build/web/node_modules/onnxruntime-web/dist"
RUN = """async ([path, pixels, shape, classes]) => {
    const session = await ort.InferenceSession.create(path);
    const feeds = {[session.inputNames[0]]: new ort.Tensor("float32", pixels, shape)};
    if (classes) feeds.saliency_class = new ort.Tensor("int64", classes.map(BigInt));
    const {saliency} = await session.run(feeds);
    return [Array.from(saliency.data), saliency.dims];
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not PACKAGE.exists() or not (shutil.which("chromium") or shutil.which("chromium-browser")):
        stop = pytest.fail if os.environ.get("GRAPHTAP_TEST_WEB") else pytest.skip
        stop("needs Chromium, and onnxruntime-web as .ci/run installs it")
    folder = tmp_path_factory.mktemp("site")
    (folder / "ort").symlink_to(PACKAGE)
    (folder / "index.html").write_text('<script src="ort/ort.wasm.min.js"></script>')
    return folder


@pytest.fixture(scope="module")
def page(site, browser):  # noqa: F811
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        opened = browser.new_page()
        opened.goto(f"http://127.0.0.1:{server.server_port}/")
        yield opened
        server.shutdown()


@pytest.fixture
def check(site, page, tmp_path):
    """Compares a written model's map in the browser with an explanation's."""

    def compare(found, x, classes=None):
        name = f"{tmp_path.name}.onnx"
        found.save(site / name, class_input=classes is not None)
        heat, shape = page.evaluate(RUN, [name, x.ravel().tolist(), x.shape, classes])
        assert relative_error(np.reshape(heat, shape), found.map) < 1e-4

    return compare


@pytest.mark.parametrize(
    ("method", "classes"), [("gradcam", None), ("layercam", [1, 3]), ("gradient", None)]
)
@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_a_classifier(check, kind, method, classes):
    from tests.analysis.networks import exported

    x = randn(2, 3, 24, 32)
    check(gt.explain(exported(kind), x, method=method, target=classes), x, classes)


@pytest.mark.parametrize(("form", "classes"), [("joined", [1]), ("suppressed in the graph", None)])
def test_a_detector(check, form, classes):
    check(gt.explain(detector(form), X, detection=1), X, classes)


def test_a_detector_with_queries(check):
    from tests.analysis.saliency import test_transformer_detectors as queries

    check(gt.explain(queries.detector("detr")[1], queries.X, detection=1), queries.X)


def test_the_lines_in_the_manual(site, page, cnn):
    [lines] = re.findall(r"```js\n(.*?)```", (ROOT / "docs/explain.md").read_text("utf-8"), re.S)
    x = randn(1, 3, 32, 32)
    found = gt.explain(cnn, x)
    found.save(site / "explained.onnx")
    script = f"async pixels => {{ {lines} return Array.from(saliency.data); }}"
    assert (
        relative_error(np.array(page.evaluate(script, x.ravel().tolist())), found.map.ravel())
        < 1e-4
    )
