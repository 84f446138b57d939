"""`repro=`: the written files are run with plain ONNX Runtime, as a bug report's reader would."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from graphtap.formats.onnx import writing
from harness.onnx_models import CNN, parse, randn, relative_error, run_plain

X = randn(4, 8)
W = {f"w{i}": randn(8, 8, seed=i) / 3 for i in (1, 2, 3)}
W |= {"coarse": np.float32(0.5), "fine": np.float32(0.01), "zero": np.uint8(128)}
MLP = "h = MatMul (x, w1) r = Tanh (h) u = MatMul (r, w2) s = Relu (u) y = MatMul (s, w3)"
HIDDEN = np.tanh(X @ W["w1"])


def model(body=MLP, outputs="y", **weights):
    return parse(f"g (float[N,8] x) => ({outputs}) {{ {body} }}", 17, W | weights)


WRONG = model(w2=W["w2"].T)


def tensor(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def case(folder, optimise=True):
    """A test case's operators, inputs, expected output and actual output."""
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    graph, data = onnx.load(folder / "model.onnx").graph, folder / "test_data_set_0"
    feeds = {value.name: tensor(data / f"input_{i}.pb") for i, value in enumerate(graph.input)}
    [found] = run_plain(folder / "model.onnx", feeds, optimise).values()
    operators = [node.op_type for node in graph.node]
    return operators, list(feeds.values()), tensor(data / "output_0.pb"), found


def test_the_wrong_node_of_each_side_is_written_with_the_values_of_a(tmp_path):
    found = gt.diff(model(), WRONG, X, repro=tmp_path / "bug")
    assert found.repro == str(tmp_path / "bug")
    for folder, weight in (("bug", W["w2"].T), ("bug/reference", W["w2"])):
        operators, [given], expected, actual = case(tmp_path / folder)
        assert operators == ["MatMul"]
        assert relative_error(given, HIDDEN) < 1e-5
        assert relative_error(expected, HIDDEN @ W["w2"]) < 1e-5
        assert relative_error(actual, HIDDEN @ weight) < 1e-5
    assert [path.name for path in tmp_path.glob("**/.*")] == []


def test_the_expected_output_is_in_the_layout_of_b(tmp_path):
    turned = "t = Transpose (u) e = Elu (t) s = Transpose (e)"
    gt.diff(model(), model(MLP.replace("s = Relu (u)", turned)), X, repro=tmp_path)
    _, _, expected, actual = case(tmp_path)
    assert relative_error(np.maximum(actual, 0), expected) < 1e-6 < relative_error(actual, expected)


def test_a_piece_grows_until_it_holds_what_is_fused_wrongly(tmp_path):
    # The runtime merges two quantise pairs in a row into one, which rounds in another way.
    pairs = """a = QuantizeLinear (h, coarse, zero) b = DequantizeLinear (a, coarse, zero)
        c = QuantizeLinear (b, fine, zero) d = DequantizeLinear (c, fine, zero) r = Tanh (d)"""
    twice = model(MLP.replace("r = Tanh (h)", pairs))
    assert gt.diff(twice, twice, X, fused=True, repro=tmp_path).repro
    operators, _, expected, actual = case(tmp_path)
    assert operators == ["QuantizeLinear", "DequantizeLinear"] * 2
    assert relative_error(actual, expected) > 0.02
    assert relative_error(case(tmp_path, optimise=False)[3], expected) == 0


def test_an_overflow_keeps_the_expected_value_in_the_wider_type(tmp_path):
    body = "a = Cast <to = %d> (x) s = Mul (a, a) r = Sqrt (s) y = Cast <to = 1> (r)"
    gt.diff(model(body % 1), model(body % 10), X * 1000, repro=tmp_path)
    operators, _, expected, actual = case(tmp_path)
    assert operators == ["Mul"]
    assert np.isinf(actual).any()
    assert relative_error(expected, (X * 1000) ** 2) < 1e-6


