"""The forms that a provider refuses, fails on or gets wrong still give the CPU's results.

Some tests turn a workaround off, and so fail once a provider has mended its fault.
"""

import numpy as np
import pytest

import graphtap as gt
from graphtap.engines.onnxruntime.adapting import openvino as for_openvino
from graphtap.engines.onnxruntime.adapting import webgpu as for_webgpu
from graphtap.engines.onnxruntime.providers import CPU
from harness.device_cases import RIGHT, WITH_CPU, architecture, compare, rule_cases
from harness.finite_differences import one_node
from harness.node_cases import Case
from harness.onnx_models import parse, randn, relative_error
from tests.devices.conftest import usable

POOLS = parse("""g (float[N,2,4,4] x) => (float[N,2,1,1] y) {
    [relu] h = Relu (x)
    [first] p, i = MaxPool <kernel_shape=[2,2], strides=[2,2]> (h)
    [second] y, j = MaxPool <kernel_shape=[2,2], strides=[2,2]> (p) }""")
UNRANKED = parse("g (float[] x) => (float[] y) { h = Tanh (x)  y = Mul (h, x) }")
X = randn(2, 2, 4, 4)
# The shapes of a node's inputs, and its attributes.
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
}


@pytest.fixture(params=[pytest.param("openvino", marks=pytest.mark.openvino)])
def openvino(request):
    return usable(request.param)


@pytest.mark.parametrize("form", FORMS)
def test_a_faulty_form_matches_the_cpu(device, form):
    (shapes, attributes), operator = FORMS[form], form.split()[0]
    inputs = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    model, feeds = one_node(operator, *inputs, **attributes)
    found = compare(Case(form, operator, model, feeds, list(feeds), {}, None), device)
    assert found.outcome in (RIGHT, WITH_CPU), found.detail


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


def test_a_bad_input_moves_nothing_to_the_cpu(webgpu):
    model = parse("g (float[N] a, float[M] b) => (float[N] y) { [add] y = Add (a, b) }")
    tap = gt.load(model, **webgpu).tap("y")
    with pytest.raises(gt.ModelError, match="in Add node 'add'") as error:
        tap({"a": randn(2), "b": randn(3)})
    assert "--device cpu" not in str(error.value)
    assert not any("takes over" in note for note in tap({"a": randn(2), "b": randn(2)}).notes)


def test_a_node_that_is_refused_by_name_moves_to_the_cpu(openvino, monkeypatch):

    monkeypatch.setattr(for_openvino, "_is_faulty", lambda node: False)
    found = compare(rule_cases()["gridsample"], openvino)
    assert found.outcome == WITH_CPU
    assert "failed on GridSample_0, so the CPU takes over" in found.detail


def test_inputs_of_unknown_rank_match_the_cpu(device):
    found = compare(Case("", "Mul", UNRANKED, {"x": X}, ["x"], {}, None), device)
    assert found.outcome in (RIGHT, WITH_CPU), found.detail


def test_a_refusal_that_names_no_node_suggests_the_cpu(openvino, monkeypatch):
    monkeypatch.setattr(for_openvino, "_readers_of_unknown_ranks", lambda graph: set())
    with pytest.raises(gt.ModelError, match="try `--device cpu`"):
        gt.load(UNRANKED, **openvino).tap("x", grad={"y": X})(X)


def test_the_check_reports_what_openvino_gets_wrong_unaided(openvino, monkeypatch):
    monkeypatch.setattr(for_openvino, "_is_faulty", lambda node: False)
    case = architecture("strided_cnn")
    with pytest.warns(RuntimeWarning, match="part at the gradient at 'x'"):
        gt.load(case.model, **openvino).tap("x", grad="y")(case.feeds)
