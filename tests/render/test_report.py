"""The report, driven in headless Chromium."""

import io
import re

import numpy as np
import pytest
from PIL import Image

import graphtap as gt
from harness.mxnet_files import WEIGHTS, checkpoint, classifier
from harness.onnx_models import CNN, parse, randn, run_plain
from tests.render.commands import IMAGE, SCRIPT, command, hostile, written


def names(page):
    return page.locator("#tree .name").all_inner_texts()


def row(page, path):
    return page.locator(f'#tree [title="{path}"]')


def selected(page):
    return page.inner_text("#detail h3")


def tooltip(tile):
    tile.page.wait_for_function("tile => tile.title", arg=tile.element_handle())
    return tile.evaluate("tile => [tile.title, tile.title = ''][0]")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    np.save(folder / "x.npy", randn(2, 3, 32, 32))
    return written("report", CNN, folder / "cnn.html", "-i", folder / "x.npy", "--grad", "logits")


def test_the_tree_folds_and_unfolds(report, visit):
    page = visit(report)
    page.click("#fold")
    assert names(page) == ["model", "stem", "block", "pool", "fc"]
    row(page, "stem").locator(".toggle").click()
    assert names(page) == ["model", "stem", "conv", "relu", "block", "pool", "fc"]
    row(page, "stem").locator(".toggle").click()
    assert "conv" not in names(page)
    page.click("#unfold")
    assert {"conv", "conv1", "relu2"} < set(names(page))


def test_search_finds_layers_by_path_type_and_tensor(report, visit):
    page = visit(report)
    for words, found in [
        ("BLOCK conv", ["block.conv1", "block.conv2"]),
        ("linear", ["fc"]),
        ("conv0", ["stem.conv"]),
        ("(", ["stem.conv", "block.conv1", "block.conv2", "fc"]),
        ("op:Conv", ["stem.conv", "block.conv1", "block.conv2"]),
        ("block.*v?", ["block.conv1", "block.conv2"]),
        ("op:Re?u stem", ["stem.relu"]),
        ("nothing", []),
    ]:
        page.fill("#search", words)
        assert names(page) == found
    assert "Nothing matches" in page.inner_text("#tree")
    page.fill("#search", "block.conv2")
    page.press("#search", "Enter")
    assert selected(page) == "block.conv2"


def test_a_selected_layer_shows_its_numbers_histograms_and_feature_maps(report, visit):
    page = visit(report)
    row(page, "stem.relu").click()
    assert selected(page) == "stem.relu"
    assert page.locator("#detail .tiles.features .tile").count() == 8
    row(page, "fc").click()
    values, gradient = page.locator("#detail .card").first.locator(".histogram").all()
    logits = run_plain(CNN, {"image": randn(2, 3, 32, 32)})["logits"]
    assert f"std {logits.std():.3f}" in values.inner_text()
    bars = values.locator(".bars div").evaluate_all("bars => bars.map(bar => bar.title)")
    assert sum(int(bar.rpartition(": ")[2]) for bar in bars) == logits.size
    assert "mean 1" in gradient.inner_text()
    assert page.inner_text("#objective") == "of the sum of logits"
    assert "fc.weight" in page.inner_text("#detail")
    page.keyboard.press("ArrowUp")
    assert selected(page) == "pool"


