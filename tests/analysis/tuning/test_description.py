"""Tuned and cut files hold their classes, preprocessing and tokenizer."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import graphtap as gt
from graphtap.cli import main
from harness.mxnet_files import WEIGHTS, checkpoint, classifier
from harness.onnx_models import CNN, randn, run_plain
from tests.runs.helpers import column, save_image, text_model

NAMES = ("cat", "dog", "fox")
KEY = "graphtap.description"
SAMPLE = Path(__file__).parents[2] / "released" / "description-v1.onnx"


def run(arguments, status=0):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def coloured(folder, names=NAMES):
    """Six pictures of each class, which is the brightest of red, green and blue."""
    random = np.random.default_rng(0)
    for name in names:
        for index in range(6):
            pixels = random.integers(0, 128, (32, 32, 3))
            pixels[..., NAMES.index(name) if name in NAMES else 0] += 127
            save_image(f"{folder}/{name}/{index}.png", pixels)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    coloured(folder / "train")
    options = "--mean 0.4,0.5,0.6 --std 0.1 --bgr --train fc --epochs 1"
    run(f"finetune {CNN} --data {folder}/train {options} -o {folder}/tuned.onnx")
    return folder / "tuned.onnx"


@pytest.fixture
def tuned(made):
    """The file alone, with nothing beside it."""
    return shutil.copy(made, "tuned.onnx")


def prepared(path):
    pixels = np.asarray(Image.open(path))[..., ::-1] / 255
    return ((pixels - [0.4, 0.5, 0.6]) / 0.1).transpose(2, 0, 1)[None].astype(np.float32)


def test_some_of_the_classes_keep_the_models_numbers_and_preprocessing(tuned):
    coloured("test", ("dog", "fox"))
    said = run("extract tuned.onnx --data test --save-metrics m.csv -s image -o run")
    assert "as saved in tuned.onnx" in said
    assert column("prediction") == column("label") == ["dog"] * 6 + ["fox"] * 6
    stored = gt.open("run")
    assert (stored.classes, stored.labels.tolist()) == (NAMES, [1] * 6 + [2] * 6)
    np.testing.assert_allclose(stored.values["image"][:1], prepared("test/dog/0.png"), atol=1e-5)


def test_a_call_arrays_of_pixels_and_a_pickled_model_are_prepared_as_saved(tuned):
    coloured("test")
    path, seen = "test/fox/0.png", []
    (expected,) = run_plain(tuned, {"image": prepared(path)}).values()
    model = pickle.loads(pickle.dumps(gt.load(Path(tuned).read_bytes())))
    assert model.classes == NAMES
    np.testing.assert_allclose(model.tap([])(path).outputs["logits"], expected, atol=1e-4)
    model.tap([]).run(np.asarray(Image.open(path))[None], callbacks=seen.append)
    np.testing.assert_allclose(seen[0].predictions, expected, atol=1e-4)
    assert gt.explain(model, path, target="dog").target.tolist() == [1]


@pytest.mark.parametrize("given", ["-i test/cat/0.png", "--data test"])
def test_an_option_that_overrides_the_file_is_named(tuned, given):
    coloured("test")
    assert "overrides what tuned.onnx" in run(f"extract tuned.onnx {given} --preprocess unit")
    assert "overrides" not in run(f"extract tuned.onnx {given} --mean 0.4,0.5,0.6 --std 0.1")


def test_a_class_that_the_model_lacks_is_an_error_where_labels_are_scored(tuned):
    coloured("test", ("cat", "owl"))
    for arguments in (
        "extract tuned.onnx --save-metrics m.csv",
        "extract tuned.onnx --loss cross-entropy",
        "finetune tuned.onnx --head keep -o again.onnx",
    ):
        assert "has no class 'owl'. It has: cat, dog, fox" in run(f"{arguments} --data test", 2)
    assert "Warning: tuned.onnx has no class 'owl'" in run("extract tuned.onnx --data test")


def test_tuning_again_keeps_the_head_only_for_its_own_classes(tuned):
    coloured("some", ("dog", "fox"))
    coloured("others", ("ant", "dog", "fox"))
    again = gt.finetune(tuned, "some", train="block", epochs=1)
    assert again.classes == NAMES and "fc.weight" not in again.training.trained
    other = gt.finetune(tuned, "others", train="block", epochs=1)
    assert other.classes == ("ant", "dog", "fox") and "fc.weight" in other.training.trained
    assert other.source.description.images == gt.load(tuned).source.description.images


def test_a_cut_keeps_what_still_applies(tuned):
    coloured("test")
    model, path = gt.load(tuned), "test/cat/0.png"
    assert model.cut("fc", start="stem").classes == NAMES
    assert model.cut("block").classes == model.cut("block", head=3).classes == ()
    assert not model.cut("fc", start="stem").source.description.images
    run(f"cut {CNN} --to stem --mean 0.4,0.5,0.6 --std 0.1 --bgr -o part.onnx")
    for part in (model.cut("stem"), gt.load("part.onnx")):
        found = part.tap("image")(path).values["image"]
        np.testing.assert_allclose(found, prepared(path), atol=1e-5)


def test_a_configuration_names_the_classes_of_its_own_model_only(tuned):
    Path("config.json").write_text(json.dumps({"id2label": dict(enumerate("jihgfedcba"))}))
    model = gt.load(shutil.copy(CNN, "cnn.onnx"))
    assert (model.classes[0], gt.load(tuned).classes) == ("j", NAMES)
    stored = model.tap([]).run(gt.dataset(randn(2, 3, 32, 32), labels=["a", "i"]), out="run")
    assert stored.labels.tolist() == [9, 1]


def test_classes_that_are_numbers_are_matched_by_name():
    x, seen = randn(12, 3, 32, 32), []
    for index, image in enumerate(x):
        Path(f"train/{(3, 7)[index % 2]}").mkdir(parents=True, exist_ok=True)
        np.save(f"train/{(3, 7)[index % 2]}/{index}.npy", image)
    model = gt.finetune(CNN, "train", train="fc", epochs=1)
    model.tap([]).run(gt.dataset(x[:2], labels=[7, 3]), callbacks=seen.append)
    assert seen[0].labels.tolist() == [1, 0]


def test_the_tokenizer_travels_with_its_length_limit():
    Path("source").mkdir()
    text_model("source")
    Path("source/tokenizer_config.json").write_text('{"model_max_length": 2}')
    data = gt.dataset(["a a", "b", "a", "b b"] * 3, labels=["yes", "no"] * 6)
    gt.finetune("source/text.onnx", data, train="table", scores="y", epochs=1, out="tuned.onnx")
    gt.load("source/text.onnx").cut("y").save("cut.onnx")
    shutil.move("source", "gone")
    for name in ("tuned.onnx", "cut.onnx"):
        assert gt.extract(name, "c b a", "input_ids").values["input_ids"].tolist() == [[3, 2]]
    given = "extract tuned.onnx --text a --tokenizer gone/tokenizer.json"
    assert "overrides" not in run(given)
    Path("gone/tokenizer_config.json").unlink()
    assert "The tokenizer overrides the one that tuned.onnx" in run(given)


def test_a_function_cannot_be_saved_so_a_run_without_it_is_warned():
    x = randn(12, 3, 32, 32)
    data = gt.dataset(x, labels=np.arange(12) % 2, preprocess=np.negative)
    model = gt.finetune(CNN, data, train="fc", epochs=1)
    assert "the Python function negative" in " ".join(model.tap([]).run(x, out="run").notes)


def test_an_mxnet_checkpoint_has_its_description_beside_it(tmp_path):
    source = checkpoint(tmp_path, classifier(), WEIGHTS)
    data = gt.dataset(randn(12, 2, 5, 5), labels=list(NAMES) * 4)
    gt.finetune(source, data, train="fc", epochs=1, out="tuned-symbol.json")
    assert json.loads(Path("tuned-graphtap.json").read_text())["classes"] == list(NAMES)
    model = gt.load("tuned-0000.params", randn(1, 2, 5, 5))
    model.save("tuned.onnx")
    assert model.classes == gt.load("tuned.onnx").classes == NAMES
    gt.load(source).save("tuned-symbol.json")
    assert gt.load("tuned-symbol.json").classes == ()


def test_version_1_still_opens():
    save_image("grey.png", np.full((8, 8, 3), 51))
    model = gt.load(SAMPLE)
    assert model.classes == ("cat", "dog", "fox")
    found = model.tap("x")("grey.png").values["x"]
    np.testing.assert_allclose(found, np.full((1, 3, 4, 6), (0.2 - 0.5) / 0.25), atol=1e-6)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 2}', "Upgrade graphtap"),
        ("{", "damaged"),
        ('{"version": 1, "classes": "cat"}', "damaged"),
        ('{"version": 1, "images": {"colour": 1}}', "damaged"),
    ],
)
def test_a_description_that_cannot_be_read_is_not_ignored(text, words):
    model = onnx.load(CNN)
    onnx.helper.set_model_props(model, {KEY: text})
    save_image("a.png", np.zeros((32, 32, 3)))
    with pytest.raises(gt.ModelError, match=words):
        gt.extract(model, "a.png")
