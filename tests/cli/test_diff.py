import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from tests.analysis.diff.test_ports import MLP, W, X, model

NASTY = "<script>alert(1)</script>\x1b[2J"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrong = model(MLP, w2=W["w2"].T)
    wrong.graph.node[2].name = NASTY
    onnx.save(model(MLP), "a.onnx")
    onnx.save(wrong, "b.onnx")
    onnx.save(model(MLP, w2=W["w2"] * np.nan), "nan.onnx")
    np.save("x.npy", X)
    gt.extract("a.onnx", X).save("a.safetensors")
    (tmp_path / "map.json").write_text('{"h": "h"}')
    (tmp_path / "broken.json").write_text('{"h": ')


def run(arguments):
    return CliRunner().invoke(main, ["diff", *arguments.split()], catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("a.onnx a.onnx", 0, "made up"),
        ("a.onnx a.onnx --fused --input x.npy --map map.json", 0, "Match"),
        ("a.safetensors a.onnx", 0, "Match"),
        ("a.onnx b.onnx --input x.npy", 1, "the weight is transposed"),
        ("a.onnx b.onnx --data x.npy --batch-size 3", 1, "compared on 4 samples"),
        ("a.onnx b.onnx --tolerance 100", 0, "within the tolerance"),
        ("a.onnx nan.onnx --tolerance 100", 1, "NaN"),
        ("a.onnx missing.onnx", 2, "missing.onnx"),
        ("a.onnx missing.npz", 2, "missing.npz"),
        ("a.onnx b.onnx --map broken.json", 2, "cannot read the map"),
        ("a.onnx b.onnx --data x.npy --input x.npy", 2, "not both"),
        ("a.onnx b.onnx -o a.onnx", 2, ".html"),
        ("a.onnx b.onnx --tolerance -1", 2, "relative error"),
        ("a.safetensors a.onnx --data x.npy", 2, "one batch"),
        ("a.onnx a.safetensors --fused", 2, "fused form"),
    ],
)
def test_the_status_tells_a_match_from_drift_from_an_error(arguments, status, words):
    result = run(arguments)
    assert (result.exit_code, words in result.output) == (status, True), result.output


def test_names_stay_text_on_the_screen_and_in_the_page(tmp_path):
    screen = run("a.onnx b.onnx -o report.html").output
    assert screen.startswith("Drift")
    assert len(screen.splitlines()) < 25
    assert "\x1b" not in screen
    page = (tmp_path / "report.html").read_text()
    assert "the weight is transposed" in page
    assert "<svg" in page
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page


def test_json_holds_every_pair_and_is_strict():
    found = json.loads(run("a.onnx b.onnx --json").output)
    assert [(c["node"], c["tensor"], c["effect"]) for c in found["culprits"]] == [(NASTY, "u", 1)]
    assert [pair["tensor"] for pair in found["pairs"]] == list("hrusy")
    assert json.loads(run("a.onnx nan.onnx --json").output)["output_error"] == "inf"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "x x\r\nh h\r\n",
        "# größer\nx\tx\n\nh\th",
        'Names of the port\n\nA;B\n"x";"x";\n;;\nh; h\n',
        "reference,candidate\nx, x\nreference,candidate\nh,h\n",
        "A,B,remark\nx,x,input\nh,h,\n",
        '{"x": "x", "h": "h"}',
    ],
)
def test_a_map_is_read_like_any_table(tmp_path, text, encoding):
    (tmp_path / "map.csv").write_bytes(text.encode(encoding))
    assert run("a.onnx a.onnx --map map.csv").exit_code == 0
    (tmp_path / "map.csv").write_bytes("nope".join(text.rsplit("h", 1)).encode(encoding))
    assert "the map names 'nope'" in run("a.onnx a.onnx --map map.csv").output


@pytest.mark.parametrize(("text", "words"), [("h h\nh x", "second name"), ("h\nx x", "two names")])
def test_a_row_of_a_map_is_never_dropped(tmp_path, text, words):
    (tmp_path / "map.txt").write_text(text)
    assert words in run("a.onnx a.onnx --map map.txt").output
