"""Selecting, pruning, feeding and reading a tap."""

import gc
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import graphtap as gt
from harness.onnx_models import build, parse, randn, relative_error, run_plain

CNN = Path(__file__).parent.parent / "models" / "cnn.onnx"
IMAGE, X = randn(2, 3, 32, 32), randn(2, 3)
RELU = parse("g (float[N,3] x) => (float[N,3] y) { y = Relu (x) }")


@pytest.mark.parametrize(
    ("select", "names"),
    [
        ("sum", ["sum"]),
        ("block", ["relu2"]),
        ("/block/Add", ["sum"]),
        ("op:Conv", ["conv0", "conv1", "conv2"]),
        ("op:G*", ["pooled", "logits"]),
        ("block.conv?", ["conv1", "conv2"]),
        ("*relu*", ["relu0", "relu1", "relu2"]),
        (["fc", "image", "stem"], ["image", "relu0", "logits"]),
        ("model", ["logits"]),
        ("fc.bias", ["fc.bias"]),
        ([], []),
    ],
)
def test_patterns(select, names):
    assert list(gt.extract(CNN, IMAGE, select=select).values) == names


@pytest.mark.parametrize("name", ["w*", "w[0]", "op:Relu", "n1", "why?", "a\nb"])
def test_an_exact_tensor_name_wins(name):
    nodes = [
        helper.make_node("Neg", ["x"], [name], "n0"),
        helper.make_node("Relu", [name], ["w0"], "n1"),
    ]
    assert list(gt.extract(build(nodes, {"x": [2, 3]}, ["w0"]), X, select=name).values) == [name]


def test_a_pattern_that_matches_nothing_lists_the_nearest():
    with pytest.raises(gt.GraphtapError, match=r"'blok\*'.*\nNearest: block") as caught:
        gt.load(CNN).tap(["stem", "blok*"])
    assert isinstance(caught.value, KeyError)


def test_results_are_read_only_and_can_be_narrowed():
    result = gt.extract(CNN, IMAGE, select=["block*"])
    assert list(result.values.match("op:Relu")) == ["relu1", "relu2"]
    assert result.forward_output.keys() == [
        "block",
        *(f"block.{n}" for n in ("conv1", "conv2", "relu1", "relu2")),
    ]
    assert "block.conv1" not in result.forward_input
    assert result.parameters["block.conv1"].keys() == ["block.conv1.bias", "block.conv1.weight"]
    assert len(result.parameters) == 4
    assert "float32[2,8,16,16]" in repr(result)
    with pytest.raises(TypeError):
        result.values["sum"] = 0
    with pytest.raises(gt.GraphtapError, match="needs one entry"):
        result.forward_output["block*"].get_value()


