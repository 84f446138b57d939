"""Which providers a device stands for, and what is said when it cannot be used."""

import json
from types import SimpleNamespace

import onnxruntime
import pytest
from click.testing import CliRunner

import graphtap as gt
from graphtap.cli import main
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import cuda, plugins, providers, session
from graphtap.engines.onnxruntime.failures import Failures
from graphtap.engines.onnxruntime.providers import CPU, CUDA, OPENVINO, TENSORRT, WEBGPU
from harness.onnx_models import CNN, parse, randn

HAS_CUDA = CUDA in onnxruntime.get_available_providers()


@pytest.fixture
def claims_cuda(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])


@pytest.mark.parametrize(
    "options", [{"device": "cuda"}, {"device": "cuda:1"}, {"provider": "cuda"}]
)
@pytest.mark.parametrize(("mixed", "why"), [(False, "CPU build"), (True, "has overwritten")])
def test_cuda_on_a_cpu_build_says_why(options, mixed, why, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    monkeypatch.setattr(providers, "_installed", lambda package: mixed)
    with pytest.raises(gt.DeviceError, match=f"{why}.*onnxruntime-gpu\\[cuda,cudnn\\]"):
        gt.load(CNN, **options)


@pytest.mark.skipif(HAS_CUDA, reason="needs a runtime that cannot start CUDA")
@pytest.mark.filterwarnings("ignore")
def test_a_fall_back_to_the_cpu_is_an_error(claims_cuda):
    with pytest.raises(gt.DeviceError, match="did not start on cuda"):
        gt.load(CNN, device="cuda").tap()


def chosen(**options):
    return [(each.name, each.options) for each in providers.providers(Runtime(**options))]


def test_tf32_is_off_unless_asked_for(claims_cuda):
    assert chosen(device="cuda:1") == [(CUDA, {"device_id": "1", "use_tf32": "0"}), (CPU, {})]
    assert chosen(device="cuda", tf32=True)[0][1]["use_tf32"] == "1"


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ("y = Conv (x, x)", "1"),
        ("h = Conv (x, x) f = Cast <to = 1> (h) y = MatMul (f, f)", "0"),
    ],
)
def test_a_float16_model_keeps_its_tensor_cores(claims_cuda, body, allowed):
    kind = "float16" if allowed == "1" else "float"
    model = gt.load(parse(f"g (float16[1,1,2,2] x) => ({kind}[] y) {{ {body} }}"))
    runtime = Runtime(device="cuda")
    found = cuda.for_graph(providers.providers(runtime), runtime, model.source.standard.graph)
    assert found[0].options["use_tf32"] == allowed


