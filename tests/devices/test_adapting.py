"""The forms that a provider refuses, fails on or gets wrong still give the CPU's results.

Some tests turn a workaround off, and so fail once a provider has mended its fault.
"""

import re

import numpy as np
import onnxruntime
import pytest

import graphtap as gt
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.adapting import openvino as for_openvino
from graphtap.engines.onnxruntime.adapting import openvino_forms
from graphtap.engines.onnxruntime.adapting import webgpu as for_webgpu
from graphtap.engines.onnxruntime.providers import CPU, providers
from harness.device_cases import RIGHT, WITH_CPU, architecture, compare
from harness.finite_differences import _declared, one_node
from harness.node_cases import Case
from harness.onnx_models import parse, randn, relative_error
from tests.devices.conftest import usable

POOLS = parse("""g (float[N,2,4,4] x) => (float[N,2,1,1] y) {
    [relu] h = Relu (x)
    [first] p, i = MaxPool <kernel_shape=[2,2], strides=[2,2]> (h)
    [second] y, j = MaxPool <kernel_shape=[2,2], strides=[2,2]> (p) }""")
UNRANKED = parse("g (float[] x) => (float[] y) { h = Tanh (x)  y = Mul (h, x) }")
X = randn(2, 2, 4, 4)
# A node's inputs and attributes. A tuple is the shape of a variable, and any other a constant.
FORMS = {
    "ConvTranspose grouped": ([(2, 4, 3, 3), (4, 1, 2, 2)], {"group": 2, "strides": [2, 2]}),
    "ConvTranspose 3-D": ([(1, 2, 2, 2, 2), (2, 2, 2, 2, 2)], {"strides": [2, 2, 2]}),
    "ConvTranspose sized": ([(1, 1, 2, 2), (1, 1, 3, 3)], {"output_shape": [3, 3]}),
    "Conv grouped": ([(2, 2, 5), (4, 1, 2)], {"group": 2, "strides": [2]}),
    "MaxPool": ([(1, 1, 3, 6)], {"kernel_shape": [2, 2], "storage_order": 1, "outputs": 2}),
    "AveragePool": (
        [(1, 2, 6, 5)],
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
    ),
    "AveragePool dilated": (
        [(1, 2, 6, 5)],
        {"kernel_shape": [2, 3], "dilations": [2, 1], "auto_pad": "SAME_UPPER"},
    ),
    "MaxPool padded": (
        [(1, 1, 4)],
        {"kernel_shape": [3], "auto_pad": "SAME_LOWER", "ceil_mode": 1},
    ),
    "Slice backwards": ([(3, 4), [-2], [-99], [1], [-1]], {}),
    "Slice flipped": ([(3, 4), [-1], [-3], [1], [-1]], {}),
    "Resize antialiased": (
        [(3, 3), None, [0.3, 1.7]],
        {"mode": "cubic", "antialias": 1, "coordinate_transformation_mode": "align_corners"},
    ),
    "Resize to one row": (
        [(4, 9), None, None, [1, 5]],
        {"mode": "linear", "antialias": 1, "coordinate_transformation_mode": "align_corners"},
    ),
    "Resize channels last": ([(2, 4, 3, 2), None, None, [2, 5, 8, 2]], {"mode": "linear"}),
    "MatMul empty": ([(2, 0), (0, 4)], {}),
    "MatMul of no rows": ([(2, 0, 3), (2, 3, 4)], {}),
    "Gather empty": ([(2, 0, 4), [1, 1]], {"axis": 2}),
    "Einsum broadcast": ([(2, 3), (1, 1)], {"equation": "ij,ij->i"}),
    "ReduceL2 no axes": ([(2, 3)], {"noop_with_empty_axes": 1}),
    "DFT real inverse": ([(2, 3, 2), 3, 1], {"inverse": 1, "onesided": 1}),
    "STFT complex": ([(2, 15, 2), 5, (6,)], {"onesided": 0}),
    "STFT real": ([(2, 15, 1), 5, (6,)], {"onesided": 0}),
    "LSTM coupled": ([(2, 1, 3), (1, 8, 3), (1, 8, 2)], {"hidden_size": 2, "input_forget": 1}),
    "GRU": ([(2, 1, 3), (1, 6, 3), (1, 6, 2)], {"hidden_size": 2, "activations": ["Elu", "Tanh"]}),
    "RoiAlign": ([(2, 2, 5, 6), [[0.3, 0.4, 3.1, 3.7]], [1]], {"output_width": 3}),
    "Max of one": ([(2, 5)], {}),
    "MultiHeadAttention": (
        [(2, 2, 4), (2, 3, 4), (2, 3, 6)],
        {"num_heads": 2, "unidirectional": 1, "domain": "com.microsoft"},
    ),
}
FREE_SIZES = (
    "Resize antialiased",
    "MatMul of no rows",
    "Einsum broadcast",
    "RoiAlign",
    "Max of one",
)


