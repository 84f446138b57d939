"""Attention and rotary embeddings: the standard's, and the runtime's own."""

import functools

import numpy as np
import pytest
from onnx import helper

import graphtap as gt
from harness.finite_differences import VARIANTS, check_model, check_op, one_node
from harness.onnx_models import build, randn

check_fused = functools.partial(check_op, domain="com.microsoft")


def some(*shapes):
    return [None if s is None else randn(*s, seed=i + len(shapes)) for i, s in enumerate(shapes)]


def ints(items):
    return np.array(items, np.int32)


QKV = some((2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 2))
FLAT = some((2, 3, 16), (2, 5, 8), (2, 5, 4))
HEADS = {"q_num_heads": 4, "kv_num_heads": 2}
ONE_ROW_BARRED = np.arange(15).reshape(3, 5) % 7 > 4


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        (QKV, {"is_causal": 1, "scale": 0.3}),
        # In float64 the runtime takes these for 3 axes.
        (QKV, {**HEADS, "variants": VARIANTS[:4]}),
        (FLAT, {**HEADS, "softcap": 1.5}),
        ([*QKV, ONE_ROW_BARRED], {}),
        ([*QKV, np.where(ONE_ROW_BARRED, randn(3, 5), -np.inf).astype(np.float32)], {}),
        ([*QKV, randn(2, 1, 3, 7), *some((2, 2, 2, 4), (2, 2, 2, 2))], {"outputs": 3}),
        ([*QKV, None, None, None, [4, 2]], {"is_causal": 1, "opset": 24}),
        (QKV, {"left_window_size": 1, "right_window_size": 1, "opset": 25}),
    ],
)
def test_attention(inputs, attrs):
    check_op("Attention", *inputs, **{"opset": 23, **attrs})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_row_that_is_masked_with_the_lowest_number_gives_zeros_and_sends_nothing_back(dtype):
    mask = np.where(ONE_ROW_BARRED, 0, np.finfo(dtype).min).astype(dtype)
    model, feeds = one_node("Attention", *(x.astype(dtype) for x in QKV), mask, opset=23)
    result = gt.extract(model, feeds, select=["x0", "x2"], grad="y0[:, :, 0]")
    for array in (result.outputs["y0"][:, :, 0], *result.grads.values()):
        np.testing.assert_array_equal(array, 0)


def test_attention_of_a_tensor_to_itself():
    node = helper.make_node("Attention", ["x", "x", "x"], ["y"])
    check_model(build([node], {"x": list(QKV[0].shape)}, ["y"], opset=23), {"x": QKV[0]})


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        (some((2, 2, 3, 4), (2, 3, 2), (2, 3, 2)), {"interleaved": 1}),
        ([*some((2, 3, 8), (5, 2), (5, 2)), [[0, 1, 1], [4, 2, 0]]], {"num_heads": 2}),
        ([*some((1, 2, 3, 6), (5, 2), (5, 2)), [[0, 1, 3]]], {"rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(inputs, attrs):
    check_op("RotaryEmbedding", *inputs, opset=23, **attrs)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention(rule):
    decay = -abs(randn(2, 3, 2)) if "gated" in rule else None
    beta = abs(randn(2, 3, 1)) / 2 if "delta" in rule else None
    inputs = [*some((2, 3, 4), (2, 3, 2), (2, 3, 3), (2, 1, 2, 3)), decay, beta]
    attrs = {"q_num_heads": 2, "kv_num_heads": 1, "update_rule": rule}
    check_op("LinearAttention", *inputs, opset=27, outputs=2, **attrs)
    check_fused("LinearAttention", *inputs, outputs=2, variants=VARIANTS[:1], **attrs)


PACKED = some((2, 3, 4), (4, 12), (12,))
MASKS = [
    ints([3, 2]),
    ints([3, 2, 1, 0]),
    ints([[1, 1, 0], [0, 1, 1]]),
    ints([np.tri(3), np.tri(3).T]),
]


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        *[([*PACKED, mask], {}) for mask in MASKS],
        ([*PACKED, MASKS[2]], {"mask_filter_value": -1.0, "unidirectional": 1}),
        ([*PACKED, MASKS[2]], {"unidirectional": 1, "scale": 0.2}),
        ([*PACKED, None, None, randn(1, 2, 3, 3)], {}),
        ([*PACKED, None, randn(2, 2, 2, 2, 2)], {"unidirectional": 1, "outputs": 2}),
        (some((2, 3, 4), (4, 14), (14,)), {"qkv_hidden_sizes": [4, 4, 6]}),
    ],
)
def test_fused_attention(inputs, attrs):
    check_fused("Attention", *inputs, num_heads=2, **attrs)


