import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from harness import decoders
from harness.onnx_models import parse, randn
from tests.decoders.conftest import ids_of
from tests.decoders.test_generate import RECURRENT


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_extract_takes_a_text_and_folds_the_caches(genai):
    shown = run("extract", genai.path, "--text", "a b", "-s", "model.layers.0")
    assert "present" not in shown and "--all shows 2 more: caches." in shown
    assert "present.1.key" in run("extract", genai.path, "--text", "a b", "-s", "present.*")
    assert "past_key" not in run("extract", genai.path)
    run("extract", genai.path, "--text", "a", "--chat", "-s", "hidden_states", "-o", "h.npz")
    expected = genai.expected(ids_of("<user> a <end> <bot>")).hidden_states[1]
    np.testing.assert_allclose(gt.open("h.npz").values["hidden_states.1"], expected, atol=1e-5)
    assert "and 4 caches" in repr(genai.model.tap([])("a"))


def test_generate_prints_the_text_first_and_then_each_step(genai):
    tokens = genai.greedy([5, 6], 3)
    words = [decoders.WORDS[token] for token in tokens]
    lines = run("extract", genai.path, "--text", "a b", "--generate", 3).splitlines()
    assert lines[0].split() == words and len(lines) == 6
    lens = "top=argmax(logits[:, -1], axis=-1)"
    common = ["extract", genai.path, "--text", "a b", "--generate", 3, "--compute", lens]
    steps = json.loads(run(*common, "--json"))["steps"]
    assert [step["results"]["top"] for step in steps] == tokens
    chances = genai.expected([5, 6, *tokens[:-1]]).logits[0, 1:].softmax(-1).amax(-1)
    np.testing.assert_allclose([step["probability"] for step in steps], chances, atol=1e-5)
    assert "Stored 3 steps" in run(*common, "-o", "run")
    assert gt.open("run").values["top"][:].tolist() == tokens


def test_a_state_is_stepped_through_a_file():
    onnx.save(parse(RECURRENT), "model.onnx")
    np.save("chunks.npy", chunks := randn(4, 3))
    words = ["--data", "chunks.npy", "--state", "next=h", "-i", "rate=1", "--json"]
    steps = json.loads(run("extract", "model.onnx", *words))["steps"]
    found = [step["results"]["y"] for step in steps]
    np.testing.assert_allclose(found, np.tanh(chunks.cumsum(0)), atol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--text a --seed 1", "Add `--generate N`"),
        ("--generate 2", "needs a prompt"),
        ("--generate 2 --text a -o x.npz", "stored in a folder"),
        ("--generate 2 --text a --workers 2", "--workers is for a data set"),
        ("--generate 2 --data x.npy", "prompts from `--text`"),
        ("--chat", "is for texts"),
        ("--state logits=input_ids", "needs steps"),
    ],
)
def test_options_that_do_not_fit_are_named(genai, words, message):
    assert message in run("extract", genai.path, *words.split(), status=2)


def test_summary_folds_equal_layers_and_knows_the_head_size(tmp_path):
    config = decoders.llama().config
    config.num_hidden_layers, config.head_dim = 12, 32
    decoders.write_genai(reference := transformers.LlamaForCausalLM(config), tmp_path)
    lines = run("summary", "model.onnx").splitlines()
    (row,) = (line for line in lines if line.startswith("model.layers."))
    # Each layer reads the two tables of rotary angles.
    count = sum(w.numel() for w in reference.model.layers.parameters()) + 12 * 2 * 48 * 16
    assert row.split()[:3] == ["model.layers.0-11", "12", "×"] and f" {count:,} " in row
    assert any("24 caches such as present.0.key float32 1×2×16×32" in line for line in lines)
    assert "model.layers.7" in run("summary", "model.onnx", "--depth", 2)
    assert gt.load("model.onnx").outputs["present.3.value"].shape[1::2] == (2, 32)


@pytest.mark.parametrize("layout", ["genai", "merged"])
def test_explain_explains_each_prompts_next_token(exported, layout):
    own, texts = exported(layout), ["a b c", "d"]
    for target in (None, "k"):
        found = gt.explain(own.model, texts, method="gradient", target=target)
        assert found.tokens == [text.split() for text in texts]
        for row, ids in enumerate(map(ids_of, texts)):
            x = own.reference.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
            logits = own.reference(inputs_embeds=x).logits[0, -1]
            token = int(logits.argmax()) if target is None else ids_of(target)[0]
            (grad,) = torch.autograd.grad(logits[token], x)
            np.testing.assert_allclose(found.map[row, : len(ids)], grad[0].norm(dim=-1), rtol=1e-3)
            assert found.labels[row] == f"next token {decoders.WORDS[token]!r} (id {token})"


def test_the_first_token_is_kept_if_the_attributions_do_not_add_up(genai):
    found = gt.explain(genai.model, "a b c", steps=1)
    kept = gt.explain(genai.model, "a b c", steps=1, baseline=np.array([[5, 0, 0]]))
    np.testing.assert_allclose(found.map, kept.map)
    assert found.map[0, 0] == 0 and any("keeps the first token" in note for note in found.notes)


def test_explain_and_report_take_ids_texts_and_selectors(genai):
    assert gt.explain(genai.model, np.array([[5, 6]]), steps=2).tokens == [["a", "b"]]
    assert gt.explain(genai.model, "a b", layer="hidden_states.1").map.shape == (1, 2)
    assert "is 'a', 'b'" in run("explain", genai.path, "--text", "a", "--target", "a b", status=2)
    run("report", genai.path, "--text", "a b", "--chat", "-o", "report.html")
    assert '"attention"' in Path("report.html").read_text(encoding="utf-8")