def test_cuda_takes_the_nodes_that_tensorrt_rejects(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    assert chosen(provider="tensorrt", provider_options=(("trt_fp16_enable", "1"),)) == [
        (TENSORRT, {"device_id": "0", "trt_fp16_enable": "1"}),
        (CUDA, {"device_id": "0", "use_tf32": "0"}),
        (CPU, {}),
    ]


def plug_in(monkeypatch, name, *types, failure=None):
    hardware = [SimpleNamespace(type=SimpleNamespace(name=kind)) for kind in types]
    devices = tuple(SimpleNamespace(device=each, place=i) for i, each in enumerate(hardware))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    monkeypatch.setattr(plugins, "installed", lambda: [plugins.Plugin(name, devices, failure)])


@pytest.mark.parametrize(("asked", "place"), [(None, 1), ("npu", 0), ("GPU", 2), ("GPU.1", 3)])
def test_device_type_chooses_among_the_devices_of_a_plug_in(monkeypatch, asked, place):
    plug_in(monkeypatch, OPENVINO, "NPU", "CPU", "GPU", "GPU")
    options = (("device_type", asked),) if asked else ()
    first, last = providers.providers(Runtime(provider="OpenVINO", provider_options=options))
    assert (first.device.place, last.name) == (place, CPU)
    assert list(first.options) == ([] if asked else ["load_config"])
    assert first.may_round == (asked is not None)


@pytest.mark.parametrize(
    ("installed", "options", "message"),
    [
        ([OPENVINO], {"device": "webgpu"}, "pip install onnxruntime-ep-webgpu"),
        ([WEBGPU], {"provider": "openvino"}, "pip install onnxruntime-ep-openvino"),
        ([WEBGPU], {"device": "webgpu"}, "no GPU.*ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1"),
        ([OPENVINO], {"provider": "openvino"}, "only Intel's"),
        ([WEBGPU], {"provider": "abacus"}, "no provider 'abacus'.*graphtap devices"),
        ([WEBGPU], {"device": "webgpu", "provider": "cpu"}, "cannot run on the device webgpu"),
        (
            [OPENVINO, "CPU"],
            {"provider": "openvino", "provider_options": {"device_type": "GPU"}},
            "no device GPU. It has: CPU",
        ),
    ],
)
def test_a_plug_in_that_cannot_be_used_says_why(monkeypatch, installed, options, message):
    plug_in(monkeypatch, *installed)
    with pytest.raises(gt.DeviceError, match=message):
        gt.load(CNN, **options)


def test_the_command_lists_each_device_with_what_it_needs(monkeypatch):
    plug_in(monkeypatch, WEBGPU, failure="its library is damaged")
    lines = CliRunner().invoke(main, ["devices"]).output.splitlines()
    assert [line.split()[:3] for line in lines] == [
        ["--device", "cpu", "ready"],
        ["--device", "cuda", "unavailable:"],
        ["--device", "webgpu", "unavailable:"],
        ["--provider", "openvino", "unavailable:"],
    ]
    assert "[cuda,cudnn]" in lines[1]
    assert "damaged" in lines[2]
    rows = json.loads(CliRunner().invoke(main, ["devices", "--json"]).output)
    assert [row["provider"] for row in rows if row["usable"]] == [CPU]


def test_provider_options_without_a_provider_are_noted():
    found = gt.extract(CNN, randn(1, 3, 32, 32), provider_options={"device_type": "GPU"})
    assert any("ignores the provider options device_type" in note for note in found.notes)


def test_on_the_cpu_every_node_is_there(cnn):
    placement = cnn.tap(grad="logits").placement
    assert set(placement.values()) == {CPU}
    assert "/block/Add" in placement


def test_a_missing_cudnn_is_a_device_error(cnn, monkeypatch):
    def run(*arguments):
        raise RuntimeError("cuDNN is unavailable: failed to load libcudnn.so.9")

    opened = session.Session(cnn.source.standard, Runtime(), "cnn")
    on_cuda = Failures("cnn", Runtime(device="cuda"), [providers.Provider(CUDA, {})])
    monkeypatch.setattr(opened, "_failures", on_cuda)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    with pytest.raises(gt.DeviceError, match=r"libcudnn.*\[cuda,cudnn\]"):
        opened.run({})


@pytest.mark.filterwarnings("ignore")
def test_missing_libraries_are_named_and_leave_the_json_whole(monkeypatch):
    def preload_dlls():
        print("Failed to load libcublas.so.13: no such file\nPlease install CUDA.")

    def opened(self, model, options, chosen, **more):
        if chosen[0][0] == TENSORRT:
            raise RuntimeError("Please install TensorRT libraries as mentioned in the GPU page")
        real(self, model, options, [CPU], **more)

    real = onnxruntime.InferenceSession.__init__
    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", opened)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_dlls)
    monkeypatch.setattr(cuda, "load_libraries", cuda.load_libraries.__wrapped__)
    monkeypatch.setattr(plugins, "installed", list)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    rows = json.loads(CliRunner().invoke(main, ["devices", "--json"]).stdout)
    details = {row["provider"]: row["detail"] for row in rows}
    assert "did not load: libcublas.so.13." in details[CUDA]
    with pytest.raises(gt.DeviceError, match=r"TensorRT cannot be used.*LD_LIBRARY_PATH"):
        gt.load(CNN, provider="tensorrt").tap()
