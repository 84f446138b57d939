"""Maps for one detection, and for a region of a segmenter."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnxruntime import quantization
from PIL import Image

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import parse, run_plain

UINT8 = quantization.QuantType.QUInt8
# Two squares of one class. The brighter scores higher.
BOXES = [[0, 20, 4, 24], [16, 8, 20, 12]]
X = np.zeros((1, 3, 32, 32), "f")
X[..., 20:24, 0:4], X[..., 8:12, 16:20] = 1, 0.8
_HEADS = """a = Conv <strides = [4, 4]> (x, patch) fine = Relu (a)
    b = Conv <strides = [2, 2]> (fine, pool) coarse = Relu (b)
    c = Conv (fine, head, bias) d = Conv (coarse, head, bias)
    c2 = Reshape (c, flat) d2 = Reshape (d, flat) logits = Concat <axis = 2> (c2, d2)
    scores = Sigmoid (logits) nothing = Mul (scores, zero) moved = ReduceMax (nothing, one)
    boxes = Add (anchors, moved)"""
_TURNED = "p = Transpose <perm = [0, 2, 1]> (boxes)"
OUTPUTS = {
    "joined": ("y", "y = Concat <axis = 1> (boxes, scores)"),
    "joined, a row each": (
        "y",
        "j = Concat <axis = 1> (boxes, scores) y = Transpose <perm = [0, 2, 1]> (j)",
    ),
    "apart": ("p, q", f"{_TURNED} q = Transpose <perm = [0, 2, 1]> (scores)"),
    "suppressed in the graph": (
        "kept_boxes, kept_scores, labels",
        f"""{_TURNED} kept = NonMaxSuppression (p, scores, ten, half, half)
        labels = Gather <axis = 1> (kept, second) rows = Gather <axis = 1> (kept, third)
        kept_scores = GatherND (scores, kept) kept_boxes = Gather <axis = 1> (p, rows)""",
    ),
    "suppressed, with each image's number": (
        "y",
        f"""{_TURNED} kept = NonMaxSuppression (p, scores, ten, half, half)
        numbers = Cast <to = 1> (kept)
        image, label, row = Split <axis = 1, num_outputs = 3> (numbers)
        pairs = Gather <axis = 1> (kept, outer) box = GatherND (p, pairs)
        flat_score = GatherND (scores, kept) score = Unsqueeze (flat_score, one)
        y = Concat <axis = 1> (image, box, label, score)""",
    ),
}


def detector(form="joined", same_box=(0, 0)):
    cells = [(x, y, x + s, y + s) for s in (4, 8) for y in range(0, 32, s) for x in range(0, 32, s)]
    cells[same_box[1]] = cells[same_box[0]]
    weights = {
        "patch": np.full((2, 3, 4, 4), 1 / 48, "f"),
        "pool": np.full((2, 2, 2, 2), 1 / 8, "f"),
        "head": np.float32([[0, 0], [8, 8]]).reshape(2, 2, 1, 1),
        "bias": np.float32([-12, -12]),
        "anchors": np.float32(cells).T[None],
        "flat": [0, 2, -1],
    }
    weights |= {"zero": np.float32(0), "half": np.float32([0.5]), "one": [1], "ten": [10]}
    outputs, end = OUTPUTS[form]
    text = f"g (float[N,3,32,32] x) => ({outputs}) {{ {_HEADS} {end} }}"
    return parse(text, weights=weights | {"second": 1, "third": 2, "outer": [0, 2]})


def peak_is_in(heat, box):
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    return box[0] <= column < box[2] and box[1] <= row < box[3]


@pytest.mark.parametrize("form", OUTPUTS)
def test_each_detection_has_its_own_box_and_map(form):
    found = gt.explain(detector(form), X)
    assert (found.method, found.layer) == ("layercam", "fine")
    assert (found.box.tolist(), found.target.tolist()) == (BOXES, [1, 1])
    np.testing.assert_allclose(found.score, 1 / (1 + np.exp([12 - 16, 12 - 12.8])), rtol=1e-4)
    assert all(map(peak_is_in, found.map, BOXES))


@pytest.mark.parametrize("method", ["layercam", "gradient", "integrated"])
def test_one_detection_of_each_image(method):
    found = gt.explain(detector(), np.concatenate([X, X[..., ::-1]]), detection=1, method=method)
    assert found.box.tolist() == [BOXES[1], [12, 8, 16, 12]]
    assert all(map(peak_is_in, found.map, found.box))


def test_a_score_of_the_coarse_scale_is_explained_on_every_scale_that_feeds_it():
    found = gt.explain(detector(), X, target="y[:, 5, 70]")
    assert set(found.layer.split(", ")) == {"fine", "coarse"}
    assert peak_is_in(found.map[0], BOXES[1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"detection": 50}, "there is no number 50"),
        ({"detection": -1}, "whole number"),
        ({"target": 2}, "there is no class 2"),
        ({"target": 0}, "0 detections of the class 0"),
        ({"detection": 0, "target": "y[:, 5, 0]"}, "goes with a class"),
        ({"target": "y[:, 5, 0]"}, "the map is empty"),
        ({"layer": "coarse"}, "gradient at 'coarse' is zero"),
    ],
)
def test_what_cannot_be_explained_is_named(options, words):
    with pytest.raises(gt.GraphtapError, match=words):
        gt.explain(detector(), X, **options)


def written(path, x, **more):
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    return run_plain(path, {"x": x, **more})["saliency"]


@pytest.mark.parametrize("form", OUTPUTS)
@pytest.mark.parametrize("number", [None, 1])
def test_a_written_detector_finds_its_detection_in_other_images(form, number):
    gt.explain(detector(form), X, detection=number).save("explained.onnx")
    x = np.concatenate([X[..., ::-1], X.swapaxes(2, 3)])[: 1 if "suppressed" in form else 2]
    expected = gt.explain(detector(form), x, detection=number or 0)
    np.testing.assert_allclose(written("explained.onnx", x), expected.map, rtol=1e-4, atol=1e-12)
    assert not written("explained.onnx", 0 * x).any()


def test_a_written_detector_refuses_a_batch_whose_detections_it_would_mix():
    gt.explain(detector("suppressed in the graph"), X).save("explained.onnx")
    with pytest.raises(Exception, match="cannot be reshaped"):
        written("explained.onnx", np.concatenate([X, X]))


def test_a_written_detector_passes_over_suppressed_boxes():
    x = X.copy()
    x[..., 20:24, 4:8] = 0.9
    # The box of that second cell is now the same as its brighter neighbour's.
    model = detector(same_box=(40, 41))
    found = gt.explain(model, x, detection=1)
    found.save("explained.onnx")
    assert found.box.tolist() == [BOXES[1]]
    np.testing.assert_allclose(written("explained.onnx", x), found.map, rtol=1e-4)


def test_a_written_detector_takes_a_class_for_each_image():
    gt.explain(detector(), X).save("explained.onnx", class_input=True)
    heat = written("explained.onnx", np.concatenate([X, X]), saliency_class=np.array([0, 1]))
    assert not heat[0].any()
    assert peak_is_in(heat[1], BOXES[0])


def test_the_detections_of_several_images_say_whose_they_are():
    found = gt.explain(detector(), np.concatenate([X, X * (X == 1)]))
    names = ["detection 0 of image 0", "detection 1 of image 0", "detection 0 of image 1"]
    assert [label.split(",")[0] for label in found.labels] == names
    with pytest.raises(gt.InputError, match="image 1 has 0 detections"):
        gt.explain(detector(), np.concatenate([X, 0 * X]))


def quantised(kind):
    onnx.save(onnx.shape_inference.infer_shapes(detector()), "float.onnx")
    if kind == "dynamic":
        quantization.quantize_dynamic("float.onnx", "int8.onnx", weight_type=UINT8)
        return "int8.onnx"
    batches = iter([{"x": 1.1 * X}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"activation_type": UINT8, "weight_type": UINT8, "op_types_to_quantize": ["Conv"]}
    quantization.quantize_static(
        "float.onnx", "int8.onnx", reader, quantization.QuantFormat[kind], **options
    )
    return "int8.onnx"


@pytest.mark.parametrize("kind", ["dynamic", "QDQ", "QOperator"])
def test_an_int8_detector(kind):
    found = gt.explain(quantised(kind), X)
    assert found.box[:2].tolist() == BOXES
    assert all(map(peak_is_in, found.map, BOXES))


def test_one_empty_map_of_several_is_a_warning():
    found = gt.explain(detector(), np.where(X == 1, 2, X))
    assert [heat.any() for heat in found.map] == [False, True]
    assert "Warning: the map of detection 0" in str(found)


def test_scores_that_were_quantised_with_the_boxes_are_refused():
    body = """c = Conv (x, w) flat = Reshape (c, rows) s = Sigmoid (flat)
        j = Concat <axis = 1> (flat, s)
        q = QuantizeLinear (j, step) y = DequantizeLinear (q, step)"""
    weights = {"w": np.ones((4, 3, 8, 8), "f"), "rows": [0, 4, -1], "step": np.float32(2.5)}
    with pytest.raises(gt.InputError, match="erase its scores"):
        gt.explain(parse(f"g (float[N,3,32,32] x) => (y) {{ {body} }}", weights=weights), X)


def test_a_class_is_named_as_for_a_classifier(tmp_path):
    onnx.save(detector(), "m.onnx")
    (tmp_path / "config.json").write_text('{"id2label": {"0": "dog", "1": "tabby, tabby cat"}}')
    assert gt.explain("m.onnx", X, target="Tabby").box.tolist() == BOXES


def test_a_classifier_has_no_detections(cnn):
    with pytest.raises(gt.InputError, match="not known as boxes and scores"):
        gt.explain(cnn, X, detection=0)


def test_a_second_head_with_four_outputs_is_no_box():
    body = """c = Conv (x, kernel) p = GlobalAveragePool (c) f = Flatten (p)
        logits = MatMul (f, ten) pose = MatMul (f, four)"""
    shapes = {"kernel": (2, 3, 3, 3), "ten": (2, 10), "four": (2, 4)}
    weights = {name: np.ones(shape, "f") for name, shape in shapes.items()}
    found = gt.explain(
        parse(f"g (float[N,3,32,32] x) => (logits, pose) {{ {body} }}", 18, weights), X
    )
    assert (found.method, found.box) == ("gradcam", None)


def segmenter():
    weights = {
        "patch": np.full((2, 3, 4, 4), 1 / 48, "f"),
        "head": np.eye(2, dtype="f")[..., None, None],
    }
    body = "a = Conv <strides = [4, 4]> (x, patch) features = Relu (a) y = Conv (features, head)"
    return parse(f"g (float[N,3,32,32] x) => (y) {{ {body} }}", weights=weights)


@pytest.mark.parametrize("region", [(17, 9), (14, 6, 24, 14)])
def test_a_segmenter_is_explained_at_a_point_or_in_a_region(region):
    found = gt.explain(segmenter(), X, region=region)
    assert peak_is_in(found.map[0], BOXES[1])
    assert found.score[0] == pytest.approx(0.8)
    with pytest.raises(gt.InputError, match="within the 32×32 pixels"):
        gt.explain(segmenter(), X, region=(40, 2))


def test_a_point_is_explained_where_a_sigmoid_has_saturated():
    model = segmenter()
    model.graph.node.append(onnx.helper.make_node("Sigmoid", ["y"], ["mask"]))
    model.graph.output[0].name = "mask"
    found = gt.explain(model, 100 * X, region=(17, 9))
    assert peak_is_in(found.map[0], BOXES[1])
    assert found.score[0] == pytest.approx(80)


def run(*words):
    result = CliRunner().invoke(main, ["explain", *words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_draws_the_box():
    onnx.save(detector(), "m.onnx")
    np.save("x.npy", X)
    printed = run("m.onnx", "-i", "x.npy", "--detection", "1", "-o", "map.png")
    assert "detection 1, class 1 at 69%" in printed
    assert "box 16, 8, 20, 12" in printed
    assert Image.open("map.png").width > 400


def test_the_command_writes_a_detector_without_an_input():
    onnx.save(detector(), "m.onnx")
    run("m.onnx", "--detection", "1", "-o", "explained.onnx")
    assert peak_is_in(written("explained.onnx", X)[0], BOXES[1])


def test_the_command_writes_a_model_without_an_input():
    onnx.save(segmenter(), "m.onnx")
    run("m.onnx", "-o", "explained.onnx")
    assert peak_is_in(run_plain("explained.onnx", {"x": X})["saliency"][0], BOXES[0])


@pytest.mark.parametrize(
    ("outputs", "end"),
    [
        ("y, side", "y = Sigmoid (c) side = Sigmoid (c)"),
        ("y", "s = Sigmoid (c) y = Squeeze (s, one)"),
        ("y", "r = Reshape (c, plane) y = Clip (r, low, high)"),
        ("y, side", "r = Reshape (c, steps) y = Softmax (r) side = Relu (r)"),
    ],
)
def test_a_mask_or_a_softmax_is_no_table_of_boxes(outputs, end):
    weights = {"w": np.full((1, 3, 1, 1), 1 / 3, "f"), "one": [1]}
    weights |= {"plane": [0, 32, 32], "steps": [0, 64, 16]}
    weights |= {"low": np.float32(0), "high": np.float32(1)}
    text = f"g (float[N,3,32,32] x) => ({outputs}) {{ c = Conv (x, w) {end} }}"
    assert gt.explain(parse(text, weights=weights), X, method="gradient").box is None
    with pytest.raises(gt.InputError, match="not known as boxes and scores"):
        gt.explain(parse(text, weights=weights), X, detection=0)


def test_a_detector_of_one_class_keeps_what_its_own_suppression_leaves(monkeypatch):
    end = f"""{_TURNED} own = Gather <axis = 1> (scores, one)
        kept = NonMaxSuppression (p, own, ten, all, half) pairs = Gather <axis = 1> (kept, outer)
        kept_boxes = GatherND (p, pairs) kept_scores = GatherND (own, kept)"""
    end = "all = Add (half, half) " + end
    monkeypatch.setitem(OUTPUTS, "one class", ("kept_boxes, kept_scores", end))
    # Both squares have one box here, and the graph's threshold of 1 suppresses nothing.
    found = gt.explain(detector("one class", same_box=(40, 20)), X)
    assert found.box.tolist() == [BOXES[0], BOXES[0]]
    assert gt.explain(detector("one class"), X * (X == 1)).box.tolist() == [BOXES[0]]


@pytest.mark.parametrize("form", [form for form in OUTPUTS if "suppressed" in form])
def test_the_rows_that_suppression_leaves_are_no_samples(form):
    model = gt.load(detector(form))
    assert model.source.axes.batch(model.source.values[list(model.outputs)[-1]]) is None


def test_a_head_that_pads_by_itself_is_explained_where_it_starts():
    text = """g (float[N,3,32,32] x) => (y) { a = Conv (x, w) fork = Relu (a)
        p = Pad <mode = "reflect"> (fork, pads) b = Conv (p, k) r = Relu (b)
        q = Pad <mode = "reflect"> (r, pads) y = Conv (q, k) }"""
    weights = {"w": np.ones((2, 3, 1, 1), "f"), "k": np.ones((2, 2, 3, 3), "f")}
    model = parse(text, weights=weights | {"pads": [0, 0, 1, 1] * 2})
    found = gt.explain(model, np.ones_like(X), region=(5, 9))
    assert found.layer == "fork"
    # Two 3×3 kernels reach two pixels to each side.
    assert np.argwhere(found.map[0])[[0, -1]].tolist() == [[7, 3], [11, 7]]
    assert gt.explain(model, X).layer == "r"


def test_a_point_is_explained_on_the_coarse_scales_of_a_decoder_too():
    text = """g (float[N,3,32,32] x) => (y) { a = Conv (x, w) fine = Relu (a)
        b = Conv <strides = [8, 8]> (fine, k) coarse = Relu (b) up = Resize (coarse, , eight)
        both = Add (fine, up) y = Conv (both, head) }"""
    weights = {"w": np.ones((2, 3, 1, 1), "f"), "k": np.ones((2, 2, 8, 8), "f")}
    weights |= {"head": np.ones((2, 2, 1, 1), "f"), "eight": np.float32([1, 1, 8, 8])}
    # The pixel is black. Its score comes from the square that shares its coarse cell.
    found = gt.explain(parse(text, weights=weights), X, region=(22, 14))
    assert found.layer == "both, coarse"
    assert found.map[0, 8:12, 16:20].all()
    assert not found.map[0, 20:24, 0:4].any()
    # Each scale peaks at 1, and a coarse cell's centre is half a pixel from the nearest four.
    assert found.map[0, 11, 19] == pytest.approx((15 / 16) ** 2)
