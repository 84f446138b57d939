"""The layer graph of report and diff pages, driven in headless Chromium."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import helper

import graphtap as gt
from harness.onnx_models import CNN, build, parse, randn, run_plain
from tests.render.commands import command, flat_transformer, written

IMAGE = randn(2, 3, 32, 32)
SVG = "{http://www.w3.org/2000/svg}"


def box(page, path, kind="box"):
    page.wait_for_function("() => !graph.work")
    at = page.evaluate("path => rows.findIndex(row => row.path === path)", path)
    return page.locator(f'#graph .{kind}[data-row="{at}"]')


def shown(page):
    """The paths of the boxes that are drawn."""
    page.wait_for_function("() => !graph.work")
    return page.locator("#graph .box").evaluate_all("all => all.map(b => rows[b.dataset.row].path)")


def value(page, path):
    return box(page, path).locator(".value").text_content()


def selected(page):
    return page.inner_text("#detail h3")


def links(page, side):
    return page.locator(f"#{side} a").all_inner_texts()


def saved(folder, name, model):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    np.save(folder / "x.npy", IMAGE)
    options = "-i", folder / "x.npy", "--grad", "logits", "--time"
    return written("report", CNN, folder / "cnn.html", *options)


@pytest.fixture(scope="module")
def diff(tmp_path_factory):
    """A port with one wrong weight. Both files have one name, in different folders."""
    folder, weights = tmp_path_factory.mktemp("diff"), flat_transformer(2)[1]
    a = saved(folder, "first/model.onnx", flat_transformer(2)[0])
    b = saved(folder, "second/model.onnx", flat_transformer(2, up1=weights["up1"] * 2)[0])
    command("diff", a, b, "-o", folder / "d.html", status=1)
    return folder / "d.html"


def test_it_unfolds_pans_and_zooms(report, visit):
    page = visit(report)
    page.click("#fold")
    assert shown(page) == ["image", "stem", "block", "pool", "fc", "logits"]
    box(page, "block").locator(".fold").click()
    assert {"block.conv1", "block.relu2"} < set(shown(page))
    box(page, "block", "frame-title").locator(".fold").click()
    box(page, "stem").dblclick()
    assert "stem.relu" in shown(page) and "block.conv1" not in shown(page)
    before = box(page, "stem.relu").bounding_box()
    page.mouse.move(before["x"] + 50, before["y"] + 10)
    page.mouse.down()
    page.mouse.move(before["x"] + 80, before["y"] + 50)
    page.mouse.up()
    moved = box(page, "stem.relu").bounding_box()
    assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((30, 40), abs=1)
    page.mouse.wheel(0, -250)
    page.wait_for_function("() => graph.view.k > 1.2")
    assert box(page, "stem.relu").bounding_box()["width"] > 1.3 * moved["width"]


def test_a_node_links_to_what_feeds_it_and_what_reads_it(report, visit):
    page = visit(report)
    box(page, "stem.relu").click()
    assert links(page, "sources") == ["stem.conv"]
    first, join = links(page, "readers")
    assert first == "block.conv1" and "Add" in join
    page.locator("#readers a").last.click()
    assert sorted(links(page, "sources")) == ["block.conv2", "stem.relu"]
    page.locator("#graph").press("ArrowDown")
    assert selected(page) == "block.relu2"
    page.go_back()
    assert selected(page) == "stem.relu"
    assert "chosen" in box(page, "stem.relu").get_attribute("class")


def test_arrows_join_the_boxes_that_the_model_joins_across_frames(report, visit):
    page = visit(report)
    page.click("#unfold")
    page.click("#unfold")
    page.click('[data-zoom="0"]')
    assert "logits" in shown(page)
    wires = page.locator("#graph .wire").evaluate_all("""all => all.map(wire =>
        [0, wire.getTotalLength()].map(at => wire.getPointAtLength(at).matrixTransform(
            wire.getScreenCTM())).map(({x, y}) => [x, y]))""")
    places = page.locator("#graph .box > rect").evaluate_all("""all => all.map(rect =>
        [rows[rect.parentNode.dataset.row], rect.getBoundingClientRect()]
    ).map(([row, rect]) => [row.source ?? row.path, rect.toJSON()])""")

    def touched(x, y, side):
        return [n for n, r in places if r["left"] < x < r["right"] and abs(r[side] - y) < 2]

    def ends(point):
        onward = [end for start, end in wires if np.allclose(start, point, atol=0.5)]
        return touched(*point, "top") or [name for end in onward for name in ends(end)]

    drawn = {(a, b) for start, end in wires for a in touched(*start, "bottom") for b in ends(end)}
    graph = gt.load(CNN).to_networkx()
    last = next(name for name in graph if not graph.out_degree(name))
    assert drawn == {*graph.edges, (last, "logits")}


def test_each_colouring_shows_its_values_and_has_a_legend(report, visit):
    page = visit(report)
    logits = run_plain(CNN, {"image": IMAGE})["logits"]
    assert float(value(page, "logits")) == pytest.approx(np.sqrt(np.mean(logits**2)), rel=6e-3)
    assert "root mean square" in page.inner_text("#legend")
    page.select_option("#colour", label="Gradient size")
    assert value(page, "logits") == "1"
    page.select_option("#colour", label="MACs")
    # Two samples of 8 × 16 × 16 outputs, each from 8 × 3 × 3 inputs.
    assert value(page, "block.conv1") == "295 k"
    fills = [
        box(page, path).locator("> rect").evaluate("rect => rect.style.fill")
        for path in ("stem.relu", "stem.conv", "block.conv1")
    ]
    light, middle, dark = (sum(map(int, re.findall(r"\d+", fill))) for fill in fills)
    assert light > middle > dark
    page.select_option("#colour", label="Time")
    assert re.fullmatch(r"[\d.]+ [µm]s", value(page, "block.conv1"))


def test_reload_keeps_the_layer_the_colour_and_what_is_unfolded(report, visit):
    page = visit(report)
    page.click("#fold")
    box(page, "block").locator(".fold").click()
    page.select_option("#colour", "gradient")
    box(page, "block.conv2").click()
    assert page.url.endswith("#layer=block.conv2&colour=gradient")
    before = shown(page), page.get_attribute("#scene", "transform")
    page.reload()
    assert (shown(page), page.get_attribute("#scene", "transform")) == before
    assert (selected(page), page.input_value("#colour")) == ("block.conv2", "gradient")


def test_the_graph_opens_where_a_nan_starts(tmp_path, visit):
    model = parse("""g (float[N,4] x) => (y) {
        ["/a/abs/Abs"] p = Abs(x) ["/a/neg/Neg"] n = Neg(p) ["/b/root/Sqrt"] r = Sqrt(n)
        ["/b/act/Tanh"] y = Tanh(r) }""")
    page = visit(written("report", model, tmp_path / "r.html"))
    assert page.input_value("#colour") == "nan"
    assert (value(page, "b.root"), value(page, "b.act")) == ("starts here", "not finite")
    assert box(page, "a.neg").locator(".value").count() == 0
    page.select_option("#colour", "activation")
    assert value(page, "b.act") == "NaN" and "NaN or infinite" in page.inner_text("#legend")
    assert page.locator("#colour option:disabled").all_inner_texts() == [
        "Gradient size (needs --grad or --loss)",
        "Time (needs --time)",
    ]


def test_a_nan_in_the_gradients_alone_is_told_from_one_in_the_values(tmp_path, visit):
    model = parse("g (float[N,4] x) => (y) { [zero] z = Sub(x, x) [root] r = Sqrt(z) y = Neg(r) }")
    page = visit(written("report", model, tmp_path / "r.html", "--grad", "y"))
    assert (value(page, "root"), value(page, "zero")) == ("starts here", "in gradient")
    assert "derivative of Sqrt 'root', which is infinite at zero" in page.inner_text("#warnings")


def test_it_works_in_a_notebooks_frame(tmp_path, visit):
    (path := tmp_path / "notebook.html").write_text(gt.report(CNN)._repr_html_(), "utf-8")
    frame = visit(path).frames[1]
    box(frame, "stem.relu").click()
    frame.locator("#readers a").first.click()
    assert selected(frame) == "block.conv1"


def test_a_layer_that_is_called_twice_is_drawn_in_both_places(tmp_path, visit):
    model = parse(
        """g (float[N,4] x) => (y) { ["/relu/Relu"] a = Relu(x) ["/fc/MatMul"] b = MatMul(a, w)
        ["/relu_1/Relu"] y = Relu(b) }""",
        weights={"w": randn(4, 4)},
    )
    page = visit(written("report", model, tmp_path / "r.html"))
    tops = [box(page, path).bounding_box()["y"] for path in ("/relu/Relu", "fc", "/relu_1/Relu")]
    assert tops == sorted(set(tops))


def test_search_takes_the_selectors_of_a_transformer(tmp_path, visit):
    page = visit(written("report", flat_transformer(3)[0], tmp_path / "r.html"))
    for words, found in [
        ("attentions", ["weights0", "weights1", "weights2"]),
        ("attentions.-1", ["weights2"]),
        ("hidden_states.?", ["h0", "h1", "h2", "h3"]),
        ("hidden_states.1", ["h1"]),
    ]:
        page.fill("#search", words)
        assert page.locator("#tree .name").all_inner_texts() == found
    page.press("#search", "Enter")
    assert "hit" in box(page, "h1").get_attribute("class")


def test_a_diffs_graph_opens_at_the_culprit(diff, visit):
    page = visit(diff)
    # The weight is doubled, so that step's result is off by its own size.
    assert value(page, "wide1") == "100%"
    page.click("#culprits a")
    assert selected(page) == "wide1" and page.url.endswith("#layer=wide1")
    assert "Culprit" in page.inner_text("#detail") and links(page, "readers") == ["active1"]
    page.select_option("#colour", label="Total error")
    assert value(page, "active1") == "100%" and value(page, "middle1") == "0"
    page.locator(".chart rect").first.click()
    assert selected(page) != "wide1"
    page.go_back()
    assert selected(page) == "wide1"


def test_a_diffs_page_copies_its_lists_and_shows_no_local_path(diff, visit):
    page = visit(diff)
    assert page.inner_text("h1") == "second/model.onnx against first/model.onnx"
    assert diff.parent.name not in page.content() and "`" not in page.inner_text("body")
    page.locator("p .copy").first.click()
    page.focus("#search")
    page.keyboard.press("ControlOrMeta+v")
    assert page.input_value("#search") == "wide1"


def test_two_recordings_are_a_chain_inside_their_layers(tmp_path, visit):
    tensors = {name: randn(4, 6, seed=at) for at, name in enumerate(["a.x", "a.y", "b.x"])}
    np.savez(tmp_path / "a.npz", **tensors)
    np.savez(tmp_path / "b.npz", **tensors | {"b.x": tensors["b.x"] * 1.25})
    command("diff", tmp_path / "a.npz", tmp_path / "b.npz", "-o", tmp_path / "d.html", status=1)
    page = visit(tmp_path / "d.html")
    assert value(page, "b.x") == "25%"
    box(page, "b.x").click()
    assert links(page, "sources") == ["a.y"]


@pytest.mark.parametrize("name", ["report", "diff"])
def test_on_a_phone_in_dark_mode_no_name_breaks_inside_a_word(name, request, visit):
    page = visit(request.getfixturevalue(name))
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator("#graph .box").nth(1).dispatch_event("click")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    broken = page.evaluate("""() => {
        const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
        for (let text; text = walker.nextNode();) {
            if (text.parentNode.closest("script, svg")) continue;
            for (const word of text.data.matchAll(/[a-z0-9]+/gi)) {
                const range = new Range();
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                const lines = new Set([...range.getClientRects()].map(rect => rect.top));
                if (lines.size > 1) found.push(word[0]);
            }
        }
        return found;
    }""")
    assert broken == []
    ink = page.locator("#graph .wire").first.evaluate("wire => getComputedStyle(wire).stroke")
    assert min(map(int, re.findall(r"\d+", ink))) > 100


def test_a_chart_names_its_layers_and_saves_as_svg_that_stands_alone(report, visit, tmp_path):
    page = visit(report)
    with page.expect_download() as download:
        page.locator("#charts .save").first.click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    svg = ElementTree.parse(path).getroot()
    texts = {item.text for item in svg.iter(f"{SVG}text")}
    assert {"stem.conv", "fc", "root mean square", "largest magnitude"} < texts
    strokes = "all => all.map(line => getComputedStyle(line).stroke)"
    on_page = page.locator("#charts svg").first.locator("polyline").evaluate_all(strokes)
    assert visit(path).locator("polyline").evaluate_all(strokes) == on_page


def test_6000_nodes_without_layers_unfold_and_draw_only_what_is_in_view(tmp_path, visit):
    nodes = [
        helper.make_node("Add", [f"t{i}", f"t{i - 2}"], [f"t{i + 1}"], f"n{i}")
        if i % 3 == 2
        else helper.make_node("Sin", [f"t{i}"], [f"t{i + 1}"], f"n{i}")
        for i in range(6000)
    ]
    out = written("report", build(nodes, {"t0": [1, 8]}, ["t6000"]), tmp_path / "r.html")
    assert out.stat().st_size < 5e6
    page = visit(out)
    assert page.locator("#explorer *").count() < 1000
    page.click("#unfold")
    page.locator("#tree").evaluate("tree => tree.scrollTop = tree.scrollHeight")
    page.wait_for_selector('#tree [title="n5999"]')
    page.fill("#search", "n")
    assert page.locator("#tree .row").count() == 300
    page.fill("#search", "n5999")
    page.press("#search", "Enter")
    assert "t6000" in page.inner_text("#detail") and links(page, "sources") == ["n5998", "n5996"]
    assert "n5999" in shown(page) and len(shown(page)) < 100
    page.click('[data-zoom="0"]')
    assert 0 < page.locator("#graph *").count() < 2000
