"""Node data for Model Explorer. The ids are those that model-explorer-onnx 0.4.2 gives."""

import json

import numpy as np
import pytest

import graphtap as gt
from graphtap.errors import InputError
from harness.onnx_models import CNN, parse
from tests.render.commands import command

TEXT = """g (float[1,2] x, bool flag) => (float[1,2] y) {
    [twice] a = Add(x, x) b = Neg(a) c = Sqrt(b) [twice] d = Abs(b)
    [choose] y = If(flag) <
        then_branch = t () => (float[1,2] u) { [inner] u = Mul(d, d) },
        else_branch = e () => (float[1,2] v) { [other] v = Relu(c) }> }"""


def values(path):
    ((graph, data),) = json.loads(path.read_text()).items()
    return graph, {name: result["value"] for name, result in data["results"].items()}


def test_unnamed_repeated_and_nested_nodes_have_the_adapters_ids(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(parse(TEXT).SerializeToString())
    report = gt.report(path, {"x": np.float32([[3, 3]]), "flag": np.array(True)})
    files = report.save_node_data(tmp_path / "data")
    assert [file.stem for file in files] == ["activation", "nan", "macs", "memory"]
    assert values(files[0]) == (
        "g",
        {
            "[value] x": 3,
            "twice": 6,
            "node": 6,
            "node_1": "NaN",
            "twice_1": 6,
            "choose/then_branch/inner": 36,
            "choose": 36,
            "[value] y": 36,
        },
    )


def test_a_diff_writes_its_errors(tmp_path):
    for name, k in (("a", 2), ("b", 3)):
        text = "g (float[N,8] x) => (y) { [r] r = Relu(x) [scale] h = Mul(r, k) [n] y = Sin(h) }"
        model = parse(text, weights={"k": np.float32(k)})
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
    command("diff", tmp_path / "a.onnx", tmp_path / "b.onnx", "--node-data", tmp_path, status=1)
    assert values(tmp_path / "local-error.json")[1] == {"r": 0, "scale": 0.5, "n": 0}


def test_it_needs_an_onnx_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"not read from one"):
        gt.report(parse("g (float[2] x) => (y) { y = Relu(x) }")).save_node_data(tmp_path)
    options = "-o", tmp_path / "r.html", "--node-data", tmp_path / "no" / "data"
    assert "does not exist" in command("report", CNN, *options, status=2)
    assert not (tmp_path / "r.html").exists()
