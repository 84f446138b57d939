"""`Model.cut` and `Model.save`. Plain ONNX Runtime runs what they write."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphtap as gt
from harness.mxnet_files import IMAGES, WEIGHTS, checkpoint, classified, classifier
from harness.onnx_models import CNN, parse, randn, run_plain
from tests.analysis.tuning.networks import cnn, exported, named, pictures, stored, transformer

X = pictures(5)[0]


@pytest.fixture
def written(tmp_path):
    """Saves a model, checks the file, and runs it on its inputs in order."""

    def run(model, *inputs):
        model.save(tmp_path / "part.onnx")
        part = onnx.load(tmp_path / "part.onnx")
        onnx.checker.check_model(part, full_check=True)
        feeds = {info.name: x for info, x in zip(part.graph.input, inputs, strict=True)}
        return part, *run_plain(part, feeds).values()

    return run


@pytest.mark.parametrize(
    ("start", "to", "layers"),
    [
        (None, "block1", slice(1)),
        (None, "pool", slice(3)),
        ("block1", "block2", slice(1, 2)),
        ("block1", "fc", slice(1, 4)),
    ],
)
def test_a_part_computes_its_layers_and_holds_no_others(written, start, to, layers):
    net = cnn()
    x = net[: layers.start or 0](torch.tensor(X)).detach()
    part, found = written(gt.load(exported(net, X[:2])).cut(to=to, start=start), x.numpy())
    np.testing.assert_allclose(found, net[layers](x).detach(), atol=1e-5)
    own = {name: a for name, a in net[layers].state_dict().items() if a.is_floating_point()}
    assert {name: a.tobytes() for name, a in stored(part).items()} == {
        name: a.numpy().tobytes() for name, a in own.items()
    }


def test_the_second_half_of_a_transformer_reads_its_sizes_from_its_own_input(written):
    net, x = transformer(), randn(3, 5, 8)
    middle = net.encoder.layers[0](torch.tensor(x)).detach().numpy()
    _, found = written(gt.load(exported(net, x[:2])).cut("fc", start="encoder.layers.0"), middle)
    np.testing.assert_allclose(found, net(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "x", "layer", "positions"),
    [
        (cnn, X, "block2", (2, 3)),
        (cnn, X, "pool", ()),
        (transformer, randn(3, 5, 8), "encoder", (1,)),
        (lambda: named(conv=nn.Conv1d(2, 4, 1), act=nn.ReLU()), randn(3, 2, 7), "act", (2,)),
    ],
)
@pytest.mark.parametrize("opset", [14, 20])
def test_a_head_is_a_linear_layer_on_the_mean(written, make, x, layer, positions, opset):
    whole = gt.load(exported(make(), x[:2], opset_version=opset))
    _, features = written(whole.cut(layer), x)
    part, found = written(whole.cut(layer, head=7), x)
    weight, bias = (stored(part)[f"head.{role}"] for role in ("weight", "bias"))
    assert found.shape == (len(x), 7) and weight.std() > 0
    np.testing.assert_allclose(found, features.mean(positions) @ weight.T + bias, atol=1e-5)
    assert gt.load(part).layers["head"].parameters == ("head.weight", "head.bias")


def test_a_head_leaves_padding_out_of_its_mean(written):
    text = """g (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,4] y) {
        tokens = Gather(table, input_ids)
        mask = Cast<to=1>(attention_mask)
        column = Unsqueeze(mask, last)
        y = Mul(tokens, column)
    }"""
    table, ids, mask = randn(9, 4), np.array([[3, 4, 0]]), np.array([[1, 1, 0]])
    whole = gt.load(parse(text, weights={"table": table, "last": [-1]}))
    part, found = written(whole.cut("tokens", head=2), ids, mask)
    expected = stored(part)["head.weight"] @ table[[3, 4]].mean(0)
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


def test_a_head_of_an_old_model_runs(written):
    text = "g (float[N,3,2,2] x) => (float[N,3,2,2] y) { y = Relu(x) }"
    x = randn(2, 3, 2, 2)
    part, found = written(gt.load(parse(text, opset=6)).cut("y", head=2), x)
    expected = np.maximum(x, 0).mean((2, 3)) @ stored(part)["head.weight"].T
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_second_head_gets_a_name_of_its_own():
    twice = gt.load(CNN).cut("block", head=4).cut("head", head=2)
    shapes = [array.shape for array in twice.parameters["head*.weight"].get_list()]
    assert sorted(shapes) == [(2, 4), (4, 8)]


def test_cutting_leaves_the_model_whole():
    model, x = gt.load(CNN), randn(2, 3, 32, 32)
    model.cut("block", start="stem", head=2)
    found = model.tap("logits")(x).outputs["logits"]
    np.testing.assert_allclose(found, run_plain(CNN, {"image": x})["logits"], atol=1e-5)


def test_a_part_needs_no_file_of_its_source(tmp_path):
    (tmp_path / "old").mkdir()
    whole = tmp_path / "old" / "whole.onnx"
    onnx.save(onnx.load(CNN), whole, save_as_external_data=True, location="w", size_threshold=0)
    part, x = gt.load(whole).cut("logits"), randn(2, 3, 32, 32)
    for path in (whole, whole.with_name("w")):
        with pytest.raises(gt.InputError, match="would overwrite"):
            part.save(path)
    part.save(tmp_path / "part.onnx")
    found, expected = (run_plain(p, {"image": x})["logits"] for p in (tmp_path / "part.onnx", CNN))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("suffix", [".onnx", "-symbol.json"])
def test_the_halves_of_an_mxnet_model_give_the_whole(suffix, tmp_path):
    model = gt.load(checkpoint(tmp_path, classifier(), WEIGHTS), IMAGES)
    model.cut("relu").save(tmp_path / f"front{suffix}")
    model.cut("prob", start="relu").save(tmp_path / f"back{suffix}")
    (middle,) = gt.extract(tmp_path / f"front{suffix}", IMAGES).outputs.values()
    (found,) = gt.extract(tmp_path / f"back{suffix}", middle).outputs.values()
    np.testing.assert_allclose(found, classified(IMAGES), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("net-symbol.json", "would overwrite"),
        ("net-0000.params", "would overwrite"),
        ("net-0007.params", "would overwrite"),
        ("part.json", "Write to part-symbol.json"),
        ("later-symbol.json", "would be loaded in place of"),
    ],
)
def test_a_checkpoint_is_not_written_where_it_would_mislead(name, words, tmp_path):
    model = gt.load(checkpoint(tmp_path, classifier(), WEIGHTS), IMAGES)
    (tmp_path / "later-0003.params").touch()
    with pytest.raises(gt.InputError, match=words):
        model.cut("relu").save(tmp_path / name)


MISTAKES = {
    "(?s)'blok'.*block": {"to": "blok"},
    "not computed from": {"to": "stem", "start": "block"},
    "both an input and an output": {"to": "block", "start": "block"},
    "a connection goes round": {"to": "fc", "start": "block.conv1"},
    "number of the new layer's outputs": {"to": "block", "head": 0},
    "too large": {"to": "block", "head": 10**9},
    "name a layer": {"to": []},
}


@pytest.mark.parametrize(("words", "options"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named(words, options):
    with pytest.raises(gt.GraphtapError, match=words):
        gt.load(CNN).cut(**options)


def test_an_onnx_model_is_not_written_as_a_symbol(tmp_path):
    with pytest.raises(gt.InputError, match="is an ONNX model"):
        gt.load(CNN).save(tmp_path / "cnn-symbol.json")
