import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from graphtap.cli import main
from tests.analysis.precision.models import MLP, ROWS, unseen_error, with_weak_middle

NASTY = "<script>alert(1)</script>\x1b[2J"
MODEL = with_weak_middle(MLP)
MODEL.graph.node[2].name = NASTY


@pytest.fixture(autouse=True)
def files(in_a_scratch_folder):
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", ROWS)


def run(arguments):
    words = ["quantize", "m.onnx", *arguments.split()]
    return CliRunner().invoke(main, words, catch_exceptions=False)


def test_the_model_and_the_page_are_written_and_names_stay_text():
    result = run("--data x.npy --max-error 0.05 -o small.onnx -o report.html")
    assert result.exit_code == 0
    assert result.stdout.startswith("Within the budget of 5%")
    assert all(word in result.stdout for word in ("Size:", "Speed:", "MACs", "rounding its weight"))
    assert "\x1b[2J" not in result.stdout
    assert unseen_error(MODEL, "small.onnx") < 0.05
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<svg" in page
    assert "&lt;script&gt;alert" in page


def test_json_has_the_curve_and_the_wide_nodes():
    record = json.loads(run("--data x.npy --max-error 0.05 --dynamic --json").stdout)
    assert record["wide"][0]["node"] == NASTY
    assert {point["measured"] for point in record["curve"]} == {True, False}


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--data x.npy --max-error 0.0001 -o small.onnx -o report.html", 1, "The best has"),
        ("-o small.onnx", 2, "--data"),
        ("--data x.npy -o m.onnx", 2, "m.onnx"),
        ("--data x.npy -o small.tflite", 2, "must end in .onnx or .html"),
        ("--data x.npy --to float16", 0, "Nothing was written"),
    ],
)
def test_nothing_is_written(arguments, status, words):
    result = run(arguments)
    assert (result.exit_code, words in result.output) == (status, True)
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "x.npy"]
    assert onnx.load("m.onnx") == MODEL
