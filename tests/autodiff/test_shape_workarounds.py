"""Nodes whose output shapes ONNX infers wrongly."""

import numpy as np
import pytest

import graphtap as gt
from harness.finite_differences import VARIANTS, check_model, check_op, one_node
from harness.onnx_models import randn


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "LpPool"])
def test_a_dilated_pool_that_pads_itself(op, mode):
    attrs = {"kernel_shape": [2, 3], "dilations": [2, 1], "strides": [1, 2], "auto_pad": mode}
    check_op(op, randn(1, 2, 6, 5), variants=VARIANTS[:1], **attrs)


def test_a_transform_whose_length_is_fed():
    x = randn(2, 3, 1)
    model, feeds = one_node("DFT", x, np.array(5))
    result = gt.extract(model, feeds, select="x0", grad="y0")
    matrix = np.fft.fft(np.eye(5))[:3]
    expected = np.broadcast_to((matrix.real + matrix.imag).sum(1)[:, None], x.shape)
    np.testing.assert_allclose(result.grads["x0"], expected, atol=1e-5)
    assert result.notes == []


@pytest.mark.parametrize(
    ("shape", "attrs"), [((1, 2, 3, 2), {}), ((1, 3, 4), {"q_num_heads": 2, "kv_num_heads": 2})]
)
def test_attention_scores_from_inputs_of_unknown_rank(shape, attrs):
    inputs = [randn(*shape, seed=seed) for seed in range(3)]
    model, feeds = one_node("Attention", *inputs, outputs=4, opset=23, **attrs)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    check_model(model, feeds, variants=VARIANTS[2:3])
