"""Texts become the inputs that transformers makes of them."""

import json

import pytest
import tokenizers
import transformers
from numpy.testing import assert_array_equal

import graphtap as gt
from graphtap.inputs.text import TextFitter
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
        return fitter(save_tokenizer(tmp_path, config), text).tokenizer.to_str()

    bare = hashed({"pad_token": None})
    assert hashed({"padding_side": "right", "model_max_length": 1e30}) == bare
    assert hashed({"padding_side": "left"}) != bare
    unmasked = PLAIN.replace(", int64[N,T] attention_mask", "")
    assert hashed({"padding_side": "left"}, unmasked) == bare