def constant(x):
    array = None if x is None else np.array(x)
    return np.float32(array) if array is not None and array.dtype == float else array


@pytest.fixture(params=[pytest.param("openvino", marks=pytest.mark.openvino)])
def openvino(request):
    return usable(request.param)


@pytest.mark.parametrize("form", FORMS)
def test_a_faulty_form_matches_the_cpu(device, form):
    (given, attributes), operator = FORMS[form], form.split()[0]
    inputs = [
        randn(*x, seed=i) if isinstance(x, tuple) else constant(x) for i, x in enumerate(given)
    ]
    wrt = [f"x{i}" for i, x in enumerate(given) if isinstance(x, tuple)]
    shapes = "dynamic" if form in FREE_SIZES else "static"
    model, feeds = _declared(*one_node(operator, *inputs, **attributes), wrt, shapes, True)
    found = compare(Case(form, operator, model, feeds, wrt, {}, None), device)
    assert found.outcome in (RIGHT, WITH_CPU), found.detail


@pytest.mark.parametrize("transposed", [0, 1])
def test_the_gradient_of_a_square_linear_layer(device, transposed):
    w, x, dy = randn(8, 8), randn(4, 8, seed=1), randn(4, 8, seed=2)
    text = f"g (float[N,8] x) => (float[N,8] y) {{ y = Gemm <transB={transposed}> (x, w) }}"
    found = gt.extract(parse(text, 20, {"w": w}), x, "x", grad={"y": dy}, **device)
    np.testing.assert_allclose(found.grads["x"], dy @ (w if transposed else w.T), atol=1e-5)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("stored", [np.float32, np.float16])
def test_the_gradient_of_a_strided_layer_with_a_square_kernel(device, operator, stored):
    model = parse(
        f"""g (float[N,8,H,W] x) => (float[N,8,A,B] y) {{
        w = Cast <to=1> (stored)  y = {operator} <strides=[2,2]> (x, w) }}""",
        weights={"stored": randn(8, 8, 2, 2, dtype=stored)},
    )
    found = compare(Case("", operator, model, {"x": randn(2, 8, 6, 6)}, ["x"], {}, None), device)
    assert found.outcome in (RIGHT, WITH_CPU), found.detail


def test_an_exposed_convolution_stays_on_the_device_beside_a_node_on_the_cpu(device):
    if device.name == "openvino" and providers(Runtime(**device))[0].device is not None:
        pytest.skip("OpenVINO's plug-in gets no copies of convolutions' results")
    model = parse(
        """g (float[N,2,4,4] x) => (float[N,2] y) {
        [conv] c = Conv (x, w)  h = Relu (c)  t = Tanh (h)  [det] y = Det (t) }""",
        weights={"w": randn(2, 2, 3, 3)},
    )
    placement = gt.load(model, **device).tap("c").placement
    assert (placement["conv"], placement["det"]) == (device.provider, CPU)


def test_a_selection_of_axes_sends_no_product_to_the_cpu(webgpu):
    model = parse("""g (float[A,B] x, float[C,D] b, float[B,B] w) => (float[A,B] y) {
        h = MatMul (x, w)  y = Add (h, b) }""")
    placement = gt.load(model, **webgpu).tap("x", grad="y").placement
    assert any("NonZero" in name for name in placement)
    assert {x for name, x in placement.items() if name.endswith(("MatMul", "Gemm"))} == {
        webgpu.provider
    }


def test_a_product_over_no_selected_rows_is_zero(device):
    model = parse("""g (float[N,3] x, bool[N] keep, float[3,2] w) => (float y) {
        rows = Compress <axis=0> (x, keep)  h = MatMul (rows, w)
        y = ReduceSum <keepdims=0> (h) }""")
    tap = gt.load(model, check_device=False, **device).tap("w", grad="y")
    for keep in ([True, False], [False, False]):
        feeds = {"x": randn(2, 3), "keep": np.array(keep), "w": randn(3, 2)}
        expected = np.outer(feeds["x"][keep].sum(0), [1, 1])
        np.testing.assert_allclose(tap(feeds).grads["w"], expected, atol=1e-6)


