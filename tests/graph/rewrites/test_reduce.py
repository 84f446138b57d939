import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphtap as gt
from graphtap import plan
from graphtap.graph.rewrites.reductions import REDUCTIONS
from harness.onnx_models import parse, randn

pytestmark = pytest.mark.usefixtures("either_pooling")

FORMULAS = {
    "mean": lambda x: x.mean(-1),
    "max": lambda x: x.max(-1),
    "first": lambda x: x[..., 0],
    "last": lambda x: x[..., -1],
    "norm": lambda x: np.linalg.norm(x, axis=-1),
    "stats": lambda x: np.stack(
        [x.mean(-1), x.std(-1), x.min(-1), x.max(-1), (x == 0).mean(-1)], -1
    ),
}


def pooled(how, array, batch=0, channel=1):
    moved = np.moveaxis(array, [batch, channel], [0, 1]).astype(np.float64)
    return FORMULAS[how](moved.reshape(*moved.shape[:2], -1))


# Every size is 4, so that only the graph can tell the axes apart.
LAYOUTS = {
    "NCHW": ("[N,4,4,4]", "c = Conv (x, k2)  y = Relu (c)", 0, 1),
    "NHWC in": (
        "[N,4,4,4]",
        "y = Relu (x) t = Transpose <perm = [0,3,1,2]> (y) c = Conv (t, k2)",
        0,
        3,
    ),
    "NHWC out": (
        "[N,4,4,4]",
        "c = Conv (x, k2) t = Transpose <perm = [0,2,3,1]> (c) y = Relu (t)",
        0,
        3,
    ),
    "NCT": ("[N,4,4]", "c = Conv (x, k1)  y = Relu (c)", 0, 1),
    "NTD": ("[N,4,4]", "c = MatMul (x, w)  y = Relu (c)", 0, 2),
    "TND": ("[N,4,4]", "t = Transpose <perm = [1,0,2]> (x) c = MatMul (t, w) y = Relu (c)", 1, 2),
    "TND fixed": (
        "[4,4,4]",
        "t = Transpose <perm = [1,0,2]> (x) c = MatMul (t, w) y = Relu (c)",
        1,
        2,
    ),
    "DTN": ("[N,4,4]", "c = MatMul (x, w) t = Transpose <perm = [2,1,0]> (c) y = Relu (t)", 2, 0),
    "patches": ("[N,4,4,4]", "c = Conv (x, k2) r = Reshape (c, flat) y = Relu (r)", 0, 1),
    "no hint, 4 axes": ("[N,4,4,4]", "y = Relu (x)", 0, 1),
    "no hint, 3 axes": ("[N,4,4]", "y = Relu (x)", 0, 2),
}
WEIGHTS = {"k2": randn(4, 4, 1, 1), "k1": randn(4, 4, 1), "w": randn(4, 4), "flat": [0, 4, -1]}


