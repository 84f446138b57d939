"""`diff` of two decoders, against transformers' own logits."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import graphtap as gt
from harness import decoders
from tests.decoders.conftest import ids_of
from tests.decoders.test_commands import run


@pytest.fixture(scope="module")
def damaged(exported, tmp_path_factory):
    """The Llama with noise in one weight, and its file."""
    model, folder = copy.deepcopy(exported("genai").reference), tmp_path_factory.mktemp("damaged")
    weight = model.model.layers[1].mlp.down_proj.weight
    weight += 0.15 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    decoders.write_genai(model, folder)
    return model, folder / "model.onnx"


def expected_steps(own, other, text, count):
    """A's tokens, B's choices along them, and each step's KL divergence."""
    prompt = ids_of(text)
    tokens = own.greedy(prompt, count)
    tokens = tokens[: tokens.index(1) + 1] if 1 in tokens else tokens
    ids = torch.tensor([prompt + tokens[:-1]])
    a, b = (m(ids).logits[0, len(prompt) - 1 :].log_softmax(-1) for m in (own.reference, other))
    return tokens, b.argmax(-1).tolist(), (a.exp() * (a - b)).sum(-1).tolist()


def test_b_follows_the_tokens_of_a(genai, damaged):
    tokens, chosen, divergences = expected_steps(genai, damaged[0], "a b c", 10)
    differs = np.not_equal(tokens, chosen)
    assert 0 < differs.sum() < len(tokens)
    found = gt.diff(genai.model, damaged[1], "a b c", generate=10, metric="kl")
    steps = found.generation.tokens
    assert [x.token_a for x in steps] == tokens and [x.token_b for x in steps] == chosen
    np.testing.assert_allclose([x.kl_divergence for x in steps], divergences, rtol=1e-3)
    assert found.score == pytest.approx(np.mean(divergences), rel=1e-3)
    assert found.generation.kl_divergence == pytest.approx(found.score)
    assert found.generation.top1_agreement == pytest.approx(1 - differs.mean())
    first = differs.argmax()
    a, b = (decoders.WORDS[own[first]] for own in (tokens, chosen))
    assert found.verdict.endswith(f"They part at step {first}: A chooses {a!r}, and B {b!r}.")
    assert [x.node for x in found.culprits] == ["/model/layers.1/mlp/down_proj/MatMul"]


def test_the_command_takes_texts_and_data_sets(genai, damaged):
    texts, common = ["a b c", "d"], ["diff", genai.path, damaged[1], "--generate", 4]
    expected = [kl for x in texts for kl in expected_steps(genai, damaged[0], x, 4)[2]]
    Path("prompts.csv").write_text("text\na b c\nd\n")
    for words in (["--text", texts[0], "--text", texts[1]], ["--data", "prompts.csv"]):
        found = json.loads(run(*common, *words, "--json", status=1))["generation"]
        np.testing.assert_allclose([x["kl_divergence"] for x in found["tokens"]], expected, 1e-3)
    shown = run(*common, "--text", "a", "--chat", "--tolerance", 9, "-o", "diff.html")
    (token, *_), _, _ = expected_steps(genai, damaged[0], "<user> a <end> <bot>", 1)
    assert f"A writes ' {decoders.WORDS[token]}" in shown
    assert 'id="tokens"' in Path("diff.html").read_text(encoding="utf-8")
    assert "Drift: logits differs" in run(*common[:3], "--text", "a b", status=1)


@pytest.mark.parametrize(("a", "b"), [("dynamo", "genai"), ("uncached", "merged")])
def test_other_layouts_of_one_model_match(exported, a, b):
    a, b = exported(a).model, exported(b).model
    found = gt.diff(a, b, "a b", generate=3)
    assert found.match and found.verdict.endswith("B chooses every token that A does.")
    assert gt.diff(a, b, ["a b c", "d"]).match


def test_a_fault_in_the_branch_for_later_steps_is_found(exported):
    own = exported("merged")
    model = onnx.load(own.path)
    (later,) = (x.g for x in model.graph.node[0].attribute if x.name == "then_branch")
    node = next(node for node in later.node if node.op_type == "Softmax")
    node.attribute[0].i = 1
    onnx.save(model, "b.onnx")
    once = gt.diff(own.model, "b.onnx", "a b c")
    assert once.match and "No step read a cache" in once.verdict
    found = gt.diff(own.model, "b.onnx", "a b c", generate=3)
    assert not found.match and node.name in found.culprits[0].node
    assert "both on A's cache" in found.notes[0]


def test_decoders_that_read_an_encoder(exported):
    folder = exported("t5").path.parent
    inputs = {"input_ids": [[0], [0]], "encoder_hidden_states": torch.randn(2, 4, 24).numpy()}
    for name in ("model.onnx", "decoder_with_past_model.onnx"):
        found = gt.diff(folder / name, folder / name, inputs, generate=3)
        assert found.match and len(found.generation.texts) == 2


def test_what_cannot_be_followed_is_named(genai):
    shutil.copy(genai.path, "model.onnx")
    decoders.save_tokenizer(Path(), decoders.WORDS[::-1])
    for b, inputs, count, message in [
        ("model.onnx", "a", 2, "number their tokens differently"),
        ({"logits": np.ones(3)}, "a", 2, "a recording cannot generate"),
        (genai.model, None, 2, "needs a prompt"),
        (genai.model, "a", 0, "tokens from 1"),
        (genai.model, "prompts.csv", 2, "prompts.csv"),
    ]:
        with pytest.raises(gt.InputError, match=message):
            gt.diff(genai.model, b, inputs, generate=count)