def test_without_outputs_only_the_work_up_to_the_selection_is_left(tmp_path):
    tap = gt.load(CNN).tap("stem", outputs=False)
    tap.save(tmp_path / "stem.onnx")
    saved = onnx.load(tmp_path / "stem.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [node.op_type for node in saved.graph.node] == ["Conv", "Relu"]
    assert len(saved.graph.initializer) == 2
    assert not tap(IMAGE).outputs
    assert_allclose(
        run_plain(saved, {"image": IMAGE})["relu0"], tap(IMAGE).values["relu0"], atol=1e-6
    )


def test_pruning_drops_unknown_operators_and_needless_inputs():
    model = parse(
        "g (float[N,3] x, float[N] z) => (float[] y) { a = Neg (x) y = my.Op (a, z) }", my=1
    )
    tap = gt.load(model).tap("a", outputs=False)
    for given in (X, {"x": X}, {"x": X, "z": np.zeros(2)}):
        assert_array_equal(tap(given).values["a"], -X)
    with pytest.raises(gt.ModelError, match=r"my:Op.*--custom-ops"):
        gt.load(model).tap()


@pytest.mark.parametrize(
    "given",
    [X.astype("f8"), X.astype(">f4"), np.asfortranarray(X), X.tolist(), X[::-1].copy()[::-1]],
)
def test_inputs_that_mean_the_same_are_cast(given):
    assert_array_equal(gt.extract(RELU, given).values["y"], np.maximum(X, 0))


def test_a_missing_batch_axis_is_added():
    assert gt.extract(RELU, X[0]).values["y"].shape == (1, 3)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("float", {"z": X}, "no input 'z'"),
        ("float", {}, "no value was given for 'x'"),
        ("float", X.T, r"shape \[3, 2\]"),
        ("float", X[None, None], r"shape \[1, 1, 2, 3\]"),
        ("float", X.astype(str), "is string, not float32"),
        ("float", X.astype(complex), "is complex128, not float32"),
        ("float", X * np.float64(1e300), "cannot hold"),
        ("float", [[1, 2, 3], [4]], "not an array"),
        ("int64", X, "is float32, not int64"),
        ("int32", np.full((1, 3), 2**40), "cannot hold"),
        ("uint64", np.full((1, 3), -1), "cannot hold"),
        ("bool", np.full((1, 3), 2), "cannot hold"),
    ],
)
def test_wrong_inputs_are_refused_with_what_is_expected(kind, given, message):
    model = parse(f"g ({kind}[N,3] x) => ({kind}[N,3] y) {{ y = Identity (x) }}")
    with pytest.raises(gt.InputError, match=rf"{message}.*\n.*takes x \w+\[N,3\]"):
        gt.extract(model, given)


def test_dimensions_of_one_name_may_differ():
    model = parse(
        "g (float[N,N] x, float[N,N] z) => (float[N,N] y) { y = Mul (x, z) s = Shape (y) }"
    )
    result = gt.extract(model, {"x": X, "z": X[:1]}, grad="y")
    assert result.values["s"].tolist() == [2, 3]
    assert_allclose(result.grads["z"], X.sum(0, keepdims=True))


def test_an_initializer_that_is_an_input_has_a_default():
    model = parse(
        "g (float[N,3] x, float k) => (float[N,3] y) { y = Mul (x, k) }",
        weights={"k": np.float32(2)},
    )
    tap = gt.load(model).tap()
    assert_array_equal(tap(X).values["y"], 2 * X)
    assert_array_equal(tap({"x": X, "k": 3.0}).values["y"], 3 * X)


def test_a_fixed_batch_of_one_takes_several_samples():
    weights = {"w": randn(4, 4), "rows": [5, 4], "back": [1, 5, 4]}
    model = parse(
        """g (float[1,5,4] x) => (float[1,5,4] y) {
          t = Transpose <perm = [1,0,2]> (x)  flat = Reshape (x, rows)
          h = MatMul (flat, w)  y = Reshape (h, back)  s = Shape (x)
        }""",
        weights=weights,
    )
    x = randn(3, 5, 4)
    result = gt.extract(model, x)
    assert_array_equal(result.values["t"], x.transpose(1, 0, 2))
    assert_array_equal(result.values["flat"], x)
    assert_allclose(result.outputs["y"], x @ weights["w"], atol=1e-6)
    assert result.values["s"].tolist() == [1, 5, 4]
    assert "3 samples took 3 runs" in result.notes[0]
    assert_allclose(gt.extract(model, x, reduce="mean").values["t"], x.mean(1), atol=1e-6)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_types_that_numpy_lacks_go_in_and_come_out(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=1),
        helper.make_node("Cast", ["wide"], ["y"], to=helper.np_dtype_to_tensor_dtype(dtype)),
    ]
    x = np.array([0, 1, 3, 4, 6]).astype(dtype)
    values = gt.extract(build(nodes, {"x": (dtype, [5])}, ["y"], opset=21), x).values
    assert values["x"].dtype == values["y"].dtype == dtype
    assert values["wide"].tolist() == values["y"].astype(float).tolist() == [0, 1, 3, 4, 6]


