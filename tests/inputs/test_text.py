"""Texts become the inputs that transformers makes of them."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from graphtap.inputs.synthetic import run_on_synthetic
from graphtap.inputs.text import TextFitter, load_tokenizer, token_labels
from harness.onnx_models import parse, randn

TEXTS = ["a b c a b c c", "b", "c a b"]
PLAIN = """g (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[] y) {
    y = Gather (table, input_ids) }"""


def save_tokenizer(folder, config, length=None, side=None):
    words = {word: n for n, word in enumerate(["[UNK]", "a", "b", "c", "[PAD]", "<end>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if length:
        tokenizer.enable_truncation(length)
    if side:
        tokenizer.enable_padding(direction=side, pad_id=4, length=length)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]", **config}))
    return folder / "tokenizer.json"


def fitter(tokenizer, text=PLAIN, **weights):
    model = gt.load(parse(text, weights={"table": randn(6, 3), **weights}))
    return TextFitter(model.source, list(model.inputs), tokenizer)


@pytest.mark.parametrize(
    ("config", "stored"),
    [
        ({"padding_side": "left"}, {}),
        ({"padding_side": "left"}, {"side": "right"}),
        ({}, {"side": "left"}),
        ({"model_max_length": 5}, {"length": 2, "side": "right"}),
        ({"model_max_length": 2}, {"length": 5}),
        ({"model_max_length": 4, "truncation_side": "left"}, {}),
        ({"pad_token": "<end>"}, {"side": "right"}),
    ],
)
def test_the_configuration_is_followed_from_files_and_objects(config, stored, tmp_path):
    path = save_tokenizer(tmp_path, config, **stored)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    fitters = [fitter(path), fitter(reference)]
    expected = reference(TEXTS, padding=True, truncation=True)
    for each in fitters:
        for name, rows in each(TEXTS).items():
            assert_array_equal(rows, expected[name])


def test_a_class_that_pads_on_the_left_does_so_unasked(tmp_path):
    assert transformers.LlamaTokenizer.padding_side == "left"
    path = save_tokenizer(tmp_path, {"tokenizer_class": "LlamaTokenizerFast"})
    assert fitter(path)(["a", "b c"])["input_ids"][0].tolist() == [4, 1]


def test_a_fingerprint_changes_only_with_the_inputs(tmp_path):
    def hashed(config, text=PLAIN):
        return fitter(save_tokenizer(tmp_path, config), text).identity()

    bare = hashed({"pad_token": None})
    assert hashed({"padding_side": "right", "model_max_length": 1e30}) == bare
    assert hashed({"padding_side": "left"}) != bare
    unmasked = PLAIN.replace(", int64[N,T] attention_mask", "")
    assert hashed({"padding_side": "left"}, unmasked) == bare


# A mask's type and name, and how it hides the scores `s` of samples × queries × keys.
CONVENTIONS = {
    "float[N,T] attention_mask": "u = Unsqueeze (attention_mask, one) m = Add (s, u)",
    "float[N,1,T] bias": "m = Add (s, bias)",
    "bool[N,T] src_mask": "u = Unsqueeze (src_mask, one) m = Where (u, low, s)",
    "bool[N,T] keep": "u = Unsqueeze (keep, one) m = Where (u, s, low)",
    "int64[N] count": """size = Shape (input_ids) n = Gather (size, step)
        r = Range (zero, n, step) c = Unsqueeze (count, one) k = Less (r, c)
        u = Unsqueeze (k, one) m = Where (u, s, low)""",
}


@pytest.mark.parametrize(("mask", "hiding"), CONVENTIONS.items(), ids=CONVENTIONS)
def test_a_mask_is_filled_in_its_own_convention(mask, hiding, tmp_path):
    text = f"""g ({mask}, int64[N,T] input_ids) => (float[N,T,3] y) {{
        x = Gather (table, input_ids) t = Transpose <perm = [0, 2, 1]> (x) s = MatMul (x, t)
        {hiding} p = Softmax (m) y = MatMul (p, x) }}"""
    table = randn(6, 3)
    weights = {"table": table, "one": [1], "zero": 0, "step": 1, "low": np.float32(-1e9)}
    model = gt.load(parse(text, weights=weights))

    def attention(ids):
        scores = np.exp(table[ids] @ table[ids].T)
        return scores / scores.sum(1, keepdims=True) @ table[ids]

    made = TextFitter(model.source, list(model.inputs), save_tokenizer(tmp_path, {}))
    y = model.tap()({name: np.stack(rows) for name, rows in made(TEXTS).items()}).outputs["y"]
    assert_allclose(y[2, :3], attention([3, 1, 2]), atol=1e-5)
    assert made.identity() != made.tokenizer.to_str()

    inputs, result = run_on_synthetic(model.source, model.tap(), list(model.inputs), {})
    assert_allclose(result.outputs["y"][0], attention(inputs["input_ids"][0]), atol=1e-5)
    (found,) = model.source.axes.padding.masks
    assert found.real(inputs[found.name], 16).all()


def test_a_float_mask_known_only_by_name_gets_ones_and_zeros(tmp_path):
    text = PLAIN.replace("int64[N,T] attention_mask", "float[N,T] attention_mask")
    made = fitter(save_tokenizer(tmp_path, {}), text)
    assert_array_equal(made(["a", "b c"])["attention_mask"], [[1, 0], [1, 1]])
    assert made.identity() == made.tokenizer.to_str()


def test_a_version_of_tokenizers_with_another_interface_is_named(monkeypatch):
    monkeypatch.setattr("tokenizers.Tokenizer", object)
    with pytest.raises(gt.InputError, match="tokenizers<1"):
        load_tokenizer("tokenizer.json")


def test_tokens_that_share_a_character_are_labelled_with_it():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {piece: number for number, piece in enumerate(byte_level.alphabet())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    ids = tokenizer.encode("a東Пb").ids
    assert token_labels(tokenizer, ids) == ["a", "東¹", "東²", "東³", "П¹", "П²", "b"]
    assert token_labels(tokenizer, [*ids[:2], -1])[::2] == ["a", "-1"]