def test_a_feature_map_enlarges_and_another_channel_can_be_chosen(report, visit):
    page = visit(report)
    row(page, "stem.relu").click()
    page.locator("#detail .tile").nth(2).click()
    assert page.inner_text("#viewer h3").endswith("channel 2")
    page.click('#viewer [aria-label="channel 5"]')
    values = gt.load(CNN).tap("relu0")({"image": randn(2, 3, 32, 32)}).values["relu0"][0, 5]
    assert page.locator(".colour-bar span").last.inner_text() == f"{values.max():.3g}"
    pixels = screenshot(page.locator("#viewer .map")).sum(-1)
    brightest = np.array(np.unravel_index(pixels.argmax(), pixels.shape)) + 5
    assert values[tuple(brightest * 16 // len(pixels))] == values.max() and len(pixels) > 500
    page.keyboard.press("Escape")
    assert not page.is_visible("#viewer")


def test_the_picture_and_the_charts_lead_to_layers(report, visit):
    page = visit(report)
    headings = page.locator("#charts h2").all_inner_texts()
    assert headings == ["Activations against depth", "Gradients against depth"]
    page.locator('#picture [data-layer="fc"] text').first.click()
    assert selected(page) == "fc"
    page.locator(".chart rect").first.click()
    assert selected(page) == "stem.conv"


def test_a_layer_has_a_link_and_a_list_can_be_copied(report, visit):
    page = visit(report)
    row(page, "stem.relu").click()
    row(page, "fc").click()
    assert page.url.endswith("#layer=fc")
    page.go_back()
    assert selected(page) == "stem.relu"
    page.reload()
    assert selected(page) == "stem.relu"
    page.fill("#search", "block.conv*")
    page.click("#tree .copy")
    page.fill("#search", "")
    page.keyboard.press("ControlOrMeta+v")
    assert page.input_value("#search") == "block.conv1 block.conv2"


def test_it_fits_a_phone_and_follows_dark_mode(report, visit):
    page = visit(report)
    page.emulate_media(color_scheme="dark")
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", paper))) < 50
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_attention_maps_name_their_tokens(tmp_path, visit):
    pytest.importorskip("torch")
    from tests.analysis import networks

    networks.write_tokenizer(tmp_path / "tokenizer.json")
    text = "a <script>alert(1)</script> film"
    page = visit(written("report", networks.exported("text"), tmp_path / "r.html", "--text", text))
    page.fill("#search", "layers.1.attention")
    page.press("#search", "Enter")
    heads = page.locator("#detail .tiles.attention .tile")
    assert heads.count() == 3
    assert f"Tokens: [CLS] {text} [SEP]" in page.inner_text("#detail")
    heads.first.hover(position={"x": 100, "y": 30})
    assert tooltip(heads.first).startswith("a (1) → [SEP] (4): ")
    heads.first.click()
    for axis in ("queries", "keys"):
        page.wait_for_selector(f"#viewer .{axis}")
        assert page.locator(f".{axis} span").all_inner_texts() == ["[CLS]", *text.split(), "[SEP]"]
    assert page.locator("#warnings .good").count() == 1


def one_head(folder, count):
    """A model with one head, `count` different words for it, and NumPy's attention on those."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{n}" for n in range(count)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "texts.csv").write_text(f"text\n{' '.join(words)}\nw1 w2\n")
    q, k = randn(count, 8), randn(count, 8, seed=1)
    text = """g (int64[N,T] input_ids) => (y) {
        a = Gather(q, input_ids) b = Gather(k, input_ids) t = Transpose<perm=[0,2,1]>(b)
        s = MatMul(a, t) [head] p = Softmax(s) y = MatMul(p, b) }"""
    weights = np.exp(q.astype(np.float64) @ k.T)
    model = parse(text, weights={"q": q, "k": k})
    return model, " ".join(words), weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(("count", "option"), [(48, "--text"), (150, "--data")])
def test_the_pointer_names_the_pair_that_it_is_on_and_its_weight(tmp_path, visit, count, option):
    model, text, weights = one_head(tmp_path, count)
    given = text if option == "--text" else tmp_path / "texts.csv"
    page = visit(written("report", model, tmp_path / "r.html", option, given))
    row(page, "head").click()

    def check(said, query, key):
        pair, _, weight = said.rpartition(": ")
        assert pair == f"w{query} ({query}) → w{key} ({key})"
        assert float(weight) == pytest.approx(weights[query, key], rel=5.1e-4)

    tile, strongest = (
        page.locator("#detail .tile"),
        np.unravel_index(weights.argmax(), (count,) * 2),
    )
    pixels = screenshot(tile)
    box = tile.bounding_box()
    # The brightest pixels are the strongest pair's, from its first corner to its last.
    brightest = np.argwhere((pixels == (0xFC, 0xFD, 0xB0)).all(-1))
    for y, x in (brightest[[0, -1]] + np.floor([box["y"], box["x"]])).tolist():
        page.mouse.move(x, y)
        pair = tuple(map(int, re.findall(r"\((\d+)\)", said := tooltip(tile))))
        check(said, *pair)
        assert weights[pair] > 0.98 * weights[strongest]
    tile.click()
    page.wait_for_selector("#viewer canvas")
    for axis in ("queries", "keys"):
        assert page.locator(f".{axis} span").all_inner_texts() == text.split()
    assert page.locator(".colour-bar span").last.inner_text() == f"{weights.max():.3g}"
    query, key = (page.locator(f".{a} span").nth(n) for a, n in (("queries", 31), ("keys", 40)))
    page.mouse.move(key.bounding_box()["x"] + 6, query.bounding_box()["y"] + 6)
    check(page.inner_text("#viewer output"), 31, 40)
    page.keyboard.press("ArrowDown")
    check(page.inner_text("#viewer output"), 32, 40)


def test_a_head_that_is_too_large_keeps_its_strongest_weights(tmp_path, visit, monkeypatch):
    monkeypatch.setattr("graphtap.analysis.report.thumbnails._MOST_WEIGHTS", 20)
    model, text, weights = one_head(tmp_path, 8)
    page = visit(written("report", model, tmp_path / "r.html", "--text", text))
    kept = np.array(
        page.evaluate("weightsOf(known.tensors.get('p').tiles.heads[0]).then(Array.from)")
    )
    floor = np.sort(weights, None)[-21]
    np.testing.assert_allclose(kept, np.where(weights > floor, weights, -1).ravel(), rtol=5.1e-4)
    row(page, "head").click()
    page.click("#detail .tile")
    assert f"at most {floor:.3g}, left out" in page.inner_text("#viewer[open] .legend")


def test_names_stay_text_and_a_warning_leads_to_its_layer(tmp_path, visit):
    page = visit(written("report", hostile(), tmp_path / "r.html"))
    assert page.inner_text("#warnings .bad").startswith(f"NaN in {SCRIPT}: ")
    page.click("#warnings .bad a")
    assert SCRIPT in page.inner_text("#detail")
    page.click("#unfold")
    for line in page.locator("#tree .row").all()[::-1]:
        line.click()
    page.fill("#search", "onerror")
    page.press("#search", "Enter")
    assert IMAGE in page.inner_text("#detail")
    assert "<script>" in page.locator("#picture svg").text_content()
    assert page.locator("script").count() == 2
    assert page.locator("img[onerror]").count() == 0


def screenshot(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"))


def test_an_overflow_comes_before_its_nan_and_neither_is_drawn_as_zero(tmp_path, visit):
    model = parse("""g (float[N,1,6,6] x) => (y) {
        [pool] p = MaxPool<kernel_shape=[1,1]>(x) [exp] e = Exp(p) [sub] y = Sub(e, e) }""")
    x = np.zeros((1, 1, 6, 6), np.float32)
    x[0, 0, 0, 0] = 100
    np.save(tmp_path / "x.npy", x)
    page = visit(written("report", model, tmp_path / "r.html", "-i", tmp_path / "x.npy"))
    first, second = page.locator("#warnings .bad").all_inner_texts()
    assert first.startswith("Infinity in e: 1 value is infinite. It starts here: Exp overflows")
    assert second == "NaN in y: 1 value is NaN. This follows from 'e'."
    assert page.locator(".chart .cross").count() == 2
    page.locator("#warnings .bad a").last.click()
    pixels = screenshot(page.locator("#detail .tile"))
    red, green, blue = pixels[5, 5]
    assert green > 2 * max(red, blue) and pixels[40, 40].max() < 50
    assert "Black is 0, green NaN" in page.inner_text("#detail")


def test_a_diffs_chart_shows_infinite_errors(tmp_path, visit):
    for name, k in (("a", 1), ("b", np.nan)):
        text = "g (float[N,8] x) => (y) { r = Relu(x) h = Mul(r, k) y = Neg(h) }"
        model = parse(text, weights={"k": np.float32(k)})
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
    command("diff", tmp_path / "a.onnx", tmp_path / "b.onnx", "-o", tmp_path / "d.html", status=1)
    page = visit(tmp_path / "d.html")
    assert page.locator(".chart .cross").count() == 2
    assert page.locator(".chart .faults text").text_content() == "∞"


def test_tokens_stay_text_in_an_explanation(tmp_path, visit):
    pytest.importorskip("torch")
    from tests.analysis import networks

    networks.write_tokenizer(tmp_path / "tokenizer.json")
    text = "good <script>alert(1)</script>"
    options = "--text", text, "--method", "gradient"
    page = visit(written("explain", networks.exported("text"), tmp_path / "e.html", *options))
    assert page.locator("span").all_inner_texts() == ["[CLS]", *text.split(), "[SEP]"]


def test_a_data_set_is_summed_up_with_the_gradients_of_its_loss(tmp_path, visit):
    for shade, name in enumerate(("cat/0", "cat/1", "dog/0")):
        (path := tmp_path / "photos" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (51 * shade,) * 3).save(path)
    options = "--data", tmp_path / "photos", "--loss", "cross-entropy"
    page = visit(written("report", CNN, tmp_path / "r.html", *options))
    assert "over 3 of the 3 samples in photos." in page.inner_text("body")
    assert str(tmp_path) not in page.content() and "`" not in page.inner_text("body")
    assert page.inner_text("#objective").endswith("cross-entropy between the labels and logits")
    values, gradient = page.locator("#detail .card").first.locator(".histogram").all_inner_texts()
    assert "mean 0.200" in values and "max 0.400" in values
    assert gradient.startswith("Gradient")


@pytest.mark.parametrize("weights", [WEIGHTS, None], ids=["checkpoint", "symbol"])
def test_an_mxnet_model_has_a_report_even_without_weights(tmp_path, visit, weights):
    model = checkpoint(tmp_path, classifier(), weights)
    page = visit(written("report", model, tmp_path / "r.html", "--shape", "data=1x2x5x5"))
    assert names(page) == ["model", "conv", "bn", "relu", "fc", "prob"]
    row(page, "conv").click()
    assert "output 1×3×5×5 · parameters 9" in page.inner_text("#detail")
    assert page.locator("#detail .histogram").count() == (3 if weights else 0)
    assert ("was not run" in page.inner_text("body")) == (weights is None)
