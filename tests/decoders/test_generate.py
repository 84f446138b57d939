import shutil

import numpy as np
import pytest

import graphtap as gt
from graphtap.engines.onnxruntime.session import Session
from graphtap.runs.token_choice import Sampling, TokenChooser
from harness import decoders
from harness.onnx_models import CNN, parse, randn
from tests.decoders.conftest import ids_of


@pytest.fixture
def tap(genai):
    return genai.model.tap("hidden_states.1")


def test_the_text_is_that_of_the_new_tokens(genai, tap):
    made = tap.generate("a b c", max_new_tokens=3)
    expected = genai.greedy(ids_of("a b c"), 3)
    assert made.text == "".join(f" {decoders.WORDS[token]}" for token in expected)
    assert [step.values["hidden_states.1"].shape[1] for step in made.steps] == [3, 1, 1]
    assert tap.generate(ids_of("a b c"), 3).text == made.text
    assert tap.generate(np.array([ids_of("a b c")]), 3).text == [made.text]


def test_each_prompt_stops_at_its_own_end_token(genai, tap):
    prompts = ["a b c", "d"]
    free = [genai.greedy(ids_of(prompt), 6) for prompt in prompts]
    end = free[0][1]
    made = tap.generate(prompts, 6, stop=decoders.WORDS[end])
    expected = [row[: row.index(end) + 1] if end in row else row for row in free]
    assert len(expected[0]) < len(expected[1]) == len(made.steps)
    assert [row.tolist() for row in made.tokens] == expected


def test_the_configured_end_token_ends_it_once_nothing_is_forced(tap):
    assert tap.generate("a", 9, force="<end> b <end>").tokens.tolist() == [1, 6, 1]


def test_it_stops_where_the_positions_end(tap):
    made = tap.generate([5] * 46, 10, stop=())
    assert len(made.tokens) == 3 and "room for 3 new" in made.notes[0]


def test_samples_depend_on_the_seed_and_not_on_the_batch(tap):
    def sampled(prompt, seed):
        return tap.generate(prompt, 8, seed=seed, stop=()).tokens.tolist()

    batch = sampled(["b c", "a", "a"], 1)
    assert batch[1] == sampled("a", 1) != sampled("a", 2)
    assert batch[1] != batch[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": 0}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, np.array([1, 36, 9]) / 46),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.5}, [0, 1, 0]),
        ({"temperature": 0, "seed": 3}, [0, 1, 0]),
    ],
)
def test_samples_follow_their_distribution(options, expected):
    choose = TokenChooser(Sampling(**options), [np.array([1])])
    drawn = [choose(np.log([[0.1, 0.6, 0.3]]))[0] for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=3) / 2000, expected, atol=0.035)


def test_steps_go_to_callbacks_and_a_store(genai, tap):
    seen = []
    made = tap.generate(["a b", "c"], 3, stop=(), out="run", callbacks=seen.append)
    assert made.steps == [] and [batch.index for batch in seen] == [0, 1, 2]
    run = gt.open("run")
    assert run.complete and run.ids == ["0:0", "1:0", "0:1", "1:1", "0:2", "1:2"]
    assert run.labels.tolist() == made.tokens.T.ravel().tolist()
    expected = genai.expected([*ids_of("c"), *made.tokens[1][:-1]]).hidden_states[1][0, -1:]
    np.testing.assert_allclose(run.values["hidden_states.1"][5], expected, atol=1e-5)
    tap.generate(["a b", "c"], 3, stop=(), out="run")
    with pytest.raises(gt.InputError, match="another data set"):
        tap.generate("z", 3, out="run")
    assert len(gt.open("run")) == 6
    assert len(tap.generate("z", 2, stop=(), out="run", overwrite=True).run) == 2


def test_a_callback_can_stop_it(tap):
    def enough(batch):
        if batch.index == 1:
            raise gt.Stop

    assert len(tap.generate("a", 9, stop=(), callbacks=enough).tokens) == 2


def test_it_compiles_once(genai, monkeypatch):
    opened, start = [], Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda *args: opened.append(start(*args)))
    tap = genai.model.tap("hidden_states")
    tap.generate("a b", 3), tap.generate(["c", "d e"], 3)
    assert len(opened) == 1


def test_a_tap_without_outputs_generates_and_a_selected_cache_is_given(genai):
    made = genai.model.tap("present.0.key", outputs=False).generate("a b", 2, stop=())
    assert made.tokens.tolist() == genai.greedy([5, 6], 2)
    assert not made.steps[1].outputs and made.steps[1].values["present.0.key"].shape == (
        1,
        2,
        3,
        16,
    )