CROSS = some((2, 2, 4), (2, 3, 4), (2, 3, 6))


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        *[([*CROSS, None, mask], {}) for mask in (MASKS[0], MASKS[2])],
        ([*CROSS, None, ints([3, 2, 0, 2, 4, 0, 3, 6])], {}),
        ([*CROSS, randn(14), None, randn(2, 1, 2, 3)], {"scale": 0.3}),
        (CROSS, {"unidirectional": 1}),
        ([CROSS[0][:, :1], *CROSS[1:]], {"unidirectional": 1}),
        (some((2, 2, 4), (2, 2, 3, 2), (2, 2, 3, 2), (12,)), {}),
        (
            some(*[(2, 2, 4)] * 3, (12,), None, None, (2, 2, 3, 2), (2, 2, 3, 2)),
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
)
def test_multi_head_attention(inputs, attrs):
    check_fused("MultiHeadAttention", *inputs, num_heads=2, **attrs)


@pytest.mark.parametrize(
    ("shape", "ids", "attrs"),
    [
        ((2, 3, 8), [1], {}),
        ((2, 2, 3, 4), [[0, 1, 1], [4, 2, 0]], {"interleaved": 1}),
        ((2, 3, 12), [0], {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_fused_rotary_embedding(shape, ids, attrs):
    check_fused("RotaryEmbedding", randn(*shape), ids, *some((5, 2), (5, 2)), **attrs)


def test_fused_rotary_embedding_with_a_wider_table_than_it_needs():
    inputs = [randn(2, 3, 16), [1], *some((5, 4), (5, 4))]
    check_fused("RotaryEmbedding", *inputs, num_heads=2, rotary_embedding_dim=4)


def grouped(tokens, past, lengths, *rest, packed=False):
    batch = len(lengths)
    new = (
        [(batch, tokens, 64), None, None] if packed else [(batch, tokens, n) for n in (32, 16, 16)]
    )
    cache = [(batch, 1, past, 16) if past else None] * 2
    return [*some(*new, *cache), ints(lengths) - 1, ints(max(lengths)), *rest]


ANGLES = some((8, 8), (8, 8))


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        (grouped(3, 0, [3, 3], packed=True), {"softcap": 2.0, "scale": 0.2}),
        (grouped(3, 0, [3, 2], *ANGLES), {"do_rotary": 1}),
        (grouped(4, 0, [4, 2]), {"local_window_size": 2}),
        (grouped(1, 3, [4, 2], *ANGLES), {"do_rotary": 1, "rotary_interleaved": 1}),
        (grouped(2, 6, [4]), {"smooth_softmax": 1}),
        (grouped(2, 2, [4], *ANGLES, [[5, 1]]), {"do_rotary": 1}),
        (grouped(3, 0, [3, 3], *ANGLES, [[2, 0, 1], [1, 1, 1]]), {"do_rotary": 1}),
        (grouped(3, 0, [3, 3], None, None, None, randn(1, 2, 3, 3), randn(2)), {}),
        (grouped(3, 0, [3, 2]), {"causal": 0}),
    ],
)
def test_group_query_attention(inputs, attrs):
    check_fused("GroupQueryAttention", *inputs, num_heads=2, kv_num_heads=1, outputs=3, **attrs)


def test_a_feature_that_is_left_out_is_an_error():
    options = {"domain": "com.microsoft", "num_heads": 2, "do_rotary": 1}
    model, feeds = one_node("Attention", *PACKED, **options)
    with pytest.raises(gt.GraphtapError, match="no gradient with do_rotary"):
        gt.extract(model, feeds, grad="y0")
