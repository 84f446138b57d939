"""`hidden_states` and `attentions` beyond decoders, and their names."""

import numpy as np
import pytest
import torch
import transformers
from onnx import helper

import graphtap as gt
from harness.architectures import export
from harness.onnx_models import CNN, build, parse, randn, run_plain

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 20}
GIVEN = {"attention_mask": torch.zeros(1, 1, 5, 5), "position_ids": torch.arange(5)[None]}


class LastState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, **GIVEN).last_hidden_state


@pytest.mark.parametrize("family", ["Bert", "GPTNeoX", "Gemma2", "OPT"])
def test_post_norm_parallel_sandwiched_and_reshaped_blocks(family):
    heads = {"num_key_value_heads": 1, "head_dim": 8} if family == "Gemma2" else {}
    heads |= {"ffn_dim": 24} if family == "OPT" else {}
    config = getattr(transformers, f"{family}Config")(num_attention_heads=2, **SIZES, **heads)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for weight in model.requires_grad_(False).parameters():
        weight += torch.randn_like(weight) * 0.2
    ids, wanted = torch.tensor([[3, 4, 5, 6, 7]]), ["hidden_states", "attentions"]
    export(LastState(model).eval(), ids, "model.onnx", "tracer")
    expected = model(ids, **GIVEN, **{f"output_{group}": True for group in wanted})
    loaded = gt.load("model.onnx")
    found = loaded.tap(wanted)(ids).values
    named = {f"{group}.{i}": x for group in wanted for i, x in enumerate(expected[group])}
    assert list(found) == list(named)
    for name, tensor in named.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-5)
    assert not loaded.tap([], patch={"hidden_states.-1": 0.0})(ids).outputs["y"].any()


def fused_gpt2():
    """Two blocks as ONNX Runtime's optimiser writes them, with biases in the fused sums."""

    def node(op, inputs, outputs, **attrs):
        return helper.make_node(op, inputs.split(","), outputs.split(","), domain=MS, **attrs)

    nodes = [
        node("EmbedLayerNormalization", "ids,,words,places,,scale,shift", "n0,index,h0"),
        node("Attention", "n0,qkv,qkv_bias", "a0", num_heads=2, unidirectional=1),
        node("SkipLayerNormalization", "a0,h0,scale,shift,bias", "n1,,,h1"),
        node("Attention", "n1,qkv,qkv_bias", "a1", num_heads=2, unidirectional=1),
        node("SkipLayerNormalization", "a1,h1,scale,shift,bias", "y"),
    ]
    shapes = {"words": (9, 8), "places": (9, 8), "qkv": (8, 24), "qkv_bias": (24,)}
    shapes |= dict.fromkeys(["scale", "shift", "bias"], (8,))
    weights = {name: randn(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    inputs = {"ids": (np.int32, ["batch", "tokens"])}
    return build(nodes, inputs, ["y", "h0", "h1"], weights, com_microsoft=1), weights


MS = "com.microsoft"


def test_sums_inside_fused_operators_can_be_read_and_patched():
    (proto, weights), ids = fused_gpt2(), np.array([[1, 2, 3]], np.int32)
    model, plain = gt.load(proto), run_plain(proto, {"ids": ids})
    found = model.tap(["hidden_states", "attentions"])(ids).values
    for layer, name in enumerate(["h0", "h1", "y"]):
        np.testing.assert_allclose(found[f"hidden_states.{layer}"], plain[name], atol=1e-4)
    np.testing.assert_allclose(found["attentions.1"].sum(-1), np.ones((1, 2, 3)), atol=1e-6)
    other = np.array([[7, 8, 4]], np.int32)
    embedded = weights["words"][other] + weights["places"][:3]
    patched = model.tap([], patch={"hidden_states.0": embedded})(ids).outputs["y"]
    np.testing.assert_allclose(patched, run_plain(proto, {"ids": other})["y"], atol=1e-4)


def test_names_numbers_wildcards_and_expressions(genai):
    model, expected = genai.model, genai.expected([5, 6]).hidden_states
    last = model.tap("hidden_states.-1")("a b").values
    np.testing.assert_allclose(last["hidden_states.-1"], expected[2], atol=1e-5)
    assert len(model.tap(["hidden_states.*", "hidden_states.1"])("a b").values) == 3
    step = {"step": "hidden_states.1 - hidden_states.0", "same": "hidden_states.1"}
    values = model.tap(step, reduce={"same": "last"})("a b").values
    np.testing.assert_allclose(values["step"], expected[1] - expected[0], atol=1e-5)
    np.testing.assert_allclose(values["same"], expected[1][:, -1], atol=1e-5)
    pooled = model.tap("hidden_states", reduce={"hidden_states": "mean"})("a b").values
    assert [x.shape for x in pooled.values()] == [(1, 24)] * 3
    grads = model.tap("hidden_states.1", grad="hidden_states.1[:, 0]")("a b").grads
    assert grads["hidden_states.1"].sum(-1).tolist() == [[24, 0]]
    assert not any(name.startswith("hidden") for name in model.tap()("a b").values)


def test_what_is_missing_is_named(genai):
    with pytest.raises(gt.NotFoundError, match=r"hidden_states\.0 to hidden_states\.2, and no 3"):
        genai.model.tap("hidden_states.3")
    with pytest.raises(gt.InputError, match="needs one tensor"):
        genai.model["hidden_states"]
    with pytest.raises(gt.NotFoundError, match="no such attention"):
        genai.model.tap("cross_attentions")
    with pytest.raises(gt.NotFoundError, match="no single chain of transformer blocks"):
        gt.load(CNN).tap("hidden_states")


def test_the_models_own_name_wins():
    model = gt.load(parse("g (float[2] x) => (float[2] hidden_states) { hidden_states = Neg(x) }"))
    assert model.tap("hidden_states")([1, 2]).values["hidden_states"].tolist() == [-1, -2]
