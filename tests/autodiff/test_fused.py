"""The runtime's fused activations, normalisations and products."""

import itertools

import numpy as np
import pytest
from onnx import helper

import graphtap as gt
from harness.finite_differences import check_model, check_op
from harness.onnx_models import build, randn

X, SKIP = randn(2, 3, 4), randn(2, 3, 4, seed=1)
SCALE, SHIFT, BIAS = randn(3, 4, seed=2)
IDS = np.int32([[0, 2, 2], [1, 0, 3]])
TABLES = [randn(rows, 4, seed=rows) for rows in (5, 4, 2)]

CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, BIAS], {}),
    ("FastGelu", [X], {}),
    ("FastGelu", [X, BIAS], {}),
    ("QuickGelu", [X], {}),
    ("SkipLayerNormalization", [X, SKIP, SCALE, SHIFT, BIAS], {"epsilon": 0.5}),
    ("SkipLayerNormalization", [X, SKIP[0], SCALE], {}),
    ("SkipSimplifiedLayerNormalization", [X, SKIP[:1], SCALE, BIAS], {}),
    ("EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, SCALE, SHIFT], {"outputs": 2}),
    (
        "EmbedLayerNormalization",
        [IDS, None, *TABLES[:2], None, SCALE, SHIFT, IDS * 0 + 1, IDS[1:]],
        {"outputs": 3, "epsilon": 0.5},
    ),
    ("FusedGemm", [X[0], SKIP[0], BIAS[:3]], {"transB": 1, "activation": "Tanh"}),
    ("FusedGemm", [X[0], SKIP[0]], {"transA": 1, "activation": "Elu", "activation_alpha": 0.3}),
    ("FusedMatMul", [X, SKIP], {"transA": 1, "alpha": 0.5}),
    ("FusedMatMul", [X, SKIP[0]], {"transB": 1}),
    ("FusedMatMul", [X, BIAS], {"transB": 1}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_fused_operators(op, inputs, attrs):
    check_op(op, *inputs, domain="com.microsoft", **attrs)


def test_a_product_with_its_batch_moved():
    attrs = {"transBatchA": 1, "transBatchB": 1, "transB": 1, "domain": "com.microsoft"}
    check_op("FusedMatMul", X, SKIP, variants=[(np.float32, "dynamic", True)], **attrs)


@pytest.mark.parametrize("opset", [14, 21])
def test_the_simplified_norm_that_the_runtime_puts_in_the_default_domain(opset):
    check_op("SimplifiedLayerNormalization", X, SCALE, epsilon=0.5, opset=opset, outputs=2)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_residual_that_a_skip_norm_passes_on(op):
    feeds = {"x": X, "skip": SKIP, "scale": SCALE}
    node = helper.make_node(op, list(feeds), ["y", "", "", "sum"], domain="com.microsoft")
    shapes = {name: list(x.shape) for name, x in feeds.items()}
    check_model(build([node], shapes, ["y", "sum"], com_microsoft=1), feeds)


# The runtime has no kernel for 8 bits with float zero points.
@pytest.mark.parametrize(
    ("bits", "zeros"),
    [*itertools.product([2, 4, 8], ["none", "packed"]), (2, "float"), (4, "float")],
)
def test_a_product_with_packed_weights(bits, zeros):
    rng = np.random.default_rng(bits)
    # 40 features make two whole blocks and a half, and three zero points do not fill their bytes.
    weights = rng.integers(0, 256, (5, 3, 2 * bits), np.uint8)
    points = {
        "none": None,
        "packed": rng.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8),
        "float": randn(5, 3),
    }[zeros]
    inputs = [randn(2, 3, 40), weights, randn(5, 3, seed=1) / 2**bits, points, None, randn(5)]
    attrs = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    check_op("MatMulNBits", *inputs, domain="com.microsoft", **attrs)


def test_counting_the_tokens_of_a_mask_is_no_stop():
    embed = helper.make_node(
        "EmbedLayerNormalization",
        ["ids", "", "words", "places", "", "scale", "shift", "mask"],
        ["h", "lengths"],
        domain="com.microsoft",
    )
    attend = helper.make_node(
        "Attention", ["h", "w", "b", "lengths"], ["y"], domain="com.microsoft", num_heads=2
    )
    weights = {"words": TABLES[0], "places": TABLES[1], "scale": SCALE, "shift": SHIFT}
    weights |= {"w": randn(4, 12), "b": randn(12)}
    inputs = dict.fromkeys(["ids", "mask"], (np.int32, [2, 3]))
    model = build([embed, attend], inputs, ["y"], weights, com_microsoft=1)
    feeds = {"ids": IDS, "mask": np.int32([[1, 1, 0], [1, 1, 1]])}
    result = gt.extract(model, feeds, grad="y", grad_parameters="*")
    assert result.grads["words"].any()
    assert result.notes == []