@pytest.mark.filterwarnings("error:Do not trust")
def test_outputs_that_repeat_a_tensor_are_right_and_raise_no_alarm(device):
    case = architecture("transformer")
    found, expected = (
        gt.load(case.model, **options).tap("*", grad="y")(case.feeds) for options in (device, {})
    )
    assert relative_error(found.grads["x"], expected.grads["x"]) < 1e-4


def test_the_users_nodes_stay_on_the_cpu_beside_ours(webgpu):
    model = gt.load(POOLS, provider_options={"forceCpuNodeNames": "relu"}, **webgpu)
    placement = model.tap(["h", "i", "j"]).placement
    assert {placement[name] for name in ("relu", "first", "second")} == {CPU}


def test_a_node_that_fails_in_a_run_moves_to_the_cpu_with_its_like(webgpu, monkeypatch):
    monkeypatch.setattr(for_webgpu, "_is_faulty", lambda node: False)
    tap = gt.load(POOLS, **webgpu).tap(["i", "j"])
    for _ in range(2):
        found = tap(X)
        np.testing.assert_array_equal(found.values["j"], gt.extract(POOLS, X, "j").values["j"])
        [note] = [note for note in found.notes if "the CPU takes over" in note]
        assert "first" in note
        assert "second" in note
        assert any("runs on the CPU" in note and "2 MaxPool" in note for note in found.notes)


def test_a_bad_input_moves_nothing_to_the_cpu(webgpu):
    model = parse("g (float[N] a, float[M] b) => (float[N] y) { [add] y = Add (a, b) }")
    tap = gt.load(model, **webgpu).tap("y")
    with pytest.raises(gt.ModelError, match="in Add node 'add'") as error:
        tap({"a": randn(2), "b": randn(3)})
    assert "--device cpu" not in str(error.value)
    assert not any("takes over" in note for note in tap({"a": randn(2), "b": randn(2)}).notes)


def test_a_node_that_is_refused_by_name_moves_to_the_cpu(openvino, monkeypatch):
    monkeypatch.setattr(openvino_forms, "is_faulty", lambda *arguments: False)
    # OpenVINO's own build refuses the first node, and its plug-in the second.
    model = parse(
        """g (float[1,1,2,2] x, float[1,2,2,2] grid, int64[A] axes)
        => (float[1,1,2,2] h, float[] y) {
        [warp] h = GridSample <mode="linear"> (x, grid)  [sum] y = ReduceSum (x, axes) }""",
        20,
    )
    feeds = {"x": randn(1, 1, 2, 2), "grid": randn(1, 2, 2, 2), "axes": np.array([2])}
    found = gt.extract(model, feeds, ["h", "y"], **openvino)
    np.testing.assert_allclose(found.values["y"], feeds["x"].sum(2, keepdims=True), atol=1e-6)
    assert re.search("failed on (warp|sum), so the CPU takes over", " ".join(found.notes))


def test_inputs_of_unknown_rank_match_the_cpu(device):
    found = compare(Case("", "Mul", UNRANKED, {"x": X}, ["x"], {}, None), device)
    assert found.outcome in (RIGHT, WITH_CPU), found.detail


def test_a_refusal_that_names_no_node_suggests_the_cpu(openvino, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("Output names mismatch")

    monkeypatch.setattr(onnxruntime, "InferenceSession", refuse)
    with pytest.raises(gt.ModelError, match="try `--device cpu`"):
        gt.load(UNRANKED, **openvino).tap("x", grad={"y": X})(X)


def test_the_check_reports_what_openvino_gets_wrong_unaided(openvino, monkeypatch):
    monkeypatch.setattr(openvino_forms, "is_faulty", lambda *arguments: False)
    monkeypatch.setattr(for_openvino, "_copy_shared_square_kernels", lambda builder: None)
    case = architecture("strided_cnn")
    with pytest.warns(RuntimeWarning, match="part at the gradient at 'x'"):
        gt.load(case.model, **openvino).tap("x", grad="y")(case.feeds)