@pytest.mark.parametrize("opset", [7, 13, 21])
@pytest.mark.parametrize("how", FORMULAS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_find_the_samples_and_channels(layout, how, opset):
    shape, body, batch, channel = LAYOUTS[layout]
    model = parse(f"g (float{shape} x) => (float[] y) {{ {body} }}", opset, WEIGHTS)
    result = gt.extract(model, randn(*[4] * (shape.count(",") + 1)), select="y", reduce=how)
    assert_allclose(
        result.values["y"], pooled(how, result.outputs["y"], batch, channel), 1e-5, 1e-6
    )


@pytest.mark.parametrize("how", FORMULAS)
@pytest.mark.parametrize(
    ("shape", "given", "channel"),
    [
        ((2, 3, 4), None, 2),
        ((2, 3, 4, 5), None, 1),
        ((2, 3, 4, 5), -1, 3),
        ((2, 3, 4, 5), 2, 2),
        ((2, 3), None, 1),
    ],
)
@pytest.mark.parametrize("known", [True, False])
def test_channel_axis_with_known_and_unknown_rank(how, shape, given, channel, known):
    declared = list(shape) if known else "[]"
    model = parse(f"g (float{declared} x) => (float[] y) {{ y = Relu (x) }}")
    result = gt.extract(model, randn(*shape), select="y", reduce=how, channel_axis=given)
    assert_allclose(result.values["y"], pooled(how, result.outputs["y"], 0, channel), 1e-5, 1e-6)
    assert bool(result.notes) == (not known and given is None)


@pytest.mark.parametrize("how", FORMULAS)
@pytest.mark.parametrize(
    ("ids", "mask"), [("N,T", "N,T"), ("2,5", "2,5"), ("?,?", "?,?"), ("a,b", "c,d")]
)
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_left_out(how, ids, mask, side):
    model = parse(
        f"""g (int64[{ids}] ids, int64[{mask}] attention_mask) => (float[] y) {{
          e = Gather (table, ids)  y = Transpose <perm = [1,0,2]> (e) }}""",
        11,
        {"table": randn(10, 5)},
    )
    tokens = np.arange(10).reshape(2, 5)
    real = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0] if side == "right" else [0, 0, 0, 1, 1]])
    result = gt.extract(model, {"ids": tokens, "attention_mask": real}, ["e", "y"], reduce=how)
    rows = [randn(10, 5)[row[keep == 1]] for row, keep in zip(tokens, real, strict=True)]
    for name in ("e", "y"):
        assert_allclose(result.values[name], [FORMULAS[how](row.T) for row in rows], 1e-5, 1e-6)


@pytest.mark.parametrize("how", ["mean", "max", "norm"])
def test_a_nan_survives(how):
    x = randn(1, 2, 3, 3)
    x[0, 1, 1, 1] = np.nan
    model = parse("g (float[N,2,3,3] x) => (float[] y) { y = Neg (x) }")
    assert np.isnan(gt.extract(model, x, reduce=how).values["y"]).tolist() == [[False, True]]


@pytest.mark.parametrize("how", FORMULAS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", "f2"), ("double", "f8"), ("uint8", "u1"), ("int64", "i8"), ("bool", "?")],
)
def test_other_types_neither_overflow_nor_truncate(how, name, dtype):
    x = (np.arange(2 * 3 * 400).reshape(2, 3, 20, 20) % 251).astype(dtype)
    model = parse(f"g ({name}[N,3,20,20] x) => ({name}[] y) {{ y = Identity (x) }}")
    assert_allclose(gt.extract(model, x, reduce=how).values["y"], pooled(how, x), 1e-5)


def test_channel_axis_out_of_range():
    model = parse("g (float[N,2,3] x) => (float[] y) { y = Neg (x) }")
    with pytest.raises(gt.InputError, match="channel_axis 3 is out of range"):
        gt.load(model).tap(reduce="mean", channel_axis=3)


@pytest.mark.parametrize("to", [16, 17, 22], ids=["bfloat16", "float8", "int4"])
def test_the_first_position_of_a_narrow_type_is_taken(to):
    model = parse(
        f"g (float[N,2,3] x) => (float[N,2,3] y) {{ n = Cast <to = {to}> (x) y = Relu (x) }}", 21
    )
    x = np.arange(-6, 6, dtype=np.float32).reshape(2, 2, 3)
    assert_allclose(gt.extract(model, x, reduce="first").values["n"].astype(np.float32), x[:, 0])


@pytest.mark.parametrize("name", ["uint32", "uint64"])
def test_the_maximum_of_unsigned_integers_is_not_rounded(name):
    model = parse(f"g ({name}[N,1,1] x) => ({name}[N,1,1] y) {{ y = Identity (x) }}")
    x = np.full((1, 1, 1), 2**24 + 1, name)
    assert gt.extract(model, x, reduce="max").values["y"].item() == 2**24 + 1


