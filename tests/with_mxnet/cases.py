"""Each lowered operator, over its attributes."""

import itertools
from typing import NamedTuple

import numpy as np

CASES = []
IMAGE, MATRIX, CUBE = (2, 4, 7, 9), (3, 5), (2, 3, 4)
RNG = np.random.default_rng(0)


class Case(NamedTuple):
    op: str
    inputs: tuple
    attrs: dict
    differentiable: bool
    # Whether to ask MXNet in float64, since MKLDNN fails at it or gets it wrong in float32.
    double: bool


def case(op, *inputs, grad=True, double=False, **attrs):
    """`inputs` are shapes or arrays. A list among the attributes gives options; `...` is none."""
    options = [value if isinstance(value, list) else [value] for value in attrs.values()]
    for name in op.split():
        for chosen in in_every_pair(options):
            given = {k: v for k, v in zip(attrs, chosen, strict=True) if v != ...}
            CASES.append(Case(name, inputs, given, grad, double))


def in_every_pair(options):
    """Few choices of one item from each list, in which any two items meet."""
    choices = list(itertools.product(*options))
    if len(options) < 2:
        yield from choices
    pairs = {choice: set(itertools.combinations(enumerate(choice), 2)) for choice in choices}
    unmet = set().union(*pairs.values())
    while unmet:
        best = max(choices, key=lambda choice: len(pairs[choice] & unmet))
        unmet -= pairs[best]
        yield best


def floats(*values):
    return np.array(values, np.float32)


def uniform(low, high, shape=MATRIX):
    return RNG.uniform(low, high, shape).astype(np.float32)


BOTH = [False, True]
POSITIVE, WHOLE = uniform(0.5, 3), np.round(uniform(-3, 3))
HALVES = floats(-2.5, -1.5, -0.7, -0.5, 0, 0.3, 0.49999997, 0.5, 1.5, 2.5, 2.7)

case("abs arcsinh arctan cbrt cos cosh degrees erf exp expm1 negative radians rcbrt", MATRIX)
case("reciprocal relu sigmoid sin sinh softsign square tan tanh _copy BlockGrad", MATRIX)
case("zeros_like ones_like make_loss MakeLoss _contrib_div_sqrt_dim Flatten", CUBE)
case("log log10 log1p log2 rsqrt sqrt", POSITIVE)
case("log1p expm1", floats(1e-9, -1e-7, 3e-5, 9e-3, -9e-3))
case("arccos arcsin arctanh", uniform(-0.9, 0.9))
case("arccosh", POSITIVE + 1)
case("ceil floor fix trunc round rint sign logical_not relu abs", HALVES)
case("shape_array size_array", CUBE, grad=False)
case("Cast", uniform(0, 9), dtype=["float16", "float32", "float64"])
case("Cast", uniform(0, 9), dtype=["int32", "int64", "uint8", "int8"], grad=False)
case("amp_cast", MATRIX, dtype="float16")
case("cast_storage", MATRIX, stype="default")
case("clip", WHOLE, a_min=-1, a_max=[0, 2.5])
case("smooth_l1", MATRIX, scalar=[1, 3])
case("hard_sigmoid", WHOLE + 0.1, alpha=[..., 0.4], beta=[..., 0.2])
case("where", WHOLE, MATRIX, MATRIX)
case("where", floats(1, 0, 2), MATRIX, MATRIX)
case("add_n", MATRIX, MATRIX, MATRIX)
case("Dropout", MATRIX, p=0.5)
case("IdentityAttachKLSparseReg", MATRIX)
case("_identity_with_attr_like_rhs", MATRIX, MATRIX)

_TESTS = (
    "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor"
)
for word in ("maximum", "minimum", *_TESTS.split()):
    case(f"_{word}", WHOLE, np.roll(WHOLE, 1))
    case(f"broadcast_{word}", WHOLE, WHOLE[:1])
    case(f"_{word}_scalar", WHOLE, scalar=[0.0, 1.0])
case("elemwise_add elemwise_sub elemwise_mul elemwise_div _hypot _mod", MATRIX, MATRIX)
for other in [(2, 1, 4), (4,), (1, 1)]:
    case("broadcast_add broadcast_sub broadcast_mul broadcast_div broadcast_hypot", CUBE, other)
