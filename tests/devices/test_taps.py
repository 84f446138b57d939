"""Each feature of a tap gives on a device what it gives on the CPU."""

import os

import numpy as np
import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from graphtap.engines.onnxruntime.device_array import DeviceArray
from graphtap.engines.onnxruntime.providers import CPU, SOFTWARE_ADAPTER
from graphtap.plan import REDUCTIONS
from harness.onnx_models import CNN, parse, randn, relative_error

X = randn(4, 3, 32, 32)
pytestmark = pytest.mark.filterwarnings("error:Do not trust")


def cam(model):
    h, logits = model["block"], model["logits"]
    return {"select": {"cam": np.maximum((gt.grad(logits[:, 3], h) * h).sum(axis=1), 0)}}


REQUESTS = {
    "values": lambda model: {},
    "gradients": lambda model: {"grad": "logits[:, 3]", "grad_parameters": "*"},
    "loss": lambda model: {"grad": gt.CrossEntropy(), "grad_parameters": "*"},
    "patch array": lambda model: {"grad": "logits", "patch": {"relu1": randn(8, 16, 16)}},
    "patch channels": lambda model: {"grad": "logits", "patch": {"relu1": gt.ZeroChannels([1])}},
    "patch function": lambda model: {"grad": "logits", "patch": {"relu1": lambda h: 2 * h + 1}},
    "expression": cam,
    "passes": lambda model: {"grad": "logits", "max_memory": "200kB"},
    **{how: lambda model, how=how: {"grad": "logits", "reduce": how} for how in REDUCTIONS},
}


def assert_same(found, expected):
    for section in ("values", "grads", "outputs"):
        ours, theirs = getattr(found, section), getattr(expected, section)
        assert list(ours) == list(theirs)
        for name, value in theirs.items():
            assert relative_error(np.asarray(ours[name]), value) < 1e-4, (section, name)


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_tap_gives_the_results_of_the_cpu(device, kind, cnn):
    labels = [1, 2, 3, 4] if kind == "loss" else None
    found, expected = (
        m.tap(**REQUESTS[kind](m))(X, labels=labels) for m in (gt.load(CNN, **device), cnn)
    )
    assert_same(found, expected)


def test_results_stay_on_the_device_and_feed_the_next_call(device, cnn, monkeypatch):
    model = gt.load(CNN, check_device=False, **device)
    tap = model.tap({"next": model["image"] + gt.grad(model["logits"][:, 3], model["image"])})
    kept = tap(X, keep_on_device=True).values["next"]
    assert kept.device == ("cpu" if device.name == "openvino" else device.name)
    with monkeypatch.context() as patch:
        patch.setattr(DeviceArray, "__array__", None)
        again, on_host = tap(kept, keep_on_device=True), tap(kept)
    expected = cnn.tap({"next": "image + grad(logits[:, 3], image)"})
    for found in (again, on_host):
        assert_same(found, expected(expected(X).values["next"]))
    # A tap on another device copies it.
    assert_same(expected(kept), expected(expected(X).values["next"]))


def test_a_data_set_goes_into_a_store(device, cnn):
    data, options = randn(10, 3, 32, 32), {"grad": "logits[:, 3]", "reduce": "mean"}
    run = (
        gt.load(CNN, **device)
        .tap("op:Relu", **options)
        .run(gt.dataset(data, batch_size=4), out="run")
    )
    expected = cnn.tap("op:Relu", **options)(data)
    for name in expected.values:
        assert relative_error(run.values[name][:], expected.values[name]) < 1e-4
        assert relative_error(run.grads[name][:], expected.grads[name]) < 1e-4


def test_the_model_and_its_backward_graph_are_placed_on_the_device(device):
    tap = gt.load(CNN, **device).tap(grad="logits", grad_parameters="*")
    assert {tap.placement[name] for name in ("/stem/conv/Conv", "/fc/Gemm")} == {device.provider}
    assert not [note for note in tap(X).notes if "runs on the CPU" in note]


def test_work_that_falls_back_to_the_cpu_is_named(device):
    model = parse("g (float[N,4,4] x) => (float[N] y) { h = Relu (x) [det] y = Det (h) }")
    tap = gt.load(model, **device).tap()
    assert tap.placement["det"] == CPU
    assert any("runs on the CPU" in note and "1 Det" in note for note in tap(randn(2, 4, 4)).notes)


def test_the_command_runs_on_the_device(device):
    [(option, value)] = device.items()
    result = CliRunner().invoke(
        main, ["extract", str(CNN), f"--{option}", value, "--grad", "logits"]
    )
    assert result.exit_code == 0, result.output
    listed = CliRunner().invoke(main, ["devices"]).output
    assert [f"--{option}", value, "ready"] in [
        line.replace(":", " ").split()[:3] for line in listed.splitlines()
    ]


def test_the_fused_form_is_the_devices(webgpu):
    found = gt.diff(CNN, gt.load(CNN, **webgpu), X, fused=True)
    assert found.match


def test_each_convolution_has_its_time(webgpu):
    layers = gt.summary(gt.load(CNN, **webgpu), time=True, select="op:Conv").layers
    assert [path for path in layers if layers[path].seconds > 0] == [
        "stem.conv",
        "block.conv1",
        "block.conv2",
    ]


def test_a_software_adapter_is_noted(webgpu):
    notes = gt.extract(CNN, X, **webgpu).notes
    assert any("software adapter" in note for note in notes) == (SOFTWARE_ADAPTER in os.environ)


def test_a_providers_option_reaches_it(webgpu):
    options = {"forceCpuNodeNames": "/block/Add"}
    assert gt.load(CNN, provider_options=options, **webgpu).tap().placement["/block/Add"] == CPU


def test_a_provider_that_parts_from_the_cpu_is_reported_in_every_batch(webgpu):
    # The CPU computes float16 in float32, so only the device overflows.
    model = parse("""g (float16[N,4] x) => (float16[N,4] y) {
        square = Mul (x, x)  y = Div (square, x) }""")
    x = np.full((2, 4), 300, np.float16)
    tap = gt.load(model, **webgpu).tap("y")
    with pytest.warns(RuntimeWarning, match="part at 'y', in shape, or in what is not finite"):
        tap(x)
    assert tap(x / 300).notes[0].startswith("Do not trust these results")
    passes = gt.load(model, **webgpu).tap(["square", "y"], max_memory=16)
    with pytest.warns(RuntimeWarning, match="Do not trust"):
        passes(x)
    assert passes(x).notes[0].startswith("Do not trust these results")
    assert passes.placement == tap.placement
    assert not any(
        "trust" in note for note in gt.extract(model, x, "y", check_device=False, **webgpu).notes
    )