def test_a_mean_over_no_detections_does_not_stop_the_run():
    model = parse("g (float[N,4,K] x) => (float[N,4,K] y) { y = Relu (x) }")
    result = gt.extract(model, randn(2, 4, 0), reduce="mean", channel_axis=1)
    assert result.values["y"].tolist() == [[0] * 4] * 2


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("double", "f8")])
def test_infinities_are_extremes_and_no_nan(kind, dtype):
    x = randn(1, 2, 9, 9, dtype=dtype)
    x[0, 1, 0, :2] = np.inf, -np.inf
    model = parse(f"g ({kind}[N,2,9,9] x) => (y) {{ y = Identity (x) }}")
    stats = gt.extract(model, x, reduce="stats").values["y"]
    assert stats[..., 2].tolist() == x.min((2, 3)).tolist()
    assert stats[..., 3].tolist() == x.max((2, 3)).tolist()


def test_the_command_line_offers_every_reduction_and_each_has_a_formula_here():
    assert list(REDUCTIONS) == list(plan.REDUCTIONS) == list(FORMULAS)


OVER_NOTHING = {
    "mean": 0,
    "max": -np.inf,
    "first": 0,
    "last": 0,
    "norm": 0,
    "stats": [0, 0, np.inf, -np.inf, 0],
}


@pytest.mark.parametrize("opset", [9, 13, 21])
@pytest.mark.parametrize("how", FORMULAS)
@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("float[N,3,P,4]", (2, 3, 0, 4)),
        ("float[2,3,4,0]", (2, 3, 4, 0)),
        ("float[N,3,P,4]", (0, 3, 2, 4)),
        ("float16[N,P,3]", (2, 0, 3)),
        ("int64[N,P,3]", (2, 0, 3)),
        ("bool[N,3,P,Q,2]", (2, 3, 0, 0, 2)),
        ("double[]", (2, 3, 0, 4)),
        ("float[]", (2, 0, 3)),
        ("float[]", (0, 3)),
    ],
)
def test_every_reduction_works_over_no_positions(declared, shape, how, opset):
    kind = declared.partition("[")[0]
    model = gt.load(parse(f"g ({declared} x) => ({kind}[] y) {{ y = Identity (x) }}", opset))
    grad = "y" if kind in ("float", "double") and opset == 21 else None
    result = model.tap("x", reduce=how, grad=grad)(np.zeros(shape, model.inputs["x"].dtype))
    expected = np.full((shape[0], 3, *np.shape(OVER_NOTHING[how])), OVER_NOTHING[how])
    for found in (result.values["x"], *result.grads.values()):
        assert found.shape == expected.shape
        assert_allclose(found, expected)


@pytest.mark.parametrize("how", FORMULAS)
@pytest.mark.parametrize("length", [0, 4])
def test_a_sample_without_real_tokens_has_no_positions(how, length):
    model = parse("g (float[N,T,3] x, int64[N,T] attention_mask) => (float[] y) { y = Neg (x) }")
    feeds = {"x": randn(2, length, 3), "attention_mask": np.zeros((2, length), int)}
    found = gt.extract(model, feeds, "y", reduce=how).values["y"]
    assert_allclose(found, np.full((2, 3, *np.shape(OVER_NOTHING[how])), OVER_NOTHING[how]))


@pytest.mark.parametrize(
    ("formula", "keeps_mask"),
    [
        (lambda h: h[:, ::-1], False),
        (lambda h: h[::-1] * 2, False),
        (lambda h: np.concatenate([h[:, 1:], h[:, :1]], 1), False),
        (lambda h: np.sort(h, 1), False),
        (lambda h: h[:, :, ::-1], True),
        (lambda h: np.concatenate([h, -h], 2), True),
    ],
)
def test_an_expression_that_reorders_tokens_or_samples_has_no_mask(formula, keeps_mask):
    text = "g (float[N,T,3] x, int64[N,T] attention_mask) => (float[] y) { y = Neg (x) }"
    model, x, mask = gt.load(parse(text)), randn(2, 4, 3), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    result = model.tap({"r": formula(model["y"])}, reduce="mean")({"x": x, "attention_mask": mask})
    rows = [
        row[real == 1] if keeps_mask else row for row, real in zip(formula(-x), mask, strict=True)
    ]
    assert_allclose(result.values["r"], [row.mean(0) for row in rows], 1e-5, 1e-6)
    assert any("padding there is pooled" in note for note in result.notes) != keeps_mask
