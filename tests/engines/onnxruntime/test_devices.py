import onnxruntime
import pytest

import graphtap as gt
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime import session
from harness.onnx_models import CNN, randn, relative_error

HAS_CUDA = session.CUDA in onnxruntime.get_available_providers()


@pytest.fixture
def claims_cuda(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [session.CUDA, session.CPU])


@pytest.mark.parametrize(
    "options", [{"device": "cuda"}, {"device": "cuda:1"}, {"provider": "cuda"}]
)
@pytest.mark.parametrize(("mixed", "why"), [(False, "CPU build"), (True, "has overwritten")])
def test_cuda_on_a_cpu_build_says_why(options, mixed, why, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [session.CPU])
    monkeypatch.setattr(session, "_installed", lambda package: mixed)
    with pytest.raises(gt.DeviceError, match=f"{why}.*pip install onnxruntime-gpu"):
        gt.load(CNN, **options)


@pytest.mark.skipif(HAS_CUDA, reason="needs a runtime that cannot start CUDA")
@pytest.mark.filterwarnings("ignore")
def test_a_fall_back_to_the_cpu_is_an_error(claims_cuda):
    with pytest.raises(gt.DeviceError, match="did not start on cuda"):
        gt.load(CNN, device="cuda").tap()


def test_tf32_is_off_unless_asked_for(claims_cuda):
    assert session.providers(Runtime(device="cuda:1"))[0] == (
        session.CUDA,
        {"device_id": "1", "use_tf32": "0"},
    )
    assert session.providers(Runtime(device="cuda", tf32=True))[0][1]["use_tf32"] == "1"


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu and a CUDA device")
@pytest.mark.parametrize("reduce", [None, "stats"])
def test_cuda_gives_the_values_and_gradients_of_the_cpu(reduce):
    options = {"grad": "logits[:, 3]", "grad_parameters": "*", "reduce": reduce}
    cpu, gpu = (gt.extract(CNN, randn(4, 3, 32, 32), device=d, **options) for d in ("cpu", "cuda"))
    for found, expected in ((gpu.values, cpu.values), (gpu.grads, cpu.grads)):
        assert all(relative_error(found[name], expected[name]) < 1e-4 for name in expected)
