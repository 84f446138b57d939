"""Tensors in branches, loops and functions."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphtap as gt
from harness.onnx_models import parse, randn, run_plain

X = randn(2, 3)


@pytest.mark.parametrize("opset", [11, 13, 16, 21])
@pytest.mark.parametrize("taken", [True, False])
def test_only_the_branch_that_ran_has_values(opset, taken):
    model = parse(
        """g (float[N,3] x, bool c) => (float[N,3] y) {
          y = If (c) <then_branch = t () => (float[] t2) { t1 = Relu (x)  t2 = Neg (t1) },
                      else_branch = e () => (float[] e2) { e1 = Tanh (x)  e2 = Abs (e1) }>
        }""",
        opset,
    )
    values = gt.extract(model, {"x": X, "c": taken}).values
    assert list(values) == ["x", "c", *(["t1", "t2"] if taken else ["e1", "e2"]), "y"]
    assert_allclose(
        values["t1" if taken else "e1"], np.maximum(X, 0) if taken else np.tanh(X), 1e-6
    )


@pytest.mark.parametrize("taken", [True, False])
def test_a_name_that_both_branches_use_gives_the_one_that_ran(taken):
    model = parse("""g (float[N,3] x, bool c) => (float[N,3] y) {
      y = If (c) <then_branch = t () => (float[] r) { m = Neg (x)  r = Exp (m) },
                  else_branch = e () => (float[] r) { m = Abs (x)  r = Exp (m) }>
    }""")
    values = gt.extract(model, {"x": X, "c": taken}, select="m").values
    assert list(values) == ["m"]
    assert_array_equal(values["m"], -X if taken else abs(X))


NESTED = """g (float[N,3] x, int64 trips) => (float[N,3] y) {
  two = Constant <value = int64 {2}> ()
  zero = Constant <value = int64 {0}> ()
  y = Loop (trips, "", x) <body = outer (int64 i, bool go, float[] s) => (bool go1, float[] s1) {
    go1 = Identity (go)
    rest = Mod (i, two)
    even = Equal (rest, zero)
    kept = If (even) <
      then_branch = t () => (float[] doubled) { doubled = Add (s, s) },
      else_branch = e () => (float[] negated) { negated = Neg (s) }>
    s1 = Loop (i, "", kept) <body = inner (int64 j, bool on, float[] u) => (bool on1, float[] u1) {
      on1 = Identity (on)
      u1 = Add (u, x)
    }>
  }>
}"""


@pytest.mark.parametrize("opset", [11, 18])
def test_nested_loops_and_branches_keep_their_iterations_apart(opset):
    s, doubled, kept, inner = X, [], [], []
    for i in range(4):
        s = s + s if i % 2 == 0 else -s
        doubled.append(s if i % 2 == 0 else None)
        kept.append(s)
        inner.append([s := s + X for _ in range(i)] or None)
    values = gt.extract(parse(NESTED, opset), {"x": X, "trips": 4}).values
    assert_array_equal(values["kept"], kept)
    assert_array_equal(values["i"], range(4))
    for name, expected in {"doubled": doubled, "u1": inner}.items():
        assert isinstance(values[name], list)
        for found, item in zip(values[name], expected, strict=True):
            assert found is None if item is None else np.array_equal(found, item)
    assert_array_equal(values["y"], s)


def test_a_loop_that_never_runs_has_no_inner_values():
    values = gt.extract(parse(NESTED), {"x": X, "trips": 0}).values
    assert list(values) == ["x", "trips", "two", "zero", "y"]


def test_a_loop_that_ends_early_and_grows_gives_a_list_and_keeps_its_own_outputs():
    model = parse("""g (float[2] x) => (float[] y, float[] sums) {
      go = Constant <value = bool {1}> ()
      most = Constant <value = int64 {8}> ()
      y, sums = Loop ("", go, x) <body = b (int64 i, bool c, float[] s)
                                  => (bool more, float[] grown, float total) {
        grown = Concat <axis = 0> (s, s)
        size = Size (grown)
        more = Less (size, most)
        total = ReduceSum <keepdims = 0> (grown)
      }>
    }""")
    result = gt.extract(model, np.float32([1, 2]))
    assert [item.tolist() for item in result.values["grown"]] == [[1, 2] * 2, [1, 2] * 4]
    assert result.outputs["sums"].tolist() == result.values["total"].tolist() == [6, 12]


@pytest.mark.parametrize("opset", [9, 18])
def test_scan_body(opset):
    model = parse(
        """g (float[3] start, float[T,3] xs) => (float[3] end, float[T,3] ys) {
          end, ys = Scan <num_scan_inputs = 1, body = b (float[3] s, float[3] row)
                          => (float[3] s1, float[3] y) { s1 = Add (s, row)  y = Neg (s1) }
                         > (start, xs)
        }""",
        opset,
    )
    values = gt.extract(model, {"start": np.zeros(3), "xs": X}).values
    assert_array_equal(values["row"], X)
    assert_allclose(values["s1"], X.cumsum(0))


def test_sequences_optionals_strings_and_narrow_types_in_a_loop():
    model = parse(
        """g (float[2,3] x, string[1] word) => (float[2,3] y) {
          n = Constant <value = int64 {2}> ()
          y = Loop (n, "", x) <body = b (int64 i, bool go, float[] s) => (bool go1, float[] s1) {
            go1 = Identity (go)
            s1 = Add (s, s)
            rows = SplitToSequence <keepdims = 0> (s)
            some = Optional (s)
            none = Optional <type = float[2]> ()
            low = Cast <to = 16> (s)
            twice = StringConcat (word, word)
          }>
        }""",
        21,
    )
    values = gt.extract(model, {"x": X, "word": ["ab"]}).values
    assert_array_equal(values["rows"], [X, 2 * X])
    assert isinstance(values["rows"][0], list)
    assert_array_equal(values["some"], [X, 2 * X])
    assert values["none"] == [None, None]
    assert values["low"].dtype == ml_dtypes.bfloat16
    assert_array_equal(values["low"], np.stack([X, 2 * X]).astype(ml_dtypes.bfloat16))
    assert values["twice"].tolist() == [["abab"], ["abab"]]


def test_two_loops_with_the_same_inner_names_stay_apart():
    body = """<body = b (int64 i, bool go, float[] s) => (bool go1, float[] t) {
      go1 = Identity (go)  t = %s (s) }>"""
    model = parse(f"""g (float[2,3] x) => (float[2,3] y) {{
      n = Constant <value = int64 {{1}}> ()
      [first] a = Loop (n, "", x) {body % "Neg"}
      [second] y = Loop (n, "", a) {body % "Abs"}
    }}""")
    values = gt.extract(model, X).values
    assert_array_equal(values["t"], [-X])
    assert_array_equal(values["second/t"], [abs(X)])


FUNCTIONS = """g (float[N,3] x, bool c) => (float[N,3] y) {
  [one] a = local.Outer <slope = 0.5> (x, c)
  [two] y = local.Outer (a, c)
}
<domain: "local", opset_import: ["": 18, "local": 1]>
Outer <slope: float = 0.25> (p, flag) => (q) {
  [leak] h = local.Inner <rate: float = @slope> (p)
  q = If (flag) <then_branch = t () => (float[] up) { up = Add (h, h) },
                 else_branch = e () => (float[] down) { down = Neg (h) }>
}
<domain: "local", opset_import: ["": 18]>
Inner <rate> (u) => (v) { mid = Neg (u)  v = LeakyRelu <alpha: float = @rate> (mid) }"""


def test_functions_name_their_tensors_after_each_call():
    model = gt.load(parse(FUNCTIONS, local=1))
    values = model.tap()({"x": X, "c": True}).values
    a = 2 * np.where(X < 0, -X, -0.5 * X)
    assert_allclose(values["one/leak/mid"], -X)
    assert_allclose(values["one/up"], a)
    assert_allclose(values["two/h"], np.where(a < 0, -a, -0.25 * a))
    assert model.layers["one"].type == "Outer"
    assert list(model.tap("one")({"x": X, "c": True}).values) == ["a"]


def test_a_saved_tap_runs_in_a_plain_session(tmp_path):
    gt.load(parse(NESTED)).tap(["kept", "two"]).save(tmp_path / "tapped.onnx")
    outputs = run_plain(tmp_path / "tapped.onnx", {"x": X, "trips": np.array(2)})
    assert {"y", "two"} <= outputs.keys()
    assert_array_equal(outputs["all:kept"], [2 * X, -2 * X])
