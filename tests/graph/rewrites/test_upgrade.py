"""An upgraded model gives what the runtime gave for the old one."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import graphtap as gt
from graphtap.autodiff import GRADIENT_OPSET
from graphtap.engines import Runtime
from graphtap.engines.onnxruntime.type_oracle import oracle
from graphtap.formats.onnx.reading import read_proto
from graphtap.formats.onnx.writing import to_proto
from graphtap.graph.rewrites.upgrade import _STEPS, upgrade
from harness.onnx_models import build, parse, randn, run_plain

X, C = randn(2, 4, 5, 7), randn(4, seed=1)
NORM = [X, C, C + 1, C - 1, C * C]
GRID, BOXES = randn(2, 3, 3, 2), np.float32([[0.5, 1, 4, 3.5], [0, 0, 0.3, 0.3]])
NONE = np.zeros(0, np.float32)
SCALES = [[1, 1, 2, 3], [1, 1, 1.5, 2.3], [1, 1, 0.6, 0.4], [1, 1, 0.7, 1.7], [1, 1, 1.1, 0.9]]
SCALES.append([1, 1, 1.1, 1.1])
MODES = ["nearest", "linear"]
POOL = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1]}


def case(opset, op, *inputs, outputs=1, **attrs):
    return pytest.param(opset, op, inputs, outputs, attrs, id=f"{op}-{opset}")


CASES = [
    *(
        case(7, "Upsample", X, scales=np.float32(s).tolist(), mode=m)
        for s in SCALES[:2]
        for m in MODES
    ),
    *(case(9, "Upsample", X, np.float32(SCALES[1]), mode=m) for m in MODES),
    *(case(10, "Resize", X, np.float32(s), mode=m) for s in SCALES for m in MODES),
    *(
        case(11, "Resize", X, NONE, NONE, np.array([2, 4, 3, 9]), coordinate_transformation_mode=m)
        for m in ("half_pixel", "tf_half_pixel_for_nn", "align_corners")
    ),
    case(11, "Resize", X, NONE, np.float32(SCALES[3]), mode="cubic"),
    *(
        case(opset, op, X, **attrs)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for opset, attrs in ((7, {}), (9, {"axis": 0}), (11, {"axis": -2}), (12, {"axis": 3}))
    ),
    *(case(opset, "Dropout", X, outputs=n, ratio=0.3) for opset in (7, 10, 11) for n in (1, 2)),
    case(12, "Dropout", X, outputs=2),
    case(7, "Clip", X, min=-0.5),
    case(7, "Clip", np.float32([-np.inf, 0, np.inf]), max=0.5),
    case(10, "Clip", X.astype(np.float16), min=-0.1, max=0.3),
    case(7, "Pad", X, pads=[0, 0, 1, -1, 0, 0, 2, 1], value=1.5),
    *(case(10, "Pad", X, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode=m) for m in ("reflect", "edge")),
    case(7, "BatchNormalization", *NORM, spatial=1, epsilon=0.1),
    case(
        7, "BatchNormalization", X, *(np.abs(randn(4, 5, 7, seed=k)) for k in range(4)), spatial=0
    ),
    case(9, "BatchNormalization", *NORM, outputs=5, momentum=0.8),
    *(
        case(opset, "AveragePool", X, ceil_mode=1, count_include_pad=n, **POOL)
        for opset in (10, 11, 18)
        for n in (0, 1)
    ),
    case(7, "AveragePool", X, kernel_shape=[3, 2], auto_pad="SAME_LOWER", count_include_pad=1),
    case(10, "MaxPool", X, outputs=2, ceil_mode=1, **POOL),
    case(7, "LpPool", X, p=3, **POOL),
    case(10, "RoiAlign", X, BOXES, np.array([1, 0]), output_height=2, output_width=2),
    *(case(16, "GridSample", X, GRID, mode=m) for m in ("bilinear", "bicubic", "nearest")),
    case(17, "DFT", X[..., :2]),
    case(17, "DFT", X[..., :1], axis=2, onesided=1),
    case(7, "Slice", X, starts=[1, -3], ends=[99, -1], axes=[1, 3]),
    case(9, "Slice", X, starts=[1], ends=[2]),
    case(9, "TopK", X, outputs=2, k=2),
    case(7, "Split", X, outputs=2, axis=1),
    case(11, "Split", X, outputs=2, axis=-1, split=[3, 4]),
    case(9, "Squeeze", X[:1, :1]),
    case(11, "Squeeze", X[:1, :1], axes=[-3]),
    case(7, "Unsqueeze", X, axes=[0, 3]),
    *(
        case(opset, op, X, **attrs)
        for op in ("ReduceSum", "ReduceMax", "ReduceLogSumExp")
        for opset, attrs in ((7, {}), (11, {"axes": [-1, 1], "keepdims": 0}))
    ),
    case(9, "Scatter", C, np.array([2, 0]), C[:2]),
    *(
        case(7, "MeanVarianceNormalization", X, across_channels=a, normalize_variance=v)
        for a, v in itertools.product((0, 1), repeat=2)
    ),
    case(9, "MeanVarianceNormalization", X),
    case(7, "ImageScaler", X, scale=0.5, bias=C.tolist()),
    case(8, "Crop", X, border=[1, 2, 0, 1]),
    case(8, "Crop", X, border=[1, 2, 0, 0], scale=[2, 3]),
    case(9, "Affine", X, alpha=2.0, beta=-1.0),
    case(7, "Scale", X, scale=2.0),
    case(7, "ScaledTanh", X, alpha=2.0, beta=0.5),
    case(7, "ParametricSoftplus", X, alpha=2.0, beta=0.5),
    case(7, "ThresholdedRelu", X, alpha=0.5),
    case(9, "DynamicSlice", X, np.array([1]), np.array([3]), np.array([2])),
    case(11, "LayerNormalization", X, randn(7), randn(7, seed=2)),
    case(18, "GroupNormalization", X, C[:2], C[2:], num_groups=2),
]


def upgraded(proto, opset):
    copy = type(proto).FromString(proto.SerializeToString())
    model = read_proto(copy, "model", oracle=oracle(Runtime())).standard
    upgrade(model, opset)
    return to_proto(model)


def assert_same(proto, feeds, targets=(9, 16, 21)):
    def run(model):
        # In training mode, the runtime updates the statistics that it is fed.
        return run_plain(model, {name: x.copy() for name, x in feeds.items()}, optimise=False)

    expected = run(proto)
    for target in targets:
        new = upgraded(proto, target)
        assert new.opset_import[0].version >= target
        for name, found in run(new).items():
            assert found.dtype == expected[name].dtype
            np.testing.assert_allclose(found, expected[name], 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("known", [True, False], ids=["static", "dynamic"])
@pytest.mark.parametrize(("opset", "op", "inputs", "outputs", "attrs"), CASES)
def test_results_are_unchanged(opset, op, inputs, outputs, attrs, known):
    arrays = {f"x{k}": x for k, x in enumerate(inputs)}
    results = [f"y{k}" for k in range(outputs)]
    feeds = {k: x for k, x in arrays.items() if k == "x0" or (x.size and not known)}
    declared = {k: (x.dtype, x.shape if known else None) for k, x in feeds.items()}
    weights = {k: x for k, x in arrays.items() if k not in feeds}
    node = helper.make_node(op, list(arrays), results, **attrs)
    assert_same(build([node], declared, results, weights, opset), feeds)


def test_every_version_that_drops_an_attribute_or_changes_a_default_has_a_step():
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
    schemas.sort(key=lambda schema: (schema.name, schema.since_version))
    changed = {
        (new.name, new.since_version)
        for old, new in itertools.pairwise(schemas)
        if old.name == new.name and 7 < new.since_version <= GRADIENT_OPSET
        for name, attr in old.attributes.items()
        if name not in new.attributes or attr.default_value != new.attributes[name].default_value
    }
    assert ("Softmax", 13) in changed
    assert changed <= {(op, version) for op, steps in _STEPS.items() for version, _ in steps}


def test_nodes_in_branches_are_upgraded():
    text = """g (float[2,4,5,7] x, bool c) => (float[] y) { y = If (c) <
      then_branch = a () => (float[] p) { p = Softmax(x) },
      else_branch = b () => (float[] q) { q = Clip<min=0.0>(x) }> }"""
    for taken in (True, False):
        assert_same(parse(text, 9), {"x": X, "c": np.array(taken)})


def test_an_attribute_with_no_new_form_is_refused():
    text = "g (float[2,4] x, float[2] b) => (float[] y) { y = Add<broadcast=1, axis=0>(x, b) }"
    with pytest.raises(gt.ModelError, match=r"Add node .* cannot be upgraded.*'axis'"):
        upgraded(parse(text, 6), 21)


def test_a_newer_model_is_left_alone():
    model = ir.from_proto(parse("g (float[2] x) => (float[] y) { y = Relu(x) }", 22))
    upgrade(model, 21)
    assert model.opset_imports[""] == 22
