import gc

import numpy as np
import onnxruntime
import pytest
import torch

import graphtap as gt
from harness.onnx_models import CNN, parse, randn, relative_error

NO_CUDA = "CUDAExecutionProvider" not in onnxruntime.get_available_providers()
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(NO_CUDA, reason="no GPU")])


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_pytorch_takes_the_results_without_a_copy(device):
    x, options = randn(2, 3, 32, 32), {"grad": gt.CrossEntropy(), "grad_parameters": "fc.*"}
    expected = gt.extract(CNN, x, labels=[1, 2], **options)
    tap = gt.load(CNN, device=device).tap(**options)
    result = tap(x, labels=[1, 2], keep_on_device=True)
    # Neither a later run nor the end of the tap may touch what was handed out.
    tap(-x, labels=[0, 0], keep_on_device=True)
    del tap
    gc.collect()
    for section in ("values", "grads", "outputs"):
        for name, value in getattr(expected, section).items():
            tensor = torch.from_dlpack(getattr(result, section)[name])
            assert tensor.device.type == device
            assert relative_error(tensor.cpu(), value) < 1e-4
    kept = result.values["relu1"]
    assert torch.from_dlpack(kept).data_ptr() == torch.from_dlpack(kept).data_ptr()
    assert f"float32[2,8,16,16] on {device}" in repr(result.values)
    np.testing.assert_allclose(result.loss, expected.loss, rtol=1e-5)


def test_a_kept_result_is_saved_like_any_other(tmp_path):
    x = randn(2, 3, 32, 32)
    gt.extract(CNN, x, keep_on_device=True).save(tmp_path / "r.npz")
    np.testing.assert_array_equal(gt.open(tmp_path / "r.npz").values["image"], x)


def test_a_transposed_input_is_read_by_its_strides():
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    x = randn(3, 2).T
    np.testing.assert_array_equal(gt.extract(model, x, keep_on_device=True).values["y"], -x)


def test_what_is_joined_on_the_host_is_refused():
    model = parse("""g (float[1, 3] x) => (float[1, 3] y) {
        items = SequenceConstruct(x, x)
        y = Neg(x)
    }""")
    with pytest.raises(gt.InputError, match="others than items"):
        gt.extract(model, randn(1, 3), keep_on_device=True)
    with pytest.raises(gt.InputError, match="fixed batch"):
        gt.extract(model, randn(4, 3), "y", keep_on_device=True)