case("broadcast_mod", WHOLE * 3, floats(2, -2, 0, 2.5, -0.7), grad=False)
case("_power broadcast_power", POSITIVE, MATRIX)
case("_plus_scalar _minus_scalar _rminus_scalar _mul_scalar _div_scalar", MATRIX, scalar=-1.5)
case("_rdiv_scalar _mod_scalar _rmod_scalar _hypot_scalar", MATRIX, scalar=[0.7, -1.5])
case("_power_scalar _rpower_scalar", POSITIVE, scalar=[2.0, 0.5])
case("_power_scalar", MATRIX, scalar=3.0)

case("Activation", uniform(-30, 30), act_type=["relu", "sigmoid", "tanh", "softrelu", "softsign"])
case("LeakyReLU", IMAGE, act_type=["leaky", "elu", "selu", "gelu"], slope=[..., 0.1])
case("LeakyReLU", IMAGE, act_type="rrelu", lower_bound=[..., 0.3])
for shape in (IMAGE, MATRIX, CUBE):
    case("LeakyReLU", shape, act_type="prelu")
case("LeakyReLU", IMAGE, (1,), act_type="prelu")
case("LeakyReLU", IMAGE, (1, 4), act_type="prelu")
case("softmax log_softmax softmin", CUBE, axis=[..., 1], temperature=[..., 2.0])
case("softmax", CUBE, np.array([[1, 4, 2], [3, 3, 1]], np.int32), use_length=True)
case("SoftmaxActivation", IMAGE, mode=[..., "channel"])
case("SoftmaxOutput SVMOutput", MATRIX)
case("SoftmaxOutput", IMAGE, multi_output=True)
case("SoftmaxOutput", IMAGE, double=True)
case("SoftmaxOutput", CUBE, preserve_shape=True)
case("LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput", MATRIX)

case("sum mean max min prod nansum nanprod", CUBE, axis=[..., 1, (0, -1)], keepdims=BOTH)
case("sum mean max", CUBE, axis=[0, (0, 1, 2)], exclude=True)
case("nansum nanprod", floats(1, np.nan, 3), grad=False)
case("norm", CUBE, ord=[1, 2], axis=[..., 1], keepdims=BOTH)
case("moments", CUBE, axes=[(1,), (0, 2)], keepdims=BOTH)
case("argmax argmin", CUBE, axis=[1, -1], keepdims=BOTH)
case("argmax_channel", MATRIX)

_CODES = [(4, 0, -1), (0, -1), (-1, 0), (-2,), (0, -2, 1), (-3, -2), (0, -3, 0), (-3, -3)]
case("Reshape", (2, 3, 4, 6), shape=[*_CODES, (-4, 1, -1, -2), (0, 0, -4, -1, 2, 0), (-1,)])
case("Reshape", (10, 5, 4), shape=[(-1, 0), (-3, 0), (-2,)], reverse=True)
case("Reshape", CUBE, target_shape=[(2, 0), (6, 4)], keep_highest=False)
case("Reshape", CUBE, target_shape=(0, 6, 2), keep_highest=True)
case("reshape_like", CUBE, (4, 6))
case("reshape_like", (30, 7), (15, 2, 4), lhs_begin=0, lhs_end=1, rhs_begin=0, rhs_end=2)
case("reshape_like", (3, 5), (2, 15), lhs_begin=-2, rhs_begin=-1)
case("expand_dims", MATRIX, axis=[0, 2, -1, -2])
case("squeeze", (1, 3, 1, 2), axis=[..., 0, (0, -2)])
case("squeeze", (1, 1))
case("transpose", CUBE, axes=[..., (1, 0, 2)])
case("SwapAxis", CUBE, dim1=[0, 1], dim2=[0, 2, -1])
case("Concat", CUBE, CUBE, CUBE, dim=[..., 0, -1])
case("_rnn_param_concat", (3,), (4,), dim=0)
case("stack", MATRIX, MATRIX, axis=[..., 2, -2])
case("SliceChannel", IMAGE, num_outputs=[1, 2, 4])
case("SliceChannel", CUBE, num_outputs=4, axis=[2, -1], squeeze_axis=BOTH)
case("_split_v2", IMAGE, indices=(0, 2, 3), axis=[1, 3])
case("_split_v2", IMAGE, indices=(), sections=4, squeeze_axis=BOTH)
case("broadcast_to", (2, 1, 1), shape=[(2, 3, 4), (0, 3, 0)])
case("broadcast_axis", (2, 1, 1), axis=(1, 2), size=(3, 4))
case("broadcast_like", (2, 1, 1), CUBE)
case("broadcast_like", (5, 1), CUBE, lhs_axes=(-1,), rhs_axes=(1,))
case("tile", MATRIX, reps=[(2,), (2, 3), (2, 1, 2)])
case("repeat", CUBE, repeats=[1, 3], axis=[..., 0, 1, -1])
case("depth_to_space", (2, 8, 3, 2), block_size=2)
case("space_to_depth", (2, 2, 6, 4), block_size=2)
case("Pad", IMAGE, mode=["constant", "edge", "reflect"], pad_width=(0, 0, 0, 0, 1, 2, 3, 0))
case("Pad", (1, 2, 3, 3, 4), mode="constant", constant_value=2, pad_width=(0,) * 4 + (1, 2) * 3)
case("_zeros _ones", shape=(2, 3), dtype=[..., "int32"], grad=False)
case("_full", shape=(2, 3), value=1.5, grad=False)
case("_arange", start=[2.0, 5.5], stop=[..., 9], step=[1, 0.7], repeat=[1, 2], grad=False)
case("_arange", start=5, stop=-2, step=-2, dtype="int32", grad=False)
case("_contrib_arange_like", CUBE, axis=[..., 1, -1], start=2, step=[1, 0.5])

