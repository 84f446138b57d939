"""The figures of `graphtap draw`."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx import helper

from harness.mxnet_files import SHARED
from harness.onnx_models import CNN, build, parse, randn
from tests.render.commands import flat_transformer, hostile, written

pytest.importorskip("torch")

from tests.analysis.networks import exported

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def draw(tmp_path):
    return lambda *given: ElementTree.parse(
        written("draw", given[0], tmp_path / "net.svg", *given[1:])
    ).getroot()


def texts(svg):
    return [item.text for item in svg.iter(f"{SVG}text")]


def front_face(svg, layer):
    """Its width and height."""
    face = svg.find(f"{SVG}g[@data-layer='{layer}']/{SVG}polygon")
    corners = [map(float, point.split(",")) for point in face.get("points").split()]
    return [max(along) - min(along) for along in zip(*corners, strict=True)]


def test_a_convolutional_network_has_shapes_and_folded_repeats(draw):
    assert texts(draw(exported("cnn"))) == [
        *("x", "3×24×32"),
        *("conv 5×5", "8×12×16", "stride 2"),
        *("max 2×2", "8×6×8", "stride 2"),
        *("conv 3×3", "8×6×8", "conv 1×1", "8×6×8"),
        *("avg pool", "8×1×1", "dense", "5"),
        *("blocks  × 3", "logits"),
    ]


def test_blocks_grow_with_channels_and_with_resolution(draw):
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["thin"], "thin"),
        helper.make_node("Conv", ["thin", "b"], ["thick"], "thick"),
        helper.make_node("MaxPool", ["thick"], ["y"], "small", kernel_shape=[4, 4], strides=[4, 4]),
    ]
    weights = {"a": randn(8, 3, 1, 1), "b": randn(64, 8, 1, 1)}
    svg = draw(build(nodes, {"x": [1, 3, 32, 32]}, ["y"], weights))
    thin, thick, small = (front_face(svg, layer) for layer in ("thin", "thick", "small"))
    assert thin[0] < thick[0] == pytest.approx(small[0], abs=0.2)
    assert small[1] < thick[1] == pytest.approx(thin[1], abs=0.2)


def test_a_skip_goes_over_its_blocks_and_names_what_is_on_it(draw):
    text = """g (float[1,4,8,8] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, w)
        b = Conv<pads=[1,1,1,1], dilations=[1,1]>(a, w) c = Conv(x, v) y = Add(b, c) }"""
    svg = draw(parse(text, weights={"w": randn(4, 4, 3, 3), "v": randn(4, 4, 1, 1)}))
    places = {t.text: (float(t.get("x")), float(t.get("y"))) for t in svg.iter(f"{SVG}text")}
    assert places["x"][0] < places["conv 1×1"][0] < places["y"][0]
    assert places["conv 1×1"][1] < places["y"][1] < places["conv 3×3"][1]


def test_a_side_output_has_its_own_shape(draw):
    text = """g (float[1,4,8,8] x) => (y, side) { a = Conv(x, w) b = Conv(a, w) y = Conv(b, w)
        c = Conv(a, v) side = Flatten(c) }"""
    svg = draw(parse(text, weights={"w": randn(4, 4, 3, 3), "v": randn(2, 4, 1, 1)}))
    assert "side: 72 (through conv 1×1)" in texts(svg)


def test_a_transformer_is_a_block_diagram_with_one_layer_for_all(draw):
    svg = draw(exported("text"), "--dim", "length=7")
    tops = {item.text: float(item.get("y")) for item in svg.iter(f"{SVG}text")}
    order = ["input_ids", "Embedding 30→12", "Attention heads=3", "Linear 12→20", "logits"]
    assert sorted(order, key=tops.__getitem__) == order
    assert texts(svg).count("Attention heads=3") == 1
    assert {"layers.0-2  × 3", "words · 7×12"} < set(tops)


def pyramid():
    """A feature pyramid without layer names, whose skips pass over most of it."""
    lines, weights, last = [], {}, "x"
    for level in range(5):
        for at in range(4):
            name, size = f"c{level}_{at}", 1 + 2 * (at % 3)
            weights[f"w{name}"] = randn(4, 4, size, size)
            window = f"pads={[size // 2] * 4}, strides={[1 + (at == 0)] * 2}"
            lines += [f"{name} = Conv<{window}>({last}, w{name}) r{name} = Relu({name})"]
            last = f"r{name}"
    for level in reversed(range(4)):
        lines += [f"u{level} = Resize({last}, , twice) s{level} = Add(u{level}, rc{level}_3)"]
        last = f"s{level}"
    text = f"g (float[1,4,64,64] x) => ({last}) {{ {' '.join(lines)} }}"
    return parse(text, weights=weights | {"twice": np.float32([1, 1, 2, 2])})


@pytest.mark.parametrize("style", ["perspective", "blocks"])
def test_a_pyramid_fits_a_page(draw, style):
    svg = draw(pyramid(), "--style", style)
    assert int(svg.get("width")) < 1050 and int(svg.get("height")) < 1400
    assert not any("layers" in text for text in texts(svg))
    if style == "perspective":
        # A skip between two rows has one letter at each end.
        assert texts(svg).count("A") == 2
    else:
        assert texts(svg).count("Conv ×4") == 5


def test_a_transformer_without_layer_names_has_its_blocks_named(draw):
    found = [text for text in texts(draw(flat_transformer(5)[0])) if not text[0].isdigit()]
    assert "Transformer  × 5" in found and "Linear + Relu 8→16" in found
    assert [text.split()[0] for text in found].count("Attention") == 1


def test_an_encoder_decoders_caches_are_one_block(draw):
    kinds = itertools.product(range(2), ("encoder", "decoder"), ("key", "value"))
    caches = {f"past.{layer}.{side}.{part}": [1, 4] for layer, side, part in kinds}
    svg = draw(build([helper.make_node("Sum", list(caches), ["y"])], caches, ["y"]))
    assert [text for text in texts(svg) if "past" in text] == ["past.* (8)"]


def test_style_and_depth_choose(draw):
    assert "conv 3×3" in texts(draw(CNN))
    assert "Conv 3→8, kernel=3×3, stride=2" in texts(draw(CNN, "--style", "blocks"))
    assert {"stem", "block"} < set(texts(draw(CNN, "--depth", 1)))
    assert "conv 8×8" in texts(draw(exported("vit"), "--style", "perspective"))


@pytest.mark.parametrize("style", ["perspective", "blocks"])
def test_names_stay_text(draw, style):
    svg = draw(hostile(), "--style", style)
    assert "<script>" in texts(svg)
    drawn = {"svg", "title", "g", "rect", "polygon", "path", "text"}
    assert {item.tag.removeprefix(SVG) for item in svg.iter()} <= drawn
    assert not any(name.startswith("on") for item in svg.iter() for name in item.attrib)


@pytest.mark.parametrize("style", ["perspective", "blocks"])
@pytest.mark.parametrize(
    "name", ["cnn", "vit", "text", "mtcnn_det2", "lffd_plate_small", "squeezenet_v1_2"]
)
def test_in_a_browser_no_labels_overlap_or_leave_the_figure(tmp_path, visit, name, style):
    model = SHARED / name / "model-symbol.json" if "_" in name else exported(name)
    if "_" in name and not SHARED.is_dir():
        pytest.skip("../shared/mxnet is absent")
    page = visit(written("draw", model, tmp_path / "net.svg", "--style", style))
    whole, *labels = page.evaluate(
        """[...document.querySelectorAll("svg, text")].map(item =>
            ({text: item.textContent, ...item.getBoundingClientRect().toJSON()}))"""
    )
    assert len(labels) > 8
    for label in labels:
        assert whole["left"] <= label["left"] and label["right"] <= whole["right"], label
        assert whole["top"] <= label["top"] and label["bottom"] <= whole["bottom"], label
    for a, b in itertools.combinations(labels, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        # A line's box is a little taller than its letters.
        assert across <= 0 or down < 2, (a["text"], b["text"])
