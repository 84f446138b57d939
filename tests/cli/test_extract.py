import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from click.testing import CliRunner
from numpy.testing import assert_allclose
from onnx import helper
from PIL import Image

import graphtap as gt
from graphtap.cli import main
from harness.onnx_models import build, parse, randn, run_plain

MODELS = Path(__file__).parents[2] / "models"
CNN, NEURON = MODELS / "cnn.onnx", MODELS / "neuron.onnx"
IMAGE = randn(2, 3, 32, 32)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("image.npy", IMAGE)


def extract(model, *arguments, status=0):
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, "model.onnx")
        model = "model.onnx"
    result = CliRunner().invoke(
        main, ["extract", *map(str, [model, *arguments])], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def rows(*arguments):
    return {row["tensor"]: row for row in json.loads(extract(*arguments, "--json"))["tensors"]}


def test_the_table_has_numpys_statistics():
    np.save("x.npy", x := randn(3, 200_000) + 5)
    model = parse(
        "g (float[N,T] x) => (float[N,T] y) { [act] y = ThresholdedRelu <alpha = 5.0> (x) }"
    )
    y, row = np.where(x > 5, x, 0).astype(float), rows(model, "--input", "x.npy")["y"]
    assert [row[k] for k in ("layer", "operator", "shape", "dtype")] == [
        "act",
        "ThresholdedRelu",
        [3, 200_000],
        "float32",
    ]
    assert_allclose(
        [row[k] for k in ("mean", "std", "min", "max", "zeros")],
        [y.mean(), y.std(), 0, y.max(), (y == 0).mean()],
    )
    assert f"{y.mean():.3f}  {y.std():.3f}" in extract(model, "--input", "x.npy")


def test_constants_and_shape_arithmetic_are_folded_but_saved():
    model = parse("""g (float[N,3] x) => (float[] y) {
      k = Constant <value = float {2}> ()  s = Shape (x)  a = Mul (x, k)  y = Reshape (a, s) }""")
    assert list(rows(model, "-o", "all.npz")) == ["x", "a", "y"]
    assert list(rows(model, "--all")) == np.load("all.npz").files == ["x", "k", "s", "a", "y"]
    assert list(rows(model, "--select", "s", "--select", "a")) == ["s", "a"]


def test_the_first_tensor_with_a_nan_is_named():
    model = parse(
        "g (float[N,9] x) => (float[] y) { a = Neg (x)  [root] b = Sqrt (a)  y = Abs (b) }"
    )
    assert "NaN or infinity is 'b' (Sqrt in root)" in extract(model)
    assert json.loads(extract(model, "--json"))["first_non_finite"] == "b"


def test_made_up_inputs_are_seeded_sized_and_announced():
    assert "made up" in extract(CNN)
    assert extract(CNN) == extract(CNN)
    assert rows(CNN, "--dim", "batch=4")["logits"]["shape"] == [4, 10]


@pytest.mark.parametrize(
    "given",
    [
        "image.npy",
        "image=image.npy",
        "named.npz",
        "unnamed.npz",
        "image=both.npz",
        "in.safetensors",
        "a=b.npy",
    ],
)
@pytest.mark.parametrize("out", ["out.npz", "out.safetensors"])
def test_inputs_come_from_files_and_the_selection_goes_to_one(given, out):
    np.savez("named.npz", image=IMAGE.astype(float))
    np.savez("unnamed.npz", IMAGE)
    np.savez("both.npz", other=0, image=IMAGE)
    np.save("a=b.npy", IMAGE)
    safetensors.numpy.save_file({"image": IMAGE}, "in.safetensors")
    extract(CNN, "--input", given, "--select", "fc", "--select", "stem", "-o", out)
    assert list(gt.open(out).values) == ["relu0", "logits"]
    assert_allclose(
        gt.open(out).values["logits"], run_plain(CNN, {"image": IMAGE})["logits"], 1e-5, 1e-6
    )


def test_images_are_fitted_normalised_and_batched():
    Image.new("RGB", (50, 70), (255, 0, 51)).save("a.png")
    Image.new("L", (9, 9), 0).save("b.JPG", "JPEG")
    assert "normalised for ImageNet" in extract(
        CNN, "-i", "a.png", "-i", "b.JPG", "--preprocess", "imagenet", "-o", "o.npz"
    )
    image = np.load("o.npz")["image"]
    assert image.shape == (2, 3, 32, 32)
    assert_allclose(
        image[:, :, 5, 5],
        (np.array([[1, 0, 0.2], [0, 0, 0]]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
        1e-5,
    )


def test_the_neuron_shows_every_value_and_gradient():
    given = NEURON, "-i", "x0=-1", "-i", "x1=-2", "--grad", "y", "--grad-parameters", "*"
    found = rows(*given, "-o", "o.npz", "--save-graph", "g.onnx")
    expected = {"w0": -0.197, "x0": 0.393, "w1": -0.393, "x1": -0.590, "w2": 0.197}
    assert round(found["y"]["mean"], 3) == 0.731
    assert {name: round(found[name]["grad"]["mean"], 3) for name in expected} == expected
    plain = run_plain("g.onnx", {"x0": np.array(-1, "f4"), "x1": np.array(-2, "f4")})
    assert (
        round(float(plain["grad:w1"]), 3) == round(float(np.load("o.npz")["grad:w1"]), 3) == -0.393
    )


def test_a_loss_takes_labels():
    extract(CNN, "-i", "image.npy", "--loss", "cross-entropy", "--labels", "3,7", "-o", "o.npz")
    p = np.exp(np.load("o.npz")["logits"])
    assert_allclose(
        np.load("o.npz")["grad:logits"], p / p.sum(1, keepdims=True) - np.eye(10)[[3, 7]], atol=1e-6
    )


@pytest.mark.parametrize(
    ("factor", "trouble"), [(1e-3, "vanishing"), (1e3, "exploding"), (1e20, "non-finite")]
)
def test_gradient_trouble_is_pointed_out(factor, trouble):
    model = parse(
        "g (float[N,3] x) => (float[] y) { a = Mul (x, k) b = Mul (a, k) y = Mul (b, k) }",
        weights={"k": np.float32(factor)},
    )
    assert f"The gradient is {trouble} at" in extract(model, "--grad", "y")
    assert rows(model, "--grad", "y")["x"]["grad"]["trouble"] == trouble


def test_names_are_never_markup_or_escapes():
    name = "[bold red]x[/]\x1b[2J\x07\u202e\n:smile:"
    model = build([helper.make_node("Neg", ["x"], [name], name)], {"x": [1]}, [name])
    for text in (extract(model), extract(model, "--select", "[bold rad]x[/]", status=2)):
        assert "[bold red]x[/]\\x1b[2J\\x07\\u202e" in text
        assert not set("\x1b\x07\u202e") & set(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "none.npy"], "none.npy does not exist"),
        (["--input", "pixels=image.npy"], "no input 'pixels'"),
        (["--input", "small.npy"], "takes image float32[batch,3,32,32]"),
        (["--input", "small.npy"], "came from small.npy"),
        (["--input", "notes.txt"], "notes.txt is not an image"),
        (["--input", "objects.npy"], "pickles are never loaded"),
        (["--input", "image.npy", "--input", "image.npy"], "given twice"),
        (["--input", "image.npy", "--save-graph", "image.npy"], "would overwrite"),
        (["--select", "layer5*"], "no layer or tensor matches 'layer5*'"),
        (["--dim", "time=4"], "It has: batch"),
        (["--dim", "batch=four"], "not like batch=4"),
        (["--dim", "batch=9999999999"], "of memory"),
        (["--device", "tpu"], "not a device"),
        (["--provider", "Abacus"], "no provider 'Abacus'"),
        (["--custom-ops", "notes.txt"], "notes.txt cannot be loaded"),
        (["--grad", "logits[:, 10]"], "out of range"),
        (["--grad", "logits[__import__('os')]"], "cannot read"),
        (["--loss", "cross-entropy"], "needs labels"),
        (["--loss", "cross-entropy", "--labels", "10"], "classes 0 to 9"),
        (["-o", "out.csv"], ".npz or .safetensors"),
        (["-o", "no/such/out.npz"], "does not exist"),
    ],
)
def test_bad_input_gets_a_few_lines_and_leaves_nothing(arguments, message):
    np.save("small.npy", IMAGE[..., :8])
    np.save("objects.npy", np.array([{}], object))
    Path("notes.txt").write_text("text")
    before = set(Path().iterdir())
    text = extract(CNN, "-o", "out.npz", *arguments, status=2)
    assert message in text
    assert len(text.splitlines()) <= 4
    assert set(Path().iterdir()) == before


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from graphtap.cli import main; main(['--help'], standalone_mode=False);"
        "assert not {'onnx', 'numpy', 'onnxruntime'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
