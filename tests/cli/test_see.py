"""`graphtap summary`, `draw`, `explain` and `report`, from the command line."""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import graphtap as gt
from harness.onnx_models import CNN, build, randn, run_plain
from tests.render.commands import ESCAPE, FORMULA, command, hostile
from tests.test_shared_cases import CASES

PHOTO = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PHOTO).save("cat.png")


def rows(output):
    plain = re.sub(r"\x1b\[[01]m", "", output)
    return [re.split(r"\s{2,}", line.strip()) for line in plain.splitlines()]


def test_the_table_has_each_layer_and_the_totals():
    found = rows(command("summary", CNN))
    assert found[0] == ["layer", "type", "output", "parameters", "MACs", "activations"]
    assert found[2] == [".conv", "Conv", "1×8×16×16", "224", "55.3 k", "8.2 kB"]
    assert ["Inputs:", "image float32 1×3×32×32"] in found
    assert ["Outputs:", "logits float32 1×10"] in found
    assert ["Parameters:", "1,482 (5.9 kB)"] in found
    assert ["MACs:", "350 k"] in found


@pytest.mark.parametrize("name", ["/stage.{0}/unit.{1}/step.{2}/Relu", "relu_{0}_{1}_{2}"])
def test_by_default_it_fits_two_screens_and_says_how_to_see_more(name):
    names = [name.format(i // 100, i // 10 % 10, i % 10) for i in range(400)]
    nodes = [helper.make_node("Relu", [f"t{i}"], [f"t{i + 1}"], n) for i, n in enumerate(names)]
    model = build(nodes, {"t0": [1, 4]}, ["t400"])
    output = command("summary", model)
    assert 40 < len(output.splitlines()) < 100
    (depth,) = re.findall(r"--depth (\d+) shows all", output)
    assert len(command("summary", model, "--depth", depth).splitlines()) > 400


def test_json_and_csv_hold_the_same_whole_numbers():
    options = "--select", "op:Conv", "--dim", "batch=4"
    record = json.loads(command("summary", CNN, "--json", *options))
    table = list(csv.DictReader(io.StringIO(command("summary", CNN, "--csv", *options))))
    expected = {"stem.conv": 4 * 256 * 216, "block.conv1": 4 * 256 * 576}
    expected["block.conv2"] = expected["block.conv1"]
    assert {layer["path"]: layer["macs"] for layer in record["layers"]} == expected
    assert {layer["path"]: int(layer["macs"]) for layer in table} == expected
    assert record["macs"] == sum(expected.values()) + 4 * 80
    assert record["layers"][0]["outputs"][0]["shape"] == [4, 8, 16, 16]
    assert table[0]["outputs"] == "4x8x16x16"


def test_parameters_lists_each_weight_in_every_format():
    weights = {w.name: numpy_helper.to_array(w) for w in onnx.load(CNN).graph.initializer}
    record = json.loads(command("summary", CNN, "--parameters", "--json"))["parameters"]
    table = list(csv.DictReader(io.StringIO(command("summary", CNN, "--parameters", "--csv"))))
    for listed in (record, table):
        assert len(listed) == 8
        for own in listed:
            array = weights[own["name"]]
            numbers = [float(own[key]) for key in ("count", "mean", "std")]
            assert numbers == pytest.approx([array.size, array.mean(), array.std()], abs=1e-6)
    header, first, *_ = rows(command("summary", CNN, "--parameters", "-s", "stem"))
    assert header == ["parameter", "dtype", "shape", "size", "mean", "std"]
    assert first[:4] == ["stem.conv.weight", "float32", "8×3×3×3", "216"]


def test_names_do_not_act_in_a_terminal():
    outputs = [
        command("summary", hostile()),
        command("summary", hostile(), "--parameters"),
        command("report", hostile(), "-o", "r.html"),
        command("explain", hostile(), "-i", "cat.png", "--target", ESCAPE),
        str(gt.load(hostile())),
        str(gt.extract(hostile(), randn(1, 3, 6, 6))),
    ]
    assert r"[bold]a\x1b[2J\u202eb\x00" in outputs[0]
    for output in outputs:
        assert re.sub(r"\x1b\[\d+m|\n", "", output).isprintable()


def test_names_do_not_act_in_a_notebook():
    model = gt.load(hostile())
    result = model.tap()(randn(1, 3, 6, 6))
    for item in (model, result, result.values, result.forward_output, gt.summary(model)):
        page = item._repr_html_()
        assert "&lt;script&gt;" in page
        assert not re.search("<script|<img|<b>", page)


@pytest.mark.parametrize("options", [[], ["--parameters"]])
def test_names_do_not_act_in_a_spreadsheet(options):
    table = list(csv.reader(io.StringIO(command("summary", hostile(), "--csv", *options))))
    cells = [cell for row in table for cell in row]
    assert any(cell.startswith(f"'{FORMULA[:5]}") for cell in cells)
    assert not any(cell.startswith(("=", "+", "@")) for cell in cells)
    assert len(set(map(len, table))) == 1


@pytest.mark.parametrize("method", ["gradcam", "gradient", "integrated"])
def test_explain_names_the_top_class_and_draws(method):
    output = command("explain", CNN, "-i", "cat.png", "--method", method, "-o", "map.png")
    (logits,) = run_plain(CNN, {"image": np.float32(PHOTO / 255).transpose(2, 0, 1)[None]})[
        "logits"
    ]
    assert f"class {logits.argmax()}: score {logits.max():.3f}" in output
    assert ("completeness error" in output) == (method == "integrated")
    assert Image.open("map.png").width > 800


def test_explain_and_report_take_a_text_or_its_file():
    pytest.importorskip("torch")
    from tests.analysis import networks

    networks.write_tokenizer("tokenizer.json")
    model, text = networks.exported("text"), "a good \x1b[2J film"
    Path("review.txt").write_text(text + "\n")
    output = command("explain", model, "--text", text, "--target", 1, "-o", "map.png")
    assert "class 1" in output and r"\x1b[2J" in output and "\x1b[2J" not in output
    assert command("explain", model, "-i", "review.txt", "--target", 1, "-o", "map.png") == output
    assert "Wrote" in command("report", model, "-i", "review.txt", "-o", "r.html")
    assert "lost.txt does not exist" in command("explain", model, "-i", "lost.txt", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("summary --select stemm", "Nearest: stem"),
        ("summary --json --csv", "choose one"),
        ("summary --dim width=3", "no dynamic dimension 'width'"),
        ("draw -o net.png", "must end in .svg"),
        ("draw -o lost/net.svg", "does not exist"),
        ("draw -o net.svg --style perspective --depth 2", "has no depth"),
        ("explain", "give either"),
        ("explain -i lost.jpg", "does not exist"),
        ("explain -i cat.png -o cat.png", "would overwrite"),
        ("explain -i cat.png -o map.pdf", "must end in .png or .html"),
        ("explain -i cat.png --target 10", "the classes 0 to 9"),
        ("explain --text cat", "takes no text"),
        ("report -o r.txt", "must end in .html"),
        ("report -o r.html -i cat.png --data .", "give one of"),
        ("report -o r.html --samples 3", "--data"),
        ("report -o r.html --grad logit", "Nearest: logits"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(arguments, message):
    name, *rest = arguments.split()
    assert message in command(name, CNN, *rest, status=2)
    assert [path.name for path in Path().iterdir()] == ["cat.png"]
    assert (np.asarray(Image.open("cat.png")) == PHOTO).all()


def test_a_page_does_not_tell_where_its_model_was_kept():
    Path("private").mkdir()
    shutil.copy(CNN, "private")
    for name, out in (("draw", "net.svg"), ("report", "r.html")):
        command(name, Path("private/cnn.onnx").resolve(), "-o", out)
        assert "private" not in Path(out).read_text("utf-8")


@pytest.mark.parametrize("model", sorted(CASES.glob("*/model.onnx")), ids=lambda p: p.parent.name)
def test_every_hard_case_can_be_seen(model):
    graph = onnx.load(model, load_external_data=False).graph
    record = json.loads(command("summary", model, "--json"))
    assert [tensor["name"] for tensor in record["outputs"]] == [v.name for v in graph.output]
    command("draw", model, "-o", "net.svg")
    command("report", model, "-o", "r.html")
    assert "<text" in Path("net.svg").read_text("utf-8")
    assert "<svg" in Path("r.html").read_text("utf-8")