def test_an_integer_result_is_written_in_real_numbers(tmp_path):
    weight = np.uint8(np.rint(W["w1"] * 100) + 128)
    b = """q = QuantizeLinear (x, coarse, zero) p = QLinearMatMul (q, coarse, zero, w, fine, zero,
        fine, zero) y = DequantizeLinear (p, fine, zero)"""
    gt.diff(model("y = MatMul (x, w1)"), model(b, w=weight), X * 3, repro=tmp_path)
    operators, _, expected, actual = case(tmp_path)
    assert "QLinearMatMul" in operators
    assert relative_error(expected, X * 3 @ W["w1"]) < 1e-6
    assert np.abs(actual).max() < 1.29 < np.abs(expected).max()


def test_a_recording_as_a_gives_the_expected_values(tmp_path):
    recorded = run_plain(model(outputs="h, r, u, s, y"), {"x": X})
    gt.diff(recorded, WRONG, X, repro=tmp_path)
    assert np.array_equal(case(tmp_path)[2], recorded["u"])
    assert not (tmp_path / "reference").exists()


def test_a_recording_as_b_gives_the_piece_of_a_that_it_departs_from(tmp_path):
    recorded = run_plain(model(outputs="h, r, u, s, y", w2=W["w2"].T), {"x": X})
    found = gt.diff(model(), recorded, X, repro=tmp_path)
    _, _, expected, actual = case(tmp_path)
    assert relative_error(actual, expected) < 1e-6
    assert np.array_equal(tensor(tmp_path / "observed_output_0.pb"), recorded["u"])
    assert "whether it fails alone is unchecked" in found.notes[-1]
    with pytest.raises(gt.InputError, match="both sides are recordings"):
        gt.diff(recorded, recorded, repro=tmp_path / "none")


def test_an_mxnet_side_is_written_as_onnx(tmp_path):
    a, port = CNN.with_name("neuron-symbol.json"), onnx.load(CNN.with_name("neuron.onnx"))
    weight = max(port.graph.initializer, key=lambda t: np.prod(t.dims))
    weight.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 2, weight.name)
    )
    gt.diff(a, port, repro=tmp_path)
    assert relative_error(*case(tmp_path / "reference")[2:]) < 1e-6
    assert relative_error(*case(tmp_path)[2:]) > 0.01


def test_large_weights_go_to_a_file_beside_the_piece(tmp_path, monkeypatch):
    wide = {"w1": randn(8, 64), "w2": randn(64, 8)}
    monkeypatch.setattr(writing, "INLINE_LIMIT", 1000)
    gt.diff(model(**wide), model(**wide | {"w2": -wide["w2"]}), X, repro=tmp_path)
    assert (tmp_path / "model.onnx.data").stat().st_size == wide["w2"].nbytes
    _, _, expected, actual = case(tmp_path)
    assert relative_error(-actual, expected) < 1e-6


def test_a_match_writes_nothing(tmp_path):
    found = gt.testing.assert_same(model(), model(), X, repro=tmp_path / "bug")
    assert found.repro is None
    assert list(tmp_path.iterdir()) == []


def test_a_drift_that_no_piece_shows_leaves_no_folder(tmp_path):
    lost = gt.diff(model(MLP + " z = Exp (y)", "y, z"), model(), X, repro=tmp_path / "b")
    assert lost.notes[-1].startswith("No repro was written")
    assert not (tmp_path / "b").exists()


def test_a_wrong_sequence_is_reported_without_a_repro(tmp_path):
    a, b = (model(f"y = SplitToSequence <axis = {axis}> (x)") for axis in (0, 1))
    assert "is a sequence" in gt.diff(a, b, X, repro=tmp_path).notes[-1]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [".", "mine.txt", "missing/bug"])
def test_a_folder_that_cannot_be_used_is_refused_and_left_as_it_is(name, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(gt.InputError, match="cannot write"):
        gt.diff(model(), WRONG, X, repro=tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.txt": "mine"}


def test_the_command_and_the_assertion_write_a_repro(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.onnx", "b.onnx", "bug")]
    onnx.save(model(), paths[0])
    onnx.save(WRONG, paths[1])
    result = CliRunner().invoke(main, ["diff", *paths[:2], "--repro", paths[2], "--json"])
    assert (result.exit_code, json.loads(result.stdout)["repro"]) == (1, paths[2])
    with pytest.raises(AssertionError, match="Wrote a repro"):
        gt.testing.assert_same(*paths[:2], repro=tmp_path / "other")
    assert case(tmp_path / "bug")[0] == case(tmp_path / "other")[0] == ["MatMul"]
