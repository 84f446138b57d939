import json

import onnx
import pytest

import graphtap as gt
from graphtap.inputs.caches import cache_inputs, cache_outputs, cache_pairs
from harness.onnx_models import CNN, parse

ATTENDS = """
g (float[b,2,s,4] q, float[b,2,p,4] a, float[b,2,p,4] c)
=> (float[b,2,s,4] y, float[b,2,t,4] k, float[b,2,t,4] v) {
    k = Concat<axis=2>(a, q)
    v = Concat<axis=2>(c, q)
    t = Transpose<perm=[0,1,3,2]>(k)
    scores = MatMul(q, t)
    weights = Softmax(scores)
    y = MatMul(weights, v)
}"""


def renamed(text, **names):
    model = parse(text)
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
    return model


def stepping(past, present):
    text = "g (float[b,4,3] x, float[b,4,3] a) => (float[b,4,3] y) { y = Add(x, a) }"
    return renamed(text, a=past, y=present)


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.3.key", "present.3.key"),
        ("past_key_values.0.decoder.value", "present.0.decoder.value"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("past_0", "present_0"),
        ("past_key_self_0", "present_key_self_0"),
        ("past_key_0", "present_key_0"),
    ],
)
def test_exporters_names_are_paired(past, present):
    assert cache_pairs(gt.load(stepping(past, present)).source) == {present: past}


def test_the_graph_pairs_caches_whatever_their_names():
    source = gt.load(parse(ATTENDS)).source
    assert cache_pairs(source) == {"k": "a", "v": "c"}
    assert cache_inputs(source) == ["a", "c"]


def test_the_configuration_of_onnxruntime_genai_pairs_them(tmp_path):
    onnx.save(stepping("in.12", "out.12"), "model.onnx")
    assert not cache_pairs(gt.load("model.onnx").source)
    names = {"inputs": {"past_conv_names": "in.%d"}, "outputs": {"present_conv_names": "out.%d"}}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": names}}))
    assert cache_pairs(gt.load("model.onnx").source) == {"out.12": "in.12"}


def test_a_model_without_a_past_still_has_cache_outputs():
    source = gt.load(stepping("other", "present.0.key")).source
    assert (cache_pairs(source), cache_outputs(source)) == ({}, {"present.0.key"})


def test_other_models_have_none():
    joined = "g (float[b,n,3] a, float[b,m,3] c) => (float[b,t,3] y) { y = Concat<axis=1>(a, c) }"
    for model in (CNN, parse(joined), stepping("past_values", "present")):
        assert not cache_outputs(gt.load(model).source)
