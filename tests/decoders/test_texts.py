"""Texts, conversations and files as the inputs of a call."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

import graphtap as gt
from harness import decoders
from harness.onnx_models import CNN, parse
from tests.decoders.conftest import ids_of

CHAT = [{"role": "user", "content": "a"}, {"role": "bot", "content": "b"}] * 2


@pytest.fixture
def folder(genai, tmp_path):
    return Path(shutil.copytree(genai.path.parent, tmp_path / "copy"))


def ids(folder, given, **options):
    return gt.extract(folder / "model.onnx", given, "input_ids", **options).values["input_ids"]


def test_a_chat_is_tokenised_as_by_transformers(folder):
    own = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for given, messages in (("a", CHAT[:1]), (CHAT, CHAT)):
        expected = own.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ids(folder, given, chat=True).tolist() == [expected]
        assert ids(folder, given, chat=True, preprocess=own).tolist() == [expected]
    assert ids(folder, [CHAT, CHAT]).tolist() == [expected] * 2


def test_a_template_in_its_own_file_comes_first(folder):
    template = "{% generation %}z {{ messages[0]['content'] }}{% endgeneration %}"
    (folder / "chat_template.jinja").write_text(template)
    assert ids(folder, "a", chat=True).tolist() == [ids_of("z a")]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "template failed"),
        (None, "no chat template"),
    ],
)
def test_a_template_is_confined_and_its_faults_are_named(folder, template, message):
    decoders.save_tokenizer(folder, template=template)
    with pytest.raises(gt.InputError, match=message):
        ids(folder, "a", chat=True)


def test_a_text_file_is_read_and_a_sentence_is_not_taken_for_one(folder):
    Path("prompt.txt").write_text("c d\r\n", "utf-16")
    for given in ("prompt.txt", Path("prompt.txt")):
        assert ids(folder, given).tolist() == [ids_of("c d")]
    assert ids(folder, "a b.txt")[0, :2].tolist() == ids_of("a b")
    with pytest.raises(gt.InputError, match=r"missing\.txt"):
        ids(folder, "missing.txt")
    with pytest.raises(gt.InputError, match="text is empty"):
        ids(folder, ["a", ""])


def test_images_and_array_files_go_into_a_call():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save("cat.png")
    expected = np.moveaxis(pixels, 2, 0)[None] / np.float32(255)
    np.save("cat.npy", expected)
    tap = gt.load(CNN).tap("image")
    for given in ("cat.png", Path("cat.png"), Image.open("cat.png"), "cat.npy"):
        np.testing.assert_allclose(tap(given).values["image"], expected, atol=1e-6)
    raw = tap(["cat.png", "cat.png"], preprocess="raw").values["image"]
    np.testing.assert_allclose(raw, np.repeat(expected, 2, 0) * 255, atol=1e-4)
    with pytest.raises(gt.InputError, match="takes no text"):
        tap("a cat")


def test_a_model_of_strings_still_takes_them_as_they_are():
    tap = gt.load(parse("g (string[n] x) => (string[n] y) { y = Identity(x) }")).tap()
    assert tap(["cat.jpg", "a b"]).outputs["y"].tolist() == ["cat.jpg", "a b"]


@pytest.mark.parametrize("layout", ["genai", "merged"])
def test_a_data_set_of_texts_gives_each_its_own_result(exported, layout):
    own, texts = exported(layout), ["a b c", "d", "e f"]
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    tap = own.model.tap("hidden_states.2", reduce="mean")
    for chat, form in ((False, "{}"), (True, "<user> {} <end> <bot>")):
        run = tap.run(gt.dataset("texts.jsonl", batch_size=2, chat=chat), out=f"run{chat}")
        expected = [own.expected(ids_of(form.format(t))).hidden_states[2][0].mean(0) for t in texts]
        np.testing.assert_allclose(run.values["hidden_states.2"][:], expected, atol=1e-5)
    with pytest.raises(gt.InputError, match="another preprocessing"):
        tap.run(gt.dataset("texts.jsonl", batch_size=2), out="runTrue")