case("slice", CUBE, begin=(0, None, -3), end=[(1, 2, None), (None, -1, 4)])
case("slice", IMAGE, begin=(None, 3, None), end=(None, 0, None), step=(None, -2, -1))
case("slice", IMAGE, begin=(1,), end=(2,))
case("slice_axis", IMAGE, axis=[1, -1], begin=[0, 1, -3], end=[None, -1])
case("slice_axis", IMAGE, axis=2, begin=1, end=4)
case("slice_like", IMAGE, (1, 2, 3, 4), axes=[..., (2, 3), (-1,)])
case("Crop", IMAGE, h_w=(4, 4), offset=[..., (1, 2)], center_crop=BOTH)
case("Crop", IMAGE, (2, 1, 3, 6), offset=[..., (1, 2)], center_crop=BOTH)
case("reverse", CUBE, axis=[1, (0, 2)])
_PLACES = floats([0, 2, -1], [7, 1.6, 1])
case("take", CUBE, _PLACES, axis=[..., 1, -1], mode=["clip", "wrap"], grad=False)
case("take", CUBE, floats([0, 1], [1, 1]), axis=[..., 1, -1], mode=["clip", "raise"])
case("Embedding", _PLACES, input_dim=5, output_dim=3)
case("pick", CUBE, _PLACES, keepdims=BOTH, mode=["clip", "wrap"])
case("pick", MATRIX, floats(0, 2, 1, 1, 0), axis=0)
case("batch_take", MATRIX, np.array([4, 0, 2], np.int32), grad=False)
case("gather_nd", CUBE, floats([1, 0, 1], [2, 2, 2]))
case("gather_nd", CUBE, floats([[1, 0]], [[2, 1]], [[3, 0]]))
case("one_hot", _PLACES, depth=4, on_value=[..., 3], off_value=[..., -1])
case("topk", CUBE, axis=[..., 1], k=[1, 2], ret_typ=[..., "value", "both", "mask"], is_ascend=BOTH)
case("topk", CUBE, axis=[None, 1], k=[0, 3], dtype="int32", grad=False)
case("topk", floats(1, 3, 3, 0, 3), k=5, grad=False)
case("sort argsort", CUBE, axis=[..., 0], is_ascend=BOTH)

case("FullyConnected", MATRIX, num_hidden=4, no_bias=BOTH)
case("FullyConnected", CUBE, num_hidden=5, no_bias=BOTH, flatten=BOTH)
case("FullyConnected", (3,), num_hidden=2)
case("dot", (4, 4), (4, 4), transpose_a=BOTH, transpose_b=BOTH)
case("dot", (4, 3, 4), (4, 2, 4), transpose_a=BOTH, transpose_b=BOTH)
case("dot", (4,), (4,))
case("batch_dot _linalg_gemm2", (2, 4, 4), (2, 4, 4), transpose_a=BOTH, transpose_b=BOTH)
case("batch_dot", (2, 3, 4, 5), (2, 3, 5, 2))
case("_linalg_gemm2", MATRIX, (5, 2), alpha=0.5)

case("BatchNorm", IMAGE, fix_gamma=[..., False], eps=[..., 0.1], axis=[..., 3, -2])
case("BatchNorm", MATRIX, fix_gamma=False, use_global_stats=BOTH, axis=[0, 1])
case("BatchNorm_v1 _contrib_BatchNormWithReLU", IMAGE, fix_gamma=[..., False])
case("_contrib_SyncBatchNorm", IMAGE, fix_gamma=False, key="one")
case("InstanceNorm", IMAGE, eps=[..., 0.1])
case("InstanceNorm", CUBE)
case("LayerNorm", CUBE, axis=[..., 1], eps=[..., 0.1])
case("LayerNorm", CUBE, output_mean_var=True, grad=False)
case("GroupNorm", IMAGE, num_groups=[..., 2])
case("L2Normalization", IMAGE, mode=[..., "channel", "spatial"], eps=[..., 2.0])
case("LRN", IMAGE, nsize=[3, 5], alpha=[..., 0.5], beta=[..., 0.4], knorm=[..., 1])