def test_maps_go_in_and_come_out():
    model = parse(
        """g (map(string, float) row) => (seq(map(int64, float)) y) {
          v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (row)
          y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (v)
        }""",
        ai_onnx_ml=1,
    )
    values = gt.extract(model, {"row": {"b": 2.0}}).values
    assert values["v"].tolist() == [[0, 2]]
    assert values["y"] == [{7: 0, 9: 2}]


def test_a_quantised_graph_equals_a_session_with_fusion_off(tmp_path):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"image": IMAGE}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(CNN, tmp_path / "q.onnx", Reader())
    expected = run_plain(tmp_path / "q.onnx", {"image": IMAGE}, optimise=False)["logits"]
    for select in (None, "stem.conv"):
        assert_array_equal(
            gt.extract(tmp_path / "q.onnx", IMAGE, select).outputs["logits"], expected
        )


def test_operators_that_only_the_runtime_knows_have_types():
    model = parse(
        "g (float[N,5,3] x) => (float[] y) { g = com.microsoft.Gelu (x) y = Neg (g) }",
        com_microsoft=1,
    )
    info = gt.load(model).tensors["y"]
    assert (info.dtype, info.shape) == (np.float32, ("N", 5, 3))


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("big = ConstantOfShape (huge)  y = Add (big, x)", [1.0]),
        ("c = Unsqueeze (x, axis)  m = Mul (c, x)  y = ReduceSum (m)", np.zeros(3_000_000)),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_it_runs(body, x):
    model = parse(
        f"g (float[N] x) => (float[] y) {{ {body} }}",
        weights={"huge": [3 * 10**6] * 2, "axis": [1]},
    )
    with pytest.raises(gt.InputError, match=r"needs about \d+\.0 TB.*Select fewer.*reduce"):
        gt.extract(model, x)


def test_a_deep_graph_meets_no_recursion_limit():
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000)]
    values = gt.extract(build(nodes[::-1], {"t0": ["N", 3]}, ["t3000"]), X).values
    assert_array_equal(values["t2999"], -X)


def test_every_public_name_imports():
    assert all(getattr(gt, name) is not None for name in gt.__all__)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [(gt.CrossEntropy(), np.array([3, 7])), (gt.MeanSquaredError(), randn(2, 10))],
)
def test_a_saved_tap_with_labels_passes_the_checker_and_runs(loss, labels, tmp_path):
    x, tap = randn(2, 3, 32, 32), gt.load(CNN).tap("relu1", grad=loss)
    tap.save(tmp_path / "tap.onnx")
    onnx.checker.check_model(tmp_path / "tap.onnx", full_check=True)
    plain = run_plain(tmp_path / "tap.onnx", {tap.inputs[0]: x, "labels": labels})
    assert relative_error(plain["grad:relu1"], tap(x, labels=labels).grads["relu1"]) < 1e-5


def test_a_loss_says_so_if_it_passes_over_a_softmax_output():
    text = "g (float[N,3] x) => (float[N,3] box, float[N,3] p) { box = Neg (x) p = Softmax (x) }"
    (note,) = gt.extract(parse(text), X, grad=gt.CrossEntropy(), labels=[0, 1]).notes
    assert "first output, 'box'" in note
    assert "'p'" in note
    assert gt.extract(parse(text), X, grad=gt.CrossEntropy("p"), labels=[0, 1]).notes == []


@pytest.mark.parametrize("options", [{}, {"grad": "logits"}, {"max_memory": "20kB"}])
def test_a_results_arrays_go_with_it_without_waiting_for_the_collector(options):
    tap, seen = gt.load(CNN).tap(**options), []

    def watch(result):
        seen.append(weakref.ref(result.forward_output["stem"].get_value()))

    gc.disable()
    try:
        watch(tap(IMAGE))
        tap.run(gt.dataset(IMAGE, labels=[0, 1], batch_size=1), callbacks=watch)
        assert [array() is None for array in seen] == [True] * 3
    finally:
        gc.enable()
