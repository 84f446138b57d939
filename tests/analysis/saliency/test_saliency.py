"""Grad-CAM, gradients and integrated gradients, against Captum."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import graphtap as gt
from graphtap.runs.runner import Runner
from harness.mxnet_files import IMAGES, WEIGHTS, checkpoint, classified, classifier
from harness.onnx_models import parse, randn, relative_error, run_plain

torch = pytest.importorskip("torch")
attr = pytest.importorskip("captum.attr")

from tests.analysis.networks import exported, network, write_tokenizer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_close(found, expected):
    expected = expected.detach().numpy()
    assert np.abs(expected).max() > 0
    assert relative_error(found, expected) < 1e-4


def explained(kind, **options):
    inputs = [x.numpy() for x in network(kind)[1]]
    names = ("input_ids", "attention_mask") if kind == "text" else ("x",)
    return gt.explain(exported(kind), dict(zip(names, inputs, strict=True)), **options)


@pytest.mark.parametrize(
    ("layer", "module"), [(None, "blocks.2.relu2"), ("stem", "stem"), ("blocks.0", "blocks.0")]
)
def test_gradcam_of_a_convolutional_network(layer, module):
    net, (x,) = network("cnn")
    found = explained("cnn", layer=layer, target=[1, 3])
    cam = attr.LayerGradCam(net, net.get_submodule(module))
    expected = cam.attribute(x, target=[1, 3], relu_attributions=True)
    assert found.method == "gradcam"
    assert_close(found.attribution, expected[:, 0])
    assert_close(found.map, attr.LayerAttribution.interpolate(expected, (24, 32), "bilinear")[:, 0])
    assert_close(found.score, net(x)[[0, 1], [1, 3]])


def test_gradcam_of_a_vision_transformer_looks_before_the_last_attention():
    net, (x,) = network("vit")
    found, norm, top = explained("vit"), net.layers[1].norm, net(x).argmax(1)
    values = attr.LayerActivation(net, norm).attribute(x)[:, 1:]
    grads = attr.LayerGradientXActivation(net, norm, multiply_by_inputs=False).attribute(x, top)
    expected = (values * grads[:, 1:].mean(1, keepdim=True)).sum(-1).relu().reshape(2, 3, 4)
    assert found.layer in gt.load(exported("vit")).layers["layers.1.norm"].outputs
    assert_array_equal(found.target, top)
    assert_close(found.attribution, expected)
    assert found.map.shape == (2, 24, 32)


def test_a_layer_after_the_last_attention_is_an_error():
    with pytest.raises(gt.GradientError, match="one before the last attention"):
        explained("vit", layer="layers.1")


def test_layercam_weighs_each_element_by_its_own_gradient():
    net, (x,) = network("cnn")
    found, layer = explained("cnn", method="layercam", layer="stem", target=1), net.stem
    grads = attr.LayerGradientXActivation(net, layer, multiply_by_inputs=False).attribute(x, 1)
    values = attr.LayerActivation(net, layer).attribute(x)
    assert_close(found.attribution, (grads.relu() * values).sum(1).relu())


@pytest.mark.parametrize(
    ("kind", "method"),
    [("cnn", "gradcam"), ("cnn", "layercam"), ("cnn", "gradient"), ("vit", "gradcam")],
)
def test_a_written_model_gives_its_own_map_in_a_plain_session(kind, method):
    net, (x,) = network(kind)
    found = explained(kind, method=method)
    found.save("top.onnx")
    found.save("chosen.onnx", class_input=True)
    assert {node.domain for node in onnx.load("top.onnx").graph.node} == {""}
    scores, heat = run_plain("top.onnx", {"x": x.numpy()}).values()
    assert_close(scores, net(x))
    assert relative_error(heat, found.map) < 1e-4
    heat = run_plain("chosen.onnx", {"x": x.numpy(), "saliency_class": np.array([1, 3])})[
        "saliency"
    ]
    assert relative_error(heat, explained(kind, method=method, target=[1, 3]).map) < 1e-4


@pytest.mark.parametrize(
    "head",
    [
        "y = Conv(features, v)",
        "s = Conv(features, v) p = Softmax<axis=1>(s) y = Slice(p, zero, one, one)",
        's = Conv(features, v) y = Resize<mode="linear">(s, , twice)',
        "p = GlobalAveragePool(features) s = Conv(p, v) y = Flatten(s)",
    ],
    ids=["segmenter", "detector", "enlarged", "classifier"],
)
def test_gradcam_looks_at_the_last_features_and_not_at_scores(head):
    body = "a = Conv(x, u) b = Relu(a) c = Conv(b, w) features = Relu(c)"
    weights = {"u": randn(4, 3, 1, 1), "w": randn(4, 4, 3, 3), "v": randn(2, 4, 1, 1)}
    weights |= {"zero": [0], "one": [1], "twice": np.float32([1, 1, 2, 2])}
    model = parse(f"g (float[N,3,8,8] x) => (y) {{ {body} {head} }}", weights=weights)
    assert gt.explain(model, randn(1, 3, 8, 8)).layer == "features"


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_input_gradients(kind):
    net, (x,) = network(kind)
    found = explained(kind, method="gradient", target=2)
    expected = attr.Saliency(net).attribute(x.clone(), target=2, abs=False)
    assert_close(found.attribution, expected)
    assert_close(found.map, expected.norm(dim=1))


@pytest.mark.parametrize(("kind", "baseline", "steps"), [("cnn", None, 7), ("vit", 0.25, 2)])
def test_integrated_gradients_and_their_completeness_error(kind, baseline, steps):
    net, (x,) = network(kind)
    found = explained(kind, method="integrated", target=4, steps=steps, baseline=baseline)
    expected, error = attr.IntegratedGradients(net).attribute(
        x, baseline, target=4, n_steps=steps, return_convergence_delta=True
    )
    assert_close(found.attribution, expected)
    assert_close(found.map, expected.sum(1))
    assert error.abs().max() > 1e-4
    assert_allclose(found.completeness_error, error, atol=1e-5)


def test_steps_rise_until_the_error_is_small_and_a_large_one_is_told():
    steep = parse(
        "g (float[N,1] x) => (y) { a = Sub(x, k) b = Mul(a, m) y = Tanh(b) }",
        weights={"k": np.float32(0.5), "m": np.float32(100)},
    )
    x = np.ones((1, 1), np.float32)
    assert "Warning: after 50 steps" in str(gt.explain(steep, x, steps=50))
    found = gt.explain(steep, x)
    assert_allclose(found.attribution, [[2]], rtol=0.01)
    assert not found.notes


def test_texts_are_explained_at_their_embeddings(tmp_path):
    net, _ = network("text")
    write_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "model.onnx").write_bytes(exported("text"))
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "sad", "1": "Glad"}}))
    texts = ["not a very good film", "bad film"]
    found = gt.explain(tmp_path / "model.onnx", texts, target="glad", steps=9)
    ids = torch.tensor([[1, 8, 4, 9, 5, 7, 2], [1, 6, 7, 2, 3, 3, 3]])
    padding = torch.where(ids < 3, ids, 3)
    expected, error = attr.LayerIntegratedGradients(net, net.words).attribute(
        ids, padding, 1, ((ids != 3).long(),), n_steps=9, return_convergence_delta=True
    )
    assert found.tokens == [f"[CLS] {text} [SEP]".split() for text in texts]
    assert found.labels == ("Glad (class 1)",) * 2
    assert_close(found.attribution, expected)
    assert_close(found.map, expected.sum(-1))
    assert_allclose(found.completeness_error, error, atol=1e-5)


def test_token_numbers_need_no_tokenizer():
    net, (ids, mask) = network("text")
    found = explained("text", method="gradient", target=0)
    method = attr.LayerGradientXActivation(net, net.words, multiply_by_inputs=False)
    assert_close(found.map, method.attribute(ids, 0, (mask,)).norm(dim=-1))
    assert found.tokens[1] == [str(i) for i in ids[1, :4].tolist()]


@pytest.mark.parametrize("method", ["gradcam", "gradient", "integrated"])
def test_bytes_with_channels_last_give_the_maps_of_floats_with_channels_first(method):
    body = "c = Conv(planes, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, v)"
    weights = {"w": randn(4, 3, 3, 3), "v": np.abs(randn(4, 2))}
    first = parse(f"g (float[N,3,6,9] planes) => (y) {{ {body} }}", weights=weights)
    convert = "floats = Cast<to=1>(x) planes = Transpose<perm=[0,3,1,2]>(floats)"
    last = parse(f"g (uint8[N,6,9,3] x) => (y) {{ {convert} {body} }}", weights=weights)
    x = np.random.default_rng(0).integers(0, 256, (2, 6, 9, 3), np.uint8)
    found = gt.explain(last, x, method=method)
    expected = gt.explain(first, np.float32(x.transpose(0, 3, 1, 2)), method=method)
    assert relative_error(found.map, expected.map) < 1e-5
    assert expected.map.any()
    assert_array_equal(found.images, x)


def test_an_mxnet_classifier_is_explained_before_its_softmax_unless_asked(tmp_path):
    path = checkpoint(tmp_path, classifier(), WEIGHTS)
    assert gt.explain(path, IMAGES).output == "fc_output"
    assert gt.explain(path, IMAGES).layer == "relu_output"
    found = gt.explain(path, IMAGES, target="prob_output[:, 1]", method="gradient")
    step = 1e-6 * randn(*IMAGES.shape, dtype=np.float64)
    rise = (classified(IMAGES + step) - classified(IMAGES - step))[:, 1] / 2
    assert_allclose((found.attribution * step).sum((1, 2, 3)), rise, rtol=1e-4)


def test_the_map_is_drawn_over_the_part_of_a_photo_that_scores(tmp_path):
    model = parse(
        "g (float[N,3,32,32] x) => (y) { c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) "
        "y = Flatten(p) }",
        weights={"w": np.float32([[1, -1, -1], [-1, -1, 1]]).reshape(2, 3, 1, 1)},
    )
    pixels = np.full((32, 32, 3), 90, np.uint8)
    pixels[:16, 16:] = 255, 0, 0
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    found = gt.explain(model, tmp_path / "photo.png", preprocess="imagenet")
    assert_array_equal(found.target, [0])
    assert_array_equal(found.images[0, [2, -2], -2], [(255, 0, 0), (90, 90, 90)])
    found.save(tmp_path / "map.png")
    light = np.asarray(Image.open(tmp_path / "map.png").convert("L"))
    height, width = light.shape
    rows, columns = (height // 4, 3 * height // 4), (5 * width // 8, 7 * width // 8)
    (upper_left, upper_right), lower = light[np.ix_(rows, columns)]
    assert upper_right > 2 * max(upper_left, *lower)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 5}, "the classes 0 to 4"),
        ({"target": -1}, "no class -1"),
        ({"target": [1, 2, 3]}, "2 samples, and 3 targets"),
        ({"target": 1.5}, "a class's number or name"),
        ({"target": "logit"}, "Nearest: logits"),
        ({"method": "lime"}, "There are: gradcam"),
        ({"method": "gradient", "layer": "stem"}, "is for the method gradcam"),
        ({"layer": "fc"}, "before the pooling"),
        ({"layer": "stemm"}, "Nearest: stem"),
        ({"steps": 0}, "from 1 to 5000"),
        ({"baseline": np.zeros(5)}, "the baseline has shape"),
    ],
)
def test_a_bad_request_is_named(options, message):
    with pytest.raises(gt.GraphtapError, match=message):
        explained("cnn", **options)


@pytest.mark.parametrize("target", [None, [1, 3], "logits[:, 1] - logits[:, 3]"])
@pytest.mark.parametrize("method", ["gradient", "gradcam"])
def test_a_class_takes_one_tap_and_one_run(monkeypatch, method, target):
    calls = []
    for owner, name in ((gt.Model, "tap"), (Runner, "run")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name), calls))
    explained("cnn", method=method, target=target)
    assert calls == ["tap", "run"]


def counted(function, calls):
    def wrapper(*args, **options):
        calls.append(function.__name__)
        return function(*args, **options)

    return wrapper


def test_a_segmenters_top_class_has_the_highest_total():
    model = parse("g (float[N,2,4,4] x) => (y) { y = Mul(x, x) }")
    x = np.ones((2, 2, 4, 4), "f")
    x[0, 0], x[0, 1, 0, 0], x[1, 1] = 2, 5, 3
    found = gt.explain(model, x, method="gradient")
    assert_array_equal(found.target, [0, 1])
    assert_array_equal(found.attribution, 2 * x * np.eye(2)[..., None, None])


def test_nan_is_refused_and_not_drawn():
    with pytest.raises(gt.GradientError, match="NaN"):
        gt.explain(exported("vit"), np.full((1, 3, 24, 32), np.nan, np.float32))


def test_samples_that_the_graph_does_not_show_are_measured_and_not_matched_by_size():
    # The Reshape's target is known only at run time, and the scores are classes × samples.
    text = """g (float[N,4] x) => (y) { z = MatMul(x, w) t = Transpose(z) s = Shape(t)
        f = Cast<to=1>(s) r = Round(f) i = Cast<to=7>(r) y = Reshape(t, i) }"""
    x, w = randn(3, 4), randn(4, 3, seed=1)
    model = gt.load(parse(text, weights={"w": w}))
    assert model.source.axes.batch(model.source.values["y"]) is None
    found = gt.explain(model, x, target="y[1]", method="gradient")
    np.testing.assert_allclose(found.score, (x @ w)[:, 1], rtol=1e-5)