_STEPS = {"stride": [..., (2, 3)], "pad": [..., (2, 1)], "dilate": [..., (2, 1)]}
case("Convolution Deconvolution", IMAGE, kernel=(3, 3), num_filter=6, **_STEPS)
case(
    "Convolution Deconvolution", IMAGE, kernel=(1, 3), num_filter=8, num_group=[2, 4], no_bias=BOTH
)
case("Convolution Deconvolution", (2, 3, 9), kernel=(3,), stride=(2,), pad=(1,), num_filter=2)
case("Convolution", (1, 2, 4, 5, 6), kernel=(2, 3, 1), stride=(1, 2, 2), num_filter=2)
case("Convolution_v1", IMAGE, kernel=(3, 3), num_filter=2, pad=(1, 1))
case(
    "Deconvolution",
    IMAGE,
    kernel=(3, 3),
    stride=(2, 3),
    pad=[..., (1, 1)],
    adj=(1, 2),
    num_filter=2,
)
case(
    "Deconvolution",
    IMAGE,
    kernel=(4, 4),
    stride=(2, 2),
    target_shape=[(14, 18), (13, 17)],
    double=True,
    num_filter=2,
)

_KINDS, _ROUNDINGS = ["max", "avg", "sum"], [..., "full"]
for kernel, stride, pad in [(2, 2, 0), (3, 2, 1), (3, 3, 1), (3, 1, 1), (2, 3, 0), (4, 3, 2)]:
    _SLIDE = {"kernel": (kernel, kernel), "stride": (stride, stride), "pad": (pad, pad)}
    _SLIDE["pooling_convention"] = _ROUNDINGS
    shape = (2, 2, 8, 11) if kernel > 2 else (2, 2, 7, 8)
    case("Pooling", shape, pool_type=_KINDS, **_SLIDE)
    case("Pooling", shape, pool_type="avg", count_include_pad=False, **_SLIDE)
case(
    "Pooling",
    (1, 1, 4, 3),
    kernel=(3, 3),
    stride=(2, 2),
    pad=(1, 1),
    pool_type="avg",
    pooling_convention="full",
)
case("Pooling", IMAGE, kernel=(2, 3), pool_type="lp", p_value=[1, 2, 3])
case("Pooling", IMAGE, kernel=[..., (7, 7)], global_pool=True, pool_type=_KINDS)
case("Pooling", IMAGE, global_pool=True, pool_type="lp", p_value=2)
case("Pooling", np.maximum(uniform(-3, 1, IMAGE), 0), kernel=(3, 3), global_pool=BOTH)
case("Pooling", (2, 3, 10), kernel=(3,), stride=(2,))
case(
    "Pooling",
    (2, 3, 10),
    kernel=(3,),
    stride=[(2,), (4,)],
    pad=(0, 0, 0),
    pooling_convention="same",
    double=True,
)
case("Pooling", (1, 2, 4, 5, 6), kernel=(2, 2, 3), stride=(2, 2, 2), pool_type=_KINDS)
case("Pooling", IMAGE, kernel=(2, 2), layout="NHWC", pool_type=_KINDS, global_pool=BOTH)
case("Pooling_v1", IMAGE, kernel=(3, 3), stride=(2, 2), pool_type=_KINDS)
case("_contrib_AdaptiveAvgPooling2D", IMAGE, output_size=[..., 1, 3, (2, 5), (9, 11)])

case("UpSampling", IMAGE, scale=[2, 3], sample_type="nearest")
case(
    "UpSampling",
    (1, 2, 4, 6),
    (1, 2, 2, 3),
    scale=2,
    sample_type="nearest",
    multi_input_mode=[..., "sum"],
)
for scale in (2, 3):
    _FILTERS = (4, 1) + (2 * scale - scale % 2,) * 2
    case("UpSampling", IMAGE, _FILTERS, scale=scale, sample_type="bilinear", num_filter=4)