def test_gradients_say_how_far_back_they_reach_and_nan_is_flagged(genai):
    made = genai.model.tap("hidden_states.0", grad="logits[:, -1, 5]").generate("a", 2)
    assert any("do not reach earlier steps" in note for note in made.notes)
    broken = genai.model.tap([], patch={"hidden_states.1": np.nan}).generate("a", 2, seed=0)
    assert broken.notes[0].startswith("Warning: the logits of step 0 hold NaN")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "needs a prompt"),
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ([5, 99], {}, "token 99, and the model's are 0 to 30"),
        ([1.5], {}, "a text, texts, or token ids"),
        ([5] * 49, {}, "has 49 tokens, and the model takes 48"),
        ("a", {"max_new_tokens": 0}, "whole number from 1"),
        ("a", {"temperature": -1}, "temperature is a number from 0"),
        ("a", {"top_p": 2}, "top_p is a number from 0 to 1"),
        ("a", {"force": ["a", "b"]}, "1 prompts, and 2 texts"),
        ("a", {"stop": "a b"}, "single tokens"),
        ("a", {"inputs": {"nothing": 1}}, "no input 'nothing'"),
        ("a", {"state": {"logits": "x"}}, "has no input 'x'"),
        ([5], {"chat": True}, "is for texts"),
    ],
)
def test_bad_arguments_are_named(tap, prompt, options, message):
    with pytest.raises(gt.InputError, match=message):
        tap.generate(prompt, **options)


def test_other_models_and_missing_tokenizers_are_named(genai):
    with pytest.raises(gt.InputError, match="takes no token ids"):
        gt.load(CNN).tap([]).generate("a")
    tap = gt.load(shutil.copy(genai.path, ".")).tap([])
    with pytest.raises(gt.InputError, match=r"needs the model's tokenizer\.json"):
        tap.generate("a")
    assert tap.generate("a", 1, preprocess=genai.path.with_name("tokenizer.json")).text


RECURRENT = """
g (float[n,3] x, float[n,3] h, float rate) => (float[n,3] y, float[n,3] next) {
    kept = Mul(h, rate)
    next = Add(kept, x)
    y = Tanh(next)
}"""


def test_a_stream_carries_its_state():
    tap, chunks = gt.load(parse(RECURRENT)).tap("kept"), randn(5, 2, 3)
    options = {"state": {"next": "h"}, "inputs": {"rate": 0.5}}
    states = [np.zeros((2, 3))]
    for chunk in chunks:
        states.append(states[-1] / 2 + chunk)
    whole = tap.stream(chunks, **options)
    found = [step.outputs["y"] for step in whole.steps]
    np.testing.assert_allclose(found, np.tanh(states[1:]), atol=1e-6)
    first = tap.stream(iter(chunks[:2]), **options)
    options["inputs"] |= first.state
    rest = tap.stream({"x": chunks[2:]}, out="run", **options)
    np.testing.assert_allclose(rest.state["h"], states[-1], atol=1e-6)
    np.testing.assert_allclose(rest.run.values["kept"][-2:], states[-2] / 2, atol=1e-6)
    with pytest.raises(gt.InputError, match="which output feeds which input"):
        tap.stream(chunks)
    with pytest.raises(gt.InputError, match="no steps"):
        tap.stream([], **options)


def test_a_decoder_streams_pieces_of_a_text(genai, tap):
    steps = tap.stream([[[5, 6]], [[7, 8, 9]]]).steps
    expected = genai.expected([5, 6, 7, 8, 9]).logits[:, 2:]
    np.testing.assert_allclose(steps[1].outputs["logits"], expected, atol=1e-5)


def test_a_recurrent_language_model_generates_through_its_state():
    text = """
    g (int64[n,1] ids, float[n,4] h) => (float[n,7] scores, float[n,4] next) {
        flat = Squeeze(ids, one)
        x = Gather(table, flat)
        next = Add(x, h)
        scores = MatMul(next, head)
    }"""
    weights = {"table": randn(7, 4), "head": randn(4, 7, seed=1), "one": np.array([1])}
    made = gt.load(parse(text, weights=weights)).tap([]).generate([3], 4, state={"next": "h"})
    tokens = [3]
    for _ in range(4):
        tokens.append(int((weights["table"][tokens].sum(0) @ weights["head"]).argmax()))
    assert made.tokens.tolist() == tokens[1:]