_RESIZE = "_contrib_BilinearResize2D"
case(_RESIZE, IMAGE, height=[1, 4, 15], width=[9, 20], align_corners=[..., False])
case(_RESIZE, IMAGE, scale_height=[2.0, 0.5, 1.3], scale_width=1.7, mode=[..., "odd_scale"])
case(_RESIZE, (1, 2, 5, 6), mode=["to_even_down", "to_even_up", "to_odd_down", "to_odd_up"])
case(_RESIZE, IMAGE, (2, 1, 10, 5), mode="like")
case("BilinearSampler", IMAGE, uniform(-1.3, 1.3, (2, 2, 3, 5)))

_MODES = ["lstm", "gru", "rnn_relu", "rnn_tanh"]
case(
    "RNN",
    (5, 2, 3),
    state_size=4,
    num_layers=[1, 2],
    mode=_MODES,
    bidirectional=BOTH,
    state_outputs=BOTH,
)
case("RNN", (5, 2, 3), state_size=4, num_layers=3, mode="lstm", p=0.5)
_PROJECTED = {"mode": "lstm", "state_size": 4, "projection_size": 2, "state_outputs": True}
case("RNN", (5, 2, 3), num_layers=[1, 2], bidirectional=BOTH, grad=False, **_PROJECTED)
case("SequenceMask SequenceLast SequenceReverse", CUBE)
case(
    "SequenceMask SequenceLast SequenceReverse",
    (4, 3, 2),
    floats(1, 4, 2),
    use_sequence_length=True,
)
case("SequenceLast", CUBE, floats(1, 3), use_sequence_length=True, axis=1)
case("SequenceMask", CUBE, floats(1, 3), use_sequence_length=True, axis=1, value=-2)

_ANCHORS = {"sizes": (0.2, 0.9), "ratios": [..., (1, 2, 0.5), (2, 1)], "steps": [..., (0.1, 0.2)]}
case("_contrib_MultiBoxPrior", IMAGE, clip=BOTH, offsets=(0.5, 0.25), grad=False, **_ANCHORS)
_CORNERS = uniform(-0.1, 0.5, (2, 30, 2))
_BOXES = np.concatenate(
    [
        np.floor(uniform(0, 3, (2, 30, 1))),
        uniform(-0.2, 1, (2, 30, 1)),
        _CORNERS,
        _CORNERS + uniform(-0.05, 0.6, (2, 30, 2)),
    ],
    axis=2,
)
_NMS, _FORMATS = "_contrib_box_nms", ["corner", "center"]
case(_NMS, _BOXES, overlap_thresh=[..., 0.2], id_index=[..., 0], force_suppress=BOTH, topk=[..., 9])
case(_NMS, _BOXES, overlap_thresh=0.3, valid_thresh=[0.4, 2], id_index=0, background_id=1)
case(_NMS, np.abs(_BOXES), overlap_thresh=0.3, in_format=_FORMATS, out_format=_FORMATS, grad=False)
case(_NMS, _BOXES[0, :, 1:], coord_start=1, score_index=0)
case(_NMS, _BOXES.reshape(2, 3, 10, 6), overlap_thresh=0.1)

_PRIORS = np.abs(_BOXES[:1, :, 2:]) + floats(0, 0, 0.2, 0.2)
case("_contrib_box_decode", (2, 30, 4), _PRIORS, format=[..., "corner"], std2=0.2, clip=[..., 0.1])
_SSD = ("_contrib_MultiBoxDetection", uniform(0, 1, (2, 3, 30)), (2, 120), _PRIORS)
case(*_SSD, threshold=[..., 0.6], force_suppress=BOTH, nms_topk=[..., 9], clip=BOTH, grad=False)
case(*_SSD, threshold=0.6, nms_threshold=[0.2, -1], variances=(0.2, 0.1, 0.3, 0.1))
_REGIONS = floats([0, 1, 2, 9, 11], [1, 0.5, 3.3, 17, 4], [1, -2, -1, 30, 8])
case(
    "_contrib_ROIAlign",
    IMAGE,
    _REGIONS,
    pooled_size=(2, 3),
    spatial_scale=0.5,
    sample_ratio=[..., 2],
    aligned=BOTH,
)
_AFFINE = {"transform_type": "affine", "target_shape": (3, 5)}
case("GridGenerator", (2, 6), **_AFFINE)
case("SpatialTransformer", IMAGE, uniform(-0.6, 0.6, (2, 6)), sampler_type="bilinear", **_AFFINE)
case("_contrib_interleaved_matmul_selfatt_qk", (5, 2, 24), heads=[1, 2])
case("_contrib_interleaved_matmul_selfatt_valatt", (5, 3, 24), (6, 5, 5), heads=2)
